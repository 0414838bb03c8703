"""Arguments as people type them, rewritten for Hydra's grammar."""

from __future__ import annotations

import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import OverrideParseException

from bbvi.errors import InputError

PACKAGE = Path(__file__).resolve().parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
PATHS = re.compile(r"data\.path|resume|run|hydra\.(run|sweep)\.dir|\w+\.source|model\.decoder")
NAME = re.compile(r"data\.text|model\.(target|observed|exposure|trials)")  # of a column, so 1.10 is no number
NAMES = re.compile(r"\w+\.(columns|features|groups|categorical)")
FORMULAS = ("model.formula", "model.priors")  # whose commas and brackets are their own
TAKES_A_VALUE = re.compile(r"-(c[dpn]?|p|i)|--(cfg|config-\w+|package|info|experimental-rerun)")


def for_hydra(arguments: list[str], config_name: str, extra: str) -> list[str]:
    """The overrides, with one ``extra``, and then the flags: argparse wants the overrides in one stretch."""
    if {"-sc", "--shell-completion"} & set(arguments):  # its KEY=VALUE is a command
        return arguments
    sweeping = any(a in ("-m", "--multirun", "hydra.mode=MULTIRUN") for a in arguments)
    overrides, flags = [], []
    for before, argument in pairwise(["", *arguments]):
        if argument.startswith("-") or TAKES_A_VALUE.fullmatch(before):
            flags.append(argument)
        else:
            overrides.append(override(argument, config_name, sweeping))
    return [*overrides, extra, *flags]


def override(argument: str, config_name: str, sweeping: bool) -> str:
    """The argument as Hydra wants it. Any key may be set: the command itself refuses those it cannot use."""
    if not (match := re.fullmatch(r"(\+{0,2})([\w.]+)=(.*)", argument, re.DOTALL)):
        return argument
    prefix, key, value = match.groups()
    if prefix == "+" and "." not in key:  # perhaps a group of the user's own
        return argument
    if key != "data" and (CONF / key).is_dir():  # a group, which bbvi-predict only checks against the run
        return f"{key}={value}" if config_name == "config" else f"++{key}.name={_quoted(value)}"
    return f"{prefix if key.startswith('hydra.') else '++'}{key}={_value(key, value, sweeping)}"


def _value(key: str, value: str, sweeping: bool) -> str:
    """Quote what the shell has left bare: spaces, accents, brackets, and commas outside a sweep."""
    if key in FORMULAS and value != "null" and not value.startswith(("'", '"', "{")):
        return _quoted(value)
    is_path = PATHS.fullmatch(key) and not sweeping and value != "null" and "_target_:" not in value
    if is_path and value[:1] not in "'\"":
        return _quoted(value.replace("${", r"\${") if Path(value).exists() else value)
    is_name = (NAME.fullmatch(key) or NAMES.fullmatch(key)) and not sweeping and value != "null"
    with suppress(OverrideParseException):
        parsed = OverridesParser.create().parse_overrides([f"key={value}"])[0]
        if sweeping >= parsed.is_sweep_override() and not (is_name and _reads_as_other(parsed.value())):
            return value
    bracketed = value[:1] + value[-1:] == "[]"
    items = re.findall(r"""\s*("[^"]*"|'[^']*'|[^,]+)""", value[1:-1] if bracketed else value)
    listed = ",".join(item if item[0] in "'\"" else _quoted(item.strip()) for item in items)
    if bracketed or (not sweeping and NAMES.fullmatch(key)):
        return f"[{listed}]"
    if sweeping and items:
        return listed
    if re.fullmatch(r"[\d.]+(,[\d.]+)+", value):
        raise InputError(
            f'{key}={value} is ambiguous: add -m for a run with each value, or write "{key}=[{value}]".'
        )
    return _quoted(value)


def _reads_as_other(value: Any) -> bool:
    """Whether Hydra has taken a name for a number, a boolean or null."""
    return any(map(_reads_as_other, value)) if isinstance(value, list) else not isinstance(value, str)


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()

"""What both commands share: Hydra's start, forgiving arguments and short errors."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bbvi.cli import sources
from bbvi.errors import InputError

PACKAGE = Path(__file__).resolve().parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
PATHS = re.compile(r"data\.path|resume|run|hydra\.(run|sweep)\.dir|\w+\.source|model\.decoder")
NAME = re.compile(r"data\.text|model\.(target|observed|exposure|trials)")  # of a column, so 1.10 is no number
NAMES = re.compile(r"\w+\.(columns|features|groups|categorical)")
Config = dict[str, Any]


def launch(name: str, task: Callable[[Config, Path], None], arguments: list[str] | None) -> None:
    """Run ``task(config, folder)`` for the config, or for each one of a sweep."""
    arguments = sys.argv[1:] if arguments is None else arguments

    @hydra.main(config_path=str(CONF), config_name=name, version_base="1.3")
    def application(config: DictConfig) -> None:
        folder = Path(HydraConfig.get().runtime.output_dir)
        try:
            with explained():
                values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
                task(values, folder)
        finally:
            with suppress(OSError):
                folder.rmdir()  # Hydra made it; it goes only if nothing was written

    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names outside the console's encoding
    try:
        with explained():
            sweeping = any(a in ("-m", "--multirun", "hydra.mode=MULTIRUN") for a in arguments)
            arguments = [_override(argument, name, sweeping) for argument in arguments]
            with (
                mock.patch.object(sys, "argv", [sys.argv[0], *arguments]),
                mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),  # errors come here, unprinted
            ):
                application()
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader of the output has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


@contextmanager
def explained() -> Iterator[None]:
    """End a user's mistake in a line or two. BBVI_TRACEBACK=1 keeps the traceback."""
    try:
        yield
    except Exception as error:
        message = None if os.environ.get("BBVI_TRACEBACK") else _explain(error)
        if message is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(1)


def typed_keys() -> list[str]:
    """The keys and groups named on the command line."""
    return [override.split("=")[0].lstrip("+~") for override in HydraConfig.get().overrides.task]


def _explain(error: Exception) -> str | None:
    if located := sources.locate(error):
        return located
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group}={option}. Choose from {', '.join(error.options)}."
    if isinstance(error, OverrideParseException):
        return f"Cannot understand {error.override!r}. Write KEY=VALUE, and quote it: 'data.columns=[a,b]'."
    if isinstance(error, HydraException | OmegaConfBaseException):
        return " ".join(filter(None, map(str.strip, str(error).splitlines()[:2])))
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}."
    return str(error) if isinstance(error, InputError) else None


def _override(argument: str, config_name: str, sweeping: bool) -> str:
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
    is_path = PATHS.fullmatch(key) and not sweeping and value != "null"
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
            f"{key}={value} is ambiguous: add -m for a run with each value, or write '{key}=[{value}]'."
        )
    return _quoted(value)


def _reads_as_other(value: Any) -> bool:
    """Whether Hydra has taken a name for a number, a boolean or null."""
    return any(map(_reads_as_other, value)) if isinstance(value, list) else not isinstance(value, str)


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()

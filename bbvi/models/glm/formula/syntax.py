"""R's expressions as trees, by precedence climbing. Python's parser would rank ^ and : otherwise."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from bbvi.errors import InputError

NAME = r"(?:[^\W\d]|\.(?!\d))[\w.]*"
TOKEN = re.compile(
    rf"""(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)L?
    |(?P<name>{NAME}|`(?:[^`\\]|\\.)+`)
    |(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
    |(?P<operator>%in%|%%|%/%|\|\||\*\*|[<>=!]=|[-+*/^:~|&!<>=(),;])
    |(?P<other>\S)""",
    re.VERBOSE | re.DOTALL,
)
RANKS = ("=", "~", "| ||", "&", "!", "== != < > <= >=", "+ -", "* /", "%in% %% %/%", ":", "sign", "^")
RANK = {operator: rank for rank, operators in enumerate(RANKS) for operator in operators.split()}
TIGHT = ("^", ":", "/")  # R prints these without spaces
MOST_DEPTH = 150  # of brackets, calls and operators; a sum of terms may have any length
CONTEXT = 60  # characters shown on each side of a mistake


@dataclass(frozen=True)
class Node:
    """A leaf, a ``call`` of the function ``text``, or the ``operator`` ``text``; "(" is a bracket."""

    kind: Literal["number", "name", "string", "call", "operator"]
    text: str
    parts: tuple[Node, ...] = ()
    source: str = field(default="", compare=False)
    at: int = field(default=0, compare=False)

    def __str__(self) -> str:
        """As R would print it. Parsing that gives this node again."""
        match self.kind, self.text, self.parts:
            case "name", text, _:
                return text if re.fullmatch(NAME, text) else _quoted(text, "`")
            case "string", text, _:
                return _quoted(text, '"')
            case ("call", text, parts) | ("operator", "(" as text, parts):
                return f"{text.rstrip('(')}({', '.join(map(str, parts))})"
            case "operator", text, (operand,):
                return f"{text}{operand}"
            case "operator", text, (left, right):
                return f"{left}{text}{right}" if text in TIGHT else f"{left} {text} {right}"
        return self.text

    def is_a(self, *operators: str) -> bool:
        return self.kind == "operator" and self.text in operators

    def calls(self, *functions: str) -> bool:
        return self.kind == "call" and self.text in functions

    def bare(self) -> Node:
        """Without its brackets."""
        return self.parts[0].bare() if self.is_a("(") else self

    def walk(self) -> Iterator[Node]:
        """This node and all below it, from left to right, but for the names of arguments."""
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            waiting += node.parts[1:] if node.is_a("=") else node.parts[::-1]

    def arguments(self, *names: str, needed: int = 1) -> dict[str, Node]:
        """A call's arguments, given by name or by position. The first ``needed`` must be there."""
        found = {}
        for part in (part for part in self.parts if part.is_a("=")):
            key, value = part.parts
            if key.text not in names or key.text in found:
                raise key.mistake(f"{self.text}() takes {', '.join(names)}, each at most once")
            found[key.text] = value
        unnamed, free = [p for p in self.parts if not p.is_a("=")], [n for n in names if n not in found]
        found |= zip(free, unnamed, strict=False)
        if len(unnamed) > len(free) or not found.keys() >= set(names[:needed]):
            raise self.mistake(f"{self.text}() takes {', '.join(names)}")
        return found

    def number(self) -> float:
        if self.is_a("-") and len(self.parts) == 1:
            return -self.parts[0].number()
        if self.kind != "number":
            raise self.mistake("A number is needed here")
        return float(self.text)

    def count(self, least: int, most: int) -> int:
        if not (least <= self.number() <= most and self.number().is_integer()):
            raise self.mistake(f"A whole number from {least} to {most} is needed here")
        return int(self.number())

    def mistake(self, why: str) -> InputError:
        """The error to raise, which points to this node's place."""
        start = max(0, self.at - CONTEXT)
        shown = re.sub(r"\s", " ", self.source[start : self.at + CONTEXT])
        return InputError(
            f"{why.rstrip('.')}. At character {self.at + 1} of:\n  {shown}\n  {'^':>{self.at - start + 1}}"
        )


def parse(source: str) -> list[Node]:
    """The expressions between semicolons."""
    parser, found = _Parser(source), []
    while parser.next.text or parser.next.kind != "operator":
        if not parser.takes(";"):
            found.append(parser.expression(0, 0))
            if not parser.next.is_a(";", ""):
                raise parser.next.mistake(
                    "This bracket was never opened"
                    if parser.next.is_a(")")
                    else "An operator is missing. A name with spaces goes in backquotes"
                )
    return found


class _Parser:
    def __init__(self, source: str) -> None:
        self.calls = 0  # that are open
        self.tokens = [Node("operator", "", (), source, len(source))]  # the end
        self.tokens += reversed([_token(found, source) for found in TOKEN.finditer(source)])

    @property
    def next(self) -> Node:
        return self.tokens[-1]

    def takes(self, operator: str) -> bool:
        return self.next.is_a(operator) and bool(self.tokens.pop())

    def expression(self, least: int, depth: int) -> Node:
        """As far as the first operator of a rank below ``least``."""
        left = self._operand(depth)
        while (
            self.next.kind == "operator" and RANK.get(self.next.text, -1) >= least and self.next.text != "!"
        ):
            operator = self.tokens.pop()
            depth += self.calls > 0 or not operator.is_a("+", "-")
            right = self.expression(RANK[operator.text] + (operator.text != "^"), depth)
            left = replace(operator, parts=(left, right))
        return left

    def _operand(self, depth: int) -> Node:
        token = self.tokens.pop()
        if depth > MOST_DEPTH:
            raise token.mistake(f"This is nested more than {MOST_DEPTH} deep")
        if token.is_a("+", "-", "!"):
            return replace(
                token, parts=(self.expression(RANK.get(token.text.strip("+-"), RANK["sign"]), depth + 1),)
            )
        if token.is_a("("):
            return self._closed(token, [self.expression(0, depth + 1)])
        if token.kind == "operator":
            raise token.mistake(
                "The target is missing" if token.is_a("~") else "A name or a number is missing"
            )
        if token.kind != "name" or not self.takes("("):
            return token
        self.calls += 1
        parts = [] if self.next.is_a(")") else [self.expression(0, depth + 1)]
        while self.takes(","):
            parts.append(self.expression(0, depth + 1))
        self.calls -= 1
        return self._closed(replace(token, kind="call"), parts)

    def _closed(self, opening: Node, parts: list[Node]) -> Node:
        if self.takes(")"):
            return replace(opening, parts=tuple(parts))
        if self.next.is_a(";", ""):
            raise opening.mistake("This bracket is never closed")
        raise self.next.mistake("An operator is missing. A name with spaces goes in backquotes")


def _token(found: re.Match[str], source: str) -> Node:
    kind = str(found.lastgroup)
    text = found[kind]
    if kind == "other":
        why = "This quote is never closed" if text in "`'\"" else f"{text!r} has no meaning here"
        raise Node("name", text, (), source, found.start()).mistake(why)
    if text[0] in "`'\"":
        text = re.sub(r"\\(.)", r"\1", text[1:-1], flags=re.DOTALL)
    return Node(kind, "^" if (kind, text) == ("operator", "**") else text, (), source, found.start())  # type: ignore[arg-type]


def _quoted(text: str, mark: str) -> str:
    return mark + text.replace("\\", "\\\\").replace(mark, "\\" + mark) + mark

"""The columns that a formula derives, such as ``log(x)``. Only the functions listed here can be called."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models.glm.formula.syntax import Node
from bbvi.models.levels import Coder

OPERATORS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "%%": np.mod,
    "%/%": np.floor_divide,
    "<": np.less,
    ">": np.greater,
    "<=": np.less_equal,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "&": np.logical_and,
    "|": np.logical_or,
}
PREFIXES: dict[str, Callable[..., Any]] = {
    "-": np.negative,
    "+": np.positive,
    "(": np.positive,
    "!": np.logical_not,
}
FUNCTIONS: dict[
    str, tuple[Callable[..., Any], str]
] = {  # with their arguments; those after ";" may be left out
    **{
        name: (getattr(np, name), "x")
        for name in ["abs", "cos", "exp", "expm1", "floor", "log10", "log1p", "log2", "sin", "sqrt", "tan"]
    },
    "I": (np.positive, "x"),
    "as.numeric": (np.positive, "x"),
    "ceiling": (np.ceil, "x"),
    "ifelse": (lambda test, yes, no: np.where(test, yes, no), "test yes no"),
    "log": (lambda x, base=np.e: np.log(x) / np.log(base), "x; base"),
    "plogis": (special.expit, "x"),
    "pmax": (np.maximum, "x y"),
    "pmin": (np.minimum, "x y"),
    "qlogis": (special.logit, "x"),
    "round": (lambda x, digits=0: np.rint(x * 10.0**digits) / 10.0**digits, "x; digits"),
}
SUMMARIES: dict[str, Callable[..., Any]] = {
    "max": np.max,
    "mean": np.mean,
    "median": np.median,
    "min": np.min,
    "sd": lambda x: np.std(x, ddof=1) if len(x) > 1 else 0.0,
}
CONSTANTS = {"pi": np.pi, "TRUE": 1.0, "FALSE": 0.0, "T": 1.0, "F": 0.0}
TERMS = ("factor", "offset", "poly", "relevel", "s")  # these are terms, not numbers
MOST_DEGREE = 20


class Frame:
    """A table that gains a column for each expression.

    ``summaries`` holds what was taken from the training rows, by the call's text; what it lacks is added.
    """

    def __init__(self, table: Table, summaries: dict[str, list[float]]) -> None:
        self.source, self.summaries = table, summaries
        self.table = replace(table, columns=dict(table.columns))
        self.derived: dict[str, list[str]] = {}  # each expression's columns

    def find(self, node: Node) -> str:
        try:
            return self.source.find(node.text)
        except InputError as error:
            raise node.mistake(str(error)) from None

    def add(self, node: Node) -> list[str]:
        """The names of the columns that hold an expression. A cell is missing where any that it reads is."""
        if node.kind == "name":
            return [self.find(node)]
        if (text := str(node)) not in self.derived:
            read = [
                self.find(part) for part in node.walk() if part.kind == "name" and not self._constant(part)
            ]
            missing = np.any([np.zeros(len(self.source), bool), *map(self.source.missing, read)], axis=0)
            with np.errstate(all="ignore"):
                columns = self._polynomial(node) if node.calls("poly") else {text: self._value(node)}
            for name, values in columns.items():  # NaN would pass for missing; infinity is refused by its row
                self.table.columns[name] = np.where(
                    missing, np.nan, np.where(np.isnan(values), np.inf, values)
                )
            self.derived[text] = list(columns)
        return self.derived[text]

    def _constant(self, node: Node) -> bool:
        return node.text in CONSTANTS and node.text not in self.source.columns

    def _value(self, node: Node) -> Any:
        return np.asarray(self._evaluate(node), dtype=float)

    def _evaluate(self, node: Node) -> Any:
        if node.kind == "number":
            return node.number()
        if node.kind == "name":
            return CONSTANTS[node.text] if self._constant(node) else self._numbers(node)
        if node.is_a("%in%") or (node.is_a("==", "!=") and node.parts[1].kind == "string"):
            return self._among(*node.parts) != node.is_a("!=")
        if node.kind == "operator" and node.text in (table := OPERATORS if node.parts[1:] else PREFIXES):
            return table[node.text](*map(self._value, node.parts))
        if node.calls(*FUNCTIONS):
            function, signature = FUNCTIONS[node.text]
            names = signature.replace(";", "").split()
            given = node.arguments(*names, needed=len(signature.partition(";")[0].split()))
            return function(*(self._value(given[name]) for name in names if name in given))
        if node.calls(*SUMMARIES):
            x = node.arguments("x", "na.rm")["x"]
            return self._summary(node, x, lambda known: [SUMMARIES[node.text](known)])[0]
        if node.calls("scale"):
            return self._scaled(node)
        if node.calls("s"):  # a smooth's linear part
            return self._value(node.parts[0]) - self._summary(node, node.parts[0], lambda x: [x.mean()])[0]
        if node.kind == "call" and node.text not in TERMS:
            known = sorted([*FUNCTIONS, *SUMMARIES, *TERMS, "scale"], key=str.casefold)
            raise node.mistake(f"A formula has no function {node.text}(), only {', '.join(known)}")
        raise node.mistake("This cannot be part of an arithmetic expression")

    def _numbers(self, node: Node) -> np.ndarray:
        if (name := self.find(node)) in self.source.levels:
            raise node.mistake(f"Column {name!r} must hold numbers, but has {self.source.levels[name][:3]}")
        return self.source.columns[name]

    def _among(self, column: Node, values: Node) -> np.ndarray:
        coder = Coder(self.add(column)[0], literals(values))
        present = np.flatnonzero(~self.table.missing(coder.column))
        found = np.zeros(len(self.table), bool)
        found[present] = coder(self.table.select([coder.column]).take(present)) < coder.unseen
        return found

    def _summary(self, call: Node, x: Node, summarise: Callable[[np.ndarray], list[float]]) -> list[float]:
        """Taken once, from the training rows that have a value."""
        if str(call) not in self.summaries:
            values = np.ravel(self._value(x))
            if not (known := np.isfinite(values)).any():
                raise x.mistake("This has a finite value in no row")
            self.summaries[str(call)] = list(map(float, summarise(values[known])))
        return self.summaries[str(call)]

    def _scaled(self, node: Node) -> np.ndarray:
        given = node.arguments("x", "center", "scale")

        def choice(name: str, fitted: float, neutral: float) -> float:
            if name in given and given[name].kind != "name":
                return float(given[name].number())
            return fitted if name not in given or self._value(given[name]).all() else neutral

        def moments(x: np.ndarray) -> list[float]:
            centre = choice("center", x.mean(), 0.0)
            return [centre, choice("scale", np.sqrt(np.square(x - centre).sum() / (len(x) - 1)), 1.0)]

        centre, scale = self._summary(node, given["x"], moments)
        if not scale > 0:
            raise node.mistake("This does not vary, so it cannot be scaled")
        return (self._value(given["x"]) - centre) / scale

    def _polynomial(self, node: Node) -> dict[str, np.ndarray]:
        """R's: orthonormal on the training rows, by the three-term recurrence."""
        given = node.arguments("x", "degree", "raw")
        x, degree = self._value(given["x"]), given["degree"].count(1, MOST_DEGREE) if "degree" in given else 1
        if "raw" in given and self._value(given["raw"]).all():
            return {f"{node}{power}": x**power for power in range(1, degree + 1)}

        def recurrence(known: np.ndarray) -> list[float]:
            if len(np.unique(known)) <= degree:
                raise node.mistake(f"A polynomial of degree {degree} needs {degree + 1} different values")
            now, before, length = np.full(len(known), len(known) ** -0.5), np.zeros(len(known)), 0.0
            found = [now[0]]
            for _ in range(degree):
                following = (known - (centre := known @ now**2)) * now - length * before
                found += [centre, length := float(np.linalg.norm(following))]
                before, now = now, following / length
            return found

        now, *steps = self._summary(node, given["x"], recurrence)
        columns, before, length = {}, 0.0, 0.0
        for power, (centre, following) in enumerate(zip(steps[::2], steps[1::2], strict=True), 1):
            before, now, length = now, ((x - centre) * now - length * before) / following, following
            columns[f"{node}{power}"] = now
        return columns


def literals(node: Node) -> list[str]:
    """The text of a string or a number, or of each in ``c(...)``."""
    parts = node.parts if node.calls("c") else [node]
    return [part.text if part.kind == "string" else f"{part.number():.15g}" for part in parts]

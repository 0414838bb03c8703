"""From a formula's text to its terms. formulaic expands the operators, and sees only placeholders."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.models.glm.formula.frame import Frame, literals
from bbvi.models.glm.formula.syntax import Node, parse

FACTORS = ("factor", "as.factor", "ordered", "relevel")
MOST_TERMS = 100_000  # counting repeats, as they are expanded
BASIS, MOST_BASIS = 10, 200  # a smooth's k


class Variable(NamedTuple):
    """One column or, for a polynomial or a matrix, several."""

    columns: tuple[str, ...]
    factor: bool = False


Term = tuple[Variable, ...]


class TermList(NamedTuple):
    intercept: bool
    terms: list[Term]


class Bar(NamedTuple):
    """``(terms | group)``"""

    terms: TermList
    group: str
    correlated: bool = True


class Curve(NamedTuple):
    """``s(x, k, by)``, whose ``column`` is x less its mean."""

    column: str
    size: int
    by: Variable | None


@dataclass
class Side:
    """What is right of a ``~``."""

    fixed: TermList
    bars: list[Bar] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    offsets: list[str] = field(default_factory=list)


@dataclass
class Formula:
    text: str
    target: str
    sides: dict[str, Side]  # by the likelihood's latent that each predicts; the first, "", is the target's
    trials: str | None = None
    orders: dict[str, list[str]] = field(default_factory=dict)  # the levels that come first in a column

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(bar.group for side in self.sides.values() for bar in side.bars))

    @property
    def variables(self) -> list[Variable]:
        """All that the predictors read, but for the groups."""
        found: list[Variable] = []
        for side in self.sides.values():
            for terms in (side.fixed, *(bar.terms for bar in side.bars)):
                found += [variable for term in terms.terms for variable in term]
            found += [Variable((name,)) for name in (*side.offsets, *(each.column for each in side.curves))]
            found += [each.by for each in side.curves if each.by]
        return found


def statements(text: str) -> list[tuple[Node, Node]]:
    """The two sides of each part of a formula."""
    parts = parse(text)
    if not parts:
        raise InputError("model.formula is empty.")
    if wrong := [part for part in parts if not part.is_a("~")]:
        raise Node("name", "", (), text, min(n.at for n in wrong[0].walk())).mistake("Write target ~ terms")
    return [(part.parts[0], part.parts[1]) for part in parts]


def only_factors(text: str) -> list[str]:
    """The columns that a formula uses only as groups or in ``factor()``, which are best read as text."""
    names, as_factor = [], set()
    for node in (node for side in statements(text) for part in side for node in part.walk()):
        if node.kind == "name":
            names.append(node)
        elif node.is_a("(") and node.parts[0].is_a("|", "||"):
            as_factor |= {part.at for part in node.parts[0].parts[1].walk()}
        elif node.calls(*FACTORS) and node.parts and node.parts[0].kind == "name":
            as_factor.add(node.parts[0].at)
        if node.calls("I", "ifelse"):  # here | means or
            names += [replace(part, at=-1) for part in node.walk() if part.kind == "name"]
    return sorted({node.text for node in names} - {node.text for node in names if node.at not in as_factor})


class Reader:
    """Reads a formula against a table, to whose ``frame`` it adds the derived columns.

    ``others(taken)`` gives the columns that ``.`` stands for, and ``categorical`` columns are factors.
    """

    def __init__(self, table: Table, categorical: list[str], others: Callable[[set[str]], list[str]]) -> None:
        self.frame, self.categorical, self.others = Frame(table.flat(), {}), categorical, others
        self.matrices = {name: table.select([name]) for name, v in table.columns.items() if v.ndim > 1}
        self.orders: dict[str, list[str]] = {}
        self.taken: set[str] = set()

    def read(self, text: str) -> Formula:
        (left, right), *further = statements(text)
        if left.is_a("|") or left.calls("Surv"):
            raise left.mistake("Name such columns in model.trials, model.weights or model.censored")
        if left.kind == "operator":
            raise left.mistake("The target must be one column; write arithmetic inside I()")
        target, trials = left, None
        if left.calls("cbind"):
            target, failures = left.arguments("successes", "failures", needed=2).values()
            total = replace(left, kind="operator", text="+", parts=(target, failures))
            is_rest = failures.is_a("-") and failures.parts[1:] == (
                target,
            )  # new rows then need only the total
            trials = self._number(failures.parts[0] if is_rest else replace(left, text="I", parts=(total,)))
        columns = self._variable(target).columns
        if len(columns) > 1:
            raise left.mistake("The target must be one column")
        grouping = [
            n.parts[1] for side in (right, *(r for _, r in further)) for n in side.walk() if n.is_a("|", "||")
        ]
        spoken = {node.text for side in (left, *grouping) for node in side.walk() if node.kind == "name"}
        self.target = columns[0]
        self.taken = {self.frame.source.find(name) for name in spoken & self.frame.source.columns.keys()} | {
            self.target
        }
        sides = {"": self._side(right)}
        for name, side in further:
            if name.kind != "name" or name.text in sides:
                raise name.mistake(
                    "After a semicolon comes one of the likelihood's latents, each at most once"
                )
            sides[name.text] = self._side(side)
        return Formula(text, self.target, sides, trials, self.orders)

    def _side(self, node: Node) -> Side:
        side, plain = Side(TermList(True, [])), []
        for sign, part in _summands(node):
            if not (part.is_a("|", "||") or part.calls("s", "offset")):
                plain.append((sign, part))
            elif sign == "-":
                raise part.mistake("This can only be added")
            elif part is node and part.kind == "operator":
                raise part.mistake("Write a group's term in brackets, as in x + (1 | group)")
            elif part.kind == "operator":
                terms = self._terms(list(_summands(part.parts[0])))
                if not (terms.intercept or terms.terms):
                    raise part.mistake("Nothing is left to vary by this group")
                side.bars += [Bar(terms, group, part.text == "|") for group in self._groups(part.parts[1])]
            elif part.calls("offset"):
                side.offsets.append(self._number(part.arguments("x")["x"]))
            else:
                side.curves.append(self._curve(part))
        side.fixed = self._terms(plain)
        return side

    def _terms(self, summands: list[tuple[str, Node]]) -> TermList:
        intercept, variables, text = True, {}, "0"  # type: ignore[var-annotated]

        def placeholders(node: Node) -> tuple[str, float]:
            """The node for formulaic, and a bound on the number of its terms."""
            if node.kind == "name" and node.text == "." and "." not in self.frame.source.columns:
                every = [placeholders(replace(node, text=name))[0] for name in self.others(self.taken)]
                if not every:
                    raise node.mistake("No other column is left")
                return f"({'+'.join(every)})", len(every)
            if node.is_a("("):
                inner = [(sign, *placeholders(part)) for sign, part in _summands(node)]
                return f"({''.join(sign + text for sign, text, _ in inner)})", sum(size for *_, size in inner)
            if node.is_a("^") and node.parts[0].kind != "operator" and node.parts[0].text != ".":
                raise node.mistake(f"In a formula ^ crosses terms. For a power, write I({node})")
            if node.is_a("^"):
                (base, size), power = placeholders(node.parts[0]), node.parts[1].count(1, 20)
                return f"{base}^{power}", size**power
            if node.is_a("*", ":", "/", "%in%"):
                (left, many), (right, more) = map(placeholders, node.parts)
                return f"{left} {node.text} {right}", (many + 1) * (more + 1)
            return variables.setdefault(self._predictor(node), f"v{len(variables)}"), 1

        for sign, node in summands:
            if node.kind == "number" and node.number() in (0, 1):
                intercept = (sign == "+") == bool(node.number())
                continue
            expanded, size = placeholders(node)
            if size > MOST_TERMS:
                raise node.mistake(f"This has over {MOST_TERMS:,} terms")
            text += f" {sign} {expanded}"
        from formulaic import Formula as Expanded

        by_number = list(variables)
        numbers = [sorted(int(factor.expr[1:]) for factor in term.factors) for term in Expanded(text)]
        return TermList(intercept, [tuple(by_number[number] for number in term) for term in numbers])

    def _predictor(self, node: Node) -> Variable:
        if node.is_a("|", "||") or node.calls("s", "offset"):
            raise node.mistake("This must be a term on its own. A smooth for each level is s(x, by = f)")
        if node.kind not in ("name", "call"):
            raise node.mistake("This is no term; write arithmetic inside I()")
        if self.target in (variable := self._variable(node)).columns:
            raise node.mistake("This is the target")
        return variable

    def _variable(self, node: Node) -> Variable:
        if node.calls(*FACTORS):
            given = (
                node.arguments("x", "ref", needed=2)
                if node.calls("relevel")
                else node.arguments("x", "levels", "ordered")
            )
            columns = self._variable(given["x"]).columns
            if order := given.get("ref", given.get("levels")):
                self.orders[columns[0]] = list(
                    dict.fromkeys([*literals(order), *self.orders.get(columns[0], [])])
                )
            return Variable(columns, True)
        if node.kind == "name" and node.text in self.matrices:
            return Variable(tuple(self.matrices[node.text].flat().columns))
        columns = tuple(self.frame.add(node))
        return Variable(columns, columns[0] in self.frame.table.levels or columns[0] in self.categorical)

    def _number(self, node: Node) -> str:
        variable = self._variable(node)
        if variable.factor or len(variable.columns) > 1:
            raise node.mistake("One column of numbers is needed here")
        return variable.columns[0]

    def _groups(self, node: Node) -> list[str]:
        terms = self._terms(list(_summands(node))).terms
        if not terms:
            raise node.mistake("A group's column is needed here")
        return [":".join(column for variable in term for column in variable.columns) for term in terms]

    def _curve(self, node: Node) -> Curve:
        if sum(not part.is_a("=") for part in node.parts) > 1:
            raise node.mistake("A smooth is of one variable. Name its other arguments, as in s(x, k = 20)")
        given = node.arguments("x", "k", "by", "bs")
        if "bs" in given and literals(given["bs"]) != ["tp"]:
            raise given["bs"].mistake('The only basis is "tp", the thin plate spline')
        size = given["k"].count(3, MOST_BASIS) if "k" in given else BASIS
        by = self._predictor(given["by"]) if "by" in given else None
        if by and len(by.columns) > 1:
            raise given["by"].mistake("One column is needed here")
        return Curve(self._number(replace(node, parts=(given["x"],))), size, by)


def _summands(node: Node) -> Iterator[tuple[str, Node]]:
    """A sum's signs and terms, through the brackets of what is added. A long sum is too deep to recurse."""
    waiting = [("+", node)]
    while waiting:
        sign, node = waiting.pop()
        if sign == "+" and node.is_a("("):
            waiting.append((sign, node.parts[0]))
        elif sign == "+" and node.is_a("+", "-"):
            waiting += [(node.text, node.parts[-1]), *(("+", left) for left in node.parts[:-1])]
        else:
            yield sign, node

"""The trainable weights that a user's code reaches without being their `nn.Module`."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

LONGEST_CONTAINER = 1000  # a longer list or dict is data


class Reached(nn.Module):
    """Holds the networks and tensors that ``code`` names, so that they are trained and saved with the model.

    They are found through closures, globals, defaults, partials, bound methods, containers and attributes,
    in an order that depends only on the code. What a module among ``code`` holds itself is left to it.
    """

    def __init__(self, code: Iterable[Any]) -> None:
        super().__init__()
        code = list(code)
        held = {id(p) for each in code if isinstance(each, nn.Module) for p in each.parameters()}
        found = _Walk(code).found()
        for network in (each for each in found if isinstance(each, nn.Module)):
            if weights := {id(p) for p in network.parameters() if p.requires_grad} - held:
                self.add_module(str(len(self._modules)), network)
                held |= weights
        for tensor in (each for each in found if isinstance(each, Tensor)):
            if tensor.requires_grad and tensor.is_leaf and id(tensor) not in held:
                self._parameters[f"tensor{len(self._parameters)}"] = tensor  # type: ignore[assignment]


class _Walk:
    """Follows an attribute only if some function on the way mentions its name.

    It reads no library's code, unless the roots themselves come from that library.
    """

    def __init__(self, roots: list[Any]) -> None:
        self.names = dict.fromkeys(["__call__", "forward", "__wrapped__"])
        self.roots = roots
        self.own = {_package(getattr(root, "func", root)) for root in roots} - {"bbvi", "torch", "functools"}

    def found(self) -> list[Any]:
        while True:
            known, seen = len(self.names), {id(root): root for root in self.roots}
            queue = list(seen.values())
            for item in queue:
                for child in self._children(item):
                    if id(child) not in seen:
                        seen[id(child)] = child
                        queue.append(child)
            if len(self.names) == known:
                return queue

    def _children(self, item: Any) -> Iterator[Any]:
        if isinstance(item, Tensor):
            return
        if isinstance(item, partial):
            yield from (item.func, *item.args, *item.keywords.values())
        elif isinstance(item, MethodType):
            yield from (item.__self__, item.__func__)
        elif isinstance(item, property):
            yield item.fget
        elif isinstance(item, FunctionType):
            yield from self._variables(item)
        elif isinstance(item, dict | list | tuple):
            if len(item) <= LONGEST_CONTAINER:
                yield from item.values() if isinstance(item, Mapping) else item
        elif isinstance(item, ModuleType | type):
            if not self._in_library(item):
                yield from (value for name, value in list(vars(item).items()) if name in self.names)
                yield from getattr(item, "__bases__", ())
        elif isinstance(item, staticmethod | classmethod):
            yield item.__func__
        elif _package(type(item)) != "bbvi":  # an earlier fit that the code reads from is finished
            yield type(item)
            held = item.children() if isinstance(item, nn.Module) else ()
            slots = getattr(type(item), "__slots__", ())
            state = {name: getattr(item, name, None) for name in slots} or getattr(item, "__dict__", {})
            yield from (*held, *(value for name, value in state.items() if name in self.names))

    def _in_library(self, item: Any) -> bool:
        if (package := _package(item)) in self.own or package == "__main__":
            return False
        origin = str(getattr(sys.modules.get(package), "__spec__", None))  # in site-packages or dist-packages
        return package == "bbvi" or package in sys.stdlib_module_names or "-packages" in origin

    def _variables(self, function: FunctionType) -> Iterator[Any]:
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                yield cell.cell_contents
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        yield getattr(function, "__wrapped__", None)
        if not self._in_library(function):
            for code in _nested(function.__code__):
                self.names |= dict.fromkeys(code.co_names)
                loads = (step for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
                yield from (function.__globals__.get(step.argval) for step in loads)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _package(item: Any) -> str:
    name = item.__name__ if isinstance(item, ModuleType) else getattr(item, "__module__", None)
    return str(name).partition(".")[0]

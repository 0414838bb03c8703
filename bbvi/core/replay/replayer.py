"""When to record a function, and when to trust the recording."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from bbvi import memory
from bbvi.core.replay.program import Program, Scratch
from bbvi.core.replay.tape import Exports, Tape

MOST_BYTES = (
    2**28
)  # held by all recordings together, and by a tape while it is made; at most a quarter of what is free
MOST_KEYS = 1024
CHECK_EVERY = 512  # replays

Results = dict[Any, Tensor]
Function = Callable[[Results, torch.Generator | None], Results]
_HOLDERS: WeakSet[Replayer] = WeakSet()
CHANGED = (
    "The model no longer gives what it gave earlier in this fit, so recent steps may have used its old form. "
    "Keep what changes in an attribute of an nn.Module, where it is seen at once."
)


@dataclass
class Entry:
    """How far one way of calling the function has come."""

    calls: int = 0
    program: Program | None = None
    names: Sequence[Any] = ()
    recorded_at: Results = field(default_factory=dict)  # its inputs, until a check on others has passed
    credit: int = 0  # replays until the next check
    refusal: str = ""  # why it is not replayed


class Replayer:
    """Calls a function, or a recording of it that has given the very same results on other inputs."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self._scratch: Scratch = {}
        self._context: list[object] = []
        self._state: list[Tensor] = []
        self._addresses: list[int] = []
        self._reluctance = 1  # doubles whenever the recordings outgrow their room

    def depend_on(self, context: list[object]) -> None:
        """Forget all if any of these objects is new. The parameters among them may change in place."""
        same = len(context) == len(self._context) and all(map(operator.is_, context, self._context))
        if not same or [tensor.data_ptr() for tensor in self._state] != self._addresses:
            self._forget()
            self._context = context
            self._state = [value for value in context if isinstance(value, torch.nn.Parameter)]
            self._addresses = [tensor.data_ptr() for tensor in self._state]

    def __call__(
        self,
        function: Function,
        inputs: Results,
        random: torch.Generator | None,
        key: Hashable,
        patience: float,
    ) -> Results:
        """The function's results, in new and contiguous memory.

        Args:
            function: Takes the next two, and returns named tensors.
            inputs: Named tensors.
            random: The one stream that it may draw from.
            key: Stands for all else that decides what it does.
            patience: The number of calls of this kind after which a recording is likely to pay.
        """
        key = key, *[(name, tensor.shape, tensor.dtype) for name, tensor in inputs.items()]
        if (entry := self.entries.get(key)) is None:
            if len(self.entries) >= MOST_KEYS:
                self._forget()
            entry = self.entries[key] = Entry()
        if entry.program and entry.program.stale:
            entry = self.entries[key] = Entry()
        entry.calls += 1
        if entry.program and entry.credit:
            entry.credit -= 1
            with suppress(RuntimeError, IndexError):  # the function may have its own answer to that
                return dict(zip(entry.names, entry.program(inputs.values(), random), strict=True))
        before = random and random.clone_state()
        results = self.run(function, inputs, random)
        if entry.program and not entry.credit:
            self._check(entry, inputs, before, results)
        elif not (entry.program or entry.refusal) and entry.calls >= patience * self._reluctance:
            self._record(entry, function, inputs, before)
        return results

    @staticmethod
    def run(function: Function, inputs: Results, random: torch.Generator | None) -> Results:
        """The function itself."""
        return _fresh(function(_fresh(inputs), random))

    @property
    def nbytes(self) -> int:
        """The memory that the recordings hold."""
        constants = sum(entry.program.nbytes for entry in self.entries.values() if entry.program)
        return constants + sum(size * len(buffers) for size, buffers in self._scratch.items())

    def _record(
        self, entry: Entry, function: Function, inputs: Results, random: torch.Generator | None
    ) -> None:
        own, room = _fresh(inputs), min(MOST_BYTES, memory.available() // 4)
        try:
            tape = Tape([*own.values(), *self._state], random, room)
            given = [tape.view(tensor) for tensor in own.values()]
            with tape, Exports(tape) if self._state else nullcontext():
                results = function(own, random)
            if tape.refusal:
                raise tape.refusal
            entry.program = Program(tape, given, [tape.view(x) for x in results.values()], self._scratch)
            entry.names, entry.recorded_at = list(results), _fresh(inputs)
        except Exception as error:  # it has just run without the tape, so the fault is not the function's
            entry.refusal = repr(error)
        _HOLDERS.add(self)
        if sum(holder.nbytes for holder in _HOLDERS) > room:  # such as those of finished fits
            for other in set(_HOLDERS) - {self}:
                other._forget()
        if self.nbytes > room:
            self._forget()
            self._reluctance *= 2

    def _check(self, entry: Entry, inputs: Results, random: torch.Generator | None, results: Results) -> None:
        assert entry.program
        try:
            replayed = dict(zip(entry.names, entry.program(inputs.values(), random), strict=True))
        except (RuntimeError, IndexError):
            return  # as ever, the function answers for such inputs; the next ones will tell
        if not _same(replayed, results):
            if not entry.recorded_at and not _same(replayed, results, rtol=1e-4):
                warnings.warn(CHANGED, stacklevel=2)
            entry.program, entry.refusal = None, "A replay disagreed."
        elif not _same(inputs, entry.recorded_at):
            entry.credit, entry.recorded_at = CHECK_EVERY, {}

    def _forget(self) -> None:
        self.entries, self._scratch = {}, {}


def _fresh(tensors: Results) -> Results:
    """Sums depend on how their terms lie in memory, so function and replay both get one layout."""
    return {k: v.detach().clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}


def _same(first: Results, second: Results, rtol: float = 0.0) -> bool:
    return first.keys() == second.keys() and all(
        value.shape == second[name].shape and value.allclose(second[name], rtol, 0.0, equal_nan=True)
        for name, value in first.items()
    )

"""A tape, cut down to the steps that must run again and bound to buffers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from bbvi.core.replay.kernels import bind
from bbvi.core.replay.tape import Step, Tape, View, views

aten = torch.ops.aten
# The value that makes each of these do nothing, and the places in which it may stand.
NEUTRAL = {
    aten.add: (0, (1, 0)),
    aten.sub: (0, (1,)),
    aten.mul: (1, (1, 0)),
    aten.div: (1, (1,)),
    aten.pow: (1, (1,)),
}
Scratch = dict[int, list[torch.UntypedStorage]]  # by size; programs run one at a time, so they share it


class Program:
    """Computes the tape's ``outputs`` from new values of its ``inputs``."""

    def __init__(self, tape: Tape, inputs: Sequence[View], outputs: Sequence[View], scratch: Scratch) -> None:
        steps, same = _without_repeats(tape)
        outputs = _renamed(tuple(outputs), same)
        steps = _needed(tape, steps, outputs)
        memory = _allotted(tape, steps, outputs, scratch)
        self.random = torch.Generator() if tape.draws else None
        tensors: dict[View, Tensor] = {}

        def real(value: Any) -> Any:
            if not isinstance(value, View):
                if isinstance(value, tuple):
                    return [real(item) for item in value]
                return self.random if isinstance(value, torch.Generator) else value
            if value not in tensors:
                storage = memory[value.storage] if value.storage in memory else tape.storages[value.storage]
                tensors[value] = value.on(storage)
            return tensors[value]

        self.calls: list[Callable[[], Any]] = []
        with torch.inference_mode():
            self.inputs, self.outputs = real(tuple(inputs)), real(outputs)
            for step in steps:
                named = {name: real(value) for name, value in step.kwargs.items()}
                self.calls += bind(step.kernel, real(step.args), named, real(step.results))
        kept = {view.storage for view in tensors} - memory.keys() - tape.outside.keys()
        self.nbytes = sum(tape.storages[key].nbytes() for key in kept)
        fixed = (tensor for key, tensor in tape.outside.items() if key not in tape.varying)
        self._fixed = [tensor for tensor in fixed if not tensor.is_inference()]
        self._versions = [tensor._version for tensor in self._fixed]

    @property
    def stale(self) -> bool:
        """Whether a tensor that was taken for a constant has been changed in place."""
        return [tensor._version for tensor in self._fixed] != self._versions

    def __call__(self, inputs: Iterable[Tensor], random: torch.Generator | None) -> list[Tensor]:
        """``random`` moves on only if the replay succeeds."""
        if self.random and random:
            self.random.set_state(random.get_state())
        with torch.inference_mode():
            for buffer, value in zip(self.inputs, inputs, strict=True):
                buffer.copy_(value)
            for call in self.calls:
                call()
        if self.random and random:
            random.set_state(self.random.get_state())
        return [output.clone(memory_format=torch.contiguous_format) for output in self.outputs]


def _without_repeats(tape: Tape) -> tuple[list[Step], dict[int, int]]:
    """The steps less those that repeat or copy, and the storage that stands in for each of theirs."""
    writers = Counter(key for step in tape.steps for key in step.writes)
    mutated = {key for key, count in writers.items() if count > 1}
    steps, same, seen = [], dict[int, int](), dict[Any, Step]()
    for step in tape.steps:
        if not same.keys().isdisjoint(step.reads):
            named = {name: _renamed(value, same) for name, value in step.kwargs.items()}
            reads = [same.get(key, key) for key in step.reads]
            step = step._replace(args=_renamed(step.args, same), kwargs=named, reads=reads)
        pure = torch.Tag.nondeterministic_seeded not in step.kernel.tags
        if step.results and pure and mutated.isdisjoint(step.reads + step.writes):
            if (operand := _unchanged(tape, step)) is not None:
                same[step.writes[0]] = operand.storage
                continue
            # Numbers go by their text, since 1 == 1.0 and 0.0 == -0.0.
            args = tuple(arg if isinstance(arg, tuple) else repr(arg) for arg in step.args)
            first = seen.setdefault((step.kernel, args, *step.kwargs.items()), step)
            if first is not step:
                same.update(zip(step.writes, first.writes, strict=True))
                continue
        steps.append(step)
    return steps, same


def _unchanged(tape: Tape, step: Step) -> View | None:
    """The operand that a step merely copies, as x * 1 does, if the copy lies in memory as it does."""
    neutral, sides = NEUTRAL.get(step.kernel.overloadpacket, (0, ()))
    if step.kwargs or len(step.args) != 2 or (result := step.results[0]) is None:
        return None
    for side in sides:
        other, operand = step.args[side], step.args[1 - side]
        if isinstance(operand, View) and operand[1:] == result[1:]:
            if not isinstance(other, View):
                return operand if other == neutral else None
            if other.storage not in tape.varying and other.on(tape.storages[other.storage]).eq(neutral).all():
                return operand
    return None


def _renamed(value: Any, same: dict[int, int]) -> Any:
    if isinstance(value, View):
        return View(same[value.storage], *value[1:]) if value.storage in same else value
    return tuple([_renamed(item, same) for item in value]) if isinstance(value, tuple) else value


def _needed(tape: Tape, steps: list[Step], outputs: Sequence[View]) -> list[Step]:
    """Those that lead to an output or may raise. What does not vary is kept from the recorded run."""
    moving = tape.varying | tape.overwritten
    wanted, needed = moving & {view.storage for view in outputs}, []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.writes) if step.writes else not moving.isdisjoint(step.reads):
            wanted.update(moving.intersection(step.reads))
            needed.append(step)
    return needed[::-1]


def _allotted(
    tape: Tape, steps: list[Step], outputs: Sequence[View], scratch: Scratch
) -> dict[int, torch.UntypedStorage]:
    """A buffer for each result: the one most lately given up, which is likeliest to be in the cache."""
    last = {key: index for index, step in enumerate(steps) for key in step.reads + step.writes}
    last |= {view.storage: len(steps) for view in outputs}
    memory: dict[int, torch.UntypedStorage] = {}
    free = defaultdict(list, {size: list(buffers) for size, buffers in scratch.items()})
    for index, step in enumerate(steps):
        for result in views(step.results):
            if not free[size := tape.storages[result.storage].nbytes()]:
                scratch.setdefault(size, []).append(torch.UntypedStorage(size))
                free[size].append(scratch[size][-1])
            memory[result.storage] = free[size].pop()
        for key in dict.fromkeys(step.reads + step.writes):
            if last[key] == index and key in memory:
                free[memory[key].nbytes()].append(memory[key])
    return memory

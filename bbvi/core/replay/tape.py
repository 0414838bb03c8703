"""The kernels that one run of a function calls, and the memory that each reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

aten = torch.ops.aten
# These take a tensor's values into Python without calling a kernel.
EXPORTS = frozenset(["tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "tensor", "as_tensor"])
SHAPED_LIKE = (aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full)


class Unrecordable(Exception):
    """What the function does depends on more than its kernels show."""


class View(NamedTuple):
    """A tensor as a place in memory. Reshaping, slicing and broadcasting thus leave no step to replay."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    conjugate: bool = False

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype).set_(storage, self.offset, self.shape, self.stride)
        return tensor.conj() if self.conjugate else tensor


class Step(NamedTuple):
    kernel: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[View | None, ...]  # in new memory; none if it works in place
    reads: list[int]  # storages
    writes: list[int]


class Tape(TorchDispatchMode):
    """Notes each kernel, and keeps all their memory, up to ``most_bytes``, so that no address comes twice.

    The ``varying`` tensors will differ in a replay, and only ``random`` may be drawn from.
    """

    def __init__(self, varying: Iterable[Tensor], random: torch.Generator | None, most_bytes: int) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.storages: dict[int, torch.UntypedStorage] = {}
        self.outside: dict[int, Tensor] = {}  # what was there before the run
        self.varying = {self.view(tensor).storage for tensor in varying}
        self.overwritten: set[int] = set()  # after a kernel had read it
        self.random, self.draws = random, False
        self.refusal: Exception | None = None  # kept, because the function may catch what is raised
        self._read: set[int] = set()
        self._room = most_bytes

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes a second

    def view(self, tensor: Tensor, *, new: bool = False) -> View:
        if tensor.layout != torch.strided or tensor.is_neg() or not tensor.is_cpu:
            raise Unrecordable("It uses a tensor that is not a plain array.")
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self.storages:
            self.storages[key] = storage
            if not new:
                self.outside[key] = tensor
        shape = tuple(tensor.shape)
        return View(key, tensor.dtype, tensor.storage_offset(), shape, tensor.stride(), tensor.is_conj())  # type: ignore[arg-type]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._note(func, args, kwargs or {})
        except Exception as error:
            self.refusal = error
            raise

    def _note(self, kernel: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traits = _traits(kernel)
        if traits.only_view:
            return kernel(*args, **kwargs)
        reads: list[int] = []
        viewed, named = self._viewed(args, reads), {k: self._viewed(v, reads) for k, v in kwargs.items()}
        changed = (viewed[i] if i < len(args) else named.get(name) for i, name in traits.changes)
        writes = [view.storage for view in views(tuple(changed))]
        if not self.outside.keys().isdisjoint(writes):
            raise Unrecordable("It changes a tensor that it did not make.")
        if traits.random and not any(self._is_own(value) for value in (*args, *kwargs.values())):
            raise Unrecordable("It is random.")
        if traits.only_shape:
            reads = []
        result = kernel(*args, **kwargs)
        parts = result if isinstance(result, tuple | list) else () if result is None else (result,)
        varies = traits.random or not self.varying.isdisjoint(reads)
        if not all(part is None or isinstance(part, Tensor) for part in parts):
            if varies:
                raise Unrecordable("It reads a value.")
            return result
        if traits.sized_by_values and not self.varying.isdisjoint(_sizing(kernel, viewed)):
            raise Unrecordable("A shape depends on a value.")
        results = () if writes else tuple(None if p is None else self.view(p, new=True) for p in parts)
        made = [view.storage for view in views(results)]
        if made and set(made) <= set(reads):
            return result
        self._room -= sum(self.storages[key].nbytes() for key in made)
        if self._room < 0 or not set(made).isdisjoint(reads):
            raise Unrecordable("It is too large, or returns old memory with new.")
        self.overwritten.update(self._read.intersection(writes))
        self._read.update(key for key in reads if key not in writes)
        self.varying.update(writes + made if varies else ())
        self.draws |= traits.random
        self.steps.append(Step(kernel, viewed, named, results, reads, writes + made))
        return result

    def _is_own(self, value: Any) -> bool:
        return isinstance(value, torch.Generator) and value._cdata == getattr(self.random, "_cdata", None)  # type: ignore[attr-defined]

    def _viewed(self, value: Any, reads: list[int]) -> Any:
        if isinstance(value, Tensor):
            view = self.view(value)
            reads.append(view.storage)
            return view
        if isinstance(value, tuple | list):
            return tuple([self._viewed(item, reads) for item in value])
        return value


class Exports(TorchFunctionMode):
    """Tells the tape when a varying tensor's values leave torch. `vmap` itself refuses that for draws."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in EXPORTS and args and not (name == "as_tensor" and isinstance(args[0], Tensor)):
            reads: list[int] = []
            self.tape._viewed(args[0], reads)
            if not self.tape.varying.isdisjoint(reads):
                self.tape.refusal = Unrecordable("It reads a value.")
        return func(*args, **(kwargs or {}))


def taping() -> bool:
    return isinstance(_get_current_dispatch_mode(), Tape)


def gradients(total: Tensor, leaves: list[Tensor]) -> tuple[Tensor, ...]:
    """Some formulas, such as `cumprod`'s, take another route when watched, so a tape sees each whole."""
    with torch._C._AutoDispatchBelowAutograd() if taping() else nullcontext():
        return torch.autograd.grad(total, leaves, materialize_grads=True)


def views(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from views(item)


class _Traits(NamedTuple):
    only_view: bool
    only_shape: bool  # it takes nothing else from its tensor
    changes: list[tuple[int, str]]  # the arguments that it writes to
    random: bool
    sized_by_values: bool


@cache
def _traits(kernel: OpOverload) -> _Traits:
    may_copy = kernel.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)  # as `reshape`
    return _Traits(
        (kernel.is_view and not may_copy)
        or torch.Tag.inplace_view in kernel.tags
        or kernel in (aten._unsafe_view.default, aten.is_same_size.default),
        kernel.overloadpacket in SHAPED_LIKE,
        [
            (i, a.name)
            for i, a in enumerate(kernel._schema.arguments)
            if a.alias_info and a.alias_info.is_write
        ],
        torch.Tag.nondeterministic_seeded in kernel.tags,
        torch.Tag.dynamic_output_shape in kernel.tags,
    )


def _sizing(kernel: OpOverload, args: tuple[Any, ...]) -> list[int]:
    """The storages whose values decide the result's shape: of indices, only masks do."""
    if kernel is aten.index.Tensor:
        return [view.storage for view in views(args[1]) if view.dtype in (torch.bool, torch.uint8)]
    return [view.storage for view in views(args[1:] if kernel is aten.masked_select.default else args)]

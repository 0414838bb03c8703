"""What a model's arithmetic costs, and whether autograd can see all of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bbvi.core.operations import name_of
from bbvi.core.singular import endangers, may_endanger
from bbvi.errors import InputError

# Operations that are flat or hidden to autograd, though their result moves with their input.
STEPPED = frozenset(
    "gt ge lt le greater greater_equal less less_equal sign sgn signbit heaviside threshold floor ceil round "  # noqa: SIM905
    "trunc frac fmod remainder mod floordiv floor_divide argmax argmin argsort sort topk max min bucketize "
    "searchsorted detach item tolist float int long bool index tensor as_tensor array numpy".split()
)


class Watch(TorchFunctionMode):
    """Counts the operations on latents and the elements they produce, and notes those that may jump,
    that write a latent into an existing tensor, or that are singular.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operations = self.elements = 0
        self.may_jump = self.mutates = self.singular = False
        self._searched: dict[bool, set[Any]] = {False: set(), True: set()}
        self.foresees = True  # whether to look for operations that are singular only at other values
        self._on = True

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._on = False
        try:
            yield
        finally:
            self._on = True

    def trust(self, latent: Tensor) -> None:
        """The bijection that gave a latent is no cause for suspicion, though torch's may clamp."""
        for nodes in self._searched.values():
            nodes.add(latent.grad_fn)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        constant = bool(args) and isinstance(args[0], Tensor) and not args[0].requires_grad
        result = func(*args, **(kwargs or {}))
        self.singular = self.singular or endangers(name_of(func), args, result)
        if not self._on:
            return result
        if self.foresees and not self.singular:
            self.singular = may_endanger(name_of(func), args, result, self._searched)
        name = getattr(func, "__name__", "").strip("_")
        if name == "tensor" and isinstance(args[0], float) and args[0] % 1 and not result.is_floating_point():
            raise InputError(
                f"torch rounds the parameter {args[0]} to a whole number, because another parameter of the "
                "same distribution is an integer tensor. Convert that one with .double()."
            )
        if any(isinstance(argument, Tensor) and argument.requires_grad for argument in tree_leaves(args)):
            cut = name in ("to", "type") and isinstance(result, Tensor) and not result.is_floating_point()
            self.may_jump |= cut or (name in STEPPED and result is not args[0])
            self.mutates |= name == "setitem" or (constant and args[0].requires_grad)
        if isinstance(result, Tensor) and result.is_floating_point():
            self.operations += 1
            self.elements += result.numel() * (result.requires_grad and not result._is_view())
        return result

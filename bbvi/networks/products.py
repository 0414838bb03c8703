"""A linear layer whose large products go to the quickest routine that the processor has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

LARGE = 2**20  # multiplications, below which a call's overhead outweighs any gain
LARGE_WEIGHT = 2**15  # elements, below which casting costs more than bfloat16 saves
_REDUCED: ContextVar[bool | None] = ContextVar("reduced", default=None)


@contextmanager
def quick_products(*, reduced: bool = False) -> Iterator[None]:
    """Inside, `Dense` may use oneDNN, and bfloat16 if ``reduced``. Outside it also runs under `vmap`."""
    token = _REDUCED.set(reduced)
    try:
        yield
    finally:
        _REDUCED.reset(token)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in it; emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)
    return device.type == "cpu" and _has_onednn() and native()


def reducible(layer: nn.Module) -> bool:
    """Whether bfloat16 would pay in it."""
    plain = isinstance(layer, Dense) or type(layer) is nn.Linear
    return plain and layer.weight.dtype == torch.float32 and layer.weight.numel() >= LARGE_WEIGHT  # type: ignore[operator]


@contextmanager
def as_dense(layers: Sequence[nn.Module]) -> Iterator[None]:
    """The user's own `nn.Linear` layers, with the products of `Dense` for the length of a call."""
    try:
        for layer in layers:
            layer.__class__ = Dense
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Linear


def linear_layers(network: nn.Module) -> list[nn.Module]:
    return [layer for layer in network.modules() if type(layer) is nn.Linear]


class Dense(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        reduced = None if torch._C._are_functorch_transforms_active() else _REDUCED.get()
        if reduced and reducible(self):
            product = nn.functional.linear(input.bfloat16(), self.weight.bfloat16()).float()
            return product if self.bias is None else product.add_(self.bias)
        suits = reduced is not None and input.is_cpu and input.dtype == torch.float32 and input.dim() == 2
        if suits and len(input) * self.weight.numel() >= LARGE and _has_onednn():
            return _OneDNNLinear.apply(input, self.weight, self.bias)
        return super().forward(input)


class _OneDNNLinear(torch.autograd.Function):
    """torch sends float32 products to MKL, which on AMD processors runs at half of oneDNN's speed."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(input, weight)
        return _linear(input, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), wanted = context.saved_tensors, context.needs_input_grad
        linear = nn.functional.linear if torch.is_grad_enabled() else _linear  # which has no gradient itself
        return (
            linear(gradient, weight.T) if wanted[0] else None,
            linear(gradient.T, input.contiguous().T) if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
        )


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


@cache
def _has_onednn() -> bool:
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return on_x86 and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")

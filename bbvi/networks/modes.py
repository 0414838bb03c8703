"""Training and evaluation modes, which decide what dropout and batch normalisation do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    try:
        network.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def frozen(networks: Iterable[nn.Module]) -> list[nn.Module]:
    """The parts that training must leave in evaluation mode.

    They are those whose weights are all fixed, and those that the user has put in that mode by themselves.
    """
    found = []
    for network in networks:
        for module in network.modules():
            weights = list(module.parameters())
            if (weights and not any(w.requires_grad for w in weights)) or (
                network.training > module.training
            ):
                found.append(module)
    return found


def train(network: nn.Module, held: Iterable[nn.Module]) -> None:
    network.train()
    for module in held:
        module.eval()

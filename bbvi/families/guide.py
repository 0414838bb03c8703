"""All of q, as one module."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bbvi.core.centring import Pull
from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.errors import InputError
from bbvi.families.conditional import Conditional
from bbvi.families.encoder import Encoder
from bbvi.families.family import Family
from bbvi.families.flow import Flow
from bbvi.families.gaussian import Gaussian
from bbvi.families.low_rank import LowRank, MeanField
from bbvi.families.refinement import Adjusted, Refinement
from bbvi.networks.layers import own_network
from bbvi.settings import Settings
from bbvi.torch_state import seeded

REFINEMENTS: dict[str, type[Refinement]] = {kind.name: kind for kind in (Adjusted, MeanField, LowRank, Flow)}


class Tensors(nn.Module):
    """Named tensors that an update replaces whole, so their names and shapes may change as a fit goes on."""

    @property
    def values(self) -> Values:
        return {k.replace("%2E", "."): v for k, v in self._parameters.items() if v is not None}

    def hold(self, values: Mapping[str, Tensor]) -> None:
        self._parameters = {k.replace(".", "%2E"): nn.Parameter(v.detach(), False) for k, v in values.items()}


class Guide(nn.Module):
    """q is the product of these parts. One that a fit does not use is empty or None.

    Attributes:
        gaussian: a Gaussian on the unconstrained vector of the latents that no part below covers.
        adjusted, mean_field, low_rank, flow: at most one `Refinement`, whose frame that Gaussian is.
        conditional: a `Conditional`, which takes the place of that Gaussian.
        logits: a categorical factor for each element of the discrete latents among them.
        pulls: how the latents of a hierarchy are re-centred, which fixes that vector's coordinates.
        modes: a rough Gaussian for each of the posterior's modes, if it has several; the first is q's.
        encoder: a network from each row to its locals.
        custom: the user's own guide.
        factors: the natural parameters of a conjugate model's factors.
        converged: whether the fit that made it met its stopping rule.
    """

    converged: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("converged", torch.tensor(False))
        self.gaussian, self.conditional, self.logits = Tensors(), Tensors(), Tensors()
        self.pulls, self.modes, self.factors = Tensors(), Tensors(), Tensors()
        self.custom: Callable[..., Any] | None = settings.guide
        self.reached: nn.Module | None = None  # weights that it names but does not hold
        self.auxiliary: nn.Module | None = None  # those of the user's objective
        self.encoder: Encoder | None = None
        self.network = None if settings.encoder is None else own_network(settings.encoder, "encoder")

    @property
    def refinement(self) -> Refinement | None:
        return next((part for part in self.children() if isinstance(part, Refinement)), None)

    @property
    def family(self) -> Family:
        """q of the latents that neither the encoder nor the user's guide covers."""
        frame, held = Gaussian.from_tensors(self.gaussian.values), self.conditional.values
        return Family(
            Conditional.from_tensors(frame, held) if held else self.refinement or frame, self.logits.values
        )

    @family.setter
    def family(self, family: Family) -> None:
        if self.refinement:
            delattr(self, self.refinement.name)
        if isinstance(family.continuous, Refinement):
            self.add_module(family.continuous.name, family.continuous)
        self.gaussian.hold(family.frame.tensors())
        self.conditional.hold(
            family.continuous.tensors() if isinstance(family.continuous, Conditional) else {}
        )
        self.logits.hold(family.logits)

    def refined(self, name: str, frame: Gaussian) -> Refinement:
        with seeded(self.settings.seed):
            return REFINEMENTS[name](frame, self.settings)

    def refine(self, name: str) -> Refinement:
        """Give q the free parameters of the named family, starting from its Gaussian."""
        family = self.family
        if self.refinement is None:
            self.family = Family(self.refined(name, family.frame), family.logits)
        self.logits.requires_grad_()
        return self.refinement  # type: ignore[return-value]

    def settle(self) -> None:
        """Once an optimiser is done: a Gaussian needs no free parameters."""
        if isinstance(refinement := self.refinement, Adjusted):
            with torch.no_grad():
                self.family = Family(refinement.gaussian(), self.logits.values)
        self.logits.requires_grad_(False)

    def hold_coordinates(self, joint: Joint) -> None:
        held = {"recentred": torch.tensor(joint.recentre)}
        for name, pull in joint.pulls.items():
            held |= {f"{name}/precision": pull.precision, f"{name}/shift": pull.shift}
            held |= {f"{name}/link/{parent}": link for parent, link in pull.links.items()}
        self.pulls.hold(held)

    def held_pulls(self, names: list[str]) -> dict[str, Pull]:
        held = self.pulls.values
        return {
            name: Pull(
                held[f"{name}/precision"],
                held[f"{name}/shift"],
                {parent: held[key] for parent in names if (key := f"{name}/link/{parent}") in held},
            )
            for name in names
            if f"{name}/shift" in held
        }

    def take_encoder(self, build: Callable[[nn.Module | None], Encoder]) -> Encoder:
        """The encoder that ``build`` makes around the user's network, which from then on is part of it."""
        if self.encoder is None:
            self.encoder, self.network = build(self.network), None
        return self.encoder

    def restore(self, state: Values) -> None:
        """As `load_state_dict`, but the parts take on the shapes that they had."""
        for name, part in self.named_children():
            if isinstance(part, Tensors):
                part.hold({key: value.clone() for key, value in within(state, name).items()})
        if self.gaussian.values and not self.conditional.values:
            self.family = Family(Gaussian.from_tensors(self.gaussian.values), self.logits.values)
        for name in REFINEMENTS:
            if within(state, name):
                self.refine(name)
        if self.encoder:
            self.encoder.take_head_of(within(state, "encoder"))
        try:
            self.load_state_dict(state)
        except RuntimeError as error:
            how = f"its weights do not fit ({' '.join(str(error).split()):.300})"
            raise InputError(f"The guide differs from the run's: {how}.") from None


def within(state: Values, part: str) -> Values:
    """The entries of a state dict that belong to one of its modules."""
    return {key.removeprefix(f"{part}."): value for key, value in state.items() if key.startswith(f"{part}.")}

"""The user's own q: a callable that gives some latents their distributions."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to

from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.sites import Site
from bbvi.core.supports import elementary
from bbvi.data.dataset import Batch
from bbvi.errors import InputError
from bbvi.families.draw import Draw, by_row

FAR = 12.0  # on the unconstrained scale: beyond any draw, yet inside the support in float32
OTHER_ROWS = 256


@dataclass
class Sampler:
    """The ``latent`` that a guide is called with. It draws each global once, and each local for every row.

    The batch may be ``copies`` of the same rows end to end, which makes so many draws of their locals.
    """

    rows: int
    copies: int = 1
    score: bool = False  # take the score function even where there is an `rsample`
    known: Values = field(default_factory=dict)  # globals that keep these values
    draws: dict[str, Draw] = field(default_factory=dict)

    def __call__(self, name: str, q: Distribution) -> Tensor:
        if name in self.known:
            return self.known[name]
        return self._draw(name, q, lambda value: value[None], lambda term: term.sum()[None])

    def local(self, name: str, q: Distribution) -> Tensor:
        if isinstance(q, Distribution) and not q.batch_shape:
            q = q.expand(torch.Size([self.rows]))
        if isinstance(q, Distribution) and q.batch_shape[0] != self.rows:
            raise InputError(
                f"The guide's q for local latent {name!r} has batch shape {tuple(q.batch_shape)}, which "
                f"must start with the batch's {self.rows} rows."
            )

        def unfolded(value: Tensor) -> Tensor:
            return value.unflatten(0, (self.copies, -1))

        return self._draw(name, q, unfolded, lambda term: by_row(unfolded(term)))

    def _draw(
        self, name: str, q: Any, arranged: Callable[[Tensor], Tensor], summed: Callable[[Tensor], Tensor]
    ) -> Tensor:
        if not isinstance(q, Distribution):
            raise InputError(f"The guide's q for {name!r} must be a Distribution, not {type(q).__name__}.")
        if name in self.draws:
            raise InputError(f"The guide draws latent {name!r} twice.")
        scored = self.score or not q.has_rsample
        value = q.sample() if scored else q.rsample()
        log_q = summed(q.log_prob(value))

        def through_path() -> Tensor:
            fixed = summed(q.log_prob(value.detach()))
            return log_q - (fixed - fixed.detach())

        self.draws[name] = Draw({name: arranged(value)}, log_q, scored, q, through_path)
        return value


def sample(guide: Callable[..., Any], batch: Batch, **options: Any) -> dict[str, Draw]:
    guide(sampler := Sampler(batch.size, **options), batch)
    return sampler.draws


def stacked(runs: list[dict[str, Draw]]) -> dict[str, Draw]:
    """The draws of several runs, as those of one."""

    def joined(name: str, draws: list[Draw]) -> Draw:
        inputs, log_q = torch.cat([d.inputs[name] for d in draws]), torch.cat([d.log_q for d in draws])
        first = draws[0]
        return Draw(
            {name: inputs}, log_q, first.scored, first.q, lambda: torch.cat([d.path_log_q() for d in draws])
        )

    return {name: joined(name, [run[name] for run in runs]) for name in runs[0]}


def survey(guide: Callable[..., Any], joint: Joint) -> tuple[dict[str, Draw], bool]:
    """One checked run of the guide, and whether it can be given any rows, in any order."""
    with torch.no_grad():
        few = _Watched(joint.data.batch(joint.data.random_rows(min(2, joint.probe.size), 0)).repeated(2))
        with suppress(RuntimeError, IndexError, ValueError):
            draws = sample(guide, few)
            if not few.asked_for_rows and joint.rows_independent and not _globals_read(guide, joint, draws):
                return _checked(draws, joint, few), True
        whole = joint.data.whole()
        return _checked(sample(guide, whole), joint, whole), False


def _globals_read(guide: Callable[..., Any], joint: Joint, draws: dict[str, Draw]) -> bool:
    """Whether q of a global depends on the rows, as one centred on their mean does."""
    shared = {name: draw for name, draw in draws.items() if not draw.local}
    if not shared:
        return False
    others = joint.data.batch(joint.data.random_rows(min(OTHER_ROWS, len(joint.data)), 1))
    again = log_densities(guide, others, {name: draw.inputs[name][0] for name, draw in shared.items()})[1]
    return not all(torch.allclose(again[name], draw.log_q[0], 0, 0, True) for name, draw in shared.items())


def log_densities(guide: Callable[..., Any], batch: Batch, point: Values) -> tuple[Values, Values]:
    """The latents' values, drawn where ``point`` has none, and log q of each."""
    guide(latent := _Scorer(batch.size, dict(point)), batch)
    return latent.values, latent.terms


@dataclass
class _Scorer:
    rows: int
    values: Values
    terms: Values = field(default_factory=dict)

    def __call__(self, name: str, q: Distribution) -> Tensor:
        if name not in self.values:
            self.values[name] = q.sample()
        self.terms[name] = q.log_prob(self.values[name]).sum()
        return self.values[name]

    def local(self, name: str, q: Distribution) -> Tensor:
        return self(name, q if q.batch_shape else q.expand(torch.Size([self.rows])))


class _Watched(Batch):
    """Notes whether the guide asks which rows these are, as one with parameters for each row must."""

    asked_for_rows = False

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch, batch.levels, batch.rows, batch.constants)

    def __getattribute__(self, name: str) -> Any:
        if name == "rows":
            self.asked_for_rows = True
        return super().__getattribute__(name)


def _checked(draws: dict[str, Draw], joint: Joint, batch: Batch) -> dict[str, Draw]:
    if not draws:
        raise InputError("The guide draws no latent. It must call latent(name, q) or latent.local(name, q).")
    for name, draw in draws.items():
        if name not in joint.sites:
            raise InputError(f"The guide draws {name!r}, but the model's latents are {list(joint.sites)}.")
        site, prior = joint.sites[name], joint.trace.priors[name]
        if draw.local != site.local:
            raise InputError(f"The guide must draw {name!r} as the model does, by {_handle(site)}.")
        wanted = (torch.Size([batch.size]) if site.local else prior.batch_shape) + prior.event_shape
        if (shape := draw.inputs[name].shape[1:]) != wanted:
            raise InputError(f"The guide draws {name!r} with shape {tuple(shape)}, not {tuple(wanted)}.")
        if not _inside(draw.q, prior):
            raise InputError(
                f"The guide's {type(elementary(draw.q)).__name__} for {name!r} can draw values that its "  # type: ignore[arg-type]
                f"{type(elementary(prior)).__name__} prior rules out. Give it a q within the prior's support."
            )
    return draws


def _handle(site: Site) -> str:
    return "latent.local(name, q)" if site.local else "latent(name, q)"


def _inside(q: Any, prior: Any) -> bool:
    """Whether q's outermost values are possible under the prior, as far as their supports tell."""
    q = elementary(q)
    try:
        if q.has_enumerate_support:
            extremes = q.enumerate_support()
        else:
            transform, shape = biject_to(q.support), q.batch_shape + q.event_shape
            free = FAR * torch.ones(transform.inverse_shape(shape))
            extremes = transform(torch.stack([free, -free]))
        return bool(prior.support.check(extremes).all())
    except (NotImplementedError, RuntimeError, ValueError):
        return True

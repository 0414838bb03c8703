"""One run of a model that finds its latents and where they start."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, MixtureSameFamily, Transform

from bbvi.core.bijections import bijection
from bbvi.core.centring import placement
from bbvi.core.densities import log_prob, sample
from bbvi.core.latent import Values
from bbvi.core.observations import check_shape, observe, support_of
from bbvi.core.supports import elementary, stated_support
from bbvi.core.watch import Watch
from bbvi.data.dataset import Batch
from bbvi.errors import InputError

HINTS = {
    "used as indices must be": "Numeric columns arrive as floats; index with batch[...].long().",
    "same dtype|expected scalar type": "Models run in float64; convert tensors made outside with .double().",
}
START_DRAWS = 15
START_BONUS = 3.0  # added to the logit of a discrete latent's given start


@dataclass(frozen=True)
class Site:
    """A latent. q works on its *inputs*: unconstrained reals, or labels that index ``options``."""

    name: str
    local: bool
    shape: torch.Size  # of its inputs, without the axis of rows
    options: Tensor | None = None  # the values that each element of a discrete latent can take
    recentred: bool = False
    joint: bool = False  # its prior correlates its elements
    centre: Tensor | None = None  # if it goes round a circle, the direction for which its inputs are zero

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def categories(self) -> int:
        return 0 if self.options is None else len(self.options)


@dataclass
class Trace:
    """The `Latent` of a first run. Latents start at ``given`` values, their ``init``, or mid-prior."""

    rows: int
    given: Values = field(default_factory=dict)
    recentre: bool = True
    differentiable: bool = True
    centres: Values = field(default_factory=dict)  # see `Site.centre`
    sites: dict[str, Site] = field(default_factory=dict)
    start: Values = field(default_factory=dict)  # inputs
    values: Values = field(default_factory=dict)  # the latents there
    spread: Values = field(default_factory=dict)  # the prior's scale on the inputs, where known
    logits: Values = field(default_factory=dict)  # where the factors of discrete latents start
    priors: dict[str, Distribution] = field(default_factory=dict)
    has_factor: bool = False
    has_local_factor: bool = False
    moving_support: bool = False  # whether the latents decide which observations are possible
    impossible: list[int] = field(default_factory=list)  # rows outside a support that they do not decide
    watch: Watch = field(default_factory=Watch)
    output: Any = None

    def __call__(self, name: str, prior: Distribution, init: Any = None) -> Tensor:
        with self.watch.paused():
            return self._declare(name, prior, init, local=False)

    def local(self, name: str, prior: Distribution, init: Any = None) -> Tensor:
        with self.watch.paused():
            return self._declare(name, prior, init, local=True)

    def factor(self, name: str, value: Tensor) -> None:
        self.has_factor = True

    def local_factor(self, name: str, values: Tensor) -> None:
        self.has_local_factor = True
        if torch.as_tensor(values).shape != (self.rows,):
            shape = tuple(torch.as_tensor(values).shape)
            raise InputError(
                f"Local factor {name!r} has shape {shape}; it needs one value a row, ({self.rows},)."
            )

    def observe(self, batch: Batch, observed: str | None) -> None:
        with self.watch.paused():
            check_shape(self.output, batch, observed)
            possible, edges = support_of(self.output, batch, observed)
        discrete = any(site.categories for site in self.sites.values())
        self.watch.may_jump |= any(edge.requires_grad for edge in edges)
        self.moving_support = any(discrete or edge.requires_grad or not self.differentiable for edge in edges)
        self.impossible = [] if self.moving_support else (~possible).nonzero()[:, 0].tolist()
        # The branches in torch's densities and in ours are safe.
        self.watch.foresees = not type(self.output).__module__.startswith(("torch.", "bbvi."))
        if not self.impossible:
            self.has_factor |= observe(self.output, batch, observed).dim() == 0

    def _declare(self, name: str, prior: Distribution, init: Any, local: bool) -> Tensor:
        if not isinstance(prior, Distribution):
            raise InputError(
                f"The prior of latent {name!r} must be a Distribution, not {type(prior).__name__}."
            )
        if name in self.sites:
            raise InputError(f"The model declares latent {name!r} twice; give each latent its own name.")
        if local and prior.batch_shape not in ((), (self.rows,)):
            raise InputError(
                f"The prior of local latent {name!r} has batch shape {tuple(prior.batch_shape)}, not () or "
                f"(rows,) = ({self.rows},). For a vector in each row, wrap it in Independent(prior, 1)."
            )
        self.priors[name] = prior
        shape = torch.Size([self.rows] if local else prior.batch_shape) + prior.event_shape
        init = self.given.get(name, init)
        if init is not None:
            init = _expanded(name, torch.as_tensor(init).detach(), shape)
        declare = self._discrete if _component(prior).has_enumerate_support else self._continuous
        value = declare(name, prior, init, shape, local)
        self.values[name] = value.detach()
        self.watch.trust(value)
        return value

    def _discrete(self, name: str, prior: Distribution, init: Any, shape: torch.Size, local: bool) -> Tensor:
        event = elementary(prior).event_shape
        try:
            options = _component(prior).enumerate_support(expand=False).detach().reshape(-1, *event)
        except NotImplementedError as error:
            raise InputError(f"The elements of discrete latent {name!r} must share their values.") from error
        elements = shape[: len(shape) - len(event)]
        value = sample(prior.expand((self.rows,)) if local else prior) if init is None else init
        matches = value.reshape(*elements, 1, -1) == options.reshape(len(options), -1)
        self.start[name] = matches.all(-1).int().argmax(-1)
        every = options.reshape(-1, *[1] * len(elements), *event)
        logits = log_prob(elementary(prior), every).detach().movedim(0, -1).expand(*elements, -1)
        self.logits[name] = logits + (0 if init is None else START_BONUS * matches.all(-1))
        self.sites[name] = Site(name, local, elements[local:], options)
        return options[self.start[name]]

    def _continuous(
        self, name: str, prior: Distribution, init: Any, shape: torch.Size, local: bool
    ) -> Tensor:
        try:
            transform = bijection(prior, centre := self.centres.get(name))
        except NotImplementedError:
            fault = (
                "states no support. Give its class one, such as support = constraints.real_vector"
                if stated_support(prior) is None
                else "is neither continuous nor finite. For a count, use a Categorical over as many values "
                "as matter"
            )
            kind = type(elementary(prior)).__name__
            raise InputError(f"Latent {name!r} has a {kind} prior, which {fault}.") from None
        place = placement(prior)
        depends = place is not None and (place.loc.requires_grad or place.scale.requires_grad)
        free_shape = transform.inverse_shape(shape)
        with torch.no_grad():
            if init is not None:
                free = transform.inv(init.to(torch.get_default_dtype()))
                if not free.isfinite().all():
                    raise InputError(f"The start given for latent {name!r} is outside its prior's support.")
            else:
                free = (middle(prior, transform) if centre is None else torch.zeros(())).expand(free_shape)
            if recentred := place is not None and depends and self.recentre:
                free = place.invert(free)
            elif place is not None and not place.joint:
                self.spread[name] = place.scale.detach().expand(free_shape)
        self.start[name] = free.detach().to(torch.get_default_dtype()).clone()
        joint = bool(place and place.joint)
        self.sites[name] = Site(name, local, free_shape[local:], None, recentred, joint, centre)
        free = self.start[name].clone().requires_grad_(self.differentiable)
        return transform(place.apply(free, None)[0] if place is not None and recentred else free)


def trace(
    model: Callable[..., Any],
    observed: str | None,
    batch: Batch,
    given: Values,
    *,
    recentre: bool,
    centres: Values | None = None,
) -> Trace:
    """Run the model once. One that leaves torch, say for NumPy, is run again without gradients."""

    def run(differentiable: bool) -> Trace:
        found = Trace(batch.size, given, recentre, differentiable, centres or {})
        with torch.enable_grad(), found.watch:
            found.output = model(found, batch)
            if found.output is not None:
                found.observe(batch, observed)
        return found

    try:
        return run(differentiable=True)
    except (RuntimeError, IndexError) as error:
        for symptom, hint in HINTS.items():
            if re.search(symptom, str(error)):
                raise InputError(f"{error}. {hint}").with_traceback(error.__traceback__) from None
        if "requires grad" not in str(error):
            raise
    return run(differentiable=False)


def _expanded(name: str, value: Tensor, shape: torch.Size) -> Tensor:
    try:
        return value.to(torch.get_default_device()).expand(shape)
    except RuntimeError:
        given = tuple(value.shape)
        raise InputError(f"The start for latent {name!r} has shape {given}, not {tuple(shape)}.") from None


def _component(prior: Distribution) -> Distribution:
    """The prior without its wrappers; for a mixture, its components."""
    prior = elementary(prior)
    return _component(prior.component_distribution) if isinstance(prior, MixtureSameFamily) else prior


def middle(prior: Distribution, transform: Transform) -> Tensor:
    """A typical point of the prior in unconstrained space: its location, mean or median, else zero."""
    if place := placement(prior):
        return place.loc
    with suppress(NotImplementedError, torch.linalg.LinAlgError):
        if (mean := transform.inv(prior.mean)).isfinite().all():
            return mean
    with suppress(NotImplementedError, torch.linalg.LinAlgError):
        median = transform.inv(sample(prior, (START_DRAWS,))).median(0).values
        # A vague prior's median can be e⁷⁰⁰, far out on a plateau that is highest near zero.
        zero = torch.zeros_like(median)
        if median.isfinite().all() and _level(prior, transform, median) > _level(prior, transform, zero):
            return median
    return torch.zeros(())


def _level(prior: Distribution, transform: Transform, free: Tensor) -> Tensor:
    value = transform(free)
    level = log_prob(prior, value).sum() + transform.log_abs_det_jacobian(free, value).sum()
    return level.nan_to_num(-math.inf)

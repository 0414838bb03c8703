"""A guide draws, the model's `Joint` scores the draws, and the result is `Terms`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bbvi.core.joint import Joint, label_combinations
from bbvi.core.latent import Values
from bbvi.core.layout import Layout
from bbvi.data.dataset import Batch
from bbvi.families import custom
from bbvi.families.draw import Draw, by_row
from bbvi.families.encoder import Autoencoder
from bbvi.families.family import Family
from bbvi.families.guide import Guide
from bbvi.networks.layers import is_deep
from bbvi.objectives.terms import Terms, total
from bbvi.torch_state import seeded

VECTOR = ""  # names the draw of the unconstrained vector


@dataclass
class Evaluator:
    """The ``summed`` locals are summed out, and the ``scored`` latents take the score function.

    If ``nested``, q of a row's locals needs only that row. Further draws of them are then further rows: the
    model runs once, without `vmap`, and its networks see one large batch.
    """

    joint: Joint
    guide: Guide
    summed: frozenset[str] = frozenset()
    scored: frozenset[str] = frozenset()
    nested: bool = False
    total_rows: float = 1.0

    def __post_init__(self) -> None:
        sites, encoder = self.joint.sites, self.guide.encoder
        covered = {*self.summed, *self.joint.direct, *(encoder.each if encoder else ())}
        self.free = [site for site in sites.values() if site.name not in covered]  # those of `Guide.family`
        self.layout = Layout(self.free, len(self.joint.data))
        self.labels = label_combinations([site for site in sites.values() if site.name in self.summed])
        self.combinations = max(map(len, self.labels.values()), default=1)
        self.autoencoder = self.joint.model if isinstance(self.joint.model, Autoencoder) else None
        self.decodes = bool(self.autoencoder) or (self.nested and is_deep(self.joint.model))  # at some cost
        probe = self.joint.probe
        cells = (
            value[0].numel()
            for name, value in probe.items()
            if name not in probe.constants and torch.is_tensor(value)
        )
        self.row_cells = len(encoder.centre) if encoder else sum(cells)

    @property
    def exchangeable(self) -> bool:
        """Whether any rows can stand in for all: they are independent, and q has no part for each."""
        drawn = (site for site in self.joint.sites.values() if site.local and site.name not in self.summed)
        return self.nested or not (any(drawn) or self.joint.coupled)

    def __call__(self, batch: Batch, draws: int, random: torch.Generator) -> Terms:
        return (
            next(self.given_globals(batch, draws, random))
            if self.nested
            else self.jointly(batch, draws, random)
        )

    def jointly(
        self,
        batch: Batch,
        draws: int,
        random: torch.Generator,
        *,
        known: Values | None = None,
        factors: Values | None = None,
    ) -> Terms:
        """So many draws of every latent, or of the locals under so many ``known`` values of the globals."""
        drawn = self._from_encoder(batch, draws, random, factors) | self._from_custom(
            batch, draws, random, known
        )
        drawn |= {} if known else self._from_family(draws, random)
        found = self.joint(_inputs(drawn), batch, known=known, record=random)
        shape = (draws, batch.size)
        return Terms(
            found.likelihood.expand(shape),
            found.local_prior.expand(shape),
            _log_q(drawn, shape),
            (found.prior + found.factors).expand(draws),
            _log_q(drawn, (draws,)),
            {name: value.expand(draws, *value.shape[1:]) for name, value in found.values.items()},
            batch,
            self.total_rows,
            drawn,
        )

    def values(self, batch: Batch, draws: int, random: torch.Generator, names: list[str]) -> Values:
        """Draws of these latents, for which the model is run no further than it must be."""
        if self.summed:
            values = self.jointly(batch, draws, random).values
            return {name: values[name] for name in names}
        drawn = self._from_encoder(batch, draws, random) | self._from_custom(batch, draws, random, None)
        inputs, sites = _inputs(drawn | self._from_family(draws, random)), self.joint.sites
        local = [name for name in names if sites[name].local]
        if not self.nested:
            return self.joint.declared(inputs, batch, names)
        first = {name: value[:, :1] if sites[name].local else value for name, value in inputs.items()}
        shared = self.joint.declared(first, batch.take(slice(0, 1)), [k for k in names if k not in local])
        values = shared | self.joint.declared(inputs, batch, local)
        return {name: values[name] for name in names}

    def given_globals(
        self,
        batch: Batch,
        draws: int,
        random: torch.Generator,
        *,
        count: int = 1,
        known: Values | None = None,
        factors: Values | None = None,
        keys: Tensor | None = None,
    ) -> Iterator[Terms]:
        """The same draws of the locals under each of ``count`` draws of the globals, or ``known`` ones."""
        own = self._from_encoder(batch, draws, random, factors, keys)
        if self.guide.custom is not None:
            with seeded(_seed(random)):
                score = bool(self.scored & self.joint.direct)
                own |= custom.sample(
                    self.guide.custom, batch.repeated(draws), copies=draws, score=score, known=known or {}
                )
        shared = {} if known else self._from_family(count, random)
        for index in range(count):
            drawn = own | {name: _one(draw, index) if count > 1 else draw for name, draw in shared.items()}
            rows = self.joint.as_rows(_inputs(drawn), batch, draws, self.labels, known or {})
            log_q, shared_log_q = _log_q(drawn, (draws, batch.size)), _log_q(drawn, (1,))
            yield Terms(
                rows.likelihood,
                rows.local_prior,
                log_q,
                rows.shared,
                shared_log_q,
                rows.by_draw(),
                batch,
                self.total_rows,
                drawn,
                rows,
            )

    def imitation(self, terms: Terms, factors: Values) -> Tensor:
        """E[log q] of the summed-out locals under their exact conditional, which teaches the encoder them."""
        assert self.guide.encoder
        assert terms.rows
        assert terms.rows.conditional is not None
        heads, weights = self.guide.encoder.each, terms.rows.conditional.mean(1)
        return total(
            [(weights * heads[k].log_prob(factors[k], v)).sum(0).mean() for k, v in self.labels.items()]
        )

    def _from_encoder(
        self,
        batch: Batch,
        draws: int,
        random: torch.Generator,
        factors: Values | None = None,
        keys: Tensor | None = None,
    ) -> dict[str, Draw]:
        if (encoder := self.guide.encoder) is None:
            return {}
        return encoder.draws(factors or encoder.factors(batch), draws, random, keys, self.summed, self.scored)

    def _from_custom(
        self, batch: Batch, draws: int, random: torch.Generator, known: Values | None
    ) -> dict[str, Draw]:
        if (guide := self.guide.custom) is None:
            return {}
        score = bool(self.scored & self.joint.direct)
        with seeded(_seed(random)):
            if self.nested and all(self.joint.sites[name].local for name in self.joint.direct):
                return custom.sample(guide, batch.repeated(draws), copies=draws, score=score)
            each = ({name: value[k] for name, value in (known or {}).items()} for k in range(draws))
            return custom.stacked([custom.sample(guide, batch, score=score, known=values) for values in each])

    def _from_family(self, count: int, random: torch.Generator) -> dict[str, Draw]:
        if not self.free:
            return {}
        whole, drawn = self.guide.family, {}
        family = Family(whole.continuous, {s.name: whole.logits[s.name] for s in self.free if s.categories})
        # Antithetic pairs cancel noise from an ELBO, but draws that are compared must be independent.
        noise = (
            family.noise(count, random, matched=False).first(count)
            if self.nested and count > 1
            else family.independent_noise(count, random)
        )
        found = family.draw(noise)
        for name, labels in found.labels.items():
            log_q = family.logits[name].log_softmax(-1)[None].take_along_dim(labels[..., None], -1)[..., 0]
            log_q = by_row(log_q) if self.joint.sites[name].local else log_q.reshape(count, -1).sum(1)
            drawn[name] = Draw({name: labels}, log_q, scored=True)
        if self.layout.size:
            log_q = found.log_q
            for draw in drawn.values():
                log_q = log_q - draw.log_q.detach().reshape(count, -1).sum(1)
            drawn[VECTOR] = self._vector(family, noise.normal, found.points, log_q)
        return drawn

    def _vector(self, family: Family, noise: Tensor, points: Tensor, log_q: Tensor) -> Draw:
        def through_path() -> Tensor:
            with torch.no_grad():
                score = family.continuous.score(noise)
            return log_q.detach() + (score * (points - points.detach())).sum(1)

        if any(site.name in self.scored for site in self.layout.globals + self.layout.locals):
            fixed = log_q - (through_path() - log_q.detach())
            return Draw(self.layout.unpack(*self.layout.split(points.detach())), fixed, scored=True)
        inputs = self.layout.unpack(*self.layout.split(points))
        return (
            Draw(inputs, log_q, False, None, through_path, points)
            if family.has_score and not self.decodes  # beside a network's noise, it would gain nothing
            else Draw(inputs, log_q)
        )


def _one(draw: Draw, index: int) -> Draw:
    part = slice(index, index + 1)
    inputs = {name: value[part] for name, value in draw.inputs.items()}
    return replace(
        draw, inputs=inputs, log_q=draw.log_q[part], through_path=lambda: draw.path_log_q()[part], path=None
    )


def _inputs(drawn: dict[str, Draw]) -> Values:
    return {name: value for draw in drawn.values() for name, value in draw.inputs.items()}


def _log_q(drawn: dict[str, Draw], shape: tuple[int, ...]) -> Tensor:
    terms = [draw.log_q for draw in drawn.values() if draw.log_q.dim() == len(shape)]
    return total(terms) if terms else torch.zeros(shape)


def _seed(random: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=random))

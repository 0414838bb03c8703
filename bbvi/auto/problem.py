"""A model, its rows and a guide, put together as the settings ask: what the stages of a plan work on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bbvi.auto import encoders, methods, sizing
from bbvi.auto.methods import Loop
from bbvi.conjugate.engine import Engine
from bbvi.core.checks import check_data
from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.model import Model
from bbvi.core.target import Target
from bbvi.data.dataset import Dataset
from bbvi.errors import InputError
from bbvi.families import custom
from bbvi.families.draw import Draw
from bbvi.families.encoder import Autoencoder
from bbvi.families.family import Family
from bbvi.families.guide import REFINEMENTS, Guide
from bbvi.networks.modes import evaluating
from bbvi.objectives import ELBO, Renyi
from bbvi.objectives.estimator import Estimator, estimator_for
from bbvi.objectives.evaluator import Evaluator
from bbvi.objectives.gradients import Objective
from bbvi.settings import Settings
from bbvi.torch_state import seeded

PROBE_ROWS = 64


@dataclass(frozen=True)
class Ending:
    """Of a stage."""

    bound: float = -math.inf
    gain: float = 0.0
    converged: bool = False
    stationary: bool = False


class Problem:
    """q is one of three things, and the attributes of the other two are not set.

    A conjugate model's factors, with their ``engine``. A `Family` of all the latents, with its ``estimator``.
    Or, if ``guided``, an encoder or the user's guide, with a `Family` of the rest and their ``evaluator``.
    """

    def __init__(self, model: Model, data: Dataset, settings: Settings, guide: Guide, loop: Loop) -> None:
        self.model, self.every, self.settings, self.guide, self.loop = model, data, settings, guide, loop
        self.data = data  # the rows trained on
        self.held_out: Dataset | None = None
        self.method = methods.method(model, data, settings, loop)
        self.guided = methods.wants_encoder(model, settings) or settings.guide is not None
        self.nested = False  # as `Evaluator.nested`
        self.by_row = True  # the guide can be given any rows
        self.batched = loop.loader  # steps take a DataLoader's batches, and not all its rows
        self.choice = settings.family  # what q is, or is on its way to being
        self.start: Values | None = None  # in place of the model's own starts
        self.starts: list[Family] = []  # until they have raced
        self.ending = Ending()  # of the stage before
        self.retreat: Values | None = None  # q before a re-centring that has yet to prove itself
        self.nesting: Any = None  # the update that a survey has just made, so that its stage need not
        self.diagnosis: Any = None  # of q as it stands
        self.steps = self.stage_steps = 0
        if settings.validation and loop.loader:
            raise InputError("Your DataLoader picks the rows, so none can be held out; leave validation out.")
        if settings.batch_size and loop.loader:
            raise InputError("Your DataLoader picks the rows, so batch_size has no effect; leave it out.")
        if self.method != "blackbox":
            self._with_factors()
        elif self.guided:
            self._with_guide()
        else:
            self._with_family()

    @property
    def total_rows(self) -> int:
        return self.loop.total_rows or len(self.data)

    @property
    def objective(self) -> Objective:
        settings = self.settings
        if callable(settings.objective):
            return settings.objective
        if settings.objective == "elbo":
            return ELBO(settings.kl_weight, settings.kl_warmup, settings.free_bits)
        return (
            Renyi(0.0)
            if settings.objective == "iwae"
            else Renyi()
            if settings.alpha is None
            else Renyi(settings.alpha)
        )

    @cached_property
    def evaluator(self) -> Evaluator:
        summed = frozenset(site.name for site in self.estimator.target.summed)
        return Evaluator(self.joint, self.guide, summed, self.estimator.scored, False, self.total_rows)

    def use(self, estimator: Estimator) -> None:
        self.estimator = estimator
        vars(self).pop("evaluator", None)

    def on_subset(self, rows: int) -> Estimator:
        """The estimator on so many random rows; 0 stands for all."""
        if not rows:
            return self.estimator
        subset = self.data.subset(self.data.random_rows(rows, self.settings.seed))
        target = Target(self.joint, subset, self.estimator.target.summed, self.settings.batch_size)
        return Estimator(target, self.estimator.scored)

    def restore_guide(self, state: Values) -> None:
        self.guide.restore(state)
        if self.method == "blackbox" and not self.guided:
            if (recentre := bool(self.guide.pulls.values["recentred"])) != self.joint.recentre:
                self._survey(recentre)
            self.joint.pulls = self.guide.held_pulls(list(self.joint.sites))

    def _with_factors(self) -> None:
        methods.check_heeded(self.settings, f"inference={self.method}")
        self._hold_out(self.settings.validation)
        self.engine = Engine(self.model.conjugate(), point=self.method == "em")

    def _with_family(self) -> None:
        settings, loop = self.settings, self.loop
        methods.check_heeded(settings, "black-box inference")
        settings.check_ending()
        self._hold_out(settings.validation)
        self._survey(recentre=True)
        check_data(self.joint)
        target = self.estimator.target
        self._check_rows(target.exchangeable)
        self.batched = loop.loader and target.exchangeable
        enough = not settings.draws or sizing.takes_natural_steps(
            self.estimator, settings.family, settings.draws
        )
        own = settings.optimizer or settings.scheduler or loop.optimizes
        gaussian = settings.family not in REFINEMENTS and settings.objective == "elbo"
        awkward = self.batched and (target.parameters or self.estimator.noisy or not gaussian)
        self.descends = bool(own or awkward or not enough)  # an optimiser takes every step
        # Re-centring is measured between runs of natural steps on all the rows.
        if (self.descends or self.batched) and any(site.recentred for site in self.joint.sites.values()):
            self._survey(recentre=False)

    def _with_guide(self) -> None:
        model, settings, guide = self.model, self.settings, self.guide
        encodes = model.explicit_locals = methods.wants_encoder(model, settings)
        # An autoencoder has checked its own data, and a pass is costly.
        checked = isinstance(model, Autoencoder) and guide.custom is None
        rows = self.data.subset(self.data.random_rows(PROBE_ROWS, settings.seed)) if checked else self.data
        self.joint = joint = Joint(model.eval(), rows, recentre=False)
        own, by_row = dict[str, Draw](), joint.rows_independent
        if guide.custom is not None:
            with seeded(settings.seed), evaluating(guide):
                own, by_row = custom.survey(guide.custom, joint)
        summable = [] if settings.estimator == "score" or settings.reweighted else joint.summable()
        summed = frozenset(site.name for site in summable) - own.keys()
        left = [site for site in joint.sites.values() if site.local and site.name not in own]
        self.nested = by_row and (encodes or any(draw.local for draw in own.values()))
        if not own or (self.nested and any(encodes or site.name not in summed for site in left)):
            encoders.build(guide, joint, left, settings)
        elif encodes and not by_row:
            raise InputError(
                "Beside an encoder, the guide must work on any rows, with no parameters for each."
            )
        elif settings.encoder is not None or settings.head != "auto":
            raise InputError("Your guide draws every local, so there is no use for an encoder or its head.")
        scored = encoders.scored(joint, settings, own, summed, has_encoder=guide.encoder is not None)
        self.nested &= all(joint.sites[name].local for name in scored)
        methods.check_heeded(settings, "an amortized fit" if self.nested else "black-box inference")
        settings.check_ending()
        if not checked:
            check_data(joint)
        joint.direct = frozenset(own)
        default = self.nested and settings.validation is None and not self.loop.loader
        self._hold_out(encoders.held_out_share(model, len(self.data)) if default else settings.validation)
        self.evaluator = Evaluator(joint, guide, summed, scored, self.nested, self.total_rows)
        self._check_rows(self.evaluator.exchangeable and by_row)
        self.batched = self.loop.loader and self.evaluator.exchangeable and by_row
        self.by_row = by_row

    def _survey(self, recentre: bool) -> None:
        self.joint = Joint(self.model, self.data, recentre=recentre)
        self.use(estimator_for(self.joint, self.settings))

    def _hold_out(self, share: float | None) -> None:
        if share:
            self.data, self.held_out = self.every.split(share, self.settings.seed)
        if self.settings.validation and self.held_out is None:
            raise InputError(f"validation={share} holds out none of the {len(self.every)} rows.")

    def _check_rows(self, exchangeable: bool) -> None:
        if self.held_out is not None and not exchangeable:
            raise InputError(
                "Rows can be held out only if they are independent and their locals can be summed out."
            )
        if self.loop.total_rows and not exchangeable:
            raise InputError(
                "This model needs all its rows in each step, and the DataLoader has too many to hold. If "
                "the rows are independent, use family=encoder."
            )

"""Amortized inference: an encoder for the locals, a Gaussian for the globals and θ, all by one optimiser."""

from __future__ import annotations

import math
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from bbvi import distributed, objectives
from bbvi.amortized import plan
from bbvi.amortized.ascent import Ascent, peak_rates
from bbvi.amortized.bound import WATCHED_ROWS, Bound
from bbvi.amortized.guide import Autoencoder, Guide
from bbvi.amortized.outcome import BROKEN, outcome
from bbvi.amortized.schedule import CUT, PATIENCE, Schedule
from bbvi.amortized.start import start
from bbvi.core.checks import check_data
from bbvi.core.joint import Joint
from bbvi.core.model import Model
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError
from bbvi.families.encoder_globals import MOST_DENSE, Globals
from bbvi.inference import Curves, Inference, Result
from bbvi.networks.products import Dense, quick_products
from bbvi.settings import Settings
from bbvi.torch_state import generator, seeded

GLOBAL_RATE = 0.04
CHECK_STEPS = 40, 500  # the bound is checked once an epoch, within these limits
PICTURE_ROWS, PROBE_ROWS = 16, 64
TOLERANCE = 0.002  # nats a row
MOST_ROUNDING = 5e-5  # nats a cell that bfloat16 may cost
LEAST_CAUTION = 1e-4
SETTLING_STEPS, SETTLING_EPOCHS = 300, 3
CURVE_STEPS = 10
STEP, CHECK = 10, 11  # random streams


class Amortized(Inference):
    accepts = frozenset(
        {"family", "estimator", "objective", "encoder", "optimizer", "precision", "batch_size", "draws"}
        | {"max_epochs", "early_stopping", "validation", "kl_weight", "kl_warmup", "free_bits"}
    )
    bound: Bound
    schedule: Schedule

    def __init__(self, model: Model, data: Dataset, settings: Settings) -> None:
        super().__init__(model, data, settings)
        model.explicit_locals, self.every, seed = True, data, settings.seed
        checked = isinstance(model, Autoencoder)  # it has checked its own data, and a pass is costly
        probe = data.subset(data.random_rows(PROBE_ROWS, seed)) if checked else data
        self.joint = joint = Joint(model.eval(), probe, recentre=False)
        plan.check(joint, settings)
        if not checked:
            check_data(joint)
        columns = {
            name: len(model.levels.get(name, ())) for name in joint.probe if name not in data.constants
        }
        self.guide = guide = Guide(model, joint.sites, {} if checked else columns, settings.encoder)
        with seeded(seed):
            guide.build(guide.inputs(joint.probe).shape[1])
        size = sum(site.size for site in joint.sites.values() if not site.local)
        self.shared = Globals(size, dense=size <= MOST_DENSE and not checked)
        self.networks = nn.ModuleDict({"model": model, "encoder": guide.encoder, "globals": self.shared})
        rates = peak_rates(model, guide.encoder) | dict.fromkeys(
            self.shared.parameters() if size else (), GLOBAL_RATE
        )
        self.ascent = Ascent(rates, settings.optimizer)
        reducible = any(isinstance(layer, Dense) and layer.reducible for layer in self.networks.modules())
        self.reduced = plan.reduced_precision(settings, data.device, reducible)
        self.terms = plan.row_terms(joint, settings)
        self.steps, self.best = 0, dict[str, Any]()
        self._train_on(*plan.split(guide, data, settings))
        plan.refuse_if_too_large(joint, self.batch_size, self.bound.draws * self.terms.combinations)

    def title(self) -> str:
        return "family=encoder"

    def begin(self) -> None:
        start(self.guide, self.shared, self.joint, self.data, self.settings.seed)

    def step(self, index: int, batch: Batch | None = None) -> Curves:
        rows, weight = self._rows(index, batch)
        if not self.networks.training or not self.model.training:
            self.networks.train()
        random = generator(self.settings.seed, STEP, index, distributed.rank())
        with quick_products(reduced=self.reduced):
            loss, (ratios, shared) = self.bound.loss(rows, weight, index, random)
        figures = []
        if index < 2 * CURVE_STEPS or index % CURVE_STEPS == 0:
            with torch.no_grad():
                elbo = objectives.elbo(ratios.log_ratios).sum() + shared * (rows.size / len(self.data))
                figures = [weight * elbo, weight * ratios.likelihood.mean(0).sum()]
        figures = self.ascent.step(loss, self.schedule.rate(index), figures)
        curves: Curves = {}
        if figures:
            curves = {"elbo": figures[0], "log_likelihood": figures[1], "kl": figures[1] - figures[0]}
        self.steps = index + 1
        if self.steps % self.check_steps == 0 or self.steps >= self.schedule.end:
            with torch.no_grad():
                curves |= self._check()
        self.finished = self.steps >= self.schedule.end
        return curves

    def conclude(self) -> Result:
        self.networks.eval()
        if (
            self.finished
            and self.best
            and self.held_out is not None
            and self.settings.early_stopping is not False
        ):
            self.networks.load_state_dict(self.best)
        with torch.no_grad():
            effort = self.steps * self.batch_size * self.bound.draws * self.terms.combinations
            result = outcome(self.bound, self.every, self.data, self.held_out, effort)
        result.converged = self.finished and self.schedule.levelled
        if not result.converged:
            result.advice.append(
                "The run ended while the ELBO might still rise. Raise or remove max_steps or max_epochs."
            )
        if self.bound.layout.size and plan.may_jump(self.joint):
            result.advice.append(
                "If the density jumps as a global latent moves, this fit misses it; use family=auto."
            )
        if skipped := int(self.ascent.skipped):
            result.advice.append(
                f"{skipped:,} of {self.steps:,} steps were skipped: their gradient was not finite."
            )
        result.metrics |= {
            "inference": "blackbox",
            "family": "encoder",
            "objective": self.settings.objective,
            "estimator": "score" if self.terms.scored else "reparam",
            "draws": self.bound.draws,
            "batch_size": self.batch_size,
            "precision": "bfloat16" if self.reduced else str(self.model.dtype).removeprefix("torch."),
        }
        return result

    def snapshot(self) -> dict[str, Any]:
        return {
            "encoder": self.guide.encoder.state_dict(),
            "globals": self.shared.state_dict(),
            "ascent": self.ascent.snapshot(),
            "schedule": asdict(self.schedule),
            "best": self.best,
            "steps": self.steps,
            "reduced": self.reduced,
            "holds_out": self.held_out is not None,
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        if not snapshot["holds_out"]:
            self._train_on(self.every, None)
        self.guide.encoder.load_state_dict(snapshot["encoder"])
        self.shared.load_state_dict(snapshot["globals"])
        self.ascent.restore(snapshot["ascent"])
        self.schedule = Schedule(**{**snapshot["schedule"], "horizon": self.schedule.horizon})
        self.best, self.steps = snapshot["best"], snapshot["steps"]
        self.reduced &= snapshot["reduced"]
        self.finished = self.steps >= self.schedule.end

    def _train_on(self, data: Dataset, held_out: Dataset | None) -> None:
        settings, self.data, self.held_out = self.settings, data, held_out
        self.watched = (
            data.subset(data.random_rows(WATCHED_ROWS, settings.seed)) if held_out is None else held_out
        )
        self.batch_size = plan.batch_size(self.joint, len(data), settings)
        epoch = data.steps_per_epoch(self.batch_size)
        self.check_steps = max(
            min(epoch, CHECK_STEPS[1]), CHECK_STEPS[0], len(self.watched) // self.batch_size
        )
        caps = [settings.max_steps, settings.max_epochs and settings.max_epochs * epoch]
        self.schedule = Schedule(min((cap for cap in caps if cap), default=None))
        if not self.guide.autoencoder:  # a posterior mean is as precise as the rows that the descent averages
            self.schedule.shortest = max(SETTLING_STEPS, SETTLING_EPOCHS * epoch)
        self.bound = Bound(
            self.guide, self.shared, self.terms, settings, len(data), plan.draws(self.terms, settings)
        )

    def _rows(self, index: int, given: Batch | None) -> tuple[Batch, float]:
        """This process's rows and their weight. With none it runs one anyway, to keep in step."""
        if given is None:
            rows, weight = self.data.minibatch(index, self.batch_size, self.settings.seed)
            return (rows, weight) if rows.size else (self.data.batch(slice(0, 1)), 0.0)
        if self.held_out is not None:
            if self.settings.validation:
                raise InputError(
                    "Your DataLoader picks the rows, so none can be held out; leave validation out."
                )
            self._train_on(self.every, None)
        return given, len(self.data) / (given.size * distributed.processes())

    def _check(self) -> Curves:
        """Keep the best state, and see whether the objective has levelled off."""
        self.networks.eval()
        settings, schedule = self.settings, self.schedule
        objective, elbo = self._watch(reduced=False)
        if self.reduced and settings.precision == "auto":
            rounding = abs(self._watch(reduced=True)[0] - objective)
            self.reduced = rounding < MOST_ROUNDING * len(self.guide.encoder.centre)
        if not math.isfinite(objective):
            schedule.caution /= CUT
            if schedule.caution < LEAST_CAUTION:
                raise InputError(BROKEN)
            if self.best:
                self.networks.load_state_dict(self.best)
            return {}
        patience = math.inf if settings.early_stopping is False else PATIENCE * self.check_steps
        if self.steps >= settings.kl_warmup and schedule.observe(self.steps, objective, TOLERANCE, patience):
            self.best = {name: value.clone() for name, value in self.networks.state_dict().items()}
        if schedule.cut == self.steps and self.held_out is not None:
            self.networks.load_state_dict(self.best)  # go on from before it began to overfit
        return self._pictures() | ({} if self.held_out is None else {"held_out_elbo": elbo})

    def _watch(self, reduced: bool) -> list[float]:
        """On the same rows and noise every time."""
        with quick_products(reduced=reduced):
            return self.bound.watched(self.watched, generator(self.settings.seed, CHECK, distributed.rank()))

    def _pictures(self) -> dict[str, Any]:
        """At checks 1, 2, 4, ... and at the end."""
        due = (self.steps // self.check_steps).bit_count() == 1 or self.steps >= self.schedule.end
        if not (due and self.guide.autoencoder):
            return {}
        rows = self.watched.batch(self.watched.random_rows(PICTURE_ROWS, 0))
        drawing = replace(self.bound, terms=replace(self.terms, summed=()))
        values = drawing(rows, 1, generator(0), analytic=True).ratios.values
        with seeded(0):
            return self.guide.autoencoder.pictures(rows, values)

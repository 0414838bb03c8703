"""CAVI, SVI and EM for any model that states its conjugate factors."""

from __future__ import annotations

import math
from typing import Any

import torch

from bbvi import distributed, objectives
from bbvi.conjugate.ascent import TOLERANCE, Ascent
from bbvi.conjugate.assessment import NARROWEST_RELIABLE, assess
from bbvi.conjugate.engine import Engine, Rows, Sweep
from bbvi.conjugate.passes import Pass, sample_size, start
from bbvi.conjugate.posterior import Factorised
from bbvi.conjugate.statement import Conjugate, Labels
from bbvi.core.model import Model
from bbvi.data.dataset import Batch, Dataset
from bbvi.diagnostics.psis import smoothed_weights
from bbvi.errors import InputError
from bbvi.inference import Curves, Inference, Result
from bbvi.settings import Settings

MOST_EPOCHS = 2000
LEAST_WEIGHTS, EVEN_WEIGHTS = 100, 0.3  # a log evidence needs so many draws, or log ratios with this sd


class Coordinate(Inference):
    """``cavi`` and ``em``: a step is one pass over all rows."""

    accepts = frozenset({"max_epochs", "validation", "early_stopping"})
    batch_size: int | None = None

    def __init__(self, model: Model, data: Dataset, settings: Settings, statement: Conjugate, method: str):
        self.method = method
        super().__init__(model, data, settings)
        self.data, self.held_out = data.split(settings.validation or 0, settings.seed)
        if settings.validation and self.held_out is None:
            raise InputError(f"validation={settings.validation} holds out none of the {len(data)} rows.")
        self.engine = Engine(statement, point=method == "em")
        self.rows = Pass(self.engine, self.data).rows()

    def title(self) -> str:
        return f"inference={self.method}"

    def begin(self) -> None:
        statement, rows = self.engine.statement, len(self.data)
        natural = start(Engine(statement), self.model, self.data, self.settings.seed)
        slack, tolerance = (max(TOLERANCE, rows * each) for each in (statement.slack, statement.tolerance))
        self.ascent = Ascent(natural, slack, tolerance)

    def step(self, index: int, batch: Batch | None = None) -> Curves:
        if batch is not None:
            raise InputError(
                f"{self.title()} takes all rows in each step; use inference=svi with a DataLoader."
            )
        self.ascent.advance(self.engine, self.rows)
        self._end_epoch(index + 1)
        return self._curves(self._best())

    def conclude(self) -> Result:
        sweep, engine = self._final(), self.engine
        converged = self.ascent.finished and self.finished
        fitted = Factorised(self.model, sweep.natural, engine.point)
        result = Result(fitted, sweep.bound, converged)
        result.metrics = {"inference": self.method, "batch_size": self.batch_size}
        if self.finished and not converged:
            result.advice.append("The bound was still rising at the last epoch; raise max_epochs.")
        if engine.point:
            result.metrics["log_likelihood"] = sweep.rows_term
            result.advice.append(
                "EM gives point estimates, without uncertainty. Its elbo is the log likelihood plus the log "
                "prior, which is no bound on the evidence; compare models with inference=cavi."
            )
        elif isinstance(engine.statement.local, Labels):
            self._judge(result, sweep)
        else:
            result.advice.append("Mean-field intervals are too narrow for this model; rely on the means.")
        if self.held_out is not None and (score := fitted.held_out(self.held_out)) is not None:
            result.metrics["held_out_log_likelihood"] = score
            if not isinstance(engine.statement.local, Labels):
                result.metrics["perplexity"] = math.exp(-score)
        return result

    def snapshot(self) -> dict[str, Any]:
        return {"ascent": self.ascent.snapshot()}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.ascent = Ascent.restore(snapshot["ascent"], self.data.device)
        self._end_epoch(self.ascent.sweeps)

    def _end_epoch(self, epochs: int) -> None:
        settings = self.settings
        limit = settings.max_epochs or (math.inf if settings.max_steps else MOST_EPOCHS)
        self.finished = epochs >= limit or (self.ascent.finished and settings.early_stopping is not False)

    def _best(self) -> Sweep:
        return self.ascent.best or self.engine.sweep(self.ascent.proposal, self.rows)

    def _final(self) -> Sweep:
        return self._best()

    def _curves(self, sweep: Sweep) -> Curves:
        if self.engine.point:
            return {"elbo": sweep.bound, "log_likelihood": sweep.rows_term, "log_prior": sweep.prior_term}
        return {"elbo": sweep.bound, "elbo_rows": sweep.rows_term, "kl_globals": -sweep.prior_term}

    def _judge(self, result: Result, sweep: Sweep) -> None:
        found = assess(self.engine, sweep, self.data, self.settings.seed)
        result.elbo, result.elbo_se = found.elbo, found.elbo_se
        result.reliable = result.converged and found.narrowing >= NARROWEST_RELIABLE
        ratios = found.log_ratios
        if ratios is not None and (len(ratios) >= LEAST_WEIGHTS or ratios.std() < EVEN_WEIGHTS):
            result.log_evidence = float(objectives.iwae(ratios))
            result.khat = smoothed_weights(ratios)[1] if len(ratios) >= LEAST_WEIGHTS else None
        if result.converged and not result.reliable:
            width = f"only {found.narrowing:.0%} of" if found.narrowing > 0.3 else "far below"
            result.advice.append(
                "Mean-field ignores how the latents depend on each other, as they do where clusters overlap, "
                f"so some intervals may be {width} their true width. inference=blackbox allows for it."
            )
        result.metrics["mean_field_elbo"] = sweep.bound


class Stochastic(Coordinate):
    """``svi``: natural-gradient steps on minibatches.

    An epoch sees each row once, so the mean of its targets has almost none of their noise. One exact pass
    checks that mean; if it is no gain, the epoch is undone and the steps shrink. The limit is CAVI's.
    """

    accepts = Coordinate.accepts | {"batch_size"}

    def __init__(self, model: Model, data: Dataset, settings: Settings, statement: Conjugate, method: str):
        super().__init__(model, data, settings, statement, method)
        rows = len(self.data)
        self.size = self.batch_size = min(rows, settings.batch_size or max(256, min(rows // 16, 8192)))

    def begin(self) -> None:
        super().begin()
        self.ascent.advance(self.engine, self.rows)
        self.natural, self.sum, self.seen = self._best().target, torch.zeros_like(self.engine.prior), 0
        self.memory = float(min(sample_size(self.engine), len(self.data) / 4))  # rows that λ averages over

    def step(self, index: int, batch: Batch | None = None) -> Curves:
        rows = len(self.data)
        if batch is None:
            batch, weight = self.data.minibatch(index, self.size, self.settings.seed)
        else:
            weight = rows / float(distributed.total(torch.tensor(float(batch.size)))[0])
        size, chunks = round(rows / weight), self.engine.chunks(batch, self.engine.chunk_rows())
        sweep = self.engine.sweep(self.natural, Rows(chunks, weight, sharded=True))
        self.natural = self.natural.lerp(sweep.target, min(1.0, size / self.memory))
        self.sum, self.seen = self.sum.add(sweep.target, alpha=size), self.seen + size
        return self._curves(sweep if self.seen < rows else self._check_epoch())

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {
            name: getattr(self, name) for name in ("natural", "sum", "seen", "memory")
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        self.natural, self.sum = (snapshot[name].to(self.data.device) for name in ("natural", "sum"))
        self.seen, self.memory = snapshot["seen"], snapshot["memory"]

    def _end_epoch(self, epochs: int) -> None:
        super()._end_epoch(epochs - 1)  # the first sweep only measured the start

    def _check_epoch(self) -> Sweep:
        self.ascent.proposal = self.sum / self.seen
        if not self.ascent.advance(self.engine, self.rows):
            self.ascent.finished |= self.memory > 16 * len(self.data)  # such epochs are CAVI sweeps
            self.memory = min(4 * self.memory, 1e3 * len(self.data))
        self.natural, self.sum, self.seen = self._best().target, torch.zeros_like(self.sum), 0
        self._end_epoch(self.ascent.sweeps)
        return self._best()

    def _final(self) -> Sweep:
        if not self.seen:
            return self._best()
        return max(self._best(), self.engine.sweep(self.natural, self.rows), key=lambda sweep: sweep.bound)


BLACK_BOX_LATENTS, BLACK_BOX_ROWS = 120, 2500  # a full-rank fit this large takes about a second


def closed_forms(model: Model, data: Dataset, settings: Settings) -> Inference | None:
    """The closed-form inference that the settings ask for or ``auto`` prefers; None means black-box."""
    method, statement = settings.inference, model.conjugate()
    if statement is None:
        if method in ("auto", "blackbox"):
            return None
        raise InputError(
            f"inference={method} needs a conditionally conjugate model, one whose conjugate() states its "
            "closed forms. This one has none; use inference=blackbox."
        )
    if method == "blackbox":
        if statement.black_box == "never":
            raise InputError(f"model={model.name} has closed forms only; use inference=cavi, svi or em.")
        return None
    if method == "auto":
        if _suits_black_box(model, statement, data, settings):
            return None
        method = "svi" if settings.batch_size else "cavi"
    return (Stochastic if method == "svi" else Coordinate)(model, data, settings, statement, method)


def _suits_black_box(model: Model, statement: Conjugate, data: Dataset, settings: Settings) -> bool:
    if settings.given().keys() - Stochastic.accepts - {"seed", "inference", "max_steps"}:
        return statement.black_box != "never"
    if statement.black_box != "if_small" or settings.validation or len(data) > BLACK_BOX_ROWS:
        return False
    latents = sum(part.numel() for prior in statement.priors.values() for part in prior.mode())
    if latents > BLACK_BOX_LATENTS:
        return False
    # A nearly empty component keeps the shape of its prior, which a Gaussian fits slowly and badly.
    engine = Engine(statement)
    coefficients = engine.coefficients(start(engine, model, data, settings.seed))
    sizes = statement.local.memberships(coefficients, engine.features(data.whole())).sum(1)
    return bool(len(sizes) == 1 or sizes.min() >= latents / len(sizes))

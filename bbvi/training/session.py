"""A fit in progress: its data, plan and curves, and the way to and from a snapshot. It knows no Trainer."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import torch
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import move_data_to_device
from torch import nn

from bbvi import distributed
from bbvi.auto import inference
from bbvi.auto.methods import Loop, wants_encoder
from bbvi.auto.problem import Problem
from bbvi.auto.stage import Plan
from bbvi.conjugate import search
from bbvi.core.model import Model
from bbvi.data.dataset import Batch, Dataset
from bbvi.data.fingerprint import fingerprint
from bbvi.data.table import Table
from bbvi.errors import InputError
from bbvi.families.guide import Guide
from bbvi.networks import modes
from bbvi.results.posterior import Posterior
from bbvi.settings import Settings
from bbvi.torch_state import CPU, reseed, scope, seeded, share_cores
from bbvi.training import probes
from bbvi.training.curves import History
from bbvi.training.plain import plain
from bbvi.updates.base import Curves, Update

MODEL_STREAM = 0x6D6F64  # keeps a model's own randomness, such as dropout, apart from q's
Snapshot = dict[str, Any]


class Session:
    def __init__(self, model: Model, guide: Guide, settings: Settings, reading: dict[str, Any]) -> None:
        self.model, self.guide, self.settings, self.reading = model, guide, settings, reading
        own = [
            *model.arguments.values(),
            getattr(model, "reached", None),
            guide.network,
            guide.custom,
            guide.reached,
        ]
        self.frozen = modes.frozen(each for each in own if isinstance(each, nn.Module))
        model.anticipate(settings if wants_encoder(model, settings) else None)
        self.history, self.loggers = History(), list[Logger]()
        self.table: Table | None = None
        self.loaded: Any = None  # the columns that a DataLoader gave
        self.loop, self.device, self.processes = Loop(), CPU, 1
        self.limits: dict[str, int] = {}  # the Trainer's max_steps and max_epochs
        self.early_steps = self.early_epochs = 0  # taken before the Trainer's first batch
        self.pending: Snapshot | None = None  # what the next plan goes on from
        self.resumed_from_step: int | None = None
        self.began_in_format_1 = False
        self.concluded: Posterior | None = None
        self.on_search: Callable[[float], None] | None = None
        self._training = self._given_q = False

    def __getstate__(self) -> dict[str, Any]:
        """A plan holds graphs and closures, so a copy makes its own again."""
        state: Snapshot = vars(self) | {"pending": self.so_far(), "loggers": []}
        return {name: value for name, value in state.items() if name != "plan"}

    @cached_property
    def plan(self) -> Plan:
        """Made when it is first needed, from the start or from what is ``pending``."""
        if self.table is None:
            raise InputError(
                "This checkpoint is of an unfinished fit: give load_from_checkpoint the data as well."
                if self.steps
                else "There is no posterior yet: give ELBOModule the data, or call Trainer.fit first."
            )
        state, settings = self.pending or {}, self._capped_settings()
        self.guide.to(self.device, self.model.dtype)
        with self.maths():
            if "weights" in state:
                probes.restore_weights(self.model, state["weights"], state.get("probes"))
            self.data = Dataset(self.table, self.model, self.device)
            if not len(self.data):
                raise InputError("No row can be used: each one has a missing cell.")
            settings = replace(settings, inference=state.get("method", settings.inference))
            problem = Problem(self.model, self.data, settings, self.guide, self.loop)
            state = move_data_to_device(state, self.device)
            if "plan" in state:
                problem.restore_guide(state["guide"])
                plan = Plan.restore(problem, state["plan"])
                probes.check_guide(self.model, self.guide, state["probes"])
            else:
                with search.followed(self._record_search):
                    plan = inference.begin(problem, state.get("guide"))
        self.pending, self._training, self._given_q = None, False, "guide" in state
        return plan

    def update(self) -> Update | None:
        """The present stage's, with its parameters in the guide; None if no stage is left."""
        if (plan := self.plan).begun or not plan.stages:
            return plan.begun
        with self.maths(), inference.explained(plan.problem):
            return plan.update

    @property
    def begun(self) -> bool:
        return "plan" in vars(self)

    @property
    def steps(self) -> int:
        if self.begun:
            return self.plan.problem.steps
        return self.pending.get("steps", 0) if self.pending else 0

    @property
    def done(self) -> bool:
        return self.plan.finished or self._capped

    @cached_property
    def fingerprint(self) -> str:
        assert self.table is not None
        return fingerprint(self.table)

    @contextmanager
    def maths(self) -> Iterator[None]:
        if self.device != CPU:  # a posterior, and a Trainer that has finished, leave them on the CPU
            nn.ModuleList([self.model, self.guide]).to(self.device)
        with (
            scope(self.model.dtype, self.device),
            seeded(self.settings.seed, MODEL_STREAM, self.steps),
            distributed.among(self.processes),
        ):
            yield

    def read(self, data: Any) -> Table:
        options = dict(self.reading)
        columns = options.pop("columns", None)
        table = self.model.read(data, **options)
        if columns is None:
            return table
        return table.select([table.find(name) for name in (*self.model.targets, *columns)])

    def learn(self, data: Any) -> None:
        table, self.started = self.read(data), time.perf_counter()
        with self.maths():
            self.table = replace(self.model.prepare(table), index=table.index)
        if self.settings.precision == "float64":
            self.widen()

    def take_rows(self, data: Any) -> None:
        """A DataLoader's rows, under what was learned before if anything was."""
        self.started, self.loaded = time.perf_counter(), data
        vars(self).pop("fingerprint", None)
        if self.pending and "learned" in self.pending:
            with self.maths():
                self.model.adopt(self.pending.pop("learned"))
        if self.model.learned:
            self.table = self.model.select_observed(self.read(data))
        else:
            self.learn(data)

    def batch(self, data: Any) -> Batch | None:
        """A DataLoader's usable rows, encoded as the model expects them."""
        rows = Dataset(self.model.select_observed(self.read(data)), self.model, self.device)
        return rows.whole() if len(rows) else None

    # Steps. They run inside `maths`.

    def step(self, batch: Batch | None = None) -> Curves:
        self.prepare_step()
        with inference.explained(self.plan.problem):
            return self.record(self.plan.step(batch))

    def prepare_step(self, *streams: int) -> None:
        self.concluded = None
        share_cores()
        reseed(self.settings.seed, MODEL_STREAM, self.steps, *streams)
        self.set_modes()

    def set_modes(self) -> None:
        """The networks of an amortized fit go into training mode, but for the frozen ones."""
        if not self._training:
            networks = nn.ModuleList([self.model, self.guide] if self.plan.problem.nested else [])
            modes.train(networks, self.frozen)
            self._training = True

    def record(self, curves: Curves) -> Curves:
        """Of the step just taken."""
        problem = self.plan.problem
        if "elbo" in curves:
            curves["train_elbo"] = curves["elbo"] / problem.total_rows
            if (
                problem.held_out is not None
                and not problem.nested
                and self.history.is_sparsely_due(self.steps)
            ):
                rows = problem.held_out.batch(problem.held_out.random_rows(inference.WATCHED_ROWS, 0))
                curves["held_out_elbo"] = inference.elbo_of_rows(problem, rows) / rows.size
        self.history.record(self.steps - 1, curves, self.loggers)
        if self.plan.finished or self.steps == 1:
            self.guide.converged.fill_(self.plan.converged)
        return curves

    def take_early_steps(self) -> None:
        """The stages that find a start on rows of their own. The Trainer's limits do not count them."""
        plan = self.plan
        with self.maths():
            while not self.done and plan.stages[0].is_preliminary(plan.problem):
                self.step()
                self.early_steps += 1
                plan.problem.settings = replace(
                    plan.problem.settings, max_steps=self._capped_settings().max_steps
                )

    def count_from_here(self) -> None:
        """A new Trainer's limits are on its own steps and epochs."""
        if self.pending and "plan" in self.pending:
            self.early_steps, _, epochs = self.pending["plan"]["counts"]
            self.early_epochs = math.ceil(round(epochs, 6))

    # Snapshots

    def snapshot(self) -> Snapshot:
        """All that the next step depends on. With several processes, each one must call it."""
        plan = self.plan
        assert self.table is not None
        with self.maths():
            state = {
                "weights": self.model.state_dict(),
                "guide": self.guide.state_dict(),
                "plan": plan.snapshot(),
            }
            state["probes"] = probes.record(self.model, self.table, self.guide)
        about: Snapshot = {"method": plan.problem.method, "loop": asdict(self.loop), "limits": self.limits}
        about |= {"early_steps": self.early_steps, "began_in_format_1": self.began_in_format_1}
        about |= {"early_epochs": self.early_epochs, "rows": self.fingerprint}
        about["data"] = None if self.loop.loader else self.fingerprint  # a loader may never repeat its rows
        return plain(state | about | {"steps": self.steps, "history": self.history.curves})

    def restore(self, snapshot: Snapshot) -> None:
        """Make the next plan continue from a `snapshot`."""
        if self.table is not None and snapshot["data"] not in (None, self.fingerprint):
            raise InputError("The data has changed since the checkpoint, so the run cannot be resumed on it.")
        self.began_in_format_1 = snapshot["began_in_format_1"]
        if self.began_in_format_1 and self.table is not None:
            with self.maths():
                self.model.adopt_format_1(self.table)
        self.go_on_from(snapshot)
        self.early_steps, self.history.curves = snapshot["early_steps"], snapshot["history"]
        self.early_epochs, self.resumed_from_step = snapshot.get("early_epochs", 0), self.steps

    def so_far(self) -> Snapshot | None:
        """What a new plan must go on from. One that has taken no step binds it to nothing."""
        if not self.begun:
            return self.pending
        if self.steps:
            return self.snapshot()
        state = {"weights": self.model.state_dict(), "guide": self.guide.state_dict()}
        return plain(state) if self._given_q else None

    def replan_for_new_rows(self) -> None:
        """Having converged on some rows says nothing of others, so only the weights and q carry over."""
        if self.pending and self.pending.get("rows", self.fingerprint) != self.fingerprint:
            self.go_on_from({name: self.pending[name] for name in ("weights", "guide", "method")})
            self.history.curves, self.early_steps, self.early_epochs = {}, 0, 0

    def go_on_from(self, state: Snapshot | None) -> None:
        """A snapshot, or only its ``weights`` and ``guide``, from which a fresh plan then starts."""
        self.pending, self.concluded = state, None
        vars(self).pop("plan", None)

    # The end

    def posterior(self) -> Posterior:
        if self.concluded is None:
            self.concluded = self.conclude()
        return self.concluded

    def conclude(self, *, check: bool = True) -> Posterior:
        plan = self.plan
        with self.maths():
            result = inference.conclude(plan, check=check)
        if result.converged and self.steps and (self._capped or not plan.finished):
            result.converged = False
            result.advice.insert(0, f"The run was stopped after {self.steps} steps; allow it more.")
        if (gain := self.model.log_labellings) is not None:  # these compare across numbers of components
            figures = {"elbo": result.elbo, "log_evidence": result.log_evidence}
            result.metrics |= {f"{k}_all_labellings": v + gain for k, v in figures.items() if v is not None}
        result.metrics = {
            "objective": "custom" if callable(self.settings.objective) else self.settings.objective,
            "batch_size": None,
            **result.metrics,
            "steps": self.steps,
            "resumed_from_step": self.resumed_from_step,
            "processes": self.processes,
            "fit_seconds": time.perf_counter() - self.started,
        }
        if plan.problem.nested:
            self.model.eval()
            self._training = False
        posterior = Posterior(self.model.cpu(), result, self.data.on_cpu(), self.settings.seed)
        posterior.fitted_rows = plan.problem.data.on_cpu()
        posterior.history = plain(self.history.curves)
        posterior.history.setdefault("elbo", {})[self.steps] = result.elbo
        posterior.reading = {name: value for name, value in self.reading.items() if name == "missing"}
        return posterior

    def widen(self) -> None:
        """Run a float32 model in float64."""
        if self.model.dtype != torch.float64:
            self.model.learned["float64"], self.model.dtype = True, torch.float64
            self.model.double()

    def _record_search(self, by_row: float) -> None:
        elbo, curve = by_row * len(self.data), self.history.curves.get("search_elbo", {})
        self.history.record(len(curve), {"search_elbo": elbo}, self.loggers, always=True)
        if self.on_search:
            self.on_search(elbo)

    @property
    def _capped(self) -> bool:
        cap = self.plan.problem.settings.max_steps
        return cap is not None and self.steps >= cap

    def _capped_settings(self) -> Settings:
        """The settings, told of the Trainer's limits so that a schedule can fit them."""
        settings, limits = self.settings, self.limits
        steps = [settings.max_steps, limits.get("max_steps") and limits["max_steps"] + self.early_steps]
        epochs = [settings.max_epochs, limits.get("max_epochs") and limits["max_epochs"] + self.early_epochs]
        return replace(
            settings,
            max_steps=min(filter(None, steps), default=None),
            max_epochs=min(filter(None, epochs), default=None),
        )

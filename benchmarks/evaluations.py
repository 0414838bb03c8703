"""One value and gradient of each easy posterior at 16 draws: the model itself, and a replay of it.

Each time is the least of a few calls. `recording` is the call that runs the model and also records it.
"""

from pathlib import Path

import torch

from bbvi.core.joint import Joint
from bbvi.core.target import Request, Target
from bbvi.data.dataset import Dataset
from bbvi.models.custom.model import Custom
from bbvi.torch_state import generator, scope
from benchmarks.measure import timed
from benchmarks.posteriors.problems import NAMES, Problem, load

DRAWS, CALLS = 16, 8


def run(quick: bool, data: Path) -> list[dict]:
    with scope(torch.float64):
        return [row for name in (NAMES[::4] if quick else NAMES) for row in _rows(load(name, data))]


def _rows(problem: Problem) -> list[dict]:
    model = Custom(problem.model, problem.observed)
    table = model.read(problem.data)
    model.adopt(model.learn(table))
    joint = Joint(model, Dataset(model.select(table, training=True), model))
    target, random = Target(joint, joint.data, []), generator(0)
    start = target.layout.pack(joint.trace.start)

    def seconds(often: bool) -> float:
        points = start + 0.1 * torch.randn(DRAWS, len(start), generator=random)
        return timed(target, points, {}, Request(gradient=True, often=often))[1]

    itself, recording = min(seconds(False) for _ in range(CALLS)), seconds(True)
    replayed = min(seconds(True) for _ in range(CALLS))
    return [
        {"job": problem.name, "tool": "bbvi, replayed", "seconds": replayed, "recording": recording},
        {"job": problem.name, "tool": "the model itself", "seconds": itself},
    ]

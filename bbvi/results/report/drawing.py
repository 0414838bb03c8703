"""The geometry of each kind of figure; templates/figures.html has the markup."""

from __future__ import annotations

import base64
import io
from typing import Any

import numpy as np

from bbvi.figures import Bars, Images, Intervals, Mark, Plot
from bbvi.results.report.axes import Axis, number

WIDTH, HEIGHT, TOP, RIGHT, BOTTOM = 440, 300, 8, 14, 44
LETTER = 7  # the width of a digit
LONGEST_SIDE = 128  # of an image, in pixels


def plot(figure: Plot) -> dict[str, Any]:
    heights = [part for mark in figure.marks for part in (mark.y, mark.top) if part is not None]
    y = Axis(heights, HEIGHT - BOTTOM, TOP, figure.y_ticks)
    left = 30 + LETTER * max((len(text) for _, text in y.ticks), default=0)
    x = Axis((mark.x for mark in figure.marks), left, WIDTH - RIGHT, figure.x_ticks)
    paths = [(mark, _path(mark, x, y)) for mark in figure.marks]
    points = sum(len(mark.x) for mark in figure.marks if mark.shape == "points")
    dot = 7 if points < 60 else 5.5 if points < 600 else 3.5
    return {"x": x, "y": y, "paths": paths, "dot": dot, "width": WIDTH, "height": HEIGHT}


def intervals(figure: Intervals) -> dict[str, Any]:
    """Positions are percentages. Zero is on the axis unless it would squeeze the intervals together."""
    values = [figure.low, figure.high]
    x = Axis(values, 0, 100)
    if max(x.low, -x.high) < x.high - x.low:
        x = Axis([*values, np.zeros(1)], 0, 100)
    ends = np.nan_to_num(x(np.column_stack([figure.low, figure.middle, figure.high]))).clip(0, 100)
    texts = [
        "{1} ({0} to {2})".format(*(number(value, (row[2] - row[0]) / 30) for value in row))
        for row in zip(figure.low, figure.middle, figure.high, strict=True)
    ]
    rows = list(zip(figure.labels, ends.tolist(), texts, strict=True))
    ticks = x.ticks[:: 2 if sum(len(text) + 2 for _, text in x.ticks) > 32 else 1]
    return {"rows": rows, "ticks": ticks, "zero": float(x(0.0)) if x.low < 0 < x.high else None}


def bars(figure: Bars) -> dict[str, Any]:
    lengths = (100 * figure.values / (figure.values.max() or 1)).round(1)
    return {"rows": list(zip(figure.labels, lengths.tolist(), map(number, figure.values), strict=True))}


def images(figure: Images) -> dict[str, Any]:
    return {"strips": {name: [_png(image) for image in strip] for name, strip in figure.strips.items()}}


LAYOUTS = {"plot": plot, "intervals": intervals, "bars": bars, "images": images}


def _path(mark: Mark, x: Axis, y: Axis) -> str:
    across, up = x(mark.x), y(mark.y)
    if mark.top is not None:
        across, up = np.r_[across, across[::-1]], np.r_[up, y(mark.top)[::-1]]
    finite = np.isfinite(across + up)
    pairs = [f"{a:g} {b:g}" for a, b in zip(across[finite].tolist(), up[finite].tolist(), strict=True)]
    if mark.shape == "points":  # a round cap on a line of no length is the shortest way to write a dot
        return "".join(f"M{pair}h0" for pair in pairs)
    return f"M{'L'.join(pairs)}{'' if mark.shape == 'line' else 'Z'}" if pairs else ""


def _png(image: np.ndarray) -> str:
    from PIL import Image

    picture = Image.fromarray((255 * np.nan_to_num(image).clip(0, 1)).round().astype(np.uint8))
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    picture.save(buffer := io.BytesIO(), "png")
    return base64.b64encode(buffer.getvalue()).decode()

"""Pictures of an autoencoder: for TensorBoard while it trains, and for the report."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from bbvi.core.approximation import Approximation
from bbvi.core.latent import Given, Values
from bbvi.data.dataset import Batch, Dataset
from bbvi.errors import InputError
from bbvi.figures import Bars, Figure, Images, Mark, Plot
from bbvi.models import reconstruction
from bbvi.models.vae import cells, results
from bbvi.models.vae.density import Decoding
from bbvi.networks.layers import channels_last, image_of

SIDE, TABLE_CELLS, TABLE_ZOOM = 32, 256, 4  # an image is enlarged to about SIDE pixels
SHOWN_IMAGES, SHOWN_ROWS, SHOWN_COLUMNS = 12, 500, 30


def pictures(model: Decoding, batch: Batch, values: Values) -> Values:
    """Rows above their reconstructions, and samples from the prior, as (3, height, width) images."""
    known = {name: value for name, value in values.items() if name != "z"}
    try:
        again, fresh = (
            reconstruction.drawn(model, model(Given(v, batch.size), batch), batch, mean=True)
            for v in (values, known)
        )
    except InputError:
        return {}
    return {"reconstructions": _sheet(model, [batch["x"], again]), "samples": _sheet(model, [fresh])}


def figures(model: Decoding, approximation: Approximation, sample: Dataset) -> list[Figure]:
    encoded, is_image = results.encoded(approximation), image_of(model.learned["shape"])
    rows = sample.subset(sample.random_rows(SHOWN_ROWS, 0))
    codes = torch.cat([part["z"] for part in encoded.codes(rows)]).flatten(1)
    found: list[Figure] = [_latent_space(codes)] if len(codes) > 1 else []
    rows = rows.subset(rows.random_rows(SHOWN_IMAGES if is_image else SHOWN_ROWS // 5, 0))
    x = model.report_observed(rows.whole()["x"], rows.whole())[0]
    with suppress(InputError):
        again = torch.cat(
            [reconstruction.reconstructed(model, inferred) for inferred in encoded.infer(rows, 16)]
        )
        if not is_image:
            return [*found, _explained(model, x, again)]
        strips = {"data": x, "reconstructed": again}
        if not model.extras:
            strips["generated"] = reconstruction.generated(
                model, encoded, reconstruction.conditions(model), len(x), 0, mean=True
            )
        shades = {
            name: _shades(model, strip).movedim(1, -1).squeeze(-1).numpy() for name, strip in strips.items()
        }
        found.append(Images("Reconstructions and samples", shades, "Each cell is shown at its mean."))
    return found


def _latent_space(codes: Tensor) -> Plot:
    centred = (codes - codes.mean(0)).double()
    points = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:2].T
    x, y = torch.nn.functional.pad(points, (0, 2 - points.shape[1])).T.numpy()
    caption = "Each row's code, along the two directions in which the codes vary most."
    return Plot("Latent space", "first direction", "second direction", [Mark("points", x, y)], caption)


def _explained(model: Decoding, x: Tensor, again: Tensor) -> Bars:
    right = torch.where(x.isnan(), x, x == again).nanmean(0)
    explained = 1 - (x - again).square().nansum(0) / (x - x.nanmean(0)).square().nansum(0)
    classes = [bool(model.likelihood.classes) or name in model.levels for name in cells.names(model.learned)]
    shares = right.where(torch.tensor(classes), explained)
    caption = "The share of each column's variance, or of its classes, that the reconstruction gives back."
    values = shares[:SHOWN_COLUMNS].nan_to_num(0.0).clamp(0, 1).numpy().astype(np.float64)
    return Bars("Reconstructions", cells.names(model.learned)[:SHOWN_COLUMNS], values, caption)


def _shades(model: Decoding, rows: Tensor) -> Tensor:
    """(images, 1 or 3, height, width) from 0 to 1. A table's rows make one heat map."""
    shape, rows = model.learned["shape"], rows.cpu().double()
    least, greatest = model.learned["least"], model.learned["greatest"]
    if image := image_of(shape):
        shades = ((rows - least.min()) / (greatest.max() - least.min())).unflatten(1, shape)
        shades = shades.movedim(-1, 1) if channels_last(shape) else shades.reshape(-1, *image)
    else:
        shades = ((rows - least) / (greatest - least))[None, None, :, :TABLE_CELLS]
    return shades[:, : 3 if shades.shape[1] > 2 else 1].nan_to_num(0.0).clamp(0, 1)


def _sheet(model: Decoding, strips: list[Tensor]) -> Tensor:
    shades = torch.stack([_shades(model, strip) for strip in strips])
    zoom = max(1, SIDE // max(shades.shape[3:])) if image_of(model.learned["shape"]) else TABLE_ZOOM
    enlarged = shades.repeat_interleave(zoom, 3).repeat_interleave(zoom, 4)
    framed = torch.nn.functional.pad(enlarged, (1, 1, 1, 1), value=0.5)
    return framed.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2).expand(3, -1, -1).float()

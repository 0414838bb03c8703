"""A `Posterior` as an xarray DataTree with ArviZ's groups, of bounded size."""

from __future__ import annotations

import io
import logging
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from bbvi.auto.encoded import Encoded
from bbvi.core.approximation import Pool
from bbvi.core.latent import Values
from bbvi.core.model import Model
from bbvi.core.presenter import ROW, Scene
from bbvi.core.result import FIGURES
from bbvi.core.summary import split_label
from bbvi.data.dataset import Dataset
from bbvi.errors import InputError
from bbvi.models.predictive import outcomes
from bbvi.results.export.names import Names, index_columns, labels, text
from bbvi.results.export.pointwise import INTEGRATED_CELLS, UnavailableError, log_likelihood
from bbvi.results.fitted import Fitted
from bbvi.results.prior import draw_prior
from bbvi.torch_state import seeded

FILE, OBSERVED = "posterior.nc", "observed_data"
PRIVATE = (OBSERVED, "posterior_predictive")  # a copy under a row's own locals lies close to the row
CHAINS = 4  # ArviZ expects several; these are one set of shuffled draws, cut in four
FEWEST_DRAWS, USUAL_DRAWS, MOST_DRAWS = 400, 1000, 2000
POSTERIOR_CELLS = 2**22
POINTWISE_CELLS = 10**7  # draws × rows
SIMULATED_CELLS = 2**20  # draws × values, in each group that is simulated
PRIOR_DRAWS, FEWEST_SIMULATED = 200, 20
SINGLE_RANGE = 100  # values up to so many times their range keep five digits of it in float32
USUAL_WIDTH = 4  # rows of more observed cells count as several
OBSERVED_CELLS, CHUNK_ROWS = 2**20, 2**14
CODED_ROWS = 8
SAMPLES = ("<chain>", "<draw>")


def build(posterior: Fitted, store_data: bool | None = None) -> xr.DataTree:
    """The same posterior always gives the same draws, which are independent of any other's."""
    model, fitted, data = posterior.model, posterior.approximation, posterior.fitted_rows
    with posterior.predicting(), seeded(posterior.identity):
        source = Pool(*(model.summarised(fitted) if _abridged(model) else fitted.weighted()))
        draws = source.sample(_draw_count(source, len(data) if data else 0), posterior.identity)
        groups = _Groups(model, data)
        groups.add_draws(groups.gathered(draws) if _abridged(model) else model.report(draws))
        if data is not None:
            if not draws and isinstance(fitted, Encoded):
                groups.add_codes(fitted, data)
            if holds_data(posterior, store_data):
                groups.add_observations(data)
                groups.attempt("posterior_predictive", groups.add_copies, draws, data, posterior.identity)
            elif model.observed:
                groups.notes["no_observed_data"] = "Left out; store_data=true keeps it."
            groups.attempt("prior", groups.add_prior, draws, data)
        groups.attempt("log_likelihood", groups.add_log_likelihood, draws, data)
    figures = {name: getattr(posterior, name) for name in FIGURES}
    attributes: dict[str, Any] = {"inference_library": "bbvi", **groups.notes}
    attributes |= {k: int(v) if isinstance(v, bool) else v for k, v in figures.items() if v is not None}
    datasets = {name: groups.dataset(name).assign_attrs(attributes) for name in groups.variables}
    return xr.DataTree.from_dict(datasets)


def holds_data(posterior: Fitted, asked: bool | None = None) -> bool:
    """Unless asked, only a single observed column is stored: more could be the user's whole table."""
    asked, data = posterior.store_data if asked is None else asked, posterior.fitted_rows
    if data is None or posterior.model.observed is None:
        return False
    return _width(posterior.model, data) == 1 and len(data) <= OBSERVED_CELLS if asked is None else asked


def as_bytes(tree: xr.DataTree) -> bytes:
    """HDF5 writes to memory, so that a full disk is an ordinary error."""
    tree.to_netcdf(buffer := io.BytesIO(), engine="h5netcdf")
    return buffer.getvalue()


def restored(posterior: Fitted, store_data: bool | None = None) -> xr.DataTree:
    """A loaded run's own file, which has the groups that need the data; or else `build`."""
    if (tree := _stored(posterior)) is None:
        tree = build(posterior, store_data)
    if store_data is False:
        return tree.drop_nodes(PRIVATE, errors="ignore")
    if store_data and posterior.data is None and OBSERVED not in tree:
        raise InputError("This run did not store its observed values; fit it with store_data=true.")
    return tree


def _stored(posterior: Fitted) -> xr.DataTree | None:
    if posterior.folder and (path := posterior.folder / FILE).is_file():
        with suppress(OSError, KeyError, ValueError), xr.open_datatree(path, engine="h5netcdf") as file:
            if file["posterior"].attrs["elbo"] == posterior.elbo:
                return file.load()
    return None


def for_arviz(tree: xr.DataTree) -> Any:
    """ArviZ 1 works on trees, but its predecessor has a container of its own."""
    if find_spec("arviz") is None or not version("arviz").startswith("0."):
        return tree
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)
        import arviz

    return arviz.from_datatree(tree)


def _abridged(model: Model) -> bool:
    """Whether the model summarises something other than its latents, as it must if they are very large."""
    return type(model).summarised is not Model.summarised


def _width(model: Model, data: Dataset) -> int:
    return data.batch(slice(0, 1))[model.observed].numel() if model.observed else 1


def _affordable(count: int, cells: int) -> int:
    """How many of ``count`` draws, of so many cells each, a simulated group may have."""
    if (most := SIMULATED_CELLS // cells // CHAINS * CHAINS) < FEWEST_SIMULATED:
        raise UnavailableError("there are too many rows or latents")
    return min(count, most)


def _is_point(draws: Values) -> bool:
    return all((value == value[0]).all() for value in draws.values())


def _draw_count(source: Pool, rows: int) -> int:
    """As many as the pool has and the sizes allow; a point estimate is repeated as often as ArviZ needs."""
    if _is_point(source.draws):
        return 4 * CHAINS
    elements = sum(value[0].numel() for value in source.draws.values())
    count = min(MOST_DRAWS, len(source.weights), max(FEWEST_DRAWS, POSTERIOR_CELLS // elements))
    if rows * USUAL_DRAWS <= POINTWISE_CELLS:
        count = min(count, max(USUAL_DRAWS, INTEGRATED_CELLS // max(rows, 1)))
    return max(CHAINS, count - count % CHAINS)


class _Groups:
    """Gathers each group's variables, under names that are safe together."""

    def __init__(self, model: Model, data: Dataset | None) -> None:
        self.model, self.names = model, Names("chain", "draw")
        self.dims, self.coords = dict(model.dims()), dict(model.coords())
        self.variables: dict[str, dict[str, tuple[list[str], np.ndarray]]] = defaultdict(dict, posterior={})
        self.notes: dict[str, str] = {}
        self.observed_axes = [ROW]
        self.index: dict[str, Any] = {}  # the frame's, which is as private as its cells
        if data is not None:
            self.coords[ROW] = data.positions(slice(0, len(data))) + 1

    def gathered(self, draws: Values) -> Values:
        """Scalars named ``topics[1,word]`` as one vector ``topics``, with those labels."""
        elements: dict[str, Values] = defaultdict(dict)
        for parameter, value in draws.items():
            name, label = split_label(parameter)
            elements[name][label] = value
        vectors = {name: parts for name, parts in elements.items() if "" not in parts}
        self.dims |= {name: [f"{name}_element"] for name in vectors}
        self.coords |= {f"{name}_element": list(parts) for name, parts in vectors.items()}
        return {
            name: torch.stack(list(parts.values()), 1) if name in vectors else parts[""]
            for name, parts in elements.items()
        }

    def attempt(self, group: str, add: Callable[..., None], *arguments: Any) -> None:
        """These groups run the model in ways that the fit did not. The file says why one is missing."""
        try:
            add(*arguments)
        except Exception as reason:
            if not isinstance(reason, UnavailableError | InputError):
                logging.getLogger(__name__).warning("%s has no %s: %.200r", FILE, group, reason)
            self.notes[f"no_{group}"] = text(f"Left out: {str(reason).rstrip('.'):.300}.")

    def add_draws(self, draws: Values, group: str = "posterior") -> None:
        """The largest latents are left out if even the fewest draws of them would be too much."""
        cells, too_large = 0, []
        for name in sorted(draws, key=lambda name: draws[name].numel()):
            if (cells := cells + draws[name].numel()) > 2 * POSTERIOR_CELLS:
                too_large.append(name)
        if too_large:
            self.notes["left_out"] = text(f"Too large: {', '.join(too_large)}. See Posterior.sample.")
        for name, value in draws.items():
            if name not in too_large:
                local = name in self.model.learned.get("locals", ())
                rows = [ROW] if local and value.shape[1] == len(self.coords.get(ROW, ())) else []
                self._add(group, name, self.dims.get(name, rows), value, drawn=True)

    def add_codes(self, encoded: Encoded, data: Dataset) -> None:
        """Draws of the first rows' locals, for a fit that has no other latent."""
        rows = data.on_cpu(np.arange(min(CODED_ROWS, len(data))))
        self.coords["first_rows"] = rows.positions(slice(0, len(rows))) + 1
        for name, value in encoded.local_draws(rows, rows.whole(), {}, USUAL_DRAWS).items():
            self._add("posterior", name, ["first_rows"], value, drawn=True)

    def add_observations(self, data: Dataset) -> None:
        model, name = self.model, str(self.model.observed)
        self.index = {
            k: v[data.positions(slice(0, len(data)))] for k, v in index_columns(data.table.index).items()
        }
        parts = [model.report_observed(b[name], b) for b in data.chunks(CHUNK_ROWS, sharded=False)]
        values, columns = torch.cat([part for part, _ in parts]), parts[0][1]
        if columns:
            self.observed_axes.append(
                "column" if self.coords.get("column", columns) == columns else f"{name}_column"
            )
            self.coords[self.observed_axes[1]] = columns
        self._add(OBSERVED, name, self.observed_axes, values, drawn=False)

    def add_copies(self, draws: Values, data: Dataset, seed: int) -> None:
        """One for each draw; or, if that is too much, for the first draws of each chain."""
        total = min((len(value) for value in draws.values()), default=PRIOR_DRAWS)
        count = _affordable(total, len(data) * _width(self.model, data))
        first = torch.arange(total).view(CHAINS, -1)[:, : count // CHAINS].flatten()
        own = [draws.get(name) for name in self.model.learned.get("locals", ())]
        fitted = bool(own) and all(value is not None and value.shape[1] == len(data) for value in own)
        scene = Scene(self.model.response, {k: v[first] for k, v in draws.items()}, data.whole(), not fitted)
        if (copies := outcomes(scene, "sample", count, seed)) is None:
            raise UnavailableError("the model's distribution cannot be sampled")
        self._add_simulated("posterior_predictive", self.model.report_observed(copies, scene.batch)[0])

    def add_prior(self, draws: Values, data: Dataset) -> None:
        """With observations simulated from it, if the file has real ones to hold them against."""
        if _abridged(self.model) or any(parameter.requires_grad for parameter in self.model.parameters()):
            raise UnavailableError("the latents are too large, or the model has weights, which have no prior")
        observe = OBSERVED in self.variables
        cells = sum(value[0].numel() for value in draws.values()) + len(data) * _width(self.model, data)
        latents, observations = draw_prior(self.model, data.whole(), _affordable(PRIOR_DRAWS, cells), observe)
        self.add_draws({k: v for k, v in latents.items() if k in self.variables["posterior"]}, "prior")
        if observations is not None:
            self._add_simulated("prior_predictive", observations)

    def add_log_likelihood(self, draws: Values, data: Dataset | None) -> None:
        count = min((len(value) for value in draws.values()), default=0)
        if data is None:
            raise UnavailableError("it needs the training data")
        if _is_point(draws) or any(parameter.requires_grad for parameter in self.model.parameters()):
            raise UnavailableError("the fit has point estimates, which have seen every row")
        if _abridged(self.model):
            raise UnavailableError("it needs draws of all the latents, and those are too large")
        rows = len(data) * max(1, _width(self.model, data) / USUAL_WIDTH)
        if count * rows > POINTWISE_CELLS or count < FEWEST_DRAWS // 4:
            raise UnavailableError("there are too many rows or latents")
        terms = log_likelihood(self.model, draws, data)
        self._add("log_likelihood", self.model.observed or "rows", [ROW], terms, drawn=True)

    def dataset(self, group: str) -> xr.Dataset:
        """Variables are named first, so that in a clash it is the axis that yields."""
        named = {self.names("variable", name): entry for name, entry in self.variables[group].items()}
        variables: dict[str, Any] = {}
        coords: dict[str, Any] = {}
        for name, (axes, array) in named.items():
            variables[name] = [self._axis(axis) for axis in axes], array
            for axis, length in zip(axes, array.shape, strict=True):
                first = 0 if axis in SAMPLES else 1
                given = self.coords.get(axis, np.arange(first, first + length))
                coords[self._axis(axis)] = given if isinstance(given, np.ndarray) else labels(given)
        if group == OBSERVED:
            coords |= {self.names("index", k): (self._axis(ROW), labels(v)) for k, v in self.index.items()}
        return xr.Dataset(variables, coords)

    def _axis(self, axis: str) -> str:
        if axis in SAMPLES:
            return axis[1:-1]
        return self.names("axis", axis) if axis != ROW else self.names("rows", "row")

    def _add_simulated(self, group: str, values: Tensor) -> None:
        """In half the bytes, if the values are not so close together that their rounding would show."""
        low, high = map(float, values.nan_to_num().aminmax())
        fits = max(-low, high) < min(SINGLE_RANGE * (high - low), torch.finfo(torch.float32).max)
        self._add(
            group,
            str(self.model.observed),
            self.observed_axes,
            values.float() if fits else values,
            drawn=True,
        )

    def _add(self, group: str, name: str, axes: list[str], value: Tensor, *, drawn: bool) -> None:
        array = value.numpy()
        axes = [*axes, *(f"{name}_dim_{k}" for k in range(len(axes), array.ndim - drawn))]
        if drawn:
            axes = [*SAMPLES, *axes]
            array = array.reshape(CHAINS, len(array) // CHAINS, *array.shape[1:])
        self.names("variable", name)
        self.variables[group][name] = axes, array

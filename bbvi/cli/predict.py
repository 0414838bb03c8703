"""`bbvi-predict`: ``rows.csv`` for new rows, from a finished run."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from bbvi.cli import app, parts
from bbvi.cli.keys import LIKELIHOOD_KEYS, Keys, flatten, has_code, section, with_code
from bbvi.cli.model import constructor_keywords
from bbvi.errors import InputError
from bbvi.settings import READING

if TYPE_CHECKING:
    from bbvi.data.dataset import Dataset
    from bbvi.results.posterior import Posterior

REPEATED = ("model.name", "model.observed", "likelihood.name", "family.name")  # typed beside the sources
KNOWN = (
    "run",
    "data.path",
    *(f"data.{key}" for key in READING),
    *LIKELIHOOD_KEYS,
    "family.source",
    *REPEATED,
)


def main(arguments: list[str] | None = None) -> None:
    app.launch("predict", predict, arguments, app.FolderGuard())


def predict(composed: DictConfig) -> None:
    config = app.resolved(composed)
    keys = flatten(config, KNOWN, ["model", *with_code(config, ["family"])])
    if not {"run", "data.path"} <= keys.keys():
        raise InputError("Give run=RUN_DIR and data.path=FILE.")
    repeated = {key: str(keys.pop(key)) for key in REPEATED if key in keys}
    idle = [name for name in section(keys, "model") if name != "decoder"]
    if idle and not has_code(keys, "model"):
        raise InputError(f"model.{idle[0]} does not apply: the run has its own settings.")

    import bbvi
    from bbvi.data.usage import describe_rows
    from bbvi.training import results

    run = app.from_start(keys["run"])
    code = _code(keys, run)
    posterior = bbvi.load(run, **code)
    _check_repeated(repeated, posterior, code)
    reading = section(keys, "data")
    folder = app.output_folder()
    with folder.claimed():
        rows = _without_warnings(posterior, app.from_start(reading.pop("path")), reading)
        results.write_table(folder, "rows.csv", posterior.row_frames(rows))
    print(results.printable("\n".join([*describe_rows(rows), f"Results: {Path(folder.shown, 'rows.csv')}"])))


def _without_warnings(posterior: Posterior, path: str, reading: Keys) -> Dataset:
    """The new rows. What the library would log of them is in the closing lines."""
    logger = logging.getLogger("bbvi")
    logger.disabled = True
    try:
        return posterior.new_rows(path, **reading)
    finally:
        logger.disabled = False


def _code(keys: Keys, run: str) -> Keys:
    """The user's code, built as it was for the run."""
    from bbvi.training import checkpoint

    if not any(key.startswith(("model.", "likelihood.", "family.")) for key in keys):
        return {}
    stored = checkpoint.read(run)
    seed = parts.seed_of(stored)
    keys = parts.built(keys, seed)
    code = parts.model_code(keys)
    if has_code(keys, "model"):
        code = {
            "model": parts.instance(parts.code_of(keys, "model"), constructor_keywords(keys) | code, seed)
        }
    return code | parts.family_code(keys, seed, stored)


def _check_repeated(repeated: Keys, posterior: Posterior, code: Keys) -> None:
    model = posterior.model
    likelihood = (
        "custom" if "likelihood" in code else getattr(getattr(model, "likelihood", None), "name", None)
    )
    observed = getattr(model, "several", None) or model.observed
    own = dict(
        zip(REPEATED, (model.name, observed, likelihood, posterior.metrics.get("family")), strict=True)
    )
    for key, value in repeated.items():
        if value != own[key]:
            name = key.removesuffix(".name")
            raise InputError(f"The run has {name}={own[key]}, not {value}; leave {name} out.")

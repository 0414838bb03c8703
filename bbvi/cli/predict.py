"""`bbvi-predict`: ``rows.csv`` for new rows, from a finished run."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from bbvi.cli import app
from bbvi.cli.keys import CODE_KEYS, Keys, custom_code, flatten, instance, section
from bbvi.errors import InputError
from bbvi.settings import READING

if TYPE_CHECKING:
    from bbvi.results.posterior import Posterior

REPEATED = ("model.name", "model.observed", "likelihood.name", "family.name")  # typed beside the sources
KNOWN = ("run", "data.path", *(f"data.{key}" for key in READING), *CODE_KEYS, *REPEATED)


def main(arguments: list[str] | None = None) -> None:
    app.launch("predict", predict, arguments)


def predict(config: app.Config, output_dir: Path) -> None:
    keys = flatten(config, KNOWN, ["model"])
    if not {"run", "data.path"} <= keys.keys():
        raise InputError("Give run=RUN_DIR and data.path=FILE.")
    repeated = {key: str(keys.pop(key)) for key in REPEATED if key in keys}
    arguments = {k: v for k, v in section(keys, "model").items() if f"model.{k}" not in CODE_KEYS}
    if arguments and "model.source" not in keys:
        raise InputError(f"model.{next(iter(arguments))} does not apply: the run has its own settings.")

    import bbvi
    from bbvi.data.usage import describe_rows
    from bbvi.training import results
    from bbvi.training.folder import Folder

    code = custom_code(keys)
    if "model" in code:
        code["model"] = instance(code["model"], arguments, 0)
    posterior = bbvi.load(str(keys["run"]), **code)
    _check_repeated(repeated, posterior, code)
    reading = section(keys, "data")
    folder = Folder(output_dir)
    with folder.claimed():
        rows = posterior.new_rows(str(reading.pop("path")), **reading)
        results.write_table(folder, "rows.csv", posterior.row_frames(rows))
    print(results.printable("\n".join([*describe_rows(rows), f"Results: {Path(folder.shown, 'rows.csv')}"])))


def _check_repeated(repeated: Keys, posterior: Posterior, code: Keys) -> None:
    model = posterior.model
    likelihood = (
        "custom" if "likelihood" in code else getattr(getattr(model, "likelihood", None), "name", None)
    )
    own = dict(
        zip(REPEATED, (model.name, model.observed, likelihood, posterior.metrics.get("family")), strict=True)
    )
    for key, value in repeated.items():
        if value != own[key]:
            name = key.removesuffix(".name")
            raise InputError(f"The run has {name}={own[key]}, not {value}; leave {name} out.")

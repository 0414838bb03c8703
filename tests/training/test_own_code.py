"""The user's own code: its weights are trained and saved, and edits to it are noticed."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import HalfNormal, Laplace, Normal, Poisson

import bbvi
from bbvi.models import GLM, VAE
from bbvi.training import checkpoint
from bbvi.training.reach import Reached

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=60)
LINE = {"x": X, "y": 3 + 2 * X + RANDOM.normal(size=60)}
QUICK = {"report": False, "max_steps": 3}


def line(layer, latent, batch):
    return Normal(latent("a", Normal(0.0, 100.0)) + layer(batch["x"][:, None])[:, 0], 1.0)


class Plain:
    def __init__(self, layer):
        self.parts, self.unused = {"layers": [layer]}, nn.Linear(1, 1)

    def __call__(self, latent, batch):
        return self.model(latent, batch)

    def model(self, latent, batch):
        return line(self.parts["layers"][0], latent, batch)


class Owner(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def model(self, latent, batch):
        return line(self.layer, latent, batch)


def through_a_global(layer):
    namespace = {"line": line, "nets": SimpleNamespace(first=layer), "first": nn.Linear(1, 1)}
    return eval("lambda latent, batch: line(nets.first, latent, batch)", namespace)


WAYS = {
    "closure": lambda layer: lambda latent, batch: line(layer, latent, batch),
    "default": lambda layer: lambda latent, batch, own=layer: line(own, latent, batch),
    "partial": lambda layer: partial(line, layer),
    "object": Plain,
    "method": lambda layer: Plain(layer).model,
    "module's method": lambda layer: Owner(layer).model,
    "global": through_a_global,
}


@pytest.mark.parametrize("way", WAYS)
def test_the_weights_that_code_names_are_found_and_no_others(way):
    layer = nn.Linear(1, 1, bias=False)
    assert [id(p) for p in Reached([WAYS[way](layer)]).parameters()] == [id(layer.weight)]


def test_libraries_that_the_code_mentions_are_not_searched():
    assert not list(
        Reached([lambda latent, batch: (pytest.main, np.linalg, bbvi.fit, torch.nn)]).parameters()
    )


def test_weights_that_are_made_in_each_call_are_refused():
    with pytest.raises(bbvi.InputError, match="anew in each call"):
        bbvi.fit(lambda latent, batch: line(nn.Linear(1, 1), latent, batch), LINE, observed="y")


def test_reached_weights_are_trained_in_place_and_restored(tmp_path):
    layer, fresh = (nn.Linear(1, 1, bias=False) for _ in range(2))
    fitted = bbvi.fit(WAYS["method"](layer), LINE, observed="y", output_dir=tmp_path, report=False)
    assert layer.weight.item() == pytest.approx(np.polyfit(X, LINE["y"], 1)[0], abs=0.02)
    loaded = bbvi.load(tmp_path, model=WAYS["closure"](fresh))
    assert fresh.weight.item() == layer.weight.item()
    assert loaded.predict(LINE).equals(fitted.predict(LINE))


def test_a_bare_tensor_in_a_likelihood_is_trained():
    log_sd = torch.zeros((), requires_grad=True)
    model = GLM("y", likelihood=lambda latent, predictor: Normal(predictor, log_sd.exp()))
    data = {"x": X, "y": 4 * LINE["y"]}
    bbvi.fit(model, data)
    residuals = data["y"] - np.polyval(np.polyfit(X, data["y"], 1), X)
    assert log_sd.exp().item() == pytest.approx(residuals.std(ddof=2), rel=0.03)


def counts(scale=1.0, prior=5.0, power=1, name="b"):
    def model(latent, batch):
        years = batch["year"] - 2000
        groups = latent("u", Normal(torch.zeros(len(batch["g"].unique())), 1.0))
        slope = latent(name, Normal(0.0, prior))
        return Poisson(scale * (groups[batch["g"].long()] + slope * (years / 50) ** power).exp())

    return model


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    data = {"year": 1950.123 + np.arange(80), "g": np.arange(80) % 40, "y": RANDOM.poisson(2, 80)}
    folder = tmp_path_factory.mktemp("counts")
    bbvi.fit(counts(), data, observed="y", output_dir=folder, **QUICK)
    return folder, data


@pytest.mark.parametrize(
    ("edit", "where"),
    [
        ({"scale": 1.001}, "likelihood"),
        ({"prior": 4.0}, "'b'"),
        ({"power": 3}, "likelihood"),
        ({"name": "c"}, "'c'"),
    ],
)
def test_an_edited_model_is_refused(counted, edit, where):
    folder, data = counted
    with pytest.raises(bbvi.InputError, match=f"model differs.*{where}"):
        bbvi.load(folder, model=counts(**edit))
    with pytest.raises(bbvi.InputError, match=f"model differs.*{where}"):
        bbvi.fit(counts(**edit), data, observed="y", resume=folder)


def test_the_same_density_written_anew_is_accepted(counted):
    def reworded(latent, batch):
        trend = latent("b", Normal(0.0, 5.0)) * (batch["year"] / 50 - 40)
        return Poisson(trend.exp() * latent("u", Normal(torch.zeros(40), 1.0)).exp()[batch["g"].long()])

    assert bbvi.load(counted[0], model=reworded).mean["u"].shape == (40,)


def test_the_probes_hold_no_cell_of_the_data(counted):
    low, high, *_ = checkpoint.read(counted[0])["posterior"]["probes"]["outline"]["columns"]["year"]
    assert not np.isclose(counted[1]["year"][:, None], [low, high], rtol=0, atol=0.01).any()


def test_code_that_does_not_repeat_itself_still_loads(tmp_path):
    def noisy(latent, batch):
        return Normal(latent("a", Normal(0.0, 5.0)) + 0.01 * RANDOM.normal(), 1.0)

    fitted = bbvi.fit(noisy, LINE, observed="y", output_dir=tmp_path, **QUICK)
    assert bbvi.load(tmp_path, model=noisy).elbo == fitted.elbo


def test_an_edited_likelihood_is_refused(tmp_path):
    def noise(kind):
        return lambda latent, predictor: kind(predictor, latent("s", HalfNormal(2.0)))

    bbvi.fit(GLM("y", likelihood=noise(Normal)), LINE, output_dir=tmp_path, **QUICK)
    assert "s" in bbvi.load(tmp_path, likelihood=noise(Normal)).mean
    with pytest.raises(bbvi.InputError, match="likelihood differs"):
        bbvi.load(tmp_path, likelihood=noise(Laplace))


def test_an_edited_decoder_or_encoder_is_refused(tmp_path):
    def networks(**edits):
        return {
            role: nn.Sequential(
                nn.Linear(inputs, 8), edits.get(role, nn.Tanh()), nn.Dropout(0.1), nn.Linear(8, 4)
            )
            for role, inputs in (("decoder", 2), ("encoder", 4))
        }

    def fit(code, **options):
        return bbvi.fit(VAE(2, decoder=code["decoder"]), cells, encoder=code["encoder"], **QUICK, **options)

    cells = RANDOM.normal(size=(50, 4))
    fitted = fit(networks(), output_dir=tmp_path)
    assert bbvi.load(tmp_path, **networks()).generate(3, seed=1).equal(fitted.generate(3, seed=1))
    for role in ("decoder", "encoder"):
        with pytest.raises(bbvi.InputError, match=f"{role} differs"):
            bbvi.load(tmp_path, **networks(**{role: nn.ReLU()}))
        with pytest.raises(bbvi.InputError, match=f"{role} differs"):
            fit(networks(**{role: nn.ReLU()}), resume=tmp_path)

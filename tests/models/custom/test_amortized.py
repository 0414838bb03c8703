"""A model of one's own under an encoder has what the built-in VAE has."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse, stats
from torch import nn
from torch.distributions import Bernoulli, Categorical, Independent, Multinomial, Normal, Poisson

import bbvi
from bbvi.auto import encoders

RANDOM = np.random.default_rng(0)
LOADINGS = torch.tensor([1.0, -2.0, 0.5, 1.5]).double()
X = RANDOM.normal(size=(300, 1)) * LOADINGS.numpy() + RANDOM.normal(size=(300, 4))
GAPPED = np.where(RANDOM.random(X.shape) < 0.15, np.nan, X)
GAPPED[:, 0] = X[:, 0]
COVARIANCE = np.outer(LOADINGS, LOADINGS) + np.eye(4)
ENCODER = {"observed": "x", "family": "encoder"}


def factor(latent, batch):
    return Independent(Normal(latent.local("z", Normal(0.0, 1.0))[:, None] * LOADINGS, 1.0), 1)


class Deep(nn.Module):
    def __init__(self, cells=4, hidden=8, outside=None):
        super().__init__()
        self.decoder = nn.Sequential(nn.Linear(2, hidden), nn.ReLU(), nn.Linear(hidden, cells, bias=False))
        self.outside, self.dtypes = outside, set()

    def forward(self, latent, batch):
        z = latent.local("z", Independent(Normal(torch.zeros(2), 1.0), 1))
        mean = self.decoder(z if self.outside is None else z @ self.outside)
        self.dtypes.add(mean.dtype)
        return Normal(mean.view(batch["x"].shape), 1.0)


@pytest.fixture(scope="module")
def fitted():
    return bbvi.fit(factor, {"x": GAPPED}, **ENCODER, max_steps=300)


def test_missing_cells_are_masked_scored_and_imputed_exactly(fitted):
    assert fitted.metrics["training_rows"] == len(X)
    scores, filled = fitted.score({"x": GAPPED[:30]}, 2000), fitted.impute({"x": GAPPED[:30]})
    for row, score, found in zip(GAPPED, scores, filled, strict=False):
        seen = ~np.isnan(row)
        within = COVARIANCE[seen][:, seen]
        assert score == pytest.approx(stats.multivariate_normal(cov=within).logpdf(row[seen]), abs=0.05)
        exact = np.where(seen, row, COVARIANCE[:, seen] @ np.linalg.solve(within, row[seen]))
        np.testing.assert_allclose(found, exact, atol=0.35)
    assert fitted.predict({"x": GAPPED[:30]})["z"].notna().all()


def test_generated_rows_follow_the_model_and_its_conditionals(fitted):
    np.testing.assert_allclose(np.cov(fitted.generate(8000, seed=0).T), COVARIANCE, atol=0.25)
    rows = fitted.generate(600, seed=0, given={"x": [[np.nan, 3.0, np.nan, np.nan]]}).numpy()
    np.testing.assert_allclose(rows.mean(0), COVARIANCE[1] * 3 / 5, atol=0.2)
    np.testing.assert_allclose(rows.var(0), COVARIANCE.diagonal() - COVARIANCE[1] ** 2 / 5, atol=0.3)


def test_cells_are_not_masked_where_that_would_be_wrong():
    def scaled(latent, batch):
        return Poisson(
            batch["x"].sum(1, keepdim=True) * latent.local("z", Normal(0.0, 1.0)).exp()[:, None] + 1
        )

    def shares(latent, batch):
        return Multinomial(
            logits=latent.local("z", Independent(Normal(torch.zeros(4), 1.0), 1)), total_count=99
        )

    counts = np.abs(GAPPED[:40]).round()
    for model in (scaled, shares):
        found = bbvi.fit(model, {"x": counts}, **ENCODER, max_steps=1)
        assert found.metrics["training_rows"] == (~np.isnan(counts).any(1)).sum()


def test_networks_run_in_float32_unless_the_data_or_the_code_needs_more(tmp_path):
    def precision(model, x=GAPPED, **settings):
        return bbvi.fit(model, {"x": x[:20]}, **ENCODER, max_steps=2, **settings).metrics["precision"]

    found = bbvi.fit(model := Deep(), {"x": GAPPED}, **ENCODER, max_steps=2, output_dir=tmp_path)
    bbvi.prior_predictive(model, {"x": X[:3]}, 2, observed="x")
    assert (found.metrics["precision"], found.metrics["head"]) == ("float32", "diagonal")
    assert bbvi.load(tmp_path, model=Deep()).impute({"x": GAPPED}).equal(found.impute({"x": GAPPED}))
    assert precision(Deep(), precision="float64") == precision(Deep(), X + 1e7) == "float64"
    assert precision(Deep(outside=torch.eye(2).double())) == "float64"
    with pytest.raises(bbvi.InputError, match="in float32"):
        precision(Deep(outside=torch.eye(2).double()), precision="float32")


def test_bfloat16_reaches_ones_own_layers_and_leaves_them_as_they_were(monkeypatch):
    monkeypatch.setattr(encoders, "has_bfloat16", lambda device: True)
    model, rounded = Deep(200, 200), []
    model.decoder[2].register_forward_hook(
        lambda *call: rounded.append(call[2].equal(call[2].bfloat16().float()))
    )
    bbvi.fit(model, {"x": RANDOM.normal(size=(20, 200))}, **ENCODER, max_steps=1, precision="bfloat16")
    assert any(rounded)
    assert not rounded[-1]
    assert type(model.decoder[2]) is nn.Linear


def test_the_encoder_sees_the_chosen_columns_and_images_in_their_shape():
    data = {"x": RANDOM.normal(size=(20, 1, 12, 12)), "other": np.arange(20.0)}
    own = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten())
    assert bbvi.fit(Deep(144), data, **ENCODER, encoder=own, max_steps=1).generate(3).shape == (3, 1, 12, 12)
    plain = bbvi.fit(Deep(144), data, **ENCODER, max_steps=1).approximation.guide.encoder
    assert any(isinstance(layer, nn.Conv2d) for layer in plain.modules())
    chosen = bbvi.fit(Deep(144), data, **ENCODER, encoder_columns=["other"], max_steps=1)
    assert list(chosen.approximation.guide.encoder.inputs.columns) == ["other"]


def test_an_extreme_cell_is_left_out_of_the_fit_but_not_of_its_score():
    spoiled = GAPPED.copy()
    spoiled[3, 0] = 99999
    found = bbvi.fit(Deep(), spoiled, **ENCODER, max_steps=150, validation=0)
    exact = stats.multivariate_normal(cov=COVARIANCE).logpdf(X).mean()
    assert found.score(X).mean() > exact - 0.2
    assert found.score(spoiled[:9]).argmin() == 3
    assert "99999, in row 4 of column 'x[1]'" in found.notes[-1]


def test_wide_rows_are_predicted_by_their_codes_and_scores():
    x = RANDOM.normal(size=(20, 201))
    found = bbvi.fit(Deep(201), x, **ENCODER, max_steps=1)
    table = found.predict(x)
    assert list(table) == ["row", "z_1", "z_2", "log_likelihood"]
    np.testing.assert_allclose(table["log_likelihood"], found.score(x, 16))


def labelled(latent, batch):
    kind = latent.local("kind", Categorical(torch.tensor([0.3, 0.7])))
    return {"size": Normal(2.0 * kind + batch["shift"], 1.0), "sick": Bernoulli(logits=2.0 * kind - 1)}


def test_several_columns_and_a_partly_missing_label_have_the_exact_likelihood(tmp_path):
    frame = pd.DataFrame(
        {
            "kind": ["a", "b", None, None, "b", None],
            "size": [0.3, 1.0, 2.5, -1.0, np.nan, 0.2],
            "sick": pd.array([0, 1, None, 0, 1, None], "Int64"),
            "shift": [0.0, 1.0, 0.0, 1.0, 0.0, 1.0],
            "note": list("uvwxyz"),
        },
        index=list("pqrstu"),
    )
    kinds = np.arange(2)[:, None]
    sick = stats.bernoulli.pmf(
        frame["sick"].to_numpy(float, na_value=np.nan), 1 / (1 + np.exp(1 - 2 * kinds))
    )
    size = stats.norm.pdf(frame["size"].to_numpy(), 2 * kinds + frame["shift"].to_numpy())
    allowed = np.array([frame["kind"] != "b", frame["kind"] != "a"])
    joint = np.array([[0.3], [0.7]]) * allowed * np.nan_to_num(sick, nan=1) * np.nan_to_num(size, nan=1)
    observed = ["kind", "size", "sick"]
    bbvi.fit(labelled, frame, observed=observed, family="encoder", max_steps=2, output_dir=tmp_path)
    found = bbvi.load(tmp_path, model=labelled)
    np.testing.assert_allclose(found.score(frame), np.log(joint.sum(0)), rtol=1e-6)
    assert bbvi.fit(labelled, frame, observed=observed).elbo == pytest.approx(np.log(joint.sum(0)).sum())
    filled = found.impute(frame)
    assert filled["kind"].tolist() == [["a", "b"][k] for k in joint.argmax(0)]
    assert filled.loc["t", "size"] == pytest.approx(2.0)
    assert filled["sick"].tolist() == [0, 1, 1, 0, 1, 0]
    assert filled.dtypes.equals(frame.dtypes)
    assert filled["note"].equals(frame["note"])
    assert {"kind", "prediction_size", "prediction_sick"} <= set(found.predict(frame.drop(columns="kind")))
    rows = found.generate(500, seed=0, given=pd.DataFrame({"kind": ["b"], "shift": [10.0]}))
    assert set(rows["kind"]) == {"b"}
    assert rows["size"].mean() == pytest.approx(12, abs=0.2)
    with pytest.raises(bbvi.InputError, match="given="):
        found.generate(1)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (Normal(0.0, 1.0), "must return a dict"),
        ({"a": Normal(0.0, 1.0)}, "no distribution for the observed column 'b'"),
        ({"a": Normal(0.0, 1.0), "b": Normal(torch.zeros(3, 1), 1.0)}, "distribution of 'b'"),
        ({"a": Normal(0.0, 1.0), "b": Poisson(1.0)}, "Row 2 .* outside the support"),
    ],
)
def test_a_wrong_dict_is_refused(returned, message):
    def model(latent, batch):
        latent("m", Normal(0.0, 1.0))
        return returned

    with pytest.raises(bbvi.InputError, match=message):
        bbvi.fit(model, {"a": [1.0, 2.0, 3.0], "b": [1.0, -2.0, 3.0]}, observed=["a", "b"])


def test_a_modules_weights_are_latents_with_the_exact_posterior():
    network = nn.Linear(3, 1)

    def model(latent, batch):
        return Normal(latent.module("net", network, Normal(0.0, 0.5))(batch["x"])[:, 0], 1.0)

    x, y = X[:30, :3], X[:30, 3]
    design = np.c_[x, np.ones(30)]
    found = bbvi.fit(model, {"x": x, "y": y}, observed="y")
    exact = np.linalg.solve(design.T @ design + 4 * np.eye(4), design.T @ y)
    np.testing.assert_allclose(np.r_[found.mean["net.weight"][0], found.mean["net.bias"]], exact, atol=0.02)
    evidence = stats.multivariate_normal(cov=design @ design.T / 4 + np.eye(30)).logpdf(y)
    assert found.elbo == pytest.approx(evidence, abs=0.05)


def test_the_single_cell_example_keeps_the_batch_out_of_the_code():
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "single_cell.py"))
    random = np.random.default_rng(1)
    state, batch = random.normal(size=(400, 1)), random.integers(2, size=400)
    logs = state * random.normal(size=30) + batch[:, None] * random.normal(size=30)
    cells = {
        "x": sparse.csr_array(random.poisson(3 * np.exp(logs / 2))),
        "batch": np.array(["a", "b"])[batch],
    }
    found = bbvi.fit(example["SingleCell"](30, 2, size=1), cells, **ENCODER, max_steps=400)
    code = found.encode(cells)["z"][:, 0]
    assert abs(stats.spearmanr(code, state[:, 0])[0]) > 0.9
    assert abs(np.corrcoef(code, batch)[0, 1]) < 0.2

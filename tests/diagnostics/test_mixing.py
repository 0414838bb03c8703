"""ESS, nested R̂ and drift, on series whose answers are known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from bbvi.diagnostics.mixing import SUPERCHAINS, mixing
from bbvi.diagnostics.parameters import centres_and_widths, errors, heavy_tails

CHAINS = 64


def normal(iterations, elements=1):
    return np.random.default_rng(0).normal(size=(iterations, CHAINS, elements))


def measured(draws):
    return mixing({"z": torch.tensor(draws).flatten(0, 1)}, CHAINS)


def test_independent_draws_pass_in_every_one_of_many_elements():
    found = measured(normal(30, 500))
    assert found.reliable.all()
    assert np.median(found.ess) == pytest.approx(30 * CHAINS, rel=0.1)


def test_ess_is_that_of_an_autoregression():
    draws = signal.lfilter([1], [1, -0.8], normal(550, 20), axis=0)[50:]
    assert np.median(measured(draws).ess) == pytest.approx(500 * CHAINS * 0.2 / 1.8, rel=0.1)


def test_r_hat_is_the_spread_between_superchains():
    offsets = np.resize([-0.5, 0.5], CHAINS)[:, None]
    between = 0.25 * SUPERCHAINS / (SUPERCHAINS - 1)
    assert measured(normal(200) + offsets).r_hat == pytest.approx(np.sqrt(1 + between), abs=0.01)


@pytest.mark.parametrize(
    "fault",
    [
        lambda z: z[:1] + 0.1 * z,
        lambda z: z + np.linspace(0, 0.6, len(z))[:, None],
        lambda z: z * np.linspace(1, 2, len(z))[:, None],
        lambda z: z * np.resize([1, 1, 1, 3], CHAINS),
    ],
    ids=["stuck", "drifting", "widening", "some wider"],
)
def test_one_faulty_element_among_many_is_found(fault):
    draws = normal(40, 300)
    draws[..., 137] = fault(draws[..., 137])
    assert np.flatnonzero(~measured(draws).reliable).tolist() == [137]


def test_constants_and_rare_labels_pass():
    draws = normal(30, 3)
    draws[..., 0], draws[..., 1] = 1.0, draws[..., 1] > 3
    assert measured(draws).reliable.all()


@given(power=st.sampled_from([1, 3, 9]), scale=st.floats(1e-6, 1e6))
def test_an_increasing_map_changes_nothing(power, scale):
    draws = normal(13, 2).cumsum(0)
    np.testing.assert_array_equal(measured(scale * draws**power)[:3], measured(draws)[:3])


def test_heavy_tails_are_told_from_skew_and_from_rare_labels():
    random = np.random.default_rng(0)
    columns = [random.standard_cauchy(4000), random.exponential(size=4000), np.full(4000, 0.1)]
    draws = {"z": torch.tensor(np.column_stack(columns)), "label": torch.tensor(random.random(4000) < 0.002)}
    assert heavy_tails(draws, torch.ones(4000)).tolist() == [True, False, False, False]


def test_the_error_is_a_shift_in_half_widths_or_a_log_ratio_of_them():
    z, weights = torch.special.ndtri((torch.arange(20_000.0) + 0.5) / 20_000), torch.ones(20_000)
    own, reference = (
        centres_and_widths(torch.stack([*columns, 0 * z + 0.3], 1), weights)
        for columns in ((2 * z + 1, z), (2 * z, 3 * z))
    )
    assert errors(own, reference) == pytest.approx([0.5, np.log(3), 0], abs=0.005)

import numpy as np
import pytest
import torch

import bbvi
from bbvi.data.extremes import bulk


def test_only_cells_beyond_a_void_are_extreme():
    ramp = torch.linspace(0, 1, 200)
    cells = torch.stack([ramp, ramp, (12 * ramp).exp(), (ramp > 0.99).float(), ramp], 1)
    cells[[5, 6], 1], cells[7, 1], cells[5:50, 4] = 99999.0, -40.0, torch.nan
    low, high = bulk(cells)
    assert low.tolist() == [0, 0, 1, 0, 0]
    assert high.tolist() == [1, 1, cells[-1, 2], 1, 1]


@pytest.mark.parametrize("likelihood", [None, "poisson"])
def test_an_extreme_cell_spoils_no_fit_and_is_still_an_outlier(likelihood):
    random = np.random.default_rng(0)
    signal = random.normal(size=(400, 2)) @ random.normal(size=(2, 8))
    x = random.poisson(np.exp(1 + signal / 2)) * 1.0 if likelihood else random.normal(signal, 0.3)
    spoiled = x.copy()
    spoiled[3, 2] = 99999
    clean, fitted = (bbvi.fit(bbvi.models.VAE(likelihood=likelihood), v, max_steps=200) for v in (x, spoiled))
    assert fitted.score(x).mean() > clean.score(x).mean() - 0.2
    assert fitted.score(spoiled[:20]).argmin() == 3
    assert fitted.impute(spoiled[:5])[3, 2] == 99999
    assert any("99999, in row 4" in note for note in fitted.notes)

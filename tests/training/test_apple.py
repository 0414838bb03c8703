"""On a machine where Lightning finds one of Apple's GPUs, which have no float64."""

import pytest
from pytorch_lightning.accelerators import MPSAccelerator

import bbvi
from bbvi.errors import InputError

MODEL, DATA = bbvi.models.GLM("y"), {"x": [0.0, 1, 2, 3, 4, 5], "y": [0.1, 1.3, 1.8, 3.4, 3.9, 5.2]}


@pytest.fixture(autouse=True)
def apple(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr("lightning_fabric.accelerators.MPSAccelerator.is_available", lambda: True)


def test_auto_fits_a_float64_model_on_the_cpu_and_says_so(caplog):
    assert bbvi.fit(MODEL, DATA, trainer={"accelerator": "auto"}).elbo == bbvi.fit(MODEL, DATA).elbo
    assert "Fitting on the CPU" in caplog.text


def test_the_gpu_is_refused_with_the_remedy():
    with pytest.raises(InputError, match="accelerator to cpu"):
        bbvi.fit(MODEL, DATA, trainer={"accelerator": "mps"})

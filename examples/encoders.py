"""Networks of one's own for a VAE, and a model of one's own with an encoder:

bbvi-train model=vae model.latent_dim=4 model.decoder=examples/encoders.py:Decoder
bbvi-train model=vae family=encoder family.source=examples/encoders.py:encoder
bbvi-train model=custom model.source=examples/encoders.py:body_size model.observed=body_mass_g \\
    data.path=bbvi/datasets/penguins.csv family=encoder
"""

from torch import nn
from torch.distributions import HalfNormal, Normal


def encoder():
    """From standardised rows, in the data's own shape, to any number of features. bbvi adds the heads."""
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(128), nn.GELU(), nn.Linear(128, 64), nn.GELU())


class Decoder(nn.Module):
    """From a code of four to the 64 cells of the digits."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 64)
        self.curved = nn.Sequential(nn.Linear(4, 128), nn.GELU(), nn.Linear(128, 64))

    def forward(self, code):
        return self.linear(code) + self.curved(code)


def body_size(latent, batch):
    """Each penguin has a size, which shows in both its flipper and its mass."""
    size = latent.local("size", Normal(0.0, 1.0))
    flipper = latent("flipper", Normal(200.0, 50.0)) + latent("flipper_slope", HalfNormal(30.0)) * size
    latent.local_factor("flipper_length", Normal(flipper, 5.0).log_prob(batch["flipper_length_mm"]))
    mass = latent("mass", Normal(4000.0, 1000.0)) + latent("mass_slope", HalfNormal(1000.0)) * size
    return Normal(mass, latent("mass_sd", HalfNormal(1000.0)))

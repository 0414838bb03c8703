"""A hand-written guide: a Gamma q for a Poisson rate, which is the exact posterior's family.

python examples/gamma_guide.py
"""

import torch
from torch import nn
from torch.distributions import Gamma, Poisson

import bbvi


def model(latent, batch):
    return Poisson(latent("rate", Gamma(2.0, 1.0)))


class GammaGuide(nn.Module):
    """Its mean and shape are nearly independent, which suits an optimiser better than shape and rate."""

    def __init__(self):
        super().__init__()
        self.log_mean, self.log_shape = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

    def forward(self, latent, batch):
        latent("rate", Gamma(self.log_shape.exp(), (self.log_shape - self.log_mean).exp()))


if __name__ == "__main__":
    counts, guide = [3, 7, 4, 5, 6, 2, 5, 8], GammaGuide()
    posterior = bbvi.fit(model, {"y": counts}, observed="y", guide=guide)
    print(posterior)
    print(f"The shape is {guide.log_shape.exp().item():.1f}; the exact one is {2 + sum(counts)}.")

"""A conjugate model of one's own: counts from a mixture of Poisson distributions.

python -m examples.poisson_mixture
"""

import torch
from torch.distributions import Categorical, Dirichlet, Gamma, Poisson

import bbvi
from bbvi import conjugate


class PoissonMixture:
    def __init__(self, components=2):
        self.ones = [1.0] * components

    def __call__(self, latent, batch):
        """The model for one draw of its latents, as black-box inference sees it."""
        weights = latent("weights", Dirichlet(torch.tensor(self.ones)))
        rates = latent("rates", Gamma(torch.tensor(self.ones), 0.1))
        cluster = latent.local("cluster", Categorical(weights))
        return Poisson(rates[cluster])

    def conjugate(self):
        """E[log p(k, y)] = (E[log weightₖ] − E[rateₖ]) · 1 + E[log rateₖ] · y − 1 · log y!"""

        def coefficients(weights, rates):
            return torch.stack([weights.log - rates.value, rates.log, -torch.ones_like(rates.log)], 1)

        def features(batch):
            y = batch["y"]
            return torch.stack([torch.ones_like(y), y, (y + 1).lgamma()])

        priors = {"weights": conjugate.Dirichlet(self.ones), "rates": conjugate.Gamma(self.ones, 0.1)}
        return conjugate.Conjugate(priors, coefficients, features)


if __name__ == "__main__":
    torch.manual_seed(0)
    counts = torch.cat([Poisson(2.0).sample((700,)), Poisson(15.0).sample((300,))])
    print(bbvi.fit(PoissonMixture(), {"y": counts}, observed="y", inference="cavi").summary())

"""An objective of one's own: the β-TCVAE of Chen et al. (2018), which penalises dependence among the units.

python examples/tcvae.py
"""

import math
from dataclasses import dataclass
from importlib.resources import files

import numpy as np
import torch

import bbvi


def total_correlation(terms):
    """KL(q(z) ‖ ∏ q(zⱼ)), with q(z) the mixture over the batch's rows."""
    z, q = terms.values["z"], terms.q["z"]
    pairs = q.log_prob(z[:, :, None])  # log q(zᵢⱼ | xₖ), as (draws, i, k, j)
    log_rows = math.log(z.shape[1])
    joint = pairs.sum(3).logsumexp(2) - log_rows
    margins = (pairs.logsumexp(2) - log_rows).sum(2)
    return (joint - margins).mean()


@dataclass
class TCVAE:
    beta: float = 4.0

    def __call__(self, terms):
        return bbvi.objectives.ELBO()(terms) - (self.beta - 1) * total_correlation(terms)


if __name__ == "__main__":
    ink = np.load(files("bbvi") / "datasets" / "digits.npz")["ink"]
    for objective in ("elbo", TCVAE()):
        posterior = bbvi.fit(bbvi.models.VAE(latent_dim=6), ink, objective=objective, max_epochs=30)
        correlations = torch.corrcoef(posterior.encode(ink)["z"].T) - torch.eye(6)
        print(f"{objective}: ELBO {posterior.elbo:,.0f}; largest correlation {correlations.abs().max():.2f}")

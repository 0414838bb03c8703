"""A model of single cells' counts in the style of scVI (Lopez et al. 2018), with a batch covariate:

bbvi-train model=custom model.source=examples/single_cell.py:SingleCell +model.genes=2000 +model.batches=2 \\
    model.observed=x data.path=cells.h5ad family=encoder

The counts are an AnnData's ``X``, and ``batch`` is a text or categorical column of its ``obs``.
"""

import torch
from torch import nn
from torch.distributions import Independent, NegativeBinomial, Normal


class SingleCell(nn.Module):
    """A cell's code and batch give each gene's share of its total count."""

    def __init__(self, genes, batches, size=10, hidden=128):
        super().__init__()
        self.size = size
        self.decoder = nn.Sequential(nn.Linear(size, hidden), nn.ReLU(), nn.Linear(hidden, genes))
        self.batch_effects = nn.Parameter(torch.zeros(batches, genes))
        self.log_concentration = nn.Parameter(torch.zeros(genes))

    def forward(self, latent, batch):
        z = latent.local("z", Independent(Normal(torch.zeros(self.size), 1.0), 1))
        log_shares = (self.decoder(z) + self.batch_effects[batch["batch"]]).log_softmax(1)
        log_mean = batch["x"].sum(1, keepdim=True).clamp(min=1).log() + log_shares
        return NegativeBinomial(self.log_concentration.exp(), logits=log_mean - self.log_concentration)

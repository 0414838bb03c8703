"""Likelihoods of one's own. Each works in a regression, as a mixture's component and in a VAE:

bbvi-train model=glm likelihood=custom likelihood.source=examples/likelihoods.py:laplace
"""

import torch
from torch.distributions import Beta, Distribution, Laplace, LogNormal, Normal, Poisson, constraints


def laplace(latent, predictor):
    """Median regression. A scale is in the data's units, so its prior is wide."""
    return Laplace(predictor, latent("scale", LogNormal(0.0, 10.0)))


def censored(latent, predictor, batch):
    """Normal noise, with values above the column ``limit`` recorded as the limit."""
    return CappedNormal(predictor, latent("scale", LogNormal(0.0, 10.0)), batch["limit"])


def zero_inflated(latent, predictor):
    """Poisson counts, of which a share is replaced by zeros."""
    return ZeroInflatedPoisson(predictor, latent("zero_share", Beta(1.0, 1.0)))


class CappedNormal(Distribution):
    """Fitting needs only `log_prob`; `sample` adds predictions on the scale of the data."""

    def __init__(self, loc, scale, limit):
        loc, self.limit = torch.broadcast_tensors(loc, limit)
        self.normal = Normal(loc, scale)
        super().__init__(self.normal.batch_shape, validate_args=False)

    def log_prob(self, value):
        above = torch.special.log_ndtr((self.normal.loc - self.limit) / self.normal.scale)
        return torch.where(value < self.limit, self.normal.log_prob(value), above)

    def sample(self, sample_shape=()):
        return self.normal.sample(sample_shape).minimum(self.limit)


class ZeroInflatedPoisson(Distribution):
    """With a `support`, a row that is not a count is refused before fitting."""

    support = constraints.nonnegative_integer

    def __init__(self, log_rate, zero_share):
        self.poisson, self.zero_share = Poisson(log_rate.exp()), zero_share
        super().__init__(self.poisson.batch_shape, validate_args=False)

    @property
    def mean(self):
        return (1 - self.zero_share) * self.poisson.mean

    def log_prob(self, value):
        counted = torch.log1p(-self.zero_share) + self.poisson.log_prob(value)
        return torch.where(value == 0, torch.logaddexp(self.zero_share.log(), counted), counted)

    def sample(self, sample_shape=()):
        counts = self.poisson.sample(sample_shape)
        return counts * (torch.rand_like(counts) >= self.zero_share)

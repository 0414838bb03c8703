"""A regression's density: its predictors, and a likelihood of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import pad

from bbvi.core.bijections import bijection
from bbvi.core.densities import log_prob
from bbvi.core.generative import GenerativeModel
from bbvi.core.latent import Latent, Values
from bbvi.data.dataset import Batch
from bbvi.distributions import Censored, Ordered
from bbvi.likelihoods import Likelihood
from bbvi.models.glm.predictor import Predictor
from bbvi.models.glm.priors import Prior

WEIGHTS, CENSORED = "<weights>", "<censored>"  # entries of a batch of training rows


class RegressionDensity(GenerativeModel):
    """y ~ likelihood(predictor), where a latent of the likelihood's may have a predictor of its own."""

    likelihood: Likelihood
    predictors: dict[str, Predictor]  # by the latent predicted; "" is the target's
    replaced: dict[str, tuple[Prior, Tensor | None]]  # priors and starts in place of the likelihood's own
    chosen: set[str]  # the latents whose priors are the user's

    def own_priors(self) -> set[str]:
        return self.chosen

    def forward(self, latent: Latent, batch: Batch) -> Distribution:
        distribution = self.response(latent, batch)
        if CENSORED in batch:
            distribution = Censored(distribution, right=batch[CENSORED])
        return Weighted(distribution, batch[WEIGHTS]) if WEIGHTS in batch else distribution

    def response(self, latent: Latent, batch: Batch) -> Distribution:
        """The distribution of one uncensored observation in each row."""
        predictor = self.predictor(latent, batch)
        predicted = {name: each(latent, batch) for name, each in self.predictors.items() if name}
        return self.likelihood(Steered(latent, predicted, self.replaced), predictor, batch)

    def predictor(self, latent: Latent, batch: Batch) -> Tensor:
        """(rows,), or (rows, classes) with the first class as the reference."""
        predictor = self.predictors[""](latent, batch)
        return pad(predictor.T, (1, 0)) if self.likelihood.classes else predictor


class Steered:
    """The `Latent` that a likelihood gets: some of its latents are ``predicted``, or have other priors."""

    def __init__(
        self, latent: Latent, predicted: Values, replaced: Mapping[str, tuple[Prior, Tensor | None]]
    ) -> None:
        self.latent, self.predicted, self.replaced = latent, predicted, replaced

    def __getattr__(self, name: str) -> Any:
        return getattr(self.latent, name)

    def __call__(self, name: str, prior: Distribution, init: Any = None, **options: Any) -> Tensor:
        if name in self.predicted:
            return bijection(prior)(self.predicted[name])
        if name in self.replaced:
            given, init = self.replaced[name]
            elements = given.build(prior.batch_shape + prior.event_shape)
            prior = Ordered(elements) if isinstance(prior, Ordered) else elements
        return self.latent(name, prior, init=init, **options)


class Weighted(Distribution):
    """Each row counts as ``weights`` observations."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, base: Any, weights: Tensor) -> None:
        self.base, self.weights = base, weights
        super().__init__(weights.shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.base.support

    @property
    def mean(self) -> Tensor:
        return self.base.mean

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.base.sample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.weights * log_prob(self.base, value)

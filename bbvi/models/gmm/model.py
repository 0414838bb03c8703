"""The Bayesian Gaussian mixture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bbvi.core.model import Model
from bbvi.errors import InputError
from bbvi.likelihoods import resolve
from bbvi.models.arguments import check_choice, check_count, check_positive
from bbvi.models.gmm.columns import MixtureColumns
from bbvi.models.gmm.density import COVARIANCES
from bbvi.models.gmm.results import MixtureResults
from bbvi.models.gmm.weights import WEIGHTS

MOST_COMPONENTS = 1000


class GaussianMixture(MixtureResults, MixtureColumns, Model):
    """weights ~ Dirichlet, (meanₖ, precisionₖ) ~ Normal-Wishart, xᵢ ~ Σₖ weightₖ N(meanₖ, precisionₖ⁻¹).

    Args:
        components: the number of clusters.
        covariance: full, tied (one for all components), diagonal or spherical.
        columns: by default, the numeric ones that vary.
        prior: on the weights; under dirichlet_process, ``components`` is only an upper limit.
        concentration: of that prior.
        prior_variance: a cluster's expected variance, as a share of each column's.
        likelihood: a name or a callable, to take the Normal's place.
    """

    def __init__(
        self,
        components: int = 3,
        covariance: str = "full",
        columns: Sequence[str] | None = None,
        prior: str = "dirichlet",
        concentration: float = 1.0,
        prior_variance: float | None = None,
        likelihood: Any = None,
    ) -> None:
        super().__init__(
            components=check_count("components", components, MOST_COMPONENTS),
            covariance=check_choice("covariance", covariance, COVARIANCES),
            columns=columns if columns is None or isinstance(columns, str) else [str(c) for c in columns],
            prior=check_choice("prior", prior, WEIGHTS),
            concentration=check_positive("concentration", concentration),
            prior_variance=check_positive("prior_variance", prior_variance),
            likelihood=likelihood,
        )
        self.size = self.arguments["components"]
        self.weights = WEIGHTS[prior if self.size > 1 else "dirichlet"](self.size, concentration)
        self.likelihood = None if likelihood in (None, "normal") else resolve(likelihood)
        self.extras = self.likelihood.columns if self.likelihood else []
        if self.likelihood and (covariance not in ("full", "diagonal") or prior_variance):
            raise InputError("covariance and prior_variance are for Normal components; leave them out.")

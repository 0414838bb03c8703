"""A column against a vector inside a factor is refused, and pairwise terms are not."""

import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli, MultivariateNormal, Normal, Poisson, StudentT

import bbvi
from bbvi.core.crossing import Crossings

pytestmark = pytest.mark.usefixtures("in_float64")

# Of data x and y, each (6,); the column c, (6, 1); a square w; and latents a, (), and z, (6,).
MISTAKES = {
    "column predictor": lambda c, y, a, **_: Normal(a * c, 1.0).log_prob(y),
    "summed": lambda c, y, a, **_: StudentT(3.0, a * c, 1.0).log_prob(y).sum(),
    "summed twice, and scaled": lambda c, y, a, **_: 0.5 * Normal(a * c, 1.0).log_prob(y).sum(1).mean() - a,
    "column target": lambda c, x, a, **_: Bernoulli(logits=a * x).log_prob((c > 0).double()).sum(),
    "by hand": lambda c, y, a, **_: -(((y - c @ a[None, None]) / a) ** 2).sum() / 2,
    "target stood up": lambda x, y, a, **_: Poisson((a * x).exp()).log_prob(y.unsqueeze(1).round()).sum(),
    "two predictors": lambda c, x, y, a, **_: Normal(a * c + a.exp() * x, 1.0).log_prob(y).sum(),
    "lagged": lambda c, a, **_: Normal(a * c[:-1], 1.0).log_prob(c[1:, 0]).sum(),
    "network": lambda c, y, a, **_: Normal(torch.nn.Linear(1, 1)(c), a).log_prob(y).flatten().sum(),
}
MEANT = {
    "repulsion": lambda z, **_: -(z[:, None] - z).square().sum(),
    "two kinds": lambda z, x, a, **_: (z[:, None] - a * x).sigmoid().log().sum(),
    "said so": lambda c, y, a, **_: Normal(a * c, 1.0).log_prob(y[None, :]).sum(),
    "network": lambda z, c, w, a, **_: Bernoulli(logits=a * c + z).log_prob(w).sum(),
    "kernel density": lambda y, z, **_: Normal(z, 1.0).log_prob(y[:, None]).logsumexp(1).sum(),
    "kernel mean": lambda y, z, **_: Normal(z, 1.0).log_prob(y[:, None]).exp().mean(1).log().sum(),
    "risk sets": lambda x, y, a, **_: (a * x - ((y[:, None] <= y) * (a * x).exp()).sum(1).log()).sum(),
    "basis": lambda c, x, y, z, **_: Normal((z * (c - x).square()).sum(1), 1.0).log_prob(y).sum(),
    "covariance": lambda c, y, a, **_: MultivariateNormal(
        0 * y, (-a * (c - c[:, 0]) ** 2).exp() + torch.eye(6)
    ).log_prob(y),
    "plain": lambda c, y, a, **_: Normal(a * c.squeeze(-1), 1.0).log_prob(y).sum(),
}


@pytest.mark.parametrize(
    ("term", "n"),
    [*((f, 6) for f in MISTAKES.values()), *((f, 0) for f in MEANT.values())],
    ids=[*MISTAKES, *MEANT],
)
def test_mistakes_are_told_from_pairwise_terms(term, n):
    x, y, c, w = torch.rand(6), torch.rand(6), torch.rand(6, 1), torch.eye(6)
    a, z = torch.tensor(0.5, requires_grad=True), torch.rand(6, requires_grad=True)
    with Crossings() as crossings:
        value = term(x=x, y=y, c=c, w=w, a=a, z=z)
    assert bool(crossings.origin(value).crossed) == bool(n)


@pytest.mark.parametrize(("kind", "rows"), [("factor", 5), ("local_factor", 5), ("factor", 10**6)])
def test_a_fit_refuses_it_and_names_the_factor(kind, rows):
    def model(latent, batch):
        terms = Normal(latent("a", Normal(0.0, 1.0)) * batch["x"], 1.0).log_prob(batch["y"])
        getattr(latent, kind)("fit", terms.sum(-1))

    with pytest.raises(bbvi.InputError, match=rf"factor 'fit'.*\({rows}, 1\).*\({rows},\)"):
        bbvi.fit(model, {"x": np.ones((rows, 1)), "y": np.ones(rows)})

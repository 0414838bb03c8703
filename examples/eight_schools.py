"""The effect of coaching on test scores in eight schools (Rubin, 1981), as a hierarchy:

bbvi-train model=custom model.source=examples/eight_schools.py:eight_schools \
    model.observed=y data.path=examples/eight_schools.csv
"""

from torch.distributions import HalfCauchy, Normal


def eight_schools(latent, batch):
    mu = latent("mu", Normal(0.0, 5.0))  # global: shared by all rows
    tau = latent("tau", HalfCauchy(5.0))  # the prior's support picks the bijection
    effect = latent.local("effect", Normal(mu, tau))  # local: one for each row
    return Normal(effect, batch["sigma"])

"""Nine posteriors with latent structure. Each function takes posteriordb's data, as tensors."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.distributions import (
    Bernoulli,
    Beta,
    Binomial,
    Dirichlet,
    Exponential,
    Gamma,
    HalfCauchy,
    HalfNormal,
    InverseGamma,
    LKJCholesky,
    LogNormal,
    MultivariateNormal,
    Normal,
    Poisson,
    StudentT,
    Uniform,
    constraints,
)

from bbvi import Flat, Ordered
from bbvi.distributions import HalfStudentT

Statement = tuple[Callable, dict[str, Tensor], str | None]
"""A model, its columns, and the one that is observed."""


def rats(data: SimpleNamespace) -> Statement:
    def model(latent, batch):
        def each_rat(name):
            mean = latent(f"mu_{name}", Normal(0.0, 100.0))
            sd = latent(f"sigma_{name}", Flat(constraints.positive, ()))
            return latent(name, Normal(mean.expand(int(data.N)), sd))[batch["rat"].long()]

        weight = each_rat("alpha") + each_rat("beta") * batch["age"]
        return Normal(weight, latent("sigma_y", Flat(constraints.positive, ())))

    return model, {"rat": data.rat - 1, "age": data.x - data.xbar, "y": data.y}, "y"


def seeds(data: SimpleNamespace) -> Statement:
    def model(latent, batch):
        terms = {"0": 1.0, "1": batch["x1"], "2": batch["x2"], "12": batch["x1"] * batch["x2"]}
        fixed = sum(latent(f"alpha{name}", Normal(0.0, 1000.0)) * term for name, term in terms.items())
        precision = latent("tau", Gamma(0.001, 0.001))
        return Binomial(batch["sown"], logits=fixed + latent.local("b", Normal(0.0, precision**-0.5)))

    return model, {"x1": data.x1, "x2": data.x2, "sown": data.N, "grew": data.n}, "grew"


def surgical(data: SimpleNamespace) -> Statement:
    def model(latent, batch):
        hospitals = Normal(
            latent("mu", Normal(0.0, 1000.0)), latent("sigmasq", InverseGamma(0.001, 0.001)) ** 0.5
        )
        return Binomial(batch["operations"], logits=latent.local("b", hospitals))

    return model, {"operations": data.n, "deaths": data.r}, "deaths"


def pilots(data: SimpleNamespace) -> Statement:
    def model(latent, batch):
        total = 0.0
        for name, count in (("a", data.n_groups), ("b", data.n_scenarios)):
            mean = 10 * latent(f"mu_{name}", Normal(0.0, 1.0))
            effects = latent(
                name, Normal(mean.expand(int(count)), latent(f"sigma_{name}", Uniform(0.0, 100.0)))
            )
            total = total + effects[batch[name].long()]
        return Normal(total, latent("sigma_y", Uniform(0.0, 100.0)))

    return model, {"a": data.group_id - 1, "b": data.scenario_id - 1, "y": data.y}, "y"


def irt(data: SimpleNamespace) -> Statement:
    items, people = data.y.shape

    def model(latent, batch):
        sds = {name: latent(f"sigma_{name}", HalfCauchy(2.0)) for name in ("theta", "a", "b")}
        ability = latent("theta", Normal(torch.zeros(people), sds["theta"]))[batch["person"].long()]
        slope = latent("a", LogNormal(torch.zeros(items), sds["a"]))
        difficulty = latent("b", Normal(latent("mu_b", Normal(0.0, 5.0)).expand(items), sds["b"]))
        return _answers(ability, slope, difficulty, batch["item"])

    cells = torch.arange(items * people)
    return model, {"item": cells // people, "person": cells % people, "y": data.y.flatten()}, "y"


def correlated_irt(data: SimpleNamespace) -> Statement:
    def model(latent, batch):
        mean = latent("mu", Normal(0.0, torch.tensor([1.0, 5.0]))).expand(int(data.I), 2)
        root = latent("tau", Exponential(0.1 * torch.ones(2)))[:, None] * latent(
            "L_Omega", LKJCholesky(2, 4.0)
        )
        log_slope, difficulty = latent("xi", MultivariateNormal(mean, scale_tril=root)).unbind(1)
        ability = latent("theta", Normal(torch.zeros(int(data.J)), 1.0))[batch["person"].long()]
        return _answers(ability, log_slope.exp(), difficulty, batch["item"])

    return model, {"item": data.ii - 1, "person": data.jj - 1, "y": data.y}, "y"


def splines(data: SimpleNamespace) -> Statement:
    def model(latent, batch):
        curves = []
        for part, level in (("", StudentT(3.0, -13.0, 36.0)), ("_sigma", StudentT(3.0, 0.0, 10.0))):
            line = latent(f"Intercept{part}", level) + batch[f"Xs{part}"] @ latent(
                f"bs{part}", Flat(constraints.real, (1,))
            )
            basis, sd = batch[f"Zs{part}_1_1"], latent(f"sds{part}_1_1", HalfStudentT(3.0, 36.0))
            curves.append(
                line + sd * (basis @ latent(f"zs{part}_1_1", Normal(torch.zeros(basis.shape[1]), 1.0)))
            )
        return Normal(curves[0], curves[1].exp())

    return (
        model,
        {name: getattr(data, name) for name in ("Xs", "Xs_sigma", "Zs_1_1", "Zs_sigma_1_1", "Y")},
        "Y",
    )


def hidden_markov(data: SimpleNamespace) -> Statement:
    def model(latent, batch):
        moves = torch.stack([latent(f"theta{state + 1}", Dirichlet(data.alpha[state])) for state in range(2)])
        emissions = 0.0
        for name, column in (("phi", "u"), ("lambda", "v")):
            rates = latent(name, Ordered(Flat(constraints.positive, (2,))))
            latent.factor(f"{name}_prior", Normal(torch.tensor([0.0, 3.0]), 1.0).log_prob(rates))
            emissions = emissions + Exponential(rates).log_prob(batch[column][:, None])
        belief, total = torch.ones(2), 0.0
        for likelihood in emissions.exp():
            weights = belief * likelihood
            belief, total = weights / weights.sum() @ moves, total + weights.sum().log()
        latent.factor("chain", total)

    return model, {"u": data.u, "v": data.v}, None


def bym2(data: SimpleNamespace) -> Statement:
    count, edges = int(data.N), torch.stack([data.node1, data.node2]).long() - 1

    def model(latent, batch):
        field, share = latent("phi", Flat(constraints.real, (count,))), latent("rho", Beta(0.5, 0.5))
        latent.factor("smooth", -(field[edges[0]] - field[edges[1]]).square().sum() / 2)
        latent.factor("centred", Normal(0.0, count / 1000).log_prob(field.sum()))
        own = latent("theta", Normal(torch.zeros(count), 1.0))
        effect = (share / data.scaling_factor).sqrt() * field + (1 - share).sqrt() * own
        log_rate = latent("beta0", Normal(0.0, 1.0)) + latent("sigma", HalfNormal(1.0)) * effect
        return Poisson(batch["exposure"] * log_rate.exp())

    return model, {"exposure": data.E, "y": data.y}, "y"


def _answers(ability: Tensor, slope: Tensor, difficulty: Tensor, item: Tensor) -> Bernoulli:
    return Bernoulli(logits=slope[item.long()] * (ability - difficulty[item.long()]))

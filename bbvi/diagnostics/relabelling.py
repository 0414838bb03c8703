"""Metropolis moves of the discrete latents.

Independent rows all change their labels at once, each on its own merits. Other labels change one or a few
neighbours at a time. Half of those proposals also shift the continuous latents by their regression on the
labels, which is a shear and so needs no Jacobian: an unknown count can then move with its rate.
"""

from __future__ import annotations

import torch
from torch import Tensor

from bbvi.core.latent import Values
from bbvi.diagnostics.state import Pullback, State, metropolis

FEWEST_MOVES = 8  # in a sweep
LEAST_ATTENTION = 0.3  # that a label gets if it never seems to change, against 1 for one that often does
STAYING = 0.1  # the share of proposals that change nothing, or a fair coin would alternate for ever
RUN_SHARE, LONGEST_RUN = 0.2, 4  # of proposals change so many neighbours alike, as hidden states need
MOST_REGRESSED, RIDGE = 64, 1e-6  # labels


class Relabelling:
    def __init__(self, pullback: Pullback, start: State) -> None:
        self.pullback, self.random, joint = pullback, pullback.random, pullback.target.joint
        self.sites = joint.sites
        self.by_row = [name for name in start.labels if self.sites[name].local and not joint.coupled]
        self.sizes = {
            name: value[0].numel() for name, value in start.labels.items() if name not in self.by_row
        }
        categories = [self.sites[name].categories for name, size in self.sizes.items() for _ in range(size)]
        self.categories = torch.tensor(categories, dtype=torch.long)
        self.attention = torch.ones(len(categories))
        self.spread: Tensor | None = None  # each label's running sd
        self.moments: Tensor | None = None  # running covariances of the features, with them and the noise
        self.slopes: Tensor | None = None

    @property
    def num_moves(self) -> int:
        """Evaluations in a sweep."""
        return self._joint_moves + sum(1 + self._row_moves(name) for name in self.by_row)

    @property
    def _joint_moves(self) -> int:
        return max(FEWEST_MOVES, round(self.attention.sum().item())) if self.sizes else 0

    def _row_moves(self, name: str) -> int:
        return max(FEWEST_MOVES, self.sites[name].size)

    def sweep(self, state: State) -> State:
        """The new state has its gradient."""
        for _ in range(self._joint_moves):
            state = self._move(state)
        labels = state.labels
        for name in self.by_row:
            labels = self._move_rows(state.noise, labels, name)
        return self.pullback(state.noise, labels, gradient=True)

    def adapt(self, state: State, typical: Tensor, rate: float) -> None:
        """Learn at this ``rate`` which labels vary among the ``typical`` chains, and what goes with them."""
        if not self.sizes:
            return
        flat = self._flat(state.labels)[typical].to(state.noise.dtype)
        self.spread = _running(self.spread, flat.std(0), rate)
        self.attention = (2 * self.spread).clamp(LEAST_ATTENTION, 1.0)
        if len(self.categories) <= MOST_REGRESSED and state.noise.shape[1]:
            features = self._features(flat)
            both = torch.cat([features, state.noise[typical]], 1)
            self.moments = _running(
                self.moments, (features - features.mean(0)).T @ (both - both.mean(0)), rate
            )
            gram, cross = self.moments.double().tensor_split([features.shape[1]], 1)
            ridge = (RIDGE * (gram.diagonal() + len(flat))).diag()
            self.slopes = torch.linalg.solve(gram + ridge, cross).to(flat.dtype)

    def _move(self, state: State) -> State:
        flat, noise = self._flat(state.labels), state.noise
        first = self.attention.multinomial(len(flat), replacement=True, generator=self.random)[:, None]
        run, sheared = torch.rand(2, len(flat), 1, generator=self.random)
        length = torch.where(run < RUN_SHARE, 2 + (run / RUN_SHARE * (LONGEST_RUN - 1)).long(), 1)
        offset = torch.arange(flat.shape[1]) - first
        moved = (
            flat + ((offset >= 0) & (offset < length)) * self._shifts(self.categories[first])
        ) % self.categories
        if self.slopes is not None:
            change = self._features(moved.to(noise.dtype)) - self._features(flat.to(noise.dtype))
            noise = noise + (sheared < 0.5) * (change @ self.slopes)
        parts = zip(self.sizes, moved.split(list(self.sizes.values()), 1), strict=True)
        labels = state.labels | {name: part.reshape(state.labels[name].shape) for name, part in parts}
        offered = self.pullback(noise, labels, gradient=False, record=False)
        accepted = metropolis(offered.log_density - state.log_density, self.random)[0]
        return offered._replace(values={}).where(accepted, state._replace(values={}))

    def _move_rows(self, noise: Tensor, labels: Values, name: str) -> Values:
        site, shape, terms = self.sites[name], labels[name].shape, self.pullback.rows(noise, labels)
        for move in range(self._row_moves(name)):
            own = labels[name].reshape(*terms.shape, site.size)
            shifts = self._shifts(torch.full(terms.shape, site.categories))[..., None]
            moved = (own + (torch.arange(site.size) == move % site.size) * shifts) % site.categories
            offered = self.pullback.rows(noise, labels | {name: moved.view(shape)})
            accepted = metropolis(offered - terms, self.random)[0]
            labels = labels | {name: moved.where(accepted[..., None], own).view(shape)}
            terms = offered.where(accepted, terms)
        return labels

    def _shifts(self, categories: Tensor) -> Tensor:
        """Up or down alike, by a log-uniform amount: counts need small steps, and unordered labels any."""
        size, sign, staying = torch.rand(3, *categories.shape, generator=self.random)
        return (categories**size).long() * torch.where(sign < 0.5, -1, 1) * (staying >= STAYING)

    def _flat(self, labels: Values) -> Tensor:
        return torch.cat([labels[name].reshape(len(labels[name]), -1) for name in self.sizes], 1)

    def _features(self, flat: Tensor) -> Tensor:
        """A count acts on other latents through its logarithm as often as directly."""
        return torch.cat([flat, flat[:, self.categories > 2].log1p()], 1)


def _running(mean: Tensor | None, new: Tensor, rate: float) -> Tensor:
    return new if mean is None else mean.lerp(new, rate)

"""Hidden Markov models, with the states summed out by a parallel scan.

The likelihood is a product of one matrix for each step. Multiplying neighbours in pairs takes log₂ T rounds
of tensor operations in place of a loop of T, for K³ work a step in place of K². The steps lie along
the last axis, which is three times faster for few states.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, MixtureSameFamily, constraints
from torch.nn.functional import pad

from bbvi.core.densities import component_log_probs, sample
from bbvi.core.supports import stated_support
from bbvi.distributions.modified import Widened, floats
from bbvi.errors import InputError

NEVER = -1e30  # the log of zero, kept finite so that gradients are


class MarkovChain(Distribution):
    """States 0 to K − 1 over T steps: P(s₁ = k) = initial[k], and P(sₜ = k | sₜ₋₁ = j) = transition[j, k].

    Args:
        steps: T. Or a label for each step, such as an animal's number: the chain starts afresh wherever
            the label changes.
        initial: (K,) probabilities; or (T, K), of which those at the starts are used.
        transition: (K, K), with rows that sum to one; or (T, K, K), for the move into each step.

    >>> chain = MarkovChain(2, [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]])
    >>> chain.states(torch.tensor([[1.0, 0.0], [1.0, 1.0]]).log())
    tensor([[1.0000, 0.0000],
            [0.9000, 0.1000]])
    """

    arg_constraints = {"initial": constraints.simplex, "transition": constraints.simplex}  # noqa: RUF012

    def __init__(self, steps: Any, initial: Any, transition: Any) -> None:
        labels = torch.zeros(steps) if isinstance(steps, int) else torch.as_tensor(steps)
        self.initial, self.transition = floats(initial), floats(transition)
        self.starts = torch.cat([torch.ones(1, dtype=torch.bool), labels[1:] != labels[:-1]])
        length, count = len(labels), self.transition.shape[-1]
        shapes = self.initial.shape, self.transition.shape
        if shapes[0] not in ((count,), (length, count)) or shapes[1] not in (
            (count, count),
            (length, count, count),
        ):
            raise InputError(
                f"For T = {length} steps and K states, initial has the shape (K,) or (T, K), and transition "
                f"(K, K) or (T, K, K); they have {tuple(shapes[0])} and {tuple(shapes[1])}."
            )
        if not isinstance(steps, int) and self.starts.sum() != len(labels.unique()):
            raise InputError("The steps of each series must be together. Sort the rows by series, then time.")
        super().__init__(torch.Size(), torch.Size([length]), validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.integer_interval(0, self.transition.shape[-1] - 1), 1)

    def log_prob(self, value: Tensor) -> Tensor:
        states = value.long()
        return self._moves()[states.roll(1, -1), states, torch.arange(len(self.starts))].sum(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Each step draws a successor for every state, and a scan composes these maps."""
        moves = self._moves()
        maps = (moves - torch.rand(*sample_shape, *moves.shape).log().neg().log()).argmax(-2)
        return _scan(maps, lambda earlier, later: later.gather(-2, earlier))[..., 0, :]

    def log_marginal(self, log_likelihoods: Tensor) -> Tensor:
        """log p(y), from the (T, K) log p(yₜ | sₜ = k)."""
        product = self._weighted(log_likelihoods)
        while (length := product.shape[-1]) > 1:
            pairs = _times(*_in_pairs(product))
            product = torch.cat([pairs, product[..., -1:]], -1) if length % 2 else pairs
        total = product[0, :, 0].logsumexp(0)
        return total.where(total > NEVER / 2, -math.inf)

    def states(self, log_likelihoods: Tensor) -> Tensor:
        """The (T, K) P(sₜ = k | y), from the same."""
        return (self.states_given_others(log_likelihoods) + log_likelihoods).softmax(-1)

    def states_given_others(self, log_likelihoods: Tensor) -> Tensor:
        """The (T, K) log P(sₜ = k | all of y but yₜ), up to a constant for each step."""
        weighted = self._weighted(log_likelihoods)
        forward = _scan(weighted, _times)[0]
        backward = (
            _scan(weighted.flip(-1), lambda later, earlier: _times(earlier, later)).flip(-1).logsumexp(1)
        )
        arriving = (pad(forward, (1, -1))[:, None] + self._moves()).logsumexp(0)
        return (arriving + pad(backward, (-1, 1))).T

    def _moves(self) -> Tensor:
        """(K, K, T) log probabilities. At a start every row is the initial distribution."""
        initial, transition = (
            p.clamp(min=torch.finfo(p.dtype).tiny).log().where(p > 0, NEVER)
            for p in (self.initial, self.transition)
        )
        return torch.where(
            self.starts,
            torch.atleast_2d(initial).T,
            transition.reshape(-1, *transition.shape[-2:]).permute(1, 2, 0),
        )

    def _weighted(self, log_likelihoods: Tensor) -> Tensor:
        wanted = len(self.starts), self.transition.shape[-1]
        if log_likelihoods.shape != wanted:
            raise InputError(
                f"The chain needs a log likelihood for each step and state, {wanted}, not "
                f"{tuple(log_likelihoods.shape)}."
            )
        return self._moves() + log_likelihoods.clamp(min=NEVER).T


class HiddenMarkov(Distribution):
    """A series in which a hidden `MarkovChain` picks each step's distribution: yₜ | sₜ = k ~ emission[k].

    A step whose observation is NaN still passes, and says nothing of its state.

    Args:
        chain: The states' `MarkovChain`.
        emission: A distribution with the batch shape (K,), or (T, K).

    >>> chain = MarkovChain(3, [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]])
    >>> series = HiddenMarkov(chain, torch.distributions.Normal(torch.tensor([0.0, 3.0]), 1.0))
    >>> series.states(torch.tensor([0.1, 3.2, 2.9])).argmax(-1)
    tensor([0, 1, 1])
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, chain: MarkovChain, emission: Distribution) -> None:
        if not (isinstance(chain, MarkovChain) and isinstance(emission, Distribution)):
            raise InputError("HiddenMarkov needs a MarkovChain, and a distribution for each of its states.")
        cells = len(chain.starts), chain.transition.shape[-1]
        if emission.batch_shape not in (cells, cells[1:]):
            raise InputError(
                f"The emission has the batch shape {tuple(emission.batch_shape)}, not (K,) or (T, K) = "
                f"{cells}. For a vector at each step, wrap it in Independent(emission, 1)."
            )
        self.chain, self.emission = chain, emission
        super().__init__(torch.Size(), chain.event_shape + emission.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        usual = stated_support(self._mixture(torch.zeros(self.emission.batch_shape[-1])))
        return Widened(usual, lambda value: self._missing(value, usual.event_dim if usual else 0), "missing")

    def log_prob(self, value: Tensor) -> Tensor:
        return self.chain.log_marginal(self._log_likelihoods(value))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        states = self.chain.sample(sample_shape)
        every = sample(
            self.emission.expand((len(self.chain.starts), self.emission.batch_shape[-1])), sample_shape
        )
        index = states[(..., *[None] * (every.dim() - states.dim()))]
        return every.take_along_dim(index, states.dim()).squeeze(states.dim())

    def states(self, value: Tensor) -> Tensor:
        """The (T, K) probabilities of each step's state, given the whole series."""
        return self.chain.states(self._log_likelihoods(value))

    def each_given_others(self, value: Tensor) -> MixtureSameFamily:
        """Each step's distribution given all the others."""
        logits = self.chain.states_given_others(self._log_likelihoods(value))
        return self._mixture(logits).expand(logits.shape[:1])

    def _mixture(self, logits: Tensor) -> MixtureSameFamily:
        return MixtureSameFamily(Categorical(logits=logits, validate_args=False), self.emission, False)

    def _missing(self, value: Tensor, without: int) -> Tensor:
        """Whether a step is all NaN, in the value's shape ``without`` so many last axes."""
        steps = value.isnan().reshape(len(value), -1).all(1)
        return steps.reshape(-1, *[1] * (value.dim() - 1 - without))

    def _log_likelihoods(self, value: Tensor) -> Tensor:
        missing = self._missing(value, 0)
        seen = value.where(~missing, value[missing.flatten().int().argmin()])
        return component_log_probs(self.emission, seen).where(~missing.reshape(-1, 1), 0.0)


def _times(first: Tensor, second: Tensor) -> Tensor:
    """The products of (K, K, n) matrices, all in logs."""
    return (first[:, :, None] + second).logsumexp(1)


def _in_pairs(items: Tensor) -> tuple[Tensor, ...]:
    """The first and the second of each whole pair along the last axis."""
    return items[..., : items.shape[-1] // 2 * 2].unflatten(-1, (-1, 2)).movedim(-1, 0).contiguous().unbind()


def _scan(items: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The running combinations along the last axis, in linear work."""
    if (length := items.shape[-1]) == 1:
        return items
    odd = _scan(combine(*_in_pairs(items)), combine)
    even = torch.cat([items[..., :1], combine(odd[..., : (length - 1) // 2], items[..., 2::2])], -1)
    return torch.stack([even, pad(odd, (0, length % 2))], -1).flatten(-2)[..., :length]

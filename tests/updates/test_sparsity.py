"""Patterns, probes and factors of sparse precisions, against dense linear algebra."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bbvi.families.sparse import Root
from bbvi.torch_state import generator, scope
from bbvi.updates.elimination import Elimination
from bbvi.updates.sparsity import Survey, Unaffordable


def precision(size, edges, hubs, seed):
    """Diagonally dominant, with random edges and some full rows."""
    random = generator(seed)
    matrix = torch.zeros(size, size)
    matrix[*torch.randint(size, (2, edges), generator=random)] = torch.rand(edges, generator=random) + 0.1
    matrix[torch.randint(size, (hubs,), generator=random)] = 0.02
    matrix = -(matrix + matrix.T).fill_diagonal_(0.0)
    return matrix + (0.3 - matrix.sum(1)).diag_embed()


def surveyed(matrix, latents=(), allowed=10**6):
    survey = Survey(lambda vectors: vectors @ matrix, len(matrix), allowed, 0)
    return survey.sparsity(list(latents), np.arange(2)), allowed - survey.allowed


def root_of(matrix, latents=()):
    """The factor found from products alone, and the matrix in its order."""
    elimination = Elimination.of(surveyed(matrix, latents)[0])
    ordered = matrix[elimination.order][:, elimination.order]
    steps = torch.rand(1, len(matrix), generator=generator(1)) + 0.5
    probes = (elimination.colours == torch.arange(elimination.probes)[:, None]) * steps
    factors = elimination.factorise(*elimination.hessians((probes @ ordered)[None], steps))
    return Root(elimination.levels, factors), ordered, elimination


@pytest.fixture(autouse=True)
def _double():
    with scope(torch.float64):
        yield


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(3, 400), st.floats(0, 4), st.integers(0, 3), st.integers(0, 99))
def test_the_factor_inverts_the_matrix_that_was_probed(size, degree, hubs, seed):
    root, matrix, _ = root_of(precision(size, int(degree * size), hubs, seed))
    eye = torch.eye(size)[None]
    transposed = root.times(eye)[0]
    torch.testing.assert_close(transposed @ matrix @ transposed.T, eye[0])
    torch.testing.assert_close(root.whiten(eye)[0], transposed.T)
    torch.testing.assert_close(root.log_det[0], -matrix.logdet() / 2)


def test_a_large_pattern_is_found_from_few_products():
    matrix = precision(3000, 4000, 3, 0)
    found, products = surveyed(matrix)
    assert found.graph.toarray()[matrix != 0].all()
    assert found.graph.nnz < 1.01 * matrix.count_nonzero()
    assert products < len(matrix) / 4


def test_dense_terms_of_rank_one_stay_out_of_the_pattern():
    sparse, weights = precision(500, 600, 0, 0), torch.randn(2, 500, generator=generator(2)).sign() * 3
    weights[0, 250:], weights[1, :250] = 0.0, 0.0
    root, matrix, elimination = root_of(sparse + weights.T @ weights, [np.arange(500)])
    assert len(elimination.pivots) == 2
    assert elimination.probes < 40
    transposed = root.times(torch.eye(500)[None])[0]
    torch.testing.assert_close(transposed @ matrix @ transposed.T, torch.eye(500), atol=1e-3, rtol=0)
    torch.testing.assert_close(root.log_det[0], -matrix.logdet() / 2, atol=1e-3, rtol=0)


def test_a_chain_takes_few_levels_and_linear_memory():
    size = 2000
    matrix = 2.5 * torch.eye(size) - torch.ones(size - 1).diag(1) - torch.ones(size - 1).diag(-1)
    elimination = Elimination.of(surveyed(matrix)[0])
    assert len(elimination.levels.counts) < 12
    assert len(elimination.levels.rows) + math.prod(elimination.core) < 3 * size


def test_a_dense_matrix_is_given_up_within_the_allowance():
    with pytest.raises(Unaffordable):
        surveyed(torch.ones(900, 900) + torch.eye(900), allowed=512)


@pytest.mark.parametrize("size", [20, 200])
def test_an_indefinite_matrix_gives_nan(size):
    matrix = precision(size, size, 0, 0)
    matrix[7, 7] = -1.0
    assert root_of(matrix)[0].log_det.isnan().all()


@pytest.mark.parametrize("transposed", [False, True])
def test_the_gradient_of_a_solve(transposed):
    levels, random = root_of(precision(200, 300, 0, 0))[2].levels, generator(0)
    entries = 0.3 * torch.randn(4, len(levels.rows), generator=random)
    inputs = [torch.randn(shape, generator=random).requires_grad_() for shape in ((2, 4), (2, 1, 200))]
    assert len(levels.counts) > 2
    assert torch.autograd.gradcheck(
        lambda *given: levels.solve(entries, *given, transposed), inputs, fast_mode=True
    )

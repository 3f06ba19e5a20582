import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from jaxem.kernels.jacobi import diagonalise
from jaxem.kernels.linalg import factor, symmetric
from jaxem.kernels.xla.layout import sort_columns


def random_covariances(*shape):
    roots = np.random.default_rng(0).normal(size=(*shape, 2 * shape[-1]))
    return roots @ roots.mT / shape[-1]


def test_side_by_side_batches_do_not_deadlock():
    a = random_covariances(8, 8, 32).astype(np.float32)

    def turn(_, total):
        return jax.vmap(factor)(a + 0 * total)[0] + jax.vmap(factor)(4 * a + 0 * total)[0]

    np.testing.assert_allclose(jax.lax.fori_loop(0, 50, turn, a), 3 * np.linalg.cholesky(a), atol=1e-5)


def test_the_derivative_matches_finite_differences(float64):
    check_grads(jax.jit(lambda c: factor(symmetric(c))), (random_covariances(2, 3),), order=2, eps=1e-6)


@pytest.mark.parametrize("decades", [0, 4, 14])
def test_axes_hold_each_column_to_its_own_scale(decades):
    rng = np.random.default_rng(0)
    scales = rng.permutation(np.logspace(-decades / 2, decades / 2, 12))
    rows = rng.normal(size=(3, 40, 12)) + rng.normal(size=(3, 40, 1))
    plain = rows.mT @ rows / 40
    spectra, axes = (np.asarray(part, float) for part in diagonalise(np.float32(plain * np.outer(scales, scales))))
    np.testing.assert_allclose(axes * spectra[:, None] @ axes.mT / np.outer(scales, scales), plain, atol=1e-4)
    np.testing.assert_allclose(np.log(spectra).sum(1), np.linalg.slogdet(plain)[1], atol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_columns_sort_as_in_numpy(dtype):
    table = np.random.default_rng(0).normal(size=(50, 3)).astype(dtype)
    table[:5, 1] = np.nan, -np.nan, np.inf, -np.inf, -0.0
    with jax.enable_x64(dtype == np.float64):
        np.testing.assert_array_equal(sort_columns(jax.numpy.asarray(table)), np.sort(table, axis=0))

import jax
import numpy as np
from jax.test_util import check_grads

from jaxem.kernels.linalg import factor, symmetric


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

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxem
from jaxem.engine.quasi_newton import QuasiNewton
from tests.support import (
    KEY,
    Poisson,
    assert_close,
    blobs,
    mixture,
    ordered,
    scipy_log_likelihood,
    sklearn_steps,
)

N = 20_000


def still_to_gain(params, x):
    """What SciPy's BFGS gains in float64 from a normal mixture of one column."""

    def loss(free):
        logits, means, log_scales = free.reshape(3, -1)
        joint = special.log_softmax(logits) + stats.norm.logpdf(x[:, None], means, np.exp(log_scales))
        resp, z = special.softmax(joint, 1), (x[:, None] - means) / np.exp(log_scales)
        slopes = resp - special.softmax(logits), resp * z / np.exp(log_scales), resp * (z * z - 1)
        return -special.logsumexp(joint, 1).sum(), -np.hstack(slopes).sum(0)

    weights, means, variances = (np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(params))
    start = np.r_[np.log(weights), means, np.log(variances) / 2]
    return loss(start)[0] - optimize.minimize(loss, start, jac=True).fun


@pytest.mark.parametrize(("k", "gap", "seed"), [(2, 0.7, 3), (2, 1.0, 6), (3, 2.5, 3), (3, 2.5, 6), (3, 2.5, 9)])
def test_a_plateau_is_not_taken_for_a_maximum(k, gap, seed):
    rng = np.random.default_rng(seed)
    x = np.float32(gap * (rng.random(N) >= 0.6) + rng.normal(size=N))
    result = jaxem.fit(mixture(k=k), x, key=jax.random.key(seed))
    assert result.converged and still_to_gain(result.params, x.astype(float)) < 1e-6 * N


def test_the_pairs_give_the_step_of_dense_bfgs(float64):
    rng = np.random.default_rng(0)
    root = rng.normal(size=(6, 6))
    hessian, moves, gradient = root @ root.T / 60 + 0.1 * np.eye(6), rng.normal(size=(15, 6)), rng.normal(size=6)
    curvature = QuasiNewton.start(None, 6).curvature
    assert_close(curvature.solve(gradient), gradient, 0)
    for move in moves:
        curvature = curvature.with_pair(jnp.asarray(move), jnp.asarray(hessian @ move))
    fall = hessian @ moves[-1]
    inverse = np.eye(6) * (moves[-1] @ fall) / (fall @ fall)
    for move in moves[-len(curvature.sizes) :]:
        fall = hessian @ move
        turn = np.eye(6) - np.outer(move, fall) / (move @ fall)
        inverse = turn @ inverse @ turn.T + np.outer(move, move) / (move @ fall)
    assert_close(curvature.solve(gradient), inverse @ gradient, 1e-10)


def test_a_chart_that_is_not_calibrated_still_saves_most_passes():
    rng, model = np.random.default_rng(0), jaxem.Mixture(Poisson(), 2)
    x, start = rng.poisson(np.repeat([3, 5], 2000))[:, None], jaxem.MixtureParams([0.5, 0.5], np.array([[1.0], [9.0]]))
    quick, plain = (jaxem.fit(model, x, init=start, accelerate=accelerate) for accelerate in (True, False))
    assert quick.converged and plain.converged and quick.n_iter < plain.n_iter / 2
    assert quick.log_likelihood == pytest.approx(float(plain.log_likelihood), abs=1e-6 * len(x))


def shortfall_beside_a_sum(seed, noise):
    """Per row, of a slow fit whose last column is the sum of two others. Without noise, that column is not scored."""
    x = blobs(4000, spread=1.0, seed=seed)[0]
    data = np.c_[x, x[:, 0] + x[:, 1] + noise * np.random.default_rng(0).normal(size=len(x))]
    result, kept = jaxem.fit(mixture(), data, key=KEY), 4 if noise else 3
    weights, (means, covariances) = result.params
    found = jaxem.MixtureParams(weights, jaxem.GaussianParams(means[:, :kept], covariances[:, :kept, :kept]))
    best = sklearn_steps(found, data[:, :kept], "full", 3000, tol=1e-10)
    return (scipy_log_likelihood(best, data[:, :kept]) - scipy_log_likelihood(found, data[:, :kept])) / len(x)


def test_a_column_that_others_nearly_determine_does_not_end_a_slow_fit_early():
    assert shortfall_beside_a_sum(1, noise=0.02) < 1e-5


@pytest.mark.slow
def test_a_column_that_others_determine_seldom_does():
    """Rounding in the ridge makes the bound jitter by about 3e-4 per row, so a single fit can be that far short."""
    assert np.median([shortfall_beside_a_sum(seed, noise=0) for seed in range(9)]) < 1e-5


def test_a_slow_mixture_is_fitted_to_its_maximum_in_few_passes():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.normal(0, 1, 15_000), rng.normal(2, 1, 5_000)]).astype(np.float32)
    result = jaxem.fit(mixture(k=2), x, key=KEY)
    best = sklearn_steps(ordered(result.params), x, "full", 5000, tol=1e-11)
    assert result.converged and result.n_iter <= 200
    np.testing.assert_allclose(ordered(result.params).weights, best.weights, atol=0.01)
    np.testing.assert_allclose(best.weights, [0.75, 0.25], atol=0.03)
    assert scipy_log_likelihood(best, x) - scipy_log_likelihood(result.params, x) < 1e-6 * len(x)


def test_a_run_that_crawls_in_float32_reaches_the_maximum():
    data = np.random.default_rng(1).normal(size=(20_000, 3))
    data[:5000, 0] += 1.5
    model = jaxem.Mixture(jaxem.Gaussian(), 2)
    result = jaxem.fit(model, data, key=KEY)
    # Plain EM in float64 ends at a weight of 0.28, after thousands of steps.
    assert result.converged and result.params.weights.min() == pytest.approx(0.28, abs=0.02)

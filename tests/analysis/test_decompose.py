import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import xlogy

import jaxem
from tests.support import blobs, mixture, scipy_log_joint, start_near

MODEL = mixture()
cases = settings(max_examples=25, deadline=None, derandomize=True, database=None)


@cases
@given(st.integers(0, 10_000), st.sampled_from([0.01, 1.0, 100.0]))
def test_the_likelihood_is_the_bound_plus_a_gap_that_only_the_posterior_closes(seed, concentration):
    X, _, centres = blobs(60, spread=1.0, seed=seed)
    params, q = start_near(centres), np.random.default_rng(seed).dirichlet([concentration] * 3, 60)
    log_likelihood, bound, kl = map(float, jaxem.decompose(MODEL, params, X, q))
    assert bound == pytest.approx((q * scipy_log_joint(params, X) - xlogy(q, q)).sum(), 1e-5)
    assert kl > 0 and log_likelihood == pytest.approx(bound + kl, 1e-5)
    assert jaxem.decompose(MODEL, params, X, MODEL.posterior(params, X)).kl == pytest.approx(0, abs=1e-4)


@cases
@given(st.integers(0, 10_000))
def test_an_m_step_raises_the_bound_and_the_likelihood_by_at_least_as_much(seed):
    X, _, centres = blobs(60, spread=1.0, seed=seed)
    old = start_near(centres)
    q, (new, _) = MODEL.posterior(old, X), jaxem.em_step(MODEL, old, X)
    before, after = jax.device_get([jaxem.decompose(MODEL, params, X, q) for params in (old, new)])
    assert after.log_likelihood - before.log_likelihood >= after.lower_bound - before.lower_bound > 0


def test_weights_and_bad_input():
    X, labels, centres = blobs(60)
    params, q, weights = start_near(centres), np.eye(3)[labels], np.arange(60) % 3
    repeated = jaxem.decompose(MODEL, params, X.repeat(weights, 0), q.repeat(weights, 0))
    X[0] = np.nan
    np.testing.assert_allclose(jaxem.decompose(MODEL, params, X, q, weights), repeated, rtol=1e-5)
    with pytest.raises(ValueError, match=r"q must have shape.*\(60, 3\)"):
        jaxem.decompose(MODEL, params, X, q.T, weights)
    with pytest.raises(ValueError, match="add up to 1, but row 0"):
        jaxem.decompose(MODEL, params, X, 2 * q, weights)


def test_an_impossible_row_makes_the_likelihood_and_the_bound_minus_infinity():
    params = jaxem.MixtureParams([0.5, 0.5], jaxem.BernoulliParams([[0.0, 1.0], [1.0, 1.0]]))
    model = jaxem.Mixture(jaxem.Bernoulli(), 2)
    assert jaxem.decompose(model, params, [[0, 0]], [[0.5, 0.5]])[:2] == (-np.inf, -np.inf)
    assert jaxem.decompose(model, params, [[0, 1]], [[0.5, 0.5]]) == (pytest.approx(np.log(0.5)), -np.inf, np.inf)


def test_a_row_of_weight_zero_leaves_the_gradient_alone():
    X, _, centres = blobs(60, spread=1.0)
    q, weights = np.full((60, 3), 1 / 3), np.arange(60) > 0
    slope = jax.grad(lambda params, x: jaxem.decompose(MODEL, params, x, q, weights).lower_bound)
    clean, spoilt = (slope(start_near(centres), x) for x in (X, np.where(weights[:, None], X, np.nan)))
    np.testing.assert_allclose(spoilt.components.means, clean.components.means, equal_nan=False)

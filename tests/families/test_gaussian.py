"""Gaussian mixtures against scikit-learn, SciPy and published optima."""

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import jaxem
from tests.support import (
    COVARIANCES,
    KEY,
    TEXTBOOK,
    assert_close,
    blobs,
    matrices,
    mixture,
    scipy_log_joint,
    sklearn_steps,
    start_near,
)

X, _, CENTRES = blobs(spread=1.5)


@pytest.mark.parametrize("name", ["faithful_gmm_full_k2", *(f"iris_gmm_{kind}_k3" for kind in COVARIANCES)])
@pytest.mark.slow
def test_restarts_find_the_best_known_optimum(reference, name):
    case, table = reference(name)
    model = mixture(case["model"]["covariance_type"], case["model"]["K"])
    for seed in range(5):
        result = jaxem.fit(model, table, key=jax.random.key(seed), n_init=64)
        assert result.converged
        assert result.log_likelihood == pytest.approx(case["loglik"], abs=0.05)
    assert model.n_parameters(result.params) == case["n_params"]


@pytest.mark.parametrize("covariance", COVARIANCES)
@pytest.mark.parametrize(("x64", "tol"), [(False, 2e-4), (True, 1e-9)])
def test_the_iterates_are_scikit_learns(covariance, x64, tol):
    start = start_near(CENTRES, covariance)
    with jax.enable_x64(x64):
        result = jaxem.fit(mixture(covariance), X, init=start, max_iter=25, **TEXTBOOK)
    assert result.params.components.covariances.dtype == (np.float64 if x64 else np.float32)
    assert_close(result.params, sklearn_steps(start, X, covariance, 25), tol)
    assert np.diff(np.asarray(result.history)).min() > -1e-6 * len(X)


@pytest.mark.parametrize("covariance", ["full", "spherical"])
@pytest.mark.slow
def test_a_numeric_reg_covar_is_scikit_learns_even_where_it_lowers_the_likelihood(covariance):
    X, _, centres = blobs(spread=5.0)
    optimum = sklearn_steps(start_near(centres, covariance), X, covariance, 200)
    result = jaxem.fit(mixture(covariance, reg_covar=0.3), X, init=optimum)
    assert result.converged and result.lower_bound < result.history[0] - 1
    assert_close(result.params, sklearn_steps(optimum, X, covariance, 2000, reg_covar=0.3), 2e-3)


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_scores_are_scipys(covariance):
    model, params = mixture(covariance), sklearn_steps(start_near(CENTRES, covariance), X, covariance, 3)
    log_joint = scipy_log_joint(params, X, covariance)
    assert_close(model.log_prob(params, X), logsumexp(log_joint, 1), 1e-5)
    assert_close(model.posterior(params, X), softmax(log_joint, 1), 1e-5)
    np.testing.assert_array_equal(model.predict(params, X), log_joint.argmax(1))


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_samples_have_the_moments_of_their_components(covariance):
    params = sklearn_steps(start_near(CENTRES, covariance), X, covariance, 3)
    rows, labels = map(np.asarray, mixture(covariance).sample(params, KEY, 200_000))
    np.testing.assert_allclose(np.bincount(labels) / len(labels), params.weights, atol=0.005)
    for k, matrix in enumerate(matrices(params, covariance)):
        np.testing.assert_allclose(rows[labels == k].mean(0), params.components.means[k], atol=0.02)
        np.testing.assert_allclose(np.cov(rows[labels == k].T), matrix, atol=0.04)


def test_parameter_counts():
    counts = [mixture(kind, 4).n_parameters(start_near(np.zeros((4, 5)), kind)) for kind in COVARIANCES]
    assert counts == [3 + 20 + 60, 3 + 20 + 15, 3 + 20 + 20, 3 + 20 + 4]


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="covariance must be one of"):
        jaxem.Gaussian("diagonal")
    with pytest.raises(ValueError, match="reg_covar"):
        jaxem.Gaussian(reg_covar=-1.0)
    with pytest.raises(ValueError, match="n_components"):
        jaxem.Mixture(jaxem.Gaussian(), 0)
    with pytest.raises(TypeError, match="family"):
        jaxem.Mixture(jaxem.Gaussian, 2)

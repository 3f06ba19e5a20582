import jax
import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.decomposition import PCA

import jaxem
from tests.support import KEY, assert_close, equations

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(800, 2)) @ RNG.normal(size=(2, 7)) * 5 + 0.05 * RNG.normal(size=(800, 7)) + 100).astype(
    np.float32
)


def test_probabilistic_pca_reaches_its_closed_form_in_few_passes_even_with_little_noise():
    model, pca = jaxem.FactorAnalysis(2, noise="spherical"), PCA(2).fit(X.astype(float))
    result = jaxem.fit(model, X, key=KEY)
    mean, loadings, noise = params = jax.tree.map(lambda leaf: np.asarray(leaf, float), result.params)
    variances, rest = pca.explained_variance_ * 799 / 800, pca.noise_variance_ * 799 / 800
    assert result.converged and result.n_iter < 40 and model.n_parameters(params) == 21
    assert noise == pytest.approx(rest, 1e-3)
    assert_close(np.abs(loadings), np.abs(pca.components_.T) * np.sqrt(variances - rest), 1e-3)
    covariance = loadings @ loadings.T + noise * np.eye(7)
    assert_close(model.log_prob(params, X), stats.multivariate_normal(mean, covariance).logpdf(X), 2e-4)
    assert_close(model.transform(params, X), (X - mean) @ np.linalg.solve(covariance, loadings), 1e-4)


def test_no_matrix_of_columns_by_columns_is_formed():
    model = jaxem.Mixture(jaxem.LowRankGaussian(3), 2)
    program = jax.make_jaxpr(lambda x: jaxem.fit(model, x, key=KEY))(jax.ShapeDtypeStruct((100, 5000), np.float32))
    assert max(v.aval.size for e in equations(program.jaxpr) for v in e.outvars) < 5000**2 / 4


@pytest.mark.slow
def test_the_contract_and_a_heywood_case():
    model = jaxem.FactorAnalysis(2)
    jaxem.testing.check_model(model, X[:100])
    result = jaxem.fit(model, np.c_[X, X[:, 0], np.ones(800)], key=KEY)
    assert np.isfinite(result.log_likelihood) and result.health.flat >= 2 and "floor" in result.message


@pytest.mark.slow
@pytest.mark.parametrize(("load", "n_factors"), [(load_wine, 8), (load_breast_cancer, 10)])
def test_weak_components_of_columns_in_very_different_units_are_found(load, n_factors):
    data = load().data
    spectrum = np.linalg.eigvalsh(np.cov(data.T, ddof=0))[::-1]
    spectrum[n_factors:] = spectrum[n_factors:].mean()
    for seed in range(5):
        result = jaxem.fit(jaxem.FactorAnalysis(n_factors, noise="spherical"), data, key=jax.random.key(seed))
        assert result.converged
        assert result.log_likelihood == pytest.approx(
            -len(data) / 2 * np.log(2 * np.pi * np.e * spectrum).sum(), abs=0.05
        )


def test_a_column_without_noise_is_fitted_to_its_supremum_in_few_passes():
    """Iris's one factor is the length of the petal. The other columns are then regressions on it."""
    data, model = load_iris().data + np.random.default_rng(0).normal(0, 0.01, (150, 4)), jaxem.FactorAnalysis(1)
    covariance = np.cov(data.T, ddof=0)
    variances = covariance.diagonal() - covariance[2] ** 2 / covariance[2, 2] * (np.arange(4) != 2)
    result = jaxem.fit(model, data, key=KEY)
    assert result.converged and result.n_iter < 50
    assert result.log_likelihood == pytest.approx(-75 * np.log(2 * np.pi * np.e * variances).sum(), abs=2e-3)


@pytest.mark.slow
def test_a_start_without_noise_regains_it():
    rng, model = np.random.default_rng(6), jaxem.FactorAnalysis(1)
    data = rng.normal(size=(150, 1)) * [0.97, 0.7, 0.6] + rng.normal(size=(150, 3)) * [0.5, 0.7, 0.8]
    start = jaxem.FactorAnalysisParams([0, 0, 0], [[1.0], [0.7], [0.6]], [1e-6, 0.5, 0.6])
    result = jaxem.fit(model, data, init=start)
    # One factor of three columns gives back their covariance.
    best = stats.multivariate_normal(data.mean(0), np.cov(data.T, ddof=0)).logpdf(data).sum()
    assert result.converged and result.log_likelihood == pytest.approx(best, abs=0.01)


@pytest.mark.parametrize("max_iter", [3, 1000])
def test_the_loadings_come_back_in_their_canonical_rotation(max_iter):
    data = load_wine().data
    _, loadings, noise = jaxem.fit(jaxem.FactorAnalysis(3), data, key=KEY, max_iter=max_iter).params
    strengths = np.asarray(loadings.T @ (loadings / noise[:, None]))
    assert_close(strengths / strengths.max(), np.diag(-np.sort(-strengths.diagonal())) / strengths.max(), 1e-4)


def test_a_column_that_repeats_another_is_scored_rightly_in_any_rotation():
    rng, model = np.random.default_rng(1), jaxem.FactorAnalysis(4)
    data = np.float32(rng.normal(size=(400, 3)) @ rng.normal(size=(3, 8)) + 0.5 * rng.normal(size=(400, 8)))
    data[:, 7] = data[:, 0]
    result = jaxem.fit(model, data, key=jax.random.key(1))
    mean, loadings, noise = jax.tree.map(lambda leaf: np.asarray(leaf, float), result.params)
    expected = stats.multivariate_normal(mean, loadings @ loadings.T + np.diag(noise)).logpdf(data)
    assert_close(result.restarts.lower_bound, np.full(4, expected.sum()), 1e-4)
    turned = result.params._replace(loadings=loadings @ np.linalg.qr(rng.normal(size=(4, 4)))[0])
    assert_close(model.log_prob(turned, data), expected, 1e-4)

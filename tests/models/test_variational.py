import warnings

import jax
import numpy as np
import pytest
from scipy import special, stats
from sklearn.mixture import BayesianGaussianMixture

import jaxem
from tests.support import KEY, TEXTBOOK, assert_close, blobs

X = blobs(300, spread=2.0)[0].astype(float)
slow = pytest.mark.slow


def sklearn_posterior(covariance, weights, steps):
    with warnings.catch_warnings(action="ignore"):
        fitted = BayesianGaussianMixture(
            n_components=4,
            covariance_type=covariance,
            weight_concentration_prior_type=weights.replace(
                "dirichlet", "dirichlet_distribution", weights == "dirichlet"
            ),
            max_iter=steps,
            tol=0,
            random_state=0,
        ).fit(X)
    fields = "weight_concentration_", "mean_precision_", "means_", "degrees_of_freedom_", "covariances_"
    return jaxem.VariationalParams(*(np.array(getattr(fitted, name)) for name in fields)), fitted


@pytest.mark.parametrize(
    ("covariance", "weights"),
    [
        ("full", "dirichlet_process"),
        pytest.param("tied", "dirichlet", marks=slow),
        pytest.param("diag", "dirichlet", marks=slow),
        pytest.param("spherical", "dirichlet_process", marks=slow),
    ],
)
def test_the_iterates_are_scikit_learns(covariance, weights, float64):
    model = jaxem.VariationalMixture(jaxem.Gaussian(covariance, reg_covar=1e-6), 4, weights=weights)
    result = jaxem.fit(model, X, init=sklearn_posterior(covariance, weights, 1)[0], max_iter=10, **TEXTBOOK)
    expected, fitted = sklearn_posterior(covariance, weights, 11)
    assert_close(result.params, expected, 1e-9)
    assert_close(
        (result.params.weights, model.posterior(expected, X)), (fitted.weights_, fitted.predict_proba(X)), 1e-9
    )
    assert np.isnan(result.log_likelihood) and (np.diff(result.history) > 0).all()


def test_the_bound_is_complete():
    """With labels that are certain, q is the exact posterior and the bound is ln p(X, Z)."""
    x, labels = X[:40] + 100 * (np.arange(40) % 4 == 0)[:, None], np.arange(40) % 4 == 0
    prior = jaxem.NormalInverseWishart(np.zeros(3), 1e-4, 5, 2 * np.eye(3))
    evidence = 0.0
    for rows in (x[labels], x[~labels]):
        mean, strength, df, scale = prior.mean, prior.strength, prior.df, prior.scale
        for row in rows:  # The chain rule, with Student's t as each predictive density.
            evidence += stats.multivariate_t(mean, scale * (strength + 1) / strength / (df - 2), df - 2).logpdf(row)
            scale = scale + strength / (strength + 1) * np.outer(row - mean, row - mean)
            mean, strength, df = (strength * mean + row) / (strength + 1), strength + 1, df + 1
    for weights, log_labels in {
        "dirichlet": special.betaln(30.5, 10.5) - special.betaln(0.5, 0.5),
        "dirichlet_process": special.betaln(31, 10.5) + special.betaln(11, 0.5) - 2 * special.betaln(1, 0.5),
    }.items():
        model = jaxem.VariationalMixture(jaxem.Gaussian(), 2, weights=weights, prior=prior)
        assert jaxem.fit(model, x, key=KEY, n_init=1).lower_bound == pytest.approx(evidence + log_labels, abs=2e-3)


@slow
def test_spare_components_are_emptied_and_the_contract_holds():
    x, model = blobs(3000, spread=5.0)[0], jaxem.VariationalMixture(jaxem.Gaussian(), 8)
    result = jaxem.fit(model, x, key=KEY)
    assert result.converged and (result.params.weights > 0.01).sum() == 3
    jaxem.testing.check_model(model, x[:200])


def test_weights_that_add_up_to_one_are_refused_where_a_prior_would_outweigh_them():
    for model in (
        jaxem.VariationalMixture(jaxem.Gaussian(), 2),
        jaxem.Mixture(jaxem.Gaussian(), 2, prior=jaxem.Prior()),
        jaxem.Mixture(jaxem.Gaussian(), 2, prior=jaxem.Prior(jaxem.Dirichlet([1, 3]), None)),
    ):
        with pytest.raises(ValueError, match=r"adds up to 1.*number of rows, 300"):
            jaxem.fit(model, X, key=KEY, sample_weight=np.full(300, 1 / 300))
    traced = jax.jit(lambda weights: jaxem.fit(model, X, key=KEY, sample_weight=weights, n_init=1).status)
    assert traced(np.full(300, 1 / 300)) == jaxem.Status.INVALID_INPUT and traced(np.ones(300)) == 0

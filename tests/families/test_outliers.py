"""Far rows and uneven weights."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import jaxem
from jaxem import Status
from jaxem.sklearn import BayesianGaussianMixture
from tests.support import KEY, blobs, mixture


@pytest.mark.parametrize("n", [2000, 200_000], ids=["centred", "feature"])
def test_one_far_entry_leaves_the_other_columns_exact(n):
    X = blobs(n, 4)[0]
    X[777, 0] = 1e7
    start = jaxem.MixtureParams([1.0], jaxem.GaussianParams(np.zeros((1, 4)), (np.eye(4) + 1)[None]))
    stepped, _ = jaxem.em_step(mixture(k=1), start, X)
    np.testing.assert_allclose(np.diag(stepped.components.covariances[0]), X.astype(float).var(0), rtol=1e-5)


def test_a_start_sees_an_outlier_that_a_sample_would_miss():
    (X, truth, _), model = blobs(100_000, 4, spread=8.0), mixture("tied", 4)
    X[777] = -999_999
    labels = np.asarray(model.predict(jaxem.fit(model, X, key=KEY, n_init=1).params, X))
    assert (labels == labels[777]).sum() == 1 and adjusted_rand_score(labels, truth) > 0.99


def test_light_rows_count_as_rows():
    x, weights = np.random.default_rng(0).normal(np.repeat([0.0, 8.0], 500)), np.repeat([1, 0.002], 500)
    start = jaxem.MixtureParams([0.99, 0.01], jaxem.GaussianParams([[0.0], [8.0]], [[[1.0]], [[1.0]]]))
    assert jaxem.fit(mixture(k=2), x, init=start, sample_weight=weights).converged
    x[-1] = 1e4
    start = start._replace(components=start.components._replace(means=[[0.0], [1e4]]))
    assert jaxem.fit(mixture(k=2), x, init=start, sample_weight=weights).status == Status.COLLAPSED


@pytest.mark.slow
def test_a_gross_outlier_hardly_moves_a_student_fit():
    x = np.random.default_rng(0).normal(np.repeat([0.0, 6.0], 250))
    for rows, value in (([0], 1e4), ([0], 1e9), (np.arange(0, 500, 50), 1e6 * np.arange(1, 11))):
        x[rows] = value
        result = jaxem.fit(jaxem.Mixture(jaxem.StudentT("diag"), 2), x, key=KEY)
        assert result.converged
        np.testing.assert_allclose(np.sort(result.params.components.means[:, 0]), [0, 6], atol=0.2)


def three_groups():
    labels = np.arange(900) % 3
    return np.random.default_rng(0).normal(8 * np.triu(np.ones((3, 3)), 1)[labels][:, ::-1]), labels


@pytest.mark.parametrize(
    "model",
    [
        jaxem.Mixture(jaxem.Gaussian(), 4, prior=jaxem.Prior()),
        pytest.param(jaxem.VariationalMixture(jaxem.Gaussian(), 6), marks=pytest.mark.slow),
    ],
    ids=["weak prior", "variational"],
)
def test_a_sentinel_in_a_default_prior_does_not_merge_the_clusters(model):
    for columns, value in (([0], -9999), ([0, 1, 2], -9999), ([0, 1, 2], 999_999)):
        X, truth = three_groups()
        X[0, columns] = value
        result = jaxem.fit(model, X, key=KEY)
        assert result.converged and adjusted_rand_score(truth[1:], model.predict(result.params, X[1:])) > 0.99


def test_a_default_prior_leaves_out_gross_outliers_and_nothing_else():
    rng = np.random.default_rng(0)
    rare = np.where(np.arange(3001) < 90, 1e4, 0)
    claims = rng.lognormal(0, 4, 3001) * (np.arange(3001) % 100 == 0)
    X = np.column_stack([rng.normal(size=3001), rng.lognormal(size=3001), rare, np.arange(3001) % 2 * 1e4, claims])
    X[7, 0] = X[8, 2] = 1e9
    kept = np.where(X == 1e9, np.nan, X)
    estimator = BayesianGaussianMixture(covariance_type="diag", max_iter=0, n_init=1).fit(X)
    np.testing.assert_allclose(estimator.mean_prior_, np.nanmean(kept, 0))
    np.testing.assert_allclose(estimator.covariance_prior_, np.nanvar(kept, 0, ddof=1), rtol=1e-6)


@pytest.mark.slow
def test_rare_values_in_a_column_keep_a_student_fit_on_the_floor_of_rounded_data():
    for count, value in ((1, 999), (1, 1), (45, 1)):
        X, truth = three_groups()
        X[:, 2] = np.where(np.arange(900) < count, value, 0)
        model = jaxem.Mixture(jaxem.StudentT("diag"), 3)
        result = jaxem.fit(model, X, key=KEY)
        assert result.converged and adjusted_rand_score(truth[count:], model.predict(result.params, X[count:])) > 0.99
        np.testing.assert_allclose(result.params.components.scales[:, 2], X[:, 2].var() / 10, rtol=1e-3)

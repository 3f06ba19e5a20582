import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp
from sklearn.metrics import adjusted_rand_score

import jaxem
from bench.workloads import uneven_groups
from jaxem.data.rows import Rows
from jaxem.models.merging import merge
from jaxem.models.starts import farthest_rows, partition
from tests.support import KEY, blobs, mixture, scipy_log_likelihood, sklearn_steps


def test_each_of_the_first_two_starts_finds_every_one_of_many_clusters():
    X, truth, _ = blobs(4000, 40, 30, spread=2.0)
    labels = jax.jit(lambda seed, index: partition(jax.random.key(seed), jnp.array(X), jnp.ones(len(X)), 30, index))
    assert min(adjusted_rand_score(labels(seed, index), truth) for seed in range(5) for index in (0, 1)) > 0.99


def test_mergers_join_the_pieces_of_a_wide_group_before_two_narrow_ones_and_use_up_empty_parts():
    x = np.float32(np.array([0, 3, 300])[THIRDS] + np.array([0.1, 0.1, 50])[THIRDS] * NOISE[:, 0])
    pieces = np.digitize(x, [-99, -98, 1.5, 50, 250, 300, 350])
    for z in (x[:, None], np.c_[x, 0 * x]):  # A constant column changes nothing.
        labels = merge(jnp.array(z), jnp.ones(3000), jnp.array(pieces), 12, 8, 3, alike=False)
        np.testing.assert_array_equal(labels, THIRDS)


def test_the_farthest_rows_of_a_long_chunk_are_found_wherever_they_lie():
    x = np.random.default_rng(0).normal(size=(50_001, 1)).astype(np.float32)
    x[[*range(700, 705), -1]] *= 100
    sample = Rows(jnp.array([[-1.0], [1.0]] * 8))
    found = farthest_rows(sample, Rows(x, chunk_size=len(x)), 16).rows[0]
    np.testing.assert_array_equal(found, x[np.argsort(-np.abs(x[:, 0]))[:16]])


THIRDS, NOISE = np.arange(3000) % 3, np.random.default_rng(0).normal(size=(3000, 3))
FEW = np.digitize(np.arange(3000), [2976, 2988])


def counts(rates):
    return np.random.default_rng(0).poisson(np.array(rates)[THIRDS])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "x", "truth"),
    [
        (jaxem.Gaussian(), np.diag([0, 300, 8])[THIRDS] + np.where(THIRDS == 1, 30, 1)[:, None] * NOISE, THIRDS),
        (jaxem.StudentT(), np.diag([0, 50, 50])[FEW] + NOISE, FEW),
        (jaxem.Poisson(), counts([[1, 20, 3], [20, 1, 3], [1e7] * 3]), THIRDS),
        (jaxem.Multinomial(), counts([[60, 200, 19740], [4, 160, 19836], [8000, 8000, 4000]]), THIRDS),
    ],
    ids=["one wide group", "small far clusters", "large rates", "large totals"],
)
def test_groups_of_unlike_scales_are_found_from_most_keys(family, x, truth):
    model = jaxem.Mixture(family, 3)
    fits = (jaxem.fit(model, x, key=jax.random.key(seed), n_init=8) for seed in range(10))
    assert sum(adjusted_rand_score(model.predict(fit.params, x), truth) > 0.99 for fit in fits) >= 8


@pytest.mark.slow
def test_wide_groups_that_overlap_in_many_columns_are_told_apart():
    found = 0
    for seed in range(20):
        x, (weights, *normal) = uneven_groups(np.random.default_rng(100 + seed), 4001, 21, 17, 30)
        best = sklearn_steps(jaxem.MixtureParams(weights, jaxem.GaussianParams(*normal)), np.float64(x), "diag", 30)
        found += jaxem.fit(mixture("diag", 17), x, key=KEY).log_likelihood > scipy_log_likelihood(best, x, "diag") - 4
    assert found >= 15


def test_a_start_takes_numpy_arrays_and_ignores_rows_of_no_weight():
    params = mixture("diag", 1).init(KEY, np.r_[NOISE[:4] * np.nan, NOISE], np.arange(3004) >= 4)
    np.testing.assert_allclose(params.components.means[0], NOISE.mean(0), atol=1e-5)
    params = jax.jit(jaxem.FactorAnalysis(1).init)(KEY, np.r_[NOISE[:4] * np.nan, NOISE], np.arange(3004) >= 4)
    np.testing.assert_allclose(params.mean, NOISE.mean(0), atol=1e-5)


@pytest.mark.slow
def test_classes_with_their_own_levels_among_hundreds_are_found():
    classes = np.arange(1200) % 6
    codes = 128 * classes[:, None] + np.random.default_rng(0).integers(30, size=(1200, 3))
    model = jaxem.Mixture(jaxem.Categorical(768), 6)
    assert adjusted_rand_score(model.predict(jaxem.fit(model, codes, key=KEY).params, codes), classes) == 1


def test_two_outliers_take_no_component_from_the_clusters():
    x = np.diag([8.0] * 3)[THIRDS[:300]] + NOISE[:300] * np.where(np.arange(300) < 2, 50, 1)[:, None]
    for seed in range(5):
        result = jaxem.fit(mixture(), x, key=jax.random.key(seed))
        assert result.converged and adjusted_rand_score(mixture().predict(result.params, x), THIRDS[:300]) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "means"), [(1e7, [100, 100.2, 100.4]), (1e5, [100, 102, 1000])])
def test_narrow_gamma_groups_stay_apart_in_a_start(shape, means):
    scales = np.array(means) / shape
    x = np.random.default_rng(0).gamma(shape, scales[THIRDS])
    result = jaxem.fit(jaxem.Mixture(jaxem.Gamma(), 3), x, key=KEY)
    at_truth = logsumexp(stats.gamma.logpdf(x[:, None], shape, scale=scales), axis=1, b=1 / 3).sum()
    assert result.converged and result.log_likelihood > at_truth


def test_components_of_one_width_give_an_outlier_its_own_part():
    x = jnp.array(np.r_[1000, 20 * THIRDS[1:] + NOISE[1:, 0]])
    pieces = jnp.digitize(x, jnp.array([0, 10, 20, 30, 40, 500]))
    for alike in (False, True):
        labels = merge(x[:, None], jnp.ones(3000), pieces, 8, 7, 4, alike)
        assert ((labels == labels[0]).sum() == 1) == alike
    np.testing.assert_array_equal(labels[1:], THIRDS[1:])

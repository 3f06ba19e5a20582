"""Degenerate and badly scaled data, under default settings in float32."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

import jaxem
from jaxem import Status
from tests.support import COVARIANCES, KEY, TEXTBOOK, blobs, matrices, mixture, scipy_log_likelihood, start_near

# Cases of one shape share a compiled program.
N = 1000


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def fit(X, covariance="full", k=2, **options):
    model = mixture(covariance, k)
    result = jaxem.fit(model, X, **{"key": KEY, **options})
    assert np.isfinite(result.log_likelihood)
    np.linalg.cholesky(matrices(result.params, covariance))
    return result, np.asarray(model.predict(result.params, X))


def variances(result, covariance):
    return np.diagonal(matrices(result.params, covariance), 0, 1, 2)


SIDES = np.repeat([-1, 1], N // 2)[:, None]


@pytest.mark.parametrize("covariance", COVARIANCES)
@pytest.mark.parametrize("distance", [1e4, 1e5])
def test_unit_blobs_far_apart(covariance, distance):
    result, _ = fit(distance * SIDES + normal(N, 2), covariance)
    assert result.message == "Converged."
    np.testing.assert_allclose(variances(result, covariance), 1, atol=0.15)


@pytest.mark.parametrize("covariance", COVARIANCES)
@pytest.mark.parametrize("scale", [1e-12, 1e-5, 1e12, (1e-6, 1e6)])
def test_units_do_not_change_the_clusters(covariance, scale):
    X = 5 * SIDES + normal(N, 2)
    result, labels = fit(X * scale, covariance)
    assert result.converged and adjusted_rand_score(labels, SIDES.ravel()) == 1
    if covariance != "spherical":
        expected = variances(fit(X, covariance)[0], covariance) * np.square(scale)
        np.testing.assert_allclose(np.sort(variances(result, covariance), 0), np.sort(expected, 0), rtol=1e-4)


def test_a_split_in_the_narrow_column_is_found():
    _, labels = fit(normal(N, 2) * [100, 0.5] + SIDES * [0, 3])
    assert adjusted_rand_score(labels, SIDES.ravel()) == 1


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_a_narrow_cluster_beside_a_broad_one_keeps_its_variance(covariance):
    result, _ = fit(np.where(SIDES > 0, 1e-5, 1) * normal(N, 2) + 3 * (SIDES < 0), covariance)
    assert result.message == "Converged."
    np.testing.assert_allclose(np.sort(variances(result, covariance), 0), [[1e-10] * 2, [1] * 2], rtol=0.2)


@pytest.mark.parametrize("covariance", ["full", "tied"])
def test_collinear_columns(covariance):
    pair, truth, _ = blobs(N, 2, 4, spread=8.0)
    result, labels = fit(np.column_stack([pair, pair.sum(1)]), covariance, 4)
    assert result.converged and adjusted_rand_score(labels, truth) > 0.9

    pair = 100 * normal(N, 2)
    X = np.column_stack([pair, pair.sum(1)])
    result, _ = fit(X, covariance, 4)
    assert result.health.flat == 1 and "floor" in result.message
    assert result.log_likelihood == pytest.approx(scipy_log_likelihood(result.params, X, covariance), abs=1e-3 * N)


@pytest.mark.parametrize("covariance", ["full", "tied", "diag"])
@pytest.mark.parametrize("value", [1234.567, 0.0, 1.7e9])
@pytest.mark.slow
def test_a_constant_column_changes_no_cluster(covariance, value):
    X = 1.5 * SIDES + normal(N, 2)
    (without, expected), (result, labels) = fit(X, covariance), fit(np.insert(X, 1, value, axis=1), covariance)
    assert result.converged and result.health.flat == 1 and not result.health.floored.any()
    assert adjusted_rand_score(labels, expected) == 1
    np.testing.assert_array_equal(result.params.components.means[:, 1], np.float32(value))
    assert (variances(result, covariance)[:, 1] <= max(1.1e-6, (2e-7 * value) ** 2)).all()
    kept = np.sort(variances(result, covariance)[:, ::2], 0)
    np.testing.assert_allclose(kept, np.sort(variances(without, covariance), 0), rtol=1e-3)


def test_more_columns_than_rows():
    result, _ = fit(normal(6, 50))
    assert result.status == Status.COLLAPSED


@pytest.mark.parametrize("covariance", ["full", "diag", "spherical"])
@pytest.mark.slow
def test_copies_of_one_point_collapse_and_say_so(covariance):
    X = np.concatenate([np.tile([0.3, -0.2], (500, 1)), normal(100, 2)])
    result, labels = fit(X, covariance, 3)
    assert result.status == Status.COLLAPSED and not result.converged and result.n_iter < 1000
    assert result.health.collapsed[labels[0]] and f"{labels[0]}" in result.message


def test_a_sound_restart_beats_a_collapsed_one_with_a_higher_likelihood():
    X = normal(60, 2, seed=3)
    X[:3] = [2.5, 2.5]
    result, _ = fit(X, k=3, n_init=32)
    collapsed = np.asarray(result.restarts.status == Status.COLLAPSED)
    assert result.converged and result.restarts.lower_bound[collapsed].max() > result.lower_bound


def test_an_empty_component_keeps_its_parameters():
    X, _, centres = blobs()
    start = start_near(np.concatenate([centres[:2], [[1e4] * 3]]))
    result = jaxem.fit(mixture(), X, init=start)
    assert result.status == Status.EMPTY_COMPONENT and "Empty: component 2" in result.message
    assert result.params.weights[2] == 0
    np.testing.assert_array_equal(result.params.components.means[2], start.components.means[2])
    np.testing.assert_array_equal(result.params.components.covariances[2], start.components.covariances[2])


@pytest.mark.parametrize("covariance", ["diag", "full"])
@pytest.mark.slow
def test_digits_are_at_the_floor_but_not_collapsed(covariance):
    X, truth = load_digits(return_X_y=True)
    result, labels = fit(X, covariance, 10)
    assert result.converged and result.health.flat == 3 and result.health.floored.any()
    assert adjusted_rand_score(labels, truth) > 0.4
    assert result.log_likelihood == pytest.approx(scipy_log_likelihood(result.params, X, covariance), abs=1e-3 * len(X))


@pytest.mark.parametrize("step", [1.0, 0.1, 1e-7])
def test_rounded_data_is_floored_by_its_grid_in_any_units(step):
    counts = np.where(SIDES > 0, np.round(3 * normal(N, 1)), 0)
    result, _ = fit(np.column_stack([step * counts, 5 * SIDES + normal(N, 1, seed=1)]))
    assert result.converged and result.health.floored.sum() == 1
    np.testing.assert_allclose(
        np.sort(variances(result, "full")[:, 0]) / step**2, [0.01, counts[N // 2 :].var()], rtol=1e-3
    )


def test_one_component_has_the_sample_variance_of_a_rare_flag():
    flag = np.arange(N) == 1
    np.testing.assert_allclose(variances(fit(flag, "diag", 1)[0], "diag"), [[flag.var()]], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("code", ["EVI", "VEE", "EVE", "VEV", "EVV"])
def test_a_constant_column_has_no_say_in_shared_volumes_and_shapes(code):
    X, _, centres = blobs(300)
    wide, wide_centres = (np.insert(rows, 1, 1234.567, axis=1) for rows in (X, centres))
    plain, padded = (
        jaxem.fit(mixture(code), rows, init=start_near(start), max_iter=30, **TEXTBOOK).params
        for rows, start in ((X, centres), (wide, wide_centres))
    )
    np.testing.assert_allclose(np.delete(padded.components.means, 1, axis=1), plain.components.means, atol=1e-3)

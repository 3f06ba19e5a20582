"""Mixtures of regressions, against least squares in float64."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxem
from tests.families.cases import A
from tests.support import KEY, TEXTBOOK


@pytest.mark.slow
def test_regression_keeps_its_accuracy_far_from_the_origin():
    rng = np.random.default_rng(0)
    X, labels = rng.normal([2000, 0], [5, 1e-3], (1000, 2)).astype(np.float32), np.arange(1000) % 2
    y = ((X - [2000, 0]) * A([[1, 3000], [-2, 0]])[labels]).sum(1) + 500 + 0.1 * rng.normal(size=1000)
    model = jaxem.Mixture(jaxem.LinearRegression(), 2)
    result = jaxem.fit(model, (X, y), key=KEY)
    slopes, _, variances = result.params.components
    assert result.converged and model.n_parameters(result.params) == 9
    np.testing.assert_allclose(slopes[np.argsort(-slopes[:, 0])] * A([1, 1e-3]), [[1, 3], [-2, 0]], atol=0.02)
    np.testing.assert_allclose(variances, 0.01, rtol=0.2)
    jaxem.testing.check_model(model, (X[:200] - [2000, 0], y[:200]))
    weighted = jaxem.fit(
        jaxem.Mixture(jaxem.LinearRegression(), 1),
        (X, y),
        sample_weight=labels,
        key=KEY,
        n_init=1,
        max_iter=3,
        **TEXTBOOK,
    )
    expected = np.linalg.lstsq(np.c_[X - [2000, 0], np.ones(1000)][1::2], y[1::2])[0]
    np.testing.assert_allclose(weighted.params.components.coefficients[0], expected[:2], rtol=1e-2)


@pytest.mark.slow
def test_powers_of_one_predictor_are_fitted_as_by_least_squares():
    rng = np.random.default_rng(0)
    t = rng.uniform(190, 220, 300)
    X = np.column_stack([t, t**2, t**3]).astype(np.float32)
    y = ((t - 205) / 10) ** 3 + 0.3 * rng.normal(size=300)
    result = jaxem.fit(jaxem.Mixture(jaxem.LinearRegression(), 1), (X, y), key=KEY, n_init=1)
    (squares,) = np.linalg.lstsq(np.c_[stats.zscore(X.astype(float)), np.ones(300)], y)[1]
    assert result.converged
    assert result.log_likelihood == pytest.approx(-150 * np.log(2 * np.pi * np.e * squares / 300), abs=1)


@pytest.mark.parametrize(
    "fixed", [pytest.param((), id="free"), pytest.param("intercepts", marks=pytest.mark.slow, id="fixed intercept")]
)
def test_redundant_predictors_change_no_regression(fixed):
    model = jaxem.Mixture(jaxem.LinearRegression(), 1, fixed=fixed)
    start = jaxem.MixtureParams([1.0], jaxem.LinearRegressionParams(np.zeros((1, 3)), [0.0], [1.0]))
    for seed in range(5):
        a, b, noise = np.random.default_rng(seed).normal(size=(3, 300))
        for columns in (
            [a, a, b],
            [20 + 5 * a, 68 + 9 * a, b],
            [a > 0, a <= 0, b],
            [100 + a, 100 + b, a - b],
            [1e4 + (9 * a).round(), (9 * b).round(), 1e4 + (9 * a).round() + (9 * b).round()],
            [a, a + 1e-3 * b, b * b],
        ):
            X, y = np.column_stack(columns), 1 + a + b + noise
            design = X if fixed else np.c_[X, np.ones(300)]
            slopes = np.linalg.lstsq(design, y)[0]
            best = stats.norm(design @ slopes, np.sqrt(np.mean((y - design @ slopes) ** 2))).logpdf(y).sum()
            result = jaxem.fit(model, (X, y), init=start)
            assert result.converged and result.log_likelihood == pytest.approx(best, abs=0.01)
            assert np.abs(result.params.components.coefficients).max() < 10 * np.abs(slopes).max()


def firms(size):
    """Small and large ones in turn, each with their own line."""
    large, (u, noise) = np.arange(500) % 2, np.random.default_rng(0).normal(size=(2, 500))
    x = (np.where(large, size, 1) * np.exp(0.3 * u)).astype(np.float32)
    return x, np.where(large, 20 + x / size, 3 * x) + 0.1 * noise


def test_groups_whose_predictors_differ_in_scale_get_their_own_lines():
    model = jaxem.Mixture(jaxem.LinearRegression(), 2)
    for size in (3e3, 1e6):
        x, y = firms(size)
        result = jaxem.fit(model, (x[:, None], y), key=KEY)
        slopes, intercepts, _ = result.params.components
        lines = [np.polyfit(x[group::2].astype(float), y[group::2], 1) for group in (0, 1)]
        assert result.converged
        np.testing.assert_allclose(np.c_[slopes, intercepts][np.argsort(intercepts)], lines, rtol=2e-3)


@pytest.mark.slow
def test_their_standard_errors_are_those_of_least_squares():
    model, (x, y) = jaxem.Mixture(jaxem.LinearRegression(), 2), firms(3e3)
    params = jaxem.fit(model, (x[:, None], y), key=KEY).params
    errors = jaxem.standard_errors(model, params, (x[:, None], y)).components.coefficients[:, 0]
    expected = [stats.linregress(x[group::2].astype(float), y[group::2]).stderr for group in (0, 1)]
    np.testing.assert_allclose(errors[np.argsort(params.components.intercepts)], expected, rtol=0.01)


def test_averaged_statistics_follow_the_moving_centres():
    """Labels fix the responsibilities, so with γ = 1/t each line is that of all its rows so far."""
    (x, y), labels = firms(4.0), np.arange(500) % 2
    em = jaxem.OnlineEM(jaxem.Mixture(jaxem.LinearRegression(), 2), lambda step: 1 / (step + 1))
    start = jaxem.MixtureParams([0.5, 0.5], jaxem.LinearRegressionParams([[0.0], [0.0]], [0.0, 0.0], [1.0, 1.0]))
    batches = [jaxem.Labelled((x[rows, None], y[rows]), labels[rows]) for rows in np.split(np.arange(500), 5)]
    state = em.init(start, batches[0])
    for batch in batches:
        state = em.update(state, batch)
    slopes, intercepts, _ = jax.device_get(state.params.components)
    lines = [np.polyfit(x[group::2].astype(float), y[group::2], 1) for group in (0, 1)]
    np.testing.assert_allclose(np.c_[slopes, intercepts], lines, rtol=1e-3, atol=1e-4)


def test_the_square_of_a_few_years_is_no_redundant_predictor():
    rng = np.random.default_rng(0)
    year = rng.integers(2015, 2025, 500)
    y = 0.3 * (year - 2019.5) ** 2 + 3 * rng.normal(size=500)
    result = jaxem.fit(jaxem.Mixture(jaxem.LinearRegression(), 1), (np.c_[year, year**2], y), key=KEY, n_init=1)
    assert result.params.components.coefficients[0, 1] == pytest.approx(np.polyfit(year - 2020, y, 2)[0], rel=0.01)

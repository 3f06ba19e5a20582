import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special, stats

import jaxem
from tests.families.cases import CASES, normal
from tests.support import KEY, assert_close, blobs, mixture, start_near


def conditional(mean, covariance, row):
    """The row filled in, and the covariance of what was filled."""
    gap = np.isnan(row)
    gain = np.linalg.solve(covariance[~gap][:, ~gap], covariance[~gap][:, gap]).T
    full, spread = row.astype(float), np.zeros_like(covariance)
    full[gap] = mean[gap] + gain @ (row[~gap] - mean[~gap])
    spread[np.ix_(gap, gap)] = covariance[gap][:, gap] - gain @ covariance[~gap][:, gap]
    return full, spread


@pytest.mark.parametrize(("dims", "covariance"), [(20, "full"), pytest.param(3, "tied", marks=pytest.mark.slow)])
def test_a_step_and_the_imputation_are_exact_for_any_number_of_gaps(dims, covariance):
    X, _, centres = blobs(300, dims, 2, spread=0.5)
    X[np.random.default_rng(0).random(X.shape) < np.repeat([0.02, 0.15, 0.6], 100)[:, None]] = np.nan
    X = X[~np.isnan(X).all(1)]
    start, matrix = start_near(centres, covariance), np.eye(dims) + 0.4
    start = start._replace(
        components=start.components._replace(covariances=start.components.covariances + 0.4 - 0.5 * np.eye(dims))
    )
    means = start.components.means.astype(float)
    resp = special.softmax([normal(jaxem.GaussianParams(mean, matrix), X) for mean in means], 0)
    full, spread = map(
        np.array, zip(*(zip(*(conditional(m, matrix, x) for x in X), strict=True) for m in means), strict=True)
    )
    new_means = np.einsum("kn,knd->kd", resp, full) / resp.sum(1)[:, None]
    offsets = full - new_means[:, None]
    scatter = np.einsum("kn,knij->kij", resp, spread + offsets[..., None] * offsets[..., None, :])
    expected = scatter / resp.sum(1)[:, None, None] if covariance == "full" else scatter.sum(0) / len(X)

    with_empty_row = np.vstack([X, np.full(dims, np.nan, np.float32)])
    stepped, _ = jaxem.em_step(mixture(covariance, 2, missing=True), start, with_empty_row, chunk_size=50)
    assert_close(stepped, (resp.mean(1), new_means, expected), 2e-5)
    imputed = mixture(covariance, 2).impute(start, with_empty_row)
    assert_close(imputed, np.vstack([np.einsum("kn,knd->nd", resp, full), means.mean(0)]), 2e-5)
    assert (np.asarray(imputed)[:-1][~np.isnan(X)] == X[~np.isnan(X)]).all()


def test_values_hidden_by_another_column_do_not_bias_the_mean():
    X = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 5000)
    X[X[:, 0] > 0, 1] = np.nan
    result = jaxem.fit(mixture("full", 1, missing=True), X, key=KEY, n_init=1)
    assert result.converged and np.nanmean(X[:, 1]) < -0.6
    assert_close(result.params.components, (np.zeros((1, 2)), np.array([[[1, 0.9], [0.9, 1]]])), 0.06)
    with pytest.raises(ValueError, match="column 1 is all missing"):
        jaxem.fit(mixture("full", 1, missing=True), X[X[:, 0] > 0], key=KEY)


def test_marginal_conditional_and_denoised_mixtures_follow_from_the_joint():
    params, model = CASES["missing, full"].params, mixture("full", 2)
    x = np.array([[2.0, -1.0, 2.5]])
    given, given_params = model.marginal(params, [2, 0])
    rest, rest_params = model.conditional(params, [2, 0], x[0, [2, 0]])
    parts = given.log_prob(given_params, x[:, [2, 0]]) + rest.log_prob(rest_params, x[:, [1]])
    assert_close(parts, special.logsumexp(CASES["missing, full"].log_joint(params, x), 1), 1e-5)

    (means, covariances), noise = params.components, np.array([0.5, 1, 2])
    wider = covariances + np.diag(noise)
    shares = params.weights * [stats.multivariate_normal(m, c).pdf(x[0]) for m, c in zip(means, wider, strict=True)]
    signals = means + (covariances @ np.linalg.solve(wider, (x - means)[..., None]))[..., 0]
    assert_close(model.denoise(params, x, noise)[0], shares @ signals / shares.sum(), 1e-5)


def test_a_missing_answer_becomes_the_most_probable_level():
    case = CASES["categorical"]
    imputed = jaxem.Mixture(case.family, 2).impute(case.params, [[0, np.nan, 0], [np.nan, np.nan, 4]])
    assert imputed.tolist() == [[0, 0, 0], [1, 2, 4]]


def test_text_becomes_codes_with_levels_that_can_be_used_again():
    sizes = pd.Categorical(["small", "large", None], ["small", "medium", "large"])
    codes, levels = jaxem.encode(pd.DataFrame({"size": sizes, "pet": pd.array(["dog", pd.NA, "cat"], "string")}))
    np.testing.assert_equal(codes, [[0, 1], [2, np.nan], [np.nan, 0]])
    assert jaxem.Categorical(levels).n_categories == (3, 2)
    assert jaxem.encode(pl.DataFrame({"pet": ["dog"], "size": ["medium"]}), levels)[0].tolist() == [[1, 1]]
    with pytest.raises(ValueError, match="Row 1, column 'pet' holds 'eel'"):
        jaxem.encode({"pet": ["dog", "eel"], "size": ["small"] * 2}, levels)


def test_the_levels_of_a_polars_enum_are_its_own():
    levels = ["low", "mid", "high", "top"]
    codes, found = jaxem.encode(pl.DataFrame({"grade": ["high", None, "low"]}, schema={"grade": pl.Enum(levels)}))
    assert found == {"grade": levels}
    np.testing.assert_array_equal(codes[:, 0], [2, np.nan, 0])


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_denoising_allows_for_gaps_and_a_conditional_refuses_them(covariance):
    rng, noise, y = np.random.default_rng(0), np.array([0.5, 1, 2]), np.array([0.3, np.nan, -1])
    roots, means, seen = rng.normal(size=(2, 3, 5)), rng.normal(size=(2, 3)), [0, 2]
    whole = roots @ roots.mT * (1 if covariance == "full" else np.eye(3))
    own = whole if covariance == "full" else whole.diagonal(0, 1, 2)
    model, params = (
        mixture(covariance, 2, missing=True),
        jaxem.MixtureParams([0.5, 0.5], jaxem.GaussianParams(means, own)),
    )
    blocks, offsets = (whole + np.diag(noise))[:, seen][:, :, seen], (y - means)[:, seen]
    signals = means + (whole[:, :, seen] @ np.linalg.solve(blocks, offsets[..., None]))[..., 0]
    odds = [stats.multivariate_normal(cov=block).pdf(offset) for block, offset in zip(blocks, offsets, strict=True)]
    np.testing.assert_allclose(model.denoise(params, y[None], noise)[0], np.average(signals, 0, odds), atol=1e-5)
    with pytest.raises(ValueError, match="values must be finite"):
        model.conditional(params, [0, 1], y[:2])


def test_a_coarse_column_does_not_bias_the_gaps_of_others():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 2))[:, [0, 0, 1, 1]] + np.array([0.1, 0.1, 0.2, 0.2]) * rng.normal(size=(2000, 4))
    x[x[:, 2] > -0.8, 3] = np.nan
    x[rng.random(2000) < 0.3, 1] = np.nan
    seen = ~np.isnan(x[:, 3])
    expected = np.polyval(np.polyfit(x[seen, 2], x[seen, 3], 1), x[:, 2].mean())
    result = jaxem.fit(jaxem.Mixture(jaxem.Gaussian(missing=True), 1), x + np.array([1e6, 0, 0, 0]), key=KEY)
    assert result.converged
    assert result.params.components.means[0, 3] == pytest.approx(expected, abs=0.02)

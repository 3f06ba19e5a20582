import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxem
from jaxem.analysis.select import Candidate
from tests.families.cases import CASES
from tests.support import KEY, blobs, mixture, start_near, stream_of

X, _, CENTRES = blobs()
FRAME, MODEL, PARAMS = pd.DataFrame(X, columns=["a", "b", "c"]), mixture(), start_near(CENTRES, variance=4.0)


@pytest.fixture
def ax():
    plt.switch_backend("agg")
    yield plt.subplots()[1]
    plt.gcf().canvas.draw()
    plt.close("all")


def test_every_restart_has_a_curve(ax):
    result = jaxem.fit(MODEL, X, key=KEY)
    assert jaxem.plot.bound(result, ax=ax) is ax
    assert [np.isfinite(line.get_ydata()).sum() for line in ax.lines] == [*result.restarts.n_iter, result.n_iter]


def test_ellipses_lie_at_one_and_two_deviations_over_thinned_rows(ax):
    jaxem.plot.components(MODEL, PARAMS, pd.concat([FRAME] * 20), columns=("c", 0), ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel(), len(ax.collections[0].get_offsets())) == ("c", "a", 5000)
    np.testing.assert_allclose(
        np.hypot(*(ax.lines[1].get_xydata() - PARAMS.components.means[0, [2, 0]]).T), 4, rtol=1e-5
    )
    with pytest.raises(ValueError, match="no column 'd'"):
        jaxem.plot.components(MODEL, PARAMS, FRAME, columns=("a", "d"))


def test_densities_are_marginal_and_counts_get_probabilities(ax):
    grid, curve = jaxem.plot.density(MODEL, PARAMS, stream_of(X), column=1, ax=ax).lines[0].get_data()
    np.testing.assert_allclose(
        curve, stats.norm.pdf(grid[:, None], PARAMS.components.means[:, 1], 2).mean(1), rtol=1e-4
    )
    case = CASES["poisson"]
    grid, curve = jaxem.plot.density(jaxem.Mixture(case.family, 2), case.params, [[0, 1], [5, 2]]).lines[0].get_data()
    np.testing.assert_allclose(curve, stats.poisson.pmf(np.arange(6)[:, None], [0, 9]) @ case.params.weights, rtol=1e-4)


def test_the_selection_marks_its_choice_and_a_collapse(ax):
    rows = [
        ("a", 1, 9.0, 0, 1, "CONVERGED", 0, False),
        ("a", 2, 5.0, 0, 1, "CONVERGED", 0, True),
        ("a", 3, -99.0, 0, 1, "COLLAPSED", 1, False),
    ]
    jaxem.plot.selection(jaxem.Selection(None, None, [Candidate(*row) for row in rows], [], "bic"), ax=ax)
    np.testing.assert_equal(ax.lines[0].get_ydata(), [9, 5, np.nan])
    assert ax.lines[1].get_xdata() == [3] and ax.lines[2].get_xydata().tolist() == [[2, 5]]


def test_bands_follow_the_path(ax):
    params = jaxem.HMMParams([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], jaxem.PoissonParams([[1.0], [9.0]]))
    jaxem.plot.states(jaxem.HMM(jaxem.Poisson(), 2), params, pd.DataFrame({"n": [0, 1, 0, 9, 8]}), ax=ax)
    assert [len(band.get_paths()) for band in ax.collections] == [3, 2] and ax.get_ylabel() == "n"


def test_many_counts_are_drawn_at_whole_numbers_without_the_rows_of_no_weight(ax):
    model, params = jaxem.Mixture(jaxem.Poisson(), 1), jaxem.MixtureParams([1.0], jaxem.PoissonParams([[20.0]]))
    x = np.r_[0, 3, np.random.default_rng(0).poisson(20, 6000), np.full(9, 10**6)]
    jaxem.plot.density(model, params, x, sample_weight=x < 100, ax=ax)
    grid, heights = ax.lines[0].get_data()
    np.testing.assert_allclose(heights, stats.poisson(20).pmf(grid), rtol=1e-4)
    assert grid.max() < 100


def test_booleans_have_a_density(ax):
    params = jaxem.MixtureParams([1.0], jaxem.BernoulliParams([[0.25]]))
    jaxem.plot.density(jaxem.Mixture(jaxem.Bernoulli(), 1), params, X[:, 0] > 0, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [0.75, 0.25], rtol=1e-6)


def test_a_narrow_component_keeps_its_peak(ax):
    params = jaxem.MixtureParams([0.5, 0.5], jaxem.GaussianParams([[0.0], [500.0]], [[0.01], [1e4]]))
    x = np.random.default_rng(0).normal([0, 500], [0.1, 100], (500, 2)).ravel()
    curve = jaxem.plot.density(mixture("diag", 2), params, x, ax=ax).lines[0].get_ydata()
    assert curve.max() == pytest.approx(stats.norm.pdf(0, 0, 0.1) / 2, 1e-2)


def test_columns_from_two_groups_of_a_product_have_upright_ellipses(ax):
    model = jaxem.Mixture(jaxem.Product((jaxem.Gaussian("diag"),) * 2, ([0], [1])), 1)
    normals = jaxem.GaussianParams([[1.0]], [[4.0]]), jaxem.GaussianParams([[5.0]], [[9.0]])
    jaxem.plot.components(model, jaxem.MixtureParams([1.0], normals), X[:, :2], ax=ax)
    np.testing.assert_allclose(np.hypot(*((ax.lines[0].get_xydata() - [1, 5]) / [2, 3]).T), 1, rtol=1e-5)

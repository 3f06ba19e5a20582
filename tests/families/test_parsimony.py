"""Structures with a common shape, on clusters whose own shapes are far from it."""

import numpy as np
import pytest
from scipy import optimize

import jaxem
from tests.support import KEY, mixture, scipy_log_likelihood


@pytest.mark.parametrize("code", ["VEI", pytest.param("VEE", marks=pytest.mark.slow)])
def test_volumes_reach_their_maximum_where_shapes_cross(code):
    rng, sizes = np.random.default_rng(0), np.array([95, 105])
    parts = rng.normal(0, [100, 1], (95, 2)), rng.normal(20_000, [5, 500], (105, 2))
    own = np.array([part.var(0) for part in parts])

    def loss(free):
        variances = np.exp(free[:2, None] + [free[2], -free[2]])
        return sizes @ ((np.log(2 * np.pi * variances) + own / variances).sum(1) / 2 - np.log(sizes / 200))

    best_diagonal = -optimize.minimize(loss, np.r_[np.log(own).mean(1), 0]).fun
    result = jaxem.fit(mixture(code, 2), np.concatenate(parts), key=KEY, n_init=1)
    assert result.converged and result.log_likelihood > best_diagonal - 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("wide", "floored"), [(200, False), (3000, True)])
def test_a_wide_common_axis_leaves_the_narrow_ones_alone_or_says_so(wide, floored):
    rng, deviations = np.random.default_rng(0), np.array([[wide, 1, 1, 1], [1, wide, 1, 1], [1, 1, wide, wide]])
    mixing = np.eye(4) + 0.3 * rng.normal(size=(3, 4, 4))
    parts = rng.normal(size=(3, 50, 4)) @ mixing * deviations[:, None] + 30 * wide * np.eye(3, 4)[:, None]
    spectra, axes = np.linalg.eigh([np.cov(part.T, bias=True) for part in parts])
    best = jaxem.GaussianParams(parts.mean(1), axes * spectra.mean(0) @ axes.mT)
    x, start = parts.reshape(-1, 4), jaxem.MixtureParams(np.full(3, 1 / 3), best)
    result = jaxem.fit(mixture("EEV"), x, init=start)
    assert result.health.floored.any() == floored
    assert floored or scipy_log_likelihood(result.params, x) > scipy_log_likelihood(start, x) - 0.05

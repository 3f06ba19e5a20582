"""Screening changes no result, whether it rules out most components or none."""

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import jaxem
from jaxem.kernels import gaussian
from jaxem.kernels.xla import centred
from tests.support import TEXTBOOK, assert_close, matrices, mixture, scipy_log_joint, sklearn_steps, start_near


def clusters(distance):
    """Nine clusters in three groups that lie far apart, sorted so that the last chunks hold one group alone."""
    rng = np.random.default_rng(0)
    sizes = [1, 2, 6]
    centres = np.repeat(distance * rng.normal(size=(3, 16)), sizes, axis=0) + 0.5 * rng.normal(size=(9, 16))
    return (np.repeat(centres, 100, axis=0) + rng.normal(size=(900, 16))).astype(np.float32), centres


@pytest.fixture
def whole_chunks(monkeypatch):
    """Screens small data too, and counts the chunks that take the centred form whole."""
    calls, original = [], centred.moments
    jax.clear_caches()  # A program from an earlier test would count into that test's list.

    def counted(*args):
        jax.debug.callback(lambda: calls.append(1))
        return original(*args)

    monkeypatch.setattr(gaussian, "_SMALL_PASS", 0)
    monkeypatch.setattr(gaussian, "_SMALL_SCREEN", 0)
    monkeypatch.setattr(centred, "moments", counted)
    return calls


@pytest.mark.parametrize("covariance", ["diag", "tied"])
def test_steps_and_scores_are_exact(covariance, whole_chunks):
    model = mixture(covariance, 9)
    for distance in (30, 1e4):
        X, centres = clusters(distance)
        start = start_near(centres, covariance)
        whole_chunks.clear()
        stepped, _ = jaxem.em_step(model, start, X, chunk_size=100)
        jax.effects_barrier()
        assert len(whole_chunks) == 6
        assert_close(stepped, sklearn_steps(start, X, covariance, 1), 1e-5)
        log_joint = scipy_log_joint(start, X[:300], covariance)
        assert_close(model.log_prob(start, X[:300]), logsumexp(log_joint, 1), 1e-5)
        assert_close(model.posterior(start, X[:300]), softmax(log_joint, 1), 1e-5)
    X[5, 3] = np.nan
    with pytest.raises(ValueError, match="row 5, column 3"):
        jaxem.em_step(model, start, X, chunk_size=100)


def test_absent_components_never_survive(whole_chunks):
    X, centres = clusters(100)
    start = start_near(centres, "diag")._replace(weights=np.array([1 / 3] * 3 + [0] * 6))
    result = jaxem.fit(mixture("diag", 9), X[:300], init=start, max_iter=2, **TEXTBOOK)
    expected = sklearn_steps(jax.tree.map(lambda leaf: leaf[:3], start), X[:300], "diag", 2)
    assert_close(jax.tree.map(lambda leaf: leaf[:3], result.params), expected, 1e-5)
    assert not whole_chunks


def codebook(covariance, outlier):
    """Eleven clusters that overlap, and a component on the first row alone."""
    rng = np.random.default_rng(1)
    centres = 0.5 * rng.normal(size=(12, 16))
    X = (centres[rng.integers(1, 12, size=900)] + rng.normal(size=(900, 16))).astype(np.float32)
    X[0] += outlier
    weights, (means, covariances) = start_near(centres, covariance)
    means[0], weights = X[0], np.r_[1, np.full(11, 899 / 11)] / 900
    if covariance == "diag":
        covariances[0] = 1e-8
    return X, jaxem.MixtureParams(weights, jaxem.GaussianParams(means, covariances))


@pytest.mark.parametrize(("covariance", "outlier"), [("diag", 0), ("diag", 300), ("tied", 300)])
def test_one_component_that_cancels_leaves_the_others_to_the_feature_form(covariance, outlier, whole_chunks):
    (X, start), model = codebook(covariance, outlier), mixture(covariance, 12, reg_covar=1e-6)
    start.components.means[1] += 40  # With two that cancel, no centre suits all.
    stepped, bound = jaxem.em_step(model, start, X, chunk_size=100)
    jax.effects_barrier()
    assert not whole_chunks
    expected, live = sklearn_steps(start, X, covariance, 1, reg_covar=1e-6), np.arange(12) != 1
    assert_close(*(jax.tree.map(lambda a: a[live] if len(a) == 12 else a, p) for p in (stepped, expected)), 1e-5)
    log_joint = scipy_log_joint(start, X, covariance)
    assert bound == pytest.approx(logsumexp(log_joint, 1).sum(), 1e-6)
    assert_close(model.log_prob(start, X), logsumexp(log_joint, 1), 1e-5)

    slope = jax.grad(lambda x: model.log_prob(start, x).sum())(X)
    pulls = np.linalg.solve(matrices(start, covariance), (start.components.means[:, None] - X.astype(float)).mT)
    assert_close(slope, np.einsum("nk,kdn->nd", softmax(log_joint, 1), pulls), 1e-4)


def test_an_outlier_among_trusted_components_makes_the_pass_centred(whole_chunks):
    X, start = codebook("tied", 300)
    X[7, 0], start = -3e5, start._replace(components=start.components._replace(covariances=np.eye(16) + 0.5))
    stepped, _ = jaxem.em_step(mixture("tied", 12, reg_covar=0.0), start, X, chunk_size=100)
    jax.effects_barrier()
    assert whole_chunks
    assert_close(stepped, sklearn_steps(start, X, "tied", 1), 1e-4)

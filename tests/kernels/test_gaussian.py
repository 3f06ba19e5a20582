"""One suite for every path: the feature and centred forms, in XLA and as Mosaic kernels."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import jaxem
from bench import reference, workloads
from jaxem.kernels import gaussian, mosaic
from tests.support import (
    KEY,
    TEXTBOOK,
    assert_close,
    blobs,
    matrices,
    mixture,
    scipy_log_joint,
    sklearn_steps,
    start_near,
)

FORMS = {"feature": 1.0, "centred": 300.0}  # The distance between clusters decides which form is accurate.
PATHS = ["xla", "interpreted", pytest.param("mosaic", marks=pytest.mark.gpu)]


@pytest.fixture(params=PATHS)
def implementation(request):
    if request.param == "interpreted" and jax.__version_info__ < (0, 12, 2):
        pytest.skip("the Mosaic GPU interpreter needs jax 0.12.2 for these kernels")
    with mosaic.interpreted() if request.param == "interpreted" else contextlib.nullcontext():
        yield "xla" if request.param == "xla" else "mosaic"


@pytest.fixture
def forms_taken(monkeypatch):
    """Lets small data take either form, and records which ones run."""
    taken = set()

    def spy(name):
        original = getattr(gaussian, f"_{name}_moments")

        def recorded(*args):
            jax.debug.callback(lambda: taken.add(name))
            return original(*args)

        return recorded

    monkeypatch.setattr(gaussian, "_SMALL_PASS", 0)
    for name in FORMS:
        monkeypatch.setattr(gaussian, f"_{name}_moments", spy(name))
    jax.clear_caches()
    yield taken
    jax.clear_caches()


@pytest.mark.parametrize("covariance", ["full", "tied", "diag"])
def test_a_weighted_step_is_accurate_in_the_form_that_suits_the_data(implementation, covariance, forms_taken):
    counts = np.random.default_rng(0).integers(3, size=203)
    for form, spread in FORMS.items():
        X, _, centres = blobs(len(counts), 5, 3, spread)
        start = start_near(centres, covariance)
        forms_taken.clear()
        found, bound = jaxem.em_step(
            mixture(covariance), start, X, counts, chunk_size=128, implementation=implementation
        )
        jax.effects_barrier()
        assert forms_taken == {form}
        X = np.repeat(X, counts, axis=0)
        expected = sklearn_steps(start, X, covariance, 1)
        assert abs(bound - logsumexp(scipy_log_joint(start, X, covariance), 1).sum()) < 1e-4 * len(X)
        assert reference.covariance_error(matrices(found, covariance), matrices(expected, covariance), "full") < 1e-4
        assert_close((found.weights, found.components.means), (expected.weights, expected.components.means), 1e-4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_vmapped_restarts_take_one_form_and_match_single_runs(form, forms_taken):
    X, _, centres = blobs(500, 5, 3, FORMS[form])
    start = start_near(centres)

    def init(key):
        means = start.components.means + 0.3 * jax.random.normal(key, centres.shape)
        return start._replace(components=start.components._replace(means=means))

    result = jaxem.fit(mixture(), X, key=KEY, init=init, n_init=5, max_iter=2, **TEXTBOOK)
    jax.effects_barrier()
    assert forms_taken == {form}
    for index, bound in enumerate(result.restarts.lower_bound):
        alone = sklearn_steps(init(jax.random.fold_in(KEY, index)), X, "full", 2)
        assert bound == pytest.approx(logsumexp(scipy_log_joint(alone, X), 1).sum(), abs=1e-4 * len(X))


@pytest.mark.parametrize("covariance", ["full", "tied", "spherical"])
@pytest.mark.slow
def test_large_data_matches_in_float64_and_scores_in_either_form(covariance, float64):
    for spread in FORMS.values():
        X, _, centres = blobs(100_003, 6, 4, spread * 3)
        model, start = mixture(covariance, 4), start_near(centres, covariance)
        expected = sklearn_steps(start, X, covariance, 1)
        assert_close(jaxem.em_step(model, start, X)[0], expected, 1e-9)
        assert_close(model.log_prob(expected, X), logsumexp(scipy_log_joint(expected, X, covariance), 1), 1e-9)


@pytest.mark.parametrize("name", ["narrow", "wide", "diag", "tied", "digits", "pixels", "apart-diag", "apart-tied"])
@pytest.mark.parametrize(
    ("rows", "path"),
    [(20_000, "auto"), *(pytest.param(None, path, marks=pytest.mark.gpu) for path in ("xla", "mosaic"))],
)
@pytest.mark.slow
def test_the_benchmark_workloads_keep_the_error_limits(name, rows, path):
    workload = workloads.WORKLOADS[name]
    X, start = workloads.make(workload, rows or workload.gpu_rows)
    log_likelihood, expected = reference.em_step(X, start, workload.covariance, workload.reg_covar)
    model = mixture(workload.covariance, workload.components, reg_covar=workload.reg_covar or None)
    params = jaxem.MixtureParams(start.weights, jaxem.GaussianParams(*start[1:]))
    found, bound = jaxem.em_step(model, params, X, implementation=path)
    assert bound / len(X) == pytest.approx(log_likelihood, abs=1e-4)
    assert reference.covariance_error(found.components.covariances, expected.covariances, workload.covariance) < 1e-4


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")
@pytest.mark.parametrize("covariance", ["full", "tied", "diag"])
@pytest.mark.slow
def test_a_whole_fit_lowers_for_cuda_with_both_kernels(covariance):
    def job(x):
        return jaxem.fit(mixture(covariance, 7), x, key=KEY, implementation="mosaic")

    with mosaic.without_card():
        traced = jax.jit(job).trace(jax.ShapeDtypeStruct((1_000_003, 13), jnp.float32))
        assert traced.lower(lowering_platforms=("cuda",)).as_text().count("mosaic_gpu") >= 2


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a machine without a GPU")
def test_insisting_on_a_kernel_that_cannot_run_raises():
    with pytest.raises(ValueError, match=r'"mosaic" cannot run here'):
        jaxem.fit(mixture(), blobs()[0], key=KEY, implementation="mosaic")

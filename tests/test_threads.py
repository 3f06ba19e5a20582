"""On a CPU, each thread gets rows or restarts of its own. The number of threads must change nothing."""

import subprocess
import sys
import threading
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from sklearn import mixture

import jaxem
from jaxem import threads
from jaxem.data.convert import as_arrays
from jaxem.data.parts import Parts, windows, worth_threads
from jaxem.data.placement import Placement, place
from jaxem.data.shards import compute
from jaxem.models import scoring

KEY, ROWS = jax.random.key(0), 200_003
MODEL = jaxem.Mixture(jaxem.Gaussian("diag", reg_covar=0.0), 2)
START = jaxem.MixtureParams(np.array([0.5, 0.5]), jaxem.GaussianParams(np.array([[0.5, 0], [2, 3]]), np.ones((2, 2))))
TEXTBOOK = {"tol": 0, "accelerate": False, "max_iter": 3}
# Sorted by cluster, so a part that was lost or counted twice would show in the weights.
X = (np.random.default_rng(0).normal(size=(ROWS, 2)) + 3 * (np.arange(ROWS) > 60_000)[:, None]).astype(np.float32)


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("only a CPU uses threads")
    monkeypatch.setattr(threads, "CORES", 3)


@pytest.mark.parametrize(("n_rows", "n_parts"), [(64, 1), (128, 2), (1000, 3), (100_003, 16)])
def test_each_row_belongs_to_one_part(n_rows, n_parts):
    rows, places = np.arange(n_rows), windows(n_rows, n_parts)
    assert np.array_equal(np.concatenate([rows[window][:own] for window, own in places]), rows)
    assert len({len(rows[window]) for window, _ in places}) == 1


def test_large_parameters_take_fewer_threads():
    assert [worth_threads(10**6, 1 << 17, 16, width) for width in (1, 8)] == [16, 12]
    assert worth_threads(10**6, 1000, 16, 8) == 16 and worth_threads(10**6, 1 << 20, 16) == 1


def test_the_parts_are_not_copies():
    data = jax.device_put(X)
    parts = Parts(place(as_arrays(data), Placement()))._parts
    assert len(parts) == 3 and all(np.shares_memory(np.asarray(part.data), np.asarray(data)) for part in parts)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("form", ["array", "stream", "weighted"])
def test_the_steps_are_those_of_scikit_learn(form):
    counts = np.random.default_rng(1).integers(0, 3, ROWS) * (np.arange(ROWS) < 130_000) if form == "weighted" else 1
    data = jaxem.Stream(lambda: iter(np.array_split(X, 5))) if form == "stream" else X
    if form == "weighted":
        result = jaxem.fit(MODEL, np.where(counts[:, None], X, np.nan), sample_weight=counts, init=START, **TEXTBOOK)
    else:
        result = jaxem.fit(MODEL, data, init=START, **TEXTBOOK)
    given = {"weights_init": START.weights, "means_init": START.components.means, "precisions_init": np.ones((2, 2))}
    peer = mixture.GaussianMixture(
        2, covariance_type="diag", reg_covar=0, tol=0, max_iter=3, init_params="random", **given
    )
    peer.fit(repeated := np.repeat(X.astype(float), counts, axis=0))
    expected = jaxem.MixtureParams(peer.weights_, jaxem.GaussianParams(peer.means_, peer.covariances_))
    chex.assert_trees_all_close(result.params, expected, atol=5e-6)
    if form == "array":
        params = START
        for _ in range(3):
            params, bound = jaxem.em_step(MODEL, params, X)
        chex.assert_trees_all_close((params, bound / ROWS), (expected, peer.lower_bound_), atol=5e-6)
    np.testing.assert_allclose(result.history / len(repeated), peer.lower_bounds_, rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (jaxem.Mixture(jaxem.Gaussian("diag"), 2), {"n_init": 7, "race": jaxem.Race(2, 3)}),
        pytest.param(jaxem.HMM(jaxem.Gaussian("diag"), 2), {"n_init": 5}, marks=pytest.mark.slow),
    ],
)
def test_restarts_go_as_in_the_compiled_loop(model, options):
    def fit(x):
        return jaxem.fit(model, x, key=KEY, **TEXTBOOK | options)

    found, again, expected = fit(X), fit(X), jax.jit(fit)(X)
    chex.assert_trees_all_equal(found, again)
    chex.assert_trees_all_equal(found.restarts[1:], expected.restarts[1:])
    np.testing.assert_allclose(found.histories, expected.histories, rtol=2e-6)


def test_a_second_fit_compiles_nothing():
    jaxem.fit(MODEL, X, init=START)
    programs = compute.n_compiled()
    jaxem.fit(MODEL, X[::-1], init=START, tol=1e-4)
    assert compute.n_compiled() == programs


@dataclass(frozen=True)
class Noise:
    """Its statistic is the sum of a normal draw for each row."""

    stochastic = True

    def init(self, key, data, sample_weight):
        return jnp.zeros(())

    def e_step(self, params, data, sample_weight, key):
        return (sample_weight * data) @ jax.random.normal(key, data.shape), jnp.zeros(())

    def m_step(self, params, stats):
        return stats


def test_each_part_draws_its_own_noise():
    step = windows(ROWS, 3)[0][1]
    signs = np.zeros(ROWS, np.float32)
    signs[:step], signs[step : 2 * step] = 1, -1
    assert abs(jaxem.fit(Noise(), signs, key=KEY, n_init=1, **TEXTBOOK).params) > 1


def test_threads_keep_the_precision_and_pass_on_errors(float64):
    found = list(threads.each(lambda _: (jnp.zeros(1), threading.get_ident()), range(4), 3))
    assert all(zeros.dtype == np.float64 and thread != threading.get_ident() for zeros, thread in found)
    with pytest.raises(ZeroDivisionError):
        list(threads.each(lambda number: 1 / number, range(4), 3))


def test_threads_take_the_settings_of_their_caller():
    def draw(_):
        return jax.random.normal(KEY, (5,))

    with jax.threefry_partitionable(False):
        np.testing.assert_array_equal(list(threads.each(draw, range(2), 2)), [draw(0)] * 2)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        list(threads.each(jnp.log, [-1.0, -2.0], 2))


def test_no_more_calls_are_begun_than_were_asked_for():
    assert len({int(thread) for thread in threads.each(lambda _: threading.get_ident(), range(500), 2)}) <= 2
    begun = []
    results = threads.each(begun.append, range(9), 1)
    assert begun == [0]
    next(results)
    assert begun == [0, 1]


def test_a_worker_can_use_threads_itself():
    assert list(threads.each(lambda n: sum(threads.each(abs, range(n), 2)), range(2, 6), 2)) == [1, 3, 6, 10]


def test_threads_outlive_the_main_one():
    late = "threading.main_thread().join() or print(sum(threads.each(abs, range(4), 2)))"
    script = f"import threading; from jaxem import threads; threading.Thread(target=lambda: {late}).start()"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "6\n"


def test_rows_on_another_device_stay_there():
    device = jax.devices()[-1]
    x = jax.device_put(X, device)
    assert MODEL.log_prob(START, x).devices() == jaxem.e_step(MODEL, START, x)[1].devices() == {device}
    assert MODEL.log_prob(jax.device_put(START, device), X).devices() == {device}
    with jax.default_device(device):
        assert MODEL.log_prob(START, jax.device_put(X, jax.devices()[0])).devices() == {jax.devices()[0]}


@dataclass(frozen=True)
class Median:
    """Its E step does not add over rows."""

    def init(self, key, data, sample_weight):
        return jnp.zeros(())

    def e_step(self, params, data, sample_weight):
        return jnp.median(data), -jnp.ones(())

    def m_step(self, params, stats):
        return stats


def test_one_chunk_keeps_the_rows_whole():
    x = X[:, 0]
    assert jaxem.em_step(Median(), 0.0, x, chunk_size=ROWS)[0] == np.median(x)
    assert jaxem.fit(Median(), x, key=KEY, n_init=2, chunk_size=ROWS, **TEXTBOOK).params == np.median(x)


@pytest.mark.parametrize("n_rows", [1, 63, 65, 70_001, ROWS])
def test_scores_of_any_length(n_rows):
    x = X[-n_rows:]
    joint = stats.norm.logpdf(x[:, None].astype(float), START.components.means).sum(2) + np.log(0.5)
    np.testing.assert_allclose(MODEL.log_prob(START, x), special.logsumexp(joint, axis=1), rtol=2e-6)
    with pytest.raises(ValueError, match=f"row {n_rows - 1}, column 1"):
        MODEL.log_prob(START, np.vstack([x[:-1], [0, np.nan]]))


def test_similar_lengths_are_scored_by_one_program():
    MODEL.predict(START, X[:1000])
    programs = scoring._score.n_compiled()
    assert [len(MODEL.predict(START, X[:n])) for n in (970, 1001, 1024)] == [970, 1001, 1024]
    assert scoring._score.n_compiled() == programs

from dataclasses import dataclass

import jax
import numpy as np
import pytest

import jaxem
from jaxem import Status
from jaxem.engine import schedule
from tests.support import KEY, LINKAGE_COUNTS, TEXTBOOK, Linkage, assert_close, blobs, mixture, scipy_log_likelihood

NOISE = np.random.default_rng(0).normal(size=(500, 2)).astype(np.float32)


def test_everything_comes_from_the_winner():
    result = jaxem.fit(mixture("tied", 5), NOISE, key=KEY, n_init=10)
    bounds, statuses, passes = result.restarts
    winner = np.argmax(bounds)
    assert np.ptp(bounds) > 0.1
    assert (result.lower_bound, result.status, result.n_iter) == (bounds[winner], statuses[winner], passes[winner])
    assert result.history[result.n_iter - 1] == result.lower_bound
    assert result.log_likelihood == pytest.approx(scipy_log_likelihood(result.params, NOISE, "tied"), 1e-6)


@pytest.mark.slow
def test_groups_and_the_number_of_restarts_change_no_restart(monkeypatch):
    def run(n_init):
        return jaxem.fit(mixture("diag", 4), NOISE, key=KEY, n_init=n_init, max_iter=5, **TEXTBOOK)

    together, fewer = run(7), run(3)
    assert len(np.unique(together.restarts.lower_bound)) == 7
    assert_close(fewer.restarts.lower_bound, together.restarts.lower_bound[:3], 1e-6)

    for backend in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(schedule, backend, schedule.CPU._replace(state_bytes=1500))
    jax.clear_caches()
    assert 1 < schedule.schedule(7, 500, 80, 400)[0] < 7
    assert_close(run(7), together, 1e-5)
    jax.clear_caches()


def test_a_finished_restart_stops_costing(monkeypatch):
    scored = []

    @dataclass(frozen=True)
    class Counted(Linkage):
        def m_step(self, theta, stats):
            jax.debug.callback(scored.append, theta)
            return theta + 0.01 * (theta < 0.6)

    monkeypatch.setattr("jaxem.engine.plan.schedule", lambda n_init, *_: (n_init, (4, 1)))
    starts = {"key": KEY, "n_init": 16}
    result = jaxem.fit(Counted(), np.arange(4), sample_weight=LINKAGE_COUNTS, **starts)
    jax.effects_barrier()
    assert result.restarts.n_iter.sum() <= len(scored) < 1.2 * result.restarts.n_iter.sum()
    assert len(scored) < 0.5 * 16 * result.restarts.n_iter.max()


@pytest.mark.slow
def test_a_race_finishes_only_the_best_few():
    X, model = blobs(2000, 2, 6, spread=2.0)[0], mixture(k=6)
    full = jaxem.fit(model, X, key=KEY, n_init=16)
    raced = jaxem.fit(model, X, key=KEY, n_init=16, race=jaxem.Race(passes=15, survivors=3))
    dropped = np.asarray(raced.restarts.status == Status.DROPPED)
    assert dropped.sum() >= 10 and (raced.restarts.n_iter[dropped] == 15).all()
    assert raced.converged
    assert raced.restarts.n_iter.sum() < 0.5 * full.restarts.n_iter.sum()
    assert raced.lower_bound > raced.restarts.lower_bound[dropped].max()
    assert_close(raced.restarts.lower_bound[~dropped], full.restarts.lower_bound[~dropped], 1e-5)


@pytest.mark.slow
def test_on_large_data_a_hopeless_restart_is_given_up_and_the_winner_is_the_same():
    X, model = blobs(50_000, 3, 5, spread=12.0)[0], mixture("tied", 5)
    quick, full = (jaxem.fit(model, X, key=KEY, n_init=8, race=race) for race in ("auto", None))
    assert (quick.restarts.status == Status.DROPPED).any() and not (full.restarts.status == Status.DROPPED).any()
    assert quick.restarts.n_iter.sum() < full.restarts.n_iter.sum()
    assert_close(quick.params, full.params, 1e-5)


@pytest.mark.slow
def test_the_first_of_equal_fits_wins_though_its_bound_cancels():
    X, model = blobs(50_000, 3, 5, spread=12.0)[0], mixture("tied", 5)
    first, best = (jaxem.fit(model, X, key=KEY, n_init=n_init) for n_init in (1, 8))
    assert_close(best.params, first.params, 1e-5)
    assert best.lower_bound == best.restarts.lower_bound.max()

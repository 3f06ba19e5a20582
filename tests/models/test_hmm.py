import jax
import numpy as np
import pytest
from hmmlearn.hmm import GaussianHMM

import jaxem
from jaxem import Status
from tests.families.cases import CASES
from tests.support import KEY, TEXTBOOK, assert_close

RING = 0.9 * np.eye(6) + 0.1 * np.roll(np.eye(6), 1, axis=1)
CHAINS = {
    "dense": np.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0.3, 0.3, 0.4]]),
    "ring": RING,
    "one way": np.array([[0.9995, 0.0005, 0], [0, 0.9995, 0.0005], [0, 0, 1]]),
    "cycle": np.roll(np.eye(3), 1, axis=1),
}


def chain(transition, gap=1.5):
    k = len(transition)
    emissions = jaxem.GaussianParams(gap * np.arange(k)[:, None], np.ones((k, 1)))
    return jaxem.HMM(jaxem.Gaussian("diag"), k), jaxem.HMMParams(
        np.arange(k, 0, -1) / (k * (k + 1) / 2), transition, emissions
    )


def peer(params):
    other = GaussianHMM(len(params.initial), init_params="", n_iter=1, covars_prior=0, min_covar=0, random_state=0)
    other.startprob_, other.transmat_, (other.means_, other.covars_) = params
    return other


def sequences(params, lengths):
    return [peer(params).sample(n, random_state=seed)[0].astype(np.float32) for seed, n in enumerate(lengths)]


@pytest.mark.parametrize(
    ("name", "lengths"),
    [
        ("dense", [1, 7, 200]),
        ("dense", [4000, 1, 3, 996]),
        ("one way", [5000]),
        ("cycle", [4999, 1]),
        pytest.param("ring", [50] * 100, marks=pytest.mark.slow),
    ],
)
def test_a_step_and_the_scores_are_hmmlearns(name, lengths):
    compare_with_hmmlearn(name, lengths)


def compare_with_hmmlearn(name, lengths):
    model, params = chain(CHAINS[name], gap=0.1 if name == "cycle" else 1.5)
    data, other = sequences(params, lengths), peer(params)
    flat = np.concatenate(data).astype(float)
    assert_close(np.concatenate(model.posterior(params, data)), other.predict_proba(flat, lengths), 1e-4)
    assert (np.concatenate(model.predict(params, data)) == other.predict(flat, lengths)).all()
    assert_close(model.log_prob(params, data), np.array([other.score(x.astype(float)) for x in data]), 2e-6)
    stepped, bound = jaxem.em_step(model, params, data)
    other.fit(flat, lengths)
    assert bound == pytest.approx(other.monitor_.history[0], 2e-6)
    assert_close(stepped, (other.startprob_, other.transmat_, other.means_, other.covars_[:, 0]), 1e-4)
    assert (np.asarray(stepped.transition)[params.transition == 0] == 0).all()


@pytest.mark.slow
def test_statistics_add_over_sequences_weights_shards_and_batches(small_blocks):
    model, params = chain(CHAINS["dense"])
    data = sequences(params, [1, 7, 200, 9000])
    alone = [jaxem.e_step(model, params, x) for x in data]
    assert_close(jaxem.e_step(model, params, data[:3]), jax.tree.map(lambda *parts: sum(parts), *alone[:3]), 1e-5)
    expected = jax.tree.map(lambda a, b, c, d: 2 * a + 3 * c + d / 2, *alone)
    data[1], weights = np.full((7, 1), np.nan), [2, 0, 3, 0.5]
    mesh = jax.make_mesh((8,), ("rows",), devices=jax.devices("cpu"))
    assert_close(jaxem.e_step(model, params, data, weights, mesh=mesh), expected, 2e-4)
    stream = jaxem.Stream(lambda: [(data[:3], weights[:3]), (data[3], weights[3:])], weighted=True)
    assert_close(jaxem.e_step(model, params, stream), expected, 2e-4)
    stream = jaxem.Stream(lambda: [data[2:], data[0]])
    assert_close(model.log_prob(params, stream), np.array([alone[i][1] for i in (2, 3, 0)]), 1e-5)


def test_a_last_outlier_and_an_unused_state_leave_valid_transitions():
    x = np.append(np.random.default_rng(0).normal(size=99), 1000)
    model, params = chain(np.full((3, 3), 1 / 3), gap=1000)
    result = jaxem.fit(
        model, x, init=params._replace(components=params.components._replace(means=[[0], [990], [-1e5]]))
    )
    assert_close(result.params.transition.sum(1), np.ones(3), 1e-6)
    assert_close(result.params.components.means[1:, 0], np.array([1000, -1e5]), 1e-6)
    assert result.health.empty.tolist() == [False, False, True] and "Empty: component 2" in result.message
    assert result.status == Status.COLLAPSED and np.isfinite(result.log_likelihood)


@pytest.mark.slow
def test_a_ring_of_a_million_steps_is_recovered_with_its_zeros():
    model, params = chain(RING, gap=20)
    x, states = model.sample(params, KEY, 1_000_000)
    x = x.at[500_000].add(70)  # Only a state that the ring cannot reach explains this step.
    posterior = np.asarray(model.posterior(params, x))
    assert np.isfinite(posterior).all() and (posterior.argmax(1) != states).sum() < 10
    assert model.log_prob(params, x) == pytest.approx(peer(params).score(np.asarray(x, float)), 1e-6)
    result = jaxem.fit(model, x, init=params, max_iter=3)
    assert (result.params.transition[RING == 0] == 0).all()
    assert_close(result.params.transition, RING, 3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["categorical", "missing, full"])
def test_the_contract_and_a_fit_from_its_own_starts(name):
    model = jaxem.HMM(CASES[name].family, 2)
    params = jaxem.HMMParams(np.array([0.5, 0.5]), np.array([[0.9, 0.1], [0.2, 0.8]]), CASES[name].components)
    x = np.array(model.sample(params, KEY, 600)[0], np.float32)
    x[::7, 1] = x[5] = np.nan
    jaxem.testing.check_model(model, np.split(x, [1, 100, 150]))
    result = jaxem.fit(model, x, key=KEY)
    assert result.converged and 0 < result.log_likelihood - model.log_prob(params, x) < 25


@pytest.mark.slow
def test_priors_fixed_transitions_and_gradients():
    model, params = chain(CHAINS["dense"])
    (x,) = sequences(params, [60])
    stats, _ = jaxem.e_step(model, params, x)
    sticky = jaxem.HMM(model.family, 3, prior=jaxem.Prior(jaxem.Dirichlet(1 + 5 * np.eye(3)), None))
    counts = stats.pairs + 5 * np.eye(3)
    assert_close(jaxem.em_step(sticky, params, x)[0].transition, counts / counts.sum(1, keepdims=True), 1e-5)
    held = jaxem.HMM(model.family, 3, fixed=("initial", "transition"))
    assert_close(jaxem.em_step(held, params, x)[0][:2], params[:2], 1e-7)
    assert held.n_parameters(params) == 6
    slope = jax.grad(lambda x: model.log_prob(params, x))(x)
    assert_close(slope, model.posterior(params, x) @ params.components.means - x, 1e-4)


def test_bad_sequences_are_named():
    model, params = chain(CHAINS["dense"])
    data = sequences(params, [1, 7, 200])
    for words, bad in {
        "sequence 2, row 5, column 0": [*data[:2], np.where(np.arange(200)[:, None] == 5, np.nan, data[2])],
        "In sequence 1: The width changes": [data[0], np.ones((4, 2))],
        "In sequence 1: It is empty": [data[0], data[1][:0]],
    }.items():
        with pytest.raises(ValueError, match=words):
            model.log_prob(params, bad)
    with pytest.raises(ValueError, match="one entry per sequence"):
        jaxem.fit(model, data, sample_weight=np.ones(208), key=KEY)


def test_extrapolation_makes_no_zero_that_em_could_not_leave():
    model, truth = chain(CHAINS["ring"], gap=1.0)
    data, start = sequences(truth, [2000]), truth._replace(transition=0.5 * RING + 0.5 / 6)
    assert (jaxem.fit(model, data, init=start, max_iter=25).params.transition > 0).all()


@pytest.mark.slow
def test_restarts_that_would_not_fit_side_by_side_run_in_turn(monkeypatch):
    model, truth = chain(CHAINS["dense"])
    x = model.sample(truth, KEY, 30_001)[0]  # Long enough for the passes to hold more than a start does.

    def memory_and_bounds():
        jax.clear_caches()
        program = jax.jit(lambda x: jaxem.fit(model, x, key=KEY, n_init=8, max_iter=2, **TEXTBOOK)).lower(x).compile()
        return program.memory_analysis().temp_size_in_bytes, program(x).restarts.lower_bound

    together, expected = memory_and_bounds()
    monkeypatch.setattr("jaxem.engine.plan.capacity", lambda: 2 * model.held_bytes(len(x)))
    in_turn, found = memory_and_bounds()
    assert in_turn < together / 4
    assert_close(found, expected, 1e-5)


@pytest.mark.slow
def test_a_prior_leaves_the_zeros_of_a_structured_chain():
    """The states are plain to see, so each probability is its count plus one over the total."""
    x = np.repeat([0.0, 100.0], 24) + np.random.default_rng(0).normal(size=48)
    start = jaxem.HMMParams([1, 0], [[0.5, 0.5], [0, 1]], jaxem.GaussianParams([[0.0], [100.0]], [[1.0], [1.0]]))
    result = jaxem.fit(
        jaxem.HMM(jaxem.Gaussian("diag"), 2, prior=jaxem.Prior(jaxem.Dirichlet(2.0), None)), x, init=start
    )
    assert result.converged and result.params.initial.tolist() == [1, 0]
    np.testing.assert_allclose(result.params.transition, [[24 / 26, 2 / 26], [0, 1]], rtol=1e-5)
    assert result.lower_bound - result.log_likelihood == pytest.approx(np.log(6 * 24 / 26 * 2 / 26), abs=1e-4)

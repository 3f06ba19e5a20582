import jax
import numpy as np
import optax
import pytest

import jaxem
from tests.support import (
    KEY,
    assert_close,
    assert_same_bits,
    blobs,
    mixture,
    scipy_log_likelihood,
    sklearn_steps,
    start_near,
    stream_of,
)

X, LABELS, CENTRES = blobs(60_000, spread=2.0)
MODEL, START = mixture(), start_near(CENTRES)


@pytest.mark.parametrize("covariance", ["full", "tied", "diag"])
def test_averaged_statistics_follow_the_moving_means(covariance):
    """With one component and γ = 1/t, the result is the mean and covariance of all rows so far."""
    em = jaxem.OnlineEM(mixture(covariance, 1), lambda step: 1 / (step + 1))
    start, x = start_near(CENTRES[:1] + 100, covariance), X[np.argsort(LABELS[:900])] + 100
    state, _ = jax.lax.scan(lambda s, batch: (em.update(s, batch), None), em.init(start, x), x.reshape(9, 100, 3))
    assert_close(state.params, sklearn_steps(start, x, covariance, 1), 1e-4)


def test_a_rate_of_one_is_batch_em_and_a_bad_batch_changes_nothing():
    em, x = jaxem.OnlineEM(MODEL, optax.constant_schedule(1.0)), X[:500]
    state = em.update(em.update(em.init(START, x), x), x)
    assert_close(state.params, sklearn_steps(START, x, "full", 2), 1e-5)
    bad = np.where(np.arange(500)[:, None] == 3, np.nan, x)
    assert_same_bits(jax.jit(em.update)(state, bad), state)
    with pytest.raises(ValueError, match="row 3, column 0"):
        em.update(state, bad)


@pytest.mark.slow
def test_two_passes_come_close_to_the_batch_optimum():
    passes = []
    stream = jaxem.Stream(lambda: passes.append(None) or stream_of(X).make_batches())
    state = jaxem.fit_online(MODEL, stream, key=KEY, batch_size=256)
    best = sklearn_steps(state.params, X, "full", 100, tol=1e-7)
    assert len(passes) == 2
    assert scipy_log_likelihood(best, X) - scipy_log_likelihood(state.params, X) < 1e-3 * len(X)


def test_sorted_rows_and_bad_ones_are_refused():
    for order in (np.argsort(LABELS), np.argsort((LABELS == 0) & (np.arange(len(X)) % 3 == 0), stable=True)):
        with pytest.raises(ValueError, match="random order"):
            jaxem.fit_online(MODEL, X[order], key=KEY, batch_size=256)
    for row, place in ((705, "batch 3: .* row 4,"), (50_734, "batch 5: .* row 45000,")):
        with pytest.raises(ValueError, match=place):
            bad = np.where(np.arange(len(X))[:, None] == row, np.nan, X)
            jaxem.fit_online(MODEL, stream_of(bad), key=KEY, batch_size=256)


def test_a_few_rows_with_weight_are_not_taken_for_sorted_ones():
    weights = (np.random.default_rng(0).random(len(X)) < 0.1).astype(np.float32)
    found = jaxem.fit_online(MODEL, X, init=START, sample_weight=weights, batch_size=256).params
    used = X[weights > 0]
    best = scipy_log_likelihood(sklearn_steps(START, used, "full", 50), used, "full")
    assert scipy_log_likelihood(found, used, "full") > best - 0.02 * len(used)


def test_the_gap_between_two_rows_is_not_taken_for_a_grid():
    x, em = np.random.default_rng(0).normal(np.tile([0, 100], 250)), jaxem.OnlineEM(mixture("diag", 2))
    state = em.update(em.init(start_near(np.array([[0.0], [100]]), "diag"), x[:2]), x)
    assert_close(state.params.components.covariances[:, 0], x.reshape(-1, 2).var(0), 1e-4)


@pytest.mark.slow
def test_a_few_labels_at_the_end_number_the_components():
    for order in (np.array([0, 1, 2]), np.array([2, 0, 1])):
        labels = np.where(np.arange(len(X)) >= len(X) - 60, order[LABELS], -1)
        state = jaxem.fit_online(MODEL, jaxem.Labelled(X, labels), key=KEY, batch_size=1024)
        np.testing.assert_allclose(state.params.components.means[order], CENTRES, atol=0.1)


@pytest.mark.slow
def test_leading_rows_without_weight_are_passed_over():
    weights, options = 1.0 * (np.arange(len(X)) >= 20_000), {"key": KEY, "batch_size": 1024}
    state = jaxem.fit_online(MODEL, np.where(weights[:, None], X, np.nan), sample_weight=weights, **options)
    np.testing.assert_allclose(np.sort(state.params.components.means, 0), np.sort(CENTRES, 0), atol=0.1)
    with pytest.raises(ValueError, match="all zero"):
        jaxem.fit_online(MODEL, X, sample_weight=0 * weights, **options)


@pytest.mark.slow
def test_reading_ahead_for_a_class_does_not_disturb_a_stream_with_one_cursor():
    labels, cursor = np.where((np.arange(len(X)) % 50 == 0) & (LABELS < 2), LABELS, -1), []

    def batches():
        cursor[:] = np.split(np.arange(len(X)), 60)
        while cursor:
            rows = cursor.pop()
            yield jaxem.Labelled(X[rows], labels[rows])

    state = jaxem.fit_online(MODEL, jaxem.Stream(batches), key=KEY, batch_size=1024)
    np.testing.assert_allclose(state.params.components.means, CENTRES, atol=0.1)


@pytest.mark.parametrize(("schedule", "size"), [(None, 1), (optax.constant_schedule(0.01), 32)])
def test_small_batches_keep_a_good_start(schedule, size):
    rng, centres = np.random.default_rng(0), 10.0 * np.argwhere(np.ones((4, 2)))
    x, em = np.float32(rng.normal(centres[rng.integers(8, size=12_800)])), jaxem.OnlineEM(mixture(k=8), schedule)
    state = em.init(start_near(centres), x)
    state, _ = jax.lax.scan(lambda s, batch: (em.update(s, batch), None), state, x.reshape(-1, size, 2))
    np.testing.assert_allclose(state.params.weights, 1 / 8, atol=0.05)
    np.testing.assert_allclose(state.params.components.means, centres, atol=0.4)


def test_padding_is_not_counted_in_a_small_batch_and_heavy_rows_are():
    rng, em = np.random.default_rng(0), jaxem.OnlineEM(mixture("diag", 2))
    sides = rng.random(20_000) < 0.5
    x, weights = np.float32(rng.normal(10 * sides))[:, None], np.float32(1 + 3 * sides)[:, None]

    def run(*batches):
        state = em.init(start_near(np.array([[0.0], [10]]), "diag"), x)
        return jax.lax.scan(lambda s, batch: (em.update(s, *batch), None), state, batches)[0].params

    params = run(x, weights)
    np.testing.assert_allclose(params.weights, [0.2, 0.8], atol=0.05)
    assert_close(run(*(np.pad(a, ((0, 0), (0, 127))) for a in (x, weights))), params, 1e-4)


def test_what_the_first_batch_lacks_is_not_ruled_out_but_a_given_zero_stays():
    family = jaxem.Product((jaxem.Gaussian("diag"), jaxem.Bernoulli(), jaxem.Poisson()), ([0], [1], [2]))
    normal = jaxem.GaussianParams([[0.0], [30.0]], [[1.0], [1.0]])
    components = normal, jaxem.BernoulliParams([[0.5], [0.5]]), jaxem.PoissonParams([[1.0], [1.0]])
    rng, late = np.random.default_rng(0), np.arange(100) >= 50
    em, start = jaxem.OnlineEM(jaxem.HMM(family, 2)), jaxem.HMMParams([0.5, 0.5], [[0.5, 0.5], [0, 1]], components)
    first = np.column_stack([rng.normal(30 * late), late, late])
    second = np.column_stack([rng.normal(30, 1, 100), np.zeros((100, 2))])
    third = np.column_stack([rng.normal(30 * late), np.ones((100, 2))])
    state = em.init(start, first)
    for sequence in (first, second, third):
        state = em.update(state, sequence)
    initial, transition, (normal, bernoulli, poisson) = state.params
    assert initial.min() > 0.2 and transition[1, 0] == 0 and state.bound > -30
    assert_close(normal.means, np.array([[0], [30]]), 0.3)  # Three standard errors.
    assert bernoulli.probabilities[0, 0] > 0.5 and poisson.rates[0, 0] > 0.5


@pytest.mark.slow
def test_the_final_check_weighs_a_prior_against_all_rows():
    model = jaxem.Mixture(jaxem.Gaussian("diag"), 2, prior=jaxem.Prior(jaxem.Dirichlet(3001.0), None))
    rng = np.random.default_rng(0)
    far = rng.random(20_000) < 0.2
    found = jaxem.fit_online(model, rng.normal(12 * far), key=KEY, n_init=1, batch_size=256).params
    assert found.weights.min() == pytest.approx((far.sum() + 3000) / 26_000, abs=0.01)


def test_a_rare_component_waits_for_its_rows_even_at_a_constant_rate():
    rng, centres = np.random.default_rng(0), 14 * np.eye(3)
    labels = np.r_[np.zeros(1), rng.choice([1, 2], 499), rng.choice(3, 24_500, p=[0.004, 0.496, 0.5])].astype(int)
    x = np.float32(centres[labels] + rng.normal(size=(len(labels), 3)))
    for schedule in (None, optax.constant_schedule(0.2)):
        em, start = jaxem.OnlineEM(MODEL, schedule), start_near(centres + 1)._replace(weights=[0.004, 0.496, 0.5])
        state = em.init(start, x[:500])
        for batch in x.reshape(-1, 500, 3):
            state = em.update(state, batch)
        weights, (means, covariances) = state.params
        assert 0.001 < weights[0] < 0.01 and np.linalg.eigvalsh(covariances[0]).min() > 0.2
        assert np.linalg.norm(means[0] - centres[0]) < np.linalg.norm(start.components.means[0] - centres[0]) / 2


@pytest.mark.parametrize(("shares", "size"), [([0.5, 0.3, 0.2], 1), ([0.6, 0.38, 0.02], 32)])
def test_a_variational_mixture_keeps_its_components_and_its_spare_one_empty(shares, size):
    rng, centres = np.random.default_rng(0), 8 * np.eye(4, 2, -1)
    x = np.float32(centres[rng.choice(3, (20, 6400), p=shares)] + rng.normal(size=(20, 6400, 2)))
    mass = 2000 * np.append(shares, 0)
    start = jaxem.VariationalParams(
        mass + 0.25, mass + 1, centres, mass + 2, np.ones((4, 2)) + 20 * (mass == 0)[:, None]
    )
    em = jaxem.OnlineEM(jaxem.VariationalMixture(jaxem.Gaussian("diag"), 4, weights="dirichlet"))
    state = em.init(start, x[0])
    run = jax.vmap(lambda batches: jax.lax.scan(lambda s, b: (em.update(s, b), None), state, batches)[0].params.weights)
    found = run(x.reshape(20, -1, size, 2))
    np.testing.assert_allclose(found[:, :3], np.tile(shares, (20, 1)), rtol=0.6)
    assert found[:, 3].max() < 0.005


def test_a_batch_without_weight_leaves_the_gradient_as_it_is():
    em = jaxem.OnlineEM(mixture("diag", 1), lambda step: 1 / (step + 1))
    state = em.init(start_near(CENTRES[:1], "diag"), X[:100])

    def mean(batches, weights):
        end = jax.lax.scan(lambda s, b: (em.update(s, *b), None), state, (batches, weights))[0]
        return end.params.components.means[0, 0]

    weights = np.repeat([[1.0], [0.0], [1.0]], 100, axis=1)
    slopes = jax.grad(mean)(X[:300].reshape(3, 100, 3), weights)
    np.testing.assert_allclose(slopes[..., 0], weights / 200, atol=1e-6)


def test_a_component_on_one_point_keeps_a_positive_definite_matrix():
    rng, em = np.random.default_rng(0), jaxem.OnlineEM(MODEL)
    x = np.float32(np.where(LABELS[:5000, None] == 0, CENTRES[0] + 30.3, X[:5000]))
    state = em.init(start_near(CENTRES + 30 * np.eye(3, 1) + rng.normal(size=(3, 3))), x[:500])
    for batch in x.reshape(-1, 500, 3):
        state = em.update(state, batch)
        assert np.linalg.eigvalsh(np.float64(state.params.components.covariances)).min() > 0


@pytest.mark.slow
def test_pooled_batches_count_for_a_factor_analyser():
    rng, em = (
        np.random.default_rng(0),
        jaxem.OnlineEM(jaxem.Mixture(jaxem.LowRankGaussian(1), 2), lambda t: 1 / (t + 1)),
    )
    centres = np.repeat([[0.0], [30.0]], 3, axis=1)
    x = rng.normal(3 + centres, size=(30, 2, 3))
    state = em.init(
        jaxem.MixtureParams([0.5, 0.5], jaxem.LowRankParams(centres, np.ones((2, 3, 1)), centres * 0 + 1)), x[0]
    )
    for batch in x:
        state = em.update(state, batch)
    assert_close(state.params.components.means, x.mean(0), 1e-2)


def test_a_component_that_starts_in_the_wrong_place_still_moves():
    rng, em = np.random.default_rng(0), jaxem.OnlineEM(jaxem.Mixture(jaxem.Poisson(), 2))
    x = rng.poisson(rng.choice([3, 15], (100, 256)))
    state = em.init(jaxem.MixtureParams([0.5, 0.5], jaxem.PoissonParams([[5.0], [80.0]])), x[0])
    for batch in x:
        state = em.update(state, batch)
    assert_close(state.params.components.rates, np.array([[3], [15]]), 0.05)


def test_a_state_that_the_first_sequence_does_not_visit_is_kept():
    rng, means = np.random.default_rng(0), np.array([[0.0], [5.0], [10.0]])
    em = jaxem.OnlineEM(jaxem.HMM(jaxem.Gaussian("diag"), 3))
    start = jaxem.HMMParams(np.ones(3) / 3, 0.985 * np.eye(3) + 0.005, jaxem.GaussianParams(means, np.ones((3, 1))))
    sequences = rng.normal(means[np.r_[2, 2, rng.integers(3, size=98)].repeat(100)]).reshape(50, 200, 1)
    state = em.init(start, sequences[0])
    for sequence in sequences:
        state = em.update(state, sequence)
    assert_close(state.params.components.means, means, 0.2)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import make_blobs

import jaxem
from jaxem import Status
from tests.support import (
    KEY,
    TEXTBOOK,
    assert_close,
    assert_same_bits,
    blobs,
    compilations,
    equations,
    mixture,
    ordered,
    scipy_log_likelihood,
    sklearn_steps,
    start_near,
)

X, LABELS, CENTRES = blobs()
MODEL = mixture()


def test_the_result_describes_itself():
    result = jaxem.fit(MODEL, X, key=KEY)
    n_iter = int(result.n_iter)
    assert result.status == Status.CONVERGED and result.converged
    assert result.log_likelihood == result.lower_bound == pytest.approx(scipy_log_likelihood(result.params, X), 1e-6)
    assert result.history.shape == (1000,)
    assert np.isfinite(result.history[:n_iter]).all() and np.isnan(result.history[n_iter:]).all()
    assert result.history[n_iter - 1] == result.lower_bound
    assert repr(result).startswith(f"FitResult(CONVERGED after {n_iter} passes") and len(repr(result)) < 200


def test_the_same_key_gives_the_same_bits():
    assert_same_bits(jaxem.fit(MODEL, X, key=KEY), jaxem.fit(MODEL, X.copy(), key=jax.random.key(0)))


def test_a_second_fit_compiles_nothing():
    jaxem.fit(MODEL, X, key=KEY)
    key = jax.random.key(1)
    with compilations() as seen:
        jaxem.fit(mixture(), blobs(seed=1)[0], key=key, tol=1e-3)
        assert not seen
        jax.jit(lambda x: x + 1)(X)
        assert seen


@pytest.mark.parametrize("max_iter", [0, 1])
def test_the_likelihood_is_that_of_the_returned_parameters(max_iter):
    start = start_near(CENTRES)
    result = jaxem.fit(MODEL, X, init=start, max_iter=max_iter)
    assert (result.status, result.n_iter) == (Status.MAX_ITER, max_iter)
    assert "max_iter" in result.message
    assert_close(result.params, sklearn_steps(start, X, "full", 1) if max_iter else start, 1e-5)
    assert result.log_likelihood == pytest.approx(scipy_log_likelihood(result.params, X), 1e-6)


def test_inside_jit_and_vmap_bad_values_become_a_status():
    data, weights = np.stack([X, blobs(seed=1)[0], X, X]), np.ones((4, len(X)), np.float32)
    data[2, 5, 1], weights[3, 9] = np.nan, -1
    batch = jax.jit(jax.vmap(lambda x, w: jaxem.fit(MODEL, x, key=KEY, sample_weight=w)))(data, weights)
    assert batch.status.tolist() == [Status.CONVERGED, Status.CONVERGED, Status.NON_FINITE, Status.INVALID_INPUT]
    assert len(batch.message.splitlines()) == 4 and "batch" in repr(batch)
    for index in range(2):
        member = jax.tree.map(lambda leaf, index=index: leaf[index], batch.params)
        assert_close(ordered(member), ordered(jaxem.fit(MODEL, data[index], key=KEY).params), 1e-3)


def test_init_may_be_a_function_of_a_key():
    def init(key):
        start = start_near(CENTRES)
        return start._replace(components=start.components._replace(means=jax.random.choice(key, X, (3,))))

    result = jaxem.fit(MODEL, X, key=KEY, init=init, n_init=8)
    assert len(np.unique(result.restarts.n_iter)) > 1
    each = [float(jaxem.fit(MODEL, X, init=init(jax.random.fold_in(KEY, i))).log_likelihood) for i in range(8)]
    assert result.log_likelihood == pytest.approx(max(each), abs=0.01)


def test_steps_agree_with_the_model_and_with_fit():
    start = start_near(CENTRES)
    stats, bound = jaxem.e_step(MODEL, start, X, chunk_size=77)
    stepped, same_bound = jaxem.em_step(MODEL, start, X)
    assert bound == pytest.approx(scipy_log_likelihood(start, X), 1e-6)
    assert same_bound == pytest.approx(float(bound), 1e-6)
    assert_close(jax.jit(MODEL.m_step)(start, stats), stepped, 1e-5)
    assert_close(jax.jit(MODEL.e_step)(start, X, np.ones(len(X)))[0], stats, 1e-4)


def test_every_product_states_full_precision():
    """A GPU or TPU would silently round the operands of any other, and a CPU run cannot show that."""
    large = jax.ShapeDtypeStruct((100_000, 6), jnp.float32)
    for covariance in ("full", "tied", "diag"):
        model = mixture(covariance, 5)

        def job(x, model=model):
            params = jaxem.fit(model, x, key=KEY).params
            return model.posterior(params, x), model.sample(params, KEY, 10)

        products = [e for e in equations(jax.make_jaxpr(job)(large).jaxpr) if e.primitive.name == "dot_general"]
        assert len(products) > 10
        assert {e.params["precision"] for e in products} == {(jax.lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"key": None}, ValueError, "needs key"),
        ({"key": 0}, TypeError, "jax.random.key"),
        ({"n_init": 0}, ValueError, "n_init must be at least 1"),
        ({"max_iter": 1.5}, TypeError, "max_iter must be a Python integer"),
        ({"max_iter": 10**9}, ValueError, "limit"),
        ({"tol": -1.0}, ValueError, "tol must be"),
        ({"tol": np.nan}, ValueError, "tol must be"),
        ({"accelerate": "yes"}, ValueError, "accelerate must be"),
        ({"chunk_size": 0}, ValueError, "chunk_size"),
        ({"implementation": "triton"}, ValueError, "implementation must be"),
        ({"mesh": "rows"}, TypeError, "Mesh"),
        ({"race": True}, TypeError, "Race"),
        ({"init": CENTRES}, TypeError, "MixtureParams"),
        ({"init": start_near(CENTRES, "diag")}, ValueError, r"shape \(3, 3, 3\)"),
        ({"init": start_near(CENTRES, variance=-1)}, ValueError, "positive definite"),
        ({"init": start_near(CENTRES * np.nan)}, ValueError, "means must be finite"),
        ({"init": start_near(CENTRES)._replace(weights=np.ones(3))}, ValueError, "add up to 1"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        jaxem.fit(MODEL, X, **{"key": KEY, **arguments})


def test_textbook_steps_go_on_past_convergence():
    result = jaxem.fit(MODEL, X, init=start_near(CENTRES), max_iter=150, **TEXTBOOK)
    assert (result.n_iter, result.status) == (150, Status.MAX_ITER)


def test_rounding_noise_in_many_parameters_does_not_prolong_an_easy_fit():
    data, labels = make_blobs(4000, 16, centers=8, random_state=0)
    result = jaxem.fit(jaxem.Mixture(jaxem.Gaussian(), 8), data, key=KEY, n_init=1)
    assert result.converged and result.n_iter <= 6
    means = np.stack([data[labels == k].mean(0) for k in range(8)])
    assert_close(np.sort(result.params.components.means, 0), np.sort(means, 0), 1e-4)

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxem
from tests.support import KEY, blobs, mixture, normal_init, normal_log_joint, sklearn_steps, start_near

X = blobs(272, 2, 2)[0]


def poisson_log_joint(params, count):
    logit, log_rates = params
    return jax.nn.log_sigmoid(jnp.array([logit, -logit])) + jax.scipy.stats.poisson.logpmf(count, jnp.exp(log_rates))


def test_the_default_reaches_the_optimum_of_the_death_notices(reference):
    case, deaths = reference("death_notices_poisson_k2")
    model = jaxem.DiscreteLatent(poisson_log_joint, lambda key, _: (0.0, jax.random.normal(key, (2,))))
    result = jaxem.fit(model, deaths["deaths"], sample_weight=case["table"]["days"], key=KEY)
    assert result.converged
    assert result.restarts.lower_bound.min() == pytest.approx(case["loglik"], abs=0.05)


def test_the_default_reaches_the_optimum_of_old_faithful(reference):
    case, table = reference("faithful_gmm_full_k2")
    result = jaxem.fit(jaxem.DiscreteLatent(normal_log_joint, normal_init), table, key=KEY, n_init=1, accelerate=False)
    assert result.converged and result.log_likelihood == pytest.approx(case["loglik"], abs=0.05)


@pytest.mark.parametrize("optimizer", [None, optax.adam(1.0)], ids=["default", "adam"])
@pytest.mark.slow
def test_any_optimiser_never_lowers_the_bound_and_reaches_the_closed_form(optimizer):
    model, closed = jaxem.DiscreteLatent(normal_log_joint, normal_init, optimizer), mixture(k=2)
    result, best = jaxem.fit(model, X, key=KEY, n_init=1, accelerate=False), jaxem.fit(closed, X, key=KEY)
    assert result.converged and set(result.params) == {"logits", "means", "roots"}
    assert np.diff(np.asarray(result.history)[: result.n_iter]).min() > -1e-6 * len(X)
    assert result.log_likelihood == pytest.approx(float(best.log_likelihood), abs=0.01)
    np.testing.assert_allclose(model.log_prob(result.params, X), closed.log_prob(best.params, X), atol=0.05)


def test_a_misshapen_log_joint_is_named():
    model = jaxem.DiscreteLatent(lambda params, row: normal_log_joint(params, row).sum(), normal_init)
    with pytest.raises(ValueError, match=r"log_joint must return shape \(K,\) for one row.*not \(\)"):
        jaxem.fit(model, X, key=KEY)


@pytest.mark.slow
def test_the_fit_and_its_gradient_do_not_depend_on_units_or_on_rows_without_weight():
    def log_joint(params, x):
        return jax.nn.log_softmax(params[0]) + jax.scipy.stats.norm.logpdf(x, params[1], jnp.exp(params[2]))

    def init(key, x):
        return jnp.zeros(2), jnp.quantile(x, jnp.array([0.25, 0.75])), jnp.full(2, jnp.log(x.std()))

    x, weights = np.random.default_rng(0).normal(3.0 * (np.arange(900) % 2)), np.arange(900) < 300

    @jax.jit
    @jax.value_and_grad
    def upper_mean(x):
        return jaxem.fit(jaxem.DiscreteLatent(log_joint, init), x, sample_weight=weights, key=KEY, n_init=1).params[1][
            1
        ]

    expected = sklearn_steps(start_near(np.array([[0.0], [3.0]])), x[:300], "full", 500).components.means[1, 0]
    for scale in (1e-4, 1.0, 1e5):
        mean, slope = upper_mean(x * scale)
        assert mean / scale == pytest.approx(expected, abs=0.005)
        assert slope.sum() == pytest.approx(1, abs=0.01)  # Shifting all the data shifts the mean.

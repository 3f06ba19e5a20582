"""E steps that give a variational bound or a Monte Carlo estimate."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxem
from tests.support import KEY, assert_same_bits

# z ~ N(mean, 1/4) and x ~ N(z, 1), so EM closes only a fifth of the distance to the sample mean in each step.
X = np.random.default_rng(0).normal(3, 1.25**0.5, 2000).astype(np.float32)


def log_joint(mean, z, x):
    return jax.scipy.stats.norm.logpdf(z, mean, 0.5) + jax.scipy.stats.norm.logpdf(x, z)


@dataclass(frozen=True)
class Variational:
    """Its q has the right mean, but too small a variance."""

    exact = False

    def init(self, key, data, sample_weight):
        return jnp.zeros(())

    def e_step(self, mean, data, sample_weight):
        z, variance = 0.8 * mean + 0.2 * data, 0.1
        bound = log_joint(mean, z, data) - 2.5 * variance + 0.5 * jnp.log(2 * jnp.pi * jnp.e * variance)
        return (sample_weight @ z, sample_weight.sum()), sample_weight @ bound

    def m_step(self, mean, stats):
        return stats[0] / stats[1]


@dataclass(frozen=True)
class Sampled(Variational):
    stochastic = True

    def e_step(self, mean, data, sample_weight, key):
        z = 0.8 * mean + 0.2 * data + 0.2**0.5 * jax.random.normal(key, data.shape)
        return (sample_weight @ z, sample_weight.sum()), sample_weight @ log_joint(mean, z, data)

    def log_likelihood(self, mean, data, sample_weight):
        return sample_weight @ jax.scipy.stats.norm.logpdf(data, mean, 1.25**0.5)


def test_a_bound_is_never_passed_off_as_a_likelihood():
    result = jaxem.fit(Variational(), X, key=KEY, n_init=1)
    assert result.converged and result.params == pytest.approx(X.mean(), abs=1e-3)
    assert np.isnan(result.log_likelihood) and np.isfinite(result.lower_bound)
    assert "lower_bound=" in repr(result) and "log_likelihood" not in repr(result)


def test_a_monte_carlo_run_ends_once_it_only_wanders():
    fits = [jaxem.fit(Sampled(), X, key=jax.random.key(seed), init=-300.0, chunk_size=20) for seed in range(10)]
    # With fresh noise in every chunk, the iterates wander with a standard deviation of 0.017.
    errors = np.array([result.params for result in fits]) - X.mean()
    assert all(result.converged and 40 < result.n_iter < 300 for result in fits)
    assert 0.005 < errors.std() < 0.04 and np.abs(errors).max() < 0.07
    assert fits[0].log_likelihood == pytest.approx(float(Sampled().log_likelihood(fits[0].params, X, np.ones(2000))))
    assert_same_bits(jaxem.fit(Sampled(), X, key=jax.random.key(0), init=-300.0, chunk_size=20), fits[0])


def test_a_monte_carlo_step_needs_a_key():
    for call in (lambda: jaxem.fit(Sampled(), X, init=0.0), lambda: jaxem.em_step(Sampled(), 0.0, X)):
        with pytest.raises(ValueError, match="stochastic model needs key"):
            call()

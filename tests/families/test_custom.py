"""Families that a user writes."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import jaxem
from jaxem.kernels import mosaic
from tests.support import KEY, Poisson, assert_close

RATES = np.array([[0.0, 3.0], [9.0, 1.0]])
COUNTS = np.random.default_rng(0).poisson(RATES[np.arange(1000) % 4 // 3])


def test_an_exponential_family_reaches_the_published_optimum(reference):
    case, deaths = reference("death_notices_poisson_k2")
    model = jaxem.Mixture(Poisson(), 2)
    result = jaxem.fit(model, deaths, sample_weight=case["table"]["days"], key=KEY)
    assert result.converged and result.log_likelihood == pytest.approx(case["loglik"], abs=0.05)
    assert model.n_parameters(result.params) == case["n_params"]


@pytest.mark.parametrize("implementation", ["xla", "mosaic"])
def test_an_exponential_family_runs_on_the_kernels_with_a_rate_of_zero(implementation):
    if implementation == "mosaic" and jax.__version_info__ < (0, 12, 2):
        pytest.skip("the Mosaic GPU interpreter needs jax 0.12.2 for these kernels")
    start, counts = jaxem.MixtureParams(np.array([0.5, 0.5, 0.0]), np.array([*RATES, [5, 5]])), COUNTS[:100]
    log_joint = np.log(0.5) + stats.poisson.logpmf(counts[:, None], RATES).sum(2)
    resp = np.exp(log_joint - logsumexp(log_joint, 1, keepdims=True))
    with mosaic.interpreted():
        stepped, bound = jaxem.em_step(jaxem.Mixture(Poisson(), 3), start, counts, implementation=implementation)
    assert bound == pytest.approx(logsumexp(log_joint, 1).sum(), 1e-6)
    assert_close(stepped.components, np.array([*(resp.T @ counts / resp.sum(0)[:, None]), [5, 5]]), 1e-5)


@dataclass(frozen=True)
class Rayleigh(jaxem.Family):
    def init(self, x, resp):
        return self.m_step(None, resp.sum(0), self.statistics(None, x, resp))

    def log_prob(self, scales, x):
        return jnp.log(x / scales**2) - 0.5 * (x / scales) ** 2

    def statistics(self, scales, x, resp):
        return x[:, 0] ** 2 @ resp

    def m_step(self, scales, mass, squares):
        return jnp.sqrt(squares / (2 * mass))


def test_a_general_family_recovers_its_parameters():
    x, model = np.random.default_rng(0).rayleigh(np.repeat([1.0, 6.0], 10_000)), jaxem.Mixture(Rayleigh(), 2)
    result = jaxem.fit(model, x, key=KEY)
    assert result.converged
    np.testing.assert_allclose(np.sort(result.params.components), [1, 6], rtol=0.02)
    weights, scales = map(np.asarray, result.params)
    assert_close(model.log_prob(result.params, x), np.log(stats.rayleigh.pdf(x[:, None], scale=scales) @ weights), 1e-4)


def test_mistakes_in_a_family_are_named():
    @dataclass(frozen=True)
    class Transposed(Rayleigh):
        def log_prob(self, scales, x):
            return super().log_prob(scales, x).T

    with pytest.raises(ValueError, match=r"log_prob must have shape \(rows, components\)"):
        jaxem.fit(jaxem.Mixture(Transposed(), 2), np.arange(1.0, 9), key=KEY)

    @dataclass(frozen=True)
    class Penalised(Rayleigh):
        def log_prior(self, scales):
            return -scales.sum()

    with pytest.raises(TypeError, match=r"defines \['log_prior'\]"):
        jaxem.fit(jaxem.Mixture(Penalised(), 2), np.arange(1.0, 9), key=KEY)
    with pytest.raises(ValueError, match="no M step for fixed fields or a prior"):
        jaxem.fit(jaxem.Mixture(Poisson(), 2, prior=jaxem.Prior()), COUNTS, key=KEY)


def test_rounding_in_large_counts_is_not_blamed_on_the_m_step():
    for rate in (300, 3000, 20_000):
        counts = np.random.default_rng(0).poisson(rate + 3 * rate**0.5 * (np.arange(200) % 2)[:, None], (200, 2))
        assert (jaxem.fit(jaxem.Mixture(Poisson(), 2), counts, key=KEY).restarts.status == jaxem.Status.CONVERGED).all()


@dataclass(frozen=True)
class Shifts:
    """It inherits nothing, and its components share a parameter that is longer than K."""

    def init(self, x, resp):
        return self.m_step((None, jnp.arange(1.0, 4.0)), resp.sum(0), self.statistics(None, x, resp))

    def log_prob(self, params, x):
        return jax.scipy.stats.norm.logpdf(x[:, None], *params).sum(2)

    def statistics(self, params, x, resp):
        return resp.T @ x

    def m_step(self, params, mass, stats):
        return stats / mass[:, None], params[1]


def test_a_family_needs_no_base_class_and_keeps_its_shared_parameters():
    labels = np.arange(200) % 2
    data, model = np.random.default_rng(0).normal(20 * labels[:, None], [1, 2, 3]), jaxem.Mixture(Shifts(), 2)
    params = jaxem.fit(model, data, key=KEY, n_init=1).params
    assert_close(np.sort(params.components[0], 0), np.stack([data[labels == k].mean(0) for k in (0, 1)]), 1e-4)
    resampled = jaxem.bootstrap(model, params, data, key=KEY, n_resamples=2)
    assert resampled.params.components[1].tolist() == [[1, 2, 3]] * 2
    with pytest.raises(TypeError, match="lacks"):
        jaxem.fit(jaxem.Mixture(object(), 2), data, key=KEY)

"""An array that a user's M step hands on is an input of the fit. The answers here are those of one normal sample."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxem
from tests.support import KEY

X = np.random.default_rng(0).normal([1.0, 3.0], size=(100, 2))


@dataclass(frozen=True)
class KnownNoise:
    def init(self, key, x, weights):
        return {"means": jnp.zeros(2), "noise": weights @ jnp.abs(x[:, 0]) / weights.sum()}

    def e_step(self, params, x, weights):
        log_densities = jax.scipy.stats.norm.logpdf(x, params["means"], params["noise"]).sum(1)
        return (weights.sum(), weights @ (x - params["means"])), weights @ log_densities

    @partial(jax.jit, static_argnums=0)
    def m_step(self, params, stats):
        return params | {"means": params["means"] + jnp.clip(stats[1] / stats[0], -1, 1)}


def log_likelihood(x, means, noise):
    return jax.scipy.stats.norm.logpdf(x, means, noise).sum()


def test_its_gradient_comes_from_the_given_start(float64):
    def fitted(x, start):
        result = jaxem.fit(KnownNoise(), x, init=start)
        return result.log_likelihood + result.params["means"].sum()

    def exact(x, start):
        means = x.mean(0)
        return log_likelihood(x, means, start["noise"]) + means.sum()

    arguments = X, {"means": jnp.array([0.0, 2.0]), "noise": 1.3}
    found, expected = (jax.tree.leaves(jax.grad(f, (0, 1))(*arguments)) for f in (fitted, exact))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-8)


def test_its_gradient_comes_from_the_models_own_start(float64):
    found = jax.grad(lambda x: jaxem.fit(KnownNoise(), x, key=KEY, n_init=1).log_likelihood)(X)
    expected = jax.grad(lambda x: log_likelihood(x, x.mean(0), jnp.abs(x[:, 0]).mean()))(X)
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_it_has_no_standard_error():
    params = {"means": X.mean(0), "noise": 1.3}
    errors = jaxem.standard_errors(KnownNoise(), params, X)
    assert errors["noise"] == 0 and errors["means"].tolist() == pytest.approx([0.13, 0.13])


@dataclass(frozen=True)
class SomeKnownMeans(KnownNoise):
    def m_step(self, params, stats):
        return params | {"means": jnp.where(params["known"], 0, stats[1] / stats[0]) + params["means"]}


def test_a_masked_entry_has_the_gradient_of_a_known_value():
    def fitted(means):
        start = {"means": means, "noise": 1.3, "known": np.array([True, False])}
        return jaxem.fit(SomeKnownMeans(), X, init=start).params["means"]

    np.testing.assert_allclose(jax.jacrev(fitted)(jnp.float32(X.mean(0))), [[1, 0], [0, 0]], atol=1e-6)


@dataclass(frozen=True)
class GroupMeans:
    init_rows = 10

    def init(self, key, data, weights):
        return jnp.zeros(2)

    def e_step(self, means, data, weights):
        x, groups = data
        members = weights * jax.nn.one_hot(groups, 2).T
        return (members.sum(1), members @ x), -weights @ jnp.square(x - means[groups]) / 2

    def m_step(self, means, stats):
        return jnp.where(stats[0] > 0, stats[1] / jnp.maximum(stats[0], 1), means)


def test_a_group_that_the_sample_lacks_is_estimated_even_from_its_optimum():
    x, groups = jnp.float32(X[:, 0]), (np.arange(100) < 2).astype(int)
    start = jnp.stack([x[2:].mean(), x[:2].mean()])
    slopes = jax.grad(lambda x: jaxem.fit(GroupMeans(), (x, groups), init=start).params[1])(x)
    np.testing.assert_allclose(slopes, groups / 2, atol=1e-6)

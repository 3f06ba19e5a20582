"""Pieces of log densities, in forms that do not cancel where counts or concentrations are large.

A density such as x ln λ − λ − ln x! is a small difference of large terms. Written as −deviance(x, λ) − stirling(x),
no term is larger than the result (Loader, 2000).
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import digamma, gammaln
from jaxtyping import Array

from jaxem.precision import impossible

# From here on, five terms of the asymptotic series are exact in float64.
_LARGE = 16
_BERNOULLI_NUMBERS = np.array([1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66])
_ORDERS = 2 * np.arange(1, 6)
_SMALL_STIRLING = np.array([math.lgamma(n + 1) - n * math.log(max(n, 1)) + n for n in range(_LARGE)])
_NEWTON_STEPS = 6


def safe_log(values: Array) -> Array:
    """The logarithm, with a gradient of zero and not NaN at zero."""
    return jnp.where(values == 0, -jnp.inf, jnp.log(jnp.where(values == 0, 1, values)))


def safe_sqrt(values: Array) -> Array:
    return jnp.where(values == 0, 0, jnp.sqrt(jnp.where(values == 0, 1, values)))


def _series(coefficients: np.ndarray, x: Array) -> Array:
    return jnp.polyval(coefficients[::-1].astype(x.dtype), x)


def excess(ratio: Array, change: Array) -> Array:
    """u − 1 − ln u, given both u and u − 1."""
    v = change / (2 + change)
    v = jnp.where(near := jnp.abs(v) < 0.1, v, 0)
    odd = np.arange(3, 11 if v.dtype == jnp.float32 else 19, 2)
    return jnp.where(near, change * v - 2 * v**3 * _series(1 / odd, v * v), change - jnp.log(ratio))


def deviance(count: Array, mean: Array) -> Array:
    """x ln(x / m) − x + m."""
    x, m = jnp.where(count > 0, count, 1), jnp.where(mean == 0, 1, mean)
    return jnp.where(count > 0, jnp.where(mean == 0, impossible(m.dtype), x * excess(m / x, (m - x) / x)), mean)


def _large_stirling(x: Array, least: int = _LARGE) -> Array:
    x = jnp.maximum(x, least)
    return (
        0.5 * (jnp.log(x) + math.log(2 * math.pi))
        + _series(_BERNOULLI_NUMBERS / _ORDERS / (_ORDERS - 1), 1 / (x * x)) / x
    )


def stirling(x: Array) -> Array:
    """ln Γ(x + 1) − x ln x + x, for x > 0."""
    small = jnp.minimum(x, _LARGE)
    return jnp.where(x < _LARGE, gammaln(small + 1) - small * jnp.log(small) + small, _large_stirling(x))


def stirling_of_count(count: Array) -> Array:
    """`stirling` for whole numbers from zero. The series is within 1e-6 from 2 on, and float64 looks up the first."""
    if count.dtype == jnp.float32:
        return jnp.where(count < 2, count, _large_stirling(count, 2))
    small = jnp.asarray(_SMALL_STIRLING, count.dtype).at[count.astype(jnp.int32)].get(mode="clip")
    return jnp.where(count < _LARGE, small, _large_stirling(count))


def log_factorial(count: Array) -> Array:
    return stirling_of_count(count) + count * (jnp.where(count < 2, 0, jnp.log(jnp.maximum(count, 2))) - 1)


def digamma_gap(x: Array) -> Array:
    """ln x − ψ(x), which is about 1 / 2x."""
    small, large = jnp.minimum(x, _LARGE), jnp.maximum(x, _LARGE)
    tail = 0.5 / large + _series(_BERNOULLI_NUMBERS / _ORDERS, 1 / (large * large)) / (large * large)
    return jnp.where(x < _LARGE, jnp.log(small) - digamma(small), tail)


def gamma_divergence(shape: Array, prior_shape: Array) -> Array:
    """KL(Gamma(shape, 1) ‖ Gamma(prior_shape, 1))."""
    stirlings = stirling(prior_shape) - stirling(shape)
    return stirlings - (shape - prior_shape) * digamma_gap(shape) + (1 - prior_shape) * jnp.log(shape / prior_shape)


def solve_positive(function: Callable[[Array], Array], start: Array) -> Array:
    """The root of an elementwise function of positive numbers, by Newton's steps in their logarithm."""

    def step(_: Array, x: Array) -> Array:
        value, slope = jax.jvp(function, (x,), (x,))
        return x * jnp.exp(-jnp.clip(value / slope, -2, 2))

    return lax.fori_loop(0, _NEWTON_STEPS, step, start)


def shape_from_gap(gap: Array, extra: Array | float = 0.0) -> Array:
    """The a at which ln a − ψ(a) + ln(1 + extra / a) equals `gap`: the likelihood equation of a gamma shape."""
    return solve_positive(lambda a: jnp.log((digamma_gap(a) + jnp.log1p(extra / a)) / gap), (0.5 + extra) / gap)

"""Random counts of any size, as floats. JAX's own samplers cancel in float32 once the counts are large."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

# From this variance on, a normal draw with the right skew errs by about one over it.
_LARGE_VARIANCE = 1e3
# JAX's samplers are accurate up to this rate, and this many trials.
_LARGE_RATE, _MANY_TRIALS = 1e4, 1e6


def poisson(key: Array, rates: Array) -> Array:
    small = jax.random.poisson(key, jnp.minimum(rates, _LARGE_RATE))
    return jnp.where(rates > _LARGE_RATE, _skewed_normal(key, rates, rates, 1.0), small)


def binomial(key: Array, trials: np.ndarray, probabilities: Array) -> Array:
    """With many trials and a small variance, the rarer outcome is as good as Poisson."""
    few = jax.random.binomial(key, np.minimum(trials, _MANY_TRIALS), probabilities)
    if trials.max() <= _MANY_TRIALS:
        return few
    rarer = jnp.minimum(probabilities, 1 - probabilities)
    mean, variance = trials * rarer, trials * rarer * (1 - rarer)
    count = jnp.where(
        variance > _LARGE_VARIANCE, _skewed_normal(key, mean, variance, 1 - 2 * rarer), poisson(key, mean)
    )
    return jnp.where(trials > _MANY_TRIALS, jnp.where(probabilities > 0.5, trials - count, count), few)


def _skewed_normal(key: Array, mean: Array, variance: Array, skew: Array | float) -> Array:
    """`skew` is the third central moment over the variance."""
    z = jax.random.normal(key, mean.shape, mean.dtype)
    return jnp.round(mean + (jnp.sqrt(variance) * z + skew * (z * z - 1) / 6))

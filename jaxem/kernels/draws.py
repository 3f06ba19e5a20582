"""Random counts of any size. JAX's own samplers cancel in float32 once the counts are large."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxem.trees import divide_or

# From this variance on, a normal draw with the right skew errs by about one over it.
_LARGE_VARIANCE = 1e3
# JAX's samplers are accurate up to this rate, and this many trials.
_LARGE_RATE, _MANY_TRIALS = 1e4, 1e6


def poisson(key: Array, rates: Array) -> Array:
    small = jax.random.poisson(key, jnp.minimum(rates, _LARGE_RATE))
    return jnp.where(rates > _LARGE_RATE, _skewed_normal(key, rates, rates, 1.0), small)


def binomial(key: Array, trials: np.ndarray | Array, probabilities: Array) -> Array:
    """With many trials and a small variance, the rarer outcome is as good as Poisson."""
    few = jax.random.binomial(key, jnp.minimum(trials, _MANY_TRIALS), probabilities)
    if isinstance(trials, np.ndarray) and trials.max() <= _MANY_TRIALS:
        return few
    rarer = jnp.minimum(probabilities, 1 - probabilities)
    mean, variance = trials * rarer, trials * rarer * (1 - rarer)
    count = jnp.where(
        variance > _LARGE_VARIANCE, _skewed_normal(key, mean, variance, 1 - 2 * rarer), poisson(key, mean)
    )
    return jnp.where(trials > _MANY_TRIALS, jnp.where(probabilities > 0.5, trials - count, count), few)


def multinomial(key: Array, trials: int | Array, probabilities: Array) -> Array:
    """Counts (rows, levels) in the type of `trials`. Each level takes a binomial share of the trials that are left."""
    if isinstance(trials, int) and trials <= _MANY_TRIALS:
        return jax.random.multinomial(key, trials, probabilities).astype(int)

    def level(left: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
        key, share = own
        count = jnp.minimum(binomial(key, left.astype(share.dtype), share).astype(left.dtype), left)
        count = jnp.where(share < 1, count, left)
        return left - count, count

    later = jax.lax.cumsum(probabilities, axis=1, reverse=True)
    shares = divide_or(probabilities, later, 0)
    totals = jnp.zeros(len(shares), jnp.result_type(trials)) + trials
    return jax.lax.scan(level, totals, (jax.random.split(key, shares.shape[1]), shares.T))[1].T


def _skewed_normal(key: Array, mean: Array, variance: Array, skew: Array | float) -> Array:
    """`skew` is the third central moment over the variance."""
    z = jax.random.normal(key, mean.shape, mean.dtype)
    return jnp.round(mean + (jnp.sqrt(variance) * z + skew * (z * z - 1) / 6))

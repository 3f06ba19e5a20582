"""When a run has converged.

A small change in the bound says little: where EM is slow, many small changes are still to come. A run stops when
its steps promise next to nothing, when they are only rounding noise, or when the bound has long stood still.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from jaxem.trees import choose, divide_or, inner, working_dtype

# The gain per unit of weight that a fit may leave, by default.
TOL = 1e-6
# Steps that each gain this share of tol add up to less than tol, unless EM's rate is above 0.9999.
_GAIN_SHARE = 1e-4
# Newton's step may promise this share of tol. It knows only of the directions in which the run has lately moved.
_NEWTON_SHARE = 1e-5
# The bound must stand still for this many passes, or for a third of the run if that is longer.
_PATIENCE = 20
# Noise seldom makes a squared step this many times smaller than any before it.
_CALMER = 2
# A parameter has a trend if its squared move is this many times that of a random walk: three standard deviations.
_TREND = 9
# A fall counts as jitter up to this many times the slack, and fades by this factor with each pass.
_MOST_JITTER, _FADING = 4, 0.9


class Change(NamedTuple):
    """As `tol`, scikit-learn's rule: plain steps, and one more once the bound changes by less than this per row."""

    size: float


def has_settled(step: Any, tol: Array) -> Bool[Array, ""]:
    """Whether an M step, in chart coordinates, gains next to nothing. This is far less noisy than the bound."""
    return 0.5 * inner(step, step) < _GAIN_SHARE * tol


def has_little_to_come(step: Array, newton: Array, tol: Array) -> Bool[Array, ""]:
    """Whether Newton's step would gain next to nothing either. On a plateau it is far longer than the M step."""
    return 0.5 * inner(step, newton) < _NEWTON_SHARE * tol


def only_jitters(last: Array, step: Array, tol: Array, index: Array) -> Bool[Array, ""]:
    """Whether two M steps in a row are rounding noise about a maximum.

    True EM steps never turn back. Any trend under the noise is at most the mean step, whose square is what a pass
    gains. The longer a run has taken to get here, the slower it is, and the longer that gain may go on.
    """
    mean_step = (last + step) / 2
    return (inner(last, step) < 0) & (inner(mean_step, mean_step) * _PATIENCE * index < tol)


def rounding_error(bound: Array, weight: Array) -> Array:
    return 2 * jnp.finfo(bound.dtype).eps * (jnp.abs(bound) + weight)


def slack(bound: Array, weight: Array) -> Array:
    """A fall that is not held against a step: about 1e-4 per row in float32.

    A strict test would reject good extrapolations for noise alone.
    """
    return 8 * rounding_error(bound, weight) + jnp.finfo(bound.dtype).eps ** 0.5 / 4 * weight


class Watch(NamedTuple):
    """The range in which the bound has stayed since the pass `since`, and how much it has lately jittered.

    `calm` is one over the squared length of the last step that was far shorter than those before it.
    """

    high: Float[Array, ""]
    low: Float[Array, ""]
    since: Int[Array, ""]
    jitter: Float[Array, ""]
    calm: Float[Array, ""]

    def see(self, bound: Array, fall: Array, tol: Array, weight: Array, index: Array) -> "Watch":
        """Notes a new high, or a new low while a regulariser pulls the bound down, by `fall` in this pass.

        On a floor, rounding makes the bound jitter. A move must be larger than that to count.
        """
        jitter = jnp.maximum(_FADING * self.jitter, jnp.minimum(fall, _MOST_JITTER * slack(bound, weight)))
        margin = tol * weight + jitter
        rose, sank = bound > self.high + margin, (fall > 0) & (bound < self.low - margin)
        moved = rose | sank
        high, low = jnp.where(rose, bound, self.high), jnp.where(moved, bound, self.low)
        return Watch(high, low, jnp.where(moved, index, self.since), jitter, self.calm)

    def see_step(self, step: Array, index: Array) -> "Watch":
        """A run whose steps still shrink is on its way, even if noise in the bound hides that."""
        calm = 1 / inner(step, step)
        return choose(calm > _CALMER * self.calm, self._replace(since=index, calm=calm), self)

    def see_change(self, bound: Array, least: Array, index: Array) -> "Watch":
        """For the rule of `Change`: `high` is the last bound, and `since` the last pass that changed it enough."""
        return self._replace(high=bound, since=jnp.where(jnp.abs(bound - self.high) < least, self.since, index))

    def has_stalled(self, index: Array) -> Bool[Array, ""]:
        return _long_enough(self.since, index)


class Drift(NamedTuple):
    """For a Monte Carlo E step: how far each parameter has moved since the pass `since`, and its squared steps.

    Noise hides any small trend in the bound, and the parameters never stop moving. But once they only wander about
    the optimum, they get less far in a stretch of passes than a random walk with the same steps would.
    """

    net: Float[Array, " parameters"]
    squares: Float[Array, " parameters"]
    since: Int[Array, ""]

    @classmethod
    def start(cls, params: Any, index: Array) -> "Drift":
        zeros = jnp.zeros_like(ravel_pytree(params)[0], working_dtype())
        return cls(zeros, zeros, index)

    def see(self, params: Any, stepped: Any, index: Array) -> tuple["Drift", Bool[Array, ""]]:
        """The new state, and whether a whole stretch has just ended without a trend."""
        step = ravel_pytree(stepped)[0] - ravel_pytree(params)[0]
        drift = Drift(self.net + step, self.squares + step * step, self.since)
        reach, ended = divide_or(jnp.square(drift.net), drift.squares, 0), _long_enough(self.since, index)
        return choose(ended, Drift.start(params, index), drift), ended & (reach.mean() < 1) & (reach.max() < _TREND)


def _long_enough(since: Array, index: Array) -> Bool[Array, ""]:
    return index - since >= jnp.maximum(_PATIENCE, index // 3)

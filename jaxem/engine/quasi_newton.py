"""Limited-memory BFGS on EM's own steps, one pass at a time, with the plain step as its safeguard.

In a calibrated chart the M step is the gradient of the bound, and EM is gradient ascent with steps of length one
(Jamshidian and Jennrich, 1997). How the steps change along the way gives the curvature, and with it both a far longer
step and the gain still to come. Charts at nearby points have nearly the same axes, so vectors carry over as they are.

There is no line search, since a slow run's gains are lost in the bound's rounding. Damping and a radius stand in for
it, and neither is in optax's L-BFGS.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from jaxem.engine.model import Chart, Params
from jaxem.engine.stopping import has_little_to_come, has_settled, only_jitters
from jaxem.precision import matmul
from jaxem.trees import choose, divide_or, inner, working_dtype, zeros_like

Free = Float[Array, " free"]

# More pairs than this save few passes. Large parameters get fewer, to keep them within so many numbers.
_MOST_PAIRS, _FEWEST_PAIRS, _MOST_NUMBERS = 12, 2, 1 << 19
# While the squared step is larger than this, EM is quick, and longer steps more often end at a poorer maximum.
_SLOW = 3e-2
# After this many trials in a row comes a plain pass, since only its parameters can be kept.
_STREAK = 4
# No move is longer than this. Beyond it the chart's axes turn.
_RADIUS = 0.3
# Powell's damping: one pair lowers the curvature to no less than this share, so steps grow by steps, even off a saddle.
_DAMPING = 0.2
# Over a plain step, less curvature than this can be rounding.
_LEAST_MEASURED = 1e-4
# A direction that is not yet explored is taken to have at least this curvature.
_LEAST_ASSUMED = 0.1
# A trial within this many plain steps' length shows rounding noise as a plain step does.
_LIKE_PLAIN = 1.5
# If a trial fails within this many plain steps' length, the pairs are wrong and are dropped.
_SHORT = 10


class Curvature(NamedTuple):
    """The last few moves s, and the falls y of the gradient over them, newest first.

    `duals` holds each s / s·y, as the newer pairs have projected it. That turns the two loops of the usual recursion
    into products.
    """

    duals: Float[Array, "pairs free"]
    falls: Float[Array, "pairs free"]
    sizes: Float[Array, " pairs"]

    def with_pair(self, move: Free, fall: Free) -> "Curvature":
        size = inner(move, fall)
        dual = move / size
        projected = self._replace(duals=self.duals - matmul(self.duals, fall)[:, None] * dual)
        pair = dual, fall, size
        return Curvature(*(jnp.concatenate([new[None], old[:-1]]) for new, old in zip(pair, projected, strict=True)))

    def solve(self, gradient: Free) -> Free:
        """Newton's step. With no pairs, it is EM's."""
        scale = jnp.clip(divide_or(self.sizes[0], inner(self.falls[0], self.falls[0]), 1), 1, 1 / _LEAST_ASSUMED)
        shares = matmul(self.duals, gradient)
        rest = scale * (gradient - matmul(shares, self.falls))
        return rest + matmul(self.sizes * shares - matmul(self.falls, rest), self.duals)


class QuasiNewton(NamedTuple):
    """The accelerator's state. All zeros is a valid start, which is why it holds `curb` and not the radius.

    Attributes:
        trials: How many passes in a row, up to this one, score an extrapolation.
        spare: The M step from the last point that was accepted, and `gradient` the same in that point's chart.
        move: The way from there to the parameters that this pass scores, and `share` its part of Newton's step.
        curb: One over the radius, where failed trials have made it smaller.
    """

    trials: Int[Array, ""]
    spare: Params
    gradient: Free
    move: Free
    share: Float[Array, ""]
    curb: Float[Array, ""]
    curvature: Curvature

    @classmethod
    def start(cls, params: Params, chart_size: int) -> "QuasiNewton":
        n_pairs = min(max(_MOST_NUMBERS // (2 * chart_size), _FEWEST_PAIRS), _MOST_PAIRS)
        zero, free, pairs = (jnp.zeros(shape, working_dtype()) for shape in ((), chart_size, (n_pairs, chart_size)))
        return cls(jnp.int32(0), params, free, free, zero, zero, Curvature(pairs, pairs, pairs[:, 0]))

    @property
    def on_trial(self) -> Bool[Array, ""]:
        """Whether this pass scores an extrapolation, and not the result of an M step."""
        return self.trials > 0

    def advance(
        self, chart: Chart, stepped: Params, accepted: Array, tol: Array, index: Array, may_try: Array
    ) -> tuple["QuasiNewton", Params, Bool[Array, ""]]:
        """After an M step from the chart's origin to `stepped`: the next state, the parameters for the next pass,
        and whether the origin is a maximum."""
        gradient, unravel = ravel_pytree(chart.to_free(stepped))
        curvature = self._learnt(gradient.astype(self.move.dtype), accepted)
        newton, squared = curvature.solve(gradient), inner(gradient, gradient)
        settled = has_settled(gradient, tol) & has_little_to_come(gradient, newton, tol)
        stride = inner(self.move, self.move) / inner(self.gradient, self.gradient)
        settled |= (stride < _LIKE_PLAIN**2) & only_jitters(self.gradient, gradient, tol, index)

        rejected = self.on_trial & ~accepted
        curb = self._curbed(gradient, rejected)
        radius = jnp.maximum(1 / jnp.maximum(curb, 1 / _RADIUS), 2 * jnp.sqrt(squared))
        share = jnp.minimum(radius / jnp.linalg.norm(newton), 1)

        useful = (index > 0) & (squared < _SLOW) & (share > 0) & ~settled
        tries = may_try & useful & ~rejected & (self.trials < _STREAK)
        spare, step = choose(rejected, (self.spare, self.gradient), (stepped, gradient))
        trial = chart.from_free(unravel((share * newton).astype(gradient.dtype)))
        # A boundary or a constraint can deflect the move, so it is measured.
        move = jnp.where(tries, ravel_pytree(chart.to_free(trial))[0], step)
        misled = rejected & (stride < _SHORT**2)
        curvature = choose(misled, zeros_like(curvature), curvature)
        state = QuasiNewton(
            jnp.where(tries, self.trials + 1, 0), spare, step, move, jnp.where(tries, share, 1), curb, curvature
        )
        return state, choose(tries, trial, spare), settled

    def _curbed(self, gradient: Free, rejected: Array) -> Float[Array, ""]:
        """A trial that the radius cut short doubles it, unless the slopes at its two ends show a loss."""
        curb, length = jnp.where(self.share < 1, self.curb / 2, self.curb), jnp.linalg.norm(self.move)
        curb = jnp.where(inner(self.gradient + gradient, self.move) < 0, 1 / length, curb)
        return jnp.where(rejected, jnp.fmax(4 / length, 4 * curb), jnp.where(self.on_trial, curb, self.curb))

    def _learnt(self, gradient: Free, accepted: Array) -> Curvature:
        """The curvature with the pair of the last move, which has led to this gradient."""
        fall, expected = self.gradient - gradient, self.share * self.gradient
        found, foreseen = inner(self.move, fall), inner(self.move, expected)
        damped = self.on_trial & (found < _DAMPING * foreseen)
        fall = jnp.where(damped, expected + (1 - _DAMPING) * foreseen / (foreseen - found) * (fall - expected), fall)
        measured = jnp.where(self.on_trial, accepted & (foreseen > 0), found > _LEAST_MEASURED * foreseen)
        curvature = self.curvature.with_pair(self.move, fall)
        return choose(measured & jnp.isfinite(curvature.duals).all(), curvature, self.curvature)

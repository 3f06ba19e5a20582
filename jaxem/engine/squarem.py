"""SQUAREM (Varadhan and Roland, 2008), one pass at a time, with the plain step as its safeguard.

Two EM steps θ₀ → θ₁ → θ₂ give r = θ₁ − θ₀ and v = θ₂ − 2θ₁ + θ₀. The third pass tries θ₀ + 2αr + α²v with
α = |r·v| / v·v. If that scores well enough its M step starts the next cycle, and otherwise θ₂ does.
It needs no gradient, so it serves the charts that are not calibrated.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxem.engine.model import Chart, Params
from jaxem.trees import choose, divide_or, inner, working_dtype

_FIRST, _SECOND, _TRIAL = range(3)
# The limit on α grows by this factor when a step that reached it succeeds, and shrinks by it when one fails.
_GROWTH = 4.0


class Squarem(NamedTuple):
    """`spare` is θ₀ during the second pass of a cycle, and θ₂ during the trial."""

    phase: Int[Array, ""]
    spare: Params
    alpha: Float[Array, ""]
    limit: Float[Array, ""]

    @classmethod
    def start(cls, params: Params) -> "Squarem":
        one = jnp.ones((), working_dtype())
        return cls(jnp.int32(_FIRST), params, one, _GROWTH * one)

    @property
    def on_trial(self) -> Bool[Array, ""]:
        """Whether this pass scores an extrapolation, and not the result of an M step."""
        return self.phase == _TRIAL

    def advance(
        self, chart: Chart, params: Params, stepped: Params, accepted: Array, may_try: Array
    ) -> tuple["Squarem", Params]:
        """The next state and the parameters for the next pass, after an EM step from `params` to `stepped`."""
        back, forth = chart.to_free(self.spare), chart.to_free(stepped)
        bend = jax.tree.map(jnp.add, back, forth)
        # Of the paper's three step lengths this is the shortest, and has the fewest very long runs.
        alpha = divide_or(jnp.abs(inner(back, bend)), inner(bend, bend), 1)
        alpha = jnp.minimum(alpha, self.limit)
        move = jax.tree.map(lambda b, v: (1 - 2 * alpha) * b + alpha**2 * v, back, bend)
        trial = chart.from_free(move)

        tries = (self.phase == _SECOND) & (alpha > 1) & may_try
        rejected = self.on_trial & ~accepted
        limit = jnp.where(self.on_trial & (self.alpha >= self.limit), self.limit * _GROWTH, self.limit)
        state = Squarem(
            phase=jnp.where(self.phase == _FIRST, _SECOND, jnp.where(tries, _TRIAL, _FIRST)).astype(jnp.int32),
            spare=choose(tries, stepped, params),
            alpha=alpha.astype(limit.dtype),
            limit=jnp.where(rejected, jnp.maximum(self.alpha / _GROWTH, _GROWTH / 2), limit),
        )
        return state, choose(tries, trial, choose(rejected, self.spare, stepped))

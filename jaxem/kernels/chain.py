"""The recursions of a hidden Markov chain, over all sequences end to end.

Forward messages are logarithms, so no state is lost to underflow. Backward ones are the posteriors themselves.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxem.kernels.recursion import HUGE, Messages, Recursion, at_most_zero, doubled, run
from jaxem.precision import matmul
from jaxem.trees import any_in_batch, ceil_div, first_largest, one_hot

# A block is long enough for its guess to be cheap. A CPU needs only enough blocks to hide the cost of a step.
_SHORTEST_BLOCK, _CPU_BLOCKS = 256, 496
# Fewer blocks than this would not repay their compilation.
_FEWEST_BLOCKS = 16
# On an accelerator, the most steps × states³ for short blocks. A gradient holds that many numbers a few times over.
_MOST_MAP_WORK, _MOST_DIFFERENTIATED = 1 << 33, 1 << 24
# A short block has so many steps, or so many for each state.
_SHORT_BLOCK, _STEPS_PER_STATE = 8, 2


def _takes_short_blocks(steps: int, states: int, differentiated: bool = False) -> bool:
    most = _MOST_DIFFERENTIATED if differentiated else _MOST_MAP_WORK
    return jax.default_backend() != "cpu" and steps * states**3 <= most


def walk(rows: Float[Array, "1+states states"], key: Array, first: Bool[Array, " steps"]) -> Array:
    """Draws a path. `rows` holds the initial distribution, and then the transitions."""
    ends, states = jnp.cumsum(rows, axis=1), jnp.arange(rows.shape[1])
    draws = jax.random.uniform(key, first.shape, ends.dtype), first

    def step(previous: Array, here: tuple[Array, Array]) -> tuple[Array, Array]:
        own = ends[jnp.where(here[1], 0, previous + 1)]
        state = (own <= here[0] * own[-1]).sum(dtype=previous.dtype)
        return state, state

    if len(first) and _takes_short_blocks(len(first), len(states)):
        maps = jax.vmap(jax.vmap(step, (None, 0)), (0, None))(states, draws)[0]
        return doubled(lambda earlier, later: jnp.take_along_axis(later, earlier, axis=0), maps)[0]
    return lax.scan(step, states[0], draws)[1]


def _log(probabilities: Array) -> Array:
    return jnp.where(probabilities == 0, -HUGE, jnp.log(jnp.where(probabilities == 0, 1, probabilities)))


class Chain:
    """The steps of one device, with their emission log densities.

    Args:
        differentiated: Whether a derivative is being taken. Guesses have none, so long blocks are then not cut.
    """

    def __init__(
        self,
        initial: Float[Array, " states"],
        transition: Float[Array, "states states"],
        log_emissions: Float[Array, "steps states"],
        first: Bool[Array, " steps"],
        differentiated: bool,
    ) -> None:
        self._steps, states = log_emissions.shape
        self._short = _takes_short_blocks(self._steps, states, differentiated)
        if self._short:
            self._blocks = ceil_div(self._steps, max(_SHORT_BLOCK, _STEPS_PER_STATE * states))
        else:
            most = max(_CPU_BLOCKS, states) if jax.default_backend() == "cpu" else 4 * math.isqrt(self._steps)
            count = min(self._steps // _SHORTEST_BLOCK, most) // _FEWEST_BLOCKS * _FEWEST_BLOCKS
            self._blocks = 1 if differentiated else max(count, 1)
        self._transition, self._log_transition, self._log_initial = transition, _log(transition), _log(initial)
        self._emissions, self._first = self._blocked(log_emissions), self._blocked(first, True)
        self._last = self._blocked(jnp.append(first[1:], True), True)

    def log_probs(self) -> Float[Array, " steps"]:
        """ln p(x_t | the earlier steps of its sequence)."""
        return self._flat(self._either(lambda dense: self._forward(self._predictor(dense), jax.nn.logsumexp)[1]))

    def smooth(self, weights: Float[Array, " steps"]) -> tuple[Array, Array, Array]:
        """`log_probs`, the posteriors (T, K), and the expected transitions (K, K) under the steps' weights."""

        def both_ways(dense: bool) -> tuple[Array, Array, Array]:
            filtered, log_probs = self._forward(self._predictor(dense), jax.nn.logsumexp)
            posteriors, pairs = self._backward(partial(self._smooth_step, dense), filtered, self._blocked(weights))
            return log_probs, posteriors, pairs * self._transition if dense else pairs

        log_probs, posteriors, pairs = self._either(both_ways)
        return self._flat(log_probs), self._flat(posteriors), pairs

    def viterbi(self) -> tuple[Array, Array]:
        """The most probable path, and each step's share of its log probability."""
        states = len(self._transition)

        def step(later: Messages, here: tuple[Messages, Array, Array]) -> tuple[Messages, Array, Array, None]:
            best, last, _ = here
            state = first_largest(best + jnp.where(last, 0, matmul(self._log_transition, later)))
            return one_hot(state, 1, states).astype(best.dtype), jnp.zeros_like(best[0]), state, None

        best, scores = self._forward(lambda m: (m[:, None] + self._log_transition[..., None]).max(0), jnp.max)
        return self._flat(self._backward(step, best, None)[0]), self._flat(scores)

    def _either(self, function: Callable[[bool], Any]) -> Any:
        """`function(dense)`. With no tiny transition, a state that underflows cannot matter, and products will do."""
        if (self._blocks == 1 or self._short) and self._steps * self._transition.size < 1 << 18:
            return function(False)
        sparse = any_in_batch(self._transition.min() < 1 / HUGE)
        return lax.cond(sparse, partial(function, False), partial(function, True))

    def _predictor(self, dense: bool) -> Callable[[Messages], Messages]:
        if dense:
            return lambda message: jnp.log(matmul(self._transition.T, jnp.exp(message)))
        return lambda message: jax.nn.logsumexp(message[:, None] + self._log_transition[..., None], axis=0)

    def _forward(self, predict: Callable[[Messages], Messages], total: Callable[..., Array]) -> tuple[Array, Array]:
        def step(message: Messages, here: tuple[Messages, Array]) -> tuple[Messages, Array, Any, None]:
            emissions, top = at_most_zero(here[0])
            joint = emissions + jnp.where(here[1], self._log_initial[:, None], predict(message))
            scale = total(joint, axis=0)
            message = jnp.maximum(joint - scale, -HUGE)
            return message, scale, (message, scale + top), None

        def join(message: Array, outs: Array, scales: Array) -> tuple[Array, Array]:
            shares, top = at_most_zero(message + scales)
            joint = total(shares[:, None] + outs, axis=0)
            scale = total(joint, axis=0)
            return jnp.maximum(joint - scale, -HUGE), scale + top

        states = len(self._transition)
        recursion = Recursion(step, _log(jnp.eye(states, dtype=self._transition.dtype)), join, reverse=False)
        guess = jnp.full_like(self._emissions[0], -math.log(states))
        return run(recursion, (self._emissions, self._first), guess, self._short)[0]

    def _backward(self, step: Callable[..., Any], forward: Array, weights: Array | None) -> tuple[Array, Any]:
        def join(later: Array, outs: Array, _: Array) -> tuple[Array, Array]:
            return (later[:, None] * outs).sum(0), jnp.zeros((), later.dtype)

        basis = jnp.eye(len(self._transition), dtype=forward.dtype)
        guess = jnp.full_like(forward[0], 1 / len(basis))
        return run(Recursion(step, basis, join, reverse=True), (forward, self._last, weights), guess, self._short)

    def _smooth_step(self, dense: bool, later: Messages, here: tuple[Messages, Array, Array]) -> tuple:
        """γ_t(i) = Σ_j p(z_t = i | z_t+1 = j, x_≤t) γ_t+1(j)."""
        log_filtered, last, weights = here
        filtered, weights = jnp.exp(log_filtered), jnp.where(last, 0, weights)
        if dense:
            ratio = later / matmul(self._transition.T, filtered)
            now, pairs = filtered * matmul(self._transition, ratio), matmul(filtered * weights, ratio.T)
        else:
            joint = jax.nn.softmax(log_filtered[:, None] + self._log_transition[..., None], axis=0) * later
            now, pairs = joint.sum(1), (joint * weights).sum(2) * (self._transition > 0)
        now = jnp.where(last, filtered, now)
        now /= now.sum(0)
        return now, jnp.zeros_like(weights), now, pairs

    def _blocked(self, values: Array, padding: Any = 0) -> Array:
        """(T, ...) as (steps in a block, ..., blocks)."""
        widths = [(0, -self._steps % self._blocks)] + [(0, 0)] * (values.ndim - 1)
        padded = jnp.pad(values, widths, constant_values=padding)
        return jnp.moveaxis(padded.reshape(self._blocks, -1, *values.shape[1:]), 0, -1)

    def _flat(self, values: Array) -> Array:
        return jnp.moveaxis(values, -1, 0).reshape(-1, *values.shape[1:-1])[: self._steps]

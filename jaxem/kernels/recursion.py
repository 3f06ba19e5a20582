"""Passes messages along a long chain in parallel.

The steps are cut into blocks that run side by side. A block needs the message from its neighbour, but most chains
forget it soon, and all do at the start of a sequence. So each block first guesses it from a few of the neighbour's
steps, and the guess is checked against what the neighbour then sends. If guesses keep failing, each block's whole
map from message in to message out is computed, and a scan joins those maps.

On an accelerator a step takes as long for one block as for thousands. With few states the blocks are then very short,
nothing is guessed, and all maps are joined at once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxem.trees import any_in_batch, compensated_add, take, zeros_like

T = TypeVar("T")
Messages = Float[Array, "states blocks"]

# A guess comes from so many of the neighbour's steps.
_GUESS_STEPS = 48
# Stands for the logarithm of zero, with room to add a few. A transition above its inverse keeps products accurate.
HUGE = 1e30


class Recursion(NamedTuple):
    """`step(message, inputs)` gives the next message, its log scale, what to keep, and what to add up.

    `join(message, outs, scales)` applies a block's map, which is given as its results from each row of `basis`. It
    gives a message and its log scale too.
    """

    step: Callable[[Messages, Any], tuple[Messages, Array, Any, Any]]
    basis: Float[Array, "states states"]
    join: Callable[[Array, Array, Array], tuple[Array, Array]]
    reverse: bool

    def apply(self, message: Array, outs: Array, scales: Array) -> tuple[Array, Array]:
        """`join`. A block in which a sequence starts ignores its message, and must hand on no NaN from before that."""
        ignored = jnp.isnan(message) & jnp.allclose(outs, outs[0], rtol=1e-4, atol=1e-4)
        return self.join(jnp.where(ignored, self.basis[0], message), outs, jnp.where(jnp.isnan(scales), 0, scales))


def run(recursion: Recursion, inputs: Any, guess: Messages, short: bool) -> tuple[Any, Any]:
    """What each step keeps, and the sums. The leaves of `inputs` have the steps first and the blocks last.

    The message into the first step must not matter. `short` blocks are joined at once.
    """
    step, reverse = jax.jit(recursion.step), recursion.reverse
    length, (states, n_blocks) = len(jax.tree.leaves(inputs)[0]), guess.shape
    kept, zero = zeros_like(jax.eval_shape(step, guess, take(inputs, 0))[2:])

    def advance(carry: tuple[Messages, Any], here: Any) -> tuple[tuple[Messages, Any], Any]:
        message, _, kept, term = step(carry[0], here)
        return (message, compensated_add(carry[1], term)), kept

    if n_blocks == 1 or short:
        incoming = guess if n_blocks == 1 else _joined_at_once(recursion, inputs, guess)
        (_, (sums, _)), kept = lax.scan(advance, (incoming, (zero, zero)), inputs, reverse=reverse)
        return kept, sums

    def visit(count: Array, carry: tuple) -> tuple:
        index = length - 1 - count if reverse else count
        state, new = advance(carry[0], jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, 0, False), inputs))
        return state, jax.tree.map(lambda old, new: lax.dynamic_update_index_in_dim(old, new, index, 0), carry[1], new)

    def attempt(carry: tuple) -> tuple:
        number, _, incoming, _, kept = carry
        begin = jnp.where(number == 0, length - _GUESS_STEPS, 0)
        (outgoing, (sums, _)), kept = lax.fori_loop(begin, length, visit, ((incoming, (zero, zero)), kept))
        sent = jnp.roll(outgoing, -1 if reverse else 1, axis=1).at[:, -1 if reverse else 0].set(guess[:, 0])
        allowed = 64 * jnp.finfo(guess.dtype).eps * (1 + jnp.abs(sent))
        again = any_in_batch((number == 0) | (jnp.abs(sent - incoming) > allowed).any())
        if n_blocks > states:  # Otherwise it is quicker to go on: each attempt makes one more block right.
            again &= number < 3
            sent = lax.cond(again & (number == 2), partial(_joined, recursion, inputs, guess), lambda: sent)
        return number + 1, again & (number < n_blocks), sent, sums, kept

    kept = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, shape=(length, *leaf.shape)), kept)
    *_, sums, kept = lax.while_loop(lambda carry: carry[1], attempt, (0, True, guess, zero, kept))
    return kept, sums


def _maps(recursion: Recursion, inputs: Any, guess: Messages) -> tuple[Array, Array]:
    """Each block's messages out and their log scales, from each row of the basis, at K times the cost of a pass."""
    step, basis, _, reverse = recursion

    def advance(carry: tuple[Array, Array], here: Any) -> tuple[tuple[Array, Array], None]:
        messages, scales = jax.vmap(lambda message: step(message, here)[:2])(carry[0])
        return (messages, at_most_zero(carry[1] + scales)[0]), None

    start = jnp.broadcast_to(basis[..., None], (len(basis), *guess.shape)), jnp.zeros_like(guess)
    return lax.scan(advance, start, inputs, reverse=reverse)[0]


def _joined(recursion: Recursion, inputs: Any, guess: Messages) -> Messages:
    """The exact message into each block."""
    apply, reverse = recursion.apply, recursion.reverse
    maps = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), _maps(recursion, inputs, guess))
    return lax.scan(lambda message, own: (apply(message, *own)[0], message), guess[:, 0], maps, reverse=reverse)[1].T


def _joined_at_once(recursion: Recursion, inputs: Any, guess: Messages) -> Messages:
    """`_joined`, in a logarithmic number of steps."""

    def compose(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        outs, scales = jax.vmap(lambda message: recursion.apply(message, *later))(earlier[0])
        return outs, at_most_zero(earlier[1] + scales)[0]

    way = -1 if recursion.reverse else 1
    return jnp.roll(doubled(jax.vmap(compose, -1, -1), _maps(recursion, inputs, guess), way)[0][0], way, axis=1)


def doubled(compose: Callable[[T, T], T], maps: T, way: int = 1) -> T:
    """Each map along the last axis, composed with all before it. The first must ignore its input.

    `lax.associative_scan` would compile every level separately.
    """

    def double(level: Array, maps: T) -> T:
        return compose(jax.tree.map(lambda a: jnp.roll(a, way * (1 << level), axis=-1), maps), maps)

    return lax.fori_loop(0, (jax.tree.leaves(maps)[0].shape[-1] - 1).bit_length(), double, maps)


def at_most_zero(logs: Array) -> tuple[Array, Array]:
    top = lax.stop_gradient(logs).max(0)
    return jnp.maximum(logs - top, -HUGE), top

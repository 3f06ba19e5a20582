"""Partitions of a sample, from which a mixture's restarts begin.

No one kind of start finds the best optimum on all data, so the restarts cycle through four:

0. greedy k-means++ on standardised columns, then Lloyd's steps;
1. the same without Lloyd's steps;
2. k-means++ on whitened columns;
3. a random partition.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxem.data.rows import Rows
from jaxem.kernels.linalg import factor
from jaxem.kernels.precision import einsum, matmul
from jaxem.trees import divide_or

_KINDS = _LLOYD, _SEEDS, _WHITENED, _RANDOM = range(4)
# EM goes on from where these leave off, so they need not converge.
_LLOYD_STEPS = 10
# Wider data is only standardised: a diagonal model should never pay for a D × D matrix.
_MOST_WHITENED_DIMS = 256
# Added to the correlation matrix, so that whitening does not blow up rounding errors in collinear columns.
_WHITENING_RIDGE = 1e-3
# Up to this K × D, distances come from differences, which resolve narrow clusters that lie far apart.
_MOST_EXACT_ENTRIES = 256

Labels = Int[Array, " rows"]
Columns = Float[Array, "dims rows"]


def partition(key: Array, x: Float[Array, "rows dims"], weights: Array, n_parts: int, index: Array | int) -> Labels:
    """The labels for restart `index`."""
    kind, trials = index % len(_KINDS), 2 + int(math.log(n_parts))
    uniforms = jax.random.uniform(key, (n_parts * trials + len(x),), jnp.float32)
    z = _standardise(x, weights, whiten=kind == _WHITENED)
    labels = _seed(uniforms[len(x) :].reshape(n_parts, trials), z, weights)
    labels = _lloyd(z, weights, labels, n_parts, jnp.where(kind == _LLOYD, _LLOYD_STEPS, 0))
    return jnp.where(kind == _RANDOM, (uniforms[: len(x)] * n_parts).astype(labels.dtype), labels)


def _standardise(x: Float[Array, "rows dims"], weights: Array, whiten: Array | bool) -> Columns:
    shares, offsets = weights / weights.sum(), (x - x[0]).T
    offsets -= matmul(offsets, shares)[:, None]
    spread = jnp.sqrt(matmul(offsets * offsets, shares))
    z = divide_or(offsets, jnp.where(spread > jnp.finfo(x.dtype).eps * jnp.abs(x[0]), spread, 0)[:, None], 0)
    if not 1 < len(z) <= _MOST_WHITENED_DIMS:
        return z
    correlation = jnp.where(whiten, einsum("in,jn->ij", z * shares, z), 0)
    return matmul(factor((correlation + _WHITENING_RIDGE * jnp.eye(len(z)))[None])[1][0], z)


def _distances(centres: Float[Array, "centres dims"], z: Columns) -> Float[Array, "centres rows"]:
    if centres.size <= max(_MOST_EXACT_ENTRIES, len(z)):
        return jnp.square(z - centres[:, :, None]).sum(1)
    return jnp.square(centres).sum(1)[:, None] - 2 * matmul(centres, z) + jnp.square(z).sum(0)


def _seed(uniforms: Float[Array, "parts trials"], z: Columns, weights: Array) -> Labels:
    """Each centre is the best of a few rows, drawn by their squared distance from the centres so far."""

    def add_centre(part: Array, carry: tuple[Array, Labels]) -> tuple[Array, Labels]:
        nearest, labels = carry
        first = part == 0
        ends = jnp.cumsum(weights * jnp.where(first, 1, nearest))
        targets = jnp.where(first, uniforms[0, 0], uniforms[part]) * ends[-1]
        candidates = z[:, jnp.minimum((ends <= targets[:, None]).sum(1), len(ends) - 1)].T
        best = jnp.argmin(matmul(jnp.minimum(nearest, _distances(candidates, z)), weights))
        distance = _distances(candidates[best][None], z)[0]
        return jnp.minimum(nearest, distance), jnp.where(distance < nearest, part, labels)

    start = jnp.full_like(weights, jnp.inf), jnp.zeros(len(weights), int)
    return lax.fori_loop(0, len(uniforms), add_centre, start)[1]


def _lloyd(z: Columns, weights: Array, labels: Labels, n_parts: int, steps: Array) -> Labels:
    x, cost = z.T, 2 * (n_parts + len(z)) * z.itemsize

    def part_sums(chunk: tuple[Array, Labels], weights: Array) -> tuple[Array, Array]:
        members = jnp.where(chunk[1] == jnp.arange(n_parts)[:, None], weights, 0)
        return members.sum(1, keepdims=True), matmul(members, chunk[0])

    def step(_: Array, labels: Labels) -> Labels:
        mass, sums = Rows((x, labels), weights).sum(part_sums, cost)
        centres = divide_or(sums, mass, 0)
        return Rows(x).map(lambda chunk: jnp.argmin(_distances(centres, chunk.T), axis=0), cost)

    return lax.fori_loop(0, steps, step, labels)

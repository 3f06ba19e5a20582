"""The two forms in plain XLA, for one chunk. They are the specification of the Mosaic kernels.

Rows lie along the last axis, so a chunk is (D, n) and its logits are (K, n). Every operation is then vectorised over
rows however small D and K are, and both products of the feature form reach the CPU's fast matrix library.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxem.kernels.forms import Centred, Moments, Polynomial
from jaxem.kernels.precision import einsum, matmul

Columns = Float[Array, "dims rows"]
Logits = Float[Array, "components rows"]

# XLA would otherwise recompute a product, or a strided read, inside each operation that uses it.
materialise = lax.optimization_barrier
# The CPU does best on one component at a time, unless that leaves fewer than this many entries for each operation.
_CPU_ENTRIES = 1 << 15
# Up to this many columns, a triangular product written out entry by entry beats a matrix product.
_FEW_DIMS = 4


def responsibilities(logits: Logits, weights: Float[Array, " rows"]) -> tuple[Logits, Float[Array, ""]]:
    """The softmax over components times the row weights, and the weighted log-likelihood."""
    logits = materialise(logits)
    top = materialise(lax.stop_gradient(logits).max(0))
    scaled = materialise(jnp.exp(logits - top))
    total = scaled.sum(0)
    return scaled * (weights / total), (weights * (top + jnp.log(total))).sum()


class Features:
    """The feature form: logits = W φ + b and sums = R φᵀ. Under `vmap` over W, φ is built once."""

    def __init__(self, form: Polynomial) -> None:
        self.bias, linear, quadratic = form
        self.dims = linear.shape[1]
        self.order = 1 if quadratic is None else quadratic.ndim
        if quadratic is not None and self.order == 3:
            left, right = self.pairs = np.triu_indices(self.dims)
            quadratic = quadratic[:, left, right] * np.where(left == right, 1, 2).astype(linear.dtype)
        self.coefficients = linear if quadratic is None else jnp.concatenate([linear, quadratic], axis=1)

    def row_bytes(self) -> tuple[int, int]:
        """Working memory per row: for each restart, and shared by all."""
        components, features = self.coefficients.shape
        return 2 * components * self.bias.itemsize, (features + self.dims) * self.bias.itemsize

    def features(self, z: Columns) -> Float[Array, "features rows"]:
        if self.order == 1:
            return z
        if self.order == 2:
            return jnp.concatenate([z, z * z])
        # With a row of ones as the partner of the linear terms, one fused gather writes every feature.
        padded = materialise(jnp.pad(z, ((0, 1), (0, 0)), constant_values=1))
        left = np.concatenate([np.arange(self.dims), self.pairs[0]])
        right = np.concatenate([np.full(self.dims, self.dims), self.pairs[1]])
        return padded[left] * padded[right]

    def logits(self, features: Float[Array, "features rows"]) -> Logits:
        return materialise(matmul(self.coefficients, features)) + self.bias[:, None]

    def sums(self, z: Columns, weights: Float[Array, " rows"]) -> tuple[Array, Array, Array]:
        features = self.features(z)
        resp, log_likelihood = responsibilities(self.logits(features), weights)
        return log_likelihood, resp.sum(1), einsum("kn,fn->kf", resp, features)

    def moments(self, log_likelihood: Array, mass: Array, sums: Array) -> Moments:
        """Unpacks the total of `sums`."""
        first, second = sums[:, : self.dims], sums[:, self.dims :]
        if self.order == 3:
            slot = np.empty((self.dims, self.dims), int)
            slot[self.pairs] = slot[self.pairs[::-1]] = np.arange(second.shape[1])
            second = second[:, slot]
        return Moments(log_likelihood, mass, first, None if self.order == 1 else second)


def centred_row_bytes(form: Centred) -> int:
    components, dims = form.means.shape
    at_once = 1 if jax.default_backend() == "cpu" else components
    return 2 * (components + dims * at_once) * form.means.itemsize


def centred_logits(form: Centred, x: Columns) -> Logits:
    def distance(mean: Array, whiten: Array) -> Array:
        if whiten.ndim == 1:
            return matmul(whiten * whiten, jnp.square(x - mean[:, None]))
        return jnp.square(matmul(whiten, x - mean[:, None])).sum(0)

    if len(x) > _FEW_DIMS:
        return form.bias[:, None] - 0.5 * _each_component(distance, x, form.means, form.whiten)
    offsets, whiten = _offsets(form, x), form.whiten[..., None]
    if form.whiten.ndim == 2:
        y = [whiten[:, i] * offset for i, offset in enumerate(offsets)]
    else:
        y = [sum(whiten[:, i, j] * offsets[j] for j in range(i + 1)) for i in range(len(x))]
    return form.bias[:, None] - 0.5 * sum(entry * entry for entry in y)


def centred_moments(form: Centred, x: Columns, weights: Float[Array, " rows"]) -> Moments:
    resp, log_likelihood = responsibilities(centred_logits(form, x), weights)
    return Moments(log_likelihood, resp.sum(1), *moments_about(form.means, x, resp, full=form.whiten.ndim == 3))


def moments_about(means: Float[Array, "components dims"], x: Columns, resp: Logits, full: bool) -> tuple[Array, Array]:
    """Σ r (x − mean) and Σ r (x − mean)(x − mean)ᵀ, or the diagonal of that, for each component."""

    def moments(mean: Array, r: Array) -> tuple[Array, Array]:
        offset = x - mean[:, None]
        if not full:
            return matmul(offset, r), matmul(offset * offset, r)
        weighted = offset * r
        return weighted.sum(1), einsum("in,jn->ij", weighted, offset)

    return _each_component(moments, x, means, resp)


def _offsets(form: Centred, x: Columns) -> list[Logits]:
    return [x[i] - form.means[:, i, None] for i in range(len(x))]


def _each_component(function: Callable[..., Any], x: Columns, *stacks: Array) -> Any:
    if jax.default_backend() != "cpu" or x.size * len(stacks[0]) <= 8 * _CPU_ENTRIES or len(x) <= _FEW_DIMS:
        return jax.vmap(function)(*stacks)
    return lax.map(lambda entries: function(*entries), stacks)

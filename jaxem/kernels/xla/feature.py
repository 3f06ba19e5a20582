"""The feature form: logits = W φ + b and sums = R φᵀ. Under `vmap` over W, φ is built once for all restarts."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.kernels.forms import Moments, Polynomial
from jaxem.kernels.xla.layout import Layout, Logits, materialise, softmax, sum_rows
from jaxem.precision import einsum

# From this many columns on, linear and diagonal features are faster without a transposition.
_WIDE_ROW = 16


class FeatureForm:
    """A polynomial with its coefficients packed, once for a whole pass.

    `layout` is that of z and its features.
    """

    def __init__(self, form: Polynomial) -> None:
        self.bias, linear, quadratic = form
        self.dims = linear.shape[1]
        self.squares, self.products = (quadratic is not None and quadratic.ndim == ndim for ndim in (2, 3))
        self.layout = Layout(not self.products and self.dims >= _WIDE_ROW)
        if quadratic is not None and self.products:
            left, right = self.pairs = np.triu_indices(self.dims)
            quadratic = quadratic[:, left, right] * np.where(left == right, 1, 2).astype(linear.dtype)
        self.coefficients = linear if quadratic is None else jnp.concatenate([linear, quadratic], axis=1)
        self._slopes = [linear, quadratic] if self.squares and self.layout.rows_first else [self.coefficients]

    def row_bytes(self) -> tuple[int, int]:
        """Working memory per row: for each restart, and shared by all."""
        components, features = self.coefficients.shape
        return 2 * components * self.bias.itemsize, (features + self.dims) * self.bias.itemsize

    def features(self, z: Array) -> list[Array]:
        """z, then its squares or the upper triangle of z zᵀ. One fused loop writes each part: concatenation is slow."""
        if self.products:
            with_ones = materialise(jnp.pad(z, ((0, 1), (0, 0)), constant_values=1))
            left = np.concatenate([np.arange(self.dims), self.pairs[0]])
            right = np.concatenate([np.full(self.dims, self.dims), self.pairs[1]])
            return [with_ones[left] * with_ones[right]]
        if not self.squares:
            return [materialise(z)]
        if self.layout.rows_first:  # A second product costs less than joining short rows.
            z = materialise(z)
            return [z, materialise(self.layout.columnwise(jnp.square, z))]
        return [(z * jnp.where(np.array([True, False])[:, None, None], 1, z)).reshape(-1, z.shape[1])]

    def logits(self, features: list[Array]) -> Logits:
        terms = map(partial(einsum, f"{self.layout.axes('f')},kf->kn"), features, self._slopes)
        return sum(map(materialise, terms), self.bias[:, None])

    def sums(self, z: Array, weights: Float[Array, " rows"]) -> tuple[Array, Array, Array]:
        features = self.features(z)
        resp, log_likelihood = softmax(self.logits(features), weights)
        return log_likelihood, resp.sum(1), self.weighted(resp, features)

    def weighted(self, resp: Logits, features: list[Array]) -> Float[Array, "components features"]:
        return jnp.hstack([sum_rows(f"kn,{self.layout.axes('f')}->kf", resp, part) for part in features])

    def moments(self, log_likelihood: Array, mass: Array, sums: Array) -> Moments:
        """Unpacks the total of `sums`."""
        first, second = sums[:, : self.dims], sums[:, self.dims :]
        if self.products:
            slot = np.empty((self.dims, self.dims), int)
            slot[self.pairs] = slot[self.pairs[::-1]] = np.arange(second.shape[1])
            second = second[:, slot]
        return Moments(log_likelihood, mass, first, second if self.squares or self.products else None)

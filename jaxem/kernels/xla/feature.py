"""The feature form: logits = W φ + b and sums = R φᵀ. Under `vmap` over W, φ is built once for all restarts."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.kernels.forms import Moments, Polynomial
from jaxem.kernels.xla.layout import Layout, materialise
from jaxem.precision import einsum

# From this many columns on, linear and diagonal features are faster without a transposition.
_WIDE_ROW = 16


class FeatureForm:
    """A polynomial with its coefficients packed, once for a whole pass.

    `layout` is that of z and its features, and `logit_layout` that of the logits.
    """

    def __init__(self, form: Polynomial) -> None:
        self.bias, linear, quadratic = form
        components, self.dims = linear.shape
        self.squares, self.products = (quadratic is not None and quadratic.ndim == ndim for ndim in (2, 3))
        self.layout = Layout(not self.products and self.dims >= _WIDE_ROW)
        self.logit_layout = Layout(self.layout.rows_first and components > self.dims)
        if quadratic is not None and self.products:
            left, right = self.pairs = np.triu_indices(self.dims)
            quadratic = quadratic[:, left, right] * np.where(left == right, 1, 2).astype(linear.dtype)
        self.coefficients = linear if quadratic is None else jnp.concatenate([linear, quadratic], axis=1)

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
        if self.layout != self.logit_layout:  # With few components, a second product costs less than joining.
            z = materialise(z)
            return [z, materialise(z * z)]
        axis = self.layout.across
        z, linear = jnp.expand_dims(z, axis), np.array([True, False]).reshape(2, *[1] * (2 - axis))
        powers = z * jnp.where(linear, 1, z)
        return [powers.reshape((len(z), -1) if self.layout.rows_first else (-1, z.shape[-1]))]

    def logits(self, features: list[Array]) -> Array:
        product = partial(einsum, f"{self.layout.axes('f')},kf->{self.logit_layout.axes('k')}")
        terms = map(product, features, jnp.split(self.coefficients, len(features), axis=1))
        return sum(map(materialise, terms), self.logit_layout.for_all_rows(self.bias))

    def sums(self, z: Array, weights: Float[Array, " rows"]) -> tuple[Array, Array, Array]:
        features, layout = self.features(z), self.logit_layout
        resp, log_likelihood = layout.softmax(self.logits(features), weights)
        sums = [einsum(f"{layout.axes('k')},{self.layout.axes('f')}->kf", resp, part) for part in features]
        return log_likelihood, resp.sum(layout.rows), jnp.hstack(sums)

    def moments(self, log_likelihood: Array, mass: Array, sums: Array) -> Moments:
        """Unpacks the total of `sums`."""
        first, second = sums[:, : self.dims], sums[:, self.dims :]
        if self.products:
            slot = np.empty((self.dims, self.dims), int)
            slot[self.pairs] = slot[self.pairs[::-1]] = np.arange(second.shape[1])
            second = second[:, slot]
        return Moments(log_likelihood, mass, first, second if self.squares or self.products else None)

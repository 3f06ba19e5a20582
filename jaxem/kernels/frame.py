"""Gaussians as polynomials in a common frame, and how much that expansion cancels.

Expanding (x − μ)ᵀ Σ⁻¹ (x − μ) into powers of x makes a chunk two matrix products, but it cancels where a component
is narrow and far from the origin. A frame that is centred and whitened for all components at once cancels the least.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxem.kernels.forms import Centred, Moments, Polynomial
from jaxem.kernels.linalg import Stack, diagonal, factor, outer, product, sandwich, times, transpose
from jaxem.kernels.xla.layout import Layout
from jaxem.trees import per_row


def condition_limit(dtype: jnp.dtype) -> float:
    """The cancellation that the feature form may have. It keeps errors below 1e-4 in float32 and 1e-10 in float64."""
    return 400.0 if dtype == jnp.float32 else 1e5


class Gaussians(NamedTuple):
    """Weighted components. A stack of one covariance is shared by all."""

    log_weights: Float[Array, " components"]
    means: Float[Array, "components dims"]
    covariances: Stack

    def centred(self) -> Centred:
        root, whiten = factor(self.covariances)
        bias = self.log_weights - jnp.log(diagonal(root)).sum(1) - 0.5 * self.means.shape[1] * jnp.log(2 * jnp.pi)
        return Centred(bias, self.means, whiten, root)


class Frame(NamedTuple):
    """z = whiten (x − centre). `root` and `whiten` are stacks of one."""

    centre: Float[Array, " dims"]
    root: Stack
    whiten: Stack

    def enter(self, chunk: Array, layout: Layout) -> Array:
        table = layout.read(chunk, self.centre.dtype)
        if self.whiten.ndim == 2:
            return layout.columnwise(lambda x, centre, scale: (x - centre) * scale, table, self.centre, self.whiten[0])
        return layout.apply(self.whiten[0], layout.columnwise(jnp.subtract, table, self.centre))


class Expansion(NamedTuple):
    """The components in a frame. A shared quadratic term stays out of the polynomial, since no softmax needs it.

    `inexact` marks the components whose terms cancel too much.
    """

    frame: Frame
    polynomial: Polynomial
    means: Float[Array, "components dims"]
    shared_precision: Float[Array, "dims dims"] | None
    inexact: Bool[Array, " components"]

    @property
    def cancels(self) -> Bool[Array, ""]:
        return self.inexact.any()

    def shared_term(self, z: Array, layout: Layout) -> Array | float:
        """What each row's logits have beyond the polynomial."""
        if self.shared_precision is None:
            return 0.0
        return -0.5 * (z * layout.apply(self.shared_precision, z)).sum(layout.across)

    def shared_moment(self, z: Array, weights: Float[Array, " rows"], layout: Layout) -> Stack | None:
        """The second moment of all components together, where the polynomial has none."""
        return None if self.shared_precision is None else layout.contract(z * layout.for_each_row(weights), z)[None]

    def about_means(self, log_likelihood: Array, mass: Array, first: Array, second: Stack) -> tuple[Moments, Array]:
        """Moves moments from the frame's origin to each mean, and back into the data's units.

        Also returns the size of the terms behind each variance, which its rounding error is proportional to.
        """
        size = times(jnp.square(self.frame.root), diagonal(second))
        about_mean = first - mass[:, None] * self.means
        second = second - outer(first, self.means, second) - outer(self.means, about_mean, second)
        first, second = times(self.frame.root, about_mean), sandwich(self.frame.root, second)
        return Moments(log_likelihood, mass, first, second), size


def common_frame(gaussians: Gaussians, pool: Callable[[Any], Any] = lambda own: own) -> Frame:
    """One frame for all components, and through `pool` for all restarts, whitened by their mean covariance.

    Each column is centred nearest to the components that are narrowest in it, since they cancel the most. In sparse
    data, that puts the origin on the common value.
    """
    log_weights, means, covariances = lax.stop_gradient(gaussians)
    weights = jnp.exp(log_weights)
    pull = (weights > 0)[:, None] / diagonal(covariances) / len(means)
    moment, total, pooled = pool(((pull * means).sum(0), pull.sum(0), _pooled(weights, covariances)))
    return Frame(moment / total, *factor(pooled))


def central_frame(gaussians: Gaussians) -> Frame:
    """Centred on the mixture's mean, so that it suits the bulk of the components whatever a narrow few may need."""
    log_weights, means, covariances = lax.stop_gradient(gaussians)
    weights = jnp.exp(log_weights)
    return Frame((weights[:, None] * means).sum(0) / weights.sum(), *factor(_pooled(weights, covariances)))


def _pooled(weights: Array, covariances: Stack) -> Stack:
    return covariances if len(covariances) == 1 else (per_row(weights, covariances) * covariances).sum(0)[None]


def expand(form: Centred, frame: Frame) -> Expansion:
    means = times(frame.whiten, form.means - frame.centre)
    whiten, root = product(form.whiten, frame.root), product(frame.whiten, form.root)
    precision = product(transpose(whiten), whiten)
    y = times(whiten, means)
    shared = precision.ndim == 3 and len(precision) < len(means)
    polynomial = Polynomial(
        form.bias - 0.5 * (y * y).sum(1), times(transpose(whiten), y), None if shared else -0.5 * precision
    )
    # κ_kj = Σ_i |Σ⁻¹|_ij (|Σ|_ij + |μ_i μ_j|) is the size of the terms for column j, whose sum is of order one.
    # Rounding errors in different columns add as a random walk.
    spread = jnp.abs(precision * product(root, transpose(root)))
    kappa = jnp.abs(means) * times(jnp.abs(precision), jnp.abs(means)) + (spread.sum(2) if root.ndim == 3 else spread)
    accurate = jnp.linalg.norm(lax.stop_gradient(kappa), axis=1) <= condition_limit(means.dtype)
    # Invalid parameters score NaN in either form, so they need not slow down the restarts beside them.
    inexact = ~accurate & jnp.isfinite(form.bias) & ~jnp.isnan(form.bias).any()
    return Expansion(frame, polynomial, means, precision[0] if shared else None, inexact)

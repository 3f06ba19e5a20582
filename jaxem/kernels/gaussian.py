"""A pass of Gaussian components over rows, in the fastest form that is accurate for these parameters.

The feature form expands (x − μ)ᵀ Σ⁻¹ (x − μ) into powers of x, which makes a chunk two matrix products but cancels
where a component is narrow and far from the origin. So it works in a frame that is centred and whitened for all
components at once, and gives way to the centred form where the cancellation is still too large.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxem.data.rows import Rows
from jaxem.kernels import mosaic, xla
from jaxem.kernels.forms import Centred, Moments, Polynomial
from jaxem.kernels.linalg import Stack, diagonal, factor, outer, product, sandwich, times, transpose
from jaxem.kernels.precision import einsum, matmul
from jaxem.trees import any_in_batch

T = TypeVar("T")

# Below this many multiplications a pass is so short that compiling a second form would never repay itself.
_SMALL_PASS = 1 << 21


def condition_limit(dtype: jnp.dtype) -> float:
    """The cancellation that the feature form may have. It keeps errors below 1e-4 in float32 and 1e-10 in float64."""
    return 400.0 if dtype == jnp.float32 else 1e5


class Gaussians(NamedTuple):
    """Weighted components. Matrices with K = 1 are shared by all."""

    log_weights: Float[Array, " components"]
    means: Float[Array, "components dims"]
    covariances: Stack


class _Frame(NamedTuple):
    """z = whiten (x − centre). `root` and `whiten` are stacks of one."""

    centre: Float[Array, " dims"]
    root: Stack
    whiten: Stack

    def enter(self, chunk: Array) -> xla.Columns:
        offset = _columns(chunk, self.centre.dtype) - self.centre[:, None]
        if self.whiten.ndim == 2:
            return xla.materialise(offset * self.whiten[0, :, None])
        return matmul(self.whiten[0], offset)


class _Expansion(NamedTuple):
    """The components in a frame. A shared quadratic term stays out of the polynomial, since no softmax needs it."""

    frame: _Frame
    polynomial: Polynomial
    means: Float[Array, "components dims"]
    shared_precision: Float[Array, "dims dims"] | None
    cancels: Bool[Array, ""]


def moments(gaussians: Gaussians, rows: Rows) -> Moments:
    """The log-likelihood, and the moments of x − mean in the shape of the covariances."""
    return _in_best_form(gaussians, rows, partial(_feature_moments, rows), partial(_centred_moments, rows))


def scores(gaussians: Gaussians, rows: Rows, reduce: Callable[[xla.Logits], T]) -> T:
    """`reduce` of each chunk's log joint (K, n), joined along the rows."""

    def by_features(expansion: _Expansion) -> T:
        features = xla.Features(expansion.polynomial)

        def score(chunk: Array) -> T:
            z = expansion.frame.enter(chunk)
            logits = features.logits(features.features(z))
            if expansion.shared_precision is not None:
                logits -= 0.5 * (z * matmul(expansion.shared_precision, z)).sum(0)
            return reduce(logits)

        return rows.map(score, sum(features.row_bytes()))

    def by_centring(form: Centred) -> T:
        form, dtype = _for_each_component(form), form.means.dtype
        return rows.map(lambda x: reduce(xla.centred_logits(form, _columns(x, dtype))), xla.centred_row_bytes(form))

    return _in_best_form(gaussians, rows, by_features, by_centring)


def _in_best_form(
    gaussians: Gaussians, rows: Rows, by_features: Callable[[_Expansion], T], by_centring: Callable[[Centred], T]
) -> T:
    log_weights, means, covariances = gaussians
    root, whiten = factor(covariances)
    bias = log_weights - jnp.log(diagonal(root)).sum(1) - 0.5 * means.shape[1] * jnp.log(2 * jnp.pi)
    form = Centred(bias, means, whiten, root)
    work = len(rows) * (rows.restarts or 1) * len(means) * covariances[0].size
    if work < _SMALL_PASS and rows.implementation != "mosaic":
        return by_centring(form)
    expansion = _expand(form, _common_frame(lax.stop_gradient(gaussians), rows))
    return lax.cond(any_in_batch(expansion.cancels), lambda: by_centring(form), lambda: by_features(expansion))


def _common_frame(gaussians: Gaussians, rows: Rows) -> _Frame:
    """One frame for all components and restarts, whitened by their mean covariance.

    Each column is centred nearest to the components that are narrowest in it, since they cancel the most. In sparse
    data, that puts the origin on the common value.
    """
    log_weights, means, covariances = gaussians
    weights = jnp.exp(log_weights)
    pull = (weights > 0)[:, None] / diagonal(covariances) / len(means)
    pooled = covariances if len(covariances) == 1 else einsum("k,k...->...", weights, covariances)[None]
    moment, total, pooled = rows.pool(((pull * means).sum(0), pull.sum(0), pooled))
    return _Frame(moment / total, *factor(pooled))


def _expand(form: Centred, frame: _Frame) -> _Expansion:
    means = times(frame.whiten, form.means - frame.centre)
    whiten, root = product(form.whiten, frame.root), product(frame.whiten, form.root)
    precision = product(transpose(whiten), whiten)
    y = times(whiten, means)
    shared = precision.ndim == 3 and len(precision) < len(means)
    polynomial = Polynomial(
        form.bias - 0.5 * (y * y).sum(1), times(transpose(whiten), y), None if shared else -0.5 * precision
    )
    # κ_kj = Σ_i |Σ⁻¹|_ij (|Σ|_ij + |μ_i μ_j|) is the size of column j's terms, which add up to about 1 at most.
    # Rounding errors in different columns add as a random walk.
    spread = jnp.abs(precision * product(root, transpose(root)))
    kappa = jnp.abs(means) * times(jnp.abs(precision), jnp.abs(means)) + (spread.sum(2) if root.ndim == 3 else spread)
    accurate = jnp.linalg.norm(lax.stop_gradient(kappa), axis=1) <= condition_limit(means.dtype)
    cancels = (~accurate & jnp.isfinite(form.bias)).any() & ~jnp.isnan(form.bias).any()
    return _Expansion(frame, polynomial, means, precision[0] if shared else None, cancels)


def _feature_moments(rows: Rows, expansion: _Expansion) -> Moments:
    frame, polynomial, means, shared_precision, _ = expansion
    features, on_kernel = xla.Features(polynomial), _takes_kernel(polynomial, rows)

    def chunk_sums(chunk: Array, weights: Array) -> tuple:
        z = frame.enter(chunk)
        sums = mosaic.feature_moments(polynomial, z.T, weights) if on_kernel else features.sums(z, weights)
        return sums, None if shared_precision is None else einsum("in,jn->ij", z * weights, z)

    cost = (mosaic.row_bytes(polynomial), 2 * means[0].nbytes) if on_kernel else features.row_bytes()
    sums, gram = rows.sum(chunk_sums, *cost)
    log_likelihood, mass, first, second = sums if on_kernel else features.moments(*sums)
    if shared_precision is not None:
        log_likelihood, second = log_likelihood - 0.5 * (shared_precision * gram).sum(), gram[None]
    # Move the moments from the frame's origin to each mean, and back into the data's units.
    about_mean = first - mass[:, None] * means
    second = second - outer(first, means, second) - outer(means, about_mean, second)
    return Moments(log_likelihood, mass, times(frame.root, about_mean), sandwich(frame.root, second))


def _centred_moments(rows: Rows, shared_form: Centred) -> Moments:
    form, dtype = _for_each_component(shared_form), shared_form.means.dtype
    if _takes_kernel(form, rows):
        total = rows.sum(
            lambda x, weights: mosaic.centred_moments(form, x.reshape(len(x), -1).astype(dtype), weights),
            mosaic.row_bytes(form),
        )
    else:
        total = rows.sum(lambda x, w: xla.centred_moments(form, _columns(x, dtype), w), xla.centred_row_bytes(form))
    assert total.second is not None
    return total if len(shared_form.root) == len(form.root) else total._replace(second=total.second.sum(0)[None])


def _takes_kernel(form: Polynomial | Centred, rows: Rows) -> bool:
    if rows.implementation == "auto":
        return mosaic.proven(form) and mosaic.obstacle(form) is None
    if rows.implementation == "mosaic" and (obstacle := mosaic.obstacle(form)):
        raise ValueError(f'implementation="mosaic" cannot run here: {obstacle}. Use "auto" or "xla".')
    return rows.implementation == "mosaic"


def _for_each_component(form: Centred) -> Centred:
    whiten, root = (jnp.broadcast_to(a, (len(form.means), *a.shape[1:])) for a in (form.whiten, form.root))
    return form._replace(whiten=whiten, root=root)


def _columns(chunk: Array, dtype: jnp.dtype) -> xla.Columns:
    return xla.materialise(chunk.reshape(len(chunk), -1).T.astype(dtype))

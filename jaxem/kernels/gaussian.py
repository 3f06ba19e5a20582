"""A pass of Gaussian components over rows, in the fastest form that is accurate for these parameters."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxem.data.rows import Rows
from jaxem.kernels import mosaic
from jaxem.kernels.forms import Centred, Moments, Polynomial
from jaxem.kernels.frame import Expansion, Gaussians, common_frame, expand
from jaxem.kernels.linalg import sandwich, times
from jaxem.kernels.xla import centred
from jaxem.kernels.xla.feature import FeatureForm
from jaxem.kernels.xla.layout import Layout
from jaxem.kernels.xla.screened import Screened, most_rounds
from jaxem.trees import any_in_batch

T = TypeVar("T")

# Below this many multiplications a pass is so short that compiling a second form would never repay itself.
_SMALL_PASS = 1 << 21
# Likewise for the screen, in entries of y.
_SMALL_SCREEN = 1 << 23


def moments(gaussians: Gaussians, rows: Rows) -> Moments:
    """The log-likelihood, and the moments of x − mean in the shape of the covariances."""
    return _in_best_form(gaussians, rows, partial(_feature_moments, rows), partial(_centred_moments, rows))


def scores(gaussians: Gaussians, rows: Rows, reduce: Callable[[Float[Array, "components rows"]], T]) -> T:
    """`reduce` of each chunk's log joint, joined along the rows."""

    def by_features(expansion: Expansion) -> T:
        form, precision = FeatureForm(expansion.polynomial), expansion.shared_precision
        layout = form.layout

        def score(chunk: Array) -> T:
            z = expansion.frame.enter(chunk, layout)
            logits = form.logits(form.features(z))
            if precision is not None:
                logits -= 0.5 * (z * layout.apply(precision, z)).sum(layout.across, keepdims=True)
            return reduce(layout.by_component(logits))

        return rows.map(score, sum(form.row_bytes()))

    def by_centring(form: Centred, expansion: Expansion | None) -> T:
        def whole(rows: Rows) -> T:
            return rows.map(lambda chunk: reduce(centred.logits(form, chunk)), centred.row_bytes(form))

        if expansion is None:
            return whole(rows)
        screen, cost = _screen(form, expansion, whole, lambda screened: reduce(screened.logits().T))
        return rows.map(screen, sum(cost))

    return _in_best_form(gaussians, rows, by_features, by_centring)


def needs_centring(gaussians: Gaussians) -> Array:
    return expand(gaussians.centred(), common_frame(gaussians)).cancels


def _in_best_form(
    gaussians: Gaussians,
    rows: Rows,
    by_features: Callable[[Expansion], T],
    by_centring: Callable[[Centred, Expansion | None], T],
) -> T:
    """Calls one of the two. The second is given the expansion if it is worth screening with."""
    _, means, covariances = gaussians
    form, pairs = gaussians.centred(), len(rows) * (rows.restarts or 1) * len(means)
    if pairs * covariances[0].size < _SMALL_PASS and rows.implementation != "mosaic":
        return by_centring(form, None)
    expansion = expand(form, common_frame(gaussians, rows.pool))
    # A batch would be screened only as well as its worst member, and restarts that need it run alone.
    screens = most_rounds(form) and pairs * means.shape[1] >= _SMALL_SCREEN and rows.restarts is None
    rough = lax.stop_gradient(expansion) if screens else None
    return lax.cond(any_in_batch(expansion.cancels), lambda: by_centring(form, rough), lambda: by_features(expansion))


def _feature_moments(rows: Rows, expansion: Expansion) -> Moments:
    frame, polynomial, means, shared_precision, _ = expansion
    form, on_kernel = FeatureForm(polynomial), _takes_kernel(polynomial, rows)
    layout = Layout(rows_first=True) if on_kernel else form.layout

    def chunk_sums(chunk: Array, weights: Array) -> tuple:
        z = frame.enter(chunk, layout)
        sums = mosaic.feature_moments(polynomial, z, weights) if on_kernel else form.sums(z, weights)
        return sums, None if shared_precision is None else layout.contract(z * layout.for_each_row(weights), z)

    cost = (mosaic.row_bytes(polynomial), 2 * means[0].nbytes) if on_kernel else form.row_bytes()
    sums, gram = rows.sum(chunk_sums, *cost)
    log_likelihood, mass, first, second = sums if on_kernel else form.moments(*sums)
    if shared_precision is not None:
        log_likelihood, second = log_likelihood - 0.5 * (shared_precision * gram).sum(), gram[None]
    assert second is not None
    return expansion.about_means(log_likelihood, mass, first, second)


def _centred_moments(rows: Rows, form: Centred, expansion: Expansion | None) -> Moments:
    if _takes_kernel(form, rows):
        return _kernel_moments(rows, form)

    def whole(rows: Rows) -> Moments:
        return rows.sum(partial(centred.moments, form), centred.row_bytes(form))

    if expansion is None:
        total = whole(rows)
    else:
        screen, cost = _screen(form, expansion, whole, Screened.moments)
        total = rows.sum(screen, *cost)
    assert total.second is not None
    return total._replace(first=times(form.root, total.first), second=sandwich(form.root, total.second))


def _screen(
    form: Centred, expansion: Expansion, whole: Callable[[Rows], T], sparse: Callable[..., T]
) -> tuple[Callable[..., T], tuple[int, int]]:
    """A function of a chunk and any weights that gives `sparse` of its survivors or else `whole`; and its cost."""
    rough = FeatureForm(expansion.polynomial)

    def screen(chunk: Array, *weights: Array) -> T:
        screened = Screened(form, rough, chunk, expansion.frame.enter(lax.stop_gradient(chunk), rough.layout))
        inner = Rows(chunk, weights[0] if weights else None)
        return lax.cond(screened.crowded(), lambda: whole(inner), lambda: sparse(screened, *weights))

    own, shared = rough.row_bytes()
    return screen, (2 * own + shared, shared)


def _kernel_moments(rows: Rows, shared: Centred) -> Moments:
    whiten, root = (jnp.broadcast_to(a, (len(shared.means), *a.shape[1:])) for a in (shared.whiten, shared.root))
    form, layout = shared._replace(whiten=whiten, root=root), Layout(rows_first=True)
    total = rows.sum(lambda x, w: mosaic.centred_moments(form, layout.read(x, root.dtype), w), mosaic.row_bytes(form))
    assert total.second is not None
    return total if len(shared.root) == len(root) else total._replace(second=total.second.sum(0, keepdims=True))


def _takes_kernel(form: Polynomial | Centred, rows: Rows) -> bool:
    if rows.implementation == "auto":
        return mosaic.proven(form) and mosaic.obstacle(form) is None
    if rows.implementation == "mosaic" and (obstacle := mosaic.obstacle(form)):
        raise ValueError(f'implementation="mosaic" cannot run here: {obstacle}. Use "auto" or "xla".')
    return rows.implementation == "mosaic"

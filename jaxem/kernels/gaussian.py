"""A pass of Gaussian components over rows, in the fastest form that is accurate for these parameters."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxem.data.rows import Rows
from jaxem.kernels import mosaic
from jaxem.kernels.dispatch import polynomial_moments, takes_kernel
from jaxem.kernels.forms import Centred, Moments
from jaxem.kernels.frame import Expansion, Gaussians, common_frame, condition_limit, expand
from jaxem.kernels.linalg import diagonal
from jaxem.kernels.xla import centred
from jaxem.kernels.xla.feature import FeatureForm
from jaxem.kernels.xla.layout import Layout
from jaxem.kernels.xla.screened import Screened, most_rounds
from jaxem.trees import any_in_batch, zeros_like

T = TypeVar("T")

# Below this many multiplications a pass is so short that compiling a second form would never repay itself.
_SMALL_PASS = 1 << 21
# The CPU is bound by multiplications more than by memory, and the centred form has twice as many.
_CPU_DIMS_PER_COMPONENT = 6
# Below this many entries of x − mean, compiling the screen would never repay itself.
_SMALL_SCREEN = 1 << 23
# A feature pass is made again, centred, if it turns out to have cancelled by this many times the limit.
_OUTLIER_FACTOR = 2


def moments(gaussians: Gaussians, rows: Rows) -> Moments:
    """The log-likelihood, and the moments of x − mean in the shape of the covariances."""
    form, expansion, rough = _forms(gaussians, rows)
    by_centring = partial(_centred_moments, rows, form, rough)
    if expansion is None:
        return by_centring()

    def by_features() -> tuple[Moments, Array]:
        # The parameters cannot foretell an outlier, whose one far entry the frame spreads over all columns.
        total, size = _feature_moments(rows, expansion)
        assert total.second is not None
        mass = total.mass if len(total.second) == len(total.mass) else total.mass.sum(keepdims=True)
        variances = diagonal(total.second) + mass[:, None] * diagonal(gaussians.covariances)
        return total, (size > _OUTLIER_FACTOR * condition_limit(size.dtype) * variances).any()

    nothing = Moments(*zeros_like((form.bias[0], form.bias, form.means, gaussians.covariances)))
    total, spoilt = lax.cond(any_in_batch(expansion.cancels), lambda: (nothing, jnp.asarray(True)), by_features)
    return lax.cond(any_in_batch(spoilt), by_centring, lambda: total)


def scores(gaussians: Gaussians, rows: Rows, reduce: Callable[[Float[Array, "components rows"]], T]) -> T:
    """`reduce` of each chunk's log joint, joined along the rows."""

    def by_features(expansion: Expansion) -> T:
        form, precision = FeatureForm(expansion.polynomial), expansion.shared_precision
        layout = form.layout

        def score(chunk: Array) -> T:
            z = expansion.frame.enter(chunk, layout)
            logits = form.logits(form.features(z))
            if precision is not None:
                logits -= 0.5 * (z * layout.apply(precision, z)).sum(layout.across)
            return reduce(logits)

        return rows.map(score, sum(form.row_bytes()))

    def by_centring(form: Centred, expansion: Expansion | None) -> T:
        def whole(rows: Rows) -> T:
            return rows.map(lambda chunk: reduce(centred.logits(form, chunk)), centred.row_bytes(form))

        if expansion is None:
            return whole(rows)
        screen, cost = _screen(form, expansion, whole, lambda screened: reduce(screened.logits()))
        return rows.map(screen, sum(cost))

    form, expansion, rough = _forms(gaussians, rows)
    if expansion is None:
        return by_centring(form, None)
    return lax.cond(any_in_batch(expansion.cancels), lambda: by_centring(form, rough), lambda: by_features(expansion))


def needs_centring(gaussians: Gaussians) -> Array:
    return expand(gaussians.centred(), common_frame(gaussians)).cancels


def _forms(gaussians: Gaussians, rows: Rows) -> tuple[Centred, Expansion | None, Expansion | None]:
    """The centred form; the feature form, unless it cannot pay; and that again if it is worth screening with."""
    _, means, covariances = gaussians
    form, pairs = gaussians.centred(), len(rows) * (rows.restarts or 1) * len(means)
    small = pairs * covariances[0].size < _SMALL_PASS
    # With D² / 2 features against K D offsets, a few wide components move less memory centred.
    crossover = _CPU_DIMS_PER_COMPONENT if jax.default_backend() == "cpu" else 2
    few = covariances.shape == (len(means), *[means.shape[1]] * 2) and means.shape[1] > crossover * len(means)
    few |= len(means) == 1
    if (small or (few and not takes_kernel(form, rows))) and rows.implementation != "mosaic":
        return form, None, None
    expansion = expand(form, common_frame(gaussians, rows.pool))
    # A batch would be screened only as well as its worst member, and restarts that need it run alone.
    screens = most_rounds(form) and pairs * means.shape[1] >= _SMALL_SCREEN and rows.restarts is None
    return form, expansion, lax.stop_gradient(expansion) if screens else None


def _feature_moments(rows: Rows, expansion: Expansion) -> tuple[Moments, Array]:
    frame, polynomial, _, shared_precision, _ = expansion

    def read(chunk: Array, weights: Array, layout: Layout) -> tuple[Array, Array | None]:
        z = frame.enter(chunk, layout)
        return z, None if shared_precision is None else layout.contract(z * layout.for_each_row(weights), z)

    (log_likelihood, mass, first, second), gram = polynomial_moments(polynomial, rows, read)
    if shared_precision is not None:
        log_likelihood, second = log_likelihood - 0.5 * (shared_precision * gram).sum(), gram[None]
    assert second is not None
    return expansion.about_means(log_likelihood, mass, first, second)


def _centred_moments(rows: Rows, form: Centred, expansion: Expansion | None) -> Moments:
    if takes_kernel(form, rows):
        return _kernel_moments(rows, form)

    def whole(rows: Rows) -> Moments:
        return rows.sum(partial(centred.moments, form), centred.row_bytes(form))

    if expansion is None:
        return whole(rows)
    screen, cost = _screen(form, expansion, whole, Screened.moments)
    return rows.sum(screen, *cost)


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

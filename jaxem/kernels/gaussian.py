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
from jaxem.kernels.dispatch import either, polynomial_moments, takes_kernel
from jaxem.kernels.forms import Centred, Moments
from jaxem.kernels.frame import Expansion, Gaussians, central_frame, common_frame, condition_limit, expand
from jaxem.kernels.linalg import diagonal
from jaxem.kernels.xla import centred
from jaxem.kernels.xla.feature import FeatureForm
from jaxem.kernels.xla.layout import ROWS_FIRST, Layout
from jaxem.kernels.xla.screened import Screened, most_rounds
from jaxem.trees import any_in_batch, zeros_like

T = TypeVar("T")
# Moments, and whether they have cancelled too much to be used.
Checked = tuple[Moments, Array]

# Below this many multiplications a pass is so short that compiling a second form would never repay itself.
_SMALL_PASS = 1 << 21
# The CPU is bound by multiplications more than by memory, and the centred form has twice as many.
_CPU_DIMS_PER_COMPONENT, _DIMS_PER_COMPONENT = 6, 2
# Below this many entries of x − mean, compiling the screen would never repay itself.
_SMALL_SCREEN = 1 << 23
# A feature pass is made again, centred, if it turns out to have cancelled by this many times the limit.
_OUTLIER_FACTOR = 2


def moments(gaussians: Gaussians, rows: Rows) -> Moments:
    """The log-likelihood, and the moments of x − mean in the shape of the covariances."""
    form, expansion, screens = _forms(gaussians, rows)
    if expansion is None:
        return _centred_moments(rows, form)

    def by_features() -> Checked:
        return _checked(gaussians, *_feature_moments(rows, expansion))

    def by_centring() -> Moments:
        if not screens or takes_kernel(form, rows):
            return _centred_moments(rows, form)
        central = expand(form, central_frame(gaussians))

        def whole(rows: Rows) -> tuple[Moments, Array]:
            return _centred_moments(rows, form), jnp.zeros_like(diagonal(form.root))

        def by_screening(attempt: Array) -> Checked:
            """Once an outlier has spoilt the feature form, no component is left to it."""
            screen, cost = _screen(form, central, expansion.cancels & (attempt == 0), whole, Screened.moments)
            return _checked(gaussians, *rows.sum(screen, *cost))

        def if_spoilt(attempt: Array, last: Checked) -> Checked:
            return lax.cond(any_in_batch(last[1]), partial(by_screening, attempt), lambda: last)

        return lax.fori_loop(0, 2, if_spoilt, nothing)[0]

    nothing = Moments(*zeros_like((form.bias[0], form.bias, form.means, gaussians.covariances))), jnp.asarray(True)
    total, spoilt = lax.cond(any_in_batch(expansion.cancels), lambda: nothing, by_features)
    return lax.cond(any_in_batch(spoilt), by_centring, lambda: total)


def scores(gaussians: Gaussians, rows: Rows, reduce: Callable[[Float[Array, "components rows"]], T]) -> T:
    """`reduce` of each chunk's log joint, joined along the rows."""
    form, expansion, screens = _forms(gaussians, rows)

    def whole(rows: Rows) -> T:
        return rows.map(lambda chunk: reduce(centred.logits(form, chunk)), centred.row_bytes(form))

    def by_features(expansion: Expansion) -> T:
        polynomial = FeatureForm(expansion.polynomial)

        def score(chunk: Array) -> T:
            z = expansion.frame.enter(chunk, polynomial.layout)
            shared = 0 if rows.relative else expansion.shared_term(z, polynomial.layout)
            return reduce(polynomial.logits(polynomial.features(z)) + shared)

        return rows.map(score, sum(polynomial.row_bytes()))

    def by_centring() -> T:
        if not screens:
            return whole(rows)
        central = expand(form, central_frame(gaussians))
        screen, cost = _screen(form, central, True, whole, lambda screened: reduce(screened.logits()))
        return rows.map(screen, sum(cost))

    if expansion is None:
        return whole(rows)
    return lax.cond(any_in_batch(expansion.cancels), by_centring, partial(by_features, expansion))


def needs_centring(gaussians: Gaussians) -> Array:
    return expand(gaussians.centred(), common_frame(gaussians)).cancels


def _forms(gaussians: Gaussians, rows: Rows) -> tuple[Centred, Expansion | None, bool]:
    """The centred form; the feature form, unless it cannot pay; and whether the centred form is worth screening."""
    _, means, covariances = gaussians
    form, pairs = gaussians.centred(), len(rows) * (rows.restarts or 1) * len(means)
    small = pairs * covariances[0].size < _SMALL_PASS
    # With D² / 2 features against K D offsets, a few wide components move less memory centred.
    crossover = _CPU_DIMS_PER_COMPONENT if jax.default_backend() == "cpu" else _DIMS_PER_COMPONENT
    few = covariances.shape == (len(means), *[means.shape[1]] * 2) and means.shape[1] > crossover * len(means)
    if few or len(means) == 1 or (small and rows.implementation != "mosaic"):
        return form, None, False
    expansion = expand(form, common_frame(gaussians, rows.pool))
    # A batch would be screened only as well as its worst member, and restarts that need it run alone.
    screens = most_rounds(form) > 0 and pairs * means.shape[1] >= _SMALL_SCREEN and rows.restarts is None
    return form, expansion, screens


def _checked(gaussians: Gaussians, total: Moments, size: Array) -> Checked:
    """The parameters cannot foretell an outlier, whose one far entry the frame spreads over all columns."""
    assert total.second is not None
    mass = total.mass if len(total.second) == len(total.mass) else total.mass.sum(keepdims=True)
    variances = diagonal(total.second) + mass[:, None] * diagonal(gaussians.covariances)
    return total, (size > _OUTLIER_FACTOR * condition_limit(size.dtype) * variances).any()


def _feature_moments(rows: Rows, expansion: Expansion) -> tuple[Moments, Array]:
    def read(chunk: Array, weights: Array, layout: Layout) -> tuple[Array, Array | None]:
        z = expansion.frame.enter(chunk, layout)
        return z, expansion.shared_moment(z, weights, layout)

    (log_likelihood, mass, first, second), shared = polynomial_moments(expansion.polynomial, rows, read)
    if shared is not None:
        log_likelihood, second = log_likelihood - 0.5 * (expansion.shared_precision * shared).sum(), shared
    assert second is not None
    return expansion.about_means(log_likelihood, mass, first, second)


def _centred_moments(rows: Rows, form: Centred) -> Moments:
    by_xla = partial(rows.sum, partial(centred.moments, form), centred.row_bytes(form))
    return either(form, rows, partial(_kernel_moments, rows, form), by_xla)


def _screen(
    form: Centred, expansion: Expansion, may_trust: Array | bool, whole: Callable[[Rows], T], sparse: Callable[..., T]
) -> tuple[Callable[..., T], tuple[int, int]]:
    """A function of a chunk and any weights that gives `sparse` of its survivors or else `whole`; and its cost."""
    rough, exact = FeatureForm(expansion.polynomial), ~expansion.inexact & jnp.isfinite(form.bias)
    # So few components that they cannot crowd a row are not worth the feature form's moments.
    trusted = exact & may_trust & (exact.sum() > most_rounds(form))

    def screen(chunk: Array, *weights: Array) -> T:
        screened = Screened(form, expansion, rough, trusted, chunk)
        inner = Rows(chunk, weights[0] if weights else None)
        return lax.cond(screened.crowded(), lambda: whole(inner), lambda: sparse(screened, *weights))

    own, shared = rough.row_bytes()
    return screen, (2 * own + shared, shared)


def _kernel_moments(rows: Rows, shared: Centred) -> Moments:
    whiten, root = (jnp.broadcast_to(a, (len(shared.means), *a.shape[1:])) for a in (shared.whiten, shared.root))
    form, read = shared._replace(whiten=whiten, root=root), partial(ROWS_FIRST.read, dtype=root.dtype)
    total = rows.sum(lambda x, w: mosaic.centred_moments(form, read(x), w), mosaic.row_bytes(form))
    assert total.second is not None
    return total if len(shared.root) == len(root) else total._replace(second=total.second.sum(0, keepdims=True))

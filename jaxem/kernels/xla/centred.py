"""The centred form: y = whiten (x − mean) for every component, which no scale or offset can make cancel.

The moments are those of y. Their second is near the identity, so rounding costs narrow directions no more than wide.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxem.kernels.forms import Centred, Moments
from jaxem.kernels.precision import einsum, matmul
from jaxem.kernels.xla.layout import Layout, materialise

# Up to this many columns, products written out entry by entry beat matrix products.
_FEW_DIMS = 4
# From this many columns on, matrix products are faster on rows as they lie.
_WIDE_ROW = 32

_BY_COMPONENT = Layout(rows_first=False)


def row_bytes(form: Centred) -> int:
    components, dims = form.means.shape
    return components * (2 + dims * (2 + dims if dims <= _FEW_DIMS else 1)) * form.means.itemsize


def logits(form: Centred, chunk: Array) -> Float[Array, "components rows"]:
    y, layout = _whitened(form, chunk)
    return _logits(form, y, layout)


def moments(form: Centred, chunk: Array, weights: Float[Array, " rows"]) -> Moments:
    """A `whiten` that all components share gives one second moment for all."""
    y, layout = _whitened(form, chunk)
    resp, log_likelihood = _BY_COMPONENT.softmax(materialise(_logits(form, y, layout)), weights)
    weighted = y * jnp.expand_dims(resp, 1 + layout.across)
    if form.whiten.ndim == 2:
        second = (weighted * y).sum(1 + layout.rows)
    elif form.means.shape[1] <= _FEW_DIMS:
        second = (materialise(weighted)[:, :, None] * y[:, None]).sum(3)
    else:
        second = einsum("kni,knj->kij" if layout.rows_first else "kin,kjn->kij", weighted, y)
    second = second if len(second) == len(form.whiten) else second.sum(0, keepdims=True)
    return Moments(log_likelihood, resp.sum(1), weighted.sum(1 + layout.rows), second)


def _whitened(form: Centred, chunk: Array) -> tuple[Array, Layout]:
    """y for every component: a leading axis over the components, then a chunk in the layout that is returned."""
    (components, dims), full = form.means.shape, form.whiten.ndim == 3
    layout = Layout(rows_first=full and dims >= _WIDE_ROW)
    x = layout.read(chunk, form.means.dtype)
    if not full:
        return materialise((x - form.means[:, :, None]) * form.whiten[:, :, None]), layout
    if dims <= _FEW_DIMS:
        terms = [form.whiten[:, :, j, None] * (x[j] - form.means[:, j, None])[:, None] for j in range(dims)]
        return materialise(sum(terms[1:], terms[0])), layout
    offsets, whiten = (
        x - jnp.expand_dims(form.means, 1 + layout.rows),
        jnp.broadcast_to(form.whiten, (components, dims, dims)),
    )
    return materialise(matmul(offsets, whiten.mT) if layout.rows_first else matmul(whiten, offsets)), layout


def _logits(form: Centred, y: Array, layout: Layout) -> Float[Array, "components rows"]:
    return form.bias[:, None] - 0.5 * jnp.square(y).sum(1 + layout.across)

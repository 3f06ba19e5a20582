"""The centred form: x − mean for every component, which no scale or offset can make cancel.

The moments are taken before whitening, which would spread one far entry of a row over all its columns.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxem.kernels.forms import Centred, Moments
from jaxem.kernels.xla.layout import Layout, materialise
from jaxem.precision import einsum, matmul

# Up to this many columns, products written out entry by entry beat matrix products.
_FEW_DIMS = 4
# From this many columns on, matrix products are faster on rows as they lie.
_WIDE_ROW = 32

_BY_COMPONENT = Layout(rows_first=False)


def row_bytes(form: Centred) -> int:
    components, dims = form.means.shape
    return components * (2 + dims * (2 + dims if dims <= _FEW_DIMS else 1)) * form.means.itemsize


def logits(form: Centred, chunk: Array) -> Float[Array, "components rows"]:
    return _logits(form, *_offsets(form, chunk))


def moments(form: Centred, chunk: Array, weights: Float[Array, " rows"]) -> Moments:
    """A `whiten` that all components share gives one second moment for all."""
    offsets, layout = _offsets(form, chunk)
    resp, log_likelihood = _BY_COMPONENT.softmax(materialise(_logits(form, offsets, layout)), weights)
    weighted = offsets * jnp.expand_dims(resp, 1 + layout.across)
    if form.whiten.ndim == 2:
        second = (weighted * offsets).sum(2)
    elif form.means.shape[1] <= _FEW_DIMS:
        second = (materialise(weighted)[:, :, None] * offsets[:, None]).sum(3)
    else:
        second = einsum("kni,knj->kij" if layout.rows_first else "kin,kjn->kij", weighted, offsets)
    second = second if len(second) == len(form.whiten) else second.sum(0, keepdims=True)
    return Moments(log_likelihood, resp.sum(1), weighted.sum(1 + layout.rows), second)


def _offsets(form: Centred, chunk: Array) -> tuple[Array, Layout]:
    """x − mean: a leading axis over the components, then a chunk in the layout that is returned."""
    layout = Layout(rows_first=form.whiten.ndim == 3 and form.means.shape[1] >= _WIDE_ROW)
    return materialise(layout.read(chunk, form.means.dtype) - jnp.expand_dims(form.means, 1 + layout.rows)), layout


def _logits(form: Centred, offsets: Array, layout: Layout) -> Float[Array, "components rows"]:
    (components, dims), whiten = form.means.shape, form.whiten
    if whiten.ndim == 2:
        distances = jnp.square(offsets * whiten[:, :, None]).sum(1)
    elif dims <= _FEW_DIMS:
        y = [sum(whiten[:, i, j, None] * offsets[:, j] for j in range(i + 1)) for i in range(dims)]
        distances = sum(map(jnp.square, y[1:]), jnp.square(y[0]))
    else:
        whiten = jnp.broadcast_to(whiten, (components, dims, dims))
        whitened = materialise(matmul(offsets, whiten.mT) if layout.rows_first else matmul(whiten, offsets))
        distances = jnp.square(whitened).sum(1 + layout.across)
    return form.bias[:, None] - 0.5 * distances

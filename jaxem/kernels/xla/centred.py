"""The centred form: x − mean for every component, which no scale or offset can make cancel.

The moments are taken before whitening, which would spread one far entry of a row over all its columns.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxem.kernels.forms import Centred, Moments
from jaxem.kernels.xla.layout import Layout, Logits, materialise, softmax, sum_rows
from jaxem.precision import matmul

# Up to this many columns, products written out entry by entry beat matrix products.
_FEW_DIMS = 4
# From this many columns on, a CPU multiplies rows faster as they lie. An accelerator would copy any others.
_WIDE_ROW = 32
# Without products that holds from this many on, and the differences cost less to repeat than to store.
_WIDE_DIAGONAL = 64


def row_bytes(form: Centred) -> int:
    components, dims = form.means.shape
    return components * (2 + dims * (2 + dims if dims <= _FEW_DIMS else 1)) * form.means.itemsize


def logits(form: Centred, chunk: Array) -> Logits:
    return Chunk(form, chunk).logits()


def moments(form: Centred, chunk: Array, weights: Float[Array, " rows"]) -> Moments:
    centred = Chunk(form, chunk)
    resp, log_likelihood = softmax(materialise(centred.logits()), weights)
    return Moments(log_likelihood, resp.sum(1), *centred.moments(resp))


class Chunk:
    """x − mean: a leading axis over the components, then the chunk in the layout that suits its width."""

    def __init__(self, form: Centred, chunk: Array) -> None:
        on_cpu, dims, full = jax.default_backend() == "cpu", form.means.shape[1], form.whiten.ndim == 3
        wide = dims >= (_WIDE_ROW if on_cpu else _FEW_DIMS + 1) if full else on_cpu and dims >= _WIDE_DIAGONAL
        self._form, self._layout = form, Layout(rows_first=wide)
        offsets = self._layout.read(chunk, form.means.dtype) - jnp.expand_dims(form.means, 1 + self._layout.rows)
        self._offsets = offsets if wide and not full else materialise(offsets)

    def logits(self) -> Logits:
        return self._form.bias[:, None] - 0.5 * self.distances()

    def distances(self) -> Float[Array, "components rows"]:
        """Squared, in each component's whitened frame."""
        (components, dims), whiten, offsets = self._form.means.shape, self._form.whiten, self._offsets
        if whiten.ndim == 2:
            return jnp.square(offsets * jnp.expand_dims(whiten, 1 + self._layout.rows)).sum(1 + self._layout.across)
        if dims <= _FEW_DIMS:
            y = [sum(whiten[:, i, j, None] * offsets[:, j] for j in range(i + 1)) for i in range(dims)]
            return sum(map(jnp.square, y[1:]), jnp.square(y[0]))
        whiten = jnp.broadcast_to(whiten, (components, dims, dims))
        whitened = materialise(matmul(offsets, whiten.mT) if self._layout.rows_first else matmul(whiten, offsets))
        return jnp.square(whitened).sum(1 + self._layout.across)

    def moments(self, resp: Float[Array, "components rows"]) -> tuple[Array, Array]:
        """The first and second. A `whiten` that all components share gives one second moment for all."""
        form, offsets, layout = self._form, self._offsets, self._layout
        weighted = offsets * jnp.expand_dims(resp, 1 + layout.across)
        if form.whiten.ndim == 2:
            second = (weighted * offsets).sum(1 + layout.rows)
        elif form.means.shape[1] <= _FEW_DIMS:
            second = (materialise(weighted)[:, :, None] * offsets[:, None]).sum(3)
        else:
            second = sum_rows("kni,knj->kij" if layout.rows_first else "kin,kjn->kij", weighted, offsets)
        if len(second) > len(form.whiten):
            second = second.sum(0, keepdims=True)
        return weighted.sum(1 + layout.rows), second

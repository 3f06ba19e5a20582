"""Gaussian components on rows with missing entries.

With the precision matrix P, the missing part m of a row has the covariance (P_mm)⁻¹ and the mean
μ_m − (P_mm)⁻¹ P_mo (x_o − μ_o). The observed part's density is that of the filled row, over that conditional density
at its mean. So a row costs D² and the cube of its missing entries, and not D³.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxem.data.dataset import table_of
from jaxem.data.rows import Rows
from jaxem.kernels.forms import Centred
from jaxem.kernels.linalg import Stack
from jaxem.kernels.xla.layout import materialise, sum_rows
from jaxem.precision import einsum, matmul
from jaxem.trees import take

T = TypeVar("T")
Offsets = Float[Array, "components dims rows"]

# Up to this many columns, a chunk with few gaps is not worth a form of its own.
_FEW_DIMS = 4
# Sums over up to this many slots are written out.
_FEW_SLOTS = 6


def row_bytes(form: Centred) -> int:
    components, dims = form.means.shape
    return components * dims * (3 + dims * min(dims, 16) * (form.whiten.ndim == 3)) * form.means.itemsize


def by_gaps(sweep: Callable[[Rows], T], rows: Rows) -> T:
    """Adds up `sweep` over stretches of rows in the order of their numbers of gaps, as a chunk pays for its worst."""

    def sums(stretch: Any, weights: Array) -> T:
        order = jnp.argsort(jnp.isnan(table_of(stretch)).reshape(len(weights), -1).sum(1))
        return sweep(replace(rows, data=take(stretch, order), weights=weights[order], count=None))

    return rows.sum(sums, 1, 1024 + rows.guess_cost(())[1]) if table_of(rows.data)[0].size > _FEW_DIMS else sweep(rows)


class Incomplete:
    """One chunk, filled in under each component.

    Attributes:
        offsets: E[x] − mean, given the observed entries.
    """

    def __init__(self, form: Centred, x: Float[Array, "rows dims"]) -> None:
        self._form, self._missing = form, jnp.isnan(x).T
        offsets = jnp.where(self._missing, 0, x.T - form.means[..., None])
        if form.whiten.ndim == 2:
            whitened, log_det = offsets * form.whiten[..., None], matmul(2 * jnp.log(form.whiten), self._missing)
        else:
            self._precision = matmul(form.whiten.mT, form.whiten)
            offsets, log_det = self._sized(partial(self._fill, offsets))
            whitened = materialise(matmul(form.whiten, offsets))
        terms = jnp.square(whitened).sum(1) + log_det - math.log(2 * math.pi) * self._missing.sum(0)
        self.offsets = offsets
        self._logits = jnp.where(self._missing.all(0), 0 * form.bias[:, None], form.bias[:, None] - 0.5 * terms)

    def logits(self) -> Float[Array, "components rows"]:
        """The log density of the observed entries. The form must hold no weights."""
        return self._logits

    def moments(self, resp: Float[Array, "components rows"]) -> tuple[Array, Stack]:
        """Σ r E[x − μ] and Σ r E[(x − μ)(x − μ)ᵀ]."""
        weighted, root = materialise(self.offsets * resp[:, None, :]), self._form.root
        if root.ndim == 2:
            return weighted.sum(2), (weighted * self.offsets).sum(2) + root * root * matmul(resp, self._missing.T)
        second = sum_rows("kin,kjn->kij", weighted, self.offsets) + self._sized(partial(self._uncertainty, resp))
        second += matmul(resp, self._missing.all(0))[:, None, None] * matmul(root, root.mT)
        return weighted.sum(2), second if len(second) == len(root) else second.sum(0, keepdims=True)

    def _sized(self, function: Callable[[Array, Array, Array], Any]) -> Any:
        """`function` of `_conditional`, with the fewest slots that hold the gaps of every row."""
        dims = len(self._missing)
        sizes = [dims] if dims <= _FEW_DIMS else sorted({dims // 10 + 1, dims // 4 + 1, dims // 2 + 1, dims})
        counts = self._missing.sum(0)
        index = (jnp.where(counts == dims, 0, counts).max() > jnp.array(sizes[:-1], int)).sum()
        return lax.switch(index, [lambda size=size: function(*self._conditional(size)) for size in sizes])

    def _conditional(self, n_slots: int) -> tuple[Bool[Array, "slots dims rows"], Array, Array]:
        """Which column each slot of each row stands for; (P_mm)⁻¹ as (K, slots, slots, rows); and ln |P_mm|."""
        slots, missing = jnp.arange(n_slots), self._missing & ~self._missing.all(0)
        chosen = missing & (jnp.cumsum(missing, 0) == slots[:, None, None] + 1)
        column, used = _columns(chosen), chosen.any(1)
        block = self._precision[:, column[:, None], column]
        block = jnp.where(used[:, None] & used, block, jnp.eye(n_slots, dtype=block.dtype)[..., None])

        def eliminate(block: Array, slot: Array) -> tuple[Array, Array]:
            """One step of the sweep operator, which ends at minus the inverse."""
            here, row = (slots == slot)[:, None], block[:, slot]
            pivot = row[:, slot, None]
            row = jnp.where(here, -1, row)
            return jnp.where(here[:, None] | here, 0, block) - row[:, :, None] * (row / pivot)[:, None], pivot[:, 0]

        block, pivots = lax.scan(eliminate, block, slots)
        return chosen, -block, jnp.log(pivots).sum(0)

    def _fill(self, offsets: Offsets, chosen: Array, inverse: Array, log_det: Array) -> tuple[Offsets, Array]:
        column = _columns(chosen)
        pull = jnp.take_along_axis(matmul(self._precision, offsets), column[None], 1, mode="promise_in_bounds")
        # The shift of each gap is (P_mm)⁻¹ times the pull on the gaps. Both are (K, slots, rows).
        shifts = materialise(_over_slots(inverse.swapaxes(0, 1), pull.swapaxes(0, 1)[:, :, None]))
        return offsets - _over_slots(shifts.swapaxes(0, 1)[:, :, None], chosen), log_det

    def _uncertainty(self, resp: Array, chosen: Array, inverse: Array, _: Array) -> Stack:
        """Σ r (P_mm)⁻¹, with each slot moved to its column: first along one axis, then along the other."""
        places, weighted = materialise((chosen.astype(resp.dtype), inverse * resp[:, None, None, :]))
        spread = materialise(_over_slots(weighted.transpose(1, 2, 0, 3)[:, :, :, None], places))
        return einsum("skjn,sin->skji", spread, places).sum(0)


def _columns(chosen: Bool[Array, "slots dims rows"]) -> Int[Array, "slots rows"]:
    return (chosen * jnp.arange(chosen.shape[1])[:, None]).sum(1)


def _over_slots(a: Array, b: Array) -> Array:
    """Σ_s a_s b_s over the leading axes. A few terms written out fuse into one loop, unlike a reduction."""
    if len(a) <= _FEW_SLOTS:
        return reduce(jnp.add, map(jnp.multiply, a, b))
    return jax.vmap(jnp.multiply)(a, b).sum(0)

"""Sends a pass to the Mosaic kernel or to its XLA form."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from jax import lax
from jaxtyping import Array

from jaxem.data.rows import Rows
from jaxem.kernels import mosaic
from jaxem.kernels.forms import Centred, Moments, Polynomial
from jaxem.kernels.xla.feature import FeatureForm
from jaxem.kernels.xla.layout import ROWS_FIRST, Layout
from jaxem.trees import size_in_bytes

T = TypeVar("T")

# A shorter pass, in rows or in rows × bytes of coefficients, would not repay compiling the kernels.
_FEWEST_ROWS, _LEAST_WORK = 1 << 14, 1 << 33


def takes_kernel(form: Polynomial | Centred, rows: Rows) -> bool:
    if rows.implementation == "auto":
        long = len(rows) >= _FEWEST_ROWS and len(rows) * (rows.restarts or 1) * size_in_bytes(form) >= _LEAST_WORK
        return long and mosaic.proven(form) and mosaic.obstacle(form) is None
    if rows.implementation == "mosaic" and (obstacle := mosaic.obstacle(form)):
        raise ValueError(f'implementation="mosaic" cannot run here: {obstacle}. Use "auto" or "xla".')
    return rows.implementation == "mosaic"


def either(form: Polynomial | Centred, rows: Rows, by_kernel: Callable[[], T], by_xla: Callable[[], T]) -> T:
    if not takes_kernel(form, rows):
        return by_xla()
    # A trace cannot see that its rows lie on the CPU of a machine that has a card.
    return by_kernel() if rows.implementation == "mosaic" else lax.platform_dependent(cuda=by_kernel, default=by_xla)


def polynomial_moments(
    polynomial: Polynomial, rows: Rows, read: Callable[[Any, Array, Layout], tuple[Array, Any]]
) -> tuple[Moments, Any]:
    """The feature form over all chunks. `read(chunk, weights, layout)` gives z, and any other sums to add up."""

    def add_up(sums: Callable[[Array, Array], Any], layout: Layout, cost: tuple[int, int]) -> tuple[Any, Any]:
        def chunk_sums(chunk: Any, weights: Array) -> tuple:
            z, other = read(chunk, weights, layout)
            return sums(z, weights), other

        return rows.sum(chunk_sums, *cost)

    def by_kernel() -> tuple[Moments, Any]:
        cost = mosaic.row_bytes(polynomial), polynomial.linear[0].nbytes
        return add_up(partial(mosaic.feature_moments, polynomial), ROWS_FIRST, cost)

    def by_xla() -> tuple[Moments, Any]:
        form = FeatureForm(polynomial)
        sums, other = add_up(form.sums, form.layout, form.row_bytes())
        return form.moments(*sums), other

    return either(polynomial, rows, by_kernel, by_xla)

"""Sends a pass to the Mosaic kernel or to its XLA form."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array

from jaxem.data.rows import Rows
from jaxem.kernels import mosaic
from jaxem.kernels.forms import Centred, Moments, Polynomial
from jaxem.kernels.xla.feature import FeatureForm
from jaxem.kernels.xla.layout import Layout


def takes_kernel(form: Polynomial | Centred, rows: Rows) -> bool:
    if rows.implementation == "auto":
        return mosaic.proven(form) and mosaic.obstacle(form) is None
    if rows.implementation == "mosaic" and (obstacle := mosaic.obstacle(form)):
        raise ValueError(f'implementation="mosaic" cannot run here: {obstacle}. Use "auto" or "xla".')
    return rows.implementation == "mosaic"


def polynomial_moments(
    polynomial: Polynomial, rows: Rows, read: Callable[[Any, Array, Layout], tuple[Array, Any]]
) -> tuple[Moments, Any]:
    """The feature form over all chunks. `read(chunk, weights, layout)` gives z, and any other sums to add up."""
    form, on_kernel = FeatureForm(polynomial), takes_kernel(polynomial, rows)
    layout = Layout(rows_first=True) if on_kernel else form.layout

    def chunk_sums(chunk: Any, weights: Array) -> tuple:
        z, other = read(chunk, weights, layout)
        return mosaic.feature_moments(polynomial, z, weights) if on_kernel else form.sums(z, weights), other

    cost = (mosaic.row_bytes(polynomial), 2 * polynomial.linear[0].nbytes) if on_kernel else form.row_bytes()
    sums, other = rows.sum(chunk_sums, *cost)
    return sums if on_kernel else form.moments(*sums), other

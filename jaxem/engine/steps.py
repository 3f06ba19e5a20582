"""One E step, and one E and M step, over all the rows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxem.data.checks import check_finite, check_weights
from jaxem.data.rows import Rows
from jaxem.data.shards import Shards
from jaxem.engine.inputs import accept_params, load
from jaxem.engine.model import Model, Params, Stats, freeze, thaw
from jaxem.kernels.precision import exact_products
from jaxem.trees import is_traced, size_in_bytes, working_dtype


def e_step(
    model: Model,
    params: Params,
    data: Any,
    sample_weight: Any = None,
    *,
    mesh: Mesh | None = None,
    chunk_size: int | None = None,
    implementation: str = "auto",
) -> tuple[Stats, Float[Array, ""]]:
    """The model's statistics and lower bound at `params`, added over all rows, chunks and devices.

    The other arguments are those of `fit`. Where bad values are traced and cannot raise, the bound is NaN.
    """
    return _run(False, model, params, data, sample_weight, mesh, chunk_size, implementation)


def em_step(
    model: Model,
    params: Params,
    data: Any,
    sample_weight: Any = None,
    *,
    mesh: Mesh | None = None,
    chunk_size: int | None = None,
    implementation: str = "auto",
) -> tuple[Params, Float[Array, ""]]:
    """One textbook EM step: the new parameters, and the lower bound at the old ones.

    The other arguments are those of `fit`. Where bad values are traced and cannot raise, the bound is NaN.

    Example:
        >>> import jaxem
        >>> model = jaxem.Mixture(jaxem.Gaussian("diag"), 1)
        >>> start = jaxem.MixtureParams([1.0], jaxem.GaussianParams([[0.0]], [[1.0]]))
        >>> params, bound = jaxem.em_step(model, start, [1.0, 5.0])
        >>> params.components.means.tolist(), params.components.covariances.tolist()
        ([[3.0]], [[4.0]])
    """
    return _run(True, model, params, data, sample_weight, mesh, chunk_size, implementation)


def _run(maximise: bool, model: Model, params: Params, *source: Any) -> tuple[Any, Array]:
    frozen = freeze(model)
    dataset, shards = load(model, *source)
    result, bound = shards.release(_step(maximise, frozen, accept_params(model, params, dataset), shards))
    if not is_traced(bound) and not (np.isfinite(seen := float(bound)) and seen):
        check_weights(dataset.weights, allow_all_zero=not maximise)
        if not np.isfinite(seen):
            check_finite(*dataset)
    return result, bound


@partial(jax.jit, static_argnums=0)
def _step(maximise: bool, frozen: Any, params: Params, shards: Shards) -> tuple[Any, Array]:
    def on_device(rows: Rows, frozen: Any, params: Params) -> tuple[Any, Array]:
        model = thaw(frozen)
        stats, bound = local_sums(model, params, rows)
        if rows.weights is not None:
            bound = jnp.where(rows.weights.min() < 0, jnp.nan, bound)
        stats, bound = rows.add_shards((stats, bound))
        return model.m_step(params, stats) if maximise else stats, bound

    with exact_products():
        return shards.run(on_device, frozen, params)


def local_sums(model: Model, params: Params, rows: Rows) -> tuple[Stats, Array]:
    """The statistics and bound of one device's rows."""
    if hasattr(model, "sweep"):
        return model.sweep(params, rows)
    if rows.implementation == "mosaic":
        raise ValueError(f'{type(model).__name__} has no Mosaic kernel. Use implementation="auto" or "xla".')

    def chunk_sums(data: Any, weights: Array) -> tuple[Stats, Array]:
        stats, bound = model.e_step(params, data, weights)
        if jnp.shape(bound) != ():
            raise ValueError(f"e_step must return (stats, bound) with the bound summed to a scalar, not {bound.shape}.")
        return jax.tree.map(jnp.asarray, stats), jnp.asarray(bound, working_dtype())

    # A row seldom needs more working memory than a few numbers for each parameter.
    return rows.sum(chunk_sums, 2 * size_in_bytes(params) + 1, size_in_bytes(rows.data) // len(rows))

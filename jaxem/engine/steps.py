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
from jaxem.data.shards import differentiable
from jaxem.engine.inputs import accept_params, check_key, load
from jaxem.engine.model import Model, Params, Stats, freeze, is_stochastic, thaw
from jaxem.engine.passes import local_sums, log_prior, maximise, prepared
from jaxem.kernels.precision import exact_products
from jaxem.trees import is_traced


def e_step(
    model: Model,
    params: Params,
    data: Any,
    sample_weight: Any = None,
    *,
    key: Array | None = None,
    mesh: Mesh | None = None,
    chunk_size: int | None = None,
    implementation: str = "auto",
) -> tuple[Stats, Float[Array, ""]]:
    """The model's statistics and lower bound at `params`, added over all rows, chunks and devices.

    `key` is for a stochastic model, and the other arguments are those of `fit`. The bound includes any prior.
    Where bad values are traced and cannot raise, it is NaN.
    """
    return _run(False, model, params, key, data, sample_weight, mesh, chunk_size, implementation)


def em_step(
    model: Model,
    params: Params,
    data: Any,
    sample_weight: Any = None,
    *,
    key: Array | None = None,
    mesh: Mesh | None = None,
    chunk_size: int | None = None,
    implementation: str = "auto",
) -> tuple[Params, Float[Array, ""]]:
    """One textbook EM step: the new parameters, and the lower bound at the old ones.

    `key` is for a stochastic model, and the other arguments are those of `fit`. The bound includes any prior.
    Where bad values are traced and cannot raise, it is NaN.

    Example:
        >>> import jaxem
        >>> model = jaxem.Mixture(jaxem.Gaussian("diag"), 1)
        >>> start = jaxem.MixtureParams([1.0], jaxem.GaussianParams([[0.0]], [[1.0]]))
        >>> params, bound = jaxem.em_step(model, start, [1.0, 5.0])
        >>> params.components.means.tolist(), params.components.covariances.tolist()
        ([[3.0]], [[4.0]])
    """
    return _run(True, model, params, key, data, sample_weight, mesh, chunk_size, implementation)


def _run(with_m_step: bool, model: Model, params: Params, key: Array | None, *source: Any) -> tuple[Any, Array]:
    frozen, key = freeze(model), check_key(key, "A stochastic model") if is_stochastic(model) else None
    dataset, shards = load(model, *source)
    result, bound = shards.release(_step(with_m_step, shards, frozen, accept_params(model, params, dataset), key))
    if not is_traced(bound) and not (np.isfinite(seen := float(bound)) and seen):
        check_weights(dataset.weights, allow_all_zero=not with_m_step)
        if not np.isfinite(seen):
            check_finite(*dataset)
    return result, bound


@partial(jax.jit, static_argnums=0)
def _step(with_m_step: bool, *arguments: Any) -> tuple[Any, Array]:
    def on_device(rows: Rows, frozen: Any, params: Params, key: Array | None) -> tuple[Any, Array]:
        with exact_products():
            model = prepared(thaw(frozen), rows)
            stats, bound = local_sums(model, params, rows, key)
            if rows.weights is not None:
                bound = jnp.where(rows.weights.min() < 0, jnp.nan, bound)
            stats, bound = rows.add_shards((stats, bound))
            return maximise(model, params, stats, rows) if with_m_step else stats, bound + log_prior(model, params)

    return differentiable(lambda shards, *rest: shards.run(on_device, *rest), *arguments)

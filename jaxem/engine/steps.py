"""One E step, and one E and M step, over all the rows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxem.compilation import Program
from jaxem.data import hosts
from jaxem.data.blocks import Blocks, host_totals
from jaxem.data.census import Census
from jaxem.data.parts import worth_threads
from jaxem.data.rows import Rows
from jaxem.data.shards import Shards, differentiable
from jaxem.engine.inputs import accept_params, check_key, check_placement, check_prior, explain, load
from jaxem.engine.model import Model, Params, Stats, freeze, is_generalised, is_stochastic, thaw
from jaxem.engine.passes import local_sums, log_prior, maximise, reported
from jaxem.engine.setup import set_up
from jaxem.trees import Static, is_traced, size_in_bytes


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

    Examples:
        >>> import jaxem
        >>> model = jaxem.Mixture(jaxem.Gaussian("diag"), 1)
        >>> start = jaxem.MixtureParams([1.0], jaxem.GaussianParams([[0.0]], [[1.0]]))
        >>> params, bound = jaxem.em_step(model, start, [1.0, 5.0])
        >>> params.components.means.tolist(), params.components.covariances.tolist()
        ([[3.0]], [[4.0]])
    """
    return _run(True, model, params, key, data, sample_weight, mesh, chunk_size, implementation)


def _run(with_m_step: bool, model: Model, params: Params, key: Any, data: Any, sample_weight: Any, *where: Any) -> Any:
    frozen, key = freeze(model), check_key(key, "A stochastic model") if is_stochastic(model) else None
    source, parts, example = load(model, data, sample_weight, check_placement(*where), (frozen, params, key))
    with hosts.together(source.mesh):
        check_prior(model, example)
        params = accept_params(model, params, example)
    step = _from_host if _adds_on_host(model, source, params, (frozen, key)) else _in_memory
    result, bound = source.release(step(with_m_step, source, frozen, params, key))
    if not is_traced(bound) and not (np.isfinite(seen := float(bound)) and seen):
        with hosts.together(source.mesh):
            explain(model, parts, allow_all_zero=not with_m_step)
    return result, bound


def _adds_on_host(model: Model, source: Shards | Blocks, params: Params, others: Any) -> bool:
    if isinstance(source, Blocks):
        return True
    possible = source.divisible and not is_generalised(model) and not is_traced((params, others))
    return possible and worth_threads(source.n_rows, size_in_bytes(params), source.n_threads) > 1


def _sums(rows: Rows, frozen: Any, params: Params, key: Array | None) -> tuple[Stats, Array]:
    stats, bound = local_sums(thaw(frozen), params, rows, key)
    return stats, bound if rows.weights is None else jnp.where(rows.weights.min() < 0, jnp.nan, bound)


def _finish(
    with_m_step: Static, frozen: Any, params: Params, sums: Any, census: Census, rows: Rows | None = None
) -> tuple[Any, Array]:
    model, (stats, bound) = thaw(frozen), sums
    bound = reported(model, params, bound, census) + log_prior(model, params)
    return maximise(model, params, stats, rows) if with_m_step.value else stats, bound


@partial(Program, static_argnums=0)
def _in_memory(with_m_step: bool, *arguments: Any) -> tuple[Any, Array]:
    def on_device(rows: Rows, frozen: Any, census: Census, params: Params, key: Array | None) -> tuple[Any, Array]:
        sums = rows.add_shards(_sums(rows, frozen, params, key))
        return _finish(Static(with_m_step), frozen, params, sums, census, rows)

    def step(shards: Shards, frozen: Any, *rest: Any) -> tuple[Any, Array]:
        setup = set_up(shards, frozen)
        return shards.run(on_device, setup.frozen, setup.totals, *rest)

    return differentiable(step, *arguments)


def _from_host(with_m_step: bool, source: Any, frozen: Any, params: Params, key: Any) -> tuple[Any, Array]:
    source = source.resident()
    frozen, census, *_ = set_up(source, frozen)
    totals = host_totals(source, size_in_bytes(params))
    (sums,) = totals(_sums, lambda part: [(frozen, params, key if key is None else jax.random.fold_in(key, part))])
    return source.compute(_finish, Static(with_m_step), frozen, params, sums, census)

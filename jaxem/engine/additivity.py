"""Checks the one thing that the engine assumes of a user's model: that its E step adds over rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.compilation import Program
from jaxem.data.dataset import Dataset
from jaxem.data.rows import SHORTEST_CHUNK, Rows
from jaxem.engine.model import Model, Params, freeze, is_stochastic, thaw
from jaxem.precision import exact_products
from jaxem.trees import take, working_dtype

_PROBE_ROWS = 24


def check_cut_rows(model: Model, params: Params, dataset: Dataset, mesh: Any, chunk_size: int | None) -> None:
    """Probes a few rows, where a fit may have cut the data into chunks or shards."""
    cut = mesh is not None or not dataset.whole or dataset.n_rows > (chunk_size or SHORTEST_CHUNK)
    if cut and dataset.n_rows > 2 and not hasattr(model, "sweep") and not is_stochastic(model):
        data, weights = take(jax.tree.map(_first_shard, (dataset.data, dataset.weights)), slice(_PROBE_ROWS))
        if fault := find_non_additive(model, params, data, weights):
            raise ValueError(fault)


def _first_shard(leaf: Any) -> Any:
    whole = not isinstance(leaf, jax.Array) or leaf.is_fully_replicated
    return leaf if whole else np.concatenate([np.asarray(s.data[:_PROBE_ROWS]) for s in leaf.addressable_shards])


def find_non_additive(model: Model, params: Params, data: Any, weights: Any = None) -> str | None:
    """Compares the E step of some rows with the sum over two parts of them, and describes any difference."""
    whole, head, tail = jax.device_get(_in_parts(freeze(model), params, data, weights))
    for (path, total), first, second in zip(
        jax.tree.leaves_with_path(whole), *map(jax.tree.leaves, (head, tail)), strict=True
    ):
        name = f"stats{jax.tree_util.keystr(path[1:])}" if path[0].idx == 0 else "the bound"
        if total.shape != first.shape:
            return f"e_step is not additive: the shape of {name} depends on the number of rows. Sum over them."
        size = np.abs(first).max(initial=0) + np.abs(second).max(initial=0)
        if np.abs(first + second - total).max(initial=0) > 1e-2 * size:
            return (
                f"e_step is not additive: {name} of some rows is not the sum over two parts of them. Every statistic "
                "must be a sum over rows, each times its weight. Take means and ratios in m_step."
            )
    return None


@Program
def _in_parts(frozen: Any, params: Params, data: Any, weights: Any) -> Any:
    n_rows = len(Rows(data))
    weights = jnp.ones(n_rows, working_dtype()) if weights is None else weights[:n_rows]

    def sums(part: slice) -> Any:
        rows = Rows(*take((data, weights), part), chunk_size=n_rows)
        return rows.sum(lambda *chunk: jax.tree.map(jnp.asarray, tuple(thaw(frozen).e_step(params, *chunk))), 1)

    with exact_products():
        return sums(slice(None)), sums(slice(n_rows // 3)), sums(slice(n_rows // 3, None))

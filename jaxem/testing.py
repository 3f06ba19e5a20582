"""The contract that every model must keep, as a check for your own tests."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxem.data.convert import narrowed
from jaxem.data.dataset import Sequences
from jaxem.data.shards import compute
from jaxem.engine.additivity import find_non_additive
from jaxem.engine.fit import fit
from jaxem.engine.inputs import read
from jaxem.engine.model import Model, is_stochastic
from jaxem.engine.result import Status
from jaxem.engine.steps import e_step

# Enough passes for a faulty M step to show.
_PASSES = 30


def check_model(model: Model, data: Any, *, key: Array | None = None, init: Any = None) -> None:
    """Raises an AssertionError that names the first rule that `model` breaks on a small data set.

    The rules:

    1. The E step adds over rows, so that chunks and shards do not change it.
    2. Integer weights equal repeated rows.
    3. The bound is finite, and no M step lowers it.
    4. A second fit compiles nothing.
    5. If the model can `sample`, a fit to its own samples gains no more than chance allows.

    A stochastic model is checked only for a finite bound and for rule 4.

    Args:
        model: The model.
        data: At least three rows, as `fit` takes them.
        key: For the start, the weights and the samples.
        init: Starting parameters, in place of the model's own.
    """
    key = jax.random.key(0) if key is None else key
    dataset = narrowed(read(model, data))
    data, n_rows = dataset._replace(data=jax.device_get(dataset.data)), dataset.n_rows
    options: dict[str, Any] = {"key": key, "n_init": 1, "max_iter": _PASSES, "accelerate": False, "chunk_size": n_rows}
    result = fit(model, data, init=init, **options)
    _require(result.status != Status.NON_FINITE, "The bound or the parameters became NaN or infinite.")
    programs = compute.n_compiled()
    fit(jax.tree.map(lambda leaf: leaf, model), data, init=init, **options)
    recompiled = compute.n_compiled() > programs
    _require(not recompiled, "A second fit compiled again. Make the model a frozen dataclass that equals its copy.")
    if is_stochastic(model):
        return

    # A unit is a row, or a whole sequence.
    units = np.cumsum(data.data.first) - 1 if isinstance(data.data, Sequences) else np.arange(n_rows)
    params, counts = result.params, 1 + np.asarray(jax.random.randint(key, (n_rows,), 0, 3))[units]
    if not hasattr(model, "sweep"):
        _require(not (fault := find_non_additive(model, params, data.data)), fault)
    weighted = e_step(model, params, data, counts, chunk_size=n_rows)
    mesh = jax.make_mesh((jax.local_device_count(),), ("rows",), devices=jax.local_devices())
    repeated = data.rows(np.concatenate([np.flatnonzero(counts > copy) for copy in range(counts.max())]))
    cut = e_step(model, params, data, counts, mesh=mesh, chunk_size=max(n_rows // 7, 1))
    _require(_close(weighted, cut), "e_step is not additive: chunks or shards change its result.")
    _require(
        _close(weighted, e_step(model, params, repeated, chunk_size=3 * n_rows)),
        "Weights do not equal repeated rows. Multiply every statistic and the bound by sample_weight.",
    )
    _require(
        result.status != Status.BOUND_DECREASED,
        f"The M step lowered the bound in pass {result.n_iter}. It must maximise what e_step sums.",
    )
    if hasattr(model, "sample") and getattr(model, "exact", True):
        try:
            drawn = model.sample(params, key, n_rows)[0]
        except NotImplementedError:
            return
        refit = fit(model, drawn, init=params, **options)
        # Twice the gain is χ², with at most one degree of freedom for each number in the parameters.
        free = sum(leaf.size for leaf in jax.tree.leaves(params))
        _require(
            refit.lower_bound - refit.history[0] < 2 * free + 10,
            "A fit to the model's own samples does not recover its parameters: sample and e_step disagree.",
        )


def _require(condition: Any, message: str | None) -> None:
    if not condition:
        raise AssertionError(message)


def _close(found: Any, expected: Any) -> bool:
    """Equal, in relation to each leaf's size. One that cancels to zero is allowed the rounding of the largest."""
    pairs = [tuple(map(np.asarray, pair)) for pair in zip(*map(jax.tree.leaves, (found, expected)), strict=True)]
    noise = 1e-5 * max(np.abs(b).max(initial=0) for _, b in pairs)
    return all(np.abs(a - b).max(initial=0) <= 1e-3 * np.abs(b).max(initial=0) + noise for a, b in pairs)

"""`fit_online`: a whole fit to the first rows, then stepwise EM over the rest."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxem.data import hosts
from jaxem.data.blocks import on_devices, one_behind, pack
from jaxem.data.dataset import Dataset, joined
from jaxem.engine.fit import fit
from jaxem.engine.inputs import (
    batches_of,
    check_count,
    check_placement,
    explain,
    streams,
)
from jaxem.engine.model import Model, is_stochastic
from jaxem.engine.online import OnlineEM, OnlineState, Schedule

# The start is a whole fit to this many batches.
_HEAD_BATCHES = 16
# The first rows may fit worse than they did at the start by this much each, beyond what chance allows.
_MOST_DRIFT = 0.05


def fit_online(
    model: Model,
    data: Any,
    *,
    key: Array | None = None,
    init: Any = None,
    sample_weight: Any = None,
    n_passes: int = 2,
    batch_size: int = 4096,
    schedule: Schedule | None = None,
    n_init: int = 4,
    mesh: Mesh | None = None,
) -> OnlineState:
    """Fits a huge data set in a pass or two. Its rows must come in random order, and it raises if they do not.

    The first 16 batches get a whole `fit`, with restarts. Stepwise EM goes on from there.

    Args:
        model: A `Model` whose statistics add over rows.
        data: As for `fit`.
        key: As for `fit`.
        init: As for `fit`.
        sample_weight: As for `fit`.
        n_passes: How often the data is read.
        batch_size: The rows in each step, whatever the sizes of a stream's own batches.
        schedule: As for `OnlineEM`. Its steps begin at 16.
        n_init: The restarts on the first rows.
        mesh: Devices of this process to spread each batch over.

    Returns:
        The last state, with the parameters in `.params`.
    """
    n_passes, size = check_count("n_passes", n_passes), check_count("batch_size", batch_size)
    placement, em = check_placement(mesh, None, "auto"), OnlineEM(model, schedule)
    if hosts.spans_hosts(mesh):
        raise ValueError("Online EM runs in one process. Use fit for a mesh that spans several.")
    batches = batches_of(model, data, sample_weight, cut=streams(model, data, (key, init), mesh))
    first_pass = pack(batches, size)
    blocks = list(itertools.islice(first_pass, _HEAD_BATCHES + 1))
    whole = len(blocks) <= _HEAD_BATCHES
    head = joined([block.rows(slice(count)) for block, count in blocks[:_HEAD_BATCHES]])._replace(whole=whole)
    try:
        start = fit(model, head, key=key, init=init, n_init=n_init, mesh=mesh, tol=1e-6 if whole else 1e-5)
    except ValueError:
        explain(model, batches)  # It names the batch.
        raise
    state = em.update(em.init(start.params, head), head, key=key)
    if whole:
        return state._replace(params=start.params)
    fitted_bound, state = float(state.bound), state._replace(step=jnp.int32(_HEAD_BATCHES))

    def steps(blocks: Any) -> Iterator[Array]:
        nonlocal state
        for block, count in blocks:
            own_key = jax.random.fold_in(key, state.step) if key is not None and is_stochastic(model) else None
            state, sound = em.step(on_devices(block, count, placement), state, own_key)
            yield sound

    for index in range(n_passes):
        if not all(one_behind(steps(pack(batches, size) if index else itertools.chain(blocks[-1:], first_pass)))):
            em.explain(batches)
        em = OnlineEM(model, schedule, total_weight=em.total_weight or float(state.weight))
    state = jax.device_put(jax.device_get(state))
    _check_shuffled(em, state, head, fitted_bound, key)
    return state


def _check_shuffled(em: OnlineEM, state: OnlineState, head: Dataset, fitted: float, key: Any) -> None:
    """In random order, the first rows are like all others, so the final parameters suit them too."""
    final = em.update(em.init(state.params, head), head, key=key).bound
    chance = 2 * sum(np.size(leaf) for leaf in jax.tree.leaves(state.params)) / head.n_rows
    if not final >= fitted - chance - _MOST_DRIFT:
        raise ValueError(
            f"The first rows fit the final parameters worse than their own, by {fitted - final:.3g} each. Online EM "
            "needs rows in random order, and batches that are not too small. Shuffle the data, or use fit."
        )

"""`fit_online`: a whole fit to the first rows, then stepwise EM over the rest."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxem.data import hosts
from jaxem.data.blocks import on_devices, pack
from jaxem.data.checks import check_total_weight
from jaxem.data.dataset import Dataset, Labelled, joined
from jaxem.data.stream import Batches
from jaxem.engine.fit import fit, is_function
from jaxem.engine.inputs import (
    accept_params,
    batches_of,
    check_count,
    check_placement,
    explain,
    streams,
)
from jaxem.engine.model import Model, is_stochastic
from jaxem.engine.online import OnlineEM, OnlineState, Schedule, explain_step, step_on
from jaxem.engine.result import FitResult, Status
from jaxem.engine.stopping import TOL
from jaxem.threads import one_behind

# The start is a whole fit to this many batches.
_HEAD_BATCHES = 16
# On as many batches from all over the data, plain EM may gain this much per row beyond what chance allows.
_MOST_GAIN, _CHECK_STEPS = 2e-3, 10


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
    blocks, first_pass = _open(batches, size)
    whole = len(blocks) <= _HEAD_BATCHES
    head = _together(blocks[:_HEAD_BATCHES])._replace(whole=whole)
    if not whole and len(unseen := _unseen_classes(model, head)):
        examples = _examples(unseen, map(_real, itertools.chain(blocks[-1:], first_pass)))
        blocks, first_pass = _open(batches, size)
        head = joined([_together(blocks[:_HEAD_BATCHES]), *examples])._replace(whole=False)
    try:
        start = fit(model, head, key=key, init=init, n_init=n_init, mesh=mesh, tol=TOL if whole else 10 * TOL)
    except ValueError:
        explain(model, batches)  # It names the batch.
        raise
    state = em.update(em.init(start.params, head), head, key=key)
    if whole:
        _warn_if_degenerate(start)
        return state._replace(params=start.params)
    if hasattr(model, "reopened"):
        given = init and accept_params(model, init(key) if is_function(init) else init, head)
        state = state._replace(params=model.reopened(state.params, given))
    state, spread = state._replace(step=jnp.int32(_HEAD_BATCHES)), _Spread(blocks[:-1])

    def steps(blocks: Any) -> Iterator[Array]:
        nonlocal state
        for block, count in blocks:
            own_key = jax.random.fold_in(key, state.step) if key is not None and is_stochastic(model) else None
            state, sound = step_on(em, on_devices(block, count, placement), state, own_key)
            yield sound

    for index in range(n_passes):
        rest = pack(batches, size) if index else map(spread.see, itertools.chain(blocks[-1:], first_pass))
        if not all(one_behind(steps(rest))):
            explain_step(model, batches)
        em = OnlineEM(model, schedule, total_weight=em.total_weight or float(state.weight))
    state = jax.device_put(jax.device_get(state))
    _check(model, state.params, spread.rows(em.total_weight), key)
    return state


def _together(blocks: list[tuple[Dataset, int]]) -> Dataset:
    return joined(list(map(_real, blocks)))


def _real(block: tuple[Dataset, int]) -> Dataset:
    return block[0].rows(slice(block[1]))


def _open(batches: Batches, size: int) -> tuple[list[tuple[Dataset, int]], Iterator[tuple[Dataset, int]]]:
    """The blocks of the head and one more, and the rest of the pass. Blocks with no weight are left out."""
    rest = (block for block in pack(batches, size) if block[0].weights is None or _real(block).weights.any())
    if not (blocks := list(itertools.islice(rest, _HEAD_BATCHES + 1))):
        check_total_weight(0, 0)
    return blocks, rest


def _labels(part: Dataset) -> np.ndarray:
    return np.where(part.weighted().weights > 0, part.data.labels, -1)


def _unseen_classes(model: Model, head: Dataset) -> np.ndarray:
    classes = np.arange(getattr(model, "n_components", 0))
    return np.setdiff1d(classes, _labels(head) if isinstance(head.data, Labelled) else classes)


def _examples(classes: np.ndarray, parts: Iterator[Dataset]) -> list[Dataset]:
    """Some rows of each of these classes. Labelled rows are often few, and a start numbers its components by them."""
    found = []
    while len(classes) and (part := next(parts, None)) is not None:
        if (wanted := np.isin(_labels(part), classes)).any():
            found.append(part.rows(wanted))
            classes = np.setdiff1d(classes, _labels(part))
    return found


class _Spread:
    """Keeps evenly spaced blocks of a pass whose length is not known."""

    def __init__(self, first: list[tuple[Dataset, int]]) -> None:
        self._kept, self._seen, self._stride = list(first), len(first), 1

    def see(self, block: tuple[Dataset, int]) -> tuple[Dataset, int]:
        if self._seen % self._stride == 0:
            self._kept.append(block)
        if len(self._kept) == 2 * _HEAD_BATCHES:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        self._seen += 1
        return block

    def rows(self, total: Any) -> Dataset:
        """With the `total` weight of all rows, against which a prior is weighed."""
        rows = _together([self._kept[i * len(self._kept) // _HEAD_BATCHES] for i in range(_HEAD_BATCHES)]).weighted()
        return rows._replace(weights=rows.weights * float(total / rows.weights.sum(dtype=float)))


def _check(model: Model, params: Any, rows: Dataset, key: Any) -> None:
    """In random order any rows are like all others, so the parameters must be nearly the best for these too."""
    refit = fit(model, rows, key=key, init=params, max_iter=_CHECK_STEPS, tol=0, accelerate=False)
    if refit.lower_bound == -np.inf:
        raise ValueError(refit.message)
    weights = np.asarray(rows.weights, float)
    gain = float(refit.lower_bound - refit.history[0]) / weights.sum()
    # Rows of uneven weights vary by chance as much as this many even ones.
    n_rows = weights.sum() ** 2 / np.square(weights).sum()
    chance = (10 + 2 * sum(np.size(leaf) for leaf in jax.tree.leaves(params))) / n_rows
    if not gain <= chance + _MOST_GAIN and not is_stochastic(model):
        raise ValueError(
            f"Online EM ended {gain:.2g} per row short of the optimum for a sample of the data. It needs rows in "
            "random order, no far outliers, and batches with enough rows of real weight. Shuffle the data, or use fit."
        )
    _warn_if_degenerate(refit)


def _warn_if_degenerate(result: FitResult) -> None:
    if int(result.status) > Status.MAX_ITER:
        warnings.warn(result.message, RuntimeWarning, stacklevel=3)

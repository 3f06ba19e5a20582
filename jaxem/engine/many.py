"""Fits one model to each of many data sets of different lengths."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxem import threads
from jaxem.compilation import Program
from jaxem.data.checks import check_weights
from jaxem.data.convert import narrowed
from jaxem.data.dataset import Dataset, named
from jaxem.engine.additivity import check_cut_rows
from jaxem.engine.fit import fit, is_function
from jaxem.engine.inputs import accept_params, check_data, check_key, read
from jaxem.engine.model import Model, freeze, thaw
from jaxem.engine.result import FitResult
from jaxem.trees import is_traced, take

# Lengths are padded to a power of two, from this one up. Shorter passes cost no less, and each length is compiled.
_SHORTEST = 128
# A compiled call takes a block of data sets with this many rows in all, so their number changes no shape.
_CPU_BLOCK_ROWS, _ACCELERATOR_BLOCK_ROWS = 1 << 16, 1 << 20


def fit_many(
    model: Model,
    datasets: Iterable[Any],
    *,
    key: Array,
    sample_weight: Iterable[Any] | None = None,
    init: Any = None,
    **options: Any,
) -> FitResult:
    """Fits `model` to each data set, and returns one result with a leading axis over them.

    Data sets of similar length share a compiled program. On the CPU each fit ends as soon as it has converged.
    On an accelerator, a block of them is vmapped.

    Args:
        model: A `Model`.
        datasets: Data sets as `fit` takes them, which differ only in their number of rows.
        key: Data set i is fitted with `jax.random.fold_in(key, i)`.
        sample_weight: Weights for each data set, or None.
        init: Starting parameters for all, or a function `key -> params`.
        **options: The other arguments of `fit`, such as `n_init`, `max_iter` and `tol`.

    Examples:
        >>> import jax, jaxem
        >>> model = jaxem.Mixture(jaxem.Gaussian("diag"), 1)
        >>> results = jaxem.fit_many(model, [[1, 2, 3, 6], [7, 8, 9]], key=jax.random.key(0), n_init=1)
        >>> [round(mean) for mean in results.params.components.means.ravel().tolist()]
        [3, 8]
    """
    check_batch_options("fit_many", options)
    if isinstance(datasets, Mapping) or type(datasets).__name__.endswith("GroupBy"):
        raise TypeError(
            f"fit_many takes a list of data sets, not a {type(datasets).__name__}. Pass list(groups.values()) for a "
            "dict, or [group for _, group in groups] for a groupby."
        )
    frozen, key, datasets = freeze(model), check_key(key, "fit_many"), list(datasets)
    weights = [None] * len(datasets) if sample_weight is None else list(sample_weight)
    if not datasets or len(weights) != len(datasets):
        raise ValueError(f"fit_many got {len(datasets)} data sets and {len(weights)} sets of weights.")
    if is_traced((datasets, weights, frozen, key, init)):
        raise TypeError("fit_many sorts the data sets on the host. Inside a JAX transformation, vmap over fit.")
    loaded = [_load(model, index, *pair) for index, pair in enumerate(zip(datasets, weights, strict=True))]
    buckets = defaultdict(list)
    for index, dataset in enumerate(loaded):
        with named(dataset.name):
            dataset.check_like(loaded[0])
        buckets[max(_SHORTEST, 1 << (dataset.n_rows - 1).bit_length())].append(index)

    traced = {"tol": options.pop("tol")} if "tol" in options else {}
    if is_function(init):
        options["init"] = init
    elif init is not None:
        traced["init"] = accept_params(model, init, loaded[0])
    block_rows = _CPU_BLOCK_ROWS if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK_ROWS
    sizes = {length: max(block_rows // length, 1) for length in buckets}
    blocks = [
        (length, members[first : first + sizes[length]])
        for length, members in buckets.items()
        for first in range(0, len(members), sizes[length])
    ]

    def fit_block(block: tuple[int, list[int]]) -> FitResult:
        length, members = block
        filled = members + members[:1] * (sizes[length] - len(members))
        padded = _stack([loaded[index] for index in filled], length)
        return _fit_block(tuple(options.items()), frozen, traced, key, np.array(filled), *padded, len(members))

    found = threads.each(fit_block, blocks, threads.available(options.get("mesh")))
    trimmed = [take(results, slice(len(members))) for results, (_, members) in zip(found, blocks, strict=True)]
    order = [index for _, members in blocks for index in members]
    joined = jax.tree.map(lambda *leaves: np.concatenate(leaves)[np.argsort(order)], *trimmed)
    longest = buckets[max(buckets)][0]
    check_cut_rows(model, take(joined.params, longest), loaded[longest], options.get("mesh"), options.get("chunk_size"))
    return jax.device_put(joined)


def check_batch_options(who: str, options: dict[str, Any]) -> None:
    for name in ("progress", "checkpoint"):
        if options.get(name):
            raise TypeError(f"{who} makes its fits inside one compiled program, so it takes no {name}.")


def read_checked(model: Model, data: Any, weights: Any) -> Dataset:
    """The data on the host, checked at once, since a fit inside a compiled program cannot raise."""
    dataset = narrowed(read(model, np.asarray(data) if isinstance(data, jax.Array) else data, weights))
    check_weights(dataset.weights)
    check_data(model, dataset, [dataset])
    if hasattr(model, "check_rows"):
        model.check_rows(dataset)
    return dataset


def _load(model: Model, index: int, data: Any, weights: Any) -> Dataset:
    with named(name := f"Data set {index}"):
        return read_checked(model, data, weights)._replace(name=name)


def _stack(datasets: list[Dataset], length: int) -> tuple[Any, np.ndarray]:
    """The data sets side by side, padded with rows of weight zero."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *(dataset.padded(length)[:2] for dataset in datasets))


@partial(Program, static_argnums=0)
def _fit_block(
    options: tuple, frozen: Any, traced: dict, key: Array, numbers: Array, data: Any, weights: Array, count: Array
) -> FitResult:
    def fit_one(place: Array) -> FitResult:
        own_key = jax.random.fold_in(key, numbers[place])
        return fit(thaw(frozen), Dataset(*take((data, weights), place)), key=own_key, **traced, **dict(options))

    return fit_each(fit_one, len(numbers), count)


def fit_each(function: Callable[[Array], Any], size: int, count: Array) -> Any:
    """`function` of the places below `size`, of which the first `count` matter.

    An accelerator takes them side by side. A CPU takes them in turn, so that each ends as soon as it can.
    """
    function = jax.jit(function)
    if jax.default_backend() != "cpu":
        return jax.vmap(function)(jnp.arange(size))

    def add(place: Array, results: Any) -> Any:
        return jax.tree.map(lambda out, leaf: out.at[place].set(leaf), results, function(place))

    blank = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), jax.eval_shape(function, count))
    return lax.fori_loop(0, count, add, blank)

"""The bootstrap: of the rows for the spread of an estimate, and of a fitted model for a test of its size."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxem import threads
from jaxem.compilation import Program
from jaxem.data.census import weight_scale
from jaxem.data.dataset import Dataset, Labelled, Sequences
from jaxem.data.memory import check_fits
from jaxem.data.rows import Rows
from jaxem.engine.fit import fit
from jaxem.engine.inputs import accept_params, check_count, check_key
from jaxem.engine.many import check_batch_options, fit_each, read_checked
from jaxem.engine.model import Model, Params, freeze, thaw
from jaxem.engine.result import FitResult, is_comparable
from jaxem.engine.stopping import TOL
from jaxem.kernels import draws
from jaxem.models import labels
from jaxem.models.components import Components
from jaxem.models.mixture import Mixture, MixtureParams
from jaxem.models.starts import best_pairs
from jaxem.precision import exact_products, matmul
from jaxem.trees import ceil_div, size_in_bytes, take

# A compiled call takes this many rows over all its resamples, and at most this many resamples.
_BLOCK_ROWS, _BLOCK_FITS = 1 << 20, 64
# Labels are matched on at most this many rows.
_MATCHED_ROWS = 2048
# A test holds the real rows, the drawn ones and their noise.
_COPIES = 3


def bootstrap(
    model: Model,
    params: Params,
    data: Any,
    sample_weight: Any = None,
    *,
    key: Array,
    n_resamples: int = 200,
    **options: Any,
) -> FitResult:
    """Fits the model again to resamples of the data, and returns one result with a leading axis over them.

    A resample is a set of weights: a Poisson count for each row, or for each sequence. Each fit starts from `params`,
    and its components are then put in their order, but for those that labels pin. Look at `converged` before you
    summarise them.

    Args:
        model: The model.
        params: Its fit to the data.
        data: As for `fit`, in memory.
        sample_weight: Weights count as rows, but those that average below one are scaled up to that.
        key: For the counts.
        n_resamples: How many.
        **options: The other arguments of `fit`, such as `max_iter`. By default `tol` is at most one over the rows.
    """
    check_batch_options("bootstrap", options)
    dataset = read_checked(model, data, sample_weight).weighted()
    if isinstance(dataset.data, Sequences) and np.count_nonzero(dataset.data.first) < 2:
        raise ValueError("The bootstrap resamples whole sequences, and there is only one. Use standard_errors.")
    weights = np.asarray(dataset.weights)
    used = np.flatnonzero(weights)
    scale = float(weight_scale(weights.sum(dtype=float), len(used)))
    # A resample gains about one in all, so in a large data set the usual tol would leave it at its start.
    options = {"tol": min(TOL, 1 / (scale * float(weights.sum(dtype=float))))} | options
    witnesses = take(dataset.bare().data, used[:: ceil_div(len(used), _MATCHED_ROWS)])
    inputs = freeze(model), accept_params(model, params, dataset), dataset.data, weights, scale, witnesses
    return _in_blocks(_resampled_fit, inputs, options, key, n_resamples, dataset.n_rows)


def _resampled_fit(inputs: Any, key: Array, options: dict) -> FitResult:
    (frozen, params, data, weights, scale, witnesses), (count_key, fit_key) = inputs, jax.random.split(key)
    model, counts = thaw(frozen), draws.poisson(count_key, scale * weights)
    if isinstance(data, Sequences):
        counts = counts[jax.lax.cummax(jnp.where(data.first, jnp.arange(len(counts)), 0))]
    result = fit(model, Dataset(data, counts / scale), key=fit_key, init=params, **options)
    if not isinstance(model, Components):
        return replace(result, params=model.aligned(result.params, params)) if hasattr(model, "aligned") else result
    with exact_products():
        classes = labels.measure(Rows(data, weights), model.size)
        order = _matching(model, result.params, params, witnesses, classes and classes.mass > 0)
    health: Any = result.health
    return replace(result, params=model.take(result.params, order), health=health.take(order))


def _matching(model: Components, params: Any, like: Any, x: Array, known: Array | None = None) -> Array:
    """The order in which the components of `params` share the rows of `x` most as those of `like` do.

    Those that are `known` from labels keep their places.
    """

    def posterior(params: Any) -> Array:
        mixed = MixtureParams(model.shares(params), params.components)
        return jax.nn.softmax(Mixture(model.family, model.size).scores(mixed, Rows(x), jnp.transpose))

    shared = matmul(posterior(like).T, posterior(params))
    return best_pairs(-shared if known is None else -shared - jnp.diag(2 * len(x) * known))


class LikelihoodRatio(NamedTuple):
    """A test of a smaller model against a larger one.

    Attributes:
        statistic: Twice the gain in log-likelihood.
        p_value: The share of data sets drawn from the smaller model that gain as much, counting the real one.
        resampled: Their statistics. It is NaN, and is not counted, where a fit collapsed or failed.
        null: The smaller model's fit to the data.
        alternative: The larger model's.
    """

    statistic: float
    p_value: float
    resampled: np.ndarray
    null: FitResult
    alternative: FitResult

    def __repr__(self) -> str:
        count = np.isfinite(self.resampled).sum()
        return f"LikelihoodRatio(statistic={self.statistic:.4g}, p_value={self.p_value:.3g} from {count} resamples)"


def likelihood_ratio_test(
    null: Any,
    alternative: Any,
    data: Any,
    sample_weight: Any = None,
    *,
    key: Array,
    n_resamples: int = 99,
    **options: Any,
) -> LikelihoodRatio:
    """Tests K components against more, by fitting both to data drawn from the first (McLachlan, 1987).

    The usual χ² law does not hold there. Drawn data keeps the real data's missing entries, predictors, totals and
    sequence lengths.

    Args:
        null: A `Mixture` or an `HMM`.
        alternative: The same with more components.
        data: As for `fit`, in memory.
        sample_weight: Whole numbers of repeats.
        key: For the starts and the draws.
        n_resamples: How many data sets to draw. The least possible p-value is 1 / (n_resamples + 1).
        **options: The other arguments of `fit`.
    """
    if not hasattr(null, "simulate") or type(alternative) is not type(null):
        raise TypeError("likelihood_ratio_test compares two Mixtures or two HMMs.")
    check_batch_options("likelihood_ratio_test", options)
    dataset, key = read_checked(null, data, sample_weight), check_key(key, "likelihood_ratio_test")
    if isinstance(dataset.data, Labelled):
        raise TypeError("likelihood_ratio_test draws new rows, so it takes no labels. Compare the models with select.")
    if dataset.weights is not None:
        dataset = _repeated(dataset)
    fits = [fit(model, dataset, key=key, **options) for model in (null, alternative)]
    if null.n_parameters(fits[0].params) >= alternative.n_parameters(fits[1].params):
        raise ValueError("The second model must have more parameters than the first.")
    for result in fits:
        if not is_comparable(result.status):
            raise ValueError(f"A fit to the data itself cannot be tested. {result.message}")
    statistic = 2 * max(float(fits[1].log_likelihood) - float(fits[0].log_likelihood), 0)
    inputs = freeze(null), freeze(alternative), fits[0].params, dataset.data
    resampled = np.asarray(_in_blocks(_drawn_statistic, inputs, options, key, n_resamples, dataset.n_rows))
    p_value = (1 + np.sum(resampled >= statistic)) / (1 + np.isfinite(resampled).sum())
    return LikelihoodRatio(statistic, float(p_value), resampled, *fits)


def _drawn_statistic(inputs: Any, key: Array, options: dict) -> Array:
    (null, alternative, params, data), (draw_key, fit_key) = inputs, jax.random.split(key)
    drawn = Dataset(thaw(null).simulate(params, draw_key, data))
    small, large = (fit(thaw(frozen), drawn, key=fit_key, **options) for frozen in (null, alternative))
    gain = 2 * jnp.maximum(large.log_likelihood - small.log_likelihood, 0)
    return jnp.where(is_comparable(small.status) & is_comparable(large.status), gain, jnp.nan)


def _repeated(dataset: Dataset) -> Dataset:
    weights = np.asarray(dataset.weights)
    if (weights % 1).any():
        raise ValueError("The test draws as many rows as there are, so sample_weight must be whole numbers.")
    total, row_bytes = weights.sum(dtype=float), size_in_bytes(dataset.data) // dataset.n_rows
    check_fits(int(total) * (_COPIES * row_bytes + 8), f"Drawing {total:,.0f} rows", "Compare the models with select.")
    counts = weights.astype(int)
    rows = np.repeat(np.arange(len(counts)), counts)
    if isinstance(dataset.data, Sequences):  # Each copy of a sequence must lie in one piece.
        copies = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        rows = rows[np.argsort(copies, stable=True)]
    return dataset.rows(rows)._replace(weights=None)


def _in_blocks(function: Callable, inputs: Any, options: dict, key: Array, count: int, n_rows: int) -> Any:
    """`function(inputs, key, options)` for `count` keys. Between blocks, Ctrl-C can get through."""
    key, count = check_key(key, "The bootstrap"), check_count("n_resamples", count)
    size, inputs = min(max(_BLOCK_ROWS // n_rows, 1), _BLOCK_FITS), jax.device_put(inputs)

    def block(first: int) -> Any:
        return _block(function, tuple(options.items()), size, inputs, key, first, min(size, count - first))

    blocks = threads.each(block, range(0, count, size), threads.available(options.get("mesh")))
    return jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *blocks))


@partial(Program, static_argnums=(0, 1, 2))
def _block(function: Callable, options: tuple, size: int, inputs: Any, key: Array, first: Array, count: Array) -> Any:
    def one(place: Array) -> Any:
        return function(inputs, jax.random.fold_in(key, first + place), dict(options))

    return fit_each(one, size, count)

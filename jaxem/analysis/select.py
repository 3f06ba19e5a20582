"""Fits several models, and picks one by an information criterion or by held-out likelihood."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxem.analysis.padding import padded, unpadded
from jaxem.data.census import weight_scale
from jaxem.data.checks import check_weights
from jaxem.data.convert import narrowed
from jaxem.data.dataset import Dataset, Sequences, is_seen, named
from jaxem.data.rows import Rows
from jaxem.engine.checkpoint import Checkpoint
from jaxem.engine.fit import fit
from jaxem.engine.inputs import batches_of, check_key, check_placement, explain, load, read, streams
from jaxem.engine.model import Params, freeze, is_exact, thaw
from jaxem.engine.passes import local_sums, reported
from jaxem.engine.result import FitResult, Status, is_comparable
from jaxem.engine.setup import set_up
from jaxem.families.product import Product
from jaxem.models.components import Components
from jaxem.models.factor_analysis import FactorAnalysis
from jaxem.trees import Static

_CRITERIA = ("bic", "aic", "icl", "heldout")
_HELD_OUT_SHARE = 0.2
# So few weighted rows are taken for a table of frequencies, of which a fifth of the rows would say little.
_FEW_ROWS = 100


class Candidate(NamedTuple):
    """One row of the table. A lower `score` is better: for held-out data it is −2 times the log-likelihood."""

    name: str
    size: int | None
    score: float
    log_likelihood: float
    n_parameters: int
    status: str
    floored: int
    chosen: bool


class Table(list[Candidate]):
    """A row for each model, in their order. `pandas.DataFrame(table)` gives a frame."""

    def __repr__(self) -> str:
        width = max(len(row.name) for row in self)
        lines = [f"  {'name':{width}}  size {'score':>14} {'log_likelihood':>15}  n_parameters  floored  status"]
        for name, size, score, total, count, status, floored, chosen in self:
            numbers = f"{size or '':>4} {score:14.2f} {total:15.2f}  {count:12}  {floored:7}"
            lines.append(f"{'*' if chosen else ' '} {name:{width}}  {numbers}  {status}")
        return "\n".join(lines)


@dataclass(frozen=True, repr=False)
class Selection:
    """The chosen `model` with its `result`, and the `table` and `results` of all."""

    model: Any
    result: FitResult
    table: Table
    results: list[FitResult]
    criterion: str

    def __repr__(self) -> str:
        return f"Selection by {self.criterion}\n{self.table}"


def select(
    models: Iterable[Any],
    data: Any,
    *,
    key: Array,
    criterion: str = "bic",
    sample_weight: Any = None,
    validation: Any = None,
    **options: Any,
) -> Selection:
    """Fits each model, and chooses the one with the lowest score. A fit that collapsed or failed is never chosen.

    Mixtures or HMMs that differ only in their number of components share one compilation.

    Args:
        models: Any models of the same data that have `n_parameters`.
        data: As for `fit`.
        key: For the starts, and for the split of held-out rows.
        criterion: "bic", "aic", "icl" or "heldout".
        sample_weight: As for `fit`. Weights count as rows, but those that average below one are scaled up to that.
        validation: The data for "heldout". By default a random fifth of the rows or sequences is held out, and the
            chosen model is then fitted again to all.
        **options: The other arguments of `fit`. Each model adds its number to the name of a `checkpoint`.

    Examples:
        >>> import jax, jaxem, numpy as np
        >>> x = np.random.default_rng(0).normal(np.repeat([0, 5], 100))
        >>> models = [jaxem.Mixture(jaxem.Gaussian("diag"), k) for k in (1, 2, 3)]
        >>> jaxem.select(models, x, key=jax.random.key(0)).model.n_components
        2
    """
    models, key = list(models), check_key(key, "select")
    _check(models, criterion, validation)
    splits = criterion == "heldout" and validation is None
    if splits and not streams(models[0], data, key):
        data, sample_weight = narrowed(read(models[0], data, sample_weight)), None
    train = data, sample_weight
    test = train if validation is None else (validation, None)
    if splits:
        train, test = _split(data, key)
    placement = check_placement(options.get("mesh"), options.get("chunk_size"), options.get("implementation", "auto"))
    loaded = load(models[0], test[0], test[1], placement, key)
    source = loaded.source.resident()
    if validation is not None:
        with named("In the validation data"):
            loaded.example.check_like(next(iter(batches_of(models[0], data, cut=streams(models[0], data, key)))))

    totals = set_up(source, None).totals
    scale = float(totals.scale)
    penalty = {"aic": 2.0, "heldout": 0.0}.get(criterion)
    penalty = math.log(max(float(source.total(_seen_weight)) * scale, 1)) if penalty is None else penalty

    rows, results, wider = [], [], padded(models)
    for index, (model, wide) in enumerate(zip(models, wider, strict=True)):
        with named(f"Model {index}"):
            result = fit(wide, train[0], key=key, sample_weight=train[1], **_with_own_checkpoint(options, index))
        floored = 0 if result.health is None else int(np.sum(result.health.floored))
        total = float(result.log_likelihood)
        if criterion in ("icl", "heldout") or floored or (result.health is not None and result.health.flat):
            prepared = set_up(source, freeze(wide)).frozen
            bound = source.total(_total, prepared, result.params, Static(criterion == "icl"))
            total = float(reported(wide, result.params, bound, totals))
        if math.isnan(total):
            explain(model, loaded.parts)
        results.append(result := unpadded(model, wide, result))
        count, status = model.n_parameters(result.params), Status(int(result.status))
        score = count * penalty - 2 * total * scale
        rows.append(Candidate(*_label(model), score, float(result.log_likelihood), count, status.name, floored, False))

    eligible = [i for i, row in enumerate(rows) if is_comparable(Status[row.status]) and math.isfinite(row.score)]
    if not eligible and all(math.isinf(row.score) for row in rows):
        raise ValueError(
            "Every fit rules out some held-out row, such as one with a rare level. Give the models a prior."
        )
    for rank, best in enumerate(sorted(eligible, key=lambda index: rows[index].score)):
        result = results[best]
        if splits:  # With weights, as the split had, this fit compiles nothing.
            result = fit(wider[best], data.weighted(), key=key, **_with_own_checkpoint(options, f"all{rank or ''}"))
            result = unpadded(models[best], wider[best], result)
        status = Status(int(result.status))
        if is_comparable(status):
            rows[best] = rows[best]._replace(chosen=True)
            return Selection(models[best], result, Table(rows), results, criterion)
        rows[best] = rows[best]._replace(status=status.name)
    raise ValueError(f"Every fit collapsed or failed, so none can be chosen. Add simpler models.\n{Table(rows)}")


def _check(models: list, criterion: str, validation: Any) -> None:
    if criterion not in _CRITERIA:
        raise ValueError(f"criterion must be one of {_CRITERIA}, not {criterion!r}.")
    if validation is not None and criterion != "heldout":
        raise ValueError('validation is only for criterion="heldout".')
    if not models:
        raise ValueError("select needs at least one model.")
    for model in models:
        name = type(model).__name__
        if not hasattr(model, "n_parameters"):
            raise TypeError(f"select needs a method n_parameters(params), which {name} lacks.")
        if not is_exact(model):
            raise TypeError(f"A {name} gives a bound and not a likelihood. Compare result.lower_bound instead.")
        if criterion == "icl" and not hasattr(model, "complete_log_likelihood"):
            raise TypeError(f"ICL needs a Mixture or an HMM, not a {name}.")
        if getattr(model, "sequential", False) != getattr(models[0], "sequential", False):
            raise TypeError("HMMs read their data as sequences. To compare one with a mixture, call select for each.")


def _with_own_checkpoint(options: dict[str, Any], name: Any) -> dict[str, Any]:
    if (given := options.get("checkpoint")) is None:
        return options
    checkpoint = given if isinstance(given, Checkpoint) else Checkpoint(given)
    path = Path(checkpoint.path)
    return options | {"checkpoint": replace(checkpoint, path=path.with_stem(f"{path.stem}-{name}"))}


def _split(dataset: Any, key: Array) -> list[tuple[Dataset, None]]:
    """Two sets of weights on the same rows. The repeats in a table of frequencies are split as those rows would be.

    Fractional weights on many rows are no such repeats, and a row on both sides would favour the largest model.
    """
    if not isinstance(dataset, Dataset):
        raise ValueError("Data that is out of core is not split. Give the held-out rows as validation.")
    check_weights(weights := np.asarray(dataset.weighted().weights))
    rng = np.random.default_rng(jax.random.key_data(key).tolist())
    first = dataset.data.first if isinstance(dataset.data, Sequences) else np.ones(len(weights), bool)
    if isinstance(dataset.data, Sequences) or ((weights % 1).any() and np.count_nonzero(weights) > _FEW_ROWS):
        held = weights * (rng.permutation(first.sum()) < round(_HELD_OUT_SHARE * first.sum()))[np.cumsum(first) - 1]
    else:
        unit = 1 / weight_scale(weights.sum(dtype=float), np.count_nonzero(weights))
        repeats, rest = np.divmod(weights, unit)
        held = unit * rng.binomial(repeats.astype(np.int64), _HELD_OUT_SHARE)
        held = np.minimum(held + rest * rng.binomial(1, _HELD_OUT_SHARE, len(rest)), weights).astype(weights.dtype)
    if not held.any():
        raise ValueError("There are too few rows or sequences to hold some out. Give validation.")
    return [(dataset._replace(weights=part), None) for part in (weights - held, held)]


def _total(rows: Rows, frozen: Any, params: Params, complete: Static) -> Array:
    """The log-likelihood, or that of the rows with their most probable labels."""
    model = thaw(frozen)
    if isinstance(model, Components | FactorAnalysis):
        params = model.widened(params)
    return model.complete_log_likelihood(params, rows) if complete.value else local_sums(model, params, rows)[1]


def _seen_weight(rows: Rows) -> Array:
    return rows.sum(lambda chunk, weights: (weights * is_seen(chunk)).sum(), rows.guess_cost(())[1])


def _label(model: Any) -> tuple[str, int | None]:
    """What a model's kind is called, and its size."""
    own = getattr(model, "family", model)
    words = [type(model).__name__ * (own is not model), _kind(own)]
    if isinstance(model, Components):
        words += [f"{own.n_factors} factors" if hasattr(own, "n_factors") else "", "with a prior" * bool(model.prior)]
    size = model.size if isinstance(model, Components) else getattr(model, "n_factors", None)
    return " ".join(filter(None, words)), size


def _kind(family: Any) -> str:
    if isinstance(family, Product):
        return " × ".join(map(_kind, family.families))
    words = type(family).__name__, getattr(family, "covariance", ""), getattr(family, "noise", "")
    return " ".join(filter(None, words))

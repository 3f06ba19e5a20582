"""Figures of a fit. Each draws on `ax`, or on a new one, and returns it. Large data is thinned before it is drawn."""

from typing import Any

import jax
import numpy as np

from jaxem.analysis.select import Selection
from jaxem.data.convert import narrowed
from jaxem.data.dataset import Dataset, joined
from jaxem.engine.inputs import batches_of, read, streams
from jaxem.engine.result import FitResult, Status, is_comparable
from jaxem.extras import require
from jaxem.families.conditioning import covariance_block, with_missing
from jaxem.families.poisson import Poisson
from jaxem.families.tallies import Tallies
from jaxem.models.hmm import HMM
from jaxem.models.mixture import Mixture
from jaxem.models.variational import VariationalMixture
from jaxem.trees import ceil_div

plt = require("matplotlib.pyplot", "plot")

# The most rows in a scatter plot and in a histogram, and the most points along a curve.
_POINTS, _COUNTED, _CURVE = 5000, 500_000, 2000
# A component with less weight than this gets no ellipse.
_FAINT = 1e-3


def bound(result: FitResult, *, ax: Any = None) -> Any:
    """The lower bound by pass, for every restart. The first passes of poor starts may lie below the view."""
    histories, ax = np.asarray(result.histories), _axes(ax)
    if histories.ndim != 2:
        raise ValueError("This is a batch of results. Take one of them.")
    passes = np.arange(1, histories.shape[1] + 1)
    others = ax.plot(passes, histories.T, color="0.7", linewidth=0.8)
    (best,) = ax.plot(passes, np.asarray(result.history)[: len(passes)], color="C0", linewidth=2)
    seen = np.concatenate([result.restarts.lower_bound, np.asarray(result.history)[:3]])
    if len(seen := seen[np.isfinite(seen)]) and (span := np.ptp(seen)) > 0:
        ax.set_ylim(seen.min() - 0.3 * span, seen.max() + 0.08 * span)
    ax.legend(
        [best, *others[: len(others) > 1]], ["winner", "other restarts"][: 1 + (len(others) > 1)], loc="lower right"
    )
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.set(xlabel="pass", ylabel="lower bound")
    return ax


def components(model: Any, params: Any, data: Any, *, columns: tuple[Any, Any] = (0, 1), ax: Any = None) -> Any:
    """Two columns, by name or position, with each row in its component's colour and ellipses at 1 and 2 deviations."""
    model, params = _as_mixture(model, params)
    rows, ax = _thinned(model, data, _POINTS), _axes(ax)
    if rows.dims < 2:
        raise ValueError("This figure needs two columns. For one, use jaxem.plot.density.")
    pair = [_position(rows, column) for column in columns]
    ax.scatter(
        *_table(rows)[:, pair].T,
        c=[_colour(k) for k in np.asarray(model.predict(params, rows))],
        s=8,
        alpha=0.5,
        linewidths=0,
    )
    angles = np.linspace(0, 2 * np.pi, 100)
    for k, (mean, covariance) in enumerate(zip(*covariance_block(model.family, params.components, pair), strict=True)):
        if params.weights[k] > _FAINT:
            circle = np.linalg.cholesky(np.asarray(covariance, float)) @ [np.cos(angles), np.sin(angles)]
            for radius in (1, 2):
                label = f"{k}: {float(params.weights[k]):.0%}" if radius == 1 else None
                ax.plot(
                    *(np.asarray(mean)[:, None] + radius * circle), color=_colour(k), linewidth=2 / radius, label=label
                )
    _legend(ax, "component")
    ax.set(xlabel=_name(rows, pair[0]), ylabel=_name(rows, pair[1]))
    return ax


def density(model: Any, params: Any, data: Any, *, column: Any = 0, sample_weight: Any = None, ax: Any = None) -> Any:
    """One column's histogram, under the mixture's density and each component's share of it."""
    model, params = _as_mixture(model, params)
    rows, ax = _thinned(model, data, _COUNTED, sample_weight), _axes(ax)
    position = _position(rows, column)
    x, weights = _table(rows)[:, position].astype(float), np.asarray(rows.weighted().weights)
    shown = ~np.isnan(x) & (weights > 0)
    x, weights = x[shown], weights[shown]
    low, high = np.quantile(x, [0, 1] if len(x) < 5000 else [2e-4, 1 - 2e-4], method="nearest")
    if counts := isinstance(_family_of(model.family, position), Poisson | Tallies):
        step = (high - low) // 100 + 1
        grid, bins = np.arange(low, high + 1, step), np.arange(low - 0.5, high + step, step)
    else:
        low, high = (low, high) if low < high else (low - 1, high + 1)
        grid, bins = np.linspace(low, high, 400), np.linspace(low, high, int(np.clip(len(x) ** 0.5, 10, 100)) + 1)
    # An even grid alone would step over a narrow component.
    grid = np.union1d(grid, np.clip(np.quantile(x, np.linspace(0, 1, len(grid)), method="nearest"), low, high))
    heights = np.histogram(x, bins, weights=weights.astype(float))[0] / weights.sum(dtype=float) / np.diff(bins)
    ax.stairs(heights, bins, fill=True, color="0.85")

    probe = np.where(np.arange(rows.dims) == position, grid[:, None], np.nan)
    model = model if rows.dims == 1 else Mixture(with_missing(model.family), model.n_components)
    try:
        total = np.exp(model.log_prob(params, probe))
    except ValueError as error:
        raise TypeError(f"The density of one of several columns is not known for {model.family}.") from error
    style = {"marker": "o", "markersize": 3} if counts else {}
    ax.plot(grid, total, color="black", linewidth=2, label="mixture", **style)
    for k, shares in enumerate(np.asarray(model.posterior(params, probe)).T):
        if params.weights[k] > _FAINT:
            ax.plot(grid, total * shares, color=_colour(k), label=f"{k}: {float(params.weights[k]):.0%}", **style)
    _legend(ax)
    ax.set(xlabel=_name(rows, position), ylabel="probability" if counts else "density")
    return ax


def selection(selection: Selection, *, ax: Any = None) -> Any:
    """The score against the size, with a curve for each kind of model. A cross marks a fit that could not be chosen."""
    ax, table = _axes(ax), selection.table
    for name in dict.fromkeys(row.name for row in table):
        rows = sorted(
            (row.size or 0, row.score, is_comparable(Status[row.status])) for row in table if row.name == name
        )
        sizes, scores, sound = map(np.array, zip(*rows, strict=True))
        (line,) = ax.plot(sizes, np.where(sound, scores, np.nan), marker="o", markersize=4, label=name)
        if not sound.all():  # Its score means nothing, so it lies along the foot of the axes.
            foot = np.full((~sound).sum(), 0.02)
            ax.plot(sizes[~sound], foot, "x", color=line.get_color(), transform=ax.get_xaxis_transform())
    chosen = next(row for row in table if row.chosen)
    ax.plot(chosen.size or 0, chosen.score, "ko", markersize=12, fillstyle="none", label="chosen")
    ax.xaxis.get_major_locator().set_params(integer=True)
    measure = "−2 × held-out log-likelihood" if selection.criterion == "heldout" else selection.criterion.upper()
    ax.set(xlabel="components, states or factors", ylabel=f"{measure} (lower is better)")
    ax.legend(fontsize="small")
    return ax


def states(model: HMM, params: Any, sequence: Any, *, column: Any = 0, ax: Any = None) -> Any:
    """One column along a sequence, over bands in the colour of the most probable path."""
    steps, ax = narrowed(read(model, sequence), fitted=False), _axes(ax)
    position, path = _position(steps, column), np.asarray(model.predict(params, steps))
    x, starts = _table(steps)[:, position], np.arange(0, steps.n_rows, ceil_div(steps.n_rows, _CURVE))
    if len(starts) == len(x):
        ax.plot(x, color="black", linewidth=0.8)
    else:
        ax.fill_between(starts, np.fmin.reduceat(x, starts), np.fmax.reduceat(x, starts), color="0.2", linewidth=0)
    commonest = np.argmax([np.add.reduceat(path == k, starts, dtype=int) for k in range(model.n_states)], axis=0)
    edges = np.append(starts, len(x)) - 0.5
    for k in np.unique(commonest):
        spans = np.column_stack([edges[:-1], np.diff(edges)])[commonest == k]
        band = {"facecolor": _colour(k), "alpha": 0.3, "antialiased": False, "zorder": 0}
        ax.broken_barh(spans, (0, 1), transform=ax.get_xaxis_transform(), label=str(k), **band)
    _legend(ax, "state")
    ax.set(xlabel="step", ylabel=_name(steps, position), xlim=edges[[0, -1]])
    return ax


def _axes(ax: Any) -> Any:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _colour(index: Any) -> str:
    return f"C{index % 10}"


def _legend(ax: Any, title: str | None = None) -> None:
    if len(ax.get_legend_handles_labels()[1]) <= 11:  # Beyond that the colours repeat.
        ax.legend(title=title, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def _as_mixture(model: Any, params: Any) -> tuple[Mixture, Any]:
    model, params = model.mixture(params) if isinstance(model, VariationalMixture) else (model, params)
    if not isinstance(model, Mixture):
        raise TypeError(f"This figure is for a Mixture, not a {type(model).__name__}.")
    return model, jax.device_get(model.check_params(params))


def _family_of(family: Any, position: int) -> Any:
    groups = zip(getattr(family, "families", ()), getattr(family, "columns", ()), strict=True)
    return next((own for own, columns in groups if position in columns), family)


def _thinned(model: Mixture, data: Any, most: int, sample_weight: Any = None) -> Dataset:
    """At most `most` rows, at random. It is one pass over data that is out of core."""
    rng, keys = np.random.default_rng(0), np.empty(0)
    kept: list[Dataset] = []
    for batch in (
        batches_of(model, data, sample_weight) if streams(model, data, ()) else [read(model, data, sample_weight)]
    ):
        own = rng.random(batch.n_rows)
        picks = np.flatnonzero(
            own <= np.partition(np.append(keys, own), min(most, len(keys) + len(own)) - 1)[:most].max()
        )
        keys, kept = np.append(keys, own[picks]), [joined([*kept, batch.rows(picks)])]
        order = np.argsort(keys)[:most]
        keys, kept = keys[order], [kept[0].rows(order)]
    return narrowed(kept[0], fitted=False)


def _table(rows: Dataset) -> np.ndarray:
    return np.asarray(rows.bare().data).reshape(rows.n_rows, -1)


def _position(rows: Dataset, column: Any) -> int:
    if rows.columns is not None and column in rows.columns:
        return rows.columns.index(column)
    if isinstance(column, int | np.integer) and -rows.dims <= column < rows.dims:
        return int(column) % rows.dims
    raise ValueError(f"There is no column {column!r} among {rows.columns or f'the {rows.dims}'}.")


def _name(rows: Dataset, position: int) -> str:
    return f"column {position}" if rows.columns is None else str(rows.columns[position])

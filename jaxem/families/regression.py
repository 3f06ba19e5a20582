"""Linear regression of one response on some predictors. Only the response is modelled."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.data.checks import check_spread
from jaxem.data.convert import as_arrays, has_wide_integers, with_labels
from jaxem.data.dataset import Dataset, Labelled
from jaxem.data.rows import Rows
from jaxem.engine.model import Chart, Health
from jaxem.families import floor
from jaxem.families.builtin import BuiltIn, check_positive
from jaxem.families.columns import ColumnSums
from jaxem.families.evaluator import ByComponent, Evaluated, Evaluator
from jaxem.families.family import PerComponent, Responsibilities, Table
from jaxem.families.hooked import Kind
from jaxem.families.least_squares import Residuals
from jaxem.families.mass import health, say, topped_up
from jaxem.kernels.linalg import diagonal, factor, with_diagonal
from jaxem.kernels.xla.layout import BY_COMPONENT, materialise, sum_rows
from jaxem.precision import matmul
from jaxem.trees import divide_or, first_largest, is_traced, one_hot, some_rows, take

Centres = Float[Array, "components columns"]

# A start's part with too few rows for a line gets this much of a row, spread over the whole sample.
_SPREAD = 1e-3
# This many rows show where each component's predictors lie.
_LANDMARKS = 2048
# A predictor is redundant if those before it give it to within this many roundings of their spreads, in the
# arithmetic, and this many of their sizes, in the data. Whole numbers have none of the latter.
_ROUNDINGS, _STORED_ROUNDINGS = 16, 2


class LinearRegressionParams(NamedTuple):
    """Slopes (K, P), intercepts (K,), and the variances (K,) of the noise."""

    coefficients: Float[Array, "components predictors"]
    intercepts: PerComponent
    variances: PerComponent


class RegressionStats(NamedTuple):
    """Those of the inputs (whiten (x − centre), 1); and each component's centre and that matrix, times the mass."""

    residuals: Residuals
    centre: Float[Array, "components predictors"]
    whiten: Float[Array, "predictors predictors"]


class _Columns(NamedTuple):
    """The data's means, with the response last; the predictors' Cholesky factor and its inverse; the least variance.

    In whitened predictors, even powers of one variable leave the normal equations accurate. Those that are not
    `informative` hold only rounding noise, which must not be fitted. `landmarks` are a few rows, with their weights.
    """

    means: Array
    root: Array
    whiten: Array
    informative: Array
    least: Array
    landmarks: tuple[Table, Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LinearRegression(BuiltIn):
    """y ~ Normal(intercept + coefficients · x, variance). The data is a pair `(X, y)`, with y of shape (N,)."""

    _columns: _Columns | None = field(default=None, repr=False, kw_only=True)

    params_type: ClassVar[Any] = LinearRegressionParams

    def read(self, data: Any, sample_weight: Any) -> Dataset:
        """One table, with the response last."""
        if isinstance(data, Labelled):
            return with_labels(self.read(data.data, sample_weight), data.labels)
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise TypeError(f"LinearRegression takes a pair (X, y), not a {type(data).__name__}.")
        x, y = as_arrays(data[0], sample_weight, table=True), as_arrays(data[1], table=True)
        if y.n_rows != x.n_rows or y.dims != 1:
            raise ValueError(f"y must have one entry for each row of X, shape ({x.n_rows},), not {y.data.shape}.")
        on_device = [part.data for part in (x, y) if isinstance(part.data, jax.Array)]
        # A device would round large integers as it joins them, before any check has seen them.
        wide = not is_traced(on_device) and any(map(has_wide_integers, on_device))
        stack: Any = jnp.column_stack if on_device and not wide else np.column_stack
        return x._replace(data=stack([x.data, y.data]), columns=(*(x.columns or (f"x{j}" for j in range(x.dims))), "y"))

    def evaluator(self, params: LinearRegressionParams) -> Evaluator:
        return self._about(self._centres(params), params)

    def _about(self, centres: Centres, params: LinearRegressionParams) -> Evaluator:
        """Measures each component's columns from its own centre, since far from that its sums would cancel."""
        slopes, intercepts, variances = params
        whiten = self._frame(params)[1] * (1 if self._columns is None else self._columns.informative[:, None])
        level = intercepts - centres[:, -1] + (slopes * centres[:, :-1]).sum(1)

        def evaluate(x: Table) -> Evaluated:
            offsets = BY_COMPONENT.read(x, x.dtype) - centres[..., None]
            errors = offsets[:, -1] - level[:, None] - (slopes[..., None] * offsets[:, :-1]).sum(1)

            def statistics(resp: ByComponent) -> RegressionStats:
                z = jnp.pad(matmul(whiten, offsets[:, :-1]), ((0, 0), (0, 1), (0, 0)), constant_values=1)
                z, weighted = materialise(z), resp * errors
                sums = (
                    sum_rows("kin,kjn->kij", resp[:, None] * z, z),
                    (weighted[:, None] * z).sum(2)[:, None],
                    (weighted * errors).sum(1)[:, None],
                )
                return RegressionStats(Residuals(*sums), resp.sum(1)[:, None] * centres[:, :-1], resp.sum() * whiten)

            return -0.5 * (errors * errors / variances[:, None] + jnp.log(2 * math.pi * variances)[:, None]), statistics

        return Evaluator(evaluate, 3 * centres.nbytes + 4 * variances.nbytes)

    def m_step(self, params: LinearRegressionParams, mass: PerComponent, stats: RegressionStats) -> Any:
        free = ["coefficients" not in self._fixed] * params.coefficients.shape[1] + ["intercepts" not in self._fixed]
        change = stats.residuals.step(np.array(free)) * (mass > 0)[:, None, None]
        squares = jnp.maximum(stats.residuals.after(change).squares, stats.residuals.rounding())[:, 0]
        slopes, level = matmul(change[:, 0, :-1], stats.whiten / mass.sum()), change[:, 0, -1]
        return LinearRegressionParams(
            params.coefficients + slopes,
            params.intercepts + level - (slopes * divide_or(stats.centre, mass[:, None], 0)).sum(1),
            jnp.maximum(divide_or(squares, mass, params.variances), self._least(params)),
        )

    def rebase(self, mass: PerComponent, stats: RegressionStats, old: Any, new: Any) -> RegressionStats:
        before, after = divide_or(stats.centre, mass[:, None], 0), self._centres(new)[:, :-1]
        residuals = stats.residuals.after(self._change(old, new, before)[:, None])
        shift = matmul(before - after, stats.whiten.T / mass.sum())
        return RegressionStats(residuals.shifted(shift), mass[:, None] * after, stats.whiten)

    def init(self, x: Table, resp: Responsibilities) -> LinearRegressionParams:
        mass, rows, centres = resp.sum(0), Rows((x, resp)), self._mean_rows(x, resp.T)

        def improve(step: Array, params: LinearRegressionParams) -> LinearRegressionParams:
            evaluate, cost, _ = self._about(centres, params)
            return self.m_step(params, mass, rows.sum(lambda c, w: evaluate(c[0])[1](c[1].T * w), cost))

        level = LinearRegressionParams(jnp.zeros_like(centres[:, :-1]), centres[:, -1], jnp.ones_like(mass))
        return jax.lax.fori_loop(0, 2, improve, level)

    def start(self, x: Table, weights: Array, labels: Array, n_components: int) -> LinearRegressionParams:
        members = one_hot(labels, weights, n_components)
        few = (members > 0).sum(1, keepdims=True) <= x.shape[1]
        return self.init(x, topped_up(members, weights, few * _SPREAD))

    def repartition(self, key: Array, x: Table, weights: Array, labels: Array, n_parts: int, kind: Any) -> Array:
        """Lines can cross, which no k-means shows. So every other start gives rows to lines through a few of them.

        In half of those a line takes only the rows very near it, and the first takes the rest. That finds narrow ones.
        """
        draws = jnp.where(weights > 0, jax.random.uniform(key, (n_parts, len(x))), -1)
        picked = draws >= jax.lax.top_k(draws, min(x.shape[1], len(x)))[0][:, -1:]
        slopes, intercepts, _ = self.init(x, picked.T.astype(x.dtype))
        errors = jnp.abs(x[:, -1] - intercepts[:, None] - matmul(slopes, x[:, :-1].T))
        near = errors <= jnp.nanquantile(jnp.where(weights > 0, errors, jnp.nan), 0.4 / n_parts, axis=1, keepdims=True)
        errors = jnp.where(kind == Kind.RANDOM, jnp.where(near, errors, jnp.inf).at[0].set(errors.max()), errors)
        return jnp.where((kind == Kind.ROBUST) | (kind == Kind.RANDOM), first_largest(-errors), labels)

    def chart(self, params: LinearRegressionParams, weights: PerComponent) -> Chart:
        centres, whiten = self._centres(params)[:, :-1], self._frame(params)[1]
        scale, spread = jnp.sqrt(say(weights) / params.variances)[:, None], jnp.sqrt(0.5 * say(weights))

        def to_free(other: LinearRegressionParams) -> tuple[Array, Array]:
            return scale * self._change(params, other, centres), spread * jnp.log(other.variances / params.variances)

        def from_free(free: tuple[Array, Array]) -> LinearRegressionParams:
            change, least = free[0] / scale, jnp.minimum(self._least(params), params.variances)
            slopes = matmul(change[:, :-1], whiten)
            return LinearRegressionParams(
                params.coefficients + slopes,
                params.intercepts + change[:, -1] - (slopes * centres).sum(1),
                jnp.maximum(params.variances * jnp.exp(free[1] / spread), least),
            )

        return Chart(to_free, from_free)

    def leeway(self, params: LinearRegressionParams, weights: PerComponent) -> Array:
        return jnp.where((params.variances < 16 * self._least(params)).any(), math.inf, floor.LEEWAY)

    def diagnose(self, params: LinearRegressionParams, mass: PerComponent, stats: Any, n_rows: Array) -> Health:
        free, at_floor = "variances" not in self._fixed, params.variances < 2 * self._least(params)
        return health(free & at_floor[:, None], mass, n_rows, free * (self.dims(params) + 1.5))

    def survey(self, sample: Rows, rows: Rows) -> Any:
        return ColumnSums.survey(sample, rows, products=True), floor.measure_grid(sample, rows)

    def prepare(self, sample: Rows, found: Any, n_components: int) -> "LinearRegression":
        means, covariance = jax.lax.stop_gradient(found[0].moments(sample))
        least = floor.for_one_column(means[-1], covariance[-1, -1], jnp.nan_to_num(found[1].values[-1], posinf=0))
        centre = means[:-1] * ("intercepts" not in self._fixed)
        own = covariance[None, :-1, :-1] + jnp.outer(means[:-1] - centre, means[:-1] - centre)
        ridge = floor.singular_below(own.dtype) * len(means) * diagonal(own)
        (root,), (whiten,) = factor(with_diagonal(own, jnp.where(ridge > 0, diagonal(own) + ridge, 1)))
        # The sums over all rows show which predictors are nearly redundant, and the sample which are exactly so.
        suspect = (whiten * whiten * ridge).sum(1) > 0.25
        rows = sample.reader(len(sample))(0)
        eps, x = jnp.finfo(own.dtype).eps, rows[0][:, :-1]
        whole = ((x == jnp.round(x)) & (jnp.abs(x) < 1 / eps)).all(0)
        errors = _ROUNDINGS * jnp.sqrt(own[0].diagonal()) + _STORED_ROUNDINGS * jnp.abs(centre) * ~whole
        rounding = eps * jnp.linalg.norm(whiten * errors, axis=1)
        redundant = suspect & (
            _unexplained(sample, centre, "intercepts" not in self._fixed) * whiten.diagonal() < rounding
        )
        landmarks = jax.lax.stop_gradient(take(rows, np.sort(some_rows(len(sample), _LANDMARKS))))
        return replace(self, _columns=_Columns(means, root, whiten, ~redundant, least, landmarks))

    def sample(self, params: LinearRegressionParams, key: Array, labels: Array) -> Any:
        raise NotImplementedError("LinearRegression has no model of the predictors, so it cannot draw rows.")

    def simulate(self, params: LinearRegressionParams, key: Array, labels: Array, like: Table) -> Table:
        slopes, intercepts, variances = (leaf[labels] for leaf in params)
        noise = jnp.sqrt(variances) * jax.random.normal(key, labels.shape, like.dtype)
        return like.at[:, -1].set(intercepts + (slopes * like[:, :-1]).sum(1) + noise)

    def boundary(self, params: LinearRegressionParams, rows: PerComponent) -> LinearRegressionParams:
        return super().boundary(params, rows)._replace(variances=params.variances < 2 * self._least(params))

    def dims(self, params: LinearRegressionParams) -> int:
        return np.shape(params.coefficients)[1] + 1

    def shapes(self, n_components: int, dims: int) -> tuple[tuple[int, ...], ...]:
        return (n_components, dims - 1), (n_components,), (n_components,)

    def check_values(self, params: LinearRegressionParams) -> None:
        check_positive(params, "variances")

    def check_data(self, dataset: Dataset) -> None:
        if not is_traced(dataset):
            check_spread(dataset)

    def _centres(self, params: LinearRegressionParams) -> Centres:
        """The mean of the landmarks that each component explains. Any centre would do, but for rounding."""
        params, shape = jax.lax.stop_gradient(params), (len(params.variances), self.dims(params))
        if self._columns is None:
            return jnp.zeros(shape, params.variances.dtype)
        x, weights = self._columns.landmarks
        x = x.astype(params.variances.dtype)
        logits = self._about(jnp.broadcast_to(self._columns.means, shape), params).evaluate(x)[0]
        return self._mean_rows(x, jnp.nan_to_num(jax.nn.softmax(logits, axis=0)) * weights)

    def _mean_rows(self, x: Table, resp: ByComponent) -> Centres:
        """A fixed intercept is the level at zero, so that must stay the origin."""
        means = x[0] if self._columns is None else self._columns.means
        centres = means + divide_or(matmul(resp, x - means), resp.sum(1, keepdims=True), 0)
        return jax.lax.stop_gradient(centres) * ("intercepts" not in self._fixed)

    def _frame(self, params: LinearRegressionParams) -> tuple[Array, Array]:
        identity = jnp.eye(self.dims(params) - 1, dtype=params.variances.dtype)
        return (identity, identity) if self._columns is None else (self._columns.root, self._columns.whiten)

    def _change(self, old: LinearRegressionParams, new: LinearRegressionParams, centres: Array) -> Array:
        """In the slopes of the whitened predictors, then in the level at these centres."""
        slopes = new.coefficients - old.coefficients
        levels = new.intercepts - old.intercepts + (slopes * centres).sum(1)
        return jnp.column_stack([matmul(slopes, self._frame(old)[0]), levels])

    def _least(self, params: LinearRegressionParams) -> Array:
        """The floor, or the rounding of an intercept if that is more."""
        limits = jnp.finfo(params.variances.dtype)
        least = floor.smallest_variance(limits.dtype) if self._columns is None else self._columns.least
        return jnp.maximum(least, jnp.square(2 * limits.eps * jax.lax.stop_gradient(params.intercepts)))


def _unexplained(sample: Rows, centre: Array, intercept: bool) -> Float[Array, " predictors"]:
    """The root mean square of each predictor's residual on those before it. Sums of squares would lose it."""
    x, weights = jax.lax.stop_gradient((sample.data[:, :-1] - centre, jnp.asarray(sample.weights)[:, None]))
    x = jnp.pad(x, ((0, 0), (int(intercept), 0)), constant_values=1)  # It takes up the rounding of the centre.
    x = jnp.where(weights > 0, x * jnp.sqrt(weights / weights.sum()), 0)
    return jnp.abs(jnp.linalg.qr(jnp.pad(x, ((0, x.shape[1]), (0, 0))), mode="r").diagonal()[int(intercept) :])

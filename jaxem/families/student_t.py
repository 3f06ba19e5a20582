"""The multivariate Student's t: a Gaussian whose precision each row scales by a latent u ~ Gamma(ν / 2, ν / 2)."""

import math
import numbers
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxem.data.dataset import Dataset
from jaxem.data.rows import Rows
from jaxem.engine.model import Chart, Health
from jaxem.families.builtin import BuiltIn, check_positive
from jaxem.families.columns import BulkSums
from jaxem.families.evaluator import ByComponent, Evaluated, Evaluator
from jaxem.families.family import PerComponent, Table
from jaxem.families.gaussian import Gaussian, GaussianParams, GaussianStats
from jaxem.families.hooked import Kind
from jaxem.families.mass import say
from jaxem.families.outliers import Bulk
from jaxem.kernels.linalg import outer
from jaxem.kernels.special import digamma_gap, excess, shape_from_gap, stirling
from jaxem.kernels.xla import centred
from jaxem.trees import divide_or

# On Gaussian data ν would grow for ever. At this limit the loss is about (D / 1000)² per row.
_DF_RANGE = 0.1, 1000.0
_START_DF = 10.0
# A column's tails have this share of the rows each. Up to so many times its span beyond them may lie a small cluster.
_TAIL, _REACH = 0.01, 10


class StudentTParams(NamedTuple):
    """Centres (K, D), scale matrices in the shape of a Gaussian's covariances, and degrees of freedom (K,)."""

    means: Float[Array, "components dims"]
    scales: Float[Array, "..."]
    df: PerComponent

    @property
    def normal(self) -> GaussianParams:
        return GaussianParams(self.means, self.scales)


class StudentTStats(NamedTuple):
    """Σ r u, the Gaussian's statistics weighted by r u, and Σ r E[u − 1 − ln u]."""

    precision: PerComponent
    moments: GaussianStats
    excess: PerComponent


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StudentT(BuiltIn):
    """Components with heavy tails, which outliers hardly move.

    Args:
        covariance: The structure of the scale matrices, as for `Gaussian`.
        df: The degrees of freedom of all components, or None to fit each one's, between 0.1 and 1000.
    """

    covariance: str = field(default="full", metadata={"static": True})
    _: KW_ONLY
    df: float | None = None
    _grid: Array | None = field(default=None, repr=False)
    # The columns' variances, for the floor. The scales need not show them: rare values can all pass for outliers.
    _measured: Array | None = field(default=None, repr=False)

    params_type: ClassVar[Any] = StudentTParams

    def __post_init__(self) -> None:
        Gaussian(self.covariance)
        if isinstance(self.df, str | list | tuple) or (
            isinstance(self.df, numbers.Real) and not 0 < self.df < math.inf
        ):
            raise ValueError(f"df must be None or a number above zero, not {self.df!r}.")
        if isinstance(self.df, int):
            object.__setattr__(self, "df", float(self.df))

    @property
    def _normal(self) -> Gaussian:
        fixed = tuple("covariances" if name == "scales" else name for name in self._fixed if name != "df")
        return Gaussian(self.covariance, grid=self._grid, _measured=self._measured, _fixed=fixed)

    def evaluator(self, params: StudentTParams) -> Evaluator:
        form, dims = self._normal.form(params.normal), params.means.shape[1]
        df = self._df(params)[:, None]
        half, both = df / 2, (df + dims) / 2
        peak = form.bias[:, None] + stirling(both) - stirling(half) + (both - 1) * jnp.log1p(dims / df) - dims / 2

        def evaluate(x: Table) -> Evaluated:
            chunk = centred.Chunk(form, x)
            distances = chunk.distances()

            def statistics(resp: ByComponent) -> StudentTStats:
                u = (df + dims) / (df + distances)
                gaps = excess(u, (dims - distances) / (df + distances)) + digamma_gap(both)
                return StudentTStats((resp * u).sum(1), GaussianStats(*chunk.moments(resp * u)), (resp * gaps).sum(1))

            return peak - both * jnp.log1p(distances / df), statistics

        return Evaluator(evaluate, centred.row_bytes(form))

    def m_step(self, params: StudentTParams, mass: PerComponent, stats: StudentTStats) -> StudentTParams:
        df = self._df(params)
        if self.df is None:
            df = jnp.where(mass > 0, jnp.clip(2 * shape_from_gap(divide_or(stats.excess, mass, 1)), *_DF_RANGE), df)
        return StudentTParams(*self._normal.m_step(params.normal, mass, self._as_normal(mass, stats)), df)

    def rebase(self, mass: PerComponent, stats: StudentTStats, old: StudentTParams, new: StudentTParams) -> Any:
        return stats._replace(moments=self._normal.rebase(stats.precision, stats.moments, old.normal, new.normal))

    def start(self, x: Table, weights: Array, labels: Array, n_components: int) -> StudentTParams:
        """Gross outliers add a bounded spread, or their part would be so wide that it lost all its other rows.

        In a column that is otherwise constant, they add none.
        """
        df = jnp.full(n_components, _START_DF if self.df is None else self.df, x.dtype)
        bulk = Bulk.of(x, weights, _TAIL)
        x = jnp.where(bulk.span == 0, bulk.low, x)
        return StudentTParams(*self._normal.start(x, weights / (1 + _beyond(x, weights)), labels, n_components), df)

    def admit(self, params: StudentTParams, weights: PerComponent) -> StudentTParams:
        return StudentTParams(*self._normal.admit(params.normal, weights), self._df(params))

    def chart(self, params: StudentTParams, weights: PerComponent) -> Chart:
        normal, scale = self._normal.chart(params.normal, weights), jnp.sqrt(0.5 * say(weights))

        def from_free(free: tuple[Any, Array]) -> StudentTParams:
            limits = jnp.minimum(params.df, _DF_RANGE[0]), jnp.maximum(params.df, _DF_RANGE[1])
            df = jnp.clip(params.df * jnp.exp(free[1] / scale), *limits)
            means, scales = normal.from_free(free[0])
            return StudentTParams(means, scales, df)

        return Chart(lambda other: (normal.to_free(other.normal), scale * jnp.log(other.df / params.df)), from_free)

    def leeway(self, params: StudentTParams, weights: PerComponent) -> Array | float:
        return self._normal.leeway(params.normal, weights)

    def diagnose(self, params: StudentTParams, mass: PerComponent, stats: StudentTStats, n_rows: Array) -> Health:
        return self._normal.diagnose(params.normal, mass, self._as_normal(mass, stats), n_rows)

    def survey(self, sample: Rows, rows: Rows) -> Any:
        return self._normal.survey(sample, rows), BulkSums.survey(sample, rows)

    def prepare(self, sample: Rows, found: Any, n_components: int) -> "StudentT":
        grid = self._normal.prepare(sample, found[0], n_components).grid
        return replace(self, _grid=grid, _measured=lax.stop_gradient(found[1].moments(sample)[1]))

    def embed(self, x: Table, weights: Array, kind: Any = 0) -> tuple[Table, bool]:
        """With the tails cut off, or k-means would spend its centres on outliers. One start in four looks further, and
        one puts other rows in the place of gross outliers, however many they are."""
        gross = (kind == Kind.ROBUST) & (_beyond(x, weights) > 1)
        earlier = lax.cummax(jnp.where(gross, jnp.argmin(gross), jnp.arange(len(x))))
        x = x[jnp.where(gross, earlier, jnp.arange(len(x)))]
        return Bulk.of(x, weights, _TAIL).clip(x, (kind == Kind.WHITENED) * _REACH), True

    def sample(self, params: StudentTParams, key: Array, labels: Int[Array, " rows"]) -> Table:
        (normal_key, scale_key), half = jax.random.split(key), self._df(params)[labels] / 2
        noise = self._normal.sample(GaussianParams(0 * params.means, params.scales), normal_key, labels)
        return params.means[labels] + noise * jnp.sqrt(half / jax.random.gamma(scale_key, half))[:, None]

    def take(self, params: StudentTParams, index: Any) -> StudentTParams:
        return StudentTParams(*self._normal.take(params.normal, index), params.df[index])

    def boundary(self, params: StudentTParams, rows: PerComponent) -> StudentTParams:
        at_limit = (self.df is None) & ((params.df > 0.9 * _DF_RANGE[1]) | (params.df < 1.1 * _DF_RANGE[0]))
        return StudentTParams(*self._normal.boundary(params.normal, rows), at_limit)

    def widened(self, params: StudentTParams, weights: PerComponent) -> StudentTParams:
        return params._replace(scales=self._normal.widened(params.normal, weights).covariances)

    def shapes(self, n_components: int, dims: int) -> tuple[tuple[int, ...], ...]:
        return *self._normal.shapes(n_components, dims), (n_components,)

    def free_numbers(self, params: StudentTParams) -> tuple[int, ...]:
        return *self._normal.free_numbers(params.normal), int(np.size(params.df)) * (self.df is None)

    def variances(self, params: StudentTParams) -> np.ndarray:
        return self._normal.variances(params.normal)

    def check_values(self, params: StudentTParams) -> None:
        self._normal.check_values(params.normal)
        check_positive(params, "df")

    def check_data(self, dataset: Dataset) -> None:
        self._normal.check_data(dataset)

    def _df(self, params: StudentTParams) -> PerComponent:
        return params.df if self.df is None else jnp.full_like(params.df, self.df)

    def _as_normal(self, mass: PerComponent, stats: StudentTStats) -> GaussianStats:
        """Statistics from which the Gaussian's M step gives the mean weighted by r u, and the scatter over Σ r."""
        first, second = stats.moments
        if "means" in self._fixed:
            return stats.moments
        shift = divide_or(first, stats.precision[:, None], 0)
        return GaussianStats(mass[:, None] * shift, second + outer(mass[:, None] * shift - first, shift, second))


def _beyond(x: Table, weights: Array) -> Float[Array, " rows"]:
    """Each row's squared distance from the bulk of the rows, in units of `_REACH` times its span."""
    return jnp.square(Bulk.with_steps(x, weights).spans_beyond(x) / _REACH).sum(1)

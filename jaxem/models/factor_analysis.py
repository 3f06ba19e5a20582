"""Factor analysis and probabilistic PCA: one low-rank Gaussian."""

from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxem.compilation import Program
from jaxem.data.convert import as_floats, as_numbers
from jaxem.data.dataset import Dataset, Labelled
from jaxem.data.rows import Rows
from jaxem.engine.inputs import as_rows, check_count
from jaxem.engine.model import Chart, Health
from jaxem.families.fixed import as_names, check_names, held, refuse_own_start
from jaxem.families.low_rank import LowRankGaussian, LowRankParams
from jaxem.kernels.xla.layout import ROWS_FIRST
from jaxem.models.components import averaging_one, start_rows
from jaxem.models.mixture import MixtureStats
from jaxem.models.scoring import score
from jaxem.precision import matmul
from jaxem.trees import take, working_dtype


class FactorAnalysisParams(NamedTuple):
    """The mean (D,), the loadings (D, Q), and the variances of the noise: diag (D,) or spherical ()."""

    mean: Float[Array, " dims"]
    loadings: Float[Array, "dims factors"]
    noise_variances: Float[Array, "*dims"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FactorAnalysis:
    """x = mean + loadings z + noise, with z ~ Normal(0, I).

    The loadings come in the rotation in which Λᵀ Ψ⁻¹ Λ is diagonal, with the strongest factor first.

    Args:
        n_factors: Q.
        noise: "diag", or "spherical" for probabilistic PCA.
        fixed: The names of fields that keep their values from `init`.

    Examples:
        >>> import jaxem
        >>> params = jaxem.FactorAnalysisParams([0, 0], [[1.0], [1.0]], 2.0)
        >>> jaxem.FactorAnalysis(1, noise="spherical").transform(params, [[3.0, 5.0]]).round(3).tolist()
        [[2.0]]
    """

    n_factors: int = field(metadata={"static": True})
    _: KW_ONLY
    noise: str = field(default="diag", metadata={"static": True})
    fixed: tuple[str, ...] = field(default=(), metadata={"static": True})
    _grid: Array | None = field(default=None, repr=False)
    _rotates: bool = field(default=True, repr=False, metadata={"static": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "fixed", as_names(self.fixed))
        check_names(self.fixed, FactorAnalysisParams._fields, self)
        LowRankGaussian(self.n_factors, noise=self.noise)

    def transform(self, params: FactorAnalysisParams, data: Any, *, out: Any = None) -> Float[Array, "rows factors"]:
        """(N, Q) The mean of the factors, given each row."""
        return score(_FACTORS, self, params, data, out)

    def log_prob(self, params: FactorAnalysisParams, data: Any, *, out: Any = None) -> Float[Array, " rows"]:
        """(N,) ln p(x) of each row."""
        return score(_LOG_PROB, self, params, data, out)

    def sample(self, params: FactorAnalysisParams, key: Array, n: int) -> tuple[Array, Array]:
        """n rows (n, D), and their factors (n, Q)."""
        labels = jnp.zeros(check_count("n", n, least=0), int)
        return Program(LowRankGaussian.sample_with_factors)(
            self._family, _stacked(self.check_params(params)), key, labels
        )

    def n_parameters(self, params: FactorAnalysisParams) -> int:
        """The number of free parameters, without the rotation."""
        return self._family.n_parameters(_stacked(params))

    def init(self, key: Array, data: Any, sample_weight: Array) -> FactorAnalysisParams:
        refuse_own_start(self.fixed)
        data, weights = start_rows(self, data, sample_weight)
        x = ROWS_FIRST.read(data, working_dtype())
        return _single(self._family.start(x, averaging_one(weights), jnp.zeros(len(x), int), 1, key))

    def e_step(self, params: FactorAnalysisParams, data: Any, sample_weight: Array) -> tuple[MixtureStats, Array]:
        return self.sweep(params, as_rows(self, data, sample_weight))

    def m_step(self, params: FactorAnalysisParams, stats: MixtureStats) -> FactorAnalysisParams:
        return _single(self._family.m_step(_stacked(params), *stats))

    # The engine's optional hooks follow. `docs/models.md` says what each is for.

    def read(self, data: Any, sample_weight: Any) -> Dataset:
        if isinstance(data, Labelled):
            raise TypeError("FactorAnalysis has no components, so it takes no labels.")
        return self._family.read(data, sample_weight)

    def survey(self, sample: Rows, rows: Rows) -> Any:
        return self._family.survey(sample, rows)

    def prepare(self, sample: Rows, found: Any) -> "FactorAnalysis":
        return replace(self, _grid=self._family.prepare(sample, found, 1)._grid)

    def sweep(self, params: FactorAnalysisParams, rows: Rows) -> tuple[MixtureStats, Array]:
        mass, stats, bound = self._family.sweep(_stacked(params), jnp.zeros(1), rows)
        return MixtureStats(mass, stats), bound

    def hold(self, params: FactorAnalysisParams, source: FactorAnalysisParams) -> FactorAnalysisParams:
        return held(params, source, self.fixed)

    def admit(self, params: FactorAnalysisParams) -> FactorAnalysisParams:
        return self.rotated(params)

    def rotated(self, params: FactorAnalysisParams) -> FactorAnalysisParams:
        return _single(self._family.rotated(_stacked(params)))

    def unrotated(self) -> "FactorAnalysis":
        return replace(self, _rotates=False)

    def loosen(self, params: FactorAnalysisParams) -> FactorAnalysisParams:
        return _single(self._family.loosen(_stacked(params)))

    def boundary(self, params: FactorAnalysisParams, n_rows: Array) -> FactorAnalysisParams:
        return _single(self._family.boundary(_stacked(params), n_rows[None]))

    def widened(self, params: FactorAnalysisParams) -> FactorAnalysisParams:
        return _single(self._family.widened(_stacked(params), jnp.ones(1)))

    def aligned(self, params: FactorAnalysisParams, like: FactorAnalysisParams) -> FactorAnalysisParams:
        """With the factors rotated to lie nearest to those of `like`."""
        scaled = like.loadings / jnp.reshape(like.noise_variances, (-1, 1))
        left, _, right = jnp.linalg.svd(matmul(params.loadings.T, scaled))
        return self.hold(params._replace(loadings=matmul(params.loadings, matmul(left, right))), params)

    def rebase(self, stats: MixtureStats, old: FactorAnalysisParams, new: FactorAnalysisParams) -> MixtureStats:
        return MixtureStats(stats.mass, self._family.rebase(*stats, _stacked(old), _stacked(new)))

    def chart(self, params: FactorAnalysisParams) -> Chart:
        to_free, from_free, _ = self._family.chart(_stacked(params), jnp.ones(1))
        return Chart(lambda other: to_free(_stacked(other)), lambda free: self.hold(_single(from_free(free)), params))

    def leeway(self, params: FactorAnalysisParams) -> Array:
        return self._family.leeway(_stacked(params), jnp.ones(1))

    def diagnose(self, params: FactorAnalysisParams, stats: MixtureStats, n_rows: Array) -> Health:
        return self._family.diagnose(_stacked(params), *stats, n_rows)

    def check_data(self, dataset: Dataset) -> None:
        self._family.check_data(dataset)

    def check_rows(self, dataset: Dataset) -> None:
        self._family.check_rows(dataset)

    def check_params(self, params: FactorAnalysisParams, dataset: Dataset | None = None) -> FactorAnalysisParams:
        if not isinstance(params, FactorAnalysisParams):
            raise TypeError(f"params must be jaxem.FactorAnalysisParams, not {type(params).__name__}.")
        given = FactorAnalysisParams(*map(as_numbers, params, params._fields))
        params = FactorAnalysisParams(*map(as_floats, given, params._fields))
        self._family.check_params(_stacked(given), 1, None if dataset is None else dataset.dims)
        return params

    @property
    def _family(self) -> LowRankGaussian:
        fixed = tuple("means" if name == "mean" else name for name in self.fixed)
        return LowRankGaussian(self.n_factors, noise=self.noise, _grid=self._grid, _rotates=self._rotates, _fixed=fixed)


def _stacked(params: FactorAnalysisParams) -> LowRankParams:
    return LowRankParams(*(value[None] if hasattr(value, "shape") else jnp.asarray([value]) for value in params))


def _single(params: LowRankParams) -> FactorAnalysisParams:
    return FactorAnalysisParams(*take(params, 0))


def _explained(index: int, model: FactorAnalysis, params: FactorAnalysisParams, rows: Rows) -> tuple[Array, Array]:
    posterior = model._family.posterior(_stacked(params))

    def explain(chunk: Array) -> tuple[Array, Array]:
        parts = take(posterior.explain(ROWS_FIRST.read(chunk, working_dtype())), 0)
        return parts[index].T, jnp.isfinite(parts[-1])

    return rows.map(explain, 3 * params.mean.nbytes)


_FACTORS, _LOG_PROB = partial(_explained, 0), partial(_explained, -1)

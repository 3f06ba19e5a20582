"""Counts: each column is Poisson, independently of the others."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxem.data.checks import check_observed
from jaxem.data.dataset import Dataset
from jaxem.data.rows import Rows
from jaxem.engine.model import Chart
from jaxem.families.columns import ColumnSums, filled
from jaxem.families.evaluator import ByComponent, Evaluated, Evaluator
from jaxem.families.exponential import Sums, TwoForms
from jaxem.families.family import PerComponent, Responsibilities, Table
from jaxem.families.mass import EMPTY_ROWS, RARE, root_chart, say
from jaxem.families.priors import GammaPrior
from jaxem.families.tallies import START_COUNT, check_counts, members_for_counts, unless_counts
from jaxem.kernels import draws
from jaxem.kernels.special import deviance, log_factorial, safe_log, stirling_of_count
from jaxem.kernels.xla.layout import entrywise, sum_rows
from jaxem.precision import matmul
from jaxem.trees import divide_or


class PoissonParams(NamedTuple):
    """Rates (K, D), which may be zero."""

    rates: Float[Array, "components dims"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Poisson(TwoForms):
    """Whole numbers from zero. NaN is a missing count. Its prior is a `GammaPrior`."""

    params_type: ClassVar[Any] = PoissonParams
    prior_type: ClassVar[Any] = GammaPrior

    def feature_parts(self, x: Table) -> list[Array]:
        """Each count, and whether it was observed."""
        return [entrywise(jnp.nan_to_num, x), entrywise(lambda x: (~jnp.isnan(x)).astype(x.dtype), x)]

    def natural(self, params: PoissonParams) -> tuple[Array, Array]:
        return jnp.concatenate([safe_log(params.rates), -params.rates], axis=1), jnp.zeros_like(params.rates[:, 0])

    def log_base(self, x: Table) -> Array:
        return -entrywise(lambda x: unless_counts(x, log_factorial(jnp.nan_to_num(x))), x).sum(1)

    def term_size(self, params: PoissonParams, x: Array) -> Array:
        return 4 * params.rates.max()

    def centred(self, params: PoissonParams) -> Evaluator:
        def evaluate(x: Table) -> Evaluated:
            counts = jnp.nan_to_num(x)
            deviances = jnp.where(jnp.isnan(x.T), 0, deviance(counts.T, params.rates[..., None])).sum(1)
            base = unless_counts(x, stirling_of_count(counts)).sum(1)
            return -deviances - base, lambda resp: sum_rows("kn,nd->kd", resp, self.features(x))

        return Evaluator(evaluate, params.rates.nbytes)

    def from_moments(self, means: Sums) -> PoissonParams:
        counts, exposure = jnp.split(means, 2, axis=1)
        return PoissonParams(divide_or(counts, exposure, 1))

    def init(self, x: Table, resp: Responsibilities) -> PoissonParams:
        return self.from_moments(matmul(resp.T, self.features(x)) + START_COUNT)

    def start(self, x: Table, weights: Array, labels: Array, n_components: int) -> PoissonParams:
        return self.init(x, members_for_counts(labels, weights, n_components))

    def m_step(self, params: PoissonParams, mass: PerComponent, stats: Sums) -> PoissonParams:
        """Each rate is its component's weighted mean count. With no counts it stays."""
        counts, exposure = jnp.split(stats, 2, axis=1)
        if self._prior is not None:
            counts, exposure = map(jnp.add, (counts, exposure), self._prior.extra())
        return PoissonParams(divide_or(counts, exposure, params.rates))

    def chart(self, params: PoissonParams, weights: PerComponent) -> Chart:
        return Chart.of_parts([root_chart(params.rates, say(weights)[:, None])], PoissonParams._make)

    def reopened(self, params: PoissonParams) -> PoissonParams:
        return PoissonParams(jnp.maximum(params.rates, RARE))

    def log_prior(self, params: PoissonParams) -> Array | float:
        return 0.0 if self._prior is None else self._prior.log_prob(params.rates)

    def boundary(self, params: PoissonParams, rows: PerComponent) -> PoissonParams:
        return PoissonParams(params.rates * rows[:, None] < EMPTY_ROWS)

    def survey(self, sample: Rows, rows: Rows) -> Any:
        return ColumnSums.survey(sample, rows) if self._prior and self._prior.rate is None else None

    def prepare(self, sample: Rows, found: Any, n_components: int) -> "Poisson":
        return self if found is None else replace(self, _prior=self._prior.peaking_at(found.moments(sample)[0]))

    def embed(self, x: Table, weights: Array, kind: Any = 0) -> tuple[Table, bool]:
        return jnp.sqrt(filled(x, weights)), False

    def sample(self, params: PoissonParams, key: Array, labels: Int[Array, " rows"]) -> Int[Array, "rows dims"]:
        return draws.poisson(key, params.rates[labels]).astype(int)

    def expected(self, params: PoissonParams, x: Table, resp: ByComponent) -> Table:
        return matmul(resp.T, params.rates)

    def shapes(self, n_components: int, dims: int) -> tuple[tuple[int, ...], ...]:
        return ((n_components, dims),)

    def check_values(self, params: PoissonParams) -> None:
        if np.min(params.rates) < 0:
            raise ValueError("rates must be zero or more.")

    def check_prior(self, dims: int) -> None:
        if self._prior is not None:
            self._prior.checked(dims)

    def check_data(self, dataset: Dataset) -> None:
        check_observed(dataset)

    def check_rows(self, dataset: Dataset) -> None:
        check_counts(dataset, np.inf, "Poisson takes whole numbers from 0, or NaN for a missing one")

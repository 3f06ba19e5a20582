"""Successes out of a known number of trials: each column is binomial, independently of the others."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxem.data.dataset import Dataset
from jaxem.engine.inputs import check_count
from jaxem.families.evaluator import ByComponent
from jaxem.families.family import Table
from jaxem.families.priors import Beta, Dirichlet
from jaxem.families.tallies import Cells, Tallies, check_counts, unless_counts
from jaxem.kernels import draws
from jaxem.kernels.xla.layout import entrywise
from jaxem.precision import matmul


class BinomialParams(NamedTuple):
    """The probability (K, D) of a success, which may be 0 or 1."""

    probabilities: Float[Array, "components dims"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Binomial(Tallies):
    """Whole numbers from 0 to `trials`. NaN is a missing count. Its prior is a `Beta`.

    Args:
        trials: One number for all columns, or one for each.
    """

    trials: int | tuple[int, ...] = field(metadata={"static": True})

    params_type: ClassVar[Any] = BinomialParams
    prior_type: ClassVar[Any] = Beta

    def __post_init__(self) -> None:
        trials = tuple(check_count("trials", count) for count in np.ravel(self.trials).tolist())
        object.__setattr__(self, "trials", trials if np.ndim(self.trials) else trials[0])

    def slots(self, dims: int) -> np.ndarray:
        if np.shape(self.trials) not in ((), (dims,)):
            raise ValueError(f"The data has {dims} columns, but there are {np.size(self.trials)} numbers of trials.")
        return np.arange(2 * dims).reshape(2, dims).T

    def feature_parts(self, x: Table) -> list[Array]:
        """The failures and the successes."""

        def counts(successes: bool, x: Array) -> Array:
            own = jnp.where(jnp.isnan(x), 0, x if successes else self._trials(x) - x)
            return unless_counts(x, own, self._trials(x)) if successes else own

        parts = partial(counts, False), partial(counts, True)
        return [part(x) if np.ndim(self.trials) else entrywise(part, x) for part in parts]

    def draws(self, x: Table) -> Array:
        return jnp.where(jnp.isnan(x), 0, self._trials(x))

    def typical_draws(self) -> float:
        return float(np.mean(self.trials))

    def term_size(self, params: BinomialParams, x: Array) -> float:
        return 4.0 * float(np.max(self.trials))

    def cells(self, params: BinomialParams) -> Cells:
        return jnp.stack([1 - params.probabilities, params.probabilities], axis=2)

    def from_cells(self, cells: Cells) -> BinomialParams:
        # Rounded up to 1, a probability would rule out a failure that has been seen.
        return self.params_type(jnp.minimum(cells[..., 1], 1 - (cells[..., 0] > 0) * jnp.finfo(cells.dtype).epsneg))

    def concentration(self) -> Dirichlet:
        return self._prior.as_dirichlet()

    def weak_prior(self) -> Beta:
        return Beta()

    def sample(self, params: BinomialParams, key: Array, labels: Int[Array, " rows"]) -> Int[Array, "rows dims"]:
        probabilities = params.probabilities[labels]
        return draws.binomial(key, self._trials(probabilities), probabilities).astype(int)

    def expected(self, params: BinomialParams, x: Table, resp: ByComponent) -> Table:
        return matmul(resp.T, params.probabilities) * self._trials(x)

    def check_rows(self, dataset: Dataset) -> None:
        rule = f"{type(self).__name__} takes whole numbers from 0 to {self.trials}, or NaN for a missing one"
        check_counts(dataset, np.array(self.trials), rule)

    def _trials(self, like: Array) -> np.ndarray:
        return np.array(self.trials, like.dtype)

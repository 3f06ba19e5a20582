"""Rows of counts that share out a total, such as the words of a document."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxem.data.dataset import Dataset
from jaxem.families.family import Table
from jaxem.families.tallies import Cells, Tallies, check_counts, check_sums, unless_counts
from jaxem.kernels import draws
from jaxem.kernels.xla.layout import entrywise

# The total of a row, as far as the size of an M step goes. Too high a guess only makes a fit stop later.
_TYPICAL_TOTAL = 100.0


class MultinomialParams(NamedTuple):
    """The share (K, D) of each column. Each component's add up to one."""

    probabilities: Float[Array, "components dims"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Multinomial(Tallies):
    """Whole numbers from zero, given each row's own total. Its prior is a `Dirichlet`.

    Args:
        trials: The total of each row that `sample` draws. A fit does not use it.
    """

    _: KW_ONLY
    trials: int = field(default=100, metadata={"static": True})

    params_type: ClassVar[Any] = MultinomialParams

    def slots(self, dims: int) -> np.ndarray:
        return np.arange(dims)[None]

    def feature_parts(self, x: Table) -> list[Array]:
        return [x]

    def draws(self, x: Table) -> Array:
        return entrywise(lambda x: unless_counts(x, x), x).sum(1, keepdims=True)

    def typical_draws(self) -> float:
        return _TYPICAL_TOTAL

    def term_size(self, params: MultinomialParams, x: Array) -> Array:
        """Sparse counts have a large log density themselves. Only a large single count makes its terms cancel."""
        return 4 * jnp.nanmax(x).astype(params.probabilities.dtype)

    def cells(self, params: MultinomialParams) -> Cells:
        return params.probabilities[:, None]

    def from_cells(self, cells: Cells) -> MultinomialParams:
        return MultinomialParams(cells[:, 0])

    def sample(self, params: MultinomialParams, key: Array, labels: Int[Array, " rows"]) -> Int[Array, "rows dims"]:
        return draws.multinomial(key, int(self.trials), params.probabilities[labels])

    def simulate(self, params: MultinomialParams, key: Array, labels: Array, like: Table) -> Table:
        return draws.multinomial(key, like.sum(1), params.probabilities[labels])

    def check_values(self, params: MultinomialParams) -> None:
        check_sums(np.asarray(params.probabilities))

    def check_rows(self, dataset: Dataset) -> None:
        check_counts(dataset, np.inf, "Multinomial takes whole numbers from 0", missing=False)

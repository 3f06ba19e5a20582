"""Latent classes: each column is one of several levels, independently of the others."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxem.data.dataset import Dataset
from jaxem.engine.inputs import check_count
from jaxem.families.evaluator import ByComponent, Evaluated, Evaluator
from jaxem.families.exponential import Sums
from jaxem.families.family import Table
from jaxem.families.tallies import Cells, Tallies, check_counts, check_sums, unless_counts
from jaxem.kernels.special import safe_log
from jaxem.kernels.xla.layout import entrywise
from jaxem.precision import einsum, impossible

# Each part of the features costs two small products.
_PARTS = 8
# With more levels in an average column, a CPU looks them up. An accelerator would add them in no fixed order.
_MOST_MULTIPLIED = 16
# In a single column, k-means learns nothing from which levels differ. So those beyond these share coordinates.
_MOST_EMBEDDED = 128


class CategoricalParams(NamedTuple):
    """The probability (K, D, L) of each level of each column. A column with fewer than L levels ends in zeros."""

    probabilities: Float[Array, "components dims levels"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Categorical(Tallies):
    """Codes from 0. NaN is a missing answer. Its prior is a `Dirichlet`.

    Args:
        n_categories: The number of levels of each column, or one number for all, or the levels from `encode`.
    """

    n_categories: Any = field(metadata={"static": True})

    params_type: ClassVar[Any] = CategoricalParams

    def __post_init__(self) -> None:
        given = self.n_categories
        given = [len(levels) for levels in given.values()] if isinstance(given, Mapping) else given
        counts = tuple(check_count("n_categories", count) for count in np.ravel(given).tolist())
        object.__setattr__(self, "n_categories", counts if np.ndim(given) else counts[0])

    def slots(self, dims: int) -> np.ndarray:
        if np.shape(self.n_categories) not in ((), (dims,)):
            raise ValueError(f"The data has {dims} columns, but n_categories has {len(self.n_categories)} entries.")
        exists = np.arange(np.max(self.n_categories)) < np.broadcast_to(self.n_categories, dims)[:, None]
        return np.where(exists, exists.T.cumsum().reshape(exists.T.shape).T - 1, -1)

    def feature_parts(self, x: Table) -> list[Array]:
        """A part for each of the first levels that all columns have, and one for the rest."""
        (levels, columns), common = np.nonzero(self.slots(x.shape[1]).T >= 0), min(np.min(self.n_categories), _PARTS)
        most, rest = np.subtract(self.n_categories, 1), levels >= common

        def is_level(level: Any, codes: Array) -> Array:
            return (codes == np.asarray(level, x.dtype)).astype(x.dtype)

        def first(codes: Array) -> Array:
            return unless_counts(codes, is_level(0, codes), most if np.ptp(most) else np.max(most))

        parts = [first(x) if np.ptp(most) else entrywise(first, x)]
        parts += [entrywise(partial(is_level, level), x) for level in range(1, common)]
        return [*parts, is_level(levels[rest], x[:, columns[rest]])] if rest.any() else parts

    def draws(self, x: Table) -> Array:
        return (~jnp.isnan(x)).astype(x.dtype)

    def log_base(self, x: Table) -> Array:
        return jnp.zeros(len(x), x.dtype)

    def term_size(self, params: CategoricalParams, x: Array) -> float:
        """Nothing cancels. The other form is for many levels, where the products would be nearly all zeros."""
        return math.inf if self._looks_up else 1.0

    def centred(self, params: CategoricalParams) -> Evaluator:
        logs = safe_log(self._by_feature(params)[0]).T
        table = jnp.pad(jnp.maximum(logs, -impossible(logs.dtype)), ((0, 1), (0, 0)))

        def evaluate(x: Table) -> Evaluated:
            invalid = unless_counts(x, jnp.zeros_like(x), np.subtract(self.n_categories, 1)).sum(1)
            return table[self._features_of(x)].sum(1).T + invalid, partial(self.tally, x)

        return Evaluator(evaluate, 3 * self.dims(params) * table[0].nbytes)

    def tally(self, x: Table, resp: ByComponent) -> Sums:
        if not self._looks_up:
            return super().tally(x, resp)
        sums = jnp.zeros((self.slots(x.shape[1]).max() + 2, len(resp)), resp.dtype)
        return sums.at[self._features_of(x)].add(resp.T[:, None])[:-1].T

    def embed(self, x: Table, weights: Array, kind: Any = 0) -> tuple[Table, bool]:
        if x.shape[1] > 1 or np.max(self.n_categories) <= _MOST_EMBEDDED:
            return super().embed(x, weights, kind)
        return Categorical(_MOST_EMBEDDED).embed(x % _MOST_EMBEDDED, weights, kind)

    def cells(self, params: CategoricalParams) -> Cells:
        return params.probabilities

    def from_cells(self, cells: Cells) -> CategoricalParams:
        return CategoricalParams(cells)

    def sample(self, params: CategoricalParams, key: Array, labels: Int[Array, " rows"]) -> Int[Array, "rows dims"]:
        return jax.random.categorical(key, safe_log(params.probabilities)[labels])

    def expected(self, params: CategoricalParams, x: Table, resp: ByComponent) -> Table:
        """The most probable level, since a mean of codes means nothing."""
        return einsum("kn,kdl->ndl", resp, params.probabilities).argmax(2).astype(x.dtype)

    def shapes(self, n_components: int, dims: int) -> tuple[tuple[int, ...], ...]:
        return ((n_components, *self.slots(dims).shape),)

    def check_values(self, params: CategoricalParams) -> None:
        check_sums(np.where(self.slots(self.dims(params)) >= 0, params.probabilities, 0))

    def check_rows(self, dataset: Dataset) -> None:
        rule = f"Categorical takes codes from 0 to below n_categories={self.n_categories}, or NaN for a missing answer"
        check_counts(dataset, np.subtract(self.n_categories, 1), rule)

    @property
    def _looks_up(self) -> bool:
        return bool(np.mean(self.n_categories) > _MOST_MULTIPLIED) and jax.default_backend() == "cpu"

    def _features_of(self, x: Table) -> Int[Array, "rows dims"]:
        """The feature that counts each answer. Missing ones share a spare one at the end."""
        slots = self.slots(x.shape[1])
        found = jnp.asarray(slots).at[np.arange(len(slots)), x.astype(int)].get(mode="clip")
        return jnp.where(jnp.isnan(x), slots.max() + 1, found)

"""All that a model asks of a family, with a default for whatever `Family` does not have."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.data.checks import check_finite
from jaxem.data.convert import as_arrays
from jaxem.data.dataset import Dataset
from jaxem.data.rows import Rows
from jaxem.engine.model import Health, Params, Stats
from jaxem.families.evaluator import ByComponent, Evaluated, Evaluator
from jaxem.families.family import Family, PerComponent, Responsibilities, Table
from jaxem.families.mass import health, topped_up
from jaxem.trees import one_hot, per_row, size_in_bytes

T = TypeVar("T")


class Kind(IntEnum):
    """The kinds of start that restarts cycle through. `jaxem.models.starts` makes them, and a family may vary them."""

    REFINED, ROBUST, WHITENED, RANDOM = range(4)


class Hooked(Family):
    """These hooks take internal types. Built-in families override them for speed and for their own checks."""

    @property
    def _name(self) -> str:
        return type(self).__name__

    def rules_out(self, params: Params) -> Array | bool:
        """Whether some row would have a log density of −∞, for which the family gives a finite stand-in."""
        return False

    def constrained(self, fixed: tuple[str, ...], prior: Any) -> "Hooked":
        """A copy whose M step holds the `fixed` fields, and includes the prior."""
        if fixed or prior is not None:
            raise ValueError(f"{self._name} has no M step for fixed fields or a prior on its components.")
        return self

    def hold(self, params: Params, source: Params) -> Params:
        """`params`, with the fixed fields of `source`."""
        return params

    def admit(self, params: Params, weights: PerComponent) -> Params:
        """The nearest parameters that meet the family's constraints."""
        return params

    def rotated(self, params: Params) -> Params:
        """Of all rotations that give the same distribution, the one that the M step returns."""
        return params

    def unrotated(self) -> "Hooked":
        """The family with an M step that makes no such choice. It is the same object if it never made one."""
        return self

    def loosen(self, params: Params) -> Params:
        """A start near these parameters, off any boundary that the M step could not leave."""
        return params

    def reopened(self, params: Params) -> Params:
        """Next to the same parameters, which rule out no row."""
        return params

    def held_back(self, new: Params, old: Params, waiting: Array) -> Params:
        """The `waiting` components keep what is their own. What they share is what `take` leaves untouched."""

        def pick(new: Array, old: Array, taken: Array) -> Array:
            return new if taken is new else jnp.where(per_row(waiting, new), old, new)

        return jax.tree.map(pick, new, old, self.take(new, np.arange(len(waiting))))

    def log_prior(self, params: Params) -> Array | float:
        return 0.0

    def read(self, data: Any, sample_weight: Any) -> Dataset:
        return as_arrays(data, sample_weight, table=True)

    def survey(self, sample: Rows, rows: Rows) -> Any:
        return None

    def prepare(self, sample: Rows, found: Any, n_components: int) -> "Hooked":
        return self

    def embed(self, x: Table, weights: Array, kind: Any = 0) -> tuple[Table, bool]:
        """Coordinates for the k-means of this `Kind` of start, and whether each needs its own scale."""
        return x, True

    def has_one_width(self) -> bool:
        """Whether the components differ in their centres alone."""
        return False

    def repartition(self, key: Array, x: Table, weights: Array, labels: Array, n_parts: int, kind: Any) -> Array:
        """The labels for this `Kind` of start, given those from k-means."""
        return labels

    def start(self, x: Table, weights: Array, labels: Array, n_components: int) -> Params:
        """Parameters from a hard partition. The weights average one, and a part may be empty."""
        # One more row keeps each start off the boundary, where EM would stay.
        return self.init(x, topped_up(one_hot(labels, weights, n_components), weights, 1))

    def evaluator(self, params: Params) -> Evaluator:
        def evaluate(x: Table) -> Evaluated:
            return self.log_prob(params, x).T, lambda resp: self.statistics(params, x, resp.T)

        return Evaluator(evaluate, 2 * size_in_bytes(params) + 1)

    def sweep(self, params: Params, log_weights: PerComponent, rows: Rows) -> tuple[PerComponent, Stats, Array]:
        """Each component's mass, the statistics and the log-likelihood."""
        rows.refuse_mosaic(self._name)
        return self.evaluator(params).sweep(log_weights, rows)

    def scores(self, params: Params, log_weights: PerComponent, rows: Rows, reduce: Callable[[Array], T]) -> T:
        """`reduce` of each chunk's log joint (K, n), joined along the rows."""
        evaluator = self.evaluator(params)
        cost = evaluator.row_bytes + rows.guess_cost(())[1]
        return rows.map(lambda chunk: reduce(evaluator.log_joint(log_weights, chunk)[0]), cost)

    def expected(self, params: Params, x: Table, resp: ByComponent) -> Table:
        """The best guess at each entry that is missing."""
        raise TypeError(f"{self._name} has no missing values to impute.")

    def boundary(self, params: Params, rows: PerComponent) -> Params:
        """Which numbers are on the boundary of their range, for components with these numbers of rows."""
        return jax.tree.map(jnp.isinf, params)

    def widened(self, params: Params, weights: PerComponent) -> Params:
        """Parameters whose likelihood gains nothing from the rounding of the data."""
        return params

    def simulate(self, params: Params, key: Array, labels: Array, like: Table) -> Table:
        """Rows from these components, with what the family does not model taken from `like`."""
        return jnp.where(jnp.isnan(like), jnp.nan, self.sample(params, key, labels).reshape(like.shape))

    def runs_alone(self, params: Params, log_weights: PerComponent) -> Array:
        return jnp.asarray(False)

    def leeway(self, params: Params, weights: PerComponent) -> Array | float:
        return 0.0

    def diagnose(self, params: Params, mass: PerComponent, stats: Stats, n_rows: Array) -> Health:
        return health(jnp.zeros((len(mass), 1), bool), mass, n_rows, fewest_rows=0)

    def check_prior(self, dims: int) -> None:
        """Raises at a prior that is not valid for so many columns."""
        return

    def check_data(self, dataset: Dataset) -> None:
        """Raises at what is wrong with the data as a whole."""
        return

    def check_size(self, n_components: int, dims: int) -> None:
        """Raises if a fit of so many components cannot be held in memory."""
        return

    def check_rows(self, dataset: Dataset) -> None:
        """Raises at a value outside the support. The log density must be NaN there: only then is this called."""
        check_finite(dataset)

    def check_params(self, params: Params, n_components: int, dims: int | None) -> Params:
        """The parameters as arrays, or an error."""
        return jax.tree.map(jnp.asarray, params)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Adopted(Hooked):
    """A user's family, which need not inherit from anything."""

    own: Any

    def init(self, x: Table, resp: Responsibilities) -> Params:
        return self.own.init(x, resp)

    def log_prob(self, params: Params, x: Table) -> Float[Array, "rows components"]:
        return self.own.log_prob(params, x)

    def statistics(self, params: Params, x: Table, resp: Responsibilities) -> Stats:
        return self.own.statistics(params, x, resp)

    def m_step(self, params: Params, mass: PerComponent, stats: Stats) -> Params:
        return self.own.m_step(params, mass, stats)

    def sample(self, params: Params, key: Array, labels: Array) -> Any:
        return self._optional(Family.sample)(params, key, labels)

    def n_parameters(self, params: Params) -> int:
        return self._optional(Family.n_parameters)(params)

    def rebase(self, mass: PerComponent, stats: Stats, old: Params, new: Params) -> Stats:
        return self._optional(Family.rebase)(mass, stats, old, new)

    def take(self, params: Params, index: Any) -> Params:
        return self._optional(Family.take)(params, index)

    def held_back(self, new: Params, old: Params, waiting: Array) -> Params:
        """Only the family's own `take` can tell a shared parameter from one for each component."""
        has_take = getattr(type(self.own), "take", Family.take) is not Family.take
        return super().held_back(new, old, waiting) if has_take else new

    @property
    def chart(self) -> Any:
        """It has this hook only if the user's family does."""
        return self.own.chart

    @property
    def _name(self) -> str:
        return type(self.own).__name__

    def _optional(self, default: Callable[..., T]) -> Callable[..., T]:
        return getattr(self.own, default.__name__, partial(default, self.own))


_INTERNAL = sorted(name for name in set(vars(Hooked)) - set(vars(Family)) if not name.startswith("_"))


def hooked(family: Any) -> Hooked:
    if isinstance(family, Hooked):
        return family
    needed = sorted(Family.__abstractmethods__)
    if missing := [name for name in needed if not hasattr(family, name)]:
        raise TypeError(f"A jaxem.Family has the methods {needed}, and {type(family).__name__} lacks {missing}.")
    if Family in type(family).__mro__ and (unused := [n for n in _INTERNAL if callable(getattr(family, n, None))]):
        raise TypeError(
            f"{type(family).__name__} defines {unused}, which jaxem calls only on its built-in families. Rename them, "
            "or write a jaxem.Model."
        )
    return _Adopted(family)

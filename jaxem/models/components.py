"""What mixtures and hidden Markov models share: K components of one family, their starts and their checks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxem.data.checks import check_distinct
from jaxem.data.convert import as_floats
from jaxem.data.dataset import Dataset, table_of
from jaxem.data.rows import Rows
from jaxem.engine.inputs import as_rows
from jaxem.engine.model import INIT_ROWS, Chart, Health, Params, Stats
from jaxem.families.family import Family, PerComponent
from jaxem.families.fixed import as_names, held, refuse_own_start
from jaxem.families.hooked import Hooked, Kind, hooked
from jaxem.families.priors import Dirichlet, Prior
from jaxem.families.tallies import check_sums
from jaxem.models import safeguards
from jaxem.models.starts import partition
from jaxem.trees import choose, divide_or, is_traced, one_hot, per_row

FamilyChart = Callable[[Params, PerComponent], Chart]

# A component with less than this share of the mass is empty: its statistics may have underflowed.
_EMPTY_SHARE = 1e-14
# A start sees at least this many rows for each component.
_ROWS_PER_COMPONENT = 16


class Components(ABC):
    """The statistics of a subclass have the fields `mass` and `components`, and its parameters `components`."""

    family: Family
    prior: Prior | None
    fixed: tuple[str, ...]
    _active: Any

    # The fields of the parameters that are not the family's, what the components are called, and how many axes
    # of that length the prior on the weights may have.
    _own_fields: ClassVar[tuple[str, ...]]
    _noun: ClassVar[str]
    _weight_axes: ClassVar[int]

    @property
    def size(self) -> int:
        return getattr(self, f"n_{self._noun}")

    @abstractmethod
    def take(self, params: Any, index: Any) -> Any:
        """The parameters of these components, in this order."""

    @abstractmethod
    def admit(self, params: Any) -> Any:
        """The nearest parameters that meet the family's constraints."""

    @abstractmethod
    def shares(self, params: Any) -> PerComponent:
        """About how many of the rows each component has."""

    @abstractmethod
    def _chart(self, family_chart: FamilyChart, params: Any) -> Chart: ...

    @property
    def chart(self) -> Callable[[Any], Chart]:
        """The model has this hook only if its family does."""
        return partial(self._chart, self._family.chart)  # type: ignore[attr-defined]

    def plain_chart(self, params: Any) -> Chart:
        return self._chart(lambda components, _: Chart.identity(components), params)

    def resized(self, size: int, active: float | None = None) -> Self:
        """The model with so many components. If it uses only the first `active`, that number is traced."""
        return replace(self, **{f"n_{self._noun}": size}, _active=active)  # type: ignore[type-var]

    def widened(self, params: Any) -> Any:
        return params._replace(components=self._family.widened(params.components, self.shares(params)))

    def _check_arguments(self) -> None:
        if isinstance(self.family, str | type):
            raise TypeError(f'family must be an object such as jaxem.Gaussian("full"), not {self.family!r}.')
        if isinstance(self.prior, str | bool):
            raise TypeError(f"prior must be a jaxem.Prior, such as jaxem.Prior() for a weak one, not {self.prior!r}.")
        object.__setattr__(self, "fixed", as_names(self.fixed))

    @property
    def init_rows(self) -> int:
        return max(INIT_ROWS, _ROWS_PER_COMPONENT * self.size)

    def fewest_rows(self, params: Any) -> float:
        """Enough for components of half the average weight."""
        return 2 * self.size * safeguards.fewest_own_rows(params.components, self.size)

    def arrivals(self, params: Any) -> PerComponent:
        """The chance that a row is an independent draw from each component."""
        return self.shares(params)

    def safeguarded(self, params: Any, before: Any, start: Any, stats: Any, n_rows: Array) -> Any:
        """After an M step on about `n_rows`, in which components with too few of them must wait."""
        waiting = safeguards.waiting(params.components, stats.mass, self.arrivals(start), n_rows)
        own = {
            name: safeguards.within_reach(getattr(params, name), getattr(before, name), waiting, n_rows)
            for name in self._own_fields
        }
        components = self._family.held_back(params.components, before.components, waiting)
        mended = self.hold(self.admit(params._replace(**own, components=components)), params)
        return self.reopened(choose(waiting.any(), mended, params), before)

    def reopened(self, params: Any, before: Any) -> Any:
        """Without zeros that only show what some rows lack. `before` is None for the model's own start."""
        own = {name: safeguards.off_zero(getattr(params, name), getattr(before, name, 1)) for name in self._own_fields}
        return self.hold(params._replace(**own, components=self._family.reopened(params.components)), params)

    def rules_out(self, params: Any) -> Array | bool:
        return self._family.rules_out(params.components)

    def hold(self, params: Any, source: Any) -> Any:
        """`params`, with the fixed fields of `source`."""
        params = held(params, source, set(self.fixed) & set(self._own_fields))
        return params._replace(components=self._family.hold(params.components, source.components))

    def rotated(self, params: Any) -> Any:
        return params._replace(components=self._family.rotated(params.components))

    def unrotated(self) -> Self:
        own = hooked(self.family)
        return self if (family := own.unrotated()) is own else replace(self, family=family)  # type: ignore[type-var]

    def loosen(self, params: Any) -> Any:
        return params._replace(components=self._family.loosen(params.components))

    def rebase(self, stats: Any, old: Any, new: Any) -> Stats:
        moved = self._family.rebase(stats.mass, stats.components, old.components, new.components)
        return stats._replace(components=moved)

    def diagnose(self, params: Any, stats: Any, n_rows: Array) -> Health:
        health = self._family.diagnose(params.components, without_traces(stats.mass), stats.components, n_rows)
        return health._replace(empty=health.empty & self._used)

    @property
    def _used(self) -> Any:
        return True if self._active is None else jnp.arange(self.size) < self._active

    def check_prior(self, dims: int) -> None:
        if self._weights_prior is not None:
            self._weights_prior.checked((self.size,) * self._weight_axes)
        self._family.check_prior(dims)

    @property
    def counts_rows(self) -> Any:
        """Whether there is a prior that is not flat."""
        if self.prior is None or self.prior.components is not None:
            return self.prior is not None
        return self._weights_prior is not None and (self._weights_prior.extra_mass() != 0).any()

    def check_data(self, dataset: Dataset) -> None:
        whole = dataset.whole and self._active is None  # In a sweep over sizes, too large a one only collapses.
        if whole and dataset.n_rows < self.size:
            raise ValueError(
                f"The data has {dataset.n_rows} rows, so fewer distinct rows than the {self.size} {self._noun}."
            )
        self._family.check_size(self.size, dataset.dims)
        self._family.check_data(dataset.bare())
        if whole and not is_traced(dataset):
            self._check_distinct(dataset.bare())

    def _check_distinct(self, table: Dataset) -> None:
        check_distinct(table, self.size, self._noun)

    def check_rows(self, dataset: Dataset) -> None:
        self._family.check_rows(dataset.bare())

    def _survey_family(self, sample: Rows, rows: Rows) -> Any:
        return self._family.survey(bare(sample), bare(rows))

    def _prepared_family(self, sample: Rows, found: Any) -> Hooked:
        return self._family.prepare(bare(sample), found, self.size)

    def _start(self, x: Array, weights: Array, labels: Array) -> tuple[PerComponent, Params]:
        """Each part's share of the rows, and its component. One more row each gives an empty part a chance."""
        mass = (1 + one_hot(labels, weights, self.size).sum(1)) * self._used
        return mass / mass.sum(), self._family.start(x, weights, labels, self.size)

    def _partition(self, key: Array, x: Array, weights: Array, index: Array | int) -> Array:
        refuse_own_start(self.fixed)
        kind = index % len(Kind)
        z, own_scales = self._family.embed(x, weights, kind)
        labels = partition(key, z, weights, self.size, kind, own_scales, self._active, self._family.has_one_width())
        labels = self._family.repartition(key, x, weights, labels, self.size, kind)
        return labels if self._active is None else labels % jnp.asarray(self._active, labels.dtype)

    def _step_components(self, old: Params, mass: PerComponent, stats: Stats) -> Params:
        def unless_empty(new: Array, old: Array) -> Array:
            own = new is not old and new.shape[:1] == mass.shape
            return jnp.where(per_row(mass == 0, new) & ~jnp.isfinite(new), old, new) if own else new

        return jax.tree.map(unless_empty, self._family.m_step(old, mass, stats), old)

    def _check_components(self, components: Params, dataset: Dataset | None) -> Params:
        return self._family.check_params(components, self.size, None if dataset is None else dataset.dims)

    @property
    def _family(self) -> Hooked:
        """The family, told of its share of `fixed` and `prior`."""
        if not isinstance(self.prior, Prior | None):
            raise TypeError(f"prior must be a jaxem.Prior(weights, components), not a {type(self.prior).__name__}.")
        if not isinstance(self._weights_prior, Dirichlet | None):
            raise TypeError(
                f"Prior.weights must be a Dirichlet or None, not {self._weights_prior!r}. Did you mean components=?"
            )
        fixed = tuple(name for name in self.fixed if name not in self._own_fields)
        return hooked(self.family).constrained(fixed, self.prior and self.prior.components)

    @property
    def _weights_prior(self) -> Dirichlet | None:
        return getattr(self.prior, "weights", None)


def bare(rows: Rows) -> Rows:
    return replace(rows, data=table_of(rows.data))


def start_rows(model: Any, data: Any, sample_weight: Any) -> tuple[Any, Array]:
    """The user's rows as the engine would give them to a start: those of no weight are copies of one that has some."""
    rows = as_rows(model, data, sample_weight)
    return rows.reader(len(rows))(0)


def without_traces(mass: Array) -> Array:
    return jnp.where(mass < _EMPTY_SHARE * mass.sum(), 0, mass)


def averaging_one(weights: Array) -> Array:
    weights = jnp.asarray(weights)
    return weights * ((weights > 0).sum() / weights.sum())


def as_probabilities(values: Any, name: str, shape: tuple[int, ...]) -> Array:
    array = as_floats(values, name)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}.")
    if not is_traced(array):
        check_sums(np.asarray(array), name)
    return array


def simplex_chart(probabilities: Array, information: Array) -> Chart:
    """The logarithms of probabilities that add up to one along the last axis. A zero stays as it is."""
    scale = jnp.sqrt(information)

    def to_free(other: Array) -> Array:
        ratio = divide_or(other, probabilities, 1)
        return scale * jnp.log(jnp.where(ratio > 0, ratio, 1))

    def from_free(free: Array) -> Array:
        moved = probabilities * jnp.exp(free / scale)
        return moved / moved.sum(-1, keepdims=True)

    return Chart(to_free, from_free)

"""Mixed columns: a family for each group of them, independent within a component."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxem.data.dataset import Dataset
from jaxem.data.rows import Rows
from jaxem.engine.model import Chart, Health
from jaxem.families.evaluator import ByComponent, Evaluated, Evaluator
from jaxem.families.family import PerComponent, Responsibilities, Table
from jaxem.families.fixed import check_names
from jaxem.families.hooked import Hooked, hooked
from jaxem.families.priors import Weak
from jaxem.trees import divide_or

# Fewer rows than this can share a value by chance.
_FEWEST_ROWS = 20


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Product(Hooked):
    """The parameters are a tuple, with those of each family.

    A name in `fixed` applies to every family that has it. A prior on the components is a tuple with one, or None,
    for each family.

    Args:
        families: One for each group.
        columns: For each group, its columns' positions. Every column must be in exactly one group.

    Examples:
        >>> import jaxem
        >>> jaxem.Product([jaxem.Gaussian("diag"), jaxem.Poisson()], [[0, 2], [1]]).columns
        ((0, 2), (1,))
    """

    families: tuple[Any, ...]
    columns: tuple[tuple[int, ...], ...] = field(metadata={"static": True})

    def __post_init__(self) -> None:
        columns = tuple(tuple(np.ravel(group).tolist()) for group in self.columns)
        object.__setattr__(self, "families", tuple(self.families))
        object.__setattr__(self, "columns", columns)
        if any(isinstance(family, type | str) for family in self.families):
            raise TypeError(f"families must be objects such as jaxem.Poisson(), not {self.families}.")
        used = [column for group in columns for column in group]
        if len(columns) != len(self.families) or not all(columns) or set(used) != set(range(len(used))):
            raise ValueError(
                f"columns must give each of the {len(self.families)} families some positions, and use each from 0 up "
                f"exactly once, which {columns} does not."
            )

    def evaluator(self, params: tuple) -> Evaluator:
        evaluators = self._each("evaluator", params)

        def evaluate(x: Table) -> Evaluated:
            parts = [own.evaluate(table) for own, table in zip(evaluators, self._split(x), strict=True)]
            return reduce(operator.add, (part[0] for part in parts)), lambda resp: tuple(p[1](resp) for p in parts)

        return Evaluator(evaluate, sum(evaluator.row_bytes for evaluator in evaluators))

    def log_prob(self, params: tuple, x: Table) -> Float[Array, "rows components"]:
        return self.evaluator(params).evaluate(x)[0].T

    def statistics(self, params: tuple, x: Table, resp: Responsibilities) -> tuple:
        return self.evaluator(params).evaluate(x)[1](resp.T)

    def init(self, x: Table, resp: Responsibilities) -> tuple:
        return self._each("init", self._split(x), self._same(resp))

    def start(self, x: Table, weights: Array, labels: Array, n_components: int) -> tuple:
        return self._each("start", self._split(x), *map(self._same, (weights, labels, n_components)))

    def m_step(self, params: tuple, mass: PerComponent, stats: tuple) -> tuple:
        return self._each("m_step", params, self._same(mass), stats)

    def rebase(self, mass: PerComponent, stats: tuple, old: tuple, new: tuple) -> tuple:
        return self._each("rebase", self._same(mass), stats, old, new)

    def hold(self, params: tuple, source: tuple) -> tuple:
        return self._each("hold", params, source)

    def admit(self, params: tuple, weights: PerComponent) -> tuple:
        return self._each("admit", params, self._same(weights))

    def rotated(self, params: tuple) -> tuple:
        return self._each("rotated", params)

    def unrotated(self) -> "Product":
        before = list(map(hooked, self.families))
        families = tuple(family.unrotated() for family in before)
        return self if all(map(operator.is_, families, before)) else replace(self, families=families)

    def loosen(self, params: tuple) -> tuple:
        return self._each("loosen", params)

    def reopened(self, params: tuple) -> tuple:
        return self._each("reopened", params)

    def held_back(self, new: tuple, old: tuple, waiting: Array) -> tuple:
        return self._each("held_back", new, old, self._same(waiting))

    def take(self, params: tuple, index: Any) -> tuple:
        return self._each("take", params, self._same(index))

    def boundary(self, params: tuple, rows: PerComponent) -> tuple:
        return self._each("boundary", params, self._same(rows))

    def widened(self, params: tuple, weights: PerComponent) -> tuple:
        return self._each("widened", params, self._same(weights))

    def simulate(self, params: tuple, key: Array, labels: Array, like: Table) -> Table:
        keys = jax.random.split(key, len(params))
        return self._join(self._each("simulate", params, keys, self._same(labels), self._split(like)))

    def log_prior(self, params: tuple) -> Array | float:
        return sum(self._each("log_prior", params))

    def leeway(self, params: tuple, weights: PerComponent) -> Array | float:
        return sum(self._each("leeway", params, self._same(weights)))

    def rules_out(self, params: tuple) -> Array | bool:
        return reduce(operator.or_, self._each("rules_out", params))

    def n_parameters(self, params: tuple) -> int:
        return sum(self._each("n_parameters", params))

    def sample(self, params: tuple, key: Array, labels: Int[Array, " rows"]) -> Table:
        return self._join(self._each("sample", params, jax.random.split(key, len(params)), self._same(labels)))

    def expected(self, params: tuple, x: Table, resp: ByComponent) -> Table:
        def own(family: Hooked, params: Any, table: Table) -> Table:
            return table if type(family).expected is Hooked.expected else family.expected(params, table, resp)

        return self._join(tuple(map(own, self.families, params, self._split(x))))

    @property
    def chart(self) -> Callable[[tuple, PerComponent], Chart]:
        """A product has this hook only if all its families do."""
        makers = [family.chart for family in self.families]

        def chart(params: tuple, weights: PerComponent) -> Chart:
            charts = [make(own, weights) for make, own in zip(makers, params, strict=True)]
            return Chart.of_parts(charts, tuple)

        return chart

    def diagnose(self, params: tuple, mass: PerComponent, stats: tuple, n_rows: Array) -> Health:
        parts = self._each("diagnose", params, self._same(mass), stats, self._same(n_rows))
        floored, collapsed, empty, flat = (jnp.stack(values) for values in zip(*parts, strict=True))
        widths, rows = np.array([len(group) for group in self.columns])[:, None], mass / mass.sum() * n_rows
        # A group whose columns are all constant is no fault of any component.
        varies, on_point = flat[:, None] < widths, collapsed & (floored + flat[:, None] == widths)
        # As in a diagonal Gaussian, many rows may have one value in some columns, if `select` can widen that spike.
        widens = np.array([[type(family).widened is not Hooked.widened] for family in self.families])
        excused = on_point & widens & (varies & ~on_point).any(0) & (rows > _FEWEST_ROWS)
        return Health(floored.sum(0), (collapsed & varies & ~excused).any(0), empty.any(0), flat.sum())

    def embed(self, x: Table, weights: Array, kind: Any = 0) -> tuple[Table, bool]:
        """Each column of the data gets about the same say."""

        def scaled(part: tuple[Table, bool], group: tuple[int, ...]) -> Table:
            z, own_scales = part
            variances = z.var(0) * z.shape[1] if own_scales else z.var(0).sum()
            return z * jnp.sqrt(divide_or(jnp.asarray(len(group)), variances, 0))

        parts = self._each("embed", self._split(x), self._same(weights), self._same(kind))
        return jnp.hstack(list(map(scaled, parts, self.columns))), False

    def survey(self, sample: Rows, rows: Rows) -> tuple:
        return self._each("survey", self._split_rows(sample), (replace(rows, picked=own) for own in self.columns))

    def prepare(self, sample: Rows, found: tuple, n_components: int) -> "Product":
        return replace(self, families=self._each("prepare", self._split_rows(sample), found, self._same(n_components)))

    def constrained(self, fixed: tuple[str, ...], prior: Any) -> "Product":
        names = [getattr(getattr(family, "params_type", None), "_fields", ()) for family in self.families]
        check_names(fixed, sorted(set().union(*names)), self)
        if prior is None or isinstance(prior, Weak):
            prior = [prior if getattr(family, "prior_type", None) else None for family in self.families]
        if not isinstance(prior, tuple | list) or len(prior) != len(self.families):
            raise TypeError(f"The prior of this Product is a tuple of {len(self.families)} priors, not {prior!r}.")
        own = [tuple(name for name in fixed if name in fields) for fields in names]
        product = replace(self, families=tuple(map(hooked, self.families)))
        return replace(self, families=product._each("constrained", own, prior))

    def check_prior(self, dims: int) -> None:
        self._each("check_prior", map(len, self.columns))

    def check_data(self, dataset: Dataset) -> None:
        self._check_width(dataset.dims)
        self._each("check_data", map(dataset.pick, self.columns))

    def check_size(self, n_components: int, dims: int) -> None:
        self._each("check_size", self._same(n_components), map(len, self.columns))

    def check_rows(self, dataset: Dataset) -> None:
        self._each("check_rows", map(dataset.pick, self.columns))

    def check_params(self, params: tuple, n_components: int, dims: int | None) -> tuple:
        if type(params) not in (tuple, list) or len(params) != len(self.families):
            raise TypeError(f"The components must be a tuple with the parameters of {len(self.families)} families.")
        self._check_width(dims)
        return self._each("check_params", params, self._same(n_components), map(len, self.columns))

    def _check_width(self, dims: int | None) -> None:
        if dims not in (None, width := sum(map(len, self.columns))):
            raise ValueError(f"The data has {dims} columns, but the Product's groups have {width}.")

    def _each(self, method: str, *arguments: Any) -> tuple:
        """Calls each family's method on its own entry of each argument."""
        return tuple(getattr(family, method)(*own) for family, *own in zip(self.families, *arguments, strict=True))

    def _same(self, value: Any) -> list:
        return [value] * len(self.families)

    def _split(self, x: Table) -> list[Table]:
        return [x.reshape(len(x), -1)[:, np.array(group)] for group in self.columns]

    def _split_rows(self, rows: Rows) -> Iterator[Rows]:
        return (replace(rows, data=table) for table in self._split(rows.data))

    def _join(self, tables: tuple[Table, ...]) -> Table:
        return jnp.hstack(tables)[:, np.argsort(np.concatenate(self.columns))]

"""What a mixture or a hidden Markov model asks of the distribution of its components."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxem.data.checks import check_finite
from jaxem.data.convert import as_arrays
from jaxem.data.dataset import Dataset, Labelled
from jaxem.data.rows import Rows
from jaxem.engine.model import Health, Params, Stats
from jaxem.kernels.xla.layout import ROWS_FIRST, materialise, softmax
from jaxem.trees import one_hot, size_in_bytes, working_dtype

T = TypeVar("T")
PerComponent = Float[Array, " components"]
Table = Float[Array, "rows dims"]
Responsibilities = Float[Array, "rows components"]
ByComponent = Float[Array, "components rows"]
Evaluated = tuple[ByComponent, Callable[[ByComponent], Stats]]

# A component with fewer rows than this is reported as empty.
EMPTY_ROWS = 0.01


def say(weights: PerComponent) -> PerComponent:
    """How much each component counts in a chart: its weight, and a little more so that a small one is not ignored."""
    return weights + 0.01 / len(weights)


def at_an_end(probabilities: Array, rows: Any) -> Array:
    """Whether each is 0 or 1, as far as so many rows can tell."""
    return jnp.minimum(probabilities, 1 - probabilities) * rows < EMPTY_ROWS


class Evaluator(NamedTuple):
    """A family at given parameters, with whatever depends on them alone worked out once for the whole pass.

    `evaluate(x)` gives the log densities, and a function from responsibilities to statistics that shares their work.
    """

    evaluate: Callable[[Table], Evaluated]
    row_bytes: int
    # Whether a mixture leaves out rows that are all missing. They move no fixed point, but slow the way to it.
    skips_blanks: bool = False

    def sweep(self, log_weights: PerComponent, rows: Rows) -> tuple[PerComponent, Stats, Array]:
        def sums(chunk: Any, weights: Array) -> tuple[Array, Stats, Array]:
            logits, statistics = self.log_joint(log_weights, chunk)
            if self.skips_blanks and not isinstance(chunk, Labelled):
                weights = jnp.where(jnp.isnan(chunk.reshape(len(chunk), -1)).all(1), 0, weights)
            resp, log_likelihood = softmax(materialise(logits), weights)
            return resp.sum(1), statistics(resp), log_likelihood

        return rows.sum(sums, self.row_bytes, rows.guess_cost(())[1])

    def log_joint(self, log_weights: PerComponent, chunk: Any) -> Evaluated:
        """A known label rules out the other components."""
        x, labels = chunk if isinstance(chunk, Labelled) else (chunk, None)
        log_prob, statistics = self.evaluate(ROWS_FIRST.read(x, working_dtype()))
        if log_prob.shape != (len(log_weights), len(x)):
            shapes = f"{(len(x), len(log_weights))}, not {log_prob.shape[::-1]}"
            raise ValueError(f"log_prob must have shape (rows, components), here {shapes}.")
        logits = log_prob + log_weights[:, None]
        if labels is not None:
            possible = (labels == jnp.arange(len(log_weights))[:, None]) | (labels == -1) | jnp.isnan(labels)
            logits = jnp.where(possible, logits, -jnp.inf)
        return logits, statistics


class Family(Protocol):
    """A distribution for the components of a `Mixture` or an `HMM`. Its parameters are one pytree for all K.

    Write a frozen dataclass with `init`, `log_prob`, `statistics` and `m_step`. Add `sample` to draw
    from the mixture, and `chart(params, weights) -> Chart` for acceleration. `ExponentialFamily` needs less, and is
    faster.
    """

    @abstractmethod
    def init(self, x: Table, resp: Responsibilities) -> Params:
        """Starting parameters, from a sample of the rows and each row's weight in each component."""

    @abstractmethod
    def log_prob(self, params: Params, x: Table) -> Float[Array, "rows components"]:
        """ln p(x | θ_k), with all constants."""

    @abstractmethod
    def statistics(self, params: Params, x: Table, resp: Responsibilities) -> Stats:
        """Sums over the rows, each times its entry in `resp`, which includes the row's weight."""

    @abstractmethod
    def m_step(self, params: Params, mass: PerComponent, stats: Stats) -> Params:
        """The parameters that maximise the expected log joint. `mass` is the sum of `resp` over all rows."""

    def sample(self, params: Params, key: Array, labels: Int[Array, " rows"]) -> Any:
        """One row from the component of each label."""
        message = f"{type(self).__name__} needs a method sample(params, key, labels)."
        raise NotImplementedError(message)

    def n_parameters(self, params: Params) -> int:
        """The number of free parameters. By default, all numbers in `params`."""
        return sum(jnp.size(leaf) for leaf in jax.tree.leaves(params))

    def rebase(self, mass: PerComponent, stats: Stats, old: Params, new: Params) -> Stats:
        """For online EM: statistics that were measured from the parameters `old`, as if from `new`."""
        return stats

    # What follows takes internal types. Built-in families override it for speed and for their own checks.

    def constrained(self, fixed: tuple[str, ...], prior: Any) -> "Family":
        """A copy whose M step holds the `fixed` fields, and includes the prior."""
        if fixed or prior is not None:
            raise ValueError(f"{type(self).__name__} has no M step for fixed fields or a prior on its components.")
        return self

    def hold(self, params: Params, source: Params) -> Params:
        """`params`, with the fixed fields of `source`."""
        return params

    def admit(self, params: Params, weights: PerComponent) -> Params:
        """The nearest parameters that meet the family's constraints."""
        return params

    def loosen(self, params: Params) -> Params:
        """A start near these parameters, off any boundary that the M step could not leave."""
        return params

    def log_prior(self, params: Params) -> Array | float:
        return 0.0

    def read(self, data: Any, sample_weight: Any) -> Dataset:
        return as_arrays(data, sample_weight, table=True)

    def survey(self, sample: Rows, rows: Rows) -> Any:
        return None

    def prepare(self, sample: Rows, found: Any, n_components: int) -> "Family":
        return self

    def embed(self, x: Table, weights: Array) -> tuple[Table, bool]:
        """Coordinates for k-means, and whether each needs its own scale."""
        return x, True

    def repartition(self, key: Array, x: Table, weights: Array, labels: Array, n_parts: int, index: Any) -> Array:
        """The labels for restart `index`, given those from k-means."""
        return labels

    def start(self, x: Table, weights: Array, labels: Array, n_components: int) -> Params:
        """Parameters from a hard partition. The weights average one, and a part may be empty."""
        # One more row, spread over the whole sample, keeps each start off the boundary, where EM would stay.
        return self.init(x, (one_hot(labels, weights, n_components) + weights / weights.sum()).T)

    def evaluator(self, params: Params) -> Evaluator:
        def evaluate(x: Table) -> Evaluated:
            return self.log_prob(params, x).T, lambda resp: self.statistics(params, x, resp.T)

        return Evaluator(evaluate, 2 * size_in_bytes(params) + 1)

    def sweep(self, params: Params, log_weights: PerComponent, rows: Rows) -> tuple[PerComponent, Stats, Array]:
        """Each component's mass, the statistics and the log-likelihood."""
        if rows.implementation == "mosaic":
            raise ValueError(f'{type(self).__name__} has no Mosaic kernel for this data. Use implementation="auto".')
        return self.evaluator(params).sweep(log_weights, rows)

    def scores(self, params: Params, log_weights: PerComponent, rows: Rows, reduce: Callable[[Array], T]) -> T:
        """`reduce` of each chunk's log joint (K, n), joined along the rows."""
        evaluator = self.evaluator(params)
        cost = evaluator.row_bytes + rows.guess_cost(())[1]
        return rows.map(lambda chunk: reduce(evaluator.log_joint(log_weights, chunk)[0]), cost)

    def expected(self, params: Params, x: Table, resp: ByComponent) -> Table:
        """The best guess at each entry that is missing."""
        raise TypeError(f"{type(self).__name__} has no missing values to impute.")

    def take(self, params: Params, index: Any) -> Params:
        """The parameters of these components."""
        return jax.tree.map(lambda leaf: leaf[index] if leaf.shape[:1] == index.shape else leaf, params)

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


def health(at_floor: Array, mass: PerComponent, n_rows: Array, fewest_rows: float) -> Health:
    """From which spreads (K, directions) are at their floor, and the rows that a component needs."""
    rows = mass / mass.sum() * n_rows
    empty = rows < EMPTY_ROWS
    flat = (at_floor | empty[:, None]).all(0)
    collapsed = at_floor.all(1) | (rows < jnp.minimum(fewest_rows, n_rows - 0.5))
    return Health(jnp.where(empty, 0, (at_floor & ~flat).sum(1)), ~empty & collapsed, empty, flat.sum())

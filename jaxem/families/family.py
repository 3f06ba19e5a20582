"""What a mixture asks of the distribution of its components."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from jaxtyping import Array, Float, Int

from jaxem.data.convert import Dataset
from jaxem.data.rows import Rows
from jaxem.engine.model import Chart, Health, Params, Stats

T = TypeVar("T")
PerComponent = Float[Array, " components"]


def say(weights: PerComponent) -> PerComponent:
    """How much each component counts in a chart: its weight, and a little more so that a small one is not ignored."""
    return weights + 0.01 / len(weights)


class Family(Protocol):
    """A distribution, with the parameters of all K components in one pytree."""

    def prepare(self, sample: Array, rows: Rows) -> "Family": ...

    def start(self, x: Float[Array, "rows dims"], weights: Array, labels: Array, n_components: int) -> Params:
        """Parameters from a hard partition. The weights average one, and a part may be empty."""
        ...

    def sweep(self, params: Params, log_weights: PerComponent, rows: Rows) -> tuple[PerComponent, Stats, Array]:
        """Each component's mass, the statistics and the log-likelihood."""
        ...

    def scores(self, params: Params, log_weights: PerComponent, rows: Rows, reduce: Callable[[Array], T]) -> T:
        """`reduce` of each chunk's log joint (K, n), joined along the rows."""
        ...

    def m_step(self, params: Params, mass: PerComponent, stats: Stats) -> Params:
        """The maximum of the expected log joint. A component of no mass keeps its parameters."""
        ...

    def chart(self, params: Params, weights: PerComponent) -> Chart: ...

    def runs_alone(self, params: Params, log_weights: PerComponent) -> Array: ...

    def leeway(self, params: Params, weights: PerComponent) -> Array | float: ...

    def diagnose(self, params: Params, mass: PerComponent, stats: Stats, n_rows: Array) -> Health: ...

    def sample(self, params: Params, key: Array, labels: Int[Array, " rows"]) -> Any: ...

    def n_parameters(self, params: Params) -> int: ...

    def check_data(self, dataset: Dataset) -> None: ...

    def check_params(self, params: Params, n_components: int, dims: int | None) -> Params:
        """The parameters as arrays of the working type, or an error."""
        ...

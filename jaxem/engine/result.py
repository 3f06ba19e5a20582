"""What a fit returns, and how it explains itself."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxem.engine.model import Health, Params
from jaxem.trees import is_traced, take


class Status(enum.IntEnum):
    """How a run ended. Compare with `result.status == Status.CONVERGED`, inside `jit` or outside."""

    # From best to worst.
    CONVERGED = 0
    MAX_ITER = 1
    EMPTY_COMPONENT = 2
    COLLAPSED = 3
    BOUND_DECREASED = 4
    NON_FINITE = 5
    INVALID_INPUT = 6
    DROPPED = 7


def is_comparable(status: Any) -> Any:
    """Whether the likelihood of such a fit can be compared with others."""
    return status < int(Status.COLLAPSED)


def has_failed(status: Any) -> Any:
    return status >= int(Status.BOUND_DECREASED)


_ADVICE = {
    Status.CONVERGED: "Converged.",
    Status.MAX_ITER: "Reached max_iter before it converged. Raise max_iter, or go on with init=result.params.",
    Status.EMPTY_COMPONENT: "Not every component is used. Try fewer components, or more restarts.",
    Status.COLLAPSED: (
        "The fit collapsed, so its likelihood is not comparable with others. "
        "Try fewer components or a simpler covariance, and look for outliers and repeated rows."
    ),
    Status.BOUND_DECREASED: (
        "An M step decreased the bound, which EM never does. The best parameters seen are returned. "
        "Check that m_step maximises what e_step sums, and that float32 is precise enough for the model."
    ),
    Status.NON_FINITE: (
        "The bound or the parameters became NaN or infinite. The last good parameters are returned, or the start "
        "if there were none. Check the data, the start, and any numeric reg_covar, which may be too small. "
        "A fixed probability or rate of zero may rule out a row, and a prior may rule out a zero in the start."
    ),
    Status.INVALID_INPUT: (
        "sample_weight is invalid. It must be finite, not negative, not all zero, and within 1e±20. "
        "With a prior it counts rows, so it must not have been scaled to add up to 1."
    ),
    Status.DROPPED: "Given up, since another restart was far ahead.",
}


class Restarts(NamedTuple):
    """How each restart ended. A bound that differs from the winner's by rounding alone is given as equal to it."""

    lower_bound: Float[Array, " restarts"]
    status: Int[Array, " restarts"]
    n_iter: Int[Array, " restarts"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class FitResult:
    """The winning restart of a fit. A pytree.

    Attributes:
        params: The fitted parameters, in the data's own units.
        log_likelihood: The total over the data, of `params`. It is NaN if the model gives only a bound or an estimate.
        lower_bound: The bound that EM raises, of `params`. For exact EM it is `log_likelihood` plus any log prior.
        n_iter: Passes over the data. A run that reaches `max_iter` makes one more, to score its last step.
        status: A `Status`, as an integer array.
        history: (max_iter,) The bound that each pass found, then NaN. With acceleration, that of the best so far.
        restarts: The `lower_bound`, `status` and `n_iter` of each restart.
        health: Which components are at the floor, collapsed or empty, or None if the model does not say.
        histories: (restarts, passes) The `history` of every restart, up to 10,000 passes.
    """

    params: Params
    log_likelihood: Float[Array, ""]
    lower_bound: Float[Array, ""]
    n_iter: Int[Array, ""]
    status: Int[Array, ""]
    history: Float[Array, " max_iter"]
    restarts: Restarts
    health: Health | None
    histories: Float[Array, "restarts passes"]

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the status is `Status.CONVERGED`."""
        return self.status == int(Status.CONVERGED)

    @property
    def message(self) -> str:
        """What happened, and what to do. For a batch of fits, a line for each."""
        if is_traced(self):
            return "The fit is being traced: test result.status here, and read the message outside."
        status, health = jax.device_get((self.status, self.health))
        return "\n".join(_explain(Status(status[i]), take(health, i)) for i in np.ndindex(status.shape))

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self.status, jax.Array | np.ndarray):
            return f"FitResult(status={self.status!r}, ...)"
        if self.status.ndim:
            return f"FitResult(batch of shape {self.status.shape}: {_tally(self.status)})"
        name = "lower_bound" if np.isnan(float(self.log_likelihood)) else "log_likelihood"
        return (
            f"FitResult({Status(int(self.status)).name} after {self.n_iter} passes, "
            f"{name}={getattr(self, name):.8g}, restarts: {_tally(self.restarts.status)})\n  {self.message}"
        )


def _tally(statuses: Any) -> str:
    codes, counts = np.unique(np.asarray(statuses), return_counts=True)
    return ", ".join(f"{count} {Status(code).name}" for code, count in zip(codes, counts, strict=True))


def _explain(status: Status, health: Health | None) -> str:
    notes = [_ADVICE[status]]
    if health is not None and status not in (Status.NON_FINITE, Status.INVALID_INPUT):
        for flags, what in (
            (health.collapsed, "Collapsed onto a point or too few rows"),
            (health.empty, "Empty"),
            ((health.floored > 0) & ~health.collapsed, "At the variance floor in some directions"),
        ):
            if len(found := np.flatnonzero(flags)):
                listed = ", ".join(map(str, found[:8])) + (f" and {len(found) - 8} more" if len(found) > 8 else "")
                notes.append(f"{what}: component{'s' * (len(found) > 1)} {listed}.")
        if health.flat:
            notes.append(
                f"The model finds no spread in {health.flat} direction{'s' * int(health.flat > 1)}, where the variance "
                "floor applies. Look for constant or collinear columns, far outliers, or a column that factors "
                "explain. In float64 the floor is far lower."
            )
    return " ".join(notes)

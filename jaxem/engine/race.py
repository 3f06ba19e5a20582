"""Which restarts are not worth finishing."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxem.engine.inputs import check_count
from jaxem.engine.result import Status
from jaxem.engine.run import Run

# On fewer rows every restart is cheap enough to finish.
COSTLY_ROWS = 50_000
# A restart is given up only after this many passes, this far behind per unit of weight, and if the gap is this many
# times what it gained in the second half of its run.
_FAIR_PASSES, _FAR_BEHIND, _PACE = 12, 0.05, 10


@dataclass(frozen=True)
class Race:
    """Short runs for all restarts, and long runs for the best few.

    Attributes:
        passes: The passes that every restart gets.
        survivors: How many of the best then go on. The others end as `Status.DROPPED`.
    """

    passes: int = 20
    survivors: int = 4

    def __post_init__(self) -> None:
        check_count("passes", self.passes)
        check_count("survivors", self.survivors)


def hopeless(runs: Run, history: Float[Array, "restarts max_iter"], weight: Array) -> Bool[Array, " restarts"]:
    """The restarts that crawl along far behind one that has converged.

    A poor optimum is approached slowly, so on easy data these would take nearly all the time. On hard data the leader
    converges late, and all have had as many passes by then. A leader on a floor may have collapsed, and does not count.
    """
    bounds = runs.kept.bound
    gap = jnp.where((runs.status == Status.CONVERGED) & ~runs.regularised, bounds, -jnp.inf).max() - bounds
    gain = bounds - history[jnp.arange(len(bounds)), runs.passes // 2]
    return (runs.passes >= _FAIR_PASSES) & (gap > _FAR_BEHIND * weight) & (gap > _PACE * gain)

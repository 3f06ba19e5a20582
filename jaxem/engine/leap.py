"""A secant step along the way that a run has come in its last few passes.

SQUAREM measures the curvature from the difference of two successive steps. Where EM is very slow, that difference is
smaller than float32's rounding, and the run crawls. Steps that lie several passes apart still differ enough.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxem.engine.model import Chart, Params
from jaxem.trees import choose, divide_or, inner

# The passes between two marks, at least. The way between them includes the last leap, so leaps can grow.
_SPACING = 6
# A leap is between these multiples of that way. Where it would be shorter, the run is converging well without it.
_SHORTEST, _LONGEST = 0.5, 4.0
# Only a run whose squared step is smaller than this leaps.
_CRAWL = 1e-4


class Mark(NamedTuple):
    """An earlier point of the run, the M step from it, and the passes since."""

    params: Params
    stepped: Params
    age: Int[Array, ""]

    def leap(self, chart: Chart, forth: Any) -> tuple[Any, Bool[Array, ""]]:
        """A move from the chart's origin, whose M step is `forth`, and whether it is worth a pass.

        In a calibrated chart the M step is the gradient of the bound. The move ends where its slope would be zero.
        """
        behind, after = chart.to_free(self.params), chart.to_free(self.stepped)
        slope, earlier = -inner(forth, behind), inner(jax.tree.map(jnp.subtract, behind, after), behind)
        length = divide_or(slope, jnp.maximum(earlier - slope, slope / _LONGEST), 0)
        worth = (self.age >= _SPACING) & (length > _SHORTEST) & (inner(forth, forth) < _CRAWL) & chart.calibrated
        return jax.tree.map(lambda step, way: step - length * way, forth, behind), worth

    def aged(self, params: Params, stepped: Params, may_move: Array) -> "Mark":
        moved = choose(may_move & (self.age >= _SPACING), Mark(params, stepped, 0 * self.age), self)
        return moved._replace(age=moved.age + 1)

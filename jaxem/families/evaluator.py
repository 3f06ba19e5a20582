"""A family at given parameters, and the pass of a mixture over it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxem.data.dataset import Labelled
from jaxem.data.rows import Rows
from jaxem.engine.model import Stats
from jaxem.families.family import PerComponent, Table
from jaxem.kernels.xla.layout import ROWS_FIRST, materialise, softmax
from jaxem.trees import one_hot, working_dtype

ByComponent = Float[Array, "components rows"]
Evaluated = tuple[ByComponent, Callable[[ByComponent], Stats]]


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

    def by_parts(self, x: Table, weights: Array, labels: Array, n_parts: int) -> Stats:
        """The statistics of a hard partition."""
        rows = Rows((x, labels), weights)
        return rows.sum(lambda c, w: self.evaluate(c[0])[1](one_hot(c[1], w, n_parts)), self.row_bytes)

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

"""Scoring, for every model whose latent variable takes one of K values in each row."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxem.data.rows import Rows
from jaxem.engine.model import Params
from jaxem.kernels.xla.layout import Logits
from jaxem.models.scoring import Scorer, score
from jaxem.precision import infinite_if_impossible
from jaxem.trees import first_largest

T = TypeVar("T")


class FiniteLatent(ABC):
    """The methods take data as `fit` does, work through it in chunks, and can be jitted and differentiated.

    With `out`, an array, memmap or the like with a row for each of the data's, they fill it and return it.
    """

    @abstractmethod
    def scores(self, params: Params, rows: Rows, reduce: Callable[[Logits], T]) -> T:
        """`reduce` of each chunk's log joint, joined along the rows."""

    def posterior(self, params: Params, data: Any, *, out: Any = None) -> Float[Array, "rows components"]:
        """(N, K) The probability of each component, given each row."""
        return score(_POSTERIOR, self, params, data, out)

    def predict(self, params: Params, data: Any, *, out: Any = None) -> Int[Array, " rows"]:
        """(N,) The most probable component of each row. Inside `jit`, a row that cannot be scored gets -1."""
        return score(_LABEL, self, params, data, out)

    def log_prob(self, params: Params, data: Any, *, out: Any = None) -> Float[Array, " rows"]:
        """(N,) ln p(x) of each row."""
        return score(_LOG_PROB, self, params, data, out)


def from_logits(reduce: Callable[[Logits], Array], relative: bool = False) -> Scorer:
    def scorer(model: FiniteLatent, params: Params, rows: Rows) -> tuple[Array, Array]:
        rows = replace(rows, relative=relative)
        return model.scores(params, rows, lambda logits: (reduce(logits), jnp.isfinite(logits.max(0))))

    return scorer


_POSTERIOR = from_logits(lambda logits: jax.nn.softmax(logits, axis=0).T, relative=True)
_LABEL = from_logits(lambda logits: jnp.where(jnp.isfinite(logits.max(0)), first_largest(logits), -1), relative=True)
_LOG_PROB = from_logits(lambda logits: infinite_if_impossible(jax.nn.logsumexp(logits, axis=0)))

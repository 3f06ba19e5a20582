"""Scoring, for every model whose latent variable takes one of K values in each row."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxem.data.checks import check_finite
from jaxem.data.convert import as_dataset
from jaxem.data.rows import Rows
from jaxem.data.shards import differentiable, place
from jaxem.engine.inputs import accept_params
from jaxem.engine.model import Params, freeze, thaw
from jaxem.kernels.precision import exact_products
from jaxem.trees import first_largest, is_traced

T = TypeVar("T")
Logits = Float[Array, "components rows"]


class FiniteLatent(ABC):
    """The methods take data as `fit` does, work through it in chunks, and can be jitted and differentiated."""

    tabular: ClassVar[bool] = False

    @abstractmethod
    def scores(self, params: Params, rows: Rows, reduce: Callable[[Logits], T]) -> T:
        """`reduce` of each chunk's log joint, joined along the rows."""

    def posterior(self, params: Params, data: Any) -> Float[Array, "rows components"]:
        """(N, K) The probability of each component, given each row."""
        return score(self, _posterior, params, data)

    def predict(self, params: Params, data: Any) -> Int[Array, " rows"]:
        """(N,) The most probable component of each row. Inside `jit`, a row that cannot be scored gets -1."""
        return score(self, _label, params, data)

    def log_prob(self, params: Params, data: Any) -> Float[Array, " rows"]:
        """(N,) ln p(x) of each row."""
        return score(self, _log_prob, params, data)


def score(model: Any, reduce: Callable[[Logits], Array], params: Params, data: Any, sample_weight: Any = None) -> Array:
    """`reduce` of the log joint of all rows. Bad values raise, except in rows of weight zero."""
    dataset = as_dataset(data, sample_weight, table=model.tabular, fitted=False)
    shards = place(dataset._replace(weights=None))
    scores, sound = _score(reduce, shards, freeze(model), accept_params(model, params, dataset))
    if not is_traced(sound) and not np.all(np.asarray(sound)):
        check_finite(*dataset)
    return scores


def _posterior(logits: Logits) -> Array:
    return jax.nn.softmax(logits, axis=0).T


def _label(logits: Logits) -> Array:
    return jnp.where(jnp.isfinite(logits.max(0)), first_largest(logits), -1)


def _log_prob(logits: Logits) -> Array:
    return jax.nn.logsumexp(logits, axis=0)


@partial(jax.jit, static_argnums=0)
def _score(reduce: Callable[[Logits], Array], *arguments: Any) -> tuple[Array, Array]:
    """The scores, and for each device whether all its rows could be scored."""

    def with_check(logits: Logits) -> tuple[Array, Array]:
        return reduce(logits), jnp.isfinite(logits.max(0))

    def on_device(rows: Rows, frozen: Any, params: Params) -> tuple[Array, Array]:
        with exact_products():
            scores, sound = thaw(frozen).scores(params, rows, with_check)
        return scores, sound.all()[None]

    return differentiable(lambda shards, *rest: shards.run(on_device, *rest, per_row=True), *arguments)

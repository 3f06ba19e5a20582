"""What a fit finds out about the data before its first pass, and the starts that follow from it."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxem.compilation import Program
from jaxem.data.blocks import Blocks
from jaxem.data.census import Census
from jaxem.data.rows import Rows
from jaxem.data.shards import Shards
from jaxem.engine.model import Params, freeze, init_rows, is_stochastic, thaw
from jaxem.trees import take

# Restart i starts from `fold_in(key, i)`. The sample and a stochastic E step take their keys from the other end.
_SAMPLE_STREAM, _PASS_STREAM = np.uint32(2**32 - 1), np.uint32(2**32 - 2)


class Setup(NamedTuple):
    """The model as prepared for the data, and a sample of the rows with their weights.

    `starts` has a leading axis, or is None for the model's own.
    """

    frozen: Any
    totals: Census
    sample: tuple[Any, Array]
    key: Any
    starts: Params | None

    @property
    def model(self) -> Any:
        return thaw(self.frozen)

    def start(self, number: Array) -> Params:
        params = _own_start(self, number) if self.starts is None else take(self.starts, number)
        if self.starts is not None and hasattr(self.model, "loosen"):
            params = self.model.loosen(params)
        return self.model.admit(params) if hasattr(self.model, "admit") else params

    def pass_key(self, number: Array, index: Array) -> Array | None:
        """The key for one pass of one restart, if the E step is stochastic."""
        if not is_stochastic(self.model):
            return None
        return jax.random.fold_in(jax.random.fold_in(jax.random.fold_in(self.key, _PASS_STREAM), number), index)


def sample_key(key: Any) -> Array | None:
    return None if key is None else jax.random.fold_in(key, _SAMPLE_STREAM)


def set_up(source: Shards | Blocks, frozen: Any, key: Any = None, starts: Params | None = None) -> Setup:
    """Without a key, or with `starts`, the sample is not random."""
    own_key = key if starts is None else None
    if isinstance(source, Shards):
        frozen, totals, sample = _in_memory(source, frozen, own_key)
        return Setup(frozen, totals, sample, key, starts)
    sample = source.drawn.data, source.drawn.weights
    return Setup(_prepared(source, frozen, sample), source.census, jax.device_put(sample), key, starts)


@Program
def _in_memory(shards: Shards, frozen: Any, key: Any) -> tuple[Any, Census, tuple[Any, Array]]:
    totals, sample = shards.sample(sample_key(key), init_rows(thaw(frozen)))
    return _prepared(shards, frozen, sample), totals, sample


def _prepared(source: Shards | Blocks, frozen: Any, sample: tuple[Any, Array]) -> Any:
    if not hasattr(thaw(frozen), "survey"):
        return frozen
    return source.compute(_prepare, frozen, sample, source.total(_survey, frozen, sample))


def _survey(rows: Rows, frozen: Any, sample: tuple[Any, Array]) -> Any:
    return thaw(frozen).survey(Rows(*sample), rows)


def _prepare(frozen: Any, sample: tuple[Any, Array], found: Any) -> Any:
    return freeze(thaw(frozen).prepare(Rows(*sample), found))


@jax.jit
def _own_start(setup: Setup, number: Array) -> Params:
    model, arguments = setup.model, (jax.random.fold_in(setup.key, number), *setup.sample)
    return model.nth_init(*arguments, number) if hasattr(model, "nth_init") else model.init(*arguments)

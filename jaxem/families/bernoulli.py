"""Yes-or-no answers: each column is 0 or 1, independently of the others."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxem.families.binomial import Binomial
from jaxem.families.family import Table


class BernoulliParams(NamedTuple):
    """The probability (K, D) of a 1, which may be 0 or 1."""

    probabilities: Float[Array, "components dims"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bernoulli(Binomial):
    """A binomial with one trial. NaN is a missing answer. Its prior is a `Beta`."""

    trials: int = field(default=1, kw_only=True, repr=False, metadata={"static": True})

    params_type: ClassVar[Any] = BernoulliParams

    def __post_init__(self) -> None:
        if self.trials != 1:
            raise ValueError("Bernoulli has one trial. For more, use Binomial(trials).")

    def log_base(self, x: Table) -> Array:
        return jnp.zeros(len(x), x.dtype)

    def sample(self, params: Any, key: Array, labels: Int[Array, " rows"]) -> Int[Array, "rows dims"]:
        return jax.random.bernoulli(key, params.probabilities[labels]).astype(int)

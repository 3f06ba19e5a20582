"""A model from its log joint alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxem.data.rows import Rows
from jaxem.engine.model import Chart, Params
from jaxem.kernels.xla.layout import Logits
from jaxem.models.finite import FiniteLatent
from jaxem.trees import take

T = TypeVar("T")

# The information only sets the size of a step, for which a rough estimate is enough.
_PROBES = 8


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, init=False)
class DiscreteLatent(FiniteLatent):
    """A model whose latent variable takes one of K values in each row, fitted by generalised EM.

    Args:
        log_joint: `(params, row) -> (K,)`: ln p(row, z = k). The parameters are a pytree of unconstrained floats.
            A `jax.tree_util.Partial` makes its bound arrays inputs of the fit, so it can be differentiated by them.
        init: `(key, data) -> params`. It sees a bounded sample of the rows.
        optimizer: Any optax optimiser for the M step. The default, L-BFGS, needs no learning rate.
            It works in units of each parameter's natural scale, whatever the units of the data.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxem
        >>> def log_joint(means, x):
        ...     return jnp.log(0.5) + jax.scipy.stats.norm.logpdf(x, means)
        >>> model = jaxem.DiscreteLatent(log_joint, lambda key, x: jnp.array([x.min(), x.max()]))
        >>> model.predict(jnp.array([0.0, 9.0]), [1.0, 8.0]).tolist()
        [0, 1]
    """

    log_joint: Callable[[Params, Any], Float[Array, " components"]]
    start: Callable[[Array, Any], Params]
    optimizer: Any

    def __init__(self, log_joint: Callable[..., Array], init: Callable[..., Params], optimizer: Any = None) -> None:
        if not callable(init) or not (optimizer is None or hasattr(optimizer, "update")):
            raise TypeError("init must be a function (key, data) -> params, and optimizer one from optax, or None.")
        # The argument `init` cannot be a field, since the model needs a method of that name.
        vars(self).update(log_joint=log_joint, start=init, optimizer=optimizer)

    def tree_flatten(self) -> tuple[tuple, tuple]:
        function = self.log_joint
        bound = isinstance(function, jax.tree_util.Partial)
        return (function if bound else jax.tree_util.Partial(function),), (self.start, self.optimizer)

    @classmethod
    def tree_unflatten(cls, static: tuple, children: tuple) -> "DiscreteLatent":
        return cls(*children, *static)

    def init(self, key: Array, data: Any, sample_weight: Array) -> Params:
        # The user's function takes no weights, so it gets rows in proportion to them. Equal weights change nothing.
        ends = jnp.cumsum(sample_weight)
        return self.start(key, take(data, jnp.searchsorted(ends, (jnp.arange(len(ends)) + 0.5) / len(ends) * ends[-1])))

    def e_step(self, params: Params, data: Any, sample_weight: Array) -> tuple[tuple[()], Array]:
        """There are no statistics: the M step goes back to the rows."""
        return (), (sample_weight * jax.nn.logsumexp(self._logits(params, data), axis=0)).sum()

    def m_step(self, params: Params, stats: tuple[()]) -> Params:
        raise TypeError("The M step of a DiscreteLatent needs the data. Use jaxem.em_step(model, params, data).")

    def expected_log_joint(self, params: Params, held: Params, data: Any, sample_weight: Array) -> Array:
        q = jax.nn.softmax(self._logits(held, data), axis=0)
        return (sample_weight * q * jnp.where(q > 0, self._logits(params, data), 0)).sum()

    def information(self, params: Params, data: Any, sample_weight: Array) -> Params:
        """Estimates Σ w q (∂ log_joint)² for each parameter. Under random signs, the cross terms average out."""
        logits, pull = jax.vjp(lambda params: self._logits(params, data), params)
        signs = jax.random.rademacher(jax.random.key(0), (_PROBES, *logits.shape), logits.dtype)
        (slopes,) = jax.vmap(pull)(signs * jnp.sqrt(sample_weight * jax.nn.softmax(logits, axis=0)))
        return jax.tree.map(lambda slope: jnp.square(slope).mean(0), slopes)

    def chart(self, params: Params) -> Chart:
        return Chart.identity(params)

    def scores(self, params: Params, rows: Rows, reduce: Callable[[Logits], T]) -> T:
        return rows.map(lambda chunk: reduce(self._logits(params, chunk)), sum(rows.guess_cost(params)))

    def _logits(self, params: Params, data: Any) -> Logits:
        logits = jax.vmap(partial(self.log_joint, params))(data)
        if not isinstance(logits, jax.Array) or logits.ndim != 2:
            shape = jax.tree.map(lambda leaf: leaf.shape[1:], logits)
            raise ValueError(
                f"log_joint must return shape (K,) for one row, an entry for each latent value, not {shape}."
            )
        return logits.T

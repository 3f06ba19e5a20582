"""ln p(X | θ) = L(q, θ) + KL(q ‖ p(Z | X, θ)), for any q."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.compilation import Program
from jaxem.data.checks import check_weights
from jaxem.data.convert import as_arrays, as_floats
from jaxem.data.rows import Rows
from jaxem.engine.model import Params
from jaxem.models.finite import FiniteLatent, from_logits
from jaxem.models.scoring import score
from jaxem.precision import infinite_if_impossible
from jaxem.trees import is_traced

_LOG_JOINT = from_logits(jnp.transpose)


class Decomposition(NamedTuple):
    """Totals over the data, without any prior."""

    log_likelihood: Float[Array, ""]
    lower_bound: Float[Array, ""]
    kl: Float[Array, ""]


def decompose(model: FiniteLatent, params: Params, data: Any, q: Any, sample_weight: Any = None) -> Decomposition:
    """The log-likelihood, the lower bound and the KL divergence between them, each from its own definition.

    Args:
        model: A `Mixture` or a `DiscreteLatent`.
        params: Its parameters.
        data: As for `fit`.
        q: (N, K) Any distribution over each row's latent value.
        sample_weight: (N,) As for `fit`.

    Examples:
        >>> import jaxem
        >>> model = jaxem.Mixture(jaxem.Gaussian("spherical"), 2)
        >>> params = jaxem.MixtureParams([0.5, 0.5], jaxem.GaussianParams([[-1.0], [1.0]], [1.0, 1.0]))
        >>> [round(float(part), 3) for part in jaxem.decompose(model, params, [0.0], [[1.0, 0.0]])]
        [-1.419, -2.112, 0.693]
    """
    if not isinstance(model, FiniteLatent):
        raise TypeError(f"decompose needs a Mixture or a DiscreteLatent, not a {type(model).__name__}.")
    log_joint, q = score(_LOG_JOINT, model, params, data, None, sample_weight), as_floats(q, "q")
    if q.shape != log_joint.shape:
        raise ValueError(f"q must have shape (rows, components), here {log_joint.shape}, not {q.shape}.")
    if not is_traced(q):
        for row in np.flatnonzero((np.min(seen := np.asarray(q), axis=1) < 0) | (abs(seen.sum(1) - 1) > 1e-3))[:1]:
            raise ValueError(f"Each row of q must be zero or more and add up to 1, but row {row} is {seen[row]}.")
    weights = as_arrays(q, sample_weight).weights
    if not is_traced(weights):
        check_weights(weights, allow_all_zero=True)
    return _totals(log_joint, q, weights)


@Program
def _totals(log_joint: Array, q: Array, weights: Array | None) -> Decomposition:
    def sums(chunk: tuple[Array, Array], weights: Array) -> Decomposition:
        log_joint, q = chunk
        log_joint, log_q = infinite_if_impossible(log_joint), jnp.log(jnp.where(q > 0, q, 1))
        log_probs = jax.nn.logsumexp(log_joint, axis=1, keepdims=True)

        def expected(values: Array) -> Array:
            return (weights[:, None] * q * jnp.where((q > 0) & (weights[:, None] > 0), values, 0)).sum()

        log_likelihood = (weights * jnp.where(weights > 0, log_probs[:, 0], 0)).sum()
        return Decomposition(log_likelihood, expected(log_joint - log_q), expected(log_q - (log_joint - log_probs)))

    # One chunk: q is in memory anyway, and an infinite term would turn a compensated sum into NaN.
    return Rows((log_joint, q), weights, chunk_size=len(q)).sum(sums, 1)

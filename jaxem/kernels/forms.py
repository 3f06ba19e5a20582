"""What goes into a kernel and what comes out of it.

Every kernel scores each row under each component (the logits), turns the logits into responsibilities with a
softmax over the components, and adds up moments of the rows, each times r = responsibility × row weight.
"""

from typing import NamedTuple

from jaxtyping import Array, Float


class Polynomial(NamedTuple):
    """The feature form: logit_k(z) = bias_k + linear_k · z + zᵀ quadratic_k z, with moments of z.

    `quadratic` is symmetric (K, D, D), or its diagonal (K, D), or None. A bias of -inf is an absent component.
    """

    bias: Float[Array, " components"]
    linear: Float[Array, "components dims"]
    quadratic: Float[Array, "components *shape"] | None


class Centred(NamedTuple):
    """The centred form: logit_k(x) = bias_k − ½ |whiten_k (x − mean_k)|², with moments of x − mean_k.

    `root` is the Cholesky factor of the covariance and `whiten` its inverse. Both are lower triangular (K, D, D),
    or diagonals (K, D). A bias of -inf is an absent component.
    """

    bias: Float[Array, " components"]
    means: Float[Array, "components dims"]
    whiten: Float[Array, "components *shape"]
    root: Float[Array, "components *shape"]


class Moments(NamedTuple):
    """Sums over rows: of weight × logsumexp(logits), and per component of r, r v and r v vᵀ.

    v is the form's own variable. `second` has the shape of `quadratic` or `whiten`: full, diagonal or None.
    """

    log_likelihood: Float[Array, ""]
    mass: Float[Array, " components"]
    first: Float[Array, "components dims"]
    second: Float[Array, "components *shape"] | None

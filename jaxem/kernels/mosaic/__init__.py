"""The E step as Pallas Mosaic GPU kernels, for Hopper cards. Pallas is imported only when a kernel is traced."""

from jaxtyping import Array, Float

from jaxem.kernels.forms import Centred, Moments, Polynomial
from jaxem.kernels.mosaic.availability import interpreted, obstacle, proven, without_card
from jaxem.kernels.mosaic.plans import plan_for
from jaxem.kernels.mosaic.restarts import sharing_rows

__all__ = ["centred_moments", "feature_moments", "interpreted", "obstacle", "proven", "row_bytes", "without_card"]


def feature_moments(form: Polynomial, z: Float[Array, "rows dims"], weights: Float[Array, " rows"]) -> Moments:
    """The log-likelihood and the moments of z, which is best centred and whitened.

    Under `jax.vmap` over `form`, the restarts share one launch.
    """
    from jaxem.kernels.mosaic import feature_form

    return sharing_rows(feature_form.moments, form, z, weights)


def centred_moments(form: Centred, x: Float[Array, "rows dims"], weights: Float[Array, " rows"]) -> Moments:
    """The log-likelihood and the moments of x − mean_k, for x in any units.

    Under `jax.vmap` over `form`, the restarts share one launch.
    """
    from jaxem.kernels.mosaic import centred_form

    return sharing_rows(centred_form.moments, form, x, weights)


def row_bytes(form: Polynomial | Centred) -> int:
    """The device memory that the intermediates of one restart take for each row."""
    return plan_for(form).row_bytes

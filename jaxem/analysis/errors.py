"""Standard errors from the observed information, which is minus the Hessian of the log-likelihood.

It is taken in the model's chart, so constraints, symmetries and fixed fields need no special care: the directions
that they rule out are those in which the chart does not move.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh
from jaxtyping import Array

from jaxem.data.rows import Rows
from jaxem.engine.carried import find_carried
from jaxem.engine.inputs import accept_params, check_placement, explain, load
from jaxem.engine.model import Model, Params, chart_of, freeze, is_exact, thaw
from jaxem.engine.passes import local_sums, log_prior
from jaxem.engine.setup import set_up
from jaxem.engine.units import natural_units
from jaxem.precision import matmul
from jaxem.trees import inner, is_eager, working_dtype

# The information is a matrix of this size squared, and takes a pass for each column.
_MOST_PARAMETERS = 5000
# Eigenvalues of the information, scaled to a unit diagonal: below the first a direction is not identified,
# and below the second the parameters are not at a maximum.
_FLAT, _SADDLE = 1e-6, -1e-2
# In the test for a saddle, no direction is scaled as if it had less than this share of the largest information.
_FAINT = 1e-3
# At a maximum, a Newton step gains less than this per unit of weight, or less than one for each parameter.
_MOST_GAIN = 1e-2
# The rows whose scores are held together.
_SCORED_ROWS = 1024


class _Derivatives(NamedTuple):
    """Of the objective, along the directions of a basis. `scatter` is Σ g gᵀ of the rows' scores, for a sandwich."""

    slope: Any
    information: Any
    scatter: Any = None


class _Geometry(NamedTuple):
    """The projection onto the directions that move, how the parameters move along each, and in what units.

    Then which parameters are on a boundary, which the M step hands on, and the model's leeway.
    """

    projector: Array
    jacobian: Array
    units: Array
    boundary: Array
    fixed: Array
    leeway: Any


def standard_errors(
    model: Model,
    params: Params,
    data: Any,
    sample_weight: Any = None,
    *,
    sandwich: bool = False,
    mesh: Mesh | None = None,
) -> Params:
    """The standard error of each number in `params`, which must be a maximum. With a prior, it includes that.

    An error is NaN for a parameter on its boundary, such as a probability of 0 or a variance at the floor; the others
    are then conditional on it. It is 0 for a fixed parameter, and infinite for one that the data does not identify.

    Args:
        model: Any model with an exact E step.
        params: The fitted parameters.
        data: As for `fit`.
        sample_weight: As for `fit`. Weights count as rows, but those that average below one are scaled up to that,
            and any prior with them.
        sandwich: Whether to allow for a wrong model, with H⁻¹ (Σ g gᵀ) H⁻¹ from the score g of each row.
        mesh: As for `fit`.

    Examples:
        >>> import jaxem
        >>> params = jaxem.MixtureParams([1.0], jaxem.PoissonParams([[4.0]]))
        >>> errors = jaxem.standard_errors(jaxem.Mixture(jaxem.Poisson(), 1), params, [2, 3, 5, 6])
        >>> errors.components.rates.round(4).tolist()
        [[1.0]]
    """
    if not is_exact(model):
        raise TypeError(f"Standard errors need a likelihood, and a {type(model).__name__} gives only a bound.")
    if not is_eager((model, params, sample_weight)):
        raise TypeError("standard_errors cannot be used inside jit, vmap or grad.")
    dtype = working_dtype()
    # Where components overlap, the information is a small difference of large sums. A TPU has no float64.
    with jax.enable_x64(jax.default_backend() != "tpu"):
        source, parts, example = load(model, data, sample_weight, check_placement(mesh, None, "xla"), ())
        params = jax.tree.map(lambda leaf: np.asarray(leaf, working_dtype()), accept_params(model, params, example))
        if (size := sum(leaf.size for leaf in jax.tree.leaves(params))) > _MOST_PARAMETERS:
            raise ValueError(f"There are {size:,} parameters, and the limit is {_MOST_PARAMETERS:,}. Use bootstrap.")
        source = source.resident()
        setup = set_up(source, freeze(model))
        geometry = source.compute(_geometry, setup.frozen, setup.sample, params, setup.totals.rows)
        projector, jacobian, units, boundary, fixed, leeway = jax.device_get(geometry)
        basis = _free_directions(projector * units / units[:, None], jacobian[boundary | fixed] * units) * units
        of_rows = source.total(_sandwich if sandwich else _plain, setup.frozen, params, basis)
        of_prior = source.compute(_of_prior, setup.frozen, params, basis)
        (scale, weight), of_rows, of_prior = jax.device_get(
            ((setup.totals.scale, setup.totals.weight), of_rows, of_prior)
        )
        # The prior is scaled with the weights, so that the fit is still the maximum.
        slope, information = (scale * (a + b) for a, b in zip(of_rows[:2], of_prior[:2], strict=True))
        scatter = scale * of_rows.scatter if sandwich else None
        if not np.isfinite(information).all():
            explain(model, parts)
            raise ValueError("The log-likelihood has no finite second derivative at these parameters.")
    # A regulariser or a floor holds the fit away from the likelihood's own maximum.
    _check_maximum(slope, information, max(len(basis), (_MOST_GAIN + leeway) * scale * weight))
    moves = np.where(fixed[:, None], 0, jacobian @ basis.T)
    errors = np.where(boundary, np.nan, _errors(moves, information, scatter)).astype(dtype)
    return ravel_pytree(jax.tree.map(lambda leaf: leaf.astype(dtype), params))[1](jnp.asarray(errors))


def _coordinates(model: Any, params: Params) -> tuple[Array, Any, Any]:
    """The chart's origin as a vector, and the maps from such a vector to parameters and back."""
    chart = chart_of(model, params)
    origin, unravel = ravel_pytree(chart.to_free(params))
    admit = getattr(model, "admit", lambda params: params)
    return 0 * origin, lambda free: admit(chart.from_free(unravel(free))), lambda p: ravel_pytree(chart.to_free(p))[0]


def _geometry(frozen: Any, sample: tuple[Any, Array], params: Params, n_rows: Array) -> _Geometry:
    model = thaw(frozen)
    origin, to_params, to_free = _coordinates(model, params)

    def there_and_back(free: Array) -> tuple[Array, Array]:
        return to_free(moved := to_params(free)), ravel_pytree(moved)[0]

    projector, jacobian = jax.jacfwd(there_and_back)(origin)
    marks = model.boundary(params, n_rows) if hasattr(model, "boundary") else jax.tree.map(jnp.isinf, params)
    carried = jax.tree.map(lambda leaf, flag: jnp.full(leaf.shape, flag), params, find_carried(frozen, sample, params))
    boundary, fixed = ravel_pytree(marks)[0], ravel_pytree(carried)[0]
    leeway = model.leeway(params) if hasattr(model, "leeway") else 0.0
    return _Geometry(projector, jacobian, natural_units(frozen, sample, params)[0], boundary, fixed, leeway)


def _free_directions(projector: np.ndarray, pinned: np.ndarray) -> np.ndarray:
    """(directions, coordinates) A basis of the moves that leave the parameters on a boundary where they are."""
    vectors, values, _ = np.linalg.svd(projector)
    basis = np.eye(len(values)) if values.min(initial=1) > 1e-3 else vectors[:, values > 1e-3].T
    lengths = np.linalg.norm(pinned, axis=1, keepdims=True)
    if not lengths.any():
        return basis
    _, values, rest = np.linalg.svd(pinned / np.where(lengths > 0, lengths, 1) @ basis.T)
    return rest[np.count_nonzero(values > 1e-6) :] @ basis


def _along(objective: Callable[[Params], Array], model: Any, params: Params, basis: Array) -> _Derivatives:
    origin, to_params, _ = _coordinates(model, params)
    slope = jax.grad(lambda free: objective(to_params(free)))

    def column(direction: Array) -> tuple[Array, Array]:
        here, change = jax.jvp(slope, (origin,), (direction,))
        return inner(here, direction), change

    slopes, columns = lax.map(column, basis)
    return _Derivatives(slopes, -matmul(columns, basis.T))


def _plain(rows: Rows, frozen: Any, params: Params, basis: Array) -> _Derivatives:
    model, rows = thaw(frozen), replace(rows, differentiated=True)
    return _along(lambda moved: local_sums(model, moved, rows)[1], model, params, basis)


def _of_prior(frozen: Any, params: Params, basis: Array) -> _Derivatives:
    model = thaw(frozen)
    return _along(partial(log_prior, model), model, params, basis)


def _sandwich(rows: Rows, frozen: Any, params: Params, basis: Array) -> _Derivatives:
    model = thaw(frozen)
    origin, to_params, _ = _coordinates(model, params)

    def scatter(chunk: Any, weights: Array) -> Array:
        """The bound is Σ w ln p(x), so its slope in the weights is each row's log density."""

        def log_probs(free: Array) -> Array:
            own = Rows(chunk, weights, differentiated=True)
            return jax.grad(lambda w: local_sums(model, to_params(free), replace(own, weights=w))[1])(weights)

        scores = lax.map(lambda direction: jax.jvp(log_probs, (origin,), (direction,))[1], basis)
        return matmul(scores * weights, scores.T)

    chunks = replace(rows, chunk_size=len(rows) if getattr(model, "sequential", False) else _SCORED_ROWS)
    return _plain(rows, frozen, params, basis)._replace(scatter=chunks.sum(scatter, 1))


def _spectrum(information: np.ndarray, least: float) -> tuple[np.ndarray, ...]:
    """The scale that makes the diagonal one, where it is at least `least`; then the eigenvalues and vectors."""
    scale = 1 / np.sqrt(np.maximum(np.abs(information.diagonal()), least))
    return scale, *np.linalg.eigh(scale[:, None] * (information + information.T) / 2 * scale)


def _check_maximum(slope: np.ndarray, information: np.ndarray, most_gain: float) -> None:
    # Where components coincide, a direction is flat but for rounding. Scaled up, it would look like a saddle.
    scale, values, vectors = _spectrum(information, _FAINT * np.abs(information).max(initial=1e-300))
    gain = 0.5 * np.square(scale * slope @ vectors) @ (1 / np.maximum(values, -_SADDLE))
    if values.min(initial=0) < _SADDLE or gain > most_gain:
        raise ValueError(
            "These parameters are not a maximum of the likelihood of this data. Give the data and weights of the fit, "
            "and fit until it converges. A model or family of your own needs a chart if its parameters are constrained."
        )


def _errors(jacobian: np.ndarray, information: np.ndarray, scatter: np.ndarray | None) -> np.ndarray:
    scale, values, vectors = _spectrum(information, 1e-300)
    known, directions = values > _FLAT, scale[:, None] * vectors
    moves = jacobian @ directions
    if scatter is None:
        variances = np.square(moves[:, known]) @ (1 / values[known])
    else:
        influence = moves[:, known] / values[known] @ directions[:, known].T
        variances = np.maximum((influence @ scatter * influence).sum(1), 0)
    adrift = np.linalg.norm(moves[:, ~known], axis=1) > 1e-2 * np.linalg.norm(moves, axis=1)
    return np.where(adrift, np.inf, np.sqrt(variances))

"""The feature form: R = softmax(φ W + b) and S = φᵀ R, with φ made in registers and never stored."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxem.kernels.forms import Moments, Polynomial
from jaxem.kernels.mosaic import tiles
from jaxem.kernels.mosaic.features import GAIN, coefficients, feature_tile, first_and_second
from jaxem.kernels.mosaic.formats import Format, in_range
from jaxem.kernels.mosaic.plans import ROWS_AT_ONCE, TILE, TILES_AT_ONCE, FeaturePlan, feature_plan, pad
from jaxem.kernels.mosaic.sweeps import Projection, Sum, Summand, project_rows, sum_over_rows, tile_rows
from jaxem.kernels.mosaic.tiles import Ref, Rows, plgpu
from jaxem.trees import ceil_div

# The maximum of a segment whose components are all absent. Subtracting their own -inf would give NaN.
_LOWEST = float(jnp.finfo(jnp.float32).min)


def moments(forms: Polynomial, z: Array, weights: Array) -> Moments:
    """The moments of each restart along the leading axis of `forms`."""
    plan = feature_plan(forms)
    groups, bias = plan.grouped(z), _to_panels(plan, forms.bias[..., None], -jnp.inf)[:, 0]
    matrices = _to_panels(plan, coefficients(plan, forms), 0.0).reshape(plan.panels, plan.tiles, TILE, -1)

    def attempt(format_: Format, weights: Array) -> Moments:
        passes = _one_pass if plan.fused else _two_passes
        log_likelihood, mass, sums = passes(plan, format_, groups, weights, bias, matrices)
        mass = _from_panels(plan, mass).sum(-1)
        return Moments(log_likelihood, mass, *first_and_second(plan, _from_panels(plan, sums)))

    return in_range(attempt, pad(weights, 0, ROWS_AT_ONCE), forms.bias)


def _to_panels(plan: FeaturePlan, a: Array, fill: float) -> Array:
    """(restarts, components, m) → (panels, m, panel_width)."""
    columns = pad(a, 1, plan.segment, fill).reshape(-1, a.shape[-1])
    return pad(columns, 0, plan.panel_width, fill).reshape(plan.panels, plan.panel_width, -1).mT


def _from_panels(plan: FeaturePlan, a: Array) -> Array:
    """(panels, m, panel_width) → (restarts, components, m)."""
    columns = a.mT.reshape(-1, plan.span * plan.segment, a.shape[1])
    return columns[: plan.restarts, : plan.components]


def _softmax(plan: FeaturePlan, products: Array, bias: Array) -> tuple[Array, list[Array], list[Array]]:
    """The softmax within each segment of a panel, and for each segment the maximum and Σ exp(logit − maximum)."""
    pieces, tops, totals = [], [], []
    for logits in tiles.cut(products * GAIN**-2 + bias, plan.segment):
        tops.append(jnp.maximum(logits.max(1), _LOWEST))
        terms = jnp.exp(logits - tiles.spread(tops[-1], plan.segment))
        totals.append(terms.sum(1))
        # A total is at least 1, unless all its terms are 0.
        pieces.append(terms * tiles.spread(1 / jnp.maximum(totals[-1], 1.0), plan.segment))
    return tiles.join(pieces), tops, totals


def _staging(plan: FeaturePlan, format_: Format, feature_tiles: int) -> list[Any]:
    """Shared memory for the responsibilities, and for each tile of features."""
    features = tiles.operand_space(format_, TILE, plan.panel_width)
    return [tiles.operand_space(format_, plan.panel_width), [features] * feature_tiles]


def _weighted_sums(format_: Format, r: Array, weights: Array, r_space: Any, feature_spaces: Any) -> list[Array]:
    """One tile's terms of the mass and of φᵀ R, given staged features."""
    r = r * tiles.spread(weights, r.shape[1])
    tiles.stage(tiles.split(format_, r), r_space)
    plgpu.commit_smem()
    return [r, *(tiles.product_over_rows(format_, features, r_space) for features in feature_spaces)]


def _one_pass(
    plan: FeaturePlan, format_: Format, groups: Array, weights: Array, bias: Array, matrices: Array
) -> tuple[Array, Array, Array]:
    """A job keeps one panel's coefficients in shared memory, and uses each tile of features for both products."""

    def prepare(panel: Array, inputs: Any, scratch: Sequence[Any]) -> Summand:
        groups, weights, bias, parts = inputs
        r_space, feature_spaces, matrix_spaces, arrival = scratch
        for tile, space in enumerate(matrix_spaces):
            for part, ref in zip(parts, space, strict=True):
                plgpu.copy_gmem_to_smem(part.at[tile_rows(panel * plan.tiles + tile)], ref, arrival)
        plgpu.barrier_wait(arrival)
        own_bias = tiles.load_columns(bias.at[panel])

        def terms(rows: Rows, buffers: Any) -> list[Array]:
            fetched, weights = buffers
            products = []
            for tile in range(plan.tiles):
                features = tiles.split(format_, feature_tile(plan, tile, groups, rows, fetched[tile]))
                tiles.stage(features, feature_spaces[tile])
                products.append(tiles.product(format_, features, matrix_spaces[tile]))
            r, tops, totals = _softmax(plan, sum(products[1:], products[0]), own_bias)
            weights = tiles.load(weights)
            likelihoods = [weights * (top + jnp.log(total)) for top, total in zip(tops, totals, strict=True)]
            return _weighted_sums(format_, r, weights, r_space, feature_spaces) + likelihoods

        return Summand(([groups.at[tile] for tile in range(plan.tiles)], weights), terms)

    scratch = [
        *_staging(plan, format_, plan.tiles),
        [tiles.operand_space(format_, plan.panel_width)] * plan.tiles,
        plgpu.Barrier(num_arrivals=plan.tiles * format_.parts),
    ]
    shapes = [Sum((TILE, plan.panel_width))] * (1 + plan.tiles) + [Sum((TILE,))] * plan.segments_per_panel
    inputs = groups, weights, bias, list(format_.split(matrices.reshape(-1, plan.panel_width)))
    mass, *sums = sum_over_rows(prepare, plan.panels, len(weights), inputs, shapes, scratch)
    log_likelihood = jnp.stack(sums[plan.tiles :], axis=1).sum(-1).ravel()[: plan.restarts]
    return log_likelihood, mass, jnp.concatenate(sums[: plan.tiles], axis=1)


def _two_passes(
    plan: FeaturePlan, format_: Format, groups: Array, weights: Array, bias: Array, matrices: Array
) -> tuple[Array, Array, Array]:
    """Stores each segment's own softmax, works out the segment's share of its restart, and then sums."""
    r, *normalisers = _score(plan, format_, groups, bias, matrices)
    tops, totals = (a.reshape(-1, plan.span, len(weights))[: plan.restarts] for a in normalisers)
    top = tops.max(1, keepdims=True)
    shares = totals * jnp.exp(tops - top)
    total = shares.sum(1, keepdims=True)
    log_likelihood = (weights * (top + jnp.log(total))).sum((1, 2))
    panel_weights = weights if plan.span == 1 else weights * shares / total
    return log_likelihood, *_gather(plan, format_, groups, r, panel_weights.reshape(-1, len(weights)))


def _score(plan: FeaturePlan, format_: Format, groups: Array, bias: Array, matrices: Array) -> Sequence[Array]:
    """The results of `_softmax` for every panel and row."""

    def prepare(rows: Rows, inputs: Any, outputs: Sequence[Ref]) -> Projection:
        (groups, bias), (r_out, top_out, total_out) = inputs, outputs

        def operand(_: Array, tile: Array) -> Array:
            return feature_tile(plan, tile, groups, rows)

        def finish(panel: Array, products: Array) -> None:
            r_out[panel, rows], tops, totals = _softmax(plan, products, tiles.load_columns(bias.at[panel]))
            for segment, (top, total) in enumerate(zip(tops, totals, strict=True)):
                top_out[panel, segment, rows], total_out[panel, segment, rows] = top, total

        return Projection(operand, finish)

    rows = groups.shape[1]
    shapes = [(plan.panels, rows, plan.panel_width)] + [(plan.panels, plan.segments_per_panel, rows)] * 2
    return project_rows(prepare, format_, matrices, rows, (groups, bias), shapes)


def _gather(plan: FeaturePlan, format_: Format, groups: Array, r: Array, weights: Array) -> tuple[Array, Array]:
    """The mass and φᵀ R. A job is one panel and a few tiles of features. `weights` has one row, or one per panel."""
    at_once = min(TILES_AT_ONCE, plan.tiles)
    jobs_per_panel = ceil_div(plan.tiles, at_once)

    def prepare(job: Array, inputs: Any, scratch: Sequence[Any]) -> Summand:
        (groups, r, weights), (r_space, feature_spaces) = inputs, scratch
        panel, first_tile = job // jobs_per_panel, job % jobs_per_panel * at_once
        own_tiles = [jnp.minimum(first_tile + i, plan.tiles - 1) for i in range(at_once)]

        def terms(rows: Rows, buffers: Any) -> list[Array]:
            fetched, r, weights = buffers
            for tile, source, space in zip(own_tiles, fetched, feature_spaces, strict=True):
                tiles.stage(tiles.split(format_, feature_tile(plan, tile, groups, rows, source)), space)
            return _weighted_sums(format_, tiles.load(r), tiles.load(weights), r_space, feature_spaces)

        sources = [groups.at[plan.pair(tile)[1]] for tile in own_tiles]
        return Summand((sources, r.at[panel], weights.at[panel % weights.shape[0]]), terms)

    shapes, scratch = [Sum((TILE, plan.panel_width))] * (1 + at_once), _staging(plan, format_, at_once)
    mass, *sums = sum_over_rows(
        prepare, plan.panels * jobs_per_panel, r.shape[1], (groups, r, weights), shapes, scratch
    )
    return mass[::jobs_per_panel], jnp.stack(sums, axis=1).reshape(plan.panels, -1, plan.panel_width)

"""The centred form: one pass for the distances, a softmax in XLA, and one pass for the moments.

Both passes work on v = (x − mean_k) / unit_k, where each column's unit is a power of two near the component's own
standard deviation. So the data's units do not matter, and the change of units is exact.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxem.kernels.forms import Centred, Moments
from jaxem.kernels.mosaic import tiles
from jaxem.kernels.mosaic.formats import Format, binade, in_range
from jaxem.kernels.mosaic.plans import ROWS_AT_ONCE, TILE, CentredPlan, centred_plan, pad
from jaxem.kernels.mosaic.sweeps import Projection, Sum, Summand, launch, project_rows, sum_over_rows, tile_rows
from jaxem.kernels.mosaic.tiles import Ref, Rows, plgpu


def moments(forms: Centred, x: Array, weights: Array) -> Moments:
    """The moments of each restart along the leading axis of `forms`."""
    plan = centred_plan(forms)
    full = plan.kind == "full"
    units = binade(abs(forms.root).max(-1) if full else forms.root)
    groups, means = plan.grouped(x), _pack_vectors(plan, forms.means)
    inputs = groups, means, _pack_vectors(plan, 1 / units)

    def attempt(format_: Format, weights: Array) -> Moments:
        if full:
            parts = _full_distances(plan, format_, inputs, _pack_matrices(plan, forms.whiten * units[..., None, :]))
        else:
            parts = _diagonal_distances(plan, (groups, means, _pack_vectors(plan, forms.whiten)))
        logits = forms.bias[..., None] - 0.5 * _unpack(plan, parts.sum(1))
        top = logits.max(1, keepdims=True)
        terms = jnp.exp(logits - top)
        total = terms.sum(1, keepdims=True)
        r = terms * (weights / total)
        first, second = _sums(plan, format_, inputs, _pack(plan, jnp.sqrt(r), 0.0))
        return Moments((weights * (top + jnp.log(total))).sum((1, 2)), r.sum(-1), first, second)

    scaled = in_range(attempt, pad(weights, 0, ROWS_AT_ONCE), forms.bias, multiplies=full)
    assert scaled.second is not None
    return Moments(
        scaled.log_likelihood + 0 * units.sum((1, 2)),  # A NaN in `root` must show, though no diagonal logit uses it.
        scaled.mass,
        scaled.first * units,
        scaled.second * units[..., None] * units[..., None, :] if full else scaled.second * units * units,
    )


def _pack(plan: CentredPlan, a: Array, fill: float | None = None) -> Array:
    """(restarts, components, ...) → (packs, pack_size, ...)."""
    return pad(a, 1, plan.pack_size, fill).reshape(plan.packs, plan.pack_size, *a.shape[2:])


def _unpack(plan: CentredPlan, a: Array) -> Array:
    """(packs, pack_size, ...) → (restarts, components, ...)."""
    return a.reshape(plan.restarts, -1, *a.shape[2:])[:, : plan.components]


def _pack_vectors(plan: CentredPlan, a: Array) -> Array:
    """(restarts, components, dims) → (packs, groups, 64). A pack has several components or several groups, not both."""
    return pad(_pack(plan, a), 2, plan.group_width).reshape(plan.packs, plan.groups, TILE)


def _unpack_vectors(plan: CentredPlan, a: Array) -> Array:
    return _unpack(plan, a.reshape(plan.packs, plan.pack_size, -1))[..., : plan.dims]


def _pack_matrices(plan: CentredPlan, whiten: Array) -> Array:
    """The tiles of each pack's block-diagonal whitenᵀ: (packs × groups of y, groups of v, 64, 64)."""
    blocks = pad(pad(_pack(plan, whiten), 2, plan.group_width), 3, plan.group_width)
    diagonal = np.eye(plan.pack_size, dtype=bool)[:, None, :, None]
    matrices = jnp.where(diagonal, blocks[:, :, :, None], 0.0).reshape(-1, TILE, plan.groups, TILE)
    return matrices.transpose(0, 2, 3, 1)


def _unpack_matrices(plan: CentredPlan, sums: Array) -> Array:
    """(packs, tiles, 64, 64) → (restarts, components, dims, dims), exactly symmetric."""
    side = plan.groups * TILE
    slots = np.full((plan.groups, TILE, plan.groups, TILE), sums[0].size)
    for tile in range(plan.tiles):
        left, right = plan.pair(tile)
        slots[left, :, right] = np.arange(tile * TILE**2, (tile + 1) * TILE**2).reshape(TILE, TILE)
    square = slots.reshape(side, side)
    columns = np.arange(side).reshape(plan.pack_size, -1)[:, : plan.dims]
    positions = np.minimum(square, square.T)[columns[:, :, None], columns[:, None, :]]
    return _unpack(plan, sums.reshape(plan.packs, -1)[:, positions])


def _load_for_pack(plan: CentredPlan, ref: Ref) -> Array:
    """A group of columns, once for each component of a pack."""
    return tiles.join([tiles.load(ref)] * plan.pack_size)


def _offsets(x: Array, means: Ref, scales: Ref, pack: Array, group: Array) -> Array:
    """(x − mean) × scale. The difference comes first, so that a large common offset cancels exactly."""
    return (x - tiles.load_columns(means.at[pack, group])) * tiles.load_columns(scales.at[pack, group])


def _store_norms(plan: CentredPlan, y: Array, out: Ref, pack: Array, group: Array, rows: Rows) -> None:
    for member, squares in enumerate(tiles.cut(y * y, plan.group_width)):
        out[pack, group, member, rows] = squares.sum(1)


def _full_distances(plan: CentredPlan, format_: Format, inputs: tuple[Array, ...], matrices: Array) -> Array:
    """Each group's part of |y|², where y = whiten (x − mean): (packs, groups, pack_size, rows)."""

    def prepare(rows: Rows, inputs: Any, outputs: Sequence[Ref]) -> Projection:
        groups, means, scales = inputs
        resident = _load_for_pack(plan, groups.at[0, rows]) if plan.groups == 1 else None

        def operand(panel: Array, group: Array) -> Array:
            x = tiles.load(groups.at[group, rows]) if resident is None else resident
            return _offsets(x, means, scales, panel // plan.groups, group)

        def finish(panel: Array, y: Array) -> None:
            _store_norms(plan, y, outputs[0], panel // plan.groups, panel % plan.groups, rows)

        return Projection(operand, finish)

    rows = inputs[0].shape[1]
    return project_rows(prepare, format_, matrices, rows, inputs, [(plan.packs, plan.groups, plan.pack_size, rows)])[0]


def _diagonal_distances(plan: CentredPlan, inputs: tuple[Array, ...]) -> Array:
    """As `_full_distances`, with a diagonal `whiten` for the scales."""

    def body(block: Array, inputs: Any, outputs: Sequence[Ref], _: Any) -> None:
        groups, means, whiten = inputs
        rows, group = tile_rows(block // plan.groups), block % plan.groups
        x = _load_for_pack(plan, groups.at[group, rows])

        def score(pack: Array, _: None) -> None:
            _store_norms(plan, _offsets(x, means, whiten, pack, group), outputs[0], pack, group, rows)

        lax.fori_loop(0, plan.packs, score, None)

    rows = inputs[0].shape[1]
    return launch(body, rows // TILE * plan.groups, inputs, [(plan.packs, plan.groups, plan.pack_size, rows)])[0]


def _sums(plan: CentredPlan, format_: Format, inputs: tuple[Array, ...], roots: Array) -> tuple[Array, Array]:
    """Σ r v and Σ r v vᵀ, from a = √r v. A job is one tile of one pack's second moments."""
    full = plan.kind == "full"
    distinct_sides = 2 if plan.tiles > plan.groups else 1

    def prepare(job: Array, inputs: Any, spaces: Sequence[Any]) -> Summand:
        groups, means, scales, roots = inputs
        pack, sources = job // plan.tiles, plan.pair(job % plan.tiles)[:distinct_sides]

        def terms(_: Rows, buffers: Any) -> list[Array]:
            columns, roots = buffers
            root = tiles.join([tiles.spread(tiles.load(ref), plan.group_width) for ref in roots])
            sides = [
                root * _offsets(_load_for_pack(plan, ref), means, scales, pack, group)
                for ref, group in zip(columns, sources, strict=True)
            ]
            if not full:
                return [root * sides[0], sides[0] * sides[0]]
            for side, space in zip(sides, spaces, strict=True):
                tiles.stage(tiles.split(format_, side), space)
            plgpu.commit_smem()
            return [root * sides[0], tiles.product_over_rows(format_, spaces[0], spaces[-1])]

        members = [roots.at[pack, member] for member in range(plan.pack_size)]
        return Summand(([groups.at[group] for group in sources], members), terms)

    scratch = [tiles.operand_space(format_, TILE)] * distinct_sides if full else []
    shapes = Sum((TILE, TILE), collapsed=True), Sum((TILE, TILE), collapsed=not full)
    sums = sum_over_rows(prepare, plan.packs * plan.tiles, roots.shape[-1], (*inputs, roots), shapes, scratch)
    first, second = (a.reshape(plan.packs, plan.tiles, *a.shape[1:]) for a in sums)
    return _unpack_vectors(plan, first[:, : plan.groups]), (_unpack_matrices if full else _unpack_vectors)(plan, second)

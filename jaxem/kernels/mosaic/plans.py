"""How a problem is cut into tiles. Everything here follows from shapes alone."""

from dataclasses import dataclass
from typing import Literal, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxem.kernels.forms import Centred, Polynomial
from jaxem.trees import ceil_div

# One wgmma multiplies 64 rows, and 64 float32 columns of them take 32 of a thread's 255 registers.
TILE = 64
# A tile in registers can be cut and joined only at multiples of 8 columns.
SLICE = 8
# The fewest 16-bit columns that shared memory can swizzle, as wgmma demands.
NARROWEST_OPERAND = 16
# A block works on two tiles where that halves its reads of the other operand. More would spill registers.
TILES_AT_ONCE = 2
# Rows are padded to a multiple of this.
ROWS_AT_ONCE = TILES_AT_ONCE * TILE
_FLOAT_BYTES = 4

Kind = Literal["linear", "diagonal", "full"]
Index = TypeVar("Index", int, Array)


def _power_of_two(size: int, least: int = SLICE, most: int = TILE) -> int:
    """The first power of two that holds `size`, within limits."""
    return min(max(1 << (size - 1).bit_length(), least), most)


def pad(a: Array, axis: int, multiple: int, fill: float | None = 0.0) -> Array:
    """Extends an axis to a multiple, with `fill`, or with copies of its last entry if that is None."""
    widths = [(0, 0)] * a.ndim
    widths[axis] = (0, -a.shape[axis] % multiple)
    padded = jnp.pad(a, widths, constant_values=fill or 0)
    if fill is not None or padded.shape == a.shape:
        return padded
    # This fuses with its neighbours, where mode="edge" makes a copy.
    real = lax.broadcasted_iota(int, padded.shape, axis) < a.shape[axis]
    return jnp.where(real, padded, lax.index_in_dim(a, -1, axis))


@dataclass(frozen=True)
class Plan:
    """The columns of the data are cut into groups, and each tile of moments comes from one group or from two."""

    kind: Kind
    dims: int
    components: int
    restarts: int

    @property
    def group_width(self) -> int:
        return _power_of_two(self.dims)

    @property
    def groups(self) -> int:
        return ceil_div(self.dims, self.group_width)

    @property
    def tiles(self) -> int:
        return self.groups * (self.groups + 1) // 2 if self.kind == "full" else self.groups

    def pair(self, tile: Index) -> tuple[Index, Index]:
        """The groups behind a tile. Each group is paired with itself, then with the next (cyclically), and so on."""
        if self.tiles == self.groups:
            return tile, tile
        left = tile % self.groups
        return left, (left + tile // self.groups) % self.groups

    def grouped(self, rows: Array) -> Array:
        """(rows, dims) → (groups, padded rows, group_width). Real rows fill the padding, as their logits are finite."""
        padded = pad(pad(rows, 0, ROWS_AT_ONCE, None), 1, self.group_width)
        return padded.reshape(-1, self.groups, self.group_width).swapaxes(0, 1)

    @property
    def _input_floats(self) -> int:
        """For each row: its grouped copy, and its weight both padded and scaled."""
        return self.groups * self.group_width + 2


class FeaturePlan(Plan):
    """A tile holds 64 features. The logits of all restarts lie side by side, and are cut into panels.

    A softmax runs over a segment of a panel. A restart of up to 64 components is one segment, and a larger one
    spans several panels.
    """

    @property
    def group_width(self) -> int:
        return _power_of_two(self.dims, most={"linear": TILE, "diagonal": TILE // 2, "full": SLICE}[self.kind])

    @property
    def segment(self) -> int:
        return _power_of_two(self.components)

    @property
    def span(self) -> int:
        return ceil_div(self.components, self.segment)

    @property
    def panel_width(self) -> int:
        return _power_of_two(self.restarts * self.segment, least=NARROWEST_OPERAND)

    @property
    def segments_per_panel(self) -> int:
        return self.panel_width // self.segment

    @property
    def panels(self) -> int:
        return ceil_div(self.restarts * self.span, self.segments_per_panel)

    @property
    def fused(self) -> bool:
        """Whether one block can hold all the features and components of a restart."""
        return self.tiles <= TILES_AT_ONCE and self.span == 1

    @property
    def name(self) -> str:
        return f"feature/{self.kind}/{'one pass' if self.fused else 'two passes'}"

    @property
    def row_bytes(self) -> int:
        # Between the passes each panel leaves its responsibilities and, for each segment, a maximum, a sum and a share.
        stored = 0 if self.fused else self.panels * (self.panel_width + 3 * self.segments_per_panel)
        return _FLOAT_BYTES * (self._input_floats + stored)


class CentredPlan(Plan):
    """A tile holds 64 columns of x − mean_k. With few dimensions, a pack of components shares it."""

    @property
    def pack_size(self) -> int:
        return TILE // self.group_width

    @property
    def packs(self) -> int:
        """A pack never mixes restarts, because a NaN spreads through it."""
        return self.restarts * ceil_div(self.components, self.pack_size)

    @property
    def name(self) -> str:
        return f"centred/{self.kind}"

    @property
    def row_bytes(self) -> int:
        # Each component has a distance for each group, a logit, and the root of a responsibility.
        return _FLOAT_BYTES * (self._input_floats + self.packs * self.pack_size * (self.groups + 2))


def _measure(bias: Array, vectors: Array, matrices: Array | None) -> tuple[Kind, int, int, int]:
    kind: Kind = "linear" if matrices is None else "diagonal" if matrices.ndim == vectors.ndim else "full"
    return kind, vectors.shape[-1], bias.shape[-1], bias.size // bias.shape[-1]


def feature_plan(form: Polynomial) -> FeaturePlan:
    return FeaturePlan(*_measure(form.bias, form.linear, form.quadratic))


def centred_plan(form: Centred) -> CentredPlan:
    return CentredPlan(*_measure(form.bias, form.means, form.whiten))


def plan_for(form: Polynomial | Centred) -> FeaturePlan | CentredPlan:
    """The plan for a form, which may have a leading axis of restarts."""
    return feature_plan(form) if isinstance(form, Polynomial) else centred_plan(form)

"""The two ways in which a kernel walks over the rows: mapping each row, and summing over them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxem.kernels.mosaic.availability import is_interpreted
from jaxem.kernels.mosaic.formats import Format
from jaxem.kernels.mosaic.plans import ROWS_AT_ONCE, SLICE, TILE, TILES_AT_ONCE
from jaxem.kernels.mosaic.tiles import Ref, Rows, plgpu, product, split, swizzle, zeros

Shape = tuple[int, ...]

# Twelve blocks for each of a card's 132 multiprocessors fill whole waves, whether 2, 3 or 4 fit on each at a time.
# A block's sums take at most 50 KiB, so all of them take under 80 MiB.
_BLOCKS = 12 * 132
# One step's input arrives while the step before it is computed.
_STAGES = 2


def launch(body: Callable[..., None], blocks: int, inputs: Any, outputs: Sequence[Shape], scratch: Any = ()) -> Any:
    """Runs `body(block, inputs, outputs, scratch)` once for each block, and returns the float32 outputs."""
    arrays, structure = jax.tree.flatten(inputs)

    def mosaic_e_step(*refs: Ref) -> None:
        input_refs = jax.tree.unflatten(structure, refs[: len(arrays)])
        body(
            lax.axis_index("block"), input_refs, refs[len(arrays) :][: len(outputs)], refs[len(arrays) + len(outputs) :]
        )

    return plgpu.kernel(
        mosaic_e_step,
        out_type=tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in outputs),
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams() if is_interpreted() else None,
    )(*arrays)


def tile_rows(tile: Array) -> Rows:
    return pl.ds(pl.multiple_of(tile * TILE, TILE), TILE)


class Projection(NamedTuple):
    """What `project_rows` does with one tile of rows."""

    operand: Callable[[Array, Array], Array]  # (panel, step) → a tile.
    finish: Callable[[Array, Array], None]  # Stores what it needs from (panel, the sum of the panel's products).


def project_rows(
    prepare: Callable[[Rows, Any, Sequence[Ref]], Projection],
    format_: Format,
    matrices: Array,
    rows: int,
    inputs: Any,
    outputs: Sequence[Shape],
) -> Sequence[Array]:
    """For each tile of rows and each panel, finishes Σ_step operand(panel, step) @ matrices[panel, step].

    `matrices` is (panels, steps, 64, columns), and `prepare` takes the tile's rows and the input and output references.
    """
    panels, steps, _, columns = matrices.shape

    def body(block: Array, refs: Any, output_refs: Sequence[Ref], _: Any) -> None:
        part_refs, input_refs = refs
        jobs = [prepare(tile_rows(block * TILES_AT_ONCE + i), input_refs, output_refs) for i in range(TILES_AT_ONCE)]

        def start() -> list[Array]:
            return [zeros(TILE, columns) for _ in jobs]

        def advance(index: tuple[Array, Array], *arguments: Any) -> list[Array]:
            (panel, step), (*matrix, sums) = index, arguments
            terms = [product(format_, split(format_, job.operand(panel, step)), matrix) for job in jobs]
            sums = terms if steps == 1 else [a + b for a, b in zip(sums, terms, strict=True)]

            def finish() -> list[Array]:
                for job, total in zip(jobs, sums, strict=True):
                    job.finish(panel, total)
                return start()

            return finish() if steps == 1 else lax.cond(step == steps - 1, finish, lambda: sums)

        transforms = swizzle(columns, format_.dtype)
        spec = plgpu.BlockSpec((TILE, columns), lambda panel, step: (panel * steps + step, 0), transforms=transforms)
        plgpu.emit_pipeline(
            advance,
            grid=(panels, steps),
            in_specs=[spec] * format_.parts,
            max_concurrent_steps=_STAGES,
            init_carry=start(),
        )(*part_refs)

    parts = list(format_.split(matrices.reshape(-1, columns)))
    return launch(body, rows // ROWS_AT_ONCE, (parts, inputs), outputs)


class Sum(NamedTuple):
    """The shape of a running sum, and whether to add up its 64 rows before it is stored."""

    shape: Shape
    collapsed: bool = False

    @property
    def stored_shape(self) -> Shape:
        return self.shape[1:] if self.collapsed else self.shape


class Summand(NamedTuple):
    """What `sum_over_rows` does in one job."""

    streams: Any  # A tree of references of shape (rows,) or (rows, columns).
    terms: Callable[[Rows, Any], Sequence[Array]]  # (rows, those of each stream in shared memory) → a term of each sum.


def sum_over_rows(
    prepare: Callable[[Array, Any, Sequence[Any]], Summand],
    jobs: int,
    rows: int,
    inputs: Any,
    sums: Sequence[Sum],
    scratch: Sequence[Any],
) -> list[Array]:
    """For each job, sums its terms over all tiles of rows. Each result has a leading axis of jobs.

    `prepare` takes the job's index and the input and scratch references. Several blocks share a job, and XLA adds
    their sums in a fixed order. Neighbouring blocks read the same rows, and so find them in the cache.
    """
    tiles = rows // TILE
    shares = max(1, min(_BLOCKS // jobs, tiles // TILES_AT_ONCE))

    def body(block: Array, input_refs: Any, output_refs: Sequence[Ref], scratch_refs: Sequence[Any]) -> None:
        share, job = block // jobs, block % jobs
        summand = prepare(job, input_refs, scratch_refs)
        streams, structure = jax.tree.flatten(summand.streams, is_leaf=lambda node: hasattr(node, "shape"))

        def spec(ref: Ref) -> Any:
            columns = ref.shape[1:]
            transforms = swizzle(columns[0], ref.dtype) if columns > (SLICE,) else ()
            origin = (0,) * len(columns)
            return plgpu.BlockSpec((TILE, *columns), lambda i: (i * shares + share, *origin), transforms=transforms)

        def advance(index: tuple[Array], *arguments: Any) -> list[Array]:
            *buffers, totals = arguments
            terms = summand.terms(tile_rows(index[0] * shares + share), jax.tree.unflatten(structure, buffers))
            totals = [a + b for a, b in zip(totals, terms, strict=True)]
            # Every warp must have done with shared memory before the next copy, or the next step, overwrites it.
            plgpu.commit_smem()
            return totals

        totals = plgpu.emit_pipeline(
            advance,
            grid=((tiles - share + shares - 1) // shares,),
            in_specs=[spec(ref) for ref in streams],
            max_concurrent_steps=_STAGES,
            init_carry=[zeros(*s.shape) for s in sums],
        )(*streams)
        for ref, total, kind in zip(output_refs, totals, sums, strict=True):
            ref[block] = total.sum(0) if kind.collapsed else total

    partial_sums = launch(body, shares * jobs, inputs, [(shares * jobs, *s.stored_shape) for s in sums], scratch)
    return [a.reshape(shares, jobs, *a.shape[1:]).sum(0) for a in partial_sums]

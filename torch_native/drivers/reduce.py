"""The reduction driver: picks a mapping, asks its policy for a tiling, and turns that into launches."""

from __future__ import annotations

from torch_native.drivers.axes import (
    NARROW_LIMIT,
    Axis,
    axis_fields,
    ceil_div,
    divisor,
    last_offset,
    merge,
    stride_bits,
    volume,
)
from torch_native.drivers.columns import rows_abreast, tile_columns
from torch_native.drivers.rows import tile_rows
from torch_native.drivers.tiling import Problem, Tiling
from torch_native.hw_caps import HWCaps
from torch_native.kernels.configs import (
    GATHER,
    MAILBOX_BYTES,
    SECTOR_BYTES,
    VECTOR_BYTES,
    WARP,
    ReduceConfig,
    log2,
    shared_pitch,
)
from torch_native.kernels.programs import reading_partials, writing_partials
from torch_native.plan import Launch, Plan


def is_contiguous_row(problem: Problem) -> bool:
    return len(problem.reduced) == 1 and problem.reduced[0][1] == problem.program.element_bytes


def choose_tiling(problem: Problem, caps: HWCaps) -> Tiling:
    """Threads go along whichever axis is nearest to contiguous."""
    (length, reduced_stride, _), (columns, kept_stride, *_) = problem.reduced[0], problem.kept[0]
    if columns == 1 or (length > 1 and is_contiguous_row(problem)):
        return tile_rows(problem, caps)
    run_is_short = length * reduced_stride < SECTOR_BYTES and 0 < kept_stride < SECTOR_BYTES
    if length <= 1 or not reduced_stride or run_is_short or 0 < kept_stride <= reduced_stride:
        return tile_columns(problem, caps)
    return tile_rows(problem, caps)


def plan_reduction(problem: Problem, caps: HWCaps) -> Plan:
    """The launches that solve a problem."""
    program, invariant = problem.program, problem.count <= 1 or is_contiguous_row(problem)
    first_parameter = 1 + len(program.output_bytes)
    first_scratch = first_parameter + program.parameters
    launches: list[Launch] = []
    scratch: list[int] = []
    source = 0
    while True:
        abreast = rows_abreast(problem)
        widened = _widen(problem, abreast) if abreast > 1 else problem
        tiling = choose_tiling(widened, caps)
        if tiling.chunks == abreast == 1:
            break
        partials = first_scratch + len(scratch)
        scratch.append(volume(widened.kept) * tiling.chunks * program.partial_bytes)
        first, problem = _split(widened, tiling, abreast)
        operands = (source, partials, *range(first_parameter, first_scratch))
        chunk_stride = program.partial_bytes if tiling.rows else scratch[-1] // tiling.chunks
        launches.append(_launch(first, tiling, operands, chunk_stride))
        source = partials
    launches.append(_launch(problem, tiling, (source, *range(1, first_scratch)), 0))
    return Plan(tuple(launches), tuple(scratch), invariant)


def _widen(problem: Problem, abreast: int) -> Problem:
    """Takes so many rows of a dense matrix as one, which leaves as many partials for each column."""
    (columns, *kept_strides), (rows, stride, _) = problem.kept[0], problem.reduced[0]
    return problem._replace(
        kept=((columns * abreast, *kept_strides), *problem.kept[1:]),
        reduced=((rows // abreast, stride * abreast, 0), *problem.reduced[1:]),
    )


def _split(problem: Problem, tiling: Tiling, abreast: int) -> tuple[Problem, Problem]:
    """The problem that writes partials, and the one that reads them. They lie as the input does: in rows or columns."""
    program = problem.program
    size = program.partial_bytes
    stride = size * tiling.chunks if tiling.rows else size
    writing, reading = [], []
    for axis in problem.kept:
        writing.append((axis[0], axis[1], stride))
        reading.append((axis[0], stride, *axis[2:]))
        stride *= axis[0]
    chunks: tuple[Axis, ...] = ((tiling.chunks, size if tiling.rows else stride, 0),)
    if abreast > 1:
        columns = reading[0][0] // abreast
        reading[0], chunks = (columns, *reading[0][1:]), merge([(abreast, columns * size, 0), *chunks])
    kept = merge(reading) or tuple(reading[:1])
    return (
        Problem(writing_partials(program), tuple(writing), *problem[2:4], True, *problem[5:]),
        Problem(reading_partials(program), kept, chunks, 0, problem.outputs_aligned, problem.count, True),
    )


def _launch(problem: Problem, tiling: Tiling, operands: tuple[int, ...], chunk_stride: int) -> Launch:
    program, kept, reduced, _, _, count, partials = problem
    rows, width, shifted, depth, repeat, lanes, across, cluster, chunks, rounds = tiling
    kept_inner, reduced_inner = kept[0][0], reduced[0][0]
    span = last_offset(kept + reduced, 1) + program.element_bytes if count else 0
    reach = chunks * chunk_stride + last_offset(kept, 2)
    if len(program.output_bytes) > 1:
        reach = max(reach, last_offset(kept, 3))

    vector_stores = False
    if rows:
        reduced = _in_vectors(reduced, width, 1)
    else:
        vector_stores = width > 1 and lanes == 1 and not shifted and _outputs_take_vectors(problem, width)
        # A narrow tile that straddled two short runs of the inner axis would share its sectors with another block.
        straddles = lanes > 1 and len(kept) > 1 and kept_inner <= across * width < 2 * kept_inner
        kept = _in_vectors(kept, width, across if straddles and kept_inner * kept[0][1] < SECTOR_BYTES else 1)
    kept_positions = volume(kept)
    tiles = ceil_div(kept_positions, across * repeat)
    wide = max(reach, span, count, kept_positions * width) >= NARROW_LIMIT

    gather = shared_bytes = 0
    if lanes > (WARP if rows else 1):
        gather = max(GATHER, lanes // WARP)
        lines = lanes + cluster if cluster > 1 else lanes
        shared_bytes = MAILBOX_BYTES + lines * shared_pitch(across if rows else across * width, program.field_words)

    # Leaving out the loop makes another kernel. That pays only in problems small enough for the loop to show.
    looped = rounds != 1 or (not rows and lanes > 1 and (width > 1 or chunks > 1))
    config = ReduceConfig(
        program, rows, width, shifted, depth, repeat, gather or 1, looped, cluster > 1, partials, chunk_stride > 0,
        vector_stores, len(kept), len(reduced), wide,
    )  # fmt: skip
    fields = (
        *axis_fields(reduced, wide), *axis_fields(kept, wide),
        log2(lanes), log2(across), kept_positions, volume(reduced), log2(cluster),
        rounds, kept_inner, reduced_inner, span, count, chunk_stride, *divisor(chunks if rows else tiles, wide),
    )  # fmt: skip
    return Launch(config, tiles * chunks * cluster, lanes * across, cluster, shared_bytes, partials, operands, fields)


def _in_vectors(axes: tuple[Axis, ...], width: int, multiple: int) -> tuple[Axis, ...]:
    """Counts the innermost axis in vectors, rounded up to a multiple. Only the input's stride grows with them."""
    inner = axes[0]
    return ((ceil_div(inner[0], width * multiple) * multiple, inner[1] * width, *inner[2:]), *axes[1:])


def _outputs_take_vectors(problem: Problem, width: int) -> bool:
    inner, *outer = problem.kept
    return problem.outputs_aligned and all(
        inner[item] == size and stride_bits(outer, item) % min(VECTOR_BYTES, size * width) == 0
        for item, size in enumerate(problem.program.output_bytes, start=2)
    )

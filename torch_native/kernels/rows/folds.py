"""The fold stage: from the elements that a thread holds to the accumulator of its strip."""

from functools import reduce

from torch_native.ir.configs.rows import Scope
from torch_native.ir.integers import log2
from torch_native.ir.row_programs import Accumulation, Stage
from torch_native.kernels.collectives.algebra import Accumulator, Algebra, Masks
from torch_native.kernels.collectives.merges import warp_merge
from torch_native.kernels.primitives import control, ptx
from torch_native.kernels.primitives.arithmetic import registers
from torch_native.kernels.rows.elements import Elements
from torch_native.kernels.rows.loads import HeldRows, Totals


def fold_stage(held: HeldRows, stage: Stage) -> Totals:
    """The stage's accumulator for each row. Each of its folds is a pass, which may use the results of those before."""
    for fold in stage.folds:
        for row, accumulator in zip(held.rows, _over_strip(held, fold), strict=True):
            row.known.update(zip(fold.fields, accumulator, strict=True))
        if fold is not stage.folds[-1]:
            held.next_pass(after=held.rows[-1][fold.fields[-1]])
    return [[[row[field] for field in stage.merge.fields] for row in held.rows]]


def _over_strip(held: HeldRows, fold: Accumulation) -> list[Accumulator]:
    config = held.config
    algebra = Algebra(fold.program)
    columns = held.thread.columns
    terms = [held.program.steps[field].operands[0] for field in fold.fields]

    def in_vector(elements: Elements, row: int, first: int, masks: Masks | None) -> Accumulator:
        items = ([elements.at(row, at)[term] for term in terms] for at in range(first, first + config.width))
        return algebra.fold_vector(items, held.places[row].left, columns[first], masks)

    def in_thread(masks: Masks | None) -> list[Accumulator]:
        elements = held.elements([row.copy() for row in held.rows])
        folded = []
        for row in range(len(held.rows)):
            vectors = (in_vector(elements, row, first, masks) for first in range(0, len(columns), config.width))
            folded.append(registers(reduce(algebra.combine, vectors)))
        return folded

    is_narrow_tile = not config.along_rows and (config.joined or config.scope is Scope.CLUSTER)
    if config.ragged or config.looped or is_narrow_tile:  # most warps can then branch around a mask for each element
        is_whole = ptx.whole_warp(held.places[-1].left > columns[-1])
        nothing = [registers(algebra.identity) for _ in held.rows]
        folded = control.usually(is_whole, nothing, lambda _: in_thread(None), lambda _: in_thread(Masks.ELEMENTS))
    else:
        folded = in_thread(Masks.VECTORS)
    return warp_merge(algebra, folded, log2(config.strip))

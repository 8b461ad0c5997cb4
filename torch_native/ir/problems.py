"""What ops hand to planning: a program, and the axes of its domain."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from torch_native.ir.axes import Axis
from torch_native.ir.configs.window import Slide
from torch_native.ir.programs import Cast, Function, Program
from torch_native.ir.row_programs import RowProgram


class ReduceProblem(NamedTuple):
    """Its operands are the input, the outputs and the program's parameters. Neither list of axes is empty."""

    program: Program
    kept: tuple[Axis, ...]  # with strides for the input, and then for each output
    reduced: tuple[Axis, ...]  # for the input, and then for the index that the program may take
    misalignment: int  # of the input's address, from 16 bytes
    outputs_aligned: bool
    count: int  # type: ignore[assignment]  # elements behind each output
    partials: bool = False  # the input is what an earlier launch wrote


def one_output(program: Program) -> tuple[Axis, ...]:
    """The kept axes of a problem that reduces everything."""
    return (Axis(1, (0, *program.output_bytes)),)


class RowProblem(NamedTuple):
    """Its operands are the inputs, the outputs and the program's parameters. An axis has a stride for each tensor."""

    program: RowProgram
    rows: tuple[Axis, ...]  # neither list is empty
    columns: tuple[Axis, ...]
    misalignments: tuple[int, ...]  # of each tensor's address, from 16 bytes
    # So many consecutive rows are joined: they share each reduction, as the channels of a group do. 0 if none are.
    joined: int = 0
    # So many consecutive rows are a section, which has sums over rows of its own, as a sample has. 0 for all rows.
    section: int = 0
    # The registers in which a thread holds its part of all inputs that have columns. 0 leaves that to the policy.
    thread_words: int = 0


class ScanProblem(NamedTuple):
    """Its operands are the input, the outputs and the program's parameters. An axis has a stride for each tensor."""

    program: Program
    along: Axis
    kept: tuple[Axis, ...]  # not empty
    misalignments: tuple[int, ...]  # of each tensor's address, from 16 bytes
    reverse: bool = False
    is_exact: bool = False  # however its elements are grouped, it gives the same bits
    in_scratch: bool = False  # the input is what an earlier launch wrote
    partials: bool = False  # and its elements are the totals of chunks

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.along, *self.kept

    @property
    def items(self) -> tuple[int, ...]:
        """The bytes in an element of each tensor."""
        return self.program.element_bytes, *self.program.output_bytes

    @property
    def is_contiguous_row(self) -> bool:
        return self.along.extent > 1 and self.along.source == self.program.element_bytes


class SelectProblem(NamedTuple):
    """Its operands are the input, the values and their indices. An axis has a stride for each."""

    program: Program  # makes a key of each element and its index, and the outputs of a key
    peak: Program  # reduces elements to one that has the largest key
    along: Axis  # with the extent that it has in the input
    kept: tuple[Axis, ...]  # not empty
    misalignment: int  # of the input's address, from 16 bytes
    count: int  # type: ignore[assignment]  # its extent in the outputs
    of_peaks: bool = False  # the input is what an earlier launch wrote


GROUPING = 1  # its position among the operands of a `SegmentProblem`


class Grouping(Enum):
    """What says which elements are a segment."""

    OFFSETS = auto()
    LENGTHS = auto()
    INDEX = auto()  # the segment of each element


class SegmentProblem(NamedTuple):
    """Its operands are the input, the grouping, a base if it has one, the outputs and the program's parameters.

    An axis has a stride for each tensor. Along a kept axis with none for the grouping, all have the same segments.
    """

    program: Program
    grouping: Grouping
    along: Axis  # the elements
    segments: Axis
    kept: tuple[Axis, ...]
    items: tuple[int, ...]  # the bytes in an element of each tensor
    misalignments: tuple[int, ...]  # of each tensor's address, from 16 bytes
    row: int  # the elements in the dims after the reduced one
    in_place: bool = False  # the base is the output
    skipped: int = -1  # an index whose elements belong to no segment

    @property
    def has_base(self) -> bool:
        return self.program.project.reads("base")


class WindowDim(NamedTuple):
    """One of the two dims that windows lie in."""

    along: Axis  # with the extent that it has in the output
    length: int  # its extent in the inputs
    dilation: int
    taps: int  # the most in a window
    slide: Slide | None  # if the windows are small, and repeat after a few outputs


class WindowProblem(NamedTuple):
    """Its operands are the inputs, the outputs and the parameters. An axis has a stride for each tensor."""

    program: Program
    spans: tuple[Function, ...]  # for each dim: from an output's coordinate to the start and the end of its window
    parameters: int  # the program's own, and then those that the spans read
    dims: tuple[WindowDim, ...]  # the height and the width
    planes: tuple[Axis, Axis]  # the inner and the outer
    saved_bytes: int  # in an element of a second input, if there is one
    misalignments: tuple[int, ...]  # of each tensor's address, from 16 bytes

    @property
    def items(self) -> tuple[int, ...]:
        """The bytes in an element of each tensor."""
        saved = [self.saved_bytes] if self.saved_bytes else []
        return self.program.element_bytes, *saved, *self.program.output_bytes

    @property
    def target(self) -> int:
        """The position of the first output."""
        return 2 if self.saved_bytes else 1


Problem = ReduceProblem | RowProblem | ScanProblem | SelectProblem | SegmentProblem  # those that foretell kernels


class Copy(NamedTuple):
    """One strided copy. A stride of the source is negative along a reversed axis, and 0 along a broadcast one."""

    source: int | None  # its position among the call's operands, or None for the problem's constant
    cast: Cast | None
    axes: tuple[Axis, ...]  # not empty, and in the order of the target's strides
    misalignment: int = 0  # of the source's address, from 16 bytes
    source_offset: int = 0  # from that address to the first element
    target_offset: int = 0


class CopyProblem(NamedTuple):
    """Copies into one target."""

    copies: tuple[Copy, ...]
    target: int  # its position among the call's operands
    item: int  # bytes in an element of the target
    misalignment: int
    rows: int = 1  # how many times the copies take turns in the target's memory
    constant: tuple[int, ...] = ()  # the positions of two words, which are a vector full of one value

    def source_item(self, copy: Copy) -> int:
        return copy.cast.source_bytes if copy.cast else self.item

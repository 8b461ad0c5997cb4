"""The one parameter of every kernel: how the host passes it, and how a thread reads it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from cutlass import Int32, Int64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

from torch_native.kernels import ptx
from torch_native.kernels.configs import MAX_REGISTERS, MAX_THREADS, Divisor, Header
from torch_native.kernels.ptx import Register

Record = TypeVar("Record", bound=NamedTuple)


class Block:
    """A block of 64-bit words passed by value. Nothing is uploaded, so a launch can be captured in a graph."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    def __extract_mlir_values__(self) -> list[ir.Value]:
        return [self.value]

    def __new_from_mlir_values__(self, values: list[ir.Value]) -> "Block":
        return Block(values[0])

    def read(self, kind: Any, offset: int, displacement: Register | None = None) -> Register:
        """The integer at a byte offset, to which a run-time displacement may be added."""
        if displacement is None:
            word = Int64(llvm.extractvalue(Int64.mlir_type, self.value, [offset // 8]))
            return kind(word >> (offset % 8 * 8))
        # The compiler would index the block by copying it to local memory. PTX can address it where it is, by
        # name; the unused operand stops the parameter from being dropped.
        kernel = ir.StringAttr(ir.BlockArgument(self.value).owner.owner.attributes["sym_name"]).value
        (start,) = ptx.emit(f"mov.u64 $0, {kernel}_param_0;", [Int64], self.read(Int64, 0), pure=True)
        address = start + ptx.unsigned64(displacement)
        return ptx.emit(f"ld.param.b{kind.width} $0, [$1+{offset}];", [kind], address, pure=True)[0]


class Axes(NamedTuple):
    """A flat position's way to offsets. Both lists are innermost first, and the outermost axis has no divisor."""

    strides: list[list[Register]]
    extents: list[Divisor]

    def coordinates(self, position: Register) -> list[Register]:
        found = []
        for extent in self.extents:
            position, coordinate = divide(position, extent)
            found.append(coordinate)
        return [*found, position]

    def offset(self, coordinates: Sequence[Register], which: int) -> Register:
        """The offset of these coordinates by each axis's stride number `which`."""
        return sum(coordinate * strides[which] for coordinate, strides in zip(coordinates, self.strides, strict=True))


def divide(value: Register, divisor: Divisor) -> tuple[Register, Register]:
    high = ptx.instruction(f"mul.hi.u{type(value).width}", type(value), value, divisor.multiplier)
    quotient = ptx.instruction(f"shr.u{type(value).width}", type(value), high + value, Int32(divisor.shift))
    return quotient, value - quotient * divisor.value


class Reader:
    """Reads the records of a block in order, 64 bits at a time. A displacement must be a multiple of that."""

    def __init__(self, block: Block, kind: Any, offset: int, displacement: Register | None = None) -> None:
        self.block, self.kind, self.offset, self.displacement = block, kind, offset, displacement

    def fields(self, count: int) -> list[Register]:
        size, first = self.kind.width // 8, self.offset
        self.offset += count * size
        places = range(first, self.offset, size)
        return [self.kind(self.block.read(Int64, at & -8, self.displacement) >> (at % 8 * 8)) for at in places]

    def record(self, kind: type[Record]) -> Record:
        return kind._make(self.fields(len(kind._fields)))

    def axes(self, rank: int, strides: int) -> Axes:
        axes = Axes([self.fields(strides)], [])
        for _ in range(rank - 1):
            axes.extents.append(self.record(Divisor))
            axes.strides.append(self.fields(strides))
        return axes


class Kernel:
    """A subclass supplies `run`, the device code. The host function takes the address of a `Header` and a block."""

    def __init__(self, parameter_bytes: int, clustered: bool = False, registers: int = MAX_REGISTERS) -> None:
        self.words, self.clustered = -(-parameter_bytes // 8), clustered
        self.thread_bound = MAX_THREADS * MAX_REGISTERS // registers & -128  # the DSL's way to bound registers

    @cute.jit
    def __call__(self, address: Int64, stream):  # type: ignore[no-untyped-def]
        self._launch(address, stream)

    def _launch(self, address: Register, stream: Any) -> None:
        def read(kind: ir.Type, word: int) -> ir.Value:
            return llvm.load(kind, llvm.inttoptr(llvm.PointerType.get(), (address + 8 * word).ir_value()))

        header = Header(*(Int32(Int64(read(Int64.mlir_type, word))) for word in range(len(Header._fields))))
        block = Block(read(ir.Type.parse(f"!llvm.array<{self.words} x i64>"), len(header)))
        self.entry(block).launch(
            grid=[header.grid // header.layers, header.layers, 1],
            block=[header.block, 1, 1],
            cluster=[header.cluster, 1, 1] if self.clustered else None,
            smem=header.shared_bytes,
            use_pdl=header.dependent,
            max_number_threads=[self.thread_bound, 1, 1],
            min_blocks_per_mp=1,  # or the assembler saves registers by waiting for one load before it issues the next
            stream=stream,
        )

    @cute.kernel
    def entry(self, block):  # type: ignore[no-untyped-def]
        self.run(block)

    def run(self, block: Block) -> None:
        raise NotImplementedError

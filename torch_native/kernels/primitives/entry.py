"""How a kernel is entered: its bounds, and the parameter block that its threads read."""

from cutlass import Int32, Int64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

from torch_native.ir.limits import MAX_REGISTERS, MAX_THREADS
from torch_native.ir.schema import WORD_BYTES, Fields, Integer, Schema, TablePlace
from torch_native.kernels.primitives import ptx
from torch_native.kernels.primitives.ptx import Register

_INTEGERS = {4: Int32, 8: Int64}


class ParameterBlock:
    """A kernel's one parameter: 64-bit words passed by value. Nothing is uploaded, so a graph can capture a launch."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    def __extract_mlir_values__(self) -> list[ir.Value]:
        return [self.value]

    def __new_from_mlir_values__(self, values: list[ir.Value]) -> "ParameterBlock":
        return ParameterBlock(values[0])

    def fetch(self, offset: int, size: int) -> Register:
        word = Int64(llvm.extractvalue(Int64.mlir_type, self.value, [offset // WORD_BYTES]))
        return _INTEGERS[size](word >> (offset % WORD_BYTES * 8))

    def entry(self, table: TablePlace, number: Register | None, skip: int = 0) -> Register | Fields:
        """Entry `number + skip` of a table. The number is known at run time, or None for 0."""
        if number is None:
            return table.at(skip)
        displacement = number * table.entry.size

        def fetch(offset: int, size: int) -> Register:
            if isinstance(table.entry, Integer):
                return self._load(offset, size, displacement)
            word = self._load(offset & -WORD_BYTES, WORD_BYTES, displacement)  # one load serves two fields
            return _INTEGERS[size](word >> (offset % WORD_BYTES * 8))

        return table._replace(fetch=fetch).at(skip)

    def search(self, starts: TablePlace, candidates: int, key: Register) -> Register | None:
        """The number of the last entry that starts at or before `key`. It splits four ways at a time."""
        number = None
        while candidates > 1:
            step = max(1, candidates // 4)
            found = [self.entry(starts, number, skip) for skip in range(step, candidates, step)]
            # Signs instead of comparisons, which the assembler would not leave to the warp's uniform unit.
            later = sum(Int32(key - start >> (type(key).width - 1)) for start in found)
            number = (len(found) + later) * step + (0 if number is None else number)
            candidates = step
        return number

    def _load(self, offset: int, size: int, displacement: Register) -> Register:
        # The compiler would index the block by copying it to local memory. PTX can address it where it is, by
        # name; the unused operand stops the parameter from being dropped.
        kernel = ir.StringAttr(ir.BlockArgument(self.value).owner.owner.attributes["sym_name"]).value
        (start,) = ptx.emit(f"mov.u64 $0, {kernel}_param_0;", [Int64], self.fetch(0, WORD_BYTES), pure=True)
        address = start + ptx.unsigned64(displacement)
        return ptx.emit(f"ld.param.b{8 * size} $0, [$1+{offset}];", [_INTEGERS[size]], address, pure=True)[0]


def parameters_of(arguments: Fields) -> list[Register]:
    """The words of a program's run-time scalars."""
    return [half for parameter in arguments.parameters for half in parameter]


class Kernel:
    """A subclass supplies `run`, the device code. The host function never runs: the DSL needs one to compile."""

    def __init__(self, schema: Schema, registers: int = MAX_REGISTERS) -> None:
        self.schema = schema
        self.thread_bound = MAX_THREADS * MAX_REGISTERS // registers & -128  # the DSL's way to bound registers

    @cute.jit
    def __call__(self, unknown: Int64):  # type: ignore[no-untyped-def]
        self._launch(unknown)

    def _launch(self, unknown: Register) -> None:
        """Nothing about the launch is a constant, which the compiler could build into the kernel."""
        words = ir.Type.parse(f"!llvm.array<{self.schema.size // WORD_BYTES} x i64>")
        block = llvm.load(words, llvm.inttoptr(llvm.PointerType.get(), unknown.ir_value()))
        size = Int32(unknown)
        self.entry(ParameterBlock(block)).launch(
            grid=[size, size, 1],
            block=[size, 1, 1],
            smem=size,
            max_number_threads=[self.thread_bound, 1, 1],
            min_blocks_per_mp=1,  # or the assembler saves registers by waiting for one load before it issues the next
        )

    @cute.kernel
    def entry(self, block):  # type: ignore[no-untyped-def]
        self.run(block)

    def run(self, block: ParameterBlock) -> None:
        raise NotImplementedError

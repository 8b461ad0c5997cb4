"""Single PTX instructions, and the integer helpers that go with them."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Float64, Int16, Int32, Int64
from cutlass._mlir.dialects import arith, llvm

Register = Any  # a DSL scalar
Words = list[Register]

_CONSTRAINTS = {Boolean: "b", Int16: "h", Int32: "r", Int64: "l", Float32: "f", Float64: "d"}


def emit(text: str, results: Sequence[type[Register]], *operands: Register, pure: bool = False) -> list[Register]:
    """Inlines PTX in which $0, $1, ... are the results and then the operands. Impure ones keep their order."""
    constraints = ["=" + _CONSTRAINTS[kind] for kind in results] + [_CONSTRAINTS[type(x)] for x in operands]
    types = [kind.mlir_type for kind in results]
    packed = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    values = [operand.ir_value() for operand in operands]
    clobbers = [] if pure else ["~{memory}"]
    result = llvm.inline_asm(packed, values, text, ",".join(constraints + clobbers), has_side_effects=not pure)
    if len(results) == 1:
        return [results[0](result)]
    return [kind(llvm.extractvalue(types[position], result, [position])) for position, kind in enumerate(results)]


def instruction(opcode: str, result: type, *operands: Register) -> Register:
    """An instruction with one result and no side effect."""
    names = ", ".join(f"${position}" for position in range(1 + len(operands)))
    return emit(f"{opcode} {names};", [result], *operands, pure=True)[0]


def select(condition: Register, if_true: Register, if_false: Register) -> Register:
    return type(if_true)(arith.select(condition.ir_value(), if_true.ir_value(), type(if_true)(if_false).ir_value()))


def smaller(a: Register, b: Register) -> Register:
    return type(a)(arith.minsi(a.ir_value(), type(a)(b).ir_value()))


def larger(a: Register, b: Register) -> Register:
    return type(a)(arith.maxsi(a.ir_value(), type(a)(b).ir_value()))


def unsigned64(value: Register) -> Register:
    """Widens a value that is not negative. Unlike a sign extension, this costs no instruction."""
    return value if isinstance(value, Int64) else Int64(arith.extui(Int64.mlir_type, value.ir_value()))


def bits_of(value: Register) -> Register:
    """Of a float32."""
    return Int32(arith.bitcast(Int32.mlir_type, value.ir_value()))


def float_of(bits: Register) -> Register:
    return Float32(arith.bitcast(Float32.mlir_type, bits.ir_value()))


def low_word(value: Register) -> Register:
    """The low 32 bits of a number of any type."""
    bits = Int64 if type(value).width == 64 else Int32
    return Int32(bits(arith.bitcast(bits.mlir_type, value.ir_value())))


def computed_now(value: Register) -> Register:
    """The same value. The compiler may not put off computing it until it is used."""
    return emit(f"mov.b{type(value).width} $0, $1;", [type(value)], value)[0]


def grid_y() -> Register:
    """The block's y index, in a form that the assembler cannot tell is the same in all threads.

    It loads parameters that a warp-uniform index selects one cache line after another, and others all at once.
    Adding the thread's own y index, which is always 0, gets the faster way.
    """
    block, thread = (emit(f"mov.u32 $0, %{name}.y;", [Int32], pure=True)[0] for name in ("ctaid", "tid"))
    return block + thread


def shuffle_xor(word: Register, distance: int) -> Register:
    return emit(f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;", [Int32], word)[0]


def shuffle_from(word: Register, lane: Register) -> Register:
    return emit("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", [Int32], word, lane)[0]


def shuffled_integer(value: Register, lane: Register) -> Register:
    """`shuffle_from`, for one word or two."""
    low = shuffle_from(Int32(value), lane)
    if isinstance(value, Int32):
        return low
    return unsigned64(low) | (unsigned64(shuffle_from(Int32(value >> 32), lane)) << 32)


def lane() -> Register:
    """This thread's number in its warp."""
    return emit("mov.u32 $0, %tid.x;", [Int32], pure=True)[0] & 31


def whole_warp(condition: Register) -> Register:
    """Whether the condition holds in every thread of the warp, all of which must ask."""
    return emit("vote.sync.all.pred $0, $1, -1;", [Boolean], condition)[0]


def ballot(condition: Register) -> Register:
    """A bit for each thread of the warp, all of which must ask."""
    return emit("vote.sync.ballot.b32 $0, $1, -1;", [Int32], condition)[0]


def count_ones(word: Register) -> Register:
    return instruction("popc.b32", Int32, word)


def place_of_one(word: Register, earlier: Register) -> Register:
    """Of the set bit that has so many below it, or -1 if there is none."""
    return instruction("fns.b32", Int32, word, Int32(0), earlier + 1)


def block_barrier() -> None:
    emit("bar.sync 0;", [])


def cluster_arrive() -> None:
    """Orders no memory: a release here would flush to L2 and cost as much as a second launch."""
    emit("barrier.cluster.arrive.relaxed;", [])


def cluster_wait() -> None:
    emit("barrier.cluster.wait;", [])


def open_mbarrier(mbarrier: Register) -> None:
    emit("mbarrier.init.shared::cta.b64 [$0], 1;", [], mbarrier)
    emit("fence.mbarrier_init.release.cluster;", [])


def expect_bytes(mbarrier: Register, count: Register) -> None:
    """The mbarrier's present phase completes once `memory.send` has delivered so many."""
    emit("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", [], mbarrier, count)


def mbarrier_is_complete(mbarrier: Register, phase: Register | int = 0) -> Register:
    text = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 $0, [$1], $2;"
    return emit(text, [Boolean], mbarrier, Int32(phase & 1))[0]


def in_block(shared_address: Register, rank: Register) -> Register:
    """The same place in the shared memory of one of the cluster's blocks."""
    return instruction("mapa.shared::cluster.u32", Int32, shared_address, rank)


def prefetch(address: Register, only_if: Register) -> None:
    emit("@$1 prefetch.global.L2 [$0];", [], address, only_if)


def fail_assertion(only_if: Register, message: str) -> None:
    """Stops the device as CUDA's `assert` does. The DSL's own ends in a trap, which torch reports with no cause."""
    texts = {"message": message, "file": "torch_native", "function": "kernel"}
    parameters = ".param .b64 message, .param .b64 file, .param .b32 line, .param .b64 function, .param .b64 width"
    lines = [f".extern .func __assertfail({parameters}) .noreturn;", ".reg .b64 message, file, function;"]
    for name, text in texts.items():
        lines.append(f".global .b8 {name}_text[] = {{{', '.join(map(str, text.encode()))}, 0}};")
        lines.append(f"@$0 cvta.global.u64 {name}, {name}_text;")
    lines.append("@$0 call __assertfail, (message, file, 0, function, 1);")
    emit(f"{{ {' '.join(lines)} }}", [], only_if)


def allow_next_launch() -> None:
    emit("griddepcontrol.launch_dependents;", [])


def wait_for_previous_launch() -> None:
    emit("griddepcontrol.wait;", [])

"""The interpreter as a checker, and against the GPU."""

import random
import re
import struct
import unittest

import torch

import torch_native
from tests.support import DTYPES, FLOATS, GpuTest, bits, meta
from torch_native import KernelFault, interpreter
from torch_native.runtime import library

KERNEL = """
.extern .shared .align 16 .b8 shared[];
.visible .entry faulty(
    .param .align 8 .b8 block[24]
)
{
    .reg .pred %p<2>;
    .reg .b32 %r<8>;
    .reg .b64 %rd<8>;
    mov.u32 %r1, %tid.x;
    shl.b32 %r2, %r1, 2;
    ld.param.b64 %rd1, [block];
    ld.param.b64 %rd2, [block+8];
    ld.param.b64 %rd3, [block+16];
    mad.wide.u32 %rd1, %r1, 4, %rd1;
    mad.wide.u32 %rd2, %r1, 8, %rd2;
    setp.lt.u32 %p1, %r1, 40;
BODY
    ret;
}
"""


def run(body, dependent=False):
    """64 threads. %rd1 points to a thread's input, %rd2 to its output, %rd3 to scratch, and %r2 to its shared word."""
    source, target, scratch = (
        torch.arange(64, dtype=torch.int32),
        torch.zeros(128, dtype=torch.int32)[::2],
        torch.empty(64),
    )
    parameter = struct.pack("3Q", source.data_ptr(), target.data_ptr(), scratch.data_ptr())
    memory = interpreter.GlobalMemory.of([source], [target], [scratch])
    code = interpreter.parse(KERNEL.replace("BODY", body.replace("; ", ";\n").replace(": ", ":\n")))
    interpreter.run(code, "faulty", interpreter.Grid(1, 64, shared_bytes=256, dependent=dependent), parameter, memory)
    memory.check_outputs_written()
    return target.tolist()


class Checker(unittest.TestCase):
    def assert_fault(self, body, message, thread, opcode):
        pattern = rf"{message}.*\n  in faulty, block 0, thread {thread}\n  PTX line \d+: .*{opcode}"
        self.assertRaisesRegex(KernelFault, pattern, run, body)

    def test_read_outside_an_input(self):
        self.assert_fault("ld.global.u32 %r3, [%rd1+4];", "read outside an input's storage", 63, "ld.global")
        self.assert_fault("ld.global.u32 %r3, [%rd1+-4];", "read outside an input's storage", 0, "ld.global")

    def test_write_outside_an_output(self):
        self.assert_fault("st.global.u32 [%rd2+4], %r1;", "write outside an output", 0, "st.global")
        self.assert_fault("st.global.u32 [%rd1], %r1;", "write outside an output", 0, "st.global")

    def test_misaligned_access(self):
        self.assert_fault("ld.global.v2.b32 {%r3, %r4}, [%rd1];", "misaligned access of 8 bytes", 1, "ld.global.v2")

    def test_read_of_memory_that_nothing_wrote(self):
        self.assert_fault("ld.global.u32 %r3, [%rd3];", "scratch memory that nothing wrote", 0, "ld.global")
        body = "@%p1 st.shared.u32 [%r2], %r1; bar.sync 0; ld.shared.u32 %r3, [%r2];"
        self.assert_fault(body, "shared memory that nothing wrote", 40, "ld.shared")

    def test_missing_barrier(self):
        body = "st.shared.u32 [%r2], %r1; xor.b32 %r2, %r2, 128; BARRIER "
        body += "ld.shared.u32 %r3, [%r2]; st.global.u32 [%rd2], %r3;"
        self.assert_fault(body.replace("BARRIER ", ""), "no barrier between", 0, "ld.shared")
        self.assertEqual(run(body.replace("BARRIER", "bar.sync 0;")), [thread ^ 32 for thread in range(64)])

    def test_barrier_that_cannot_complete(self):
        self.assert_fault("@%p1 bar.sync 0;", "barrier cannot complete", 0, "bar.sync")
        self.assert_fault("@%p1 shfl.sync.bfly.b32 %r3, %r1, 1, 31, -1;", "barrier cannot complete", 32, "shfl")

    def test_a_dependent_launch_waits_before_it_reads_scratch_or_ends(self):
        store = "st.global.u32 [%rd2], %r1;"
        self.assertRaisesRegex(KernelFault, "before the wait", run, "ld.global.u32 %r3, [%rd3];", dependent=True)
        self.assertRaisesRegex(
            KernelFault, "without waiting", run, f"{store} @%p1 griddepcontrol.wait;", dependent=True
        )
        self.assertEqual(run(f"{store} griddepcontrol.wait;", dependent=True), list(range(64)))

    def test_output_left_unwritten(self):
        self.assertRaisesRegex(KernelFault, "no thread wrote byte 320", run, "@%p1 st.global.u32 [%rd2], %r1;")

    def test_unknown_instruction_or_modifier_is_named(self):
        self.assertRaisesRegex(KernelFault, "does not know tanh.approx.f32", run, "tanh.approx.f32 %r3, %r1;")
        self.assertRaisesRegex(KernelFault, "does not know add.rz.f32", run, "add.rz.f32 %r3, %r1, %r1;")

    def test_threads_diverge_and_meet_again(self):
        body = (
            "mov.b32 %r3, 0; @%p1 bra $LATE; $JOIN: shfl.sync.bfly.b32 %r4, %r3, 8, 31, -1; "
            "st.global.u32 [%rd2], %r4; ret; "
            "$LATE: add.s32 %r3, %r3, 1; setp.lt.u32 %p0, %r3, %r1; @%p0 bra $LATE; bra.uni $JOIN;"
        )
        self.assertEqual(run(body), [max(1, thread ^ 8) if thread ^ 8 < 40 else 0 for thread in range(64)])


class Mutations(unittest.TestCase):
    """Removing a safeguard from the real kernel's PTX must not go unnoticed."""

    def run_with(self, pattern, replacement):
        x = torch.randint(1, 9, (2, 8191)).bfloat16()
        (launch,) = torch_native.explain("sum", meta(2, 8191), 1, dtype=torch.float32).plan.launches
        ptx, changes = re.subn(pattern, replacement, library.artifact(launch.config, "sm_90a").ptx)
        self.assertGreater(changes, 0)
        out = torch.empty(2)
        parameter = struct.pack("2Q", x.data_ptr(), out.data_ptr()) + launch.parameter[16:]
        grid = interpreter.Grid(launch.grid, launch.block, launch.cluster, launch.shared_bytes)
        interpreter.run(interpreter.parse(ptx), "mutant", grid, parameter, interpreter.GlobalMemory.of([x], [out], []))
        return torch.equal(out, x.float().sum(1))

    def test_unchanged(self):
        self.assertTrue(self.run_with("ret;", "ret;"))

    def test_without_the_barrier(self):
        self.assertRaisesRegex(KernelFault, "no barrier", self.run_with, r"bar.sync 0;", "")

    def test_without_the_tail_mask(self):
        self.assertFalse(self.run_with(r"vote.sync.all.pred\s+(%p\d+).*;", r"mov.pred \1, 1;"))

    def test_without_the_shuffle(self):
        self.assertFalse(self.run_with(r"shfl.sync.bfly.b32\s+(%r\d+).*;", r"mov.b32 \1, 0;"))


class AgainstTheGpu(GpuTest):
    def test_random_problems_have_the_same_bits(self):
        generator = random.Random(0)
        for number in range(220):
            name = generator.choice(["sum"] * 4 + ["mean", "var_mean", "vector_norm", "argmax", "aminmax", "cat"])
            dtype = generator.choice(DTYPES if name in ("sum", "cat") and number % 2 else FLOATS[:3])
            size, share = 2 ** generator.uniform(3, 19), generator.random()
            shape, offset = (round(size**share) + 1, round(size ** (1 - share)) + 1), generator.choice([0, 1])
            dim = generator.choice([0, 1] if name == "cat" else [0, 1, None])
            storage = self.random(shape[0] * shape[1] + offset, dtype=dtype)
            if dtype in FLOATS[:3] and number % 10 == 0:
                storage[-1], storage[0] = float("nan"), float("inf")
            results = []
            for x in (storage[offset:].view(shape), storage.cpu()[offset:].view(shape)):
                with torch_native.interpret():
                    result = getattr(torch_native, name)([x, x] if name == "cat" else x, dim=dim)
                results.append([bits(each) for each in ([result] if torch.is_tensor(result) else result)])
            with self.subTest(name, dtype=dtype, shape=shape, dim=dim):
                torch.testing.assert_close(*results, rtol=0, atol=0)

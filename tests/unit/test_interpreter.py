"""The interpreter as a checker, on PTX that is written out here."""

import struct
import unittest

import torch

from torch_native import KernelFault, interpreter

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

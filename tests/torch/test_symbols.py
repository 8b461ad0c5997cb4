"""Any arithmetic on symbols, as C++ evaluates it, against Python's on plain numbers."""

import math
import operator
import random
import struct
import unittest

import torch

from torch_native.dispatch.call import Call
from torch_native.dispatch.replay import Entry, Way
from torch_native.hw_caps import H100
from torch_native.ir import symbols
from torch_native.ir.plan import Plan
from torch_native.runtime.devices import INTERPRETER
from torch_native.runtime.executable import Allocation, Executable

CONSTANTS = (0, 1, -1, 2, 3, 8, -8, 12, 1 << 31, 1 << 40, (1 << 62) + 1)
STEPS = (
    *(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, symbols.gcd, min, max),
    lambda a, b: a // (abs(b) or 1),
    lambda a, b: a // (b or 1),
    lambda a, b: a % (b or 1),
    lambda a, b: a << b % 70,
    lambda a, b: a >> b % 70,
    lambda a, b: a.bit_length() - b,
    lambda a, b: -a if a == b else a + 1,
    lambda a, b: a if a <= b else b + 1,
    lambda a, b: a if 0.3 * a - 1 >= b / 7 else 5,
    lambda a, b: (a < 2.5) + 2 * (a <= -2.5) + 4 * (b > 7.0) + 8 * (b >= 2.5) + 16 * (a != 3) + 32 * (a > 8),
    lambda a, b: b if a / 4 == b else 6,
    lambda a, b: symbols.float_bits(1.5 - a / (b or 1), 4),
    lambda a, b: [a, b, 7][a % 3],
    lambda a, b: {0: a}.get(b % 4, b),
    lambda a, b: math.gcd(a % 4, 6) + b,
    lambda a, b: len(f"{a % 12}") + b,
)


def random_function(generator):
    program = [(generator.choice(STEPS), generator.random(), generator.random()) for _ in range(4)]
    constant = generator.choice(CONSTANTS)

    def function(*values):
        values = [constant, *values]
        for step, left, right in program:
            values.append(step(values[int(left * len(values))], values[-1 - int(right**2 * len(values))]))
        return values[-1]

    return function


def as_strides(number):
    """The strides of an empty tensor can show any number."""
    return tuple([number >> shift & 0xFFFFFFFF for shift in (0, 32)])


class Arithmetic(unittest.TestCase):
    def test_random_functions(self):
        generator = random.Random(0)
        decided = []

        def decide(args, kwargs):
            number, *values = args
            if not symbols.current.get():
                decided.append(args)
            allocation = Allocation((0, 0), as_strides(functions[number](*values)), torch.uint8)
            return Call(Executable(Plan(()), INTERPRETER, H100, [allocation]), [])

        functions = [random_function(generator) for _ in range(200)]
        for number, function in enumerate(functions):
            entry = Entry("test", Way.DIRECT, decide, reference=None).compiled
            for _ in range(60):
                values = [generator.randint(-9, 9) * generator.choice((1, 1, 1, 1000003, 1 << 55)) for _ in range(2)]
                self.assertEqual(entry((number, *values), {}).stride(), as_strides(function(*values)), (number, values))
        self.assertLess(len(decided), 200 * 60 // 2)

    def test_a_symbol_that_outlives_its_trace_is_a_constant(self):
        with symbols.tracing([6]) as trace:
            kept = trace.sizes[0] * 7
        self.assertEqual((type(kept + 1), kept + 1, len(trace.steps)), (int, 43, 0))
        self.assertEqual(struct.pack("b", kept), b"*")

"""From the PTX text of one kernel to a list of instructions."""

from __future__ import annotations

import re
from typing import NamedTuple

from torch_native.errors import KernelFault
from torch_native.interpreter.instructions import CONTROL, TYPES, VALUES

_STATEMENT = re.compile(r"(?:@(?P<guard>!?%\w+)\s+)?(?P<opcode>[a-z][\w.:]*)\s*(?P<operands>.*?)\s*;")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_ASSERTION = re.compile(r"\{ .* message_text\[\] = \{(?P<message>[^}]*), 0\};.* @(?P<guard>%\w+) call __assertfail.*")
_DECLARATION = re.compile(r"\.reg\s+\.(\w+)\s+(%[a-z]+)<\d+>;")


class Instruction(NamedTuple):
    name: str  # the opcode without its types and vector size
    types: tuple[str, ...]
    operands: tuple[str, ...]
    guard: str | None
    line: int
    text: str


class Code(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]
    registers: dict[str, str]  # the type of the registers with each prefix
    symbols: frozenset[str]  # the parameter and shared memory, each at address 0 of its space


def parse(ptx: str) -> Code:
    symbols = re.findall(r"\.(?:param|extern \.shared) .* (\w+)\[\d*\]", ptx)
    code = Code([], {}, {}, frozenset(symbols))
    lines = [line.split("//")[0].strip() for line in ptx.splitlines()]
    first = lines.index("{") + 1
    for number, text in enumerate(lines[first:], start=first + 1):
        if text.startswith((".file", ".section")):  # debug information follows the kernel
            break
        if text in ("", "}") or text.startswith((".pragma", ".loc\t", ".loc ")):
            continue
        if text.endswith(":"):
            code.labels[text[:-1]] = len(code.instructions)
        elif declaration := _DECLARATION.fullmatch(text):
            code.registers[declaration[2]] = declaration[1]
        elif assertion := _ASSERTION.fullmatch(text):
            message = bytes(map(int, assertion["message"].split(","))).decode()
            code.instructions.append(Instruction("assert", (), (message,), assertion["guard"], number, "assert"))
        elif statement := _STATEMENT.fullmatch(text):
            code.instructions.append(_instruction(statement, number, " ".join(text.split())))
        else:
            raise KernelFault(f"the interpreter cannot read PTX line {number}: {text}")
    return code


def _instruction(statement: re.Match[str], line: int, text: str) -> Instruction:
    parts = statement["opcode"].split(".")
    name = ".".join(part for part in parts if part not in TYPES and part not in ("v2", "v4"))
    if name not in VALUES and name not in CONTROL:
        raise KernelFault(f"the interpreter does not know {statement['opcode']}, at PTX line {line}: {text}")
    types = tuple(part for part in parts if part in TYPES)
    return Instruction(name, types, tuple(_OPERAND.findall(statement["operands"])), statement["guard"], line, text)

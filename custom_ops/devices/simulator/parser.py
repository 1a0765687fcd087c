"""Read the text of a PTX module that holds one kernel."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxopt.custom_ops.devices.simulator.values import SimulationError

SPECIAL_REGISTERS = (
    "%tid.x",
    "%ntid.x",
    "%ctaid.x",
    "%nctaid.x",
    "%laneid",
    "%warpid",
    "%dynamic_smem_size",
)

_IGNORED = re.compile(r"//.*|\.(?:loc|file)\s.*")
_KERNEL = re.compile(r"\.entry\s+(\w+)\s*\(([^)]*)\)([^{]*)\{(.*)\}\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*\.param\s+\.[bsuf](8|16|32|64)\s[^\[]*?(\w+)\s*")
_SHARED = re.compile(r"\.extern\s+\.shared[^;]*?(\w+)\[\]")
_STATEMENT = re.compile(r"[\s{}]*(?:([$\w]+):(?!:)|(?:@(\S+)\s+)?([^\s;]+)([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_NAME = re.compile(r"[^\s,{}\[\]+!]+")
_LITERAL = re.compile(r"-?(0[xX][0-9a-fA-F]+|0|[1-9]\d*)U?|0[fd][0-9a-fA-F]+|-?\d+\.\d*")


class Address(NamedTuple):
    """An operand in brackets."""

    base: str
    offset: int


Operand = Any  # a name or a literal, an `Address`, or a list of names; the opcode says which


class Instruction(NamedTuple):
    """One statement, such as `@%p1 st.global.b32 [%rd1], %r2`."""

    guard: str | None
    opcode: str  # with its modifiers
    operands: list[Operand]
    text: str  # of the operands

    def __str__(self) -> str:
        return " ".join([self.opcode, *self.text.split()])[:120]

    def names(self) -> list[str]:
        """Return the registers, literals and symbols that it mentions, in order."""
        return _NAME.findall(f"{self.text} {self.guard}" if self.guard else self.text)


@dataclass(frozen=True)
class Module:
    """A kernel's signature and statements."""

    entry: str
    parameters: dict[str, int]  # the bytes of each
    threads: int | None  # of a block, where the kernel insists
    cluster: int  # blocks that run together
    shared_symbols: list[str]  # which name the start of shared memory
    instructions: list[Instruction]
    labels: dict[str, int]
    declared: set[str]  # the names of registers

    def knows(self, name: str) -> bool:
        """Whether an operand means anything."""
        return (
            name in self.declared
            or name in self.labels
            or name in self.parameters
            or name in (*SPECIAL_REGISTERS, *self.shared_symbols, "_")
            or bool(_LITERAL.fullmatch(name))
        )


def parse(code: bytes) -> Module:
    """Read a module, or say why it is not one."""
    text = _IGNORED.sub("", code.rstrip(b"\0").decode("latin-1"))
    if not text.lstrip().startswith(".version") or "\0" in text:
        raise SimulationError("a kernel's code is not PTX")
    text = text.partition(".section")[0]  # what follows is for debuggers
    kernel = _KERNEL.fullmatch(text, max(text.find(".entry"), 0))
    if not kernel or text.count("{") != text.count("}"):
        raise SimulationError("a kernel's PTX is cut short, or holds no kernel")
    entry, signature, directives, body = kernel.groups()
    threads = re.search(r"\.reqntid\s+(\d+)", directives)
    cluster = re.search(r"\.reqnctapercluster\s+(\d+)", directives)
    module = Module(
        entry=entry,
        parameters=dict(_parameter(part) for part in signature.split(",") if part.strip()),
        threads=int(threads[1]) if threads else None,
        cluster=int(cluster[1]) if cluster else 1,
        shared_symbols=_SHARED.findall(text, 0, kernel.start()),
        instructions=[],
        labels={},
        declared=set(),
    )
    _read_body(module, body)
    return module


def _parameter(text: str) -> tuple[str, int]:
    if not (match := _PARAMETER.fullmatch(text)):
        raise SimulationError(f"the simulator does not know the parameter `{text.strip():.80}`")
    return match[2], int(match[1]) // 8


def _read_body(module: Module, body: str) -> None:
    position = 0
    while statement := _STATEMENT.match(body, position):
        position = statement.end()
        label, guard, opcode, text = statement.groups()
        if label:
            if label in module.labels:
                raise SimulationError(f"{module.entry} defines the label {label} twice")
            module.labels[label] = len(module.instructions)
        elif opcode == ".reg":
            module.declared.update(_declared(text))
        elif opcode not in (".pragma", ".local"):  # any use of local memory is still refused
            operands = [_operand(operand) for operand in _OPERAND.findall(text)]
            module.instructions.append(Instruction(guard, opcode, operands, text))
    if rest := body[position:].strip("{} \t\r\n"):
        raise SimulationError(f"{module.entry} holds something that is not PTX: {rest!r:.80}")
    module.instructions.append(Instruction(None, "ret", [], ""))


def _declared(text: str) -> list[str]:
    """Return the names in `.b32 a, b`, or in `.b32 %r<3>`, which stands for %r0 to %r2."""
    if numbered := re.search(r"(\S+)<(\d{1,6})>", text):
        return [f"{numbered[1]}{number}" for number in range(int(numbered[2]))]
    return _NAME.findall(text)[1:]


def _operand(text: str) -> Operand:
    if text[0] == "{":
        return _NAME.findall(text)
    if text[0] != "[":
        return text
    base, _, offset = text[1:-1].partition("+")
    try:
        return Address(base.strip(), int(offset or "0", 0))
    except ValueError:
        raise SimulationError(f"the simulator does not know the address `{text:.80}`") from None

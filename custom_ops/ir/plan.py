"""The plan: plain data that says how to run one region. `docs/plan-format.md` is its manual.

A field of type `Size` is an index into `Plan.sizes`, whose values follow from the input shapes.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from onnxopt.errors import InvalidInputError
from onnxopt.support import records

if TYPE_CHECKING:  # the compiling processes read plans, and start faster without NumPy
    import numpy as np
    import numpy.typing as npt

    Bytes = npt.NDArray[np.uint8]

DOMAIN = "ai.onnxopt"
VERSION = 3
KERNEL_REVISION = 4
"""Raise this whenever a kernel's parameters or an instruction's meaning change.

A plan's own code runs for ever. Today's source runs only a plan of today's revision.
"""
DAMAGED = "the plan is damaged; optimize the original model again"

Size = int
SizeOperator = Literal["const", "dim", "add", "mul", "floordiv", "min", "max"]
BufferKind = Literal["input", "output", "constant", "scratch", "fault"]
Instruction = tuple[str | int, ...]


@dataclass(frozen=True)
class Port:
    """An input or output of the region: a dense row-major tensor."""

    position: int  # among the inputs, or the outputs, of the region's node
    name: str
    dtype: int  # an onnx.TensorProto.DataType
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class Check:
    """A condition on the input shapes: a run fails with `message` where `size` is negative."""

    size: Size
    message: str


@dataclass(frozen=True)
class Span:
    """Bytes within the uint8 initializer at `position` among the node's inputs."""

    position: int
    offset: int
    length: int

    def read(self, blobs: Mapping[int, Bytes]) -> Bytes:
        """Return the bytes, given the node's initializers by position."""
        return blobs[self.position][self.offset : self.offset + self.length]


@dataclass(frozen=True)
class Buffer:
    """Device memory. `index` is into `inputs`, `outputs`, `constants`, `scratch` or `faults`."""

    kind: BufferKind
    index: int


@dataclass(frozen=True)
class Parameter:
    """A run-time parameter of a kernel. Those with no name form the epilogue's tuple."""

    name: str
    type: str  # as Triton writes it: "*i8", "i32", "fp32"
    aligned: bool  # every argument is a multiple of 16


@dataclass(frozen=True)
class Kernel:
    """All that is needed to compile or interpret a kernel."""

    name: str = field(metadata=records.stored_as("producer"))
    parameters: tuple[Parameter, ...]
    constants: tuple[tuple[str, int | tuple[int, ...] | None], ...]
    epilogue: tuple[Instruction, ...]
    warps: int
    pipelining: int = field(metadata=records.stored_as("stages"))  # Triton's num_stages
    functions: tuple[tuple[str, tuple[Instruction, ...]], ...] = ()  # others than the epilogue
    max_registers: int | None = None  # for each thread: Triton's maxnreg

    @property
    def programs(self) -> dict[str, tuple[Instruction, ...]]:
        """Each generated function's instructions, by the kernel's parameter for it."""
        return {**dict(self.functions), "EPILOGUE": self.epilogue}


@dataclass(frozen=True)
class Binary:
    """One kernel, compiled."""

    code: Span
    entry: str
    threads: int
    shared_bytes: int
    null_pointers: int  # parameters that the compiler added after the kernel's own
    waits: bool = False  # safe for dependent launch: it runs `griddepcontrol.wait` itself
    ptx: Span | None = None  # what a cubin was assembled from, compressed with zlib

    def read_ptx(self, blobs: Mapping[int, Bytes]) -> bytes:
        """Return the kernel's PTX, in a target that `has_ptx`."""
        if self.ptx is None:
            return self.code.read(blobs).tobytes()
        try:
            return zlib.decompress(self.ptx.read(blobs).tobytes())
        except zlib.error as error:
            raise InvalidInputError(DAMAGED) from error


@dataclass(frozen=True)
class Target:
    """Every kernel of the plan, in order, as cubins ("sm_90") or as PTX ("compute_80")."""

    arch: str
    binaries: tuple[Binary, ...]

    @property
    def has_ptx(self) -> bool:
        """Whether its code is PTX, or comes with the PTX that it was assembled from."""
        return self.arch.startswith("compute_") or all(binary.ptx for binary in self.binaries)


@dataclass(frozen=True)
class Argument:
    """A pointer `value` (a Size) bytes into `buffer`, an integer (a Size), or a float's bits."""

    type: Literal["pointer", "i32", "i64", "f32"]
    value: int
    buffer: int = 0


@dataclass(frozen=True)
class Launch:
    """One kernel launch on a 1-D grid. A launch of no blocks is skipped.

    A step's launches with the same positive `variant` are one way to compute it. The input's size
    picks one way and gives the others no blocks, but any of them is right at any size.
    """

    kernel: int
    blocks: Size
    rows: Size  # what the kernel's BLOCK_ROWS tiles, so that the interpreter can use larger tiles
    arguments: tuple[Argument, ...]
    variant: int = 0
    full_blocks: Size | None = None  # the blocks that it takes where its variant runs
    bytes_moved: Size | None = None  # its own share of its step's
    operations: Size | None = None


@dataclass(frozen=True)
class Placement:
    """Where a tensor's elements are. The offset and strides count elements."""

    buffer: int
    dtype: int
    offset: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    flipped: bool  # uint8 kept as int8, that is with 128 subtracted


@dataclass(frozen=True)
class SideOutput:
    """A tensor of the original that a step stores beside its output.

    A step lists them in the order in which it computes them, and each may follow from those before.
    """

    name: str
    placement: Placement


@dataclass(frozen=True)
class Step:
    """One fused operator. `output` is empty for a tensor that the original model does not have."""

    kind: str
    nodes: tuple[str, ...]  # labels of its source nodes
    inputs: tuple[str, ...]  # the original's tensors from which `output` follows
    output: str
    placement: Placement
    launches: tuple[Launch, ...]
    operations: Size
    bytes_moved: Size
    side_outputs: tuple[SideOutput, ...] = ()
    open_softmax: bool = False  # its results depend on a quantized softmax of dynamic length


@dataclass(frozen=True)
class Plan:
    """How to run one region."""

    version: int
    fingerprint: str  # of the body, its weights, the code, the packed weights and the rest of this
    sizes: tuple[tuple[SizeOperator, int, int], ...]
    checks: tuple[Check, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: tuple[Span, ...]
    scratch: tuple[Size, ...]
    faults: tuple[str, ...]
    buffers: tuple[Buffer, ...]
    kernels: tuple[Kernel, ...]
    targets: tuple[Target, ...]
    steps: tuple[Step, ...]
    kernel_revision: int
    zeroed: tuple[int, ...] = ()  # the pieces of scratch that start each run as zeros
    grows: bool = False  # it extends a KV cache, so each run has a new shape and gets no CUDA graph

    def to_bytes(self) -> bytes:
        """Return the plan as it is stored in a model."""
        return json.dumps(records.to_json(self), separators=(",", ":")).encode()

    def values(self, shapes: Sequence[Sequence[int]]) -> list[int]:
        """Return the value of every size for inputs of these shapes."""
        values: list[int] = []
        for operator, a, b in self.sizes:
            if operator == "const":
                values.append(a)
            elif operator == "dim":
                values.append(shapes[a][b])
            else:
                values.append(apply_size_operator(operator, values[a], values[b]))
        return values

    def evaluate(self, shapes: Sequence[Sequence[int]]) -> list[int]:
        """Like `values`, once the shapes have passed the plan's checks."""
        for port, shape in zip(self.inputs, shapes, strict=True):
            if len(shape) != len(port.shape):
                raise InvalidInputError(
                    f"input {port.name!r} has rank {len(shape)}, expected {len(port.shape)}"
                )
        values = self.values(shapes)
        for port, shape in zip(self.inputs, shapes, strict=True):
            expected = [values[size] for size in port.shape]
            if list(shape) != expected:
                raise InvalidInputError(
                    f"input {port.name!r} has shape {list(shape)}, expected {expected}"
                )
        for check in self.checks:
            if values[check.size] < 0:
                raise InvalidInputError(check.message)
        return values


def apply_size_operator(operator: str, a: int, b: int) -> int:
    """Combine two sizes. Division by zero gives zero, which is what empty tensors need."""
    if operator == "floordiv":
        return a // b if b else 0
    return {"add": a + b, "mul": a * b, "min": min(a, b), "max": max(a, b)}[operator]

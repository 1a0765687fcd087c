"""Fused operators: one producer, or none, and the elementwise stages that follow it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import ClassVar, Literal

from onnxopt.custom_ops.ir.expressions import Expr, Load
from onnxopt.custom_ops.ir.sizes import Dim, Shape
from onnxopt.custom_ops.ir.tensor import Array, Tensor


@dataclass(frozen=True)
class Window:
    """How a convolution or a pool slides over each spatial axis."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads_before: Shape
    pads_after: Shape


POINT = Window((1,), (1,), (1,), (0,), (0,))


@dataclass(frozen=True, eq=False)
class Producer:
    """What a kernel computes before its epilogue."""

    kind: ClassVar[str]


@dataclass(frozen=True, eq=False)
class Convolution(Producer):
    """The int32 sums of `(x - input_zero) * (weights - weight_zero)`, plus `bias`."""

    kind = "conv"
    weights: Array  # output channels, input channels of a group, then the kernel
    weight_zero: Array  # for each output channel
    input_zero: Array  # for each input channel
    bias: Array
    window: Window
    groups: int
    input_dilations: tuple[int, ...]  # gaps between input pixels: a transposed convolution's stride


@dataclass(frozen=True, eq=False)
class MatrixProduct(Producer):
    """A pointwise convolution whose channels are the last axis."""

    kind = "matmul"
    convolution: Convolution


@dataclass(frozen=True, eq=False)
class Pool(Producer):
    """The maximum of each window, or the float32 sum, in order, of `(x - zero_point) * scale`.

    The sum leaves the scale out in runs where `unscaled` is 1.
    """

    kind = "pool"
    mode: Literal["max", "sum"]
    window: Window
    scale: float = 1.0
    zero_point: int = 0
    unscaled: Dim = 0


@dataclass(frozen=True, eq=False)
class Sum(Producer):
    """The sum over `axes`, which the output keeps: int32 for bytes, float32 for floats."""

    kind = "sum"
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Softmax(Producer):
    """Softmax along `axis`.

    For bytes, a term is the entry of `exponentials` at its distance below the maximum, and the
    result is `term * gain / sum`, with the terms summed in order.
    """

    kind = "softmax"
    axis: int
    exponentials: Array | None = None
    gain: float = 1.0


@dataclass(frozen=True, eq=False)
class Movement(Producer):
    """Moves elements and computes nothing. It takes no epilogue, and seldom needs a launch."""


@dataclass(frozen=True, eq=False)
class Reshape(Movement):
    """The same elements in the same order, in the output's shape."""

    kind = "reshape"


@dataclass(frozen=True, eq=False)
class Transpose(Movement):
    """Axis `i` of the output is axis `permutation[i]` of the input."""

    kind = "transpose"
    permutation: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Slice(Movement):
    """Element `i` of each axis is element `start + i * step` of the input's."""

    kind = "slice"
    starts: Shape
    steps: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Expand(Movement):
    """The input, broadcast to the output's shape."""

    kind = "expand"


@dataclass(frozen=True, eq=False)
class Concat(Movement):
    """The inputs, one after another along `axis`."""

    kind = "concat"
    axis: int


@dataclass(frozen=True, order=True)
class SourceNode:
    """A node of the original model."""

    position: int
    label: str
    op_type: str


@dataclass(frozen=True)
class Conversion:
    """What a stage is that only quantizes or dequantizes `source`, with one scale."""

    source: Tensor
    scale: float
    zero_point: int


@dataclass(frozen=True)
class Stage:
    """One tensor of an epilogue. Later stages load it, though only the last reaches memory."""

    output: Tensor
    expression: Expr
    conversion: Conversion | None = None
    exact: bool = False  # given the same operands, it has the stock runtime's bits

    @functools.cached_property
    def loads(self) -> list[Load]:
        """The loads of the expression."""
        return [expr for expr in self.expression.walk() if isinstance(expr, Load)]


@dataclass(frozen=True)
class Requirement:
    """A condition on the input shapes, which holds where `slack` is zero or more."""

    slack: Dim
    message: str


@dataclass(frozen=True, eq=False)
class FusedOp:
    """One kernel's worth of work. `inputs` are the producer's; the stages load their own."""

    producer: Producer | None
    inputs: tuple[Tensor, ...]
    stages: tuple[Stage, ...]
    requirements: tuple[Requirement, ...] = ()
    shape_sources: tuple[Tensor, ...] = ()  # tensors whose shape alone its source nodes read
    role: Literal["quantize", "dequantize", "copy", "twin", "other"] = "other"
    nodes: tuple[SourceNode, ...] = ()  # those whose work it does

    @property
    def output(self) -> Tensor:
        """The tensor that this operator writes."""
        return self.stages[-1].output

    @property
    def kind(self) -> str:
        """What reports call this operator."""
        return self.producer.kind if self.producer else "elementwise"

    @property
    def reads(self) -> list[Tensor]:
        """The tensors, constants apart, that this operator reads from memory."""
        made = {stage.output for stage in self.stages}
        loaded = [load.tensor for stage in self.stages for load in stage.loads]
        tensors = dict.fromkeys([*self.inputs, *loaded])
        return [tensor for tensor in tensors if tensor not in made and tensor.data is None]


@dataclass(frozen=True)
class Region:
    """Operators, in order, that run on the GPU as one unit."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    ops: tuple[FusedOp, ...]
    requirements: tuple[Requirement, ...]

"""What a case needs to know of an operator: its parameters, its graph, and how it shrinks."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from onnxopt.workloads.building.graph import Graph, Operand
from onnxopt.workloads.building.schemas import USUAL_OPSET, Schema
from onnxopt.workloads.case import Attribute, Call, Fill

# By parameter: an Operand for each tensor and an Attribute for the rest. What is absent has no key.
Arguments = Mapping[str, Any]
Tensors = Mapping[str, Operand | None]  # a node's inputs, in order
# Two further keys, which come from the outputs that a case declares.
OUTPUT_COUNT, OUTPUT_DTYPE = "outputs.count", "outputs.dtype"

Kind = Literal[
    "input",  # a tensor that is fed to the model
    "operand",  # the same, or a number
    "constant",  # a tensor in the model
    "setting",  # the same, or numbers
    "number",
    "numbers",
    "integer",
    "integers",
    "flag",
    "word",
    "words",
    "dtype",
]


@dataclass(frozen=True)
class Parameter:
    """An input or an attribute."""

    name: str
    kind: Kind
    required: bool = True
    default: Attribute | None = None
    dtype: str = "float32"  # of a tensor that names none
    fill: Fill | None = None  # of a tensor that has none
    least: int = 0
    words: tuple[str, ...] = ()  # with none, any word will do
    type_name: str = ""  # parameters that share one have the same type
    is_sizes: bool = False  # it holds sizes, axes or indices, in whatever integers a case names

    @property
    def is_fed(self) -> bool:
        return self.kind in ("input", "operand")

    @property
    def takes_tensor(self) -> bool:
        return self.is_fed or self.kind in ("constant", "setting")

    @property
    def takes_attribute(self) -> bool:
        return self.kind not in ("input", "constant")

    def fill_for(self, dtype: str) -> Fill | None:
        """Return `fill` unless it is meant for floats and the tensor is not, or the reverse."""
        return self.fill if ("float" in dtype) == ("float" in self.dtype) else None


@dataclass(frozen=True)
class Axis:
    """Axes of a call's inputs that can shrink together, down to `least`."""

    members: tuple[tuple[str, int], ...]
    least: int
    multiple: int = 1  # of which every size that it takes is one


@dataclass(frozen=True)
class Family:
    """What related operators of ONNX's or ORT's need beyond their schemas."""

    fed: Collection[str]  # the inputs that a model would get at run time
    # Given a node's type, inputs and attributes, it checks them, completes the attributes, and
    # chooses valid data for the inputs that have none.
    prepare: Callable[[Graph, str, Tensors, dict[str, Any]], None]
    axes: Callable[[Call], list[Axis]]
    operations: Callable[[Tensors, Operand], int] = lambda tensors, result: 0


@dataclass(frozen=True)
class Operator:
    """`axes` lists what may be cut down where there is no GPU, the batch first."""

    parameters: tuple[Parameter, ...]
    build: Callable[[Graph, Arguments], Operand]
    axes: Callable[[Call], list[Axis]]
    is_int8_form: bool = False  # it stands for a float operator of PyTorch's
    reads_quantized: bool = False  # in a chain, it takes the integers of the link before
    member: Callable[[str], Parameter] | None = None  # of a last input that takes many tensors
    schema: Schema | None = None  # PyTorch's operators have none

    @property
    def opsets(self) -> tuple[int, ...]:
        return self.schema.opsets if self.schema else (USUAL_OPSET,)

    @property
    def inputs(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.takes_tensor]

    @property
    def attrs(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.takes_attribute]

    def inputs_of(self, call: Call) -> list[Parameter]:
        """Return `inputs`, then the further tensors that `call` gives to the last of them."""
        names = {parameter.name for parameter in self.inputs}
        further = [name for name in call.inputs if name not in names]
        return [*self.inputs, *map(self.member, further)] if self.member else self.inputs

    def missing(self, call: Call) -> list[Parameter]:
        """Return the required tensors that `call` does not give."""
        given = call.inputs.keys() | call.attrs.keys()
        return [p for p in self.inputs if p.required and p.name not in given]

    def left_open(self, call: Call) -> list[Parameter]:
        """Return the inputs that could take the result of the link before `call`."""
        last = self.inputs[-1]
        takes_more = self.member is not None and last.name not in call.inputs
        return [*self.missing(call), last] if takes_more else self.missing(call)


def broadcast_axes(call: Call) -> list[Axis]:
    """Return the axes of an elementwise call. None shrinks to 1, which would broadcast."""
    rank = max((len(tensor.shape) for tensor in call.inputs.values()), default=0)
    axes = [
        tuple(
            (name, axis)
            for name, tensor in call.inputs.items()
            if len(tensor.shape) >= -axis and tensor.shape[axis] > 1
        )
        for axis in range(-rank, 0)
    ]
    return [Axis(members, 2) for members in axes if members]

"""What a case needs to know of an operator: its parameters, its graph, and how it shrinks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from onnxopt.workloads.building.graph import Graph, Operand
from onnxopt.workloads.case import Attribute, Call, Fill

# By parameter: an Operand for each tensor and an Attribute for the rest. What is absent has no key.
Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Parameter:
    """An `input` is fed to the model, a `constant` is in it, an `operand` may also be a number."""

    name: str
    kind: Literal["input", "constant", "operand", "number", "integer", "integers", "flag", "word"]
    required: bool = True
    default: Attribute | None = None
    dtype: str = "float32"  # of a tensor that names none
    fill: Fill | None = None  # of a tensor that has none
    least: int = 0
    words: tuple[str, ...] = ()

    @property
    def takes_tensor(self) -> bool:
        return self.kind in ("input", "constant", "operand")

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


@dataclass(frozen=True)
class Operator:
    """`axes` lists what may be cut down for the interpreter, the batch first."""

    parameters: tuple[Parameter, ...]
    build: Callable[[Graph, Arguments], Operand]
    axes: Callable[[Call], list[Axis]]
    is_int8_form: bool = False  # it stands for a float operator of PyTorch's
    reads_quantized: bool = False  # in a chain, it takes the integers of the link before

    @property
    def inputs(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.takes_tensor]

    @property
    def attrs(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.takes_attribute]

    def missing(self, call: Call) -> list[Parameter]:
        """Return the required tensors that `call` does not give."""
        given = call.inputs.keys() | call.attrs.keys()
        return [p for p in self.inputs if p.required and p.name not in given]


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

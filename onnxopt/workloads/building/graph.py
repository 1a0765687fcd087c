"""A case's ONNX graph, whose every shape is known before any of its data exists."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building.data import Array, generate
from onnxopt.workloads.building.views import Strided
from onnxopt.workloads.case import Fill, Shape, TensorSpec

_OPSETS = [helper.make_opsetid("", 21)]
_IR_VERSION = 10


def onnx_type(dtype: str) -> int:
    """Return the onnx.TensorProto.DataType of a NumPy type's name."""
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@dataclass(frozen=True)
class Operand:
    """A tensor of the graph."""

    name: str
    dtype: str
    shape: Shape
    quantization: tuple[Operand, Operand] | None = None  # its scale and zero point

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    def quantized(self, scale: Operand, zero_point: Operand) -> Operand:
        return replace(self, quantization=(scale, zero_point))

    def info(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, onnx_type(self.dtype), self.shape)


class Graph:
    """Nodes over described tensors. Only `feeds` and `model` allocate."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.values: dict[str, Operand] = {}
        self.inputs: dict[str, TensorSpec] = {}
        self.constants: dict[str, TensorSpec] = {}
        self.link_results: list[Operand] = []
        self.link_sources: list[dict[str, str]] = []  # the graph's name for each call's inputs
        self.operations = 0  # two for a product that is summed, else one for an element of a link
        self.bytes_read: dict[str, int] = {}  # the least that a run must read of each source
        self._literals: dict[str, onnx.TensorProto] = {}

    @property
    def result(self) -> Operand:
        return self.link_results[-1]

    @property
    def bytes_moved(self) -> int:
        """The least traffic to memory that any implementation has."""
        return sum(self.bytes_read.values()) + self.result.nbytes

    def made(self) -> list[Operand]:
        """Return the result of every node."""
        return [self.values[node.output[0]] for node in self.nodes]

    def unique(self, name: str) -> str:
        """Return a name like `name` that no tensor has yet."""
        return name if name not in self.values else f"{name}_{len(self.values)}"

    def _declare(self, name: str, dtype: str, shape: Shape) -> Operand:
        unique = self.unique(name)
        self.values[unique] = Operand(unique, dtype, shape)
        return self.values[unique]

    def source(self, name: str, tensor: TensorSpec, *, constant: bool) -> Operand:
        """Add an input or a constant. A strided one is a view of its dense storage."""
        view = Strided.of(tensor.shape, tensor.strides) if tensor.strides else None
        value = self._declare(name, tensor.dtype, view.storage_shape if view else tensor.shape)
        stored = replace(tensor, shape=value.shape, strides=None)
        (self.constants if constant else self.inputs)[value.name] = stored
        selected = self._slice(value, view) if view else value
        self.bytes_read[value.name] = selected.nbytes
        if view and view.is_transposed:
            permutation = [view.order.index(axis) for axis in range(len(view.order))]
            selected = self.node("Transpose", selected, perm=permutation)
        if selected.shape != tensor.shape:
            selected = self.node("Expand", selected, self.literal(tensor.shape, "int64"))
        return selected

    def _slice(self, storage: Operand, view: Strided) -> Operand:
        steps = [max(view.steps[axis], 1) for axis in view.order]
        axes = [i for i, end in enumerate(view.ends) if end < storage.shape[i] or steps[i] > 1]
        if not axes:
            return storage
        bounds = ([0] * len(axes), [view.ends[i] for i in axes], axes, [steps[i] for i in axes])
        return self.node("Slice", storage, *(self.literal(bound, "int64") for bound in bounds))

    def default_fill(self, fill: Fill) -> None:
        """Give `fill` to the inputs that have none."""
        for name, tensor in self.inputs.items():
            self.inputs[name] = replace(tensor, fill=tensor.fill or fill)

    def literal(self, data: Any, dtype: str) -> Operand:
        """Add a small constant."""
        with np.errstate(over="ignore"):
            array = np.array(data, dtype)
        value = self._declare("constant", dtype, array.shape)
        self._literals[value.name] = numpy_helper.from_array(array, value.name)
        return value

    def node(self, op_type: str, *inputs: Operand | None, **attributes: Any) -> Operand:
        """Add a node, and infer its result."""
        names = [value.name if value else "" for value in inputs]
        while not names[-1]:
            names.pop()
        label = f"{op_type}_{len(self.nodes)}"
        node = helper.make_node(op_type, names, [label], label, **attributes)
        types = {name: self.values[name].info().type for name in names if name}
        literals = {name: self._literals[name] for name in types if name in self._literals}
        schema = onnx.defs.get_schema(op_type, _OPSETS[0].version)
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                schema, node, types | {"": onnx.TypeProto()}, literals, opset_imports=_OPSETS
            )[label].tensor_type
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            given = ", ".join(f"{v.dtype} {list(v.shape)}" for v in inputs if v)
            cause = str(error).strip().splitlines()[0].split("] ")[-1]
            raise InvalidInputError(f"{op_type} does not take {given}: {cause}") from error
        self.nodes.append(node)
        dtype = helper.tensor_dtype_to_np_dtype(inferred.elem_type).name
        return self._declare(label, dtype, tuple(dim.dim_value for dim in inferred.shape.dim))

    def cast(self, value: Operand, dtype: str) -> Operand:
        return value if value.dtype == dtype else self.node("Cast", value, to=onnx_type(dtype))

    def dequantize(self, value: Operand, **attributes: Any) -> Operand:
        """Return the real numbers that a value stands for."""
        if value.quantization is None:
            return value
        return self.node("DequantizeLinear", value, *value.quantization, **attributes)

    def quantize(self, value: Operand, scale: Operand, zero_point: Operand) -> Operand:
        return self.node("QuantizeLinear", value, scale, zero_point).quantized(scale, zero_point)

    def feeds(self) -> dict[str, Array]:
        """Make the data of the inputs."""
        return {name: generate(name, tensor) for name, tensor in self.inputs.items()}

    def model(self) -> onnx.ModelProto:
        """Make the constants, and return the model."""
        weights = [numpy_helper.from_array(generate(n, t), n) for n, t in self.constants.items()]
        inputs = [self.values[name].info() for name in self.inputs]
        graph = helper.make_graph(
            self.nodes, "case", inputs, [self.result.info()], [*weights, *self._literals.values()]
        )
        return helper.make_model(graph, opset_imports=_OPSETS, ir_version=_IR_VERSION)

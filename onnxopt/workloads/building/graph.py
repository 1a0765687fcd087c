"""A case's ONNX graph, whose every shape is known before any of its data exists."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript
from onnx import numpy_helper

from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.errors import InvalidInputError
from onnxopt.passes.shape_inference import infer_outputs, onnx_defines
from onnxopt.workloads.building.data import generate
from onnxopt.workloads.building.schemas import USUAL_OPSET
from onnxopt.workloads.building.views import Strided
from onnxopt.workloads.case import DTYPES, Fill, Shape, TensorSpec

_IR_VERSION = 10
_MOST_KNOWN_ELEMENTS = 1024  # of a tensor that may hold sizes, axes or pads


def onnx_type(dtype: str) -> ir.DataType:
    """Return ONNX's type for the name of NumPy's."""
    return ir.DataType.from_numpy(np.dtype(dtype))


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


class Graph:
    """Nodes over described tensors. Only `feeds` and `model` allocate."""

    def __init__(self, opset: int = USUAL_OPSET) -> None:
        self.inputs: dict[str, TensorSpec] = {}
        self.constants: dict[str, TensorSpec] = {}
        self.operands: dict[str, Operand] = {}
        self.outputs: dict[str, Operand] = {}  # by the names that the case gives them
        self.link_results: list[Operand] = []
        self.link_sources: list[dict[str, str]] = []  # the graph's name for each call's inputs
        self.operations = 0  # two for a product that is summed, else one for an element of a link
        self.bytes_read: dict[str, int] = {}  # the least that a run must read of each source
        self._tape = onnxscript.TapeBuilder()
        self._opsets = {"": opset}
        self._values: dict[str, ir.Value] = {}
        self._literals: dict[str, Array] = {}

    @property
    def nodes(self) -> Sequence[ir.Node]:
        return self._tape.nodes

    @property
    def result(self) -> Operand:
        return self.link_results[-1]

    @property
    def bytes_moved(self) -> int:
        """The least traffic to memory that any implementation has."""
        return sum(self.bytes_read.values()) + sum(y.nbytes for y in self.outputs.values())

    def made(self) -> list[Operand]:
        """Return the results of every node."""
        return [self.operands[name] for name, value in self._values.items() if value.producer()]

    def node_outputs(self, operand: Operand) -> list[Operand]:
        """Return every output of the node that makes `operand`."""
        node = self._values[operand.name].producer()
        assert node is not None
        return [self.operands[str(value.name)] for value in node.outputs]

    def unique(self, name: str) -> str:
        """Return a name like `name` that no tensor has yet."""
        while name in self.operands:
            name = f"{name}_{len(self.operands)}"
        return name

    def _declare(self, value: ir.Value, dtype: str, shape: Shape) -> Operand:
        name = value.name = self.unique(str(value.name))
        value.dtype, value.shape = onnx_type(dtype), ir.Shape(shape)
        self._values[name] = value
        self.operands[name] = Operand(name, dtype, shape)
        return self.operands[name]

    def source(self, name: str, tensor: TensorSpec, *, constant: bool) -> Operand:
        """Add an input or a constant. A strided one is a view of its dense storage."""
        view = Strided.of(tensor.shape, tensor.strides) if tensor.strides else None
        shape = view.storage_shape if view else tensor.shape
        storage = self._declare(ir.Value(name=name), tensor.dtype, shape)
        sources = self.constants if constant else self.inputs
        sources[storage.name] = replace(tensor, shape=shape, strides=None)
        selected = self._slice(storage, view) if view else storage
        self.bytes_read[storage.name] = selected.nbytes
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

    def fill_unless_given(self, operand: Operand | None, fill: Fill | None) -> None:
        """Choose the data of an input or a constant, or of a view of one, that has none yet."""
        if operand is None:
            return
        value = self._values[operand.name]
        while (view := value.producer()) and (storage := view.inputs[0]):
            value = storage
        name = str(value.name)
        for sources in (self.inputs, self.constants):
            if name in sources and not sources[name].fill:
                sources[name] = replace(sources[name], fill=fill)

    def keep_below(self, indices: Operand | None, size: int) -> None:
        """Make indices that have no data of their own fit an axis of `size`."""
        self.fill_unless_given(indices, Fill("randint", (0, max(size - 1, 0))))

    def literal(self, data: Any, dtype: str) -> Operand:
        """Add a small constant."""
        with np.errstate(over="ignore"):
            array = np.array(data, dtype)
        operand = self._declare(ir.Value(name="constant"), dtype, array.shape)
        self._literals[operand.name] = array
        return operand

    def node(self, op_type: str, *inputs: Operand | None, **attributes: Any) -> Operand:
        """Add a node of ONNX's that has one output, and infer that."""
        return self.call(op_type, inputs, attributes)[0]

    def call(
        self,
        op_type: str,
        inputs: Sequence[Operand | None],
        attributes: dict[str, Any],
        *,
        domain: str = "",
        outputs: int = 1,
    ) -> list[Operand]:
        """Add any node, and infer its outputs."""
        values = [self._values[operand.name] if operand else None for operand in inputs]
        # The stock runtime crashes on a QLinearSigmoid whose last input is not even named empty.
        while values and values[-1] is None and not domain:
            values.pop()
        label = f"{op_type}_{len(self.nodes)}"
        names = [self.unique(f"{label}.{i}" if i else label) for i in range(outputs)]
        self._opsets.setdefault(domain, 1)
        self._tape.call_op(op_type, values, attributes, domain=domain, outputs=names, name=label)
        node = self.nodes[-1]
        stated = {operand.name: self.stated_data(operand) for operand in inputs if operand}
        known = {n: numpy_helper.from_array(x, n) for n, x in stated.items() if x is not None}
        inferred = zip(node.outputs, _infer(node, self._opsets, known), strict=True)
        return [self._declare(value, tensor.dtype, tensor.shape) for value, tensor in inferred]

    def stated_data(self, operand: Operand) -> Array | None:
        """Return the data of a short list that the case states, and else None."""
        source = self.inputs.get(operand.name) or self.constants.get(operand.name)
        if source is None:
            return self._literals.get(operand.name)
        is_short = len(source.shape) <= 1 and source.size <= _MOST_KNOWN_ELEMENTS
        return self._data(operand.name) if source.is_stated and is_short else None

    def _data(self, name: str) -> Array:
        if name in self._literals:
            return self._literals[name]
        return generate(name, self.inputs.get(name) or self.constants[name])

    def cast(self, value: Operand, dtype: str) -> Operand:
        if value.dtype == dtype:
            return value
        return self.node("Cast", value, to=onnx_type(dtype).value)

    def dequantize(self, value: Operand, **attributes: Any) -> Operand:
        """Return the real numbers that a value stands for."""
        if value.quantization is None:
            return value
        return self.node("DequantizeLinear", value, *value.quantization, **attributes)

    def quantize(self, value: Operand, scale: Operand, zero_point: Operand) -> Operand:
        return self.node("QuantizeLinear", value, scale, zero_point).quantized(scale, zero_point)

    def feeds(self) -> dict[str, Array]:
        """Make the data of the inputs."""
        return {name: self._data(name) for name in self.inputs}

    def model(self) -> onnx.ModelProto:
        """Make the constants, and return the model."""
        used = [name for name in (*self.constants, *self._literals) if self._values[name].uses()]
        graph = onnx.helper.make_graph(
            [ir.serde.serialize_node(node) for node in self.nodes],
            "case",
            [ir.serde.serialize_value(self._values[name]) for name in self.inputs],
            [
                ir.serde.serialize_value(self._values[output.name])
                for output in self.outputs.values()
            ],
            [numpy_helper.from_array(self._data(name), name) for name in used],
        )
        imports = [onnx.helper.make_opsetid(*opset) for opset in self._opsets.items()]
        return onnx.helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)


def _infer(
    node: ir.Node, opsets: Mapping[str, int], known: Mapping[str, onnx.TensorProto]
) -> list[TensorSpec]:
    """Describe each output. `known` holds the data on which a shape may depend."""
    proto = ir.serde.serialize_node(node)
    types = {str(x.name): ir.serde.serialize_value(x).type for x in node.inputs if x}
    # ONNX Runtime, which infers its own operators, gives a scalar no shape.
    needs_shape = onnx_defines(proto, opsets)
    try:
        outputs = infer_outputs(proto, opsets, types, known).values()
        return [_described(output.tensor_type, needs_shape=needs_shape) for output in outputs]
    except InvalidInputError as error:
        given = ", ".join(_describe(value) for value in node.inputs if value)
        cause = str(error).strip().partition("\n")[0].split("] ")[-1]
        raise InvalidInputError(f"{node.op_type} does not take {given}: {cause}") from error


def _describe(value: ir.Value) -> str:
    assert value.dtype is not None and value.shape is not None
    return f"{value.dtype.numpy().name} {list(value.shape)}"


def _described(tensor: onnx.TypeProto.Tensor, *, needs_shape: bool) -> TensorSpec:
    if not tensor.elem_type:
        raise InvalidInputError("its result is no tensor of a known type")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    if dtype not in DTYPES:
        raise InvalidInputError(f"no case has a result of type {dtype}")
    shape = tuple(dim.dim_value for dim in tensor.shape.dim if dim.HasField("dim_value"))
    if len(shape) < len(tensor.shape.dim) or (needs_shape and not tensor.HasField("shape")):
        raise InvalidInputError("the shape of its result depends on data that is not stated")
    if min(shape, default=0) < 0:
        raise InvalidInputError(f"its result would have the shape {list(shape)}")
    return TensorSpec(dtype, shape)

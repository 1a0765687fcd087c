"""Rewrite integer convolutions and MatMuls so that both operands are uint8.

Adding 128 to an int8 tensor and to its zero point changes no result. ONNX Runtime's uint8 x uint8
kernels are exact on every CPU, whereas its uint8 x int8 kernels saturate on x86 without VNNI, and
some mixes of types have no kernel at all.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.model_files import Model
from onnxopt.models.tracing import constant, element_type, producer

# The positions of each operand and its zero point, then that of the output's zero point.
_GEMMS: dict[str, tuple[tuple[tuple[int, int], ...], int | None]] = {
    "QLinearConv": (((0, 2), (3, 5)), 7),
    "QLinearMatMul": (((0, 2), (3, 5)), 7),
    "QGemm": (((0, 2), (3, 5)), 8),
    "ConvInteger": (((0, 2), (1, 3)), None),
    "MatMulInteger": (((0, 2), (1, 3)), None),
    "MatMulIntegerToFloat": (((0, 4), (1, 5)), None),
    "DynamicQuantizeMatMul": (((1, 3),), None),
    "DynamicQuantizeLSTM": (((1, 9), (2, 11)), None),
    "QAttention": (((0, 6), (1, 7)), None),
}


def unsigned(model: Model) -> Model:
    """Return an equivalent model. No initializer of `model` may be overridable."""
    return _rewritten(model, _Rewriter.add_unsigned)


def unsigned_groups(model: Model) -> Model:
    """Like `unsigned`, and also for the QDQ groups that will fuse into uint8 x int8 kernels."""
    index = GraphIndex(model)
    weights = set()
    for node in index.nodes:
        x = producer(index, node.input[0]) if node.op_type in ("Conv", "Gemm", "MatMul") else None
        if x and element_type(index, _input(x, 0)) == TensorProto.UINT8:
            weights.add(node.input[1])

    def add(rewriter: _Rewriter, node: onnx.NodeProto) -> None:
        if node.op_type == "DequantizeLinear" and node.output[0] in weights:
            rewriter.add_unsigned_weights(node)
        else:
            rewriter.add_unsigned(node)

    return _rewritten(model, add)


def with_zero_points(model: Model) -> Model:
    """Return an equivalent model. ORT's optimizer takes int8 with none for uint8."""
    return _rewritten(model, _Rewriter.add_with_zero_point)


def _rewritten(model: Model, add: Callable[[_Rewriter, onnx.NodeProto], None]) -> Model:
    index = GraphIndex(model)
    rewriter = _Rewriter(index)
    for node in index.nodes:
        add(rewriter, node)
    if not rewriter.initializers:
        return model
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    proto.graph.ClearField("node")
    proto.graph.node.extend(rewriter.nodes)
    proto.graph.initializer.extend(rewriter.initializers)
    return Model(proto, model.folder, model.held)


class _Rewriter:
    def __init__(self, index: GraphIndex) -> None:
        self.index = index
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.taken = {*index.producers, *index.initializers}
        self.taken.update(value.name for value in index.model.proto.graph.input)

    def add_with_zero_point(self, source: onnx.NodeProto) -> None:
        lacks_one = source.op_type == "DequantizeLinear" and not _input(source, 2)
        self.nodes.append(self._with_zero_point(source) if lacks_one else source)

    def add_unsigned_weights(self, source: onnx.NodeProto) -> None:
        node = onnx.NodeProto()
        node.CopyFrom(source)
        data, scale = (constant(self.index, name) for name in node.input[:2])
        if data is not None and scale is not None and data.dtype == np.int8:
            node.input[0] = self._raised(node.input[0])
            if zero := _input(node, 2):
                node.input[2] = self._raised(zero)
            else:
                node.input[2:] = [self._constant(np.full(scale.shape, 128, np.uint8))]
        self.nodes.append(node)

    def add_unsigned(self, source: onnx.NodeProto) -> None:
        if source.op_type not in _GEMMS or source.domain not in ("", "ai.onnx", "com.microsoft"):
            self.nodes.append(source)
            return
        node = onnx.NodeProto()
        node.CopyFrom(source)
        operands, result_zero = _GEMMS[node.op_type]
        for operand, zero in operands:
            if (
                element_type(self.index, _input(node, zero) or node.input[operand])
                == TensorProto.INT8
            ):
                node.input.extend([""] * (zero + 1 - len(node.input)))
                node.input[operand] = self._raised(node.input[operand])
                node.input[zero] = self._raised(node.input[zero])
        signed_result = False
        if result_zero and element_type(self.index, _input(node, result_zero)) == TensorProto.INT8:
            signed_result = True
            node.input[result_zero] = self._raised(node.input[result_zero])
            node.output[0] = self._name()
        self.nodes.append(node)
        if signed_result:
            self._shift(node.output[0], -128, TensorProto.INT8, source.output[0])

    def _with_zero_point(self, source: onnx.NodeProto) -> onnx.NodeProto:
        scale = constant(self.index, _input(source, 1))
        if scale is None or scale.size > 1:
            return source
        if element_type(self.index, source.input[0]) != TensorProto.INT8:
            return source
        node = onnx.NodeProto()
        node.CopyFrom(source)
        node.input[2:] = [self._constant(np.zeros(scale.shape, np.int8))]
        return node

    def _raised(self, name: str) -> str:
        """Return the uint8 equivalent of an int8 tensor. An omitted one is a zero point of 0."""
        if not name:
            return self._constant(np.array(128, np.uint8))
        if name in self.index.initializers:
            data = self.index.model.array(self.index.initializers[name])
            return self._constant(np.asarray(data.view(np.uint8) ^ np.uint8(0x80)))
        return self._shift(name, 128, TensorProto.UINT8, self._name())

    def _shift(self, name: str, amount: int, to: int, result: str) -> str:
        wide, moved = self._name(), self._name()
        self.nodes += [
            helper.make_node("Cast", [name], [wide], to=TensorProto.INT32),
            helper.make_node("Add", [wide, self._constant(np.array(amount, np.int32))], [moved]),
            helper.make_node("Cast", [moved], [result], to=to),
        ]
        return result

    def _constant(self, data: np.ndarray) -> str:
        self.initializers.append(numpy_helper.from_array(data, self._name()))
        return self.initializers[-1].name

    def _name(self) -> str:
        number = len(self.taken)
        while (name := f"unsigned.{number}") in self.taken:
            number += 1
        self.taken.add(name)
        return name


def _input(node: onnx.NodeProto, position: int) -> str:
    return node.input[position] if position < len(node.input) else ""

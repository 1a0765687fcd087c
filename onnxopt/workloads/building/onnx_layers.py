"""What the convolutions and MatMuls of ONNX need beyond their schemas."""

from __future__ import annotations

from typing import Any

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building import geometry
from onnxopt.workloads.building.graph import Graph, Operand
from onnxopt.workloads.building.int8_layer import Int8Layer
from onnxopt.workloads.building.onnx_parameters import LAYERS
from onnxopt.workloads.building.schemas import Schema
from onnxopt.workloads.building.signature import Arguments, Axis, Tensors
from onnxopt.workloads.case import Call, Shape


def build(graph: Graph, schema: Schema, tensors: Tensors, attributes: dict[str, Any]) -> Operand:
    """Add a layer, and count its operations. A float layer on 8-bit data takes its QDQ form."""
    op_type = schema.op_type
    x, w, bias = (tensors.get(name) for name in LAYERS[op_type])
    assert x is not None and w is not None
    if "Conv" in op_type:
        sizes = _convolution(op_type, x.shape, w.shape, attributes)
        _check_convolution(sizes, bias, attributes)
        channels, channel_axis = sizes.channels, int(sizes.transposed)
        depth = sizes.depth(attributes["strides"])
    else:
        channels, channel_axis, depth = _check_matmul(x.shape, w.shape, attributes)
    _check_quantization(op_type, tensors, channels)
    if "float32" in schema.inputs[0].dtypes and x.dtype in ("uint8", "int8"):
        layer = Int8Layer(graph, x, w, max(depth, 1))
        result = layer.qdq(op_type, channel_axis, channels, bias, **attributes)
    else:
        (result,) = graph.call(op_type, list(tensors.values()), attributes, domain=schema.domain)
    if "Conv" in op_type:
        graph.operations += sizes.operations(result.shape)
    else:
        graph.operations += 2 * result.size * int(depth)
    return result


def axes(op_type: str, call: Call) -> list[Axis]:
    """Return the axes of a layer's data that its weights do not tie down."""
    data, weights, _ = LAYERS[op_type]
    x, w = call.inputs[data].shape, call.inputs[weights].shape
    if "Conv" in op_type:
        return _convolution(op_type, x, w, call.attrs).axes(data)
    for name, tensor in call.inputs.items():
        is_for_rows = name.lower().startswith("a_") and tensor.size != 1
        if is_for_rows or (name == "C" and len(tensor.shape) > 1):
            return []
    rows = [Axis(((data, 1),), 2)] if call.attrs.get("transA") else geometry.row_axes(data, x)
    return rows[-1:] if len(w) > 2 else rows


def _convolution(op_type: str, x: Shape, w: Shape, attrs: Arguments) -> geometry.ConvolutionSizes:
    rank = geometry.spatial_rank(x, w)
    dilations = geometry.per_axis("dilations", attrs["dilations"], rank)
    pads = geometry.per_axis("pads", attrs.get("pads", (0,)), 2 * rank)
    transposed = op_type == "ConvTranspose"
    return geometry.ConvolutionSizes(x, w, attrs["group"], dilations, pads, transposed)


def _check_convolution(
    sizes: geometry.ConvolutionSizes, bias: Operand | None, attributes: Arguments
) -> None:
    sizes.check_channels()
    geometry.check_shape("B", bias, (sizes.channels,))
    if attributes.get("kernel_shape", sizes.w[2:]) != sizes.w[2:]:
        raise InvalidInputError(f"attrs.kernel_shape: expected {list(sizes.w[2:])}, as w has")
    if not (attributes.get("auto_pad", "").startswith("SAME") or sizes.transposed):
        sizes.check_fit()


def _check_matmul(a: Shape, b: Shape, attributes: Arguments) -> tuple[int, int, float]:
    """Return the number of columns, their axis in `b`, and the length of each."""
    if not b:
        raise InvalidInputError("expected a vector or matrices of weights, got a scalar")
    if len(b) == 1:
        columns, axis, depth = 1, 0, b[0]
    elif attributes.get("transB"):
        columns, axis, depth = b[0], 0, b[1]
    else:
        columns, axis, depth = b[-1], len(b) - 1, b[-2]
    geometry.check_matmul(a[::-1] if attributes.get("transA") else a, depth)
    return columns, axis, depth


def _check_quantization(op_type: str, tensors: Tensors, channels: int) -> None:
    """A MatMul may also have scales for its rows or its batches, which the runtime checks."""
    weights = LAYERS[op_type][1].lower()
    for name, operand in tensors.items():
        tensor, _, part = name.lower().partition("_")
        if operand is None or part not in ("scale", "zero_point") or operand.size == 1:
            continue
        if tensor == "a" or (tensor == "b" and len(operand.shape) > 1):
            continue
        if tensor != weights or operand.shape != (channels,):
            expected = f"[1] or [{channels}]" if tensor == weights and channels > 1 else "[1]"
            raise InvalidInputError(
                f"inputs.{name}.shape: expected {expected}, got {list(operand.shape)}"
            )

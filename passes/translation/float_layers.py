"""Float convolutions and MatMuls, in a quantized model."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.expressions import Expr, Result, as_expr
from onnxopt.custom_ops.ir.float_ops import FloatConvolution, FloatMatMul
from onnxopt.custom_ops.ir.sizes import Shape
from onnxopt.custom_ops.ir.tensor import FLOATS, Array, DType, Tensor
from onnxopt.passes.normalizing.normal_form import dequantized
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation import activation_matmuls, layer_shapes
from onnxopt.passes.translation.site import Site, Translator
from onnxopt.passes.translation.windows import read_window
from onnxopt.passes.working_graph import OURS, WorkingGraph, is_op

_INTEGER_MATMULS = (
    "ConvInteger", "MatMulInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QAttention",
    "DynamicQuantizeLSTM",
)  # fmt: skip


def has_quantized_matmul(graph: WorkingGraph) -> bool:
    """Tell whether the model is one of ours. ORT has float kernels of its own."""
    return any(
        node.op_type in _INTEGER_MATMULS
        or is_op(node, OURS, *TRANSLATORS)
        or (is_op(node, "", "ConvTranspose") and all(map(dequantized, node.inputs[:2])))
        for node in graph.graph
    )


def _is_dequantized(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    return node is not None and node.op_type in ("Dequantize", "DequantizeLinear")


def _require_floats(site: Site) -> None:
    """Refuse what means an integer operator, which floats would not match."""
    if site.node.op_type != "ConvTranspose" and all(map(_is_dequantized, site.node.inputs[:2])):
        raise site.node.meta["no group"]


def _weights(site: Site) -> Array:
    _require_floats(site)
    weights = site.constant(1, "weight tensor")
    if weights is None or not weights.size:
        raise Refusal("it has no weights")
    return weights


def _scaled(site: Site, sums: Expr, bias: Tensor | None) -> Expr:
    alpha, beta = site.attribute("alpha", 1.0), site.attribute("beta", 1.0)
    value = sums if alpha == 1 else sums * alpha
    if bias and beta != 0:  # ORT does not read a bias that has no weight, even a NaN
        value = value + (as_expr(bias) if beta == 1 else as_expr(bias) * beta)
    return value


def _emit(
    site: Site, x: Tensor, layer: FloatConvolution, shape: Shape, bias: Tensor | None = None
) -> Tensor:
    site.require_that(layer.weights.dtype == x.dtype, "its input and its weights differ in type")
    return site.emit(_scaled(site, Result(), bias), x.dtype, shape, layer, [x])


def _convolution(site: Site, x: Tensor, layer: FloatConvolution, size: Shape) -> Tensor:
    count, bias = len(layer.weights), None
    if site.has_input(2):
        bias = site.input(2, [x.dtype])
        site.require_that(bias.rank == 1, "its bias is not a vector")
        site.require_equal(bias.shape[0], count, f"it does not have {count} biases")
        bias = layer_shapes.along_channels(site, bias, x.rank)
    return _emit(site, x, layer, (x.shape[0], count, *size), bias)


def _conv(site: Site) -> Tensor:
    weights = _weights(site)
    x, groups = layer_shapes.spatial_operands(site, weights.shape, FLOATS)
    x = layer_shapes.with_channels(site, x, 1, weights.shape[1] * groups)
    window, size = read_window(site, weights.shape[2:], x.shape[2:])
    return _convolution(site, x, FloatConvolution(weights, window, groups, (1,) * len(size)), size)


def _conv_transpose(site: Site) -> Tensor:
    weights = _weights(site)
    x, groups = layer_shapes.spatial_operands(site, weights.shape, FLOATS)
    x = layer_shapes.with_channels(site, x, 1, len(weights))
    window, size, gaps = layer_shapes.transposed_window(site, weights.shape[2:], x.shape[2:])
    layer = FloatConvolution(layer_shapes.mirrored(weights, groups), window, groups, gaps)
    return _convolution(site, x, layer, size)


def _gemm_bias(site: Site, dtype: DType, shape: Shape) -> Tensor | None:
    if not site.has_input(2):
        return None
    bias = site.input(2, [dtype])
    layer_shapes.require_broadcast_to(site, bias, shape, "bias")
    return bias


def _matmul_of_activations(site: Site) -> Tensor:
    _require_floats(site)
    left, right = activation_matmuls.operands(site, FLOATS)
    site.require_that(left.dtype == right.dtype, "its inputs differ in type")

    def finish(sums: Expr, shape: Shape) -> Expr:
        return _scaled(site, sums, _gemm_bias(site, left.dtype, shape))

    return activation_matmuls.multiply(site, left, right, finish)


def _matmul(site: Site) -> Tensor:
    def emit(x: Tensor, filters: Array, groups: int) -> Tensor:
        shape = (*x.shape[:-1], len(filters))
        layer = FloatMatMul(filters[..., None], anchors.POINT, groups, (1,))
        return _emit(site, x, layer, shape, _gemm_bias(site, x.dtype, shape))

    if not site.values.graph.has_weights(site.node):
        return _matmul_of_activations(site)
    weights = _weights(site)
    x = site.input(0, FLOATS, 2 if site.node.op_type == "Gemm" else None)
    if weights.ndim == 1 and x.rank and site.node.op_type == "MatMul":
        x = layer_shapes.with_channels(site, x, x.rank - 1, len(weights))
        return site.reshape(emit(x, weights[None], 1), x.shape[:-1])
    if weights.ndim > 2 and x.rank > 1 and site.node.op_type == "MatMul":
        return layer_shapes.stacked_matmul(site, x, weights, emit)
    x, output_axis = layer_shapes.matrix_operand(site, x, weights)
    return emit(x, np.moveaxis(weights, output_axis, 0), 1)


TRANSLATORS: dict[str, Translator] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _matmul,
    "MatMul": _matmul,
}

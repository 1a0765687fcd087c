"""Dynamic quantization and the layers with an int32 result, in the order of ORT's arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.expressions import (
    ROUNDER,
    Expr,
    Load,
    Result,
    Scalar,
    apply,
    as_expr,
    int8_to_float,
    where,
)
from onnxopt.custom_ops.ir.sizes import Shape, product
from onnxopt.custom_ops.ir.tensor import (
    FLOAT32,
    FLOATS,
    INT8_TYPES,
    INT32,
    UINT8,
    Array,
    DType,
    Tensor,
)
from onnxopt.passes.normalizing.normal_form import dtype_of
from onnxopt.passes.refusal import Code, Refusal
from onnxopt.passes.translation.activation_matmuls import multiply
from onnxopt.passes.translation.elementwise import rounded
from onnxopt.passes.translation.layer_shapes import (
    matrix_operand,
    require_broadcast_to,
    spatial_operands,
    stacked_matmul,
    with_channels,
)
from onnxopt.passes.translation.site import Site, Translator, checked_axis
from onnxopt.passes.translation.windows import read_window

_UINT8_MAX = 255.0
_Rescale = Callable[[Expr], Expr]  # makes floats of the int32 accumulator


def _dynamic_quantize(site: Site) -> tuple[Tensor, Tensor, Tensor]:
    return _over_its_range(site, site.input(0, [FLOAT32]))


def _over_its_range(site: Site, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantize a tensor over its own range. Return that, the scale and the zero point."""
    reach = site.emit(Result(), FLOAT32, (2,), anchors.Range(), [x], exact=True)
    below, above = (Load(reach, (Scalar(end),)) for end in range(2))
    width = above + below
    scale = site.emit(where(width > 0.0, width / _UINT8_MAX, 1.0), FLOAT32, (), exact=True)

    steps = below / scale
    steps = where(steps < _UINT8_MAX, steps, _UINT8_MAX)  # NaN too gives the highest
    zero_point = site.emit(apply("to_byte", steps), UINT8, (), exact=True)

    # Round first: adding the zero point before would move the ties.
    whole = (as_expr(x) / scale + ROUNDER) - (ROUNDER - int8_to_float(zero_point))
    y = site.emit(apply("to_byte", whole), UINT8, x.shape, exact=True)
    return y, scale, zero_point


def _dequantize(site: Site) -> Tensor:
    """Translate a DequantizeLinear whose scale or zero point is computed in each run."""
    if site.attribute("block_size", 0):
        raise Refusal("it is quantized in blocks")
    x, scale = site.input(0, INT8_TYPES), site.input(1, FLOATS)

    def along_the_axis(parameter: Tensor) -> Expr:
        if parameter.shape not in ((), (1,)):
            site.require_that(parameter.rank == 1, "its scale or its zero point is not a vector")
            later = x.rank - 1 - checked_axis(site.attribute("axis", 1), x.rank)
            parameter = site.reshape(parameter, (*parameter.shape, *[1] * later))
            require_broadcast_to(site, parameter, x.shape, "scale or zero point")
        elif parameter.rank > x.rank:
            parameter = site.reshape(parameter, ())
        return as_expr(parameter)

    steps = int8_to_float(x)
    if site.has_input(2):
        steps = steps - int8_to_float(along_the_axis(site.input(2, [x.dtype])))
    dtype = dtype_of(kind) if (kind := site.attribute("output_dtype", 0)) else scale.dtype
    value = rounded(steps * rounded(along_the_axis(scale), scale.dtype), dtype)
    return site.emit(value, dtype, x.shape, role="dequantize", exact=True)


@dataclass(frozen=True)
class _Weights:
    """Output channels come first, and each has a zero point."""

    values: Array
    zero_point: Array

    @property
    def sums(self) -> Array:
        """What each output channel gives for an input of ones. It wraps, like an accumulator."""
        rows = self.values.reshape(len(self.values), -1)
        sums: Array = rows.sum(axis=1, dtype=np.int64) - rows.shape[1] * self.zero_point
        return sums.astype(INT32)


def _stored_weights(site: Site, zero_position: int) -> tuple[Array, Array]:
    """Return the weights and their zero points."""
    values = site.constant(1, "weight tensor")
    if values is None or values.dtype not in INT8_TYPES:
        raise Refusal("its weights are not int8 or uint8", Code.MALFORMED)
    if not values.size:
        raise Refusal("it has no weights")
    zero_point = site.constant(zero_position, "weight zero point")
    if zero_point is None:
        return values, np.zeros((), INT32)
    site.require_that(
        zero_point.dtype == values.dtype, "its weights and their zero point differ in type"
    )
    return values, zero_point.astype(INT32)


def _for_each_channel(zero_point: Array, channels: tuple[int, ...]) -> Array:
    """Return a zero point for each output channel. Those form an array of shape `channels`."""
    if zero_point.shape not in ((), (1,), channels[-1:], channels):
        message = f"its weight zero points are {list(zero_point.shape)}, not one for each channel"
        raise Refusal(message, Code.MALFORMED)
    return np.broadcast_to(zero_point, channels).reshape(-1)


def _input_zero(site: Site, position: int, dtype: DType) -> Tensor:
    if not site.has_input(position):
        return Tensor.of(np.zeros((), dtype))
    zero_point = site.input(position, INT8_TYPES, 0)
    site.require_that(zero_point.dtype == dtype, "its input and its zero point differ in type")
    count = product(zero_point.shape)
    if zero_point.rank > 1 or (isinstance(count, int) and count != 1):
        raise Refusal("its input has more than one zero point")
    site.require_equal(count, 1, "its input has more than one zero point")
    return zero_point


def _emit_layer(
    site: Site,
    x: Tensor,
    zero_point: Tensor,
    weights: _Weights,
    shape: Shape,
    window: anchors.Window | None = None,
    groups: int = 1,
    rescale: _Rescale | None = None,
) -> Tensor:
    """Add a convolution, or with no `window` a MatMul.

    A zero point that only a run knows is left out of the MatMul, and its share is subtracted.
    """
    sliding, inputs, known = window or anchors.POINT, [x], zero_point.data
    sums: Expr = Result()
    if known is None:
        shares = weights.sums.reshape(-1, *[1] * (len(window.kernel) if window else 0))
        sums = sums - as_expr(zero_point) * shares
        if {*sliding.pads_before, *sliding.pads_after} != {0}:
            inputs.append(zero_point)
    conv = anchors.Convolution(
        weights.values,
        weights.zero_point,
        np.full(weights.values.shape[1] * groups, 0 if known is None else known.item(), INT32),
        np.zeros(len(weights.values), INT32),
        sliding,
        groups,
        (1,) * len(sliding.kernel),
    )
    anchor = conv if window else anchors.MatMul(conv)
    if rescale:
        return site.emit(rescale(sums), FLOAT32, shape, anchor, inputs, exact=True)
    return site.emit(sums, INT32, shape, anchor, inputs, exact=True)


def _conv_integer(site: Site) -> Tensor:
    values, weight_zero = _stored_weights(site, 3)
    x, groups = spatial_operands(site, values.shape, INT8_TYPES)
    columns, group_channels, *kernel = values.shape
    weights = _Weights(values, _for_each_channel(weight_zero, (columns,)))
    x = with_channels(site, x, 1, group_channels * groups)
    window, size = read_window(site, kernel, x.shape[2:])
    shape = (x.shape[0], columns, *size)
    return _emit_layer(site, x, _input_zero(site, 2, x.dtype), weights, shape, window, groups)


def _matmul(
    site: Site, x: Tensor, zero_point: Tensor, zero_position: int, rescale: _Rescale | None
) -> Tensor:
    """Multiply by the second input, whose zero point is the input at `zero_position`."""
    if not site.values.graph.has_weights(site.node):
        right = site.input(1, INT8_TYPES)
        zero_points = zero_point, _input_zero(site, zero_position, right.dtype)

        def finish(sums: Expr, _: Shape) -> Expr:
            return rescale(sums) if rescale else sums

        dtype = FLOAT32 if rescale else INT32
        return multiply(site, x, right, finish, dtype, zero_points, exact=True)
    values, weight_zero = _stored_weights(site, zero_position)

    def emit(rows: Tensor, filters: Array, groups: int) -> Tensor:
        zeros = _for_each_channel(weight_zero, (*values.shape[:-2], 1, values.shape[-1]))
        weights, shape = _Weights(filters[..., None], zeros), (*rows.shape[:-1], len(filters))
        return _emit_layer(site, rows, zero_point, weights, shape, None, groups, rescale)

    if values.ndim > 2 and x.rank > 1 and not rescale:
        return stacked_matmul(site, x, values, emit)
    return emit(matrix_operand(site, x, values)[0], values.T, 1)


def _matmul_integer(site: Site) -> Tensor:
    x = site.input(0, INT8_TYPES)
    return _matmul(site, x, _input_zero(site, 2, x.dtype), 3, None)


def _rescaling(site: Site, scales: tuple[Tensor, Tensor], bias_position: int) -> _Rescale:
    """ORT's fusion may put either scale first. Each is one number, or one is for each column."""
    columns = site.input(1, INT8_TYPES).shape[-1:]
    vectors = [scale.shape for scale in scales if scale.shape not in ((), (1,))]
    if vectors not in ([], [columns]):
        raise Refusal("its scales are not one number, times one number or one for each column")
    factor = as_expr(scales[0]) * scales[1]
    if not site.has_input(bias_position):
        return lambda sums: apply("to_float", sums) * factor
    bias = site.input(bias_position, [FLOAT32], 1)
    if bias.shape != columns:
        raise Refusal("its bias is not a vector with a number for each column")
    return lambda sums: apply("to_float", sums) * factor + bias


def _dynamic_quantize_matmul(site: Site) -> Tensor:
    x, scale, zero_point = _dynamic_quantize(site)
    rescale = _rescaling(site, (scale, site.input(2, [FLOAT32])), 4)
    return _matmul(site, x, zero_point, 3, rescale)


def quantized_projection(
    site: Site, x: Tensor, filters: Array, scales: Array, zero_points: Array
) -> Tensor:
    """Add a DynamicQuantizeMatMul that is part of a node. Its parameters are per channel."""
    x, scale, zero_point = _over_its_range(site, x)
    factor, shape = as_expr(scale) * scales, (*x.shape[:-1], len(filters))

    def rescale(sums: Expr) -> Expr:
        return apply("to_float", sums) * factor

    weights = _Weights(filters, zero_points.astype(INT32))
    return _emit_layer(site, x, zero_point, weights, shape, rescale=rescale)


def rescaled_matmul(site: Site, *, scales: int, zero_points: int, bias: int) -> Tensor:
    """Multiply the first two inputs, into floats. The arguments say where the other inputs stand.

    The weights' scale and zero point each follow the input's.
    """
    x = site.input(0, INT8_TYPES)
    factors = site.input(scales, [FLOAT32]), site.input(scales + 1, [FLOAT32])
    zero_point, rescale = _input_zero(site, zero_points, x.dtype), _rescaling(site, factors, bias)
    return _matmul(site, x, zero_point, zero_points + 1, rescale)


def _matmul_integer_to_float(site: Site) -> Tensor:
    return rescaled_matmul(site, scales=2, zero_points=4, bias=6)


TRANSLATORS: dict[str, Translator] = {
    "DynamicQuantizeLinear": _dynamic_quantize,
    "DequantizeLinear": _dequantize,
    "ConvInteger": _conv_integer,
    "MatMulInteger": _matmul_integer,
}
MICROSOFT_TRANSLATORS: dict[str, Translator] = {
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "MatMulIntegerToFloat": _matmul_integer_to_float,
}

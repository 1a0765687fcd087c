"""Dynamic quantization and the products with an int32 result, in the order of ORT's arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.ir import ops
from onnxopt.custom_ops.ir.expressions import (
    ROUNDER,
    Expr,
    Load,
    Result,
    Scalar,
    apply,
    as_expr,
    byte_to_float,
    where,
)
from onnxopt.custom_ops.ir.sizes import Shape, product
from onnxopt.custom_ops.ir.tensor import BYTES, FLOAT32, INT32, UINT8, Array, DType, Tensor
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation.products import spatial_operands, with_channels
from onnxopt.passes.translation.site import Site, Translator
from onnxopt.passes.translation.windows import read_window

_HIGHEST_BYTE = 255.0


def _quantized(site: Site, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the bytes, the scale and the zero point that span the range of `x`."""
    reach = site.emit(Result(), FLOAT32, (2,), ops.Range(), [x], exact=True)
    below, above = (Load(reach, (Scalar(end),)) for end in range(2))
    width = above + below
    scale = site.emit(where(width > 0.0, width / _HIGHEST_BYTE, 1.0), FLOAT32, (), exact=True)

    steps = below / scale
    steps = where(steps < _HIGHEST_BYTE, steps, _HIGHEST_BYTE)  # NaN too gives the highest
    zero_point = site.emit(apply("to_byte", steps), UINT8, (), exact=True)

    # Round first: adding the zero point before would move the ties.
    whole = (as_expr(x) / scale + ROUNDER) - (ROUNDER - byte_to_float(zero_point))
    y = site.emit(apply("to_byte", whole), UINT8, x.shape, exact=True)
    return y, scale, zero_point


def _dynamic_quantize(site: Site) -> tuple[Tensor, Tensor, Tensor]:
    return _quantized(site, site.input(0, [FLOAT32]))


@dataclass(frozen=True)
class _Weights:
    """Output channels come first, and each has a zero point."""

    values: Array
    zero_point: Array

    @property
    def sums(self) -> Array:
        """What each output channel gives for an input of ones. It wraps, as ORT's sums do."""
        rows = self.values.reshape(len(self.values), -1)
        sums: Array = rows.sum(axis=1, dtype=np.int64) - rows.shape[1] * self.zero_point
        return sums.astype(INT32)


def _weights(site: Site, output_axis: int, zero_position: int) -> _Weights:
    values = site.constant(1, "weight tensor")
    if values is None or values.dtype not in BYTES or not values.ndim:
        raise Refusal("its weights are not an array of bytes", malformed=True)
    if not values.size:
        raise Refusal("it has no weights")
    values = np.moveaxis(values, output_axis, 0)
    zero_point = site.constant(zero_position, "weight zero point")
    if zero_point is None:
        zero_point = np.zeros((), values.dtype)
    site.require_that(
        zero_point.dtype == values.dtype, "its weights and their zero point differ in type"
    )
    site.require_that(
        zero_point.size in (1, len(values)),
        f"it has {zero_point.size} weight zero points for {len(values)} channels",
    )
    return _Weights(values, np.broadcast_to(zero_point.reshape(-1), len(values)).astype(np.int64))


def _matrix(site: Site, zero_position: int) -> _Weights:
    weights = _weights(site, -1, zero_position)
    if weights.values.ndim != 2:
        raise Refusal("its weights are not one matrix")
    return _Weights(weights.values[..., None], weights.zero_point)


def _input_zero(site: Site, position: int, dtype: DType) -> Tensor:
    if not site.has_input(position):
        return Tensor.of(np.zeros((), dtype))
    zero_point = site.input(position, BYTES, 0)
    site.require_that(zero_point.dtype == dtype, "its input and its zero point differ in type")
    count = product(zero_point.shape)
    if zero_point.rank > 1 or (isinstance(count, int) and count != 1):
        raise Refusal("its input has more than one zero point")
    site.require_equal(count, 1, "its input has more than one zero point")
    return zero_point


def _emit_product(
    site: Site,
    x: Tensor,
    zero_point: Tensor,
    weights: _Weights,
    shape: Shape,
    window: ops.Window | None = None,
    groups: int = 1,
    rescale: Callable[[Expr], Expr] | None = None,
) -> Tensor:
    """Add a convolution, or with no `window` a matrix product. `rescale` makes floats of its sums.

    A zero point that only a run knows is left out of the product, and its share is subtracted.
    """
    sliding, inputs, known = window or ops.POINT, [x], zero_point.data
    sums: Expr = Result()
    if known is None:
        shares = weights.sums.reshape(-1, *[1] * (len(window.kernel) if window else 0))
        sums = sums - as_expr(zero_point) * shares
        if {*sliding.pads_before, *sliding.pads_after} != {0}:
            inputs.append(zero_point)
    conv = ops.Convolution(
        weights.values,
        weights.zero_point,
        np.full(weights.values.shape[1] * groups, 0 if known is None else known.item(), INT32),
        np.zeros(len(weights.values), INT32),
        sliding,
        groups,
        (1,) * len(sliding.kernel),
    )
    producer = conv if window else ops.MatrixProduct(conv)
    if rescale:
        return site.emit(rescale(sums), FLOAT32, shape, producer, inputs, exact=True)
    return site.emit(sums, INT32, shape, producer, inputs, exact=True)


def _conv_integer(site: Site) -> Tensor:
    weights = _weights(site, 0, 3)
    columns, group_channels, *kernel = weights.values.shape
    x, groups = spatial_operands(site, weights.values.shape)
    x = with_channels(site, x, 1, group_channels * groups)
    window, size = read_window(site, kernel, x.shape[2:])
    shape = (x.shape[0], columns, *size)
    return _emit_product(site, x, _input_zero(site, 2, x.dtype), weights, shape, window, groups)


def _emit_matrix_product(
    site: Site,
    x: Tensor,
    zero_point: Tensor,
    weights: _Weights,
    rescale: Callable[[Expr], Expr] | None = None,
) -> Tensor:
    site.require_that(x.rank > 0, "its input has no axes")
    columns, depth, _ = weights.values.shape
    x = with_channels(site, x, x.rank - 1, depth)
    return _emit_product(site, x, zero_point, weights, (*x.shape[:-1], columns), rescale=rescale)


def _matmul_integer(site: Site) -> Tensor:
    weights, x = _matrix(site, 3), site.input(0, BYTES)
    return _emit_matrix_product(site, x, _input_zero(site, 2, x.dtype), weights)


def _rescaling(
    site: Site, weights: _Weights, scales: tuple[Tensor, Tensor], bias_position: int
) -> Callable[[Expr], Expr]:
    """ORT's fusion may put either scale first. Each is one number, or one is for each column."""
    columns = len(weights.values)
    vectors = [scale.shape for scale in scales if scale.shape not in ((), (1,))]
    if vectors not in ([], [(columns,)]):
        raise Refusal("its scales are not one number, times one number or one for each column")
    factor = as_expr(scales[0]) * scales[1]
    if not site.has_input(bias_position):
        return lambda sums: apply("to_float", sums) * factor
    bias = site.input(bias_position, [FLOAT32], 1)
    if bias.shape != (columns,):
        raise Refusal("its bias is not a vector with a number for each column")
    return lambda sums: apply("to_float", sums) * factor + bias


def _dynamic_quantize_matmul(site: Site) -> Tensor:
    weights = _matrix(site, 3)
    x, scale, zero_point = _dynamic_quantize(site)
    rescale = _rescaling(site, weights, (scale, site.input(2, [FLOAT32])), 4)
    return _emit_matrix_product(site, x, zero_point, weights, rescale)


def _matmul_integer_to_float(site: Site) -> Tensor:
    weights, x = _matrix(site, 5), site.input(0, BYTES)
    rescale = _rescaling(site, weights, (site.input(2, [FLOAT32]), site.input(3, [FLOAT32])), 6)
    return _emit_matrix_product(site, x, _input_zero(site, 4, x.dtype), weights, rescale)


TRANSLATORS: dict[str, Translator] = {
    "DynamicQuantizeLinear": _dynamic_quantize,
    "ConvInteger": _conv_integer,
    "MatMulInteger": _matmul_integer,
}
MICROSOFT_TRANSLATORS: dict[str, Translator] = {
    "DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "MatMulIntegerToFloat": _matmul_integer_to_float,
}

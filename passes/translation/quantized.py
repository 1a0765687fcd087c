"""Quantize, Dequantize, and the integer Add and Mul, each in the order of ORT's arithmetic."""

from __future__ import annotations

import numpy as np

from onnxopt.custom_ops.ir.expressions import Expr, apply, as_expr, byte_to_float, round_to_byte
from onnxopt.custom_ops.ir.ops import Conversion
from onnxopt.custom_ops.ir.sizes import Shape
from onnxopt.custom_ops.ir.tensor import BYTES, FLOAT32, FLOATS, Array, DType, Tensor
from onnxopt.passes.normalizing.normal_form import Quantization, quantization_of
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation.elementwise import rounded
from onnxopt.passes.translation.site import Role, Site, Translator


def byte_type(quantization: Quantization) -> DType:
    """Return the type of a quantized output."""
    if (dtype := quantization.integer_type) is None or dtype not in BYTES:
        raise Refusal(f"its output is {dtype}", advice="Quantize activations to 8 bits.")
    return dtype


def _parameters(site: Site, x: Tensor) -> tuple[Array, Array]:
    quantization = quantization_of(site.node)
    scale, zero_point = quantization.along(x.rank)
    if not quantization.is_per_tensor:
        count = max(scale.size, zero_point.size)
        site.require_equal(x.shape[quantization.axis], count, "its scales do not match its axis")
    return scale, zero_point


def _converted(site: Site, x: Tensor, value: Expr, dtype: DType, role: Role) -> Tensor:
    quantization, conversion = quantization_of(site.node), None
    if quantization.is_per_tensor:
        conversion = Conversion(x, float(quantization.scale), int(quantization.zero_point))
    return site.emit(value, dtype, x.shape, role=role, conversion=conversion)


def _quantize(site: Site) -> Tensor:
    x, dtype = site.input(0, FLOATS), byte_type(quantization_of(site.node))
    scale, zero_point = _parameters(site, x)
    value = round_to_byte(rounded(as_expr(x), x.dtype) / scale, dtype, zero_point)
    return _converted(site, x, value, dtype, "quantize")


def _dequantize(site: Site) -> Tensor:
    x, dtype = site.input(0, BYTES), quantization_of(site.node).float_type
    scale, zero_point = _parameters(site, x)
    value = rounded(byte_to_float(x, zero_point) * scale, dtype)
    return _converted(site, x, value, dtype, "dequantize")


def _twin(site: Site) -> Tensor:
    x = site.input(0)
    return site.whole(x, x.shape, role="twin")


def _is_broadcast_innermost(x: Tensor, shape: Shape) -> bool:
    """Tell whether ORT's inner loop sees `x` as one number."""
    aligned = (1,) * (len(shape) - x.rank) + x.shape
    varying = [axis for axis, extent in enumerate(shape) if extent != 1]
    return not varying or aligned[varying[-1]] == 1


def _add(site: Site) -> Tensor:
    assert site.group and site.group.output
    inputs, y = site.inputs(BYTES), site.group.output
    shape = site.broadcast(*(x.shape for x in inputs))
    operands = list(zip(inputs, site.group.inputs, strict=True))
    (a, qa), (b, qb) = operands[::-1] if _is_broadcast_innermost(inputs[0], shape) else operands
    ratio_a, ratio_b = qa.scale / y.scale, qb.scale / y.scale
    zero_a, zero_b, zero_y = (q.zero_point.astype(FLOAT32) for q in (qa, qb, y))
    # One rounding, as in an fma: the product has 32 significant bits, and float64 holds the sum.
    zeros = np.float32(np.float64(ratio_a) * zero_a + np.float64(ratio_b * zero_b))
    total: Expr = apply("fma", byte_to_float(b), ratio_b, zero_y - zeros)
    total = apply("fma", byte_to_float(a), ratio_a, total)
    return site.emit(round_to_byte(total, byte_type(y)), byte_type(y), shape)


def _mul(site: Site) -> Tensor:
    assert site.group and site.group.output
    (a, b), (qa, qb), y = site.inputs(BYTES), site.group.inputs, site.group.output
    # Each factor is below 2**8, so their float product is the integer product.
    product = byte_to_float(a, qa.zero_point) * byte_to_float(b, qb.zero_point)
    value = product * (qa.scale * qb.scale / y.scale) + y.zero_point.astype(FLOAT32)
    dtype = byte_type(y)
    return site.emit(round_to_byte(value, dtype), dtype, site.broadcast(a.shape, b.shape))


GROUP_TRANSLATORS: dict[str, Translator] = {
    "Quantize": _quantize,
    "Dequantize": _dequantize,
    "Twin": _twin,
    "Add": _add,
    "Mul": _mul,
}

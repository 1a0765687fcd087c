"""Pools, reductions and softmax, in float or, within a QDQ group, in int8."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.expressions import (
    Coordinate,
    Expr,
    Result,
    apply,
    as_expr,
    clip,
    round_to_int8,
    where,
)
from onnxopt.custom_ops.ir.float_ops import LogSoftmax, MinMax, SumOfSquares
from onnxopt.custom_ops.ir.sizes import Dim, distance, maximum, product
from onnxopt.custom_ops.ir.tensor import (
    BOOL,
    DTYPES,
    FLOAT32,
    FLOATS,
    INDICES,
    INT8_TYPES,
    INT32,
    INT64,
    DType,
    Tensor,
)
from onnxopt.passes.normalizing.normal_form import Group
from onnxopt.passes.ort_roundings import softmax_divides_in_double
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation.cumsum import cumsum
from onnxopt.passes.translation.quantized import quantized_type, require_int32
from onnxopt.passes.translation.run_time import choose, is_equal
from onnxopt.passes.translation.sampling import require_content
from onnxopt.passes.translation.site import Site, Translator, checked_axis
from onnxopt.passes.translation.windows import auto_pad, per_axis, read_window
from onnxopt.passes.working_graph import OURS, is_op


def _types(site: Site) -> tuple[DType, ...]:
    return INT8_TYPES if site.group else FLOATS


def _input(site: Site, rank: int | None = None) -> Tensor:
    return site.input(0, _types(site), rank)


def _output_type(site: Site, x: Tensor) -> DType:
    if not site.group:
        return x.dtype
    return (
        quantized_type(site.group.output) if site.group.output else site.group.inputs[0].float_type
    )


def _require_sure_fusion(site: Site) -> None:
    """For a group whose integer operator differs from it by more than a rounding."""
    if any(is_op(reader, OURS, "Duplicate") for reader, _ in site.node.outputs[0].uses()):
        raise Refusal("its output is quantized twice, so ONNX Runtime may or may not fuse it")


def _requantized(group: Group, total: Expr, count: Dim) -> Expr:
    """Scale a sum of integers less their zero point, as QLinearGlobalAveragePool does."""
    x, y, divisor = group.inputs[0], group.output, apply("to_float", count)
    if not y:
        return total * x.scale / divisor
    return round_to_int8(total * (x.scale / (divisor * y.scale)), quantized_type(y), y.zero_point)


def _sum_over(site: Site, x: Tensor, axes: Sequence[int], *, mean: bool = True) -> Tensor:
    count = product(x.shape[axis] for axis in axes)
    divisor = maximum(count, 1) if mean else 1  # to ORT the mean of nothing is zero
    value: Expr = Result()
    if site.group:
        site.require(2**23 - count, "it sums more than 2**23 quantized values")
        total = apply("to_float", value - as_expr(count) * site.group.inputs[0].zero_point)
        value = _requantized(site.group, total, divisor)
    elif mean:
        value = value / apply("to_float", divisor)
    elif x.dtype == INT32:  # ORT sums in float64, and saturates
        value = apply("to_int", clip(value, -(2**31), 2**31 - 1))
    shape, dtype = _reduced(x, axes), _output_type(site, x)
    exact = site.node.op_type == "GlobalAveragePool" and dtype == x.dtype in INT8_TYPES
    return site.emit(
        value, dtype, shape, anchors.Sum(tuple(axes)), [x], exact=exact and site.is_as_written
    )


def _min_or_max_over(site: Site, x: Tensor, extreme: MinMax) -> Tensor:
    shape = _reduced(x, extreme.axes)
    if extreme.index:
        require_content(site, x, shape)
        return site.emit(apply("to_long", Result()), INT64, shape, extreme, [x], exact=True)
    value = apply("to_bool", Result()) if x.dtype == BOOL else Result()
    return site.emit(value, x.dtype, shape, extreme, [x])


def _reduced(x: Tensor, axes: Sequence[int]) -> list[Dim]:
    return [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]


def _keeping_dims(site: Site, y: Tensor, axes: Sequence[int]) -> Tensor:
    if site.attribute("keepdims", 1):
        return y
    return site.reshape(y, [extent for axis, extent in enumerate(y.shape) if axis not in axes])


def _reduce(site: Site) -> Tensor:
    op_type = site.node.op_type
    is_min_or_max = op_type in ("ReduceMax", "ReduceMin")
    takes_integers = op_type == "ReduceSum" and not site.group
    x = site.input(
        0, DTYPES if is_min_or_max else (INDICES if takes_integers else ()) + _types(site)
    )
    axes = tuple(sorted({checked_axis(axis, x.rank) for axis in site.integers(1, "axes") or ()}))
    if not axes and not site.attribute("noop_with_empty_axes", 0):
        axes = tuple(range(x.rank))
    if any(x.shape[axis] == 0 for axis in axes):
        raise Refusal("it reduces an empty axis")
    if is_min_or_max:
        y = _min_or_max_over(site, x, MinMax(axes, smallest=op_type == "ReduceMin"))
    elif op_type == "ReduceL2":
        y = site.emit(apply("sqrt", Result()), x.dtype, _reduced(x, axes), SumOfSquares(axes), [x])
    else:
        y = _sum_over(site, x, axes, mean=op_type == "ReduceMean")
    return _keeping_dims(site, y, axes)


def _lp_normalization(site: Site) -> Tensor:
    x = site.input(0, FLOATS)
    axes = (checked_axis(site.attribute("axis", -1), x.rank),)
    site.require_that(site.attribute("p", 2) in (1, 2), "its p is not 1 or 2")
    shape = _reduced(x, axes)
    if site.attribute("p", 2) == 2:
        length = site.emit(apply("sqrt", Result()), FLOAT32, shape, SumOfSquares(axes), [x])
    else:
        magnitudes = site.emit(apply("abs", x), x.dtype, x.shape)
        length = site.emit(Result(), FLOAT32, shape, anchors.Sum(axes), [magnitudes])
    return site.emit(where(apply("equal", length, 0.0), 0.0, as_expr(x) / length), x.dtype, x.shape)


def _arg_min_or_max(site: Site) -> Tensor:
    x = site.input(0, INT8_TYPES + INDICES + FLOATS)
    axes = (checked_axis(site.attribute("axis", 0), x.rank),)
    extreme = MinMax(axes, smallest=site.node.op_type == "ArgMin", index="first")
    if site.attribute("select_last_index", 0):
        extreme = replace(extreme, index="last")
    return _keeping_dims(site, _min_or_max_over(site, x, extreme), axes)


def _global_average_pool(site: Site) -> Tensor:
    x = _input(site)
    site.require_that(x.rank >= 3, "its input has no spatial axis")
    return _sum_over(site, x, range(2, x.rank))


def _window(site: Site, x: Tensor) -> tuple[anchors.Window, anchors.Window, tuple[Dim, ...]]:
    """Return the window as written, the window as a kernel must guard it, and the output shape."""
    site.require_that(x.rank >= 3, "its input has no spatial axis")
    kernel = per_axis(site, "kernel_shape", x.rank - 2, 1)
    window, size = read_window(site, kernel, x.shape[2:])
    if auto_pad(site).startswith("SAME") and max(window.dilations) > 1:
        raise Refusal("runtimes disagree on how auto_pad pads a dilated pool")
    after = []
    for axis, count in enumerate(size):
        end = (count - 1) * window.strides[axis] + (kernel[axis] - 1) * window.dilations[axis] + 1
        overhang = end - window.pads_before[axis] - x.shape[axis + 2] - window.pads_after[axis]
        # With `ceil_mode`, float32 may round the count up even for a stride of 1.
        at_most = max(window.strides[axis] - 1, site.attribute("ceil_mode", 0))
        most = overhang if isinstance(overhang, int) else at_most
        after.append(window.pads_after[axis] + max(most, 0))
    return window, replace(window, pads_after=tuple(after)), (*x.shape[:2], *size)


def _max_pool(site: Site) -> Tensor:
    x = site.input(0, INT8_TYPES + FLOATS, len(site.attribute("kernel_shape", ())) + 2)
    window, guarded, shape = _window(site, x)
    value: Expr = Result()
    if x.dtype in FLOATS and _may_miss_the_image(window):
        is_inside = _taps_inside(x, window, with_pads=False) > 0
        value = where(is_inside, value, np.finfo(FLOAT32).min)
    return site.emit(value, x.dtype, shape, anchors.Pool("max", guarded), [x], exact=True)


def _may_miss_the_image(window: anchors.Window) -> bool:
    """Tell whether the image may fit between the taps of a window."""
    return max(window.dilations) > 1 and any(pad != 0 for pad in window.pads_before)


def _global_max_pool(site: Site) -> Tensor:
    x = site.input(0, INT8_TYPES + FLOATS)
    site.require_that(x.rank >= 3 and 0 not in x.shape[2:], "its input has no pixels")
    return _min_or_max_over(site, x, MinMax(tuple(range(2, x.rank)), keeps_first_nan=False))


def _taps_inside(x: Tensor, window: anchors.Window, *, with_pads: bool) -> Expr:
    """Count the taps of each window that fall on the image, or on it and its padding."""
    count = as_expr(1)
    for axis, (taps, step) in enumerate(zip(window.kernel, window.dilations, strict=True)):
        start = Coordinate(axis + 2) * window.strides[axis] - window.pads_before[axis]
        end = x.shape[axis + 2] + (window.pads_after[axis] if with_pads else 0)
        inside = clip(apply("quotient", as_expr(end + step - 1) - start, step), None, taps)
        if not with_pads:
            inside = inside - apply("quotient", clip(0 - start, 0, None) + (step - 1), step)
        count = count * inside
    return count


def _counts_every_tap(site: Site, window: anchors.Window, guarded: anchors.Window) -> bool:
    """Tell whether ORT divides each window of an average pool by its whole kernel."""
    if not site.attribute("count_include_pad", 0):
        return {*guarded.pads_before, *guarded.pads_after} == {0}
    # Its older float kernel counts even the taps beyond the padding.
    if guarded == window or (site.opset < 19 and not site.attribute("ceil_mode", 0)):
        return True
    # So does QLinearAveragePool, which has no dilations.
    is_integer = bool(site.group and site.group.output and not site.attribute("dilations"))
    if is_integer:
        _require_sure_fusion(site)
    return is_integer


def _average_pool(site: Site) -> Tensor:
    x, group = _input(site, len(site.attribute("kernel_shape", ())) + 2), site.group
    window, guarded, shape = _window(site, x)
    # ORT runs a window that is the whole image as a global pool, which rounds otherwise.
    gaps = [*map(distance, x.shape[2:], window.kernel), *window.pads_before, *window.pads_after]
    is_global = product(is_equal(gap, 0) for gap in gaps)
    if is_global == 1:
        return _sum_over(site, x, range(2, x.rank))
    taps = product(window.kernel)
    count = as_expr(taps)
    if not _counts_every_tap(site, window, guarded):
        count = _taps_inside(x, window, with_pads=bool(site.attribute("count_include_pad", 0)))
    if _may_miss_the_image(window):  # the mean of no taps is zero
        count = clip(count, 1, None)
    value, pool = Result() / apply("to_float", count), anchors.Pool("sum", guarded)
    if group:
        source = group.inputs[0]
        pool = replace(pool, scale=float(source.scale), zero_point=int(source.zero_point))
    if group and (y := group.output):
        require_int32(group.inputs[0].scale * 255 / y.scale)
        value = round_to_int8(value / y.scale + y.zero_point.astype(FLOAT32), quantized_type(y))
        if is_global != 0:
            pool = replace(pool, unscaled=is_global)
            value = choose(is_global, _requantized(group, Result(), taps), value)
    return site.emit(value, _output_type(site, x), shape, pool, [x])


def _byte_softmax(group: Group, axis: int, length: Dim) -> tuple[anchors.Softmax, Expr]:
    """Return QLinearSoftmax's lookup table and rounding. The table fills float32's range."""
    assert group.output
    scale, largest = float(group.inputs[0].scale), np.finfo(FLOAT32).max
    gain = float(np.floor(1 / group.output.scale))
    value = round_to_int8(Result(), quantized_type(group.output), group.output.zero_point)
    if not isinstance(length, int) or not length:  # each length has a table of its own
        return anchors.Softmax(axis, gain=gain, scale=scale), value
    # ORT takes this one logarithm in float32, and the rest of the table in double.
    logarithm = np.float32(np.log(np.float64(largest / np.float32(length))))
    shift = (float(logarithm) - 5) / scale
    exponentials = np.exp((shift - np.arange(256)) * scale).astype(FLOAT32)
    if float(exponentials[0]) * (gain + length) > float(largest):
        raise Refusal("its terms overflow float32 at so fine an output scale")
    return anchors.Softmax(axis, exponentials, gain, softmax_divides_in_double()), value


def _softmax(site: Site) -> Tensor:
    x = original = _input(site)
    flattens = site.attribute("opset", site.opset) < 13
    default = 1 if flattens and not site.attribute("opset") else -1  # QLinearSoftmax has an opset
    axis = checked_axis(site.attribute("axis", default), x.rank)
    if flattens and axis < x.rank - 1:
        x = site.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    softmax = LogSoftmax(axis) if site.node.op_type == "LogSoftmax" else anchors.Softmax(axis)
    value: Expr = Result()
    if site.group:
        _require_sure_fusion(site)
        softmax, value = _byte_softmax(site.group, axis, x.shape[axis])
    y = site.emit(value, _output_type(site, x), x.shape, softmax, [x])
    return y if x is original else site.reshape(y, original.shape)


GROUP_TRANSLATORS: dict[str, Translator] = {
    "AveragePool": _average_pool,
    "GlobalAveragePool": _global_average_pool,
    "ReduceMean": _reduce,
    "ReduceSum": _reduce,
    "Softmax": _softmax,
}
TRANSLATORS = {
    **GROUP_TRANSLATORS,
    "MaxPool": _max_pool,
    "GlobalMaxPool": _global_max_pool,
    "ReduceMax": _reduce,
    "ReduceMin": _reduce,
    "ReduceL2": _reduce,
    "LpNormalization": _lp_normalization,
    "CumSum": cumsum,
    "ArgMax": _arg_min_or_max,
    "ArgMin": _arg_min_or_max,
    "LogSoftmax": _softmax,
}

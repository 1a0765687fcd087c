"""Read the attributes that say how a convolution or a pool slides."""

from __future__ import annotations

from collections.abc import Sequence

from onnxopt.custom_ops.ir.anchors import Window
from onnxopt.custom_ops.ir.sizes import (
    Dim,
    Shape,
    ceil_div,
    is_nonnegative,
    is_positive,
    maximum,
    minimum,
)
from onnxopt.passes.refusal import Code, Refusal
from onnxopt.passes.translation.float_sizes import float_ceil
from onnxopt.passes.translation.site import Site

_CONVOLUTIONS = ("Conv", "ConvInteger")


def per_axis(site: Site, name: str, count: int, least: int) -> tuple[int, ...]:
    """Return an attribute that has `count` values, each `least` (its default) or more."""
    values = tuple(site.attribute(name) or [least] * count)
    if len(values) != count or not all(isinstance(n, int) and n >= least for n in values):
        raise Refusal(
            f"its {name} are {list(values)}, and must be {count} numbers from {least} on",
            Code.MALFORMED,
        )
    return values


def split_padding(total: Dim, mode: str) -> tuple[Dim, Dim]:
    """Share padding between the two ends. SAME_UPPER gives the odd one to the far end."""
    half = total // 2
    return (half, total - half) if mode == "SAME_UPPER" else (total - half, half)


def auto_pad(site: Site) -> str:
    """Return the node's padding mode."""
    mode: str = site.attribute("auto_pad") or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Refusal(f"its auto_pad is {mode!r}", Code.MALFORMED)
    return mode


def read_window(site: Site, kernel: Sequence[int], size: Shape) -> tuple[Window, Shape]:
    """Return the window over an input of the spatial `size`, and the output's size."""
    rank, mode = len(kernel), auto_pad(site)
    strides, dilations = per_axis(site, "strides", rank, 1), per_axis(site, "dilations", rank, 1)
    pads: Shape = per_axis(site, "pads", 2 * rank, 0) if mode == "NOTSET" else (0,) * 2 * rank
    axes: list[tuple[Dim, Dim, Dim]] = []
    for axis, (extent, stride) in enumerate(zip(size, strides, strict=True)):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis], pads[rank + axis]
        if mode.startswith("SAME"):
            count = ceil_div(extent, stride)
            total = (count - 1) * stride + span - extent
            before, after = split_padding(total if span >= stride else maximum(total, 0), mode)
            if stride - span > 1:
                before -= _skipped_pixels(site, -total)
        elif site.node.op_type in _CONVOLUTIONS:
            room = extent + before + after - span
            site.require(room, "its input is smaller than its kernel")
            count = room // stride + 1
        else:
            count = _pool_windows(site, extent, span, stride, before, after)
        axes.append((before, after, count))
    pads_before, pads_after, output_size = zip(*axes, strict=True)
    return Window(tuple(kernel), strides, dilations, pads_before, pads_after), output_size


def _skipped_pixels(site: Site, left_over: Dim) -> Dim:
    """Where strides leave pixels over, ORT skips about half of them at the start."""
    kept = int(site.node.op_type in _CONVOLUTIONS) + int(auto_pad(site) == "SAME_LOWER")
    return maximum(left_over - kept, 0) // 2


def _pool_windows(site: Site, extent: Dim, span: int, stride: int, before: Dim, after: Dim) -> Dim:
    """Count a pool's windows along an axis.

    ORT's division rounds toward zero. So an input that is less than a stride too small still has
    one window, and one that is less than two strides too small has none.
    """
    room, message = extent + before + after - span, "its input is smaller than its kernel"
    if site.attribute("ceil_mode", 0):  # but no window starts in the padding at the far end
        count, most = float_ceil(site, room, stride) + 1, ceil_div(extent + before, stride)
        site.require(most + 1 - count, "float32 rounds its size up by whole windows of padding")
        count = minimum(count, most)
    elif stride == 1 or is_nonnegative(before + after - span + 1):
        count = room // stride + 1
    else:
        site.require(room + 2 * stride - 1, message)
        return maximum(room, 0) // stride + is_positive(room + stride)
    site.require(count, message)
    return count

"""Which convolutions can take a prologue, how it loads, and where it pays."""

from __future__ import annotations

from onnxopt.custom_ops.ir.ops import FusedOp
from onnxopt.custom_ops.ir.sizes import Hint, round_up
from onnxopt.custom_ops.lowering.context import Context, at_least_one
from onnxopt.custom_ops.lowering.emission.draft import Member
from onnxopt.custom_ops.lowering.layers import (
    Layer,
    convolution_of,
    has_one_zero,
    is_pointwise,
)
from onnxopt.custom_ops.lowering.tiling.gpu_spec import LAUNCH_US
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule

# Microseconds of one SM for an element of a prologue. Estimated, as are the next two.
_IN_VECTORS, _GATHERED = 5e-5, 7e-5
_SAVED_LAUNCH_US = 0.8 * LAUNCH_US  # less than all of it, so that a fusion wins by a margin
_SAVED_TRIPS = 3  # of the prologue's output through memory


def takes_prologues(op: FusedOp) -> bool:
    """Tell whether `gemm.patches` can run the prologue of a convolution, if it has one."""
    conv = convolution_of(op)
    if not conv or not op.prologues:
        return conv is not None
    if op.prologues[0].preamble:  # the epilogue would read a scale that another block stores
        return False
    # One that stores its result must meet each element once.
    is_storable = is_pointwise(conv) or op.prologues[0].is_exact
    return conv.groups == 1 and has_one_zero(conv) and is_storable


def is_channels_first(context: Context, op: FusedOp) -> bool:
    """Tell whether a convolution's prologue reads a tensor whose channels are not innermost."""
    sources = [context.view(x).expanded(p.output.shape) for p in op.prologues for x in p.reads]
    return any(x.inner_axis != Layer.of(context, op).inner_axis for x in sources)


def gathers(context: Context, op: FusedOp) -> bool:
    """Tell whether a convolution's prologue loads single elements, and not vectors."""
    has_taps = bool(op.prologues) and Layer.of(context, op).weights.taps > 1
    return has_taps or is_channels_first(context, op)


def loading(context: Context, op: FusedOp, layer: dict[str, Member]) -> dict[str, Member]:
    """Return a kernel's `layer`, with the order in which its prologue is to load."""
    return {**layer, "BY_PIXEL": int(is_channels_first(context, op))}


def prologue_pays(context: Context, op: FusedOp, hint: Hint, tile: Schedule, blocks: int) -> bool:
    """A prologue saves a launch and a tensor, but runs for each tap and each column tile."""
    if not op.prologues:
        return True
    (prologue,), layer = op.prologues, Layer.of(context, op)
    cost = _GATHERED if gathers(context, op) else _IN_VECTORS
    elements = context.gpu.waves(blocks) * tile.rows * round_up(layer.depth, tile.depth)
    saved_bytes = _SAVED_TRIPS * at_least_one(prologue.output.length, hint)
    return saves_time(elements * cost - saved_bytes / context.gpu.bytes_per_us)


def saves_time(prologue_us: float) -> bool:
    """Tell whether a prologue that costs so much is better than a launch."""
    return prologue_us < _SAVED_LAUNCH_US


def staged_bytes(op: FusedOp) -> int:
    """Return the bytes that are loaded for an element of a convolution's input."""
    return sum(x.dtype.itemsize for prologue in op.prologues for x in prologue.reads) or 1

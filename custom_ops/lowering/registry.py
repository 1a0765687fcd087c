"""Every kernel, and what follows from their records for any operator."""

from __future__ import annotations

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.float_ops import FloatConvolution
from onnxopt.custom_ops.ir.ops import FusedOp
from onnxopt.custom_ops.ir.sizes import Dim, product
from onnxopt.custom_ops.ir.tensor import DTYPES, FLOAT64
from onnxopt.custom_ops.lowering.context import Context
from onnxopt.custom_ops.lowering.kernel_record import KernelRecord
from onnxopt.custom_ops.lowering.per_kernel.attention import Attention
from onnxopt.custom_ops.lowering.per_kernel.conv import Conv
from onnxopt.custom_ops.lowering.per_kernel.conv_chain import ConvChain
from onnxopt.custom_ops.lowering.per_kernel.conv_window import ConvWindow
from onnxopt.custom_ops.lowering.per_kernel.depthwise import Depthwise
from onnxopt.custom_ops.lowering.per_kernel.direct import Direct
from onnxopt.custom_ops.lowering.per_kernel.elementwise import Elementwise, ElementwiseGroup
from onnxopt.custom_ops.lowering.per_kernel.flash_decoding import FlashDecoding
from onnxopt.custom_ops.lowering.per_kernel.float_conv import FloatConv, FloatDirect
from onnxopt.custom_ops.lowering.per_kernel.gemv import Gemv
from onnxopt.custom_ops.lowering.per_kernel.norm import Norm
from onnxopt.custom_ops.lowering.per_kernel.pool import Pool
from onnxopt.custom_ops.lowering.per_kernel.product import Product
from onnxopt.custom_ops.lowering.per_kernel.recurrent import Recurrent
from onnxopt.custom_ops.lowering.per_kernel.reduce import MinMax, Reduce
from onnxopt.custom_ops.lowering.per_kernel.scan import Scan
from onnxopt.custom_ops.lowering.per_kernel.scatter import ScatterIndex, ScatterReduce
from onnxopt.custom_ops.lowering.per_kernel.softmax import Softmax

KERNELS: tuple[type[KernelRecord], ...] = (
    ConvWindow,
    ConvChain,
    Depthwise,
    Gemv,
    Conv,
    Direct,
    FloatConv,
    FloatDirect,
    Product,
    FlashDecoding,
    Attention,
    Norm,
    Pool,
    Reduce,
    MinMax,
    Scan,
    ScatterIndex,
    ScatterReduce,
    Recurrent,
    Softmax,
    Elementwise,
    ElementwiseGroup,
)
"""Of those that take an operator, the first that has a default runs it."""


def records_for(op: FusedOp) -> list[type[KernelRecord]]:
    """Return the kernels that can run all of `op` in one launch."""
    return [record for record in KERNELS if record.takes(op)]


def has_kernel(op: FusedOp) -> bool:
    """Tell whether there is any."""
    return any(record.takes(op) for record in KERNELS)


def refusal(op: FusedOp) -> str | None:
    """Return why no kernel can run an operator of one stage, or None if one can."""
    for tensor in (*op.reads, op.output):
        # A float64 can be loaded, in order to be cast.
        if tensor.dtype not in DTYPES and (tensor.dtype != FLOAT64 or tensor is op.output):
            return f"no kernel handles {tensor.dtype} tensors"
    if isinstance(op.anchor, anchors.Convolution | FloatConvolution | anchors.Pool):
        if len(op.anchor.window.kernel) > 3:
            return "no kernel handles more than three spatial axes"
        image = product(op.inputs[0].shape[1:])
        if isinstance(image, int) and image >= 2**30:
            return "one image of the batch has over 2**30 elements"
    return None


def inner_axis(op: FusedOp) -> int | None:
    """Return the axis that the kernel of an unfused operator wants innermost."""
    return next((record.inner_axis(op) for record in records_for(op)), None)


def operations(op: FusedOp) -> Dim:
    """Return the arithmetic of all of `op`."""
    return sum(record.operations(part) for part in op.unfused() for record in records_for(part)[:1])


def bytes_moved(context: Context, op: FusedOp) -> Dim:
    """Return what one launch for all of `op` reads and writes, counting each byte once."""
    weights = (
        record.weight_bytes(part) for part in op.unfused() for record in records_for(part)[:1]
    )
    return sum(weights) + sum(context.view(x).footprint for x in (*op.reads, *op.writes))

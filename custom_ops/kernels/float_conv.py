"""Dense and grouped convolution, and MatMul, of floats on tensor cores.

It is the implicit GEMM of `gemm`. The input may lie in any layout, so a network's first layer
reads its image in place.
"""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels.gemm import filter_tile
from onnxopt.custom_ops.kernels.intrinsics import float_dot
from onnxopt.custom_ops.kernels.tiling import (
    await_inputs,
    store_sibling,
    tap_position,
    tile_position,
    window_origin,
)


@triton.jit
def float_conv(
    layer,  # see `FloatLayerRecord.layer`
    loop_end,
    row_count,
    arguments,
    EPILOGUE: tl.constexpr,
    SECOND_EPILOGUE: tl.constexpr,  # of a sibling, as is the next
    THIRD_EPILOGUE: tl.constexpr,
    DEPENDENT: tl.constexpr,
    SECOND_START: tl.constexpr,
    THIRD_START: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,  # no tile has columns of two groups
    BLOCK_DEPTH: tl.constexpr,
):
    await_inputs(DEPENDENT)
    row_tile, column_tile = tile_position(layer.COLUMNS, BLOCK_COLUMNS)
    rows = row_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = column_tile * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    image, origin = window_origin(tl.minimum(rows, row_count - 1), layer.window)
    x = layer.x + image.to(tl.int64) * layer.window.strides[0]
    if layer.GROUPS > 1:
        group = column_tile * BLOCK_COLUMNS // (layer.COLUMNS // layer.GROUPS)
        x += group * layer.CHANNELS * layer.channel_stride

    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, loop_end, BLOCK_DEPTH):
        depth = start + tl.arange(0, BLOCK_DEPTH)[None, :]
        if layer.TAPS == 1:
            tap = 0
        elif layer.CHANNELS % BLOCK_DEPTH == 0:
            tap = start // layer.CHANNELS
        else:
            tap = depth // layer.CHANNELS
        channel = depth - tap * layer.CHANNELS
        offset, live = tap_position(origin, tap, layer.window)
        if layer.TAPS * layer.CHANNELS % BLOCK_DEPTH != 0:
            live = live & (depth < layer.TAPS * layer.CHANNELS)
        pixels = tl.load(x + (offset + channel * layer.channel_stride), mask=live, other=0)
        filters = filter_tile(layer, columns, start, BLOCK_DEPTH)
        total = float_dot(pixels, filters, total)
    live, first = rows < row_count, column_tile * BLOCK_COLUMNS
    store_sibling(
        total, rows, columns, live, arguments, first,
        EPILOGUE, SECOND_EPILOGUE, THIRD_EPILOGUE, SECOND_START, THIRD_START,
    )  # fmt: skip

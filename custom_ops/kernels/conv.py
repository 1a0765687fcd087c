"""Dense and grouped convolution, and matrix products, as an implicit GEMM on int8 tensor cores.

Rows are output pixels and columns are output channels. The reduction runs over each tap's
channels in turn, so a tile of it can span taps, and 3 or 66 channels waste little.

A tap outside the image must read the input's zero point. Loading with `other=zero_point` would
stop the loads from being asynchronous, which nearly doubles the time. Instead such a tap points
into `padding`, a constant full of the zero point. Rows point at different cache lines of it, so
that no one slice of the L2 cache serves them all.
"""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels.fragments import (
    columns_by_thread,
    shuffled_columns,
    shuffled_rows,
    unshuffled,
)
from onnxopt.custom_ops.kernels.tiling import store, tap_position, tile_position, window_origin


@triton.jit
def conv(
    x,
    weights,  # [COLUMNS, WEIGHT_PITCH]
    weight_zero,  # None where it is folded into the weights
    bias,  # with the input zero point's share folded in, and padded to whole tiles
    padding,  # [PADDING_SHAPE]; None where there is no border, or the zero point is 0
    row_count,
    loop_end,  # WEIGHT_PITCH. The compiler would unroll the whole loop if it knew
    input_size,
    output_size,
    strides,  # in units of VECTOR bytes, which tells the compiler how wide a load can be
    pads,
    arguments,
    EPILOGUE: tl.constexpr,
    VECTOR: tl.constexpr,
    CHANNELS: tl.constexpr,  # of one group, padded
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    WEIGHT_PITCH: tl.constexpr,
    PADDING_SHAPE: tl.constexpr,
    KERNEL: tl.constexpr,
    STRIDES: tl.constexpr,
    DILATIONS: tl.constexpr,
    GAPS: tl.constexpr,
    PADDED: tl.constexpr,
    ROW_WARPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
):
    DEPTH: tl.constexpr = KERNEL[0] * KERNEL[1] * KERNEL[2] * CHANNELS
    WIDTH: tl.constexpr = 64 if BLOCK_COLUMNS == 128 else BLOCK_COLUMNS
    row_tile, column_tile = tile_position(COLUMNS, BLOCK_COLUMNS)
    local_rows = tl.arange(0, BLOCK_ROWS)[:, None]
    local_depth = tl.arange(0, BLOCK_DEPTH)
    rows = row_tile * BLOCK_ROWS + shuffled_rows(BLOCK_ROWS, ROW_WARPS)
    columns = column_tile * BLOCK_COLUMNS + shuffled_columns(BLOCK_COLUMNS, WIDTH)

    # Rows and columns past the end repeat real ones, which costs less than masking them.
    image, origin = window_origin(tl.minimum(rows, row_count - 1), output_size, pads, STRIDES)
    filters = columns if COLUMNS % BLOCK_COLUMNS == 0 else columns % COLUMNS
    x += image.to(tl.int64) * strides[0] * VECTOR
    if GROUPS > 1:
        x += column_tile * BLOCK_COLUMNS // (COLUMNS // GROUPS) * CHANNELS
    weights += filters.to(tl.int64) * WEIGHT_PITCH + local_depth[:, None]

    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.int32)
    input_total = tl.zeros((BLOCK_ROWS, 16), tl.int32)
    for start in range(0, loop_end, BLOCK_DEPTH):
        depth = start + local_depth
        if DEPTH == CHANNELS:
            tap, channel = 0, depth[None, :]
        elif CHANNELS % BLOCK_DEPTH == 0:
            tap = start // CHANNELS
            channel = depth[None, :] - tap * CHANNELS  # with %, Triton 3.6 loads single bytes
        else:
            tap = depth[None, :] // CHANNELS
            channel = depth[None, :] % CHANNELS
        offset, inside = tap_position(
            origin, tap, input_size, strides, KERNEL, DILATIONS, GAPS, PADDED
        )
        pixels = x + (offset * VECTOR + channel)
        if padding is not None:
            line = local_rows % PADDING_SHAPE[0] * PADDING_SHAPE[1]
            pixels = tl.where(inside, pixels, padding + line + local_depth[None, :])
            inside = tl.full((1, 1), 1, tl.int1)
        if DEPTH % BLOCK_DEPTH == 0:
            a = tl.load(pixels, mask=inside, other=0)
            b = tl.load(weights + start)
        else:
            a = tl.load(pixels, mask=inside & (depth[None, :] < DEPTH), other=0)
            b = tl.load(weights + start, mask=depth[:, None] < WEIGHT_PITCH, other=0)
        total = tl.dot(a, b, total, out_dtype=tl.int32)
        if weight_zero is not None:
            ones = tl.full((BLOCK_DEPTH, 16), 1, tl.int8)
            input_total = tl.dot(a, ones, input_total, out_dtype=tl.int32)

    if weight_zero is not None:
        total -= tl.max(input_total, axis=1, keep_dims=True) * tl.load(weight_zero + filters)

    parts = unshuffled(total, ROW_WARPS, WIDTH)
    rows = row_tile * BLOCK_ROWS + local_rows
    for part in tl.static_range(BLOCK_COLUMNS // WIDTH):
        columns = column_tile * BLOCK_COLUMNS + part * WIDTH + columns_by_thread(WIDTH)
        result = parts[part] + tl.load(bias + columns)
        store(EPILOGUE(result, rows, columns, rows < row_count, arguments))

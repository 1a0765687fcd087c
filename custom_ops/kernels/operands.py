"""Multiply tiles of two activations, which generated functions load in any layout.

A `product` is the named tuple that `lowering.operands.Operands.arguments` describes. It has two
accumulators: `(left - left_zero) @ right`, and the row sums of `left`, from which the right zero
point's share follows at the end. Tiles hold zeros beyond their tensors.
"""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels.intrinsics import float_dot
from onnxopt.custom_ops.kernels.tiling import split_index, tile_position


@triton.jit
def load(LOAD: tl.constexpr, operand, image, rows, columns, arguments):
    """Return a tile of one operand, as int8 or as floats."""
    live = tl.full(rows.shape, 1, tl.int1) if operand.WHOLE_ROWS else rows < operand.rows
    tile = LOAD(0, rows, columns, live, arguments, image)
    tile = tl.broadcast_to(tile, (rows.shape[0], columns.shape[1]))
    if not operand.PLAIN:  # a plain load has filled in the zeros, and may stay asynchronous
        tile = tl.where(live & (columns < operand.columns), tile, tl.zeros_like(tile))
    return tile


@triton.jit
def zero_accumulators(product, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return both accumulators, as zeros."""
    TYPE: tl.constexpr = tl.int32 if product.INTEGERS else tl.float32
    return tl.zeros((ROWS, COLUMNS), TYPE), tl.zeros((ROWS, 16), TYPE)


@triton.jit
def _dot(left, right, total):
    if left.dtype.is_floating():
        total = float_dot(left, right, total)
    else:
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    return total


@triton.jit
def _zero_point(operand):
    """Return it as it applies to the operand's int8."""
    zero = 0
    if operand.zero is not None:
        zero = tl.load(operand.zero).to(tl.int32) - operand.ZERO_SHIFT
    return zero


@triton.jit
def accumulate(product, left, right, depth, sums):
    """Add `left @ right` to the accumulators. `depth` numbers the rows of `right`."""
    total, left_total = sums
    total = _dot(left, right, total)
    if product.left.zero is not None:
        # Tensor cores subtract it too. Minus -128 is no int8, so that takes two halves.
        minus = -_zero_point(product.left)
        for part in tl.static_range(product.ZERO_PARTS):
            share = ((minus + part) >> (product.ZERO_PARTS - 1)).to(tl.int8)
            total = _dot(tl.full(left.shape, share, tl.int8), right, total)
    if product.right.zero is not None:
        ones = tl.full((left.shape[1], 16), 1, tl.int8)
        if not product.right.WHOLE_ROWS:
            ones = tl.where(depth < product.right.rows, ones, tl.zeros_like(ones))
        left_total = _dot(left, ones, left_total)
    return total, left_total


@triton.jit
def result_of(product, sums):
    """Return the MatMul's result, once the accumulators are complete."""
    total, left_total = sums
    if product.right.zero is not None:
        depth = tl.cast(product.left.columns, tl.int32)
        centred = tl.max(left_total, axis=1, keep_dims=True) - depth * _zero_point(product.left)
        total -= centred * _zero_point(product.right)
    return total


@triton.jit
def tile_product(
    product,
    image,
    right_image,
    rows,
    columns,
    arguments,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    STEP: tl.constexpr,
):
    """Return a tile of the MatMul's result."""
    sums = zero_accumulators(product, rows.shape[0], columns.shape[1])
    for start in range(0, product.loop_end, STEP):
        depth = start + tl.arange(0, STEP)
        left = load(LEFT, product.left, image, rows, depth[None, :], arguments)
        right = load(RIGHT, product.right, right_image, depth[:, None], columns, arguments)
        sums = accumulate(product, left, right, depth[:, None], sums)
    return result_of(product, sums)


@triton.jit
def block_position(row_count, column_count, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """Return this block's matrix, and its rows and columns there."""
    tile, column_tile = tile_position(column_count, BLOCK_COLUMNS)
    image, row_tile = split_index(tile, (row_count + BLOCK_ROWS - 1) // BLOCK_ROWS)
    rows = row_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    return image, rows, column_tile * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]

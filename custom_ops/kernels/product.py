"""A batched MatMul of two activations, in int8 or floats."""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels.operands import block_position, tile_product
from onnxopt.custom_ops.kernels.tiling import await_inputs, store


@triton.jit
def product(
    operands,
    arguments,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    EPILOGUE: tl.constexpr,
    DEPENDENT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
):
    await_inputs(DEPENDENT)
    row_count, column_count = operands.left.rows, operands.right.columns
    image, rows, columns = block_position(row_count, column_count, BLOCK_ROWS, BLOCK_COLUMNS)
    result = tile_product(
        operands, image, image, rows, columns, arguments, LEFT, RIGHT, BLOCK_DEPTH
    )
    store(EPILOGUE(result, rows, columns, rows < row_count, arguments, image))

"""Two small matrix products, one after the other, as a squeeze-excite has them.

Each block computes the whole hidden layer of its rows, and its own columns of the second product.
"""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels.gemm import filter_tile, prefetch_filters, product
from onnxopt.custom_ops.kernels.tiling import await_inputs, store, tile_position


@triton.jit
def conv_chain(
    layer,
    second,
    row_count,
    arguments,
    PROLOGUE: tl.constexpr,
    MIDDLE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    DEPENDENT: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
):
    row_tile, column_tile = tile_position(second.COLUMNS, BLOCK_COLUMNS)
    first = column_tile * BLOCK_COLUMNS
    if DEPENDENT:
        prefetch_filters(layer, 0, HIDDEN)
    await_inputs(DEPENDENT)
    rows = row_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = first + tl.arange(0, BLOCK_COLUMNS)[None, :]
    units = tl.arange(0, HIDDEN)[None, :]
    live = rows < row_count

    weights = filter_tile(second, columns, 0, HIDDEN)  # asked for early, to hide the wait
    real_rows = tl.minimum(rows, row_count - 1)
    total = product(layer, real_rows, units, first, arguments, PROLOGUE, BLOCK_DEPTH)
    hidden = MIDDLE(total + tl.load(layer.bias + units), rows, units, live, arguments)
    total = tl.dot(hidden, weights, out_dtype=tl.int32) + tl.load(second.bias + columns)
    store(EPILOGUE(total, rows, columns, live, arguments))

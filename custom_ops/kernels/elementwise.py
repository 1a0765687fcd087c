"""The kernel with no anchor: its epilogue loads, computes and stores."""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels.tiling import await_inputs, store, tile_position


@triton.jit
def elementwise(
    row_count,
    column_count,
    arguments,
    EPILOGUE: tl.constexpr,
    DEPENDENT: tl.constexpr,
    ONLY_READS: tl.constexpr,  # to find a range
    LONG_COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    await_inputs(DEPENDENT)
    row_tile, column_tile = tile_position(column_count, BLOCK_COLUMNS)
    run_tile(
        row_tile, column_tile, row_count, arguments,
        EPILOGUE, ONLY_READS, LONG_COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS,
    )  # fmt: skip


@triton.jit
def run_tile(
    row_tile,
    column_tile,
    row_count,
    arguments,
    EPILOGUE: tl.constexpr,
    ONLY_READS: tl.constexpr,
    LONG_COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Do one block's work."""
    if LONG_COLUMNS:
        column_tile = column_tile.to(tl.int64)
    rows = row_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = column_tile * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    if ONLY_READS:
        EPILOGUE(0, rows, columns, rows < row_count, arguments)
    else:
        store(EPILOGUE(0, rows, columns, rows < row_count, arguments))

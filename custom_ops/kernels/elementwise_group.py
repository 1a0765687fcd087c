"""Independent elementwise operators in one launch. Each has a range of the blocks."""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels.elementwise import run_tile
from onnxopt.custom_ops.kernels.tiling import await_inputs, split_index


@triton.jit
def elementwise_group(
    parts,  # each has the sizes and the tile of an `elementwise`
    arguments,
    EPILOGUE: tl.constexpr,
    LATER: tl.constexpr,  # an EPILOGUE for each of the other parts
    DEPENDENT: tl.constexpr,
):
    await_inputs(DEPENDENT)
    block = tl.program_id(0)
    for index in tl.static_range(len(parts)):
        block = _run_part(
            parts[index], block, arguments, LATER[index - 1].EPILOGUE if index else EPILOGUE
        )


@triton.jit
def _run_part(part, block, arguments, EPILOGUE: tl.constexpr):
    """Run a block, if it is this part's. Return its number among the later parts' blocks."""
    column_tiles = (part.column_count + part.BLOCK_COLUMNS - 1) // part.BLOCK_COLUMNS
    column_tiles = tl.cast(column_tiles, tl.int32)
    blocks = (part.row_count + part.BLOCK_ROWS - 1) // part.BLOCK_ROWS * column_tiles
    if (block >= 0) & (block < blocks):
        row_tile, column_tile = split_index(block, column_tiles)
        run_tile(
            row_tile, column_tile, part.row_count, arguments,
            EPILOGUE, part.ONLY_READS, part.LONG_COLUMNS, part.BLOCK_ROWS, part.BLOCK_COLUMNS,
        )  # fmt: skip
    return block - blocks

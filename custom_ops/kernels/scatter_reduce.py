"""A scatter with a reduction. Each row is a place, and walks the linked list of its updates."""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels.tiling import await_inputs, store, tile_position


@triton.jit
def scatter_reduce(
    x,
    updates,
    chains,  # each place's first update, then each update's next, numbered from the last
    row_count,
    column_count,
    update_count,
    strides,
    update_strides,
    arguments,
    EPILOGUE: tl.constexpr,
    DEPENDENT: tl.constexpr,
    REDUCTION: tl.constexpr,  # 0 to 3 for add, mul, min and max
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    await_inputs(DEPENDENT)
    row_tile, column_tile = tile_position(column_count, BLOCK_COLUMNS)
    rows = row_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = column_tile * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    live, is_real = rows < row_count, columns < column_count
    x += rows.to(tl.int64) * strides[0] + columns.to(tl.int64) * strides[1]
    updates += columns.to(tl.int64) * update_strides[1]

    total = tl.load(x, mask=live & is_real, other=0)
    number = tl.load(chains + rows, mask=live, other=0)
    while tl.max(number) > 0:
        goes_on = number > 0
        offsets = (update_count - number).to(tl.int64) * update_strides[0]
        update = tl.load(updates + offsets, mask=goes_on & is_real, other=0)
        if REDUCTION == 0:
            update = total + update
        elif REDUCTION == 1:
            update = total * update
        elif REDUCTION == 2:  # as in ORT, the update wins where either is NaN
            update = tl.where(total < update, total, update)
        else:
            update = tl.where(total > update, total, update)
        total = tl.where(goes_on, update, total)
        number = tl.load(chains + row_count + number - 1, mask=goes_on, other=0)
    store(EPILOGUE(total, rows, columns, live, arguments))

"""Invert a scatter's indices, into zeroed memory. The epilogue only says where an entry lies.

The last update of a place has the largest number, so an atomic maximum finds it. Links need an
order: one block takes the tiles in turn, and compares the places within each.
"""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels.intrinsics import flag
from onnxopt.custom_ops.kernels.tiling import await_inputs, store


@triton.jit
def places_of(indices, rows, live, strides, extents, fault):
    """Return the place that each row of the indices names, or -1 if none."""
    indices += rows.to(tl.int64) * strides[0]
    places, is_valid = tl.zeros(rows.shape, tl.int32), live
    for axis in tl.static_range(len(extents)):
        index = tl.load(indices, mask=live, other=0)
        indices += strides[1]
        index = tl.where(index < 0, index + extents[axis], index)
        is_valid = is_valid & (index >= 0) & (index < extents[axis])
        places = places * extents[axis] + index.to(tl.int32)
    flag(fault, live & ~is_valid)
    return tl.where(is_valid, places, -1)


@triton.jit
def scatter_index(
    indices,
    fault,
    row_count,
    place_count,
    strides,
    extents,
    arguments,
    EPILOGUE: tl.constexpr,
    DEPENDENT: tl.constexpr,
    LINKS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    await_inputs(DEPENDENT)
    tile = tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.zeros((1, 1), tl.int32)
    if not LINKS:
        rows = tl.program_id(0) * BLOCK_ROWS + tile
        places = places_of(indices, rows, rows < row_count, strides, extents, fault)
        heads, numbers, mask = EPILOGUE(rows + 1, places, column, places >= 0, arguments)
        tl.atomic_max(heads, numbers, mask=mask, sem="relaxed")
    else:
        for start in range(0, row_count, BLOCK_ROWS):
            own, others = start + tile + 1, start + tl.arange(0, BLOCK_ROWS)[None, :] + 1
            live = own <= row_count
            places = places_of(indices, row_count - own, live, strides, extents, fault)
            alike = tl.where(places == tl.trans(places), others, 0)
            link = tl.max(tl.where(alike < own, alike, 0), axis=1, keep_dims=True)
            # Each place's lowest number in the tile links to the earlier tiles, for all of them.
            highest, is_lowest = tl.max(alike, axis=1, keep_dims=True), (link == 0) & (places >= 0)
            heads, numbers, mask = EPILOGUE(highest, places, column, is_lowest, arguments)
            earlier = tl.atomic_max(heads, numbers, mask=mask, sem="relaxed")
            # Links only ever fall, even if a launch is repeated to time it, so no walk is endless.
            link = tl.where(is_lowest & (earlier < own), earlier, link)
            store(EPILOGUE(link, place_count + own - 1, column, live, arguments))
            tl.debug_barrier()  # the next tile's atomics come after these

"""Index arithmetic that the kernels share."""

import triton
import triton.language as tl


@triton.jit
def tile_position(column_count, BLOCK_COLUMNS: tl.constexpr):
    """Return this program's row tile and column tile.

    Columns run fastest, so that programs which read the same rows meet in the L2 cache.
    """
    column_tiles = tl.cast((column_count + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS, tl.int32)
    return tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles


@triton.jit
def split_index(index, extent):
    """Return the quotient and the remainder. Unsigned, a division takes fewer instructions."""
    outer = (index.to(tl.uint32) // tl.cast(extent, tl.uint32)).to(tl.int32)
    return outer, index - outer * extent


@triton.jit
def window_origin(rows, output_size, pads, STRIDES: tl.constexpr):
    """Return the image of each output pixel, and its window's first depth, row and column."""
    lines, column = split_index(rows, output_size[2])
    planes, line = split_index(lines, output_size[1])
    image, plane = split_index(planes, output_size[0])
    return image, (
        plane * STRIDES[0] - pads[0],
        line * STRIDES[1] - pads[1],
        column * STRIDES[2] - pads[2],
    )


@triton.jit
def tap_position(
    origin,
    tap,
    input_size,
    strides,
    KERNEL: tl.constexpr,
    DILATIONS: tl.constexpr,
    GAPS: tl.constexpr,
    PADDED: tl.constexpr,
):
    """Return the offset within its image of each window's tap, and whether a pixel is there."""
    offset = tl.zeros(origin[0].shape, tl.int32)
    inside = offset == 0
    for axis in tl.static_range(2, -1, -1):
        coordinate = origin[axis]
        if KERNEL[axis] > 1:
            coordinate = coordinate + tap % KERNEL[axis] * DILATIONS[axis]
            tap = tap // KERNEL[axis]
        if PADDED[axis]:
            # One unsigned comparison tests both ends.
            extent = tl.cast((input_size[axis] - 1) * GAPS[axis] + 1, tl.uint32)
            inside = inside & (coordinate.to(tl.uint32) < extent)
        if GAPS[axis] > 1:
            inside = inside & (coordinate % GAPS[axis] == 0)
            coordinate = coordinate // GAPS[axis]
        offset = offset + coordinate * strides[axis + 1]
    return offset, inside


@triton.jit
def store(result):
    """Store what an epilogue returned."""
    pointers, values, mask = result
    tl.store(pointers, values, mask=mask)

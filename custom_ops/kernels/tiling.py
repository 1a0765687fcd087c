"""What the kernels share: index arithmetic, the start and the end.

A `window` is the named tuple that `lowering.windows.Sliding.arguments` describes.
"""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels.intrinsics import widen_range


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
def window_origin(rows, window):
    """Return the image of each output pixel, and its window's first depth, row and column."""
    lines, column = split_index(rows, window.output_size[2])
    planes, line = split_index(lines, window.output_size[1])
    image, plane = split_index(planes, window.output_size[0])
    return image, pixel_origin(plane, line, column, window)


@triton.jit
def pixel_origin(plane, line, column, window):
    """Return the first depth, row and column of the window of an output pixel."""
    return (
        plane * window.STRIDES[0] - window.pads[0],
        line * window.STRIDES[1] - window.pads[1],
        column * window.STRIDES[2] - window.pads[2],
    )


@triton.jit
def tap_position(origin, tap, window):
    """Return the offset within its image of each window's tap, and whether a pixel is there."""
    offset = tl.zeros(origin[0].shape, tl.int32)
    inside = offset == 0
    for axis in tl.static_range(2, -1, -1):
        coordinate = origin[axis]
        if window.KERNEL[axis] > 1:
            coordinate = coordinate + tap % window.KERNEL[axis] * window.DILATIONS[axis]
            tap = tap // window.KERNEL[axis]
        if window.PADDED[axis]:
            extent = (window.input_size[axis] - 1) * window.GAPS[axis] + 1
            if window.GAPS[axis] > 1:  # that of an empty axis is negative
                extent = tl.maximum(extent, 0)
            # One unsigned comparison tests both ends.
            inside = inside & (coordinate.to(tl.uint32) < tl.cast(extent, tl.uint32))
        if window.GAPS[axis] > 1:
            inside = inside & (coordinate % window.GAPS[axis] == 0)
            coordinate = coordinate // window.GAPS[axis]
        offset = offset + coordinate * window.strides[axis + 1]
    return offset, inside


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr):
    """Programmatic dependent launch: let the next kernel start, and wait for the previous one.

    Only constants may be touched before this.
    """
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def store(result):
    """Finish with what an epilogue returned."""
    store_all((result,))


@triton.jit
def store_all(results):
    """Finish with what several calls of an epilogue returned."""
    for index in tl.static_range(len(results)):
        store_values(results[index])
    widen_range_once(results)


@triton.jit
def store_values(result):
    """The first half of `store`."""
    tl.store(result[0], result[1], mask=result[2])


@triton.jit
def widen_range_once(results):
    """The second half: widen the epilogue's dynamic range, if it has one, by all these tiles."""
    if len(results[0]) > 3:
        lowest, highest = results[0][4], results[0][4]
        for index in tl.static_range(1, len(results)):
            lowest = tl.minimum(lowest, results[index][4])
            highest = tl.maximum(highest, results[index][4])
        widen_range(results[0][3], lowest, highest)


@triton.jit
def store_sibling(
    result,
    rows,
    columns,
    live,
    arguments,
    first_column,
    EPILOGUE: tl.constexpr,
    SECOND_EPILOGUE: tl.constexpr,
    THIRD_EPILOGUE: tl.constexpr,
    SECOND_START: tl.constexpr,
    THIRD_START: tl.constexpr,
):
    """Finish a tile with the epilogue of its MatMul, which may be horizontally fused or alone."""
    if SECOND_EPILOGUE is None or first_column < SECOND_START:
        store(EPILOGUE(result, rows, columns, live, arguments, first_column=first_column))
    elif THIRD_EPILOGUE is None or first_column < THIRD_START:
        own = columns - SECOND_START
        store(SECOND_EPILOGUE(result, rows, own, live, arguments, first_column=first_column))
    else:
        store(THIRD_EPILOGUE(result, rows, columns - THIRD_START, live, arguments))

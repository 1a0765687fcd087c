"""Split-K: several blocks share the reduction of one tile, where tiles alone would leave SMs idle.

Each block stores its partial accumulator and draws a ticket. The last to arrive adds them all up
and runs the epilogue, so no block ever waits for another. Integer sums are exact in any order.

A `split` has `is_on`, which is 0 at sizes with too many tiles, room for the `partials`, and a
counter of `tickets` for each tile, which is zero before and after a launch.
"""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels.tiling import split_index


@triton.jit
def split_position(split, DEPTH: tl.constexpr, STEP: tl.constexpr, SPLITS: tl.constexpr):
    """Return this block's tile, and where its part of the reduction begins and ends."""
    STEPS: tl.constexpr = (DEPTH + STEP - 1) // STEP
    count = 1 + split.is_on * (SPLITS - 1)
    tile, part = split_index(tl.program_id(0), count)
    return tile, part * STEPS // count * STEP, (part + 1) * STEPS // count * STEP


@triton.jit
def arrives_last(tickets, count):
    """Publish this block's stores, and tell whether `count` blocks have now done so."""
    tl.debug_barrier()  # one thread's ticket publishes the stores of all
    is_last = tl.atomic_add(tickets, 1, sem="acq_rel") == count - 1
    if is_last:
        tl.atomic_xchg(tickets, 0, sem="relaxed")
    return is_last


@triton.jit
def combine_splits(split, tile, total, SPLITS: tl.constexpr):
    """Return the whole accumulator, and whether this block is the last, and so has it."""
    is_last = split.is_on == 0
    if split.is_on != 0:
        rows, columns = tl.arange(0, total.shape[0]), tl.arange(0, total.shape[1])
        partials = split.partials + (rows[:, None] * total.shape[1] + columns[None, :])
        tl.store(partials + tl.program_id(0) * total.numel, total)
        is_last = arrives_last(split.tickets + tile, SPLITS)
        if is_last:
            total = tl.zeros_like(total)
            for part in tl.static_range(SPLITS):
                start = (tile * SPLITS + part) * total.numel
                total += tl.load(partials + start, cache_modifier=".cg")
    return total, is_last

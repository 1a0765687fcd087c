"""An int8 MatMul of one row or a few, whose time is that of reading its weights.

A block takes one row and a few columns, with all of K. It has no loop, so all of its weights are
in flight at once, and it loads them while the launch before still runs. A row is short enough for
every block to quantize it, as a PROLOGUE, into shared memory.

A tensor of THREADS elements has one in each thread. Neighbouring threads share a column, and take
its vectors of 16 weights in turn. With a 2-D tile Triton would move the weights between threads.
"""

# Triton takes no annotation on a tuple that grows.
# mypy: disable-error-code="assignment, var-annotated, misc"

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels import shared_memory
from onnxopt.custom_ops.kernels.intrinsics import as_words, dp4a, split_four
from onnxopt.custom_ops.kernels.tiling import await_inputs, split_index, store_sibling

_ONES = tl.constexpr(0x01010101)


@triton.jit
def _load_vectors(words, vectors, is_real):
    """Return the four words of each thread's vector."""
    pointers = (words + vectors * 4)[:, None] + tl.arange(0, 4)[None, :]
    return split_four(tl.load(pointers, mask=is_real[:, None], other=0))


@triton.jit
def _share(start, row):
    """Store a row of int8 as four planes, one for each word of a vector, so no banks conflict."""
    VECTORS: tl.constexpr = row.numel // 16
    word = tl.arange(0, 4 * VECTORS)
    places = start + 4 * (word % 4 * VECTORS + word // 4)
    shared_memory.store_word(places, as_words(tl.reshape(row, (4 * VECTORS, 4))))
    tl.debug_barrier()


@triton.jit
def gemv(
    layer,  # see `Gemv.draft`
    row_count,
    arguments,
    PROLOGUE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    SECOND_EPILOGUE: tl.constexpr,  # of a sibling, as is the next
    THIRD_EPILOGUE: tl.constexpr,
    DEPENDENT: tl.constexpr,
    SECOND_START: tl.constexpr,
    THIRD_START: tl.constexpr,
    OWN_SHARED_BYTES: tl.constexpr,
    THREADS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
):
    LANES: tl.constexpr = THREADS // BLOCK_COLUMNS  # the threads of one column
    STEPS: tl.constexpr = (layer.VECTORS + LANES - 1) // LANES
    # Rows run fastest, so that blocks which read the same weights meet in the L2 cache.
    tile, row = split_index(tl.program_id(0), row_count)
    first, thread = tile * BLOCK_COLUMNS, tl.arange(0, THREADS)
    own_column = tl.minimum(first + thread // LANES, layer.COLUMNS - 1)
    own_filter, weights = layer.weights + own_column.to(tl.int64) * (4 * layer.VECTORS), ()
    for step in tl.static_range(STEPS):
        vectors = step * LANES + thread % LANES
        weights += (_load_vectors(own_filter, vectors, vectors < layer.VECTORS),)
    await_inputs(DEPENDENT)

    rows, live = tl.full((1, 1), row, tl.int32), tl.full((1, 1), 1, tl.int1)
    if PROLOGUE is not None:
        depth, start = tl.arange(0, BLOCK_DEPTH)[None, :], shared_memory.own_shared(BLOCK_DEPTH)
        quantized = PROLOGUE(0, rows, depth, live, arguments, stores=live & (tile == 0))
        _share(start, tl.broadcast_to(quantized, depth.shape))
    sums, input_sums = tl.zeros((THREADS,), tl.int32), tl.zeros((THREADS,), tl.int32)
    for step in tl.static_range(STEPS):
        vectors = step * LANES + thread % LANES
        is_real = vectors < layer.VECTORS
        if PROLOGUE is None:
            x = _load_vectors(layer.x + row.to(tl.int64) * layer.row_stride * 4, vectors, is_real)
        for plane in tl.static_range(4):
            if PROLOGUE is None:
                word = x[plane]
            else:
                word = shared_memory.load_word(start + plane * (BLOCK_DEPTH // 4) + 4 * vectors)
            sums = dp4a(word, weights[step][plane], sums)
            if layer.weight_zero is not None:
                input_sums = dp4a(word, tl.where(is_real, _ONES, 0), input_sums)
    if layer.weight_zero is not None:
        sums -= input_sums * tl.load(layer.weight_zero + own_column)

    columns = first + tl.arange(0, BLOCK_COLUMNS)[None, :]
    result = tl.sum(tl.reshape(sums, (1, BLOCK_COLUMNS, LANES)), axis=2)
    result += tl.load(layer.bias + tl.minimum(columns, layer.COLUMNS - 1))
    store_sibling(
        result, rows, columns, live, arguments, first,
        EPILOGUE, SECOND_EPILOGUE, THIRD_EPILOGUE, SECOND_START, THIRD_START,
    )  # fmt: skip

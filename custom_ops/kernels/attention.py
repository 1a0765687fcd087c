"""Attention. A block takes some queries of one head, and walks the keys a tile at a time.

Scores are never stored, so each pass over the keys computes them again, unless one tile holds all.

| Weights | Passes |
|---|---|
| The softmax itself | One. The sums so far fade whenever a larger score appears |
| A function of it, such as its bytes | Two: the largest score with the sum, and the weights |
| From a table of exponentials | Three: the largest score, the sum in order, and the weights |

Keys and values are loaded in orders that let the scores stay in their threads. See `fragments`.
"""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels import fragments
from onnxopt.custom_ops.kernels.intrinsics import divide, int8_to_float, lookup_float, reciprocal
from onnxopt.custom_ops.kernels.operands import (
    add_product,
    block_position,
    load,
    no_sums,
    result_of,
    tile_product,
)
from onnxopt.custom_ops.kernels.softmax import byte_quotient
from onnxopt.custom_ops.kernels.tiling import await_inputs, store

_LOWEST = tl.constexpr(float("-inf"))


@triton.jit
def _scores(
    scoring,
    image,
    rows,
    start,
    arguments,
    QUERY: tl.constexpr,
    KEY: tl.constexpr,
    SCORES: tl.constexpr,
):
    """Return a tile of scores as floats. Beyond the last key they are minus infinity."""
    keys = start + fragments.shuffled_columns(scoring.KEYS, scoring.KEYS)
    sums = tile_product(scoring, image, rows, keys, arguments, QUERY, KEY, scoring.STEP)
    keys = start + fragments.columns_by_thread(scoring.KEYS)
    live = rows < scoring.left.rows
    scores = SCORES(fragments.by_thread(sums), rows, keys, live, arguments, image)
    scores = tl.broadcast_to(scores, sums.shape)
    if scores.dtype == tl.int8:
        scores = int8_to_float(scores, 0, 0.0)
    if not scoring.WHOLE_KEYS:
        scores = tl.where(keys < scoring.right.columns, scores, _LOWEST)
    return scores


@triton.jit
def _terms(softmax, scores, largest):
    """Return the exponential of each score's distance below the largest."""
    if softmax.exponentials is not None:
        # The table ends with a zero, for what lies beyond the last key.
        terms = lookup_float(softmax.exponentials, tl.minimum(largest - scores, 256.0))
    else:
        below = scores - tl.where(largest == _LOWEST, 0.0, largest)
        terms = tl.exp(below if softmax.scale is None else below * softmax.scale)
    return terms


@triton.jit
def _advance(softmax, scores, largest, total):
    """Take in a tile. Return its terms, what earlier ones fade by, the largest and the sum."""
    new_largest = tl.maximum(largest, tl.max(scores, axis=1, keep_dims=True))
    terms, fade = _terms(softmax, scores, new_largest), _terms(softmax, largest, new_largest)
    return terms, fade, new_largest, total * fade + tl.sum(terms, axis=1, keep_dims=True)


@triton.jit
def _add_values(mixing, weights, sums, image, start, columns, arguments, VALUE: tl.constexpr):
    """Add a tile of values to the sums, by their weights."""
    RUN: tl.constexpr = 32 // weights.dtype.primitive_bitwidth
    keys = start + fragments.operand_order(weights.shape[1], RUN)
    values = load(VALUE, mixing.right, image, keys, columns, arguments)
    return add_product(mixing, fragments.as_operand(weights, RUN), values, sums)


@triton.jit
def attention(
    scoring,  # the product of queries and keys
    mixing,  # that of weights and values
    softmax,
    arguments,
    QUERY: tl.constexpr,
    KEY: tl.constexpr,
    SCORES: tl.constexpr,
    WEIGHTS: tl.constexpr,  # None where they are the softmax itself
    VALUE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    DEPENDENT: tl.constexpr,
    GUARDED: tl.constexpr,  # with no WEIGHTS, whether a row of NaN counts as zeros
    HALF_VALUES: tl.constexpr,
    ONE_TILE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    await_inputs(DEPENDENT)
    row_count, key_count = scoring.left.rows, scoring.right.columns
    image, rows, columns = block_position(
        row_count, mixing.right.columns, BLOCK_ROWS, BLOCK_COLUMNS
    )
    if ONE_TILE:
        kept = _scores(scoring, image, rows, 0, arguments, QUERY, KEY, SCORES)

    largest = tl.full((BLOCK_ROWS, 1), _LOWEST, tl.float32)
    total = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    if WEIGHTS is not None:
        for start in range(0, mixing.loop_end, scoring.KEYS):
            scores = (
                kept
                if ONE_TILE
                else _scores(scoring, image, rows, start, arguments, QUERY, KEY, SCORES)
            )
            if softmax.exponentials is None:
                _, _, largest, total = _advance(softmax, scores, largest, total)
            else:
                largest = tl.maximum(largest, tl.max(scores, axis=1, keep_dims=True))
    if softmax.exponentials is not None:  # the stock kernel sums in order, and so must this
        for start in range(0, mixing.loop_end, scoring.KEYS):
            scores = (
                kept
                if ONE_TILE
                else _scores(scoring, image, rows, start, arguments, QUERY, KEY, SCORES)
            )
            total = fragments.add_in_order(total, _terms(softmax, scores, largest))

    sums = no_sums(mixing, BLOCK_ROWS, BLOCK_COLUMNS)
    for start in range(0, mixing.loop_end, scoring.KEYS):
        scores = (
            kept
            if ONE_TILE
            else _scores(scoring, image, rows, start, arguments, QUERY, KEY, SCORES)
        )
        if WEIGHTS is None:
            weights, fade, largest, total = _advance(softmax, scores, largest, total)
            if GUARDED:  # a maximum skips NaN
                weights, fade = tl.maximum(weights, 0.0), tl.maximum(fade, 0.0)
            weights = weights.to(tl.float16) if HALF_VALUES else weights
            sums = (sums[0] * fade, sums[1])
        else:
            terms = _terms(softmax, scores, largest)
            if softmax.exponentials is None:
                shares = terms * divide(softmax.gain, total)
            else:
                shares = byte_quotient(terms, softmax.gain, total, softmax.EXACT_QUOTIENT)
            keys = start + fragments.columns_by_thread(scoring.KEYS)
            weights = WEIGHTS(shares, rows, keys, rows < row_count, arguments, image)
            weights = tl.broadcast_to(weights, shares.shape)
            if not scoring.WHOLE_KEYS:
                weights = tl.where(keys < key_count, weights, tl.zeros_like(weights))
        sums = _add_values(mixing, weights, sums, image, start, columns, arguments, VALUE)

    result = result_of(mixing, sums)
    if WEIGHTS is None:
        is_weightless = ~(total > 0) if GUARDED else (total == 0) & (key_count == 0)
        result *= tl.where(is_weightless, 0.0, reciprocal(total))
    store(EPILOGUE(result, rows, columns, rows < row_count, arguments, image))

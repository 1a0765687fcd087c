"""What attention does with one tile of keys.

A `block` is the image of a block's rows, the image of its keys and values, its rows, its columns,
its queries, and the generated functions' arguments.
"""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels import fragments
from onnxopt.custom_ops.kernels.intrinsics import (
    ROUNDER_BITS,
    divide,
    lookup_float,
    power_of_two,
    reciprocal,
)
from onnxopt.custom_ops.kernels.operands import (
    accumulate,
    load,
    result_of,
    tile_product,
    zero_accumulators,
)
from onnxopt.custom_ops.kernels.softmax import byte_quotient

LOWEST = tl.constexpr(float("-inf"))
_PAST_THE_TABLE = tl.constexpr(-384)  # 256 to 511 below any int8, where the table holds zeros


@triton.jit
def _keys(scoring, start, columns):
    """Return the key of each column of a tile. An ordered sum needs them in thread order."""
    return start + (fragments.shuffled(columns, scoring.KEYS) if scoring.BY_TABLE else columns)


@triton.jit
def queries_of(scoring, image, rows, arguments, QUERY: tl.constexpr):
    """Return a block's queries, where one tile holds them. Otherwise each step loads its own."""
    queries = rows
    if scoring.ONE_STEP:
        depth = tl.arange(0, scoring.STEP)[None, :]
        queries = load(QUERY, scoring.left, image, rows, depth, arguments)
    return queries


@triton.jit
def scores_at(scoring, block, start, QUERY: tl.constexpr, KEY: tl.constexpr, SCORES: tl.constexpr):
    """Return a tile of scores. Those beyond the last key are so low that their terms are zero."""
    image, key_image, rows, _, queries, arguments = block
    keys = _keys(scoring, start, tl.arange(0, scoring.KEYS)[None, :])
    if scoring.ONE_STEP:
        depth = tl.arange(0, scoring.STEP)[:, None]
        tile = load(KEY, scoring.right, key_image, depth, keys, arguments)
        sums = zero_accumulators(scoring, rows.shape[0], scoring.KEYS)
        product = result_of(scoring, accumulate(scoring, queries, tile, depth, sums))
    else:
        product = tile_product(
            scoring, image, key_image, rows, keys, arguments, QUERY, KEY, scoring.STEP
        )
    scores = SCORES(product, rows, keys, rows < scoring.left.rows, arguments, image)
    scores = tl.broadcast_to(scores, product.shape)
    if scoring.BY_TABLE:
        scores = scores.to(tl.int32)
    elif scores.dtype == tl.int8:  # only their differences count
        scores = (scores.to(tl.int32) + ROUNDER_BITS).to(tl.float32, bitcast=True)
    if not scoring.WHOLE_KEYS:
        lowest = _PAST_THE_TABLE if scoring.BY_TABLE else LOWEST
        scores = tl.where(keys < scoring.right.columns, scores, lowest)
    return scores


@triton.jit
def terms_of(softmax, scores, largest):
    """Return the exponential of each score's distance below the largest."""
    if softmax.exponentials is None:
        terms = power_of_two((scores - tl.where(largest == LOWEST, 0.0, largest)) * softmax.rate)
    else:
        terms = lookup_float(softmax.exponentials, largest - scores)
    return terms


@triton.jit
def add_terms(softmax, total, terms):
    """Add a tile to the sums of its rows. ONNX Runtime's QLinearSoftmax sums in order."""
    if softmax.exponentials is None:
        total += tl.sum(terms, axis=1, keep_dims=True)
    else:
        total = fragments.add_in_order(total, fragments.by_thread(terms))
    return total


@triton.jit
def online_softmax_step(softmax, scores, largest, total):
    """Return a tile's terms, the factor that rescales earlier ones, the maximum and the sum."""
    new_largest = tl.maximum(largest, tl.max(scores, axis=1, keep_dims=True))
    terms, rescale = terms_of(softmax, scores, new_largest), terms_of(softmax, largest, new_largest)
    return terms, rescale, new_largest, add_terms(softmax, total * rescale, terms)


@triton.jit
def weights_at(scoring, softmax, block, start, terms, total, WEIGHTS: tl.constexpr):
    """Return a tile of weights, given the whole sum of each row."""
    image, _, rows, _, _, arguments = block
    if softmax.exponentials is None:
        shares = terms * divide(softmax.gain, total)
    else:
        shares = byte_quotient(terms, softmax.gain, total, softmax.EXACT_QUOTIENT)
    keys = _keys(scoring, start, tl.arange(0, scoring.KEYS)[None, :])
    weights = WEIGHTS(shares, rows, keys, rows < scoring.left.rows, arguments, image)
    weights = tl.broadcast_to(weights, shares.shape)
    # The values beyond the last key are zeros, which only a NaN could spoil.
    if weights.dtype != tl.int8 and not scoring.WHOLE_KEYS:
        weights = tl.where(keys < scoring.right.columns, weights, tl.zeros_like(weights))
    return weights


@triton.jit
def add_values(scoring, mixing, block, start, weights, sums, VALUE: tl.constexpr):
    """Add `weights @ values` for one tile of keys to the accumulators."""
    _, image, _, columns, _, arguments = block
    RUN: tl.constexpr = 32 // weights.dtype.primitive_bitwidth
    keys = _keys(scoring, start, fragments.operand_order(scoring.KEYS, RUN))
    values = load(VALUE, mixing.right, image, keys, columns, arguments)
    return accumulate(mixing, fragments.as_operand(weights, RUN), values, keys, sums)


@triton.jit
def stream_keys(
    scoring, mixing, softmax, block, begin, end,
    QUERY, KEY, SCORES, VALUE, GUARDED: tl.constexpr, SELECTION: tl.constexpr = None,
):  # fmt: skip
    """One pass, with an online softmax. A SELECTION keeps each weight, or makes it zero.

    Return the weighted values, the maximum, the sum, and how many weights were kept.
    """
    ROWS: tl.constexpr = block[2].shape[0]
    largest, total = tl.full((ROWS, 1), LOWEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    sums = zero_accumulators(mixing, ROWS, block[3].shape[1])
    kept_count = tl.zeros((ROWS, 1), tl.float32)
    for start in range(begin, end, scoring.KEYS):
        scores = scores_at(scoring, block, start, QUERY, KEY, SCORES)
        weights, rescale, largest, total = online_softmax_step(softmax, scores, largest, total)
        if GUARDED or SELECTION is not None:  # a maximum skips NaN, which the sum still shows
            weights, rescale = tl.maximum(weights, 0.0), tl.maximum(rescale, 0.0)
        if SELECTION is not None:
            ones, one = tl.full(weights.shape, 1, tl.float32), tl.full((1, 1), 1, tl.float32)
            kept = weights_at(scoring, softmax, block, start, ones, one, SELECTION).to(tl.float32)
            weights, kept_count = weights * kept, kept_count + tl.sum(kept, axis=1, keep_dims=True)
        sums = add_values(
            scoring, mixing, block, start, weights, (sums[0] * rescale, sums[1]), VALUE
        )
    return sums[0], largest, total, kept_count


@triton.jit
def normalized(result, total, key_count, GUARDED: tl.constexpr):
    """Finish an online softmax."""
    is_weightless = ~(total > 0) if GUARDED else (total == 0) & (key_count == 0)
    return result * tl.where(is_weightless, 0.0, reciprocal(total))

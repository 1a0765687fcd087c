"""Fused attention. A block takes some queries of one head, and walks the keys a tile at a time.

Scores are never stored, so each pass over the keys computes them again.

| Weights | Passes |
|---|---|
| The softmax itself | One, with an online softmax, as in FlashAttention |
| A function of it, such as its quantization | Two: the maximum with the sum, then the weights |
| From a lookup table of exponentials | Three: the maximum, the sum in order, and the weights |

The last pass goes back from the tile that is still in registers. With few keys, and a fixed number
of them, every tile stays there.
"""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels.attention_tiles import (
    LOWEST,
    add_terms,
    add_values,
    normalized,
    online_softmax_step,
    queries_of,
    scores_at,
    stream_keys,
    terms_of,
    weights_at,
)
from onnxopt.custom_ops.kernels.operands import block_position, result_of, zero_accumulators
from onnxopt.custom_ops.kernels.tiling import await_inputs, store


@triton.jit
def attention(
    scoring,  # the MatMul of queries and keys
    mixing,  # the MatMul of weights and values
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
    KEPT_TILES: tl.constexpr,  # all of them, or none
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    await_inputs(DEPENDENT)
    row_count, key_count = scoring.left.rows, scoring.right.columns
    image, rows, columns = block_position(
        row_count, mixing.right.columns, BLOCK_ROWS, BLOCK_COLUMNS
    )
    queries = queries_of(scoring, image, rows, arguments, QUERY)
    block = (image, image, rows, columns, queries, arguments)
    KEYS: tl.constexpr = scoring.KEYS
    if scoring.BY_TABLE:
        largest = tl.full((BLOCK_ROWS, 1), -128, tl.int32)
    else:
        largest = tl.full((BLOCK_ROWS, 1), LOWEST, tl.float32)
    total = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    sums = zero_accumulators(mixing, BLOCK_ROWS, BLOCK_COLUMNS)

    if WEIGHTS is None:
        weighted, largest, total, _ = stream_keys(
            scoring, mixing, softmax, block, 0, mixing.loop_end, QUERY, KEY, SCORES, VALUE, GUARDED
        )
        sums = (normalized(weighted, total, key_count, GUARDED), sums[1])
    elif KEPT_TILES:
        kept_scores, kept_terms = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
        for tile in tl.static_range(KEPT_TILES):
            kept_scores += (scores_at(scoring, block, tile * KEYS, QUERY, KEY, SCORES),)
            largest = tl.maximum(largest, tl.max(kept_scores[tile], axis=1, keep_dims=True))
        for tile in tl.static_range(KEPT_TILES):
            kept_terms += (terms_of(softmax, kept_scores[tile], largest),)
            total = add_terms(softmax, total, kept_terms[tile])
        for tile in tl.static_range(KEPT_TILES):
            weights = weights_at(
                scoring, softmax, block, tile * KEYS, kept_terms[tile], total, WEIGHTS
            )
            sums = add_values(scoring, mixing, block, tile * KEYS, weights, sums, VALUE)
    else:
        if scoring.BY_TABLE:
            for start in range(0, mixing.loop_end, KEYS):
                scores = scores_at(scoring, block, start, QUERY, KEY, SCORES)
                largest = tl.maximum(largest, tl.max(scores, axis=1, keep_dims=True))
        terms = tl.zeros((BLOCK_ROWS, KEYS), tl.float32)
        for start in range(0, mixing.loop_end, KEYS):
            scores = scores_at(scoring, block, start, QUERY, KEY, SCORES)
            if scoring.BY_TABLE:
                terms = terms_of(softmax, scores, largest)
                total = add_terms(softmax, total, terms)
            else:
                terms, _, largest, total = online_softmax_step(softmax, scores, largest, total)
        for back in range(0, mixing.loop_end, KEYS):
            start = (mixing.loop_end - 1) // KEYS * KEYS - back
            if back > 0:
                terms = terms_of(
                    softmax, scores_at(scoring, block, start, QUERY, KEY, SCORES), largest
                )
            weights = weights_at(scoring, softmax, block, start, terms, total, WEIGHTS)
            sums = add_values(scoring, mixing, block, start, weights, sums, VALUE)
    store(EPILOGUE(result_of(mixing, sums), rows, columns, rows < row_count, arguments, image))

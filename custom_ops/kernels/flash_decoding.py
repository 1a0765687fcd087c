"""Attention for one query or a few, whose keys several blocks share out (flash-decoding).

Each block stores a partial result and draws a ticket. The last to arrive merges them in the order
of the keys, so the result does not depend on which block that is. Heads that share their keys and
values are rows of one tile, and so read them once.

With an online softmax a partial result has its own maximum and sum. WEIGHTS need those of the
whole row, so there each block finds them for itself, and only the last pass is shared out.

A `split` has the `count` of blocks for a tile, room for their partial `results` and `statistics`,
and a counter of `tickets` for each tile.
"""

# Triton takes no annotation on a tuple that grows.
# mypy: disable-error-code="assignment, var-annotated, misc"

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
from onnxopt.custom_ops.kernels.intrinsics import reciprocal
from onnxopt.custom_ops.kernels.operands import result_of, zero_accumulators
from onnxopt.custom_ops.kernels.split_k import arrives_last
from onnxopt.custom_ops.kernels.tiling import await_inputs, split_index, store


@triton.jit
def _row_statistics(scoring, mixing, softmax, block, QUERY, KEY, SCORES):
    """Return the maximum and the sum of each whole row."""
    ROWS: tl.constexpr = block[2].shape[0]
    total = tl.zeros((ROWS, 1), tl.float32)
    if scoring.BY_TABLE:
        largest = tl.full((ROWS, 1), -128, tl.int32)
        for start in range(0, mixing.loop_end, scoring.KEYS):
            scores = scores_at(scoring, block, start, QUERY, KEY, SCORES)
            largest = tl.maximum(largest, tl.max(scores, axis=1, keep_dims=True))
    else:
        largest = tl.full((ROWS, 1), LOWEST, tl.float32)
    for start in range(0, mixing.loop_end, scoring.KEYS):
        scores = scores_at(scoring, block, start, QUERY, KEY, SCORES)
        if scoring.BY_TABLE:
            total = add_terms(softmax, total, terms_of(softmax, scores, largest))
        else:
            _, _, largest, total = online_softmax_step(softmax, scores, largest, total)
    return largest, total


@triton.jit
def _store_partial(split, live, result, statistics):
    rows = tl.program_id(0).to(tl.int64) * split.rows + tl.arange(0, live.shape[0])[:, None]
    columns = tl.arange(0, result.shape[1])[None, :]
    tl.store(split.results + (rows * result.shape[1] + columns), result, mask=live)
    if split.statistics is not None:
        for index in tl.static_range(split.STATISTICS):
            tl.store(split.statistics + split.STATISTICS * rows + index, statistics[index], live)


@triton.jit
def _merge_partials(split, softmax, tile, live, like, SKIPS_NAN: tl.constexpr):
    """Add up a tile's partial results, sums and counts of kept weights, a few at a time."""
    ROWS: tl.constexpr = like.shape[0]
    COLUMNS: tl.constexpr = like.shape[1]
    result, total = tl.zeros_like(like), tl.zeros((ROWS, 1), tl.float32)
    largest, kept_count = tl.full((ROWS, 1), LOWEST, tl.float32), tl.zeros_like(total)
    for first in range(0, split.count, split.AT_ONCE):
        results, maxima, totals = (), (), ()
        for index in tl.static_range(split.AT_ONCE):
            block, is_real = (
                tile * split.count + first + index,
                live & (first + index < split.count),
            )
            rows = block.to(tl.int64) * split.rows + tl.arange(0, ROWS)[:, None]
            place = split.results + (rows * COLUMNS + tl.arange(0, COLUMNS)[None, :])
            results += (tl.load(place, is_real, other=0, cache_modifier=".cg"),)
            if split.statistics is not None:
                place = split.statistics + split.STATISTICS * rows
                maxima += (tl.load(place, is_real, other=LOWEST, cache_modifier=".cg"),)
                totals += (tl.load(place + 1, is_real, other=0, cache_modifier=".cg"),)
                if split.STATISTICS > 2:
                    kept_count += tl.load(place + 2, is_real, other=0, cache_modifier=".cg")
        for index in tl.static_range(split.AT_ONCE):
            if split.statistics is None:
                result += results[index]
            else:
                earlier, largest = largest, tl.maximum(largest, maxima[index])
                rescale = terms_of(softmax, earlier, largest)
                share = terms_of(softmax, maxima[index], largest)
                total = total * rescale + totals[index] * share
                if SKIPS_NAN:  # as a maximum does
                    rescale, share = tl.maximum(rescale, 0.0), tl.maximum(share, 0.0)
                result = result * rescale + results[index] * share
    return result, total, kept_count


@triton.jit
def flash_decoding(
    scoring,  # these three are as in `attention`
    mixing,
    softmax,
    split,
    arguments,
    QUERY: tl.constexpr,
    KEY: tl.constexpr,
    SCORES: tl.constexpr,
    WEIGHTS: tl.constexpr,
    SELECTION: tl.constexpr,  # in the place of WEIGHTS that only make some of the softmax zero
    VALUE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    DEPENDENT: tl.constexpr,
    GUARDED: tl.constexpr,
    GROUP: tl.constexpr,  # so many heads in a row have the same keys and values
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    await_inputs(DEPENDENT)
    KEYS: tl.constexpr = scoring.KEYS
    query_count, key_count = scoring.left.rows, scoring.right.columns
    tile, part = split_index(tl.program_id(0), split.count)
    strip, column_tile = split_index(tile, (mixing.right.columns - 1) // BLOCK_COLUMNS + 1)
    group, row_tile = split_index(strip, (GROUP * query_count - 1) // BLOCK_ROWS + 1)
    head, rows = split_index(row_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None], query_count)
    live = head < GROUP
    images = group * GROUP + tl.minimum(head, GROUP - 1) if GROUP > 1 else group
    rows = tl.where(live, rows, query_count)
    columns = column_tile * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    queries = queries_of(scoring, images, rows, arguments, QUERY)
    block = (images, group * GROUP, rows, columns, queries, arguments)
    steps = (key_count + KEYS - 1) // KEYS
    begin, end = part * steps // split.count * KEYS, (part + 1) * steps // split.count * KEYS

    if WEIGHTS is None:
        result, largest, total, kept_count = stream_keys(
            scoring, mixing, softmax, block, begin, end,
            QUERY, KEY, SCORES, VALUE, GUARDED, SELECTION,
        )  # fmt: skip
    else:
        largest, total = _row_statistics(scoring, mixing, softmax, block, QUERY, KEY, SCORES)
        sums, kept_count = (
            zero_accumulators(mixing, BLOCK_ROWS, BLOCK_COLUMNS),
            tl.zeros_like(total),
        )
        for start in range(begin, end, KEYS):
            terms = terms_of(softmax, scores_at(scoring, block, start, QUERY, KEY, SCORES), largest)
            weights = weights_at(scoring, softmax, block, start, terms, total, WEIGHTS)
            sums = add_values(scoring, mixing, block, start, weights, sums, VALUE)
        result = result_of(mixing, sums)
        if mixing.INTEGERS:  # the product of the two zero points counts once
            nothing = zero_accumulators(mixing, BLOCK_ROWS, BLOCK_COLUMNS)
            result -= tl.where(part > 0, result_of(mixing, nothing), 0)

    if split.count > 1:
        _store_partial(split, live, result, (largest, total, kept_count))
        if not arrives_last(split.tickets + tile, split.count):
            return
        result, total, kept_count = _merge_partials(
            split, softmax, tile, live, result, GUARDED or SELECTION is not None
        )
    if SELECTION is not None:
        result *= tl.where(kept_count > 0, reciprocal(total), 0.0)
    elif WEIGHTS is None:
        result = normalized(result, total, key_count, GUARDED)
    store(EPILOGUE(result, rows, columns, live, arguments, images))

"""Fused attention with a KV cache, rotary embeddings, and a small decoder that generates text."""

import numpy as np

from tests.fused_attention_layers import F32, I32, MICROSOFT, U8, floats, visible

HEADS, GROUPS, SIZE, POSITIONS = 4, 2, 16, 160
WIDTH = HEADS * SIZE


def tokens(b, batch, count, width, dtype=F32):
    return floats(b, batch, count, width, dtype=dtype, declared=["batch", "new", width])


def cache(b, batch, heads, past, dtype=F32, stacked=()):
    declared = [*stacked, "batch", heads, "past", SIZE]
    return floats(b, *stacked, batch, heads, past, SIZE, dtype=dtype, declared=declared)


def key_mask(b, batch, total):
    data = visible(b, batch, total) | (np.arange(total) == 0)
    return b.input(I32, (batch, total), data=data, declared=["batch", "total"])


def tables(pairs, dtype=F32):
    angles = np.arange(POSITIONS)[:, None] * 100.0 ** -(np.arange(pairs) / pairs)
    return [np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)]


def position_ids(b, batch, count):
    data = b.rng.integers(0, POSITIONS - count, (batch, count))
    return b.input(np.int64, data.shape, data=data, declared=["batch", "new"])


def onnx_attention(b, past, new, *, batch=2, mask=False, keys=None, dtype=F32, **attributes):
    """With a `past` of None, it only returns a cache."""
    keys = keys or new
    operands = [tokens(b, batch, new, WIDTH, dtype)]
    declared = ["batch", "keys", GROUPS * SIZE]
    operands += [
        floats(b, batch, keys, GROUPS * SIZE, dtype=dtype, declared=declared) for _ in "kv"
    ]
    shape = (batch, 1, new, (past or 0) + keys)
    declared = ["batch", 1, "new", "total"]
    operands.append(
        b.input(bool, shape, data=visible(b, *shape), declared=declared) if mask else None
    )
    operands += [] if past is None else [cache(b, batch, GROUPS, past, dtype) for _ in "kv"]
    return b.Attention(*operands, q_num_heads=HEADS, kv_num_heads=GROUPS, outputs=3, **attributes)


def _stacked_past(b, batch, past):
    return None if past is None else cache(b, batch, HEADS, past, stacked=[2])


def attention(b, past, new, *, batch=2, **attributes):
    return b.Attention(
        tokens(b, batch, new, 20), b.random(F32, (20, 3 * WIDTH)) / 12,
        b.random(F32, [3 * WIDTH]) / 6, key_mask(b, batch, (past or 0) + new),
        _stacked_past(b, batch, past), num_heads=HEADS, outputs=2, **MICROSOFT, **attributes,
    )  # fmt: skip


def quantized_attention(b, past, new, *, batch=2, **attributes):
    x, scale, zero_point = b.DynamicQuantizeLinear(tokens(b, batch, new, 20), outputs=3)
    return b.QAttention(
        x, b.random(U8, (20, 3 * WIDTH)), b.random(F32, [3 * WIDTH]) / 6, scale, 0.003,
        key_mask(b, batch, (past or 0) + new), zero_point, U8(128), _stacked_past(b, batch, past),
        num_heads=HEADS, outputs=2, **attributes,
    )  # fmt: skip


def multi_head_attention(b, past, new, *, batch=2, split=False, bias=False, **attributes):
    total = (past or 0) + new
    declared = ["batch", HEADS, "new", SIZE]
    queries = tokens(b, batch, new, WIDTH)
    keys, values = (
        floats(b, batch, HEADS, new, SIZE, declared=declared)
        if split
        else tokens(b, batch, new, WIDTH)
        for _ in "kv"
    )
    return b.MultiHeadAttention(
        queries, keys, values, b.random(F32, [3 * WIDTH]) / 6, key_mask(b, batch, total),
        floats(b, 1, HEADS, new, total, declared=[1, HEADS, "new", "total"]) if bias else None,
        *([] if past is None else [cache(b, batch, HEADS, past) for _ in "kv"]),
        num_heads=HEADS, outputs=3, **attributes,
    )  # fmt: skip


def lengths_of(b, mask):
    """Return `seqlens_k` and the total, as onnxruntime-genai's exporter computes them."""
    last = b.Cast(b.Sub(b.ReduceSum(mask, [1]), 1), to=6)
    return last, b.Cast(b.Gather(b.Shape(mask), 1), to=6)


def group_query_attention(
    b, past, new, *, packed=False, pairs=0, ids=False, bias=False, spare=0, dtype=F32, **attributes
):
    """Later sequences are shorter. With `spare` rows, the past cache is as long as the present."""
    batch = 1 if past and new > 1 else 3  # ORT takes no more
    total = (past or 0) + new
    ends = np.maximum(total - 2 * np.arange(batch), new if past else 1)
    data = np.arange(total) < ends[:, None]
    widths = [WIDTH, GROUPS * SIZE, GROUPS * SIZE]
    operands = [tokens(b, batch, new, n, dtype) for n in ([sum(widths)] if packed else widths)]
    operands += [None, None] * packed
    rows = total + spare if spare else past
    operands += [None if past is None else cache(b, batch, GROUPS, rows, dtype) for _ in "kv"]
    operands += lengths_of(b, b.input(np.int64, data.shape, data=data, declared=["batch", "total"]))
    operands += tables(pairs, dtype) if pairs else [None, None]
    operands.append(position_ids(b, batch, new) if ids else None)
    declared = ["batch", 1, "new", "total"]
    operands.append(
        floats(b, batch, 1, new, total, dtype=dtype, declared=declared) if bias else None
    )
    return b.GroupQueryAttention(
        *operands, num_heads=HEADS, kv_num_heads=GROUPS, do_rotary=int(pairs > 0), outputs=3,
        **MICROSOFT, **attributes,
    )  # fmt: skip


def fixed_cache(b, past, new, *, batch=2, **attributes):
    """TensorScatter writes into a cache of one length, and Attention is told how full that is."""
    starts = np.maximum(past - 2 * np.arange(batch), 0)
    heads = [floats(b, batch, n, new, SIZE, declared=["batch", n, "new", SIZE]) for n in (4, 2, 2)]
    indices, ends = (
        b.input(np.int64, [batch], data=starts + n, declared=["batch"]) for n in (0, new)
    )
    length = new + 3 if attributes else past + new + 3
    keys, values = (
        b.TensorScatter(cache(b, batch, GROUPS, length), x, indices, **attributes)
        for x in heads[1:]
    )
    ends = None if attributes else ends
    return b.Attention(heads[0], keys, values, None, None, None, ends, is_causal=1), keys, values


def rotary(b, past, new, *, ort=False, rank=4, pairs=SIZE // 2, ids=True, dtype=F32, **attributes):
    """`ids` is False for ONNX's tables with a row for each token, or for ORT's first position."""
    declared = ["batch", HEADS, "new", SIZE]
    x = floats(b, 2, HEADS, new, SIZE, dtype=dtype, declared=declared) if rank == 4 else None
    x = x or tokens(b, 2, new, WIDTH, dtype)
    if 2 * pairs < SIZE:
        attributes.update(rotary_embedding_dim=2 * pairs, num_heads=HEADS)
    if ort:
        given = position_ids(b, 2, new) if ids else b.input(np.int64, [1], data=[past])
        return [b.RotaryEmbedding(x, given, *tables(pairs, dtype), **MICROSOFT, **attributes)]
    angles = [*tables(pairs, dtype), position_ids(b, 2, new)] if ids else None
    angles = angles or [b.Cos(tokens(b, 2, new, pairs)), b.Sin(tokens(b, 2, new, pairs))]
    return [b.RotaryEmbedding(x, *angles, **{"num_heads": HEADS, **attributes})]

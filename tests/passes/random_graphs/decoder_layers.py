"""Attention with a KV cache and rotary embeddings, for the random graphs with seeds in `SEEDS`.

The cache is projected from another tensor of the graph, so it is empty or odd when that is.
"""

import numpy as np

from tests.dynamic_layers import MICROSOFT
from tests.passes.random_graphs.attention_layers import projections, tokens_of

FIRST_SEED = 5_000_000
SEEDS = range(FIRST_SEED, FIRST_SEED + 1_000_000)
OPSET = 24
F32 = np.float32
POSITIONS = 5000  # more than the tokens of any run


def _size(g, x, axis):
    return g.Gather(g.Shape(x), [axis])


def _split(g, x, count, size):
    return g.Transpose(g.Reshape(x, [0, 0, count, size]), perm=[0, 2, 1, 3])


def _cache(g, x, count, size):
    """Return the tokens of some tensor, and their keys and values."""
    memory = tokens_of(g, g.partner(x, lambda shape: len(shape) > 2 and shape[0] == x.shape[0]))
    if g.chance(0.2):
        memory = g.Slice(memory, [0], [g.between(1, 2)], [1])
    return memory, [_split(g, y, count, size) for y in projections(g, memory, [count * size] * 2)]


def _scale(g, size):
    return g.pick(0.2, 0.05) / size


def _tables(g, pairs):
    angles = np.arange(POSITIONS)[:, None] * g.rng.random(pairs)
    return F32(np.cos(angles)), F32(np.sin(angles))


def _position_ids(g, tokens):
    return g.CumSum(g.Cast(g.Greater(g.Gather(tokens, 0, axis=2), 0.0), to=7), 1)


def _mask(g, memory, tokens):
    """Hide some of the cached and the new tokens, but never the first."""
    firsts = g.Concat(*(g.Gather(y, 0, axis=2) for y in (memory, tokens)), axis=1)
    return g.GreaterOrEqual(firsts, g.Slice(firsts, [0], [1], [1]))


def attention_with_a_cache(g, x):
    if x.data.ndim < 3:
        return None
    tokens, groups, size = tokens_of(g, x), g.pick(1, 2), g.pick(4, 8, 20)
    is_onnx = g.chance()
    heads = groups * (g.pick(1, 3) if is_onnx else 1)
    new = projections(g, tokens, [heads * size, groups * size, groups * size])
    memory, past = _cache(g, x, groups, size)
    mask, is_causal = g.chance(0.4) and _mask(g, memory, tokens), g.between(0, 1)
    if not is_onnx:
        mask = g.Cast(mask, to=6) if mask else None
        bias = g.pick(None, g.random(F32, [3 * heads * size]) / 4)
        attributes = {"num_heads": heads, "unidirectional": is_causal, "scale": _scale(g, size)}
        results = g.MultiHeadAttention(*new, bias, mask, None, *past, outputs=3, **attributes)
        return g.pick(results[0], *results)
    if mask:
        rows = g.Concat([1, 1], _size(g, tokens, 1), [1], axis=0)
        mask = g.Expand(g.Unsqueeze(mask, [1, 2]), rows)
    attributes = {"q_num_heads": heads, "kv_num_heads": groups, "scale": _scale(g, size)}
    results = g.Attention(*new, mask or None, *past, is_causal=is_causal, outputs=3, **attributes)
    return g.pick(results[0], *results)


def group_query_attention(g, x):
    if x.data.ndim < 3:
        return None
    tokens, groups, size = tokens_of(g, x), g.pick(1, 2), 16
    heads, has_past = groups * g.pick(1, 2), g.chance(0.7)
    if has_past and x.shape[0] > 1:  # ORT takes several new tokens only in a batch of one
        tokens = g.Slice(tokens, [0], [1], [1])
    widths = [heads * size, groups * size, groups * size]
    new = projections(g, tokens, g.pick(widths, [sum(widths)]))
    memory, past = _cache(g, x, groups, size) if has_past else (None, [None, None])
    total = _size(g, tokens, 1)
    total = g.Add(total, _size(g, memory, 1)) if has_past else total
    is_short = g.Cast(g.Greater(g.Gather(g.Gather(tokens, 0, axis=1), 0, axis=1), 0.0), to=7)
    last = g.Max(g.Sub(g.Sub(total, 1), is_short), 0)
    rotary = [*_tables(g, 8), g.pick(None, _position_ids(g, tokens))] if g.chance() else []
    results = g.GroupQueryAttention(
        *[*new, None, None][:3], *past, g.Cast(last, to=6), g.Cast(total, to=6), *rotary,
        num_heads=heads, kv_num_heads=groups, scale=_scale(g, size), do_rotary=int(bool(rotary)),
        rotary_interleaved=g.between(0, 1), local_window_size=g.pick(-1, -1, 3),
        softcap=g.pick(0.0, 0.0, 2.0), outputs=3, **MICROSOFT,
    )  # fmt: skip
    return g.pick(results[0], *results)


def rotary_embedding(g, x):
    if x.data.ndim < 3:
        return None
    tokens, heads, size = tokens_of(g, x), g.pick(1, 3), g.pick(2, 6, 16)
    (y,), pairs = projections(g, tokens, [heads * size]), g.between(1, size // 2)
    y, ids = g.pick(y, _split(g, y, heads, size)), _position_ids(g, tokens)
    attributes = {"num_heads": heads, "rotary_embedding_dim": 2 * pairs}
    attributes["interleaved"] = g.between(0, 1)
    if g.chance():
        return g.RotaryEmbedding(y, g.pick(ids, [3]), *_tables(g, pairs), **attributes, **MICROSOFT)
    if g.chance():
        return g.RotaryEmbedding(y, *_tables(g, pairs), ids, **attributes)
    return g.RotaryEmbedding(y, *(g.Gather(t, ids) for t in _tables(g, pairs)), **attributes)


def tensor_scatter(g, x):
    if x.data.ndim < 2:
        return None
    axis, mode = g.between(1, x.data.ndim - 1), g.pick("linear", "circular")
    update = g.Neg(g.Slice(x.name, [0], [2], [axis]))
    starts = g.Range(0, g.Squeeze(_size(g, x.name, 0)), 1)
    starts = g.Mul(starts, 5) if mode == "circular" else g.pick(None, g.Min(starts, 1))
    return g.TensorScatter(x.name, update, starts, axis=axis, mode=mode)


DECODER_LAYERS = [attention_with_a_cache, group_query_attention] * 10
DECODER_LAYERS += [rotary_embedding] * 8 + [tensor_scatter] * 4

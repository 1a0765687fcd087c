"""Attention and its neighbours, for the random graphs with seeds from `FIRST_SEED` on."""

import numpy as np

from tests import dynamic_layers
from tests.passes.random_graphs.layers import Value

FIRST_SEED = 2_000_000
F32 = np.float32
LOWEST = float(np.finfo(F32).min)


def _rounded(g, x, probability=1.0):
    if not g.chance(probability):
        return x
    y = Value(x, g.run(x))
    finite = y.data[abs(y.data) < 1e3]  # a mask would leave no step for anything else
    return g.quantized(y, *g.calibrated(np.append(finite, 0))).name


def tokens_of(g, x):
    """Return a batch of sequences, with a token for each pixel."""
    if x.data.ndim == 3 and g.chance():
        return x.name
    return g.Transpose(g.Reshape(x.name, [0, x.shape[1], -1]), perm=[0, 2, 1])


def projections(g, x, widths):
    """Return a projection of `x` for each width. All are quantized in one way."""
    depth, kind = g.run(x).shape[-1], g.pick("static", "static", "dynamic", "float")
    if kind == "static":
        x = _rounded(g, x)
        weights = (g.DequantizeLinear(*g.filters((depth, n), 1), axis=1) for n in widths)
        return [_rounded(g, g.MatMul(x, w), 0.8) for w in weights]
    if kind == "float":
        x = g.Neg(x)  # a default session would quantize weights behind a DequantizeLinear
        return [g.MatMul(x, F32(g.rng.normal(0, depth**-0.5, (depth, n)))) for n in widths]
    steps, scale, zero = dynamic_layers.quantized(g, x)
    weights = (dynamic_layers.weights(g, np.int8, (depth, n)) for n in widths)
    sums = [g.MatMulInteger(steps, w, zero, np.int8(0)) for w in weights]
    return [dynamic_layers.rescaled(g, y, scale, (), depth) for y in sums]


def _is_visible(g, queries, memory):
    """Return a mask that broadcasts over the scores. It may hide whole rows."""

    def positions(x):
        return g.Range(0, g.Gather(g.Shape(x), 1), 1)

    def padding():
        is_real = g.Greater(g.Gather(memory, 0, axis=2), float(g.run(memory)[0, 0, 0]) - 0.317)
        return g.Unsqueeze(is_real, [1, 2])

    def causal():
        return g.LessOrEqual(positions(memory), g.Unsqueeze(positions(queries), [1]))

    def window():
        return g.Less(g.Abs(g.Sub(positions(memory), g.Unsqueeze(positions(queries), [1]))), 3)

    return g.pick(padding, padding, causal, window, lambda: g.And(padding(), causal()))()


def _masked(g, scores, queries, memory):
    def visible():
        return _is_visible(g, queries, memory)

    return g.pick(
        lambda: scores,
        lambda: g.Where(visible(), scores, g.pick(-1e4, LOWEST)),
        lambda: g.Where(g.Not(visible()), -1e4, scores),
        lambda: g.Add(scores, g.Where(visible(), 0.0, g.pick(-30.0, LOWEST))),
        lambda: g.Add(g.Mul(g.Sub(1.0, g.Cast(visible(), to=1)), LOWEST), scores),
        lambda: g.Add(scores, g.random(F32, [g.pick(1, n) for n in g.run(scores).shape[1:]])),
    )()


def attention(g, x):
    if x.data.ndim < 3:
        return None
    queries = memory = tokens_of(g, x)
    heads, size, value_size = g.pick(1, 2, 3), g.pick(1, 4, 10, 32), g.pick(3, 8, 20)
    key_heads, chance = g.pick(heads, heads, 1), g.pick(0, 0.5, 1, 1)
    widths = [heads * size, key_heads * size, key_heads * value_size]
    if g.chance(0.3):
        memory = tokens_of(g, g.partner(x, lambda shape: len(shape) > 2 and shape[0] == x.shape[0]))
        projected = projections(g, queries, widths[:1]) + projections(g, memory, widths[1:])
    elif g.chance(0.3):
        projected = g.Split(*projections(g, queries, [sum(widths)]), widths, axis=2, outputs=3)
    else:
        projected = projections(g, queries, widths)
    shapes = [(heads, size), (key_heads, size), (key_heads, value_size)]
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    q, k, v = (
        g.Transpose(g.Reshape(y, [0, 0, *shape]), perm=order)
        for y, shape, order in zip(projected, shapes, orders, strict=True)
    )
    scale, place = float(size**-0.5 / 4), g.pick("before", "split", "after", "after")
    if place != "after":
        q = g.Mul(q, scale if place == "before" else scale**0.5)
        k = g.Mul(scale**0.5, k) if place == "split" else k
    q, k, v = (_rounded(g, y, chance) for y in (q, k, v))
    scores = _rounded(g, g.MatMul(q, k), chance)
    if place == "after":
        scores = _rounded(g, g.Div(scores, 1 / scale), chance)
    scores = _rounded(g, _masked(g, scores, queries, memory), chance)
    weights = _rounded(g, g.Softmax(scores, axis=g.pick(-1, -1, -1, 3, 3, 3, 2)), chance)
    if g.chance(0.15):
        weights = g.Where(g.IsNaN(weights), 0.0, weights)
    y = _rounded(g, g.MatMul(weights, v), chance)
    return g.pick(
        y, *[g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, heads * value_size])] * 3
    )


def product_of_activations(g, x):
    if x.data.ndim < 2:
        return None
    other = g.partner(x, lambda shape: len(shape) > 1 and shape[-1] == x.shape[-1])
    order = [*range(other.data.ndim - 2), other.data.ndim - 1, other.data.ndim - 2]
    if x.quantized and other.quantized and g.chance(0.4):
        right = g.Transpose(other.quantized[0], perm=order), *other.quantized[1:]
        like = g.run(g.MatMul(x.name, g.Transpose(other.name, perm=order)))
        return g.integer_operator("QLinearMatMul", *x.quantized, *right, like=like)
    return g.MatMul(x.name, g.Transpose(other.name, perm=order))


def gated_products(g, x):
    if x.data.ndim < 2:
        return None
    gate, y = projections(g, x.name, [g.pick(1, 5, 16)] * 2)
    return g.pick(g.Mul, g.Add)(g.pick(g.Relu, g.Sigmoid)(gate), y)


def positions(g, x):
    """Add the rows of a table, as chosen by how many earlier tokens are positive."""
    if x.data.ndim != 3:
        return None
    is_real = g.Cast(g.Greater(g.Gather(x.name, 0, axis=2), 0.0), to=g.pick(6, 7))
    counts = g.CumSum(is_real, 1, exclusive=g.between(0, 1), reverse=g.between(0, 1))
    axis = g.between(0, 1)
    table = g.DequantizeLinear(*g.filters((7, x.shape[2]), axis), axis=axis)
    return g.Add(x.name, g.Gather(table, g.Mod(g.Cast(g.Mul(counts, is_real), to=7), 7)))


ATTENTION_LAYERS = [attention] * 24 + [product_of_activations, gated_products, positions] * 4

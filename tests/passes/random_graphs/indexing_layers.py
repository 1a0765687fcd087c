"""Layers that gather or scatter, and others of speech models, for the random graphs of `SEEDS`."""

import numpy as np

FIRST_SEED = 4_000_000
SEEDS = range(FIRST_SEED, FIRST_SEED + 1_000_000)
F32 = np.float32


def grid_sample(g, x):
    if x.data.ndim not in (4, 5):
        return None
    rank = x.data.ndim - 2
    if g.chance():  # a flow field that the model computes
        flow = g.Tanh(g.Gather(x.name, g.rng.integers(0, x.shape[1], rank), axis=1))
        grid = g.Transpose(g.Mul(flow, 1.3), perm=[0, *range(2, rank + 2), 1])
    else:
        points = F32(g.rng.normal(0, 1, (1, *(g.between(1, 6) for _ in range(rank)), rank)))
        batch = g.Slice(g.Shape(x.name), [0], [1])
        grid = g.Expand(points, g.Concat(batch, [1] * (rank + 1), axis=0))
    prefix = "bi" if g.opset < 20 else ""
    attributes = {
        "mode": g.pick("nearest", f"{prefix}linear", f"{prefix}linear", f"{prefix}cubic"),
        "padding_mode": g.pick("zeros", "border", "reflection"),
    }
    return g.GridSample(x.name, grid, align_corners=g.between(0, 1), **attributes)


def scatter(g, x):
    """Write some slices along an axis to other places, which may repeat."""
    if not (rank := x.data.ndim):
        return None
    order = [int(axis) for axis in g.rng.permutation(rank)]
    data = g.Transpose(x.name, perm=order)
    if g.chance():
        size, count = min(x.shape[order[0]], 3), g.pick(1, 2, 7)
        sources, places = g.rng.integers(-size, size, (2, count))
        places = g.constant(places)
    else:
        sources = g.Range(0, g.Gather(g.Shape(data), 0), g.between(1, 2))
        places = g.pick(g.Div(sources, 3), g.Sub(-1, sources))
    reduction = g.pick(None, None, None, "add", "mul", "min", "max")
    updates = g.Neg(g.Gather(data, sources))
    if g.chance(0.3):
        indices = g.Expand(g.Reshape(places, [-1] + [1] * (rank - 1)), g.Shape(updates))
        y = g.ScatterElements(data, indices, updates, reduction=reduction)
    else:
        y = g.ScatterND(data, g.Unsqueeze(places, [1]), updates, reduction=reduction)
    return g.Transpose(y, perm=[order.index(axis) for axis in range(rank)])


def stft(g, x):
    length = g.between(1, 9)
    window = g.pick(None, F32(g.rng.uniform(0, 1, length)))
    signal = g.Unsqueeze(g.Flatten(x.name), [2])
    return g.STFT(signal, g.between(1, 9), window, length, onesided=g.between(0, 1))


def arctangent(g, x):
    return g.Atan(x.name)


def run_time_scale(g, x):
    return g.DequantizeLinear(*g.DynamicQuantizeLinear(x.name, outputs=3))


INDEXING_LAYERS = [grid_sample, scatter] * 14 + [stft] * 6 + [arctangent, run_time_scale] * 3

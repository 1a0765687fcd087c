"""A dynamically quantized Llama layer with a KV cache, in the pattern that PyTorch exports."""

import numpy as np

from tests import dynamic_layers
from tests.builders import GraphBuilder

F32 = np.float32


def projections(b, x, depth, *widths):
    """MatMuls that share one quantization of `x`."""
    steps, scale, zero = dynamic_layers.quantized(b, x)
    weights = (dynamic_layers.weights(b, np.int8, (depth, width)) for width in widths)
    sums = [b.MatMulInteger(steps, each, zero) for each in weights]
    return [
        dynamic_layers.rescaled(b, each, scale, (width,), depth)
        for each, width in zip(sums, widths, strict=True)
    ]


def rms_norm(b, x, width):
    mean = b.ReduceMean(b.Mul(x, x), [-1])
    return b.Mul(b.Div(x, b.Sqrt(b.Add(mean, 1e-5))), b.rng.uniform(0.5, 1.5, width).astype(F32))


def rotated(b, x, cos, sin, size):
    first, second = (b.Slice(x, [start], [start + size // 2], [-1]) for start in (0, size // 2))
    return b.Add(b.Mul(x, cos), b.Mul(b.Concat(b.Neg(second), first, axis=-1), sin))


def repeated(b, x, heads, group, size):
    """`repeat_kv` of Hugging Face's models."""
    batch, length = (b.Shape(x, start=axis, end=axis + 1) for axis in (0, 2))
    wide = b.Expand(b.Unsqueeze(x, [2]), [1, 1, group, 1, 1])
    return b.Reshape(wide, b.Concat(batch, [heads * group], length, [size], axis=0))


def llama(new=1, past=70, batch=1, heads=2, group=3, size=32, layers=1):
    """Return the model and its inputs. `heads` are those of the keys, each for a `group`."""
    b, width, presents = GraphBuilder(), heads * group * size, []

    def given(*axes):
        lengths = {"batch": batch, "new": new, "past": past}
        shape = [lengths.get(axis, axis) for axis in axes]
        return b.input(F32, shape, declared=axes, data=b.rng.normal(0, 1, shape))

    def split(x, count):
        return b.Transpose(b.Reshape(x, [0, 0, count, size]), perm=[0, 2, 1, 3])

    x = given("batch", "new", width)
    cos, sin = (given("batch", 1, "new", size) for _ in range(2))
    for _ in range(layers):
        q, k, v = projections(b, rms_norm(b, x, width), width, width, heads * size, heads * size)
        q = rotated(b, b.Mul(split(q, heads * group), 0.2), cos, sin, size)
        k, v = rotated(b, b.Mul(split(k, heads), 0.2), cos, sin, size), split(v, heads)
        presents += [b.Concat(given("batch", heads, "past", size), y, axis=2) for y in (k, v)]
        k, v = (repeated(b, y, heads, group, size) for y in presents[-2:])
        scores = b.MatMul(q, b.Mul(b.Transpose(k, perm=[0, 1, 3, 2]), size**-0.5))
        mixed = b.Transpose(b.MatMul(b.Softmax(scores), v), perm=[0, 2, 1, 3])
        x = b.Add(x, *projections(b, b.Reshape(mixed, [0, 0, width]), width, width))
        gate, up = projections(b, rms_norm(b, x, width), width, 2 * width, 2 * width)
        x = b.Add(x, *projections(b, b.Mul(b.Mul(gate, b.Sigmoid(gate)), up), 2 * width, width))
    return b.model(x, *presents), b.feeds

"""A tiny model for each kernel, which the default rules give to that kernel."""

from functools import partial

import numpy as np

from tests.builders import GraphBuilder
from tests.recurrent_layers import QUANTIZED, recurrent

U8 = np.uint8
QUANTIZATION = 0.05, U8(120)


def hard_swish(b, x):
    return b.q(b.HardSwish(b.dq(x)))


def depthwise(b, x, channels, kernel=3, stride=1, **attributes):
    attributes = {"pads": [kernel // 2] * 4, "strides": [stride] * 2, **attributes}
    return b.qlinear_conv(x, channels, channels, (kernel, kernel), group=channels, **attributes)


def add(b, x, y):
    return b.QLinearAdd(x, *QUANTIZATION, y, *QUANTIZATION, 0.07, U8(120))


def product(b, x, y):
    return b.QLinearMatMul(x, *QUANTIZATION, y, *QUANTIZATION, 2.0, U8(120))


def attention(b, x, queries=None):
    first = b.Slice(x, [0], [queries], [2]) if queries else x
    scores = product(b, first, b.Transpose(x, perm=[0, 1, 3, 2]))
    weights = b.QLinearSoftmax(scores, 0.02, U8(120), 1 / 255, U8(0), opset=13)
    return b.QLinearMatMul(weights, 1 / 255, U8(0), x, *QUANTIZATION, *QUANTIZATION)


def mean(b, x):
    return b.QLinearGlobalAveragePool(x, *QUANTIZATION, 0.01, U8(120))


def squeeze_excite(b, x, channels, hidden, pool=mean):
    excited = b.qlinear_conv(b.qlinear_conv(pool(b, x), channels, hidden), hidden, channels)
    gate = b.q(b.Sigmoid(b.dq(excited)), 1 / 255, U8(0))
    return b.QLinearMul(x, *QUANTIZATION, gate, 1 / 255, U8(0), *QUANTIZATION)


def after_a_layer(b, x, channels):
    """Floats from a quantized layer, without which a float layer would fall back."""
    return b.dq(b.qlinear_conv(x, channels, channels))


def filters(b, *shape, dtype=np.float32):
    """Float weights that keep activations about the same size."""
    return np.asarray(b.rng.normal(0, np.prod(shape[1:]) ** -0.5, shape), dtype)


def scatter(b, x, **attributes):
    """More updates than rows, so that some meet."""
    indices = b.input(np.int64, (150, 1), data=b.rng.integers(-40, 40, 150))
    return b.ScatterND(x, indices, b.input(np.float32, (150, 6)), **attributes)


def extended_cache():
    b = GraphBuilder()
    past = b.input(U8, (2, 3, 5, 32), declared=(2, 3, "past", 32))
    new = b.q(b.input(np.float32, (2, 3, 1, 32)))
    return b.model(b.Concat(past, new, axis=2)), b.feeds


def _sample(shape, make, dtype=U8):
    def build():
        b = GraphBuilder()
        return b.model(make(b, b.input(dtype, shape))), b.feeds

    return build


SAMPLES = {
    "conv_window": _sample(
        (2, 16, 14, 14), lambda b, x: depthwise(b, hard_swish(b, b.qlinear_conv(x, 16, 64)), 64)
    ),
    "conv_chain": _sample(
        (2, 96, 1, 1), lambda b, x: b.qlinear_conv(b.qlinear_conv(x, 96, 24), 24, 96)
    ),
    "depthwise": _sample((2, 24, 9, 9), lambda b, x: depthwise(b, x, 24)),
    "conv": _sample((2, 32, 9, 9), lambda b, x: b.qlinear_conv(x, 32, 48, (3, 3), pads=[1] * 4)),
    "gemv": _sample((2, 100), lambda b, x: product(b, x, b.random(U8, (100, 40)))),
    "direct": _sample((1, 70, 3, 4, 4), lambda b, x: b.qlinear_conv(x, 70, 70, (2,) * 3, group=70)),
    "float_conv": _sample(
        (2, 16, 9, 9), lambda b, x: b.Conv(after_a_layer(b, x, 16), filters(b, 24, 16, 3, 3))
    ),
    "float_direct": _sample(
        (2, 16, 9, 9),
        lambda b, x: b.Conv(after_a_layer(b, x, 16), filters(b, 16, 1, 3, 3), group=16),
    ),
    "product": _sample(
        (2, 3, 20, 40), lambda b, x: product(b, x, b.Transpose(x, perm=[0, 1, 3, 2]))
    ),
    "attention": _sample((2, 3, 20, 32), attention),
    "flash_decoding": _sample((1, 2, 300, 32), partial(attention, queries=2)),
    "norm": _sample((2, 5, 48), lambda b, x: b.LayerNormalization(b.dq(x), filters(b, 48))),
    "extreme": _sample((2, 21, 5, 5), lambda b, x: b.ArgMax(x, axis=1)),
    "pool": _sample((2, 16, 9, 9), lambda b, x: b.MaxPool(x, kernel_shape=[3, 3])),
    "reduce": _sample((2, 40, 7, 7), mean),
    "recurrent": _sample(  # wide enough for a cluster, and for a range that spans the batch
        (3, 2, 16), lambda b, x: recurrent(b, QUANTIZED, x, 16, 260, outputs=[0])[0], np.float32
    ),
    "scan": _sample((3, 200), lambda b, x: b.CumSum(x, 1), np.int64),
    "scatter_index": _sample((40, 6), scatter, np.float32),
    "scatter_reduce": _sample((40, 6), lambda b, x: scatter(b, x, reduction="add"), np.float32),
    "softmax": _sample((3, 50), lambda b, x: b.Softmax(x), np.float32),
    "elementwise": _sample((2, 8, 9), lambda b, x: b.q(x), np.float32),
    "elementwise_group": extended_cache,
}
"""By kernel: a function that returns the model and its inputs."""

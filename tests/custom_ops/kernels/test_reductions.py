"""Pools, sums and softmax. A leading Transpose makes the input channels-last, as in a network."""

import numpy as np
import pytest

from tests.builders import GraphBuilder
from tests.custom_ops.harness import assert_identical, stock
from tests.custom_ops.kernels import references

U8, S8, F32 = np.uint8, np.int8, np.float32


def channels_last(b, dtype, shape):
    x = b.input(dtype, shape)
    return b.Transpose(x, perm=[0, 3, 1, 2]), b.feeds[x].transpose(0, 3, 1, 2)


@pytest.mark.parametrize(("dtype", "channels"), [(S8, 64), (U8, 21), (np.float16, 8)])
def test_max_pool(dtype, channels, executor):
    b = GraphBuilder()
    x, data = channels_last(b, dtype, (2, 9, 8, channels))
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 1, 0]}
    model = b.model(b.MaxPool(x, kernel_shape=[3, 2], **window))
    taps = references.taps(data, [3, 2], **window, fill=data.min())
    assert_identical(executor.run(model, b.feeds), [np.max([t for _, t in taps], axis=0)])
    assert executor.kernel_names == ("pool",)


@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_average_pool(count_include_pad, executor):
    b = GraphBuilder()
    y = b.QLinearAveragePool(
        channels_last(b, U8, (2, 7, 6, 18))[0], 0.05, U8(120), 0.03, U8(131),
        kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, count_include_pad=count_include_pad,
    )  # fmt: skip
    assert_identical(executor.run(b.model(y), b.feeds), stock(b.model(y), b.feeds))
    assert executor.kernel_names == ("pool",)


@pytest.mark.parametrize(
    ("dtype", "shape"), [(U8, (3, 7, 7, 160)), (S8, (1, 50, 50, 24)), (U8, (40, 1, 2, 3))]
)
def test_global_average_pool(dtype, shape, executor):
    b = GraphBuilder()
    x, data = channels_last(b, dtype, shape)
    count, middle = shape[1] * shape[2], np.iinfo(dtype).min + 128
    x_zero, y_zero, y_scale = dtype(middle - 1), dtype(middle + 3), F32(0.1 / count**0.5)
    model = b.model(b.QLinearGlobalAveragePool(x, 0.05, x_zero, y_scale, y_zero))
    total = data.sum(axis=(2, 3), keepdims=True, dtype=np.int64) - count * int(x_zero)
    ours = executor.run(model, b.feeds)
    assert_identical(ours, [references.requantize(total, F32(0.05) / (y_scale * count), y_zero)])
    assert_identical(ours, stock(model, b.feeds))
    assert executor.kernel_names == ("reduce",)


@pytest.mark.parametrize("axes", [[2], [0, 2]], ids=str)
def test_float_sums(axes, executor):
    b = GraphBuilder()
    whole = b.rng.integers(-1000, 1000, (3, 5, 2100))  # so that every order gives the same sum
    model = b.model(b.ReduceSum(b.input(F32, whole.shape, data=whole), axes, keepdims=0))
    assert_identical(executor.run(model, b.feeds), [F32(whole.sum(axis=tuple(axes)))])


def test_softmax_of_int8_and_of_floats(executor):
    b = GraphBuilder()
    x, floats = b.input(U8, (9, 37)), b.input(F32, (2, 1100, 3))
    y = b.QLinearSoftmax(x, 0.03, U8(120), 1 / 256, U8(0), axis=1, opset=13)
    model = b.model(y, b.Softmax(floats, axis=1))
    ours, terms = executor.run(model, b.feeds), np.exp(np.float64(b.feeds[floats]))
    assert_identical(ours[:1], stock(model, b.feeds)[:1])
    np.testing.assert_allclose(ours[1], terms / terms.sum(axis=1, keepdims=True), rtol=4e-6)
    assert executor.kernel_names.count("softmax") == 2

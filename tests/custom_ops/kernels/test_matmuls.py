"""MatMuls of two activations, and MatMuls that share their input."""

import numpy as np
import pytest

from onnxopt.custom_ops.lowering.tiling.schedules import by_rule
from tests.builders import GraphBuilder
from tests.custom_ops.harness import assert_identical, stock

U8, I8 = np.uint8, np.int8


@pytest.mark.parametrize(
    ("left", "right", "zero_points"),
    [
        ((2, 1, 70, 130), (3, 130, 20), (U8(0), U8(255))),
        ((2, 19, 64), (2, 64, 80), (U8(131), I8(0))),
        ((5, 1), (1, 33), (I8(0), I8(-128))),
    ],
)
def test_int8_is_exact(executor, left, right, zero_points):
    b = GraphBuilder()
    x, y = (b.input(z.dtype, shape) for z, shape in zip(zero_points, (left, right), strict=True))
    scale = 0.02 * left[-1]
    zero = zero_points[0].dtype.type(100)
    model = b.model(b.QLinearMatMul(x, 0.01, zero_points[0], y, 0.01, zero_points[1], scale, zero))
    (expected,) = stock(model, b.feeds)
    assert len(np.unique(expected)) > 20
    assert_identical(executor.run(model, b.feeds), [expected])
    assert executor.kernel_names == ("product",)


def test_a_sum_of_no_terms_is_zero(executor):
    """The stock kernels leave this result unwritten, so they cannot be the reference."""
    b = GraphBuilder()
    x = b.input(U8, (2, 3, 0), declared=(2, 3, "depth"))
    y = b.input(U8, (2, 0, 5), declared=(2, "depth", 5))
    steps = b.QLinearMatMul(x, 0.1, U8(7), y, 0.1, U8(200), 0.1, U8(9))
    found = executor.run(b.model(steps, b.MatMulInteger(x, y, U8(7), U8(200))), b.feeds)
    assert_identical(found, [np.full((2, 3, 5), 9, U8), np.zeros((2, 3, 5), np.int32)])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_floats_keep_their_digits(executor, dtype):
    b = GraphBuilder()
    x, y = b.input(dtype, (2, 19, 75)), b.input(dtype, (2, 21, 75))
    anchor = b.qlinear_conv(b.input(U8, (1, 4, 2, 2)), 4, 4)
    model = b.model(b.MatMul(x, b.Transpose(y, perm=[0, 2, 1])), anchor)
    found, _ = executor.run(model, b.feeds)
    left, right = b.feeds[x].astype(float), b.feeds[y].astype(float).swapaxes(1, 2)
    bound = 2.0**-20 * abs(left) @ abs(right) + np.spacing(abs(found))
    assert (abs(found - left @ right) <= bound).all()
    assert "product" in executor.kernel_names


def test_floats_at_the_ends_of_their_range_do_not_overflow(executor):
    """Rounding the lowest float to TF32 gives -inf. A real infinity must still come through."""
    lowest = np.finfo(np.float32).min
    b = GraphBuilder()
    data, weights = np.zeros((4, 32), np.float32), np.zeros((32, 16), np.float32)
    data[:, 0] = lowest, -lowest, np.inf, 3
    data[3, 1], weights[0], weights[1] = 2.0**-100, 0.25, lowest
    x, y = b.input(np.float32, data.shape, data=data), b.input(np.float32, (32, 16), data=weights)
    anchor = b.qlinear_conv(b.input(U8, (1, 4, 2, 2)), 4, 4)
    *found, _ = executor.run(b.model(b.MatMul(x, weights), b.MatMul(x, y), anchor), b.feeds)
    assert {"float_conv", "product"} <= set(executor.kernel_names)
    for result in found:
        np.testing.assert_allclose(result, data.astype(float) @ weights, rtol=2.0**-20)


def test_siblings_keep_their_own_weights_and_epilogues(executor):
    b = GraphBuilder()
    x = b.input(U8, (2, 37, 72))

    def layer(width, zero, scale):
        return b.QLinearMatMul(
            x, 0.05, U8(120), b.random(U8, (72, width)), 0.001, zero, scale, U8(99)
        )

    gated = b.q(b.Sigmoid(b.dq(layer(60, U8(128), 0.05))), 1 / 255, U8(0))
    model = b.model(layer(64, U8(110), 0.07), gated, b.dq(layer(125, U8(128), 0.04)))
    assert_identical(executor.run(model, b.feeds, form=by_rule), stock(model, b.feeds))
    assert executor.kernel_names == ("elementwise", "conv")


def test_float_siblings_give_the_bits_of_separate_launches(executor):
    b = GraphBuilder()
    x = b.input(np.float32, (19, 40))
    products = [b.MatMul(x, b.random(np.float32, (40, width))) for width in (30, 16)]
    model = b.model(*products, b.qlinear_conv(b.input(U8, (1, 4, 2, 2)), 4, 4))
    together = executor.run(model, b.feeds, form=by_rule)
    assert executor.kernel_names.count("float_conv") == 1
    assert_identical(together, executor.run(model, b.feeds))

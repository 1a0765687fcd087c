"""Elementwise arithmetic, to the last bit."""

import math

import numpy as np
import pytest

from onnxopt.custom_ops.codegen import instructions
from onnxopt.errors import InvalidInputError
from tests.builders import GraphBuilder
from tests.custom_ops.harness import assert_identical, stock
from tests.custom_ops.kernels import references

U8, S8, F32 = np.uint8, np.int8, np.float32
EXTREMES = [0.0, -0.0, 1e-45, -1e-39, 3e38, -3e38, 2.0**22, -(2.0**24), np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("zero_point", [U8(0), U8(7), S8(-128), S8(2)], ids=repr)
def test_quantizing_is_a_true_division_at_every_threshold(zero_point, executor):
    rng = np.random.default_rng(0)
    awkward = [np.nextafter(F32(1), 0), np.nextafter(F32(1), 2), 0.5, 1 / 255, 1e-19, 1e19]
    scales = np.array([*awkward, *np.exp(rng.uniform(-12, 4, 26))], F32)[:, None]
    ties = (np.arange(-256, 256) + 0.5).astype(F32) * scales
    near = [(ties.view(np.int32) + step).view(F32) for step in (-1, 0, 1)]
    data = np.concatenate([*near, np.broadcast_to(F32(EXTREMES), (32, 11))], axis=1)
    b = GraphBuilder()
    x = b.input(F32, data.shape, data=data)
    model = b.model(b.q(x, scales[:, 0], np.full(32, zero_point), axis=0))
    expected = references.quantize(data, scales, zero_point)
    assert_identical(executor.run(model, b.feeds), [expected])
    assert (
        references.quantize(data[:, :-11] * (1 / scales), 1, zero_point) != expected[:, :-11]
    ).any()


@pytest.mark.parametrize("divisor", [8.0, -0.25, 2.0**-126, 2.0**126, 2.0**127, 2.0**-128])
def test_dividing_by_a_power_of_two_is_a_true_division(divisor, executor):
    b = GraphBuilder()
    bits = b.rng.integers(0, 2**32, 2000, np.uint32).view(F32)
    data = F32([*EXTREMES, *(np.arange(-300, 300) / 2 * divisor).clip(-3e38, 3e38), *bits])
    x = b.input(F32, data.shape, data=data)
    model = b.model(b.Div(x, divisor), b.q(x, abs(divisor)))
    with np.errstate(all="ignore"):
        expected = [data / F32(divisor), references.quantize(data, F32(abs(divisor)), U8(120))]
    assert_identical(executor.run(model, b.feeds), expected)


def test_gelu_keeps_its_bound(executor):
    b = GraphBuilder()
    data = F32([*np.linspace(-8, 8, 4001), *EXTREMES[:8]])
    model = b.model(b.node("Gelu", b.input(F32, data.shape, data=data), domain="com.microsoft"))
    (found,) = executor.run(model, b.feeds)
    expected = [x / 2 * math.erfc(-x / 2**0.5) for x in data.tolist()]
    assert (abs(found - expected) <= 2.0**-22 * abs(data) + 2.0**-149).all()


def test_a_scale_with_no_safe_reciprocal_is_divided_by(executor):
    b = GraphBuilder()
    x = b.input(F32, [512], data=np.arange(-256, 256) * 1.7e-40)
    ours = executor.run(b.model(b.q(x, 1e-40)), b.feeds)
    assert_identical(ours, [references.quantize(b.feeds[x], 1e-40, U8(120))])


@pytest.mark.parametrize("operator", ["QLinearAdd", "QLinearMul"])
@pytest.mark.parametrize("dtype", [U8, S8])
def test_integer_add_and_mul_equal_onnx_runtime_on_every_pair(operator, dtype, executor):
    b, every = GraphBuilder(), np.arange(256).astype(dtype)
    x, y = (b.input(dtype, (256, 256), data=grid) for grid in np.meshgrid(every, every))
    scale = 0.08 if operator == "QLinearAdd" else 0.15
    z = b.node(operator, x, 0.05, dtype(101), y, 0.03, dtype(30), scale, dtype(77))
    assert_identical(executor.run(b.model(z), b.feeds), stock(b.model(z), b.feeds))


def test_a_product_and_a_sum_round_separately(executor):
    b = GraphBuilder()
    x, y, z = (b.input(F32, [1000]) for _ in range(3))
    p, q, r = b.feeds.values()
    ours = executor.run(b.model(b.Div(b.Add(b.Mul(x, y), z), y)), b.feeds)
    assert_identical(ours, [(p * q + r) / q])
    assert (F32(np.float64(p) * q + r) != p * q + r).any()


def test_float16_rounds_once_and_nan_passes_through_a_clip(executor):
    b = GraphBuilder()
    data = np.arange(2**16, dtype=np.uint16)[::7].view(np.float16)
    x, (zero, three, six) = b.input(np.float16, data.shape, data=data), np.float16([0, 3, 6])
    model = b.model(b.Div(b.Mul(x, b.Clip(b.Add(x, three), zero, six)), six))
    with np.errstate(all="ignore"):
        expected = (F32(data) * (F32(data) + 3).clip(0, 6) / 6).astype(np.float16)
    assert_identical(executor.run(model, b.feeds), [expected])
    assert executor.kernel_names == ("elementwise",)


def test_transcendentals_keep_near_the_true_value(executor):
    b = GraphBuilder()
    x = b.input(F32, [2000], data=np.linspace(-12, 12, 2000))
    exact = np.float64(b.feeds[x])
    model = b.model(b.Sigmoid(x), b.Tanh(x), b.Log(b.Abs(x)))
    wanted = 1 / (1 + np.exp(-exact)), np.tanh(exact), np.log(abs(exact))
    for ours, expected in zip(executor.run(model, b.feeds), wanted, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=2e-6)


def test_views_are_folded_into_the_loads(executor):
    b = GraphBuilder()
    x, y = b.input(F32, (5, 33, 7)), b.input(F32, (1, 7, 1))
    part = b.Slice(b.Transpose(x, perm=[0, 2, 1]), [-1], [2], [2], [-3])
    ours = executor.run(b.model(b.Div(part, y)), b.feeds)
    assert_identical(ours, [b.feeds[x].transpose(0, 2, 1)[..., -1:2:-3] / b.feeds[y]])
    assert executor.kernel_names == ("elementwise",)


def test_an_index_out_of_range_is_an_error_and_no_stray_read(executor):
    b = GraphBuilder()
    table, indices = b.random(F32, (10, 24)), b.input(np.int64, [5], data=[0, 9, -10, -1, 4])
    model = b.model(b.Gather(table, indices))
    assert_identical(executor.run(model, b.feeds), [table[b.feeds[indices]]])
    for wrong in (10, -11, 2**32 + 1):
        with pytest.raises(InvalidInputError, match="index is out of range"):
            executor.run(model, {indices: np.array([0, 1, 2, 3, wrong])})


@pytest.mark.parametrize(
    "instruction", [(), ("exec", 1), ("add", "v0"), ("abs", "__import__('os')"), ("abs", "v0\n")]
)
def test_no_text_from_a_plan_reaches_generated_source(instruction):
    with pytest.raises(InvalidInputError, match="unknown instruction"):
        instructions.source({"EPILOGUE": [instruction]})

"""Sizes that pass through float32 are ORT's, also beyond 2**24. The inputs are mostly empty."""

import numpy as np
import pytest

import onnxopt
from onnxopt.errors import OnnxOptError
from tests.custom_ops.harness import lowered
from tests.passes.checks import assert_same_bits, build, run_stock

F32, EDGE = np.float32, 2**24
LENGTHS = [7, 300, 11184811, *range(EDGE - 2, EDGE + 8), 2 * EDGE + 2, 2 * EDGE + 6, 2**29 + 59]


def signal(b):
    return b.input(F32, (1, 1, 8), declared=["batch", 1, "samples"])


def length(b, x):
    return b.Cast(b.Shape(x, start=2), to=1)


def optimized(make):
    model, _ = build(make)
    fast = onnxopt.optimize(model, arch=())
    assert onnxopt.inspect(fast).full_gpu
    return model, fast


def agree(model, fast, lengths):
    for n in lengths:
        feeds = {"x0": np.zeros((0, 1, n), F32)}
        assert_same_bits(onnxopt.interpret(fast, feeds), run_stock(model, feeds))


FLOAT_SIZES = {
    "cast": lambda b, n: n,
    "sum": lambda b, n: b.Sub(b.Add(b.Add(n, 1.0), 1.0), 3.0),
    "product": lambda b, n: b.Floor(b.Mul(n, 3.0)),
    "reduced": lambda b, n: b.ReduceProd(b.Concat(n, [3.0], [5.0], axis=0)),
}


@pytest.mark.parametrize("name", FLOAT_SIZES)
def test_a_size_that_is_cast_to_float_and_back(name):
    def make(b):
        floats = FLOAT_SIZES[name](b, length(b, signal(b)))
        size = b.Cast(floats, to=7)
        empty = b.ConstantOfShape(b.Concat([0], size, axis=0))
        return b.Abs(floats), b.Abs(size), empty

    agree(*optimized(make), LENGTHS)


@pytest.mark.parametrize("scale", [2.0, 3.0, 0.5, 1.5, 1.3, 1 / 300])
def test_a_resize_truncates_the_float_product(scale):
    model, fast = optimized(lambda b: b.Resize(signal(b), None, [1.0, 1.0, scale]))
    agree(model, fast, [*LENGTHS, 10, 20, 299, 600, 901])


@pytest.mark.parametrize("stride", [1, 2, 3, 7])
def test_a_pool_rounds_a_float_quotient_up(stride):
    def make(b):
        return b.MaxPool(signal(b), kernel_shape=[stride + 3], strides=[stride], ceil_mode=1)

    agree(*optimized(make), [*LENGTHS[1:-1], *range(3 * EDGE, 3 * EDGE + 9)])


@pytest.mark.slow
def test_a_linear_resize_finds_orts_neighbours_in_a_long_signal():
    model, fast = optimized(lambda b: b.Resize(signal(b), None, [1.0, 1.0, 1e-4], mode="linear"))
    feeds = {"x0": np.arange(EDGE + 2**20, dtype=F32).reshape(1, 1, -1)}
    assert_same_bits(onnxopt.interpret(fast, feeds), run_stock(model, feeds))


def upsampled(b, x, by_sizes):
    if not by_sizes:
        return b.Resize(x, None, [1.0, 1.0, 2.0])
    sizes = b.Concat(b.Shape(x, end=2), b.Cast(b.Mul(length(b, x), 2.0), to=7), axis=0)
    return b.Resize(x, None, None, sizes)


@pytest.mark.parametrize("by_sizes", [False, True])
def test_a_branch_that_joins_an_unrounded_one_needs_no_copy(by_sizes):
    def make(b):
        x = signal(b)
        pooled = b.MaxPool(upsampled(b, x, by_sizes), kernel_shape=[3], strides=[2], pads=[1, 1])
        return b.Concat(pooled, b.Neg(x), axis=1)

    model, fast = optimized(make)
    assert not any(step.launches for step in lowered(model).plan.steps if step.kind == "concat")
    agree(model, fast, [7, EDGE, EDGE + 2])
    feeds = {"x0": np.zeros((0, 1, EDGE + 1), F32)}
    with pytest.raises(OnnxOptError, match="float32 rounds one of its sizes"):
        onnxopt.interpret(fast, feeds)


def test_a_size_that_overflows_int32_fails_the_run():
    def make(b):
        size = b.Mul(b.Cast(b.Shape(signal(b), start=2), to=6), np.int32(4))
        return b.Add(b.Cast(b.Div(size, np.int32(3)), to=1), b.ReduceSum("x0", keepdims=0))

    model, fast = optimized(make)
    agree(model, fast, [7, 2**29 - 1])
    with pytest.raises(OnnxOptError, match="a size overflows int32"):
        agree(model, fast, [2**29])

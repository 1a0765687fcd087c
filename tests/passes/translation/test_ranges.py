"""A float Range has ORT's length and values, even where float32 skips integers."""

import numpy as np
import pytest

import onnxopt
from onnxopt.custom_ops.ir.sizes import evaluate, nearest_float, symbol
from tests.passes.checks import assert_same_bits, build, reasons, run_stock

F32, EDGE = np.float32, 2**24


def float_sizes(b):
    """Two sizes, cast as a vector. They are those of an empty input, so they may be huge."""
    x = b.input(np.uint8, (0, 1, 1), declared=["rows", "a", "b"])
    sizes = b.Cast(b.Shape(x), to=1)
    return b.Gather(sizes, 1), b.Gather(sizes, 2)


def agrees(make, runs):
    model, _ = build(make)
    fast = onnxopt.optimize(model, arch=())
    assert onnxopt.inspect(fast).full_gpu
    for sizes in runs:
        feeds = {"x0": np.zeros((0, *sizes), np.uint8)}
        assert_same_bits(onnxopt.interpret(fast, feeds), run_stock(model, feeds))


@pytest.mark.parametrize("step", [1, -1, 4])
def test_the_bounds_are_rounded_and_the_sum_stalls(step):
    def make(b):
        low, high = (b.Mul(n, F32(abs(step))) for n in float_sizes(b))
        start, limit = (low, high) if step > 0 else (high, low)
        return b.Range(start, limit, F32(step)), b.Range(b.Neg(limit), b.Neg(start), F32(step))

    lows = [0, *range(EDGE - 9, EDGE + 8), 2 * EDGE - 2, 2 * EDGE + 2, 2**30 + 59]
    agrees(make, [(low, low + 11) for low in lows])


def test_each_float_node_before_it_rounds():
    def make(b):
        start, _ = float_sizes(b)
        return b.Range(start, b.Add(b.Add(start, F32(5)), F32(5)), F32(1))

    agrees(make, [(n, 1) for n in (3, *range(EDGE - 8, EDGE + 4))])


@pytest.mark.parametrize(("start", "step"), [(0, 3), (1, 2)])
def test_a_sum_that_drifts_falls_back(start, step):
    found = reasons(lambda b: b.Range(F32(start), float_sizes(b)[0], F32(step)))
    assert "its sum may drift" in found["Range"]


def test_a_size_rounds_as_float32_does():
    n = symbol("n")
    rounded, negative = nearest_float(n), nearest_float(-n)
    for bits in range(22, 62):
        for size in (2**bits + k * 2 ** max(bits - 25, 0) + d for k in range(13) for d in (-1, 0)):
            expected = int(np.int64(size).astype(F32))
            assert evaluate(rounded, {"n": size}) == nearest_float(size) == expected
            assert evaluate(negative, {"n": size}) == -expected

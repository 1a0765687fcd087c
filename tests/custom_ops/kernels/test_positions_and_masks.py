"""The arithmetic with which text models make positions and masks, as source and as compiled."""

import numpy as np
import pytest

from tests.custom_ops.harness import assert_identical, stock
from tests.passes.checks import build

INTEGERS = pytest.mark.parametrize("dtype", [np.int32, np.int64])
DIVISORS = [7, -1, -2, 1, -1000, 2**30]


def wide(b, dtype, shape):
    """Add an input of integers over their whole range, with the ends and small ones among them."""
    limits = np.iinfo(dtype)
    data = b.rng.integers(limits.min, limits.max, shape) >> b.rng.integers(0, limits.bits, shape)
    data.flat[:5] = limits.min, limits.max, 0, -1, 1
    return b.input(dtype, shape, data=data)


def check(executor, make, **options):
    model, feeds = build(make, **options)
    assert_identical(executor.run(model, feeds), stock(model, feeds))


@INTEGERS
def test_integer_arithmetic_wraps_and_truncates(executor, dtype):
    def make(b):
        x = wide(b, dtype, [60])
        y = b.Add(x, dtype(128))
        divisors = b.input(dtype, [60], data=np.resize(DIVISORS, 60))
        terms = [
            b.Mul(y, x), b.Neg(x), b.Abs(x), b.Sign(x), b.Sub(dtype(5), x), b.BitwiseNot(x),
            b.BitwiseXor(b.BitwiseOr(x, y), b.BitwiseAnd(x, dtype(-8))), b.Div(x, divisors),
            b.Div(x, dtype(-3)), b.Mod(x, divisors), b.Mod(x, dtype(7)), b.Mod(x, dtype(-7)),
        ]  # fmt: skip
        return [y, *terms]

    check(executor, make)


@INTEGERS
def test_fmod_of_integers_is_the_true_remainder(executor, dtype):
    def make(b):
        divisors = b.input(dtype, [60], data=np.resize(DIVISORS, 60))
        return b.Mod(wide(b, dtype, [60]), divisors, fmod=1)

    model, feeds = build(make)
    divisors, x = feeds.values()
    (found,), (expected,) = executor.run(model, feeds), stock(model, feeds)
    assert_identical([found], [np.fmod(x, divisors)])
    fits_float64 = np.abs(x.astype(np.float64)) < 2**53  # in which ORT 1.30 computes it
    assert_identical([found[fits_float64]], [expected[fits_float64]])


def test_int64_arithmetic_on_coordinates_and_sizes_has_64_bits(executor):
    def make(b):
        length = b.Gather(b.Shape(b.input(np.uint8, [9], declared=["n"])), 0)
        places = b.Range(0, length, 1)
        return b.Sub(b.Mul(b.Mul(places, 2**30), length), b.Add(places, 2**31 - 1))

    check(executor, make)


def test_tests_of_floats_and_booleans(executor):
    def make(b):
        x = b.input(np.float32, [5], data=[np.inf, -np.inf, np.nan, 3e38, 0])
        is_nan = b.IsNaN(x)
        ends = [b.IsInf(x, detect_negative=n, detect_positive=p) for n in (0, 1) for p in (0, 1)]
        return [is_nan, *ends, b.Equal(is_nan, ends[1])]

    check(executor, make)


def test_sines_keep_their_bound_at_any_angle(executor):
    angles = np.float32([*np.geomspace(1e-6, 1e38, 200), *np.arange(-50, 50) * np.pi / 2, np.inf])

    def make(b):
        x = b.input(np.float32, angles.shape, data=angles)
        return b.Sin(x), b.Cos(x)

    model, feeds = build(make)
    np.testing.assert_allclose(executor.run(model, feeds), stock(model, feeds), 0, 2.0**-21)


def test_gathers_and_triangles(executor):
    def make(b):
        x = b.input(np.float32, [3, 5, 6])
        along = b.input(np.int32, [2, 7, 6], data=b.rng.integers(-5, 5, (2, 7, 6)))
        pairs = b.input(np.int64, [3, 4, 2], data=b.rng.integers(-3, 3, (3, 4, 2)))
        return [
            b.GatherElements(x, along, axis=-2),
            b.GatherND(x, pairs),
            b.GatherND(x, pairs, batch_dims=1),
            b.Trilu(x, b.input(np.int64, [], data=-1)),
            b.Trilu(b.input(np.bool_, [4, 5]), upper=0),
        ]

    check(executor, make)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "attributes"),
    [
        (np.int64, [3, 300], 1, {}),
        (np.int32, [2, 9, 3], -2, {"exclusive": 1, "reverse": 1}),
        (np.float32, [3, 40], 1, {}),
    ],
)
def test_cumsums_are_exact(executor, dtype, shape, axis, attributes):
    def make(b):
        x = b.input(dtype, shape) if dtype == np.float32 else wide(b, dtype, shape)
        return b.CumSum(x, axis, **attributes)

    check(executor, make)
    assert "scan" in executor.kernel_names


@INTEGERS
def test_reductions_of_integers_lose_no_bit(executor, dtype):
    def make(b):
        limits = np.iinfo(dtype)
        data = limits.max - b.rng.integers(0, 3, (4, 70))  # as floats they would all be equal
        data[1], data[2] = ~data[1], limits.min
        x = b.input(dtype, data.shape, data=data)
        terms = b.input(
            dtype, [3, 70], data=b.random(np.int64, [3, 70]) << limits.bits * 2 // 3 - 5
        )
        return [
            b.ReduceMax(x, [1]),
            b.ReduceMin(x, [1]),
            b.ArgMax(x, axis=1),
            b.ArgMin(x, axis=1, select_last_index=1),
            b.ReduceSum(terms, [1], keepdims=0),
        ]

    check(executor, make)


def test_any_and_all(executor):
    def make(b):
        x = b.input(np.bool_, [3, 2], data=[[0, 0], [0, 1], [1, 1]])
        return b.ReduceMax(x, [1]), b.Not(b.ReduceMin(x, [1]))

    check(executor, make, opset=20)

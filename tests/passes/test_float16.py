"""Neither a region's border nor a Cast rounds to float16 where a default session does not."""

import numpy as np
import onnx
import pytest

import onnxopt
from tests.passes.checks import assert_same_bits, build, run_stock

HALF, FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT


def large(b):
    """Floats whose squares overflow float16, from a quantized layer."""
    x = b.dq(b.input(np.uint8, (3, 8)), 1.0)
    return b.MatMul(x, b.dq(b.random(np.uint8, (8, 8)), 0.05))


def squares(b):
    x = b.Cast(large(b), to=HALF)
    return b.Mul(x, x)


def falls_back(b, x):
    """The identity, as an operator with no kernel."""
    return b.Mean(x)


def after_a_fallback_node(b):
    x = b.Cast(large(b), to=HALF)
    y = b.Sqrt(b.ReduceSumSquare(x, [1]))
    y = b.Add(y, np.zeros((1, 8), np.float16))
    return y, b.q(b.MatMul(b.qdq(b.Cast(b.Abs(y), to=FLOAT), 4000.0), b.weights((8, 8))))


def around_a_fallback_node(b):
    kept = squares(b)
    later = b.MatMul(b.qdq(b.Asinh(large(b)), 0.02), b.dq(b.random(np.uint8, (8, 8)), 0.05))
    return b.Sqrt(b.Add(kept, b.Abs(b.Cast(later, to=HALF))))


@pytest.mark.parametrize(
    "make",
    [
        lambda b: b.Sqrt(falls_back(b, squares(b))),
        lambda b: b.Sqrt(falls_back(b, b.Transpose(squares(b)))),
        lambda b: b.Cast(falls_back(b, b.Cast(b.Mul(large(b), 1e3), to=HALF)), to=FLOAT),
        lambda b: b.Sqrt(b.Cast(squares(b), to=FLOAT)),
        lambda b: b.Div(b.Cast(b.Mul(large(b), 1e3), to=HALF), np.float16(1024)),
        after_a_fallback_node,
        around_a_fallback_node,
    ],
)
def test_what_would_overflow_float16_stays_float32(make):
    model, feeds = build(make)
    fast, expected = onnxopt.optimize(model, arch=()), run_stock(model, feeds)[0]
    assert onnxopt.inspect(fast).regions
    assert np.isfinite(expected).sum() > expected.size / 4
    np.testing.assert_allclose(onnxopt.interpret(fast, feeds)[0], expected, rtol=2e-3)


def test_a_float16_tensor_that_ort_rounds_too_may_cross():
    def make(b):
        x = b.Transpose(b.Cast(large(b), to=HALF))
        return falls_back(b, x)

    model, feeds = build(make)
    fast = onnxopt.optimize(model, arch=())
    assert [node.op_type for node in onnxopt.inspect(fast).stock] == ["Mean"]
    assert_same_bits(onnxopt.interpret(fast, feeds), run_stock(model, feeds))


def test_two_casts_in_a_row_round():
    def make(b):
        return b.Neg(b.Cast(b.Cast(b.input(np.float32, [64]), to=HALF), to=FLOAT))

    model, feeds = build(make)
    fast = onnxopt.optimize(model, arch=())
    assert onnxopt.inspect(fast).full_gpu
    assert_same_bits(onnxopt.interpret(fast, feeds), run_stock(model, feeds))

"""Extremes, LogSoftmax, ReduceL2 and cubic Resize."""

import numpy as np
import pytest

import onnxopt
from onnxopt.errors import InvalidInputError
from tests.custom_ops.harness import launched, lowered
from tests.passes.checks import build, like_default, on_gpu, reasons, reduced_axis

U8, F32 = np.uint8, np.float32
SHAPE, OPEN = (2, 5, 6, 7), ["n", 5, "h", "w"]

OUTPUT_OPS = {
    "ArgMax": lambda b, x: b.ArgMax(x, axis=1, keepdims=0),
    "ArgMin": lambda b, x: b.ArgMin(x, axis=reduced_axis(-1, 4), select_last_index=1),
    "ReduceMax": lambda b, x: b.ReduceMax(x, [1, 2]),
    "ReduceMin": lambda b, x: b.ReduceMin(x, [2, 3], keepdims=0),
    "GlobalMaxPool": lambda b, x: b.GlobalMaxPool(x),
    "ReduceL2": lambda b, x: b.ReduceL2(x, [2]),
    "LogSoftmax": lambda b, x: b.LogSoftmax(x, axis=2),
    "cubic": lambda b, x: b.Resize(x, None, [1.0, 1.0, 2.0, 1.5], mode="cubic"),
    "cubic, inside only": lambda b, x: b.Resize(
        x, None, [1.0, 1.0, 1.0, 2.0], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1
    ),
}


@pytest.mark.parametrize("name", OUTPUT_OPS)
def test_an_output_op_of_floats_and_of_int8_at_any_size(name):
    def make(b):
        floats = b.input(F32, SHAPE, declared=OPEN)
        return OUTPUT_OPS[name](b, floats), OUTPUT_OPS[name](b, b.qdq(floats))

    on_gpu(make)
    like_default(make, [[(1, 5, 1, 2)], [(3, 5, 40, 9)], [(0, 5, 2, 2)]])


@pytest.mark.parametrize("op_type", ["ArgMin", "ReduceMax", "ReduceMean", "ReduceSum"])
def test_a_negative_axis_of_an_empty_tensor_is_reduced(op_type):
    def make(b):
        x = b.input(F32, SHAPE, declared=OPEN)
        return b.ArgMin(x, axis=-1) if op_type == "ArgMin" else b.node(op_type, x, [-1])

    optimized = on_gpu(make).optimized
    (found,) = onnxopt.interpret(optimized, {"x0": np.zeros((0, 5, 2, 3), F32)})
    assert found.shape == (0, 5, 2, 1)


def test_an_index_along_the_channels_of_a_row_major_image_needs_no_copy():
    model, feeds = build(lambda b: b.ArgMax(b.input(F32, SHAPE), axis=1))
    assert len(launched(lowered(model).plan, [feeds["x0"].shape])) == 1


def test_a_lookup_table_after_a_maximum_of_int8_is_read_within_its_bounds():
    def make(b):
        return b.q(b.Sigmoid(b.dq(b.ReduceMax(b.input(U8, (3, 4, 5)), [1]))), 1 / 255, U8(0))

    assert on_gpu(make).kernels == ["extreme"]


def test_an_index_is_read_off_the_integers():
    assert on_gpu(lambda b: b.ArgMax(b.dq(b.input(U8, SHAPE)), axis=1)).kernels == ["extreme"]


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin", "ReduceMin"])
def test_a_nan_counts_only_where_it_comes_first(op_type):
    data = F32([[np.nan, 1, 3], [2, np.nan, 3], [2, 1, np.nan], [-np.inf] * 3, [np.inf] * 3])

    def make(b):
        x = b.input(F32, data.shape)
        return b.ReduceMin(x, [1]) if op_type == "ReduceMin" else b.node(op_type, x, axis=1)

    like_default(make, [[data]])


def test_validate_knows_that_orts_argmax_of_a_vector_finds_a_nan():
    def make(b):
        return b.ArgMax(b.input(F32, [4], data=[1, np.nan, 3, 2]))

    model, feeds = build(make)
    fast = onnxopt.optimize(model, arch=())
    assert onnxopt.interpret(fast, feeds) == [2]
    assert not any(k.mismatches for k in onnxopt.validate(model, fast, inputs=feeds).kernels)


def test_an_axis_that_turns_out_empty():
    def make(b):
        floats, bytes_ = (b.input(dtype, (2, 3), declared=[2, "n"]) for dtype in (F32, np.int8))
        inputs = floats, bytes_, b.dq(bytes_, 0.1, np.int8(3))
        return [op(x, [1]) for op in (b.ReduceMin, b.ReduceMax) for x in inputs]

    like_default(make, [None, [(2, 0), (2, 0)]])
    model, _ = build(lambda b: b.ArgMax(b.input(F32, (2, 3), declared=[2, "n"]), axis=1))
    with pytest.raises(InvalidInputError, match="it reads from an empty tensor"):
        onnxopt.interpret(onnxopt.optimize(model, arch=()), {"x0": np.ones((2, 0), F32)})


def test_a_channels_last_cubic_resize_falls_back():
    found = reasons(
        lambda b: b.Resize(b.input(F32, SHAPE), None, [1.0, 2.0, 2.0, 1.0], mode="cubic")
    )
    assert "along axes other than the last two" in found["Resize"]

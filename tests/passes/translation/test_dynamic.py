"""Dynamically quantized models, and layers with an int32 result, from file to validation."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnxopt
from onnxopt.custom_ops.lowering import ranges
from onnxopt.errors import InvalidInputError
from tests import dynamic_layers as layers
from tests.builders import GraphBuilder
from tests.dynamic_layers import MICROSOFT
from tests.passes.checks import (
    assert_same_bits,
    build,
    like_default,
    on_gpu,
    reasons,
    run_stock,
)
from tests.validation.faults import computing

U8, I8, F32 = np.uint8, np.int8, np.float32
PADDED = {"pads": [1, 1, 1, 1]}


def residual_network(b):
    x = b.input(F32, (2, 3, 8, 8), declared=["n", 3, "h", "w"])
    x = b.Relu(layers.conv(b, x, (8, 3, 3, 3), strides=[2, 2], **PADDED))
    y = b.Relu(layers.conv(b, x, (8, 1, 3, 3), U8, 130, group=8, **PADDED))
    y = b.Relu(b.Add(layers.conv(b, y, (8, 8, 1, 1)), x))
    return layers.matmul(b, b.Transpose(y, perm=[0, 2, 3, 1]), (8, 5))


def test_a_network_takes_two_launches_a_layer_and_one_for_its_input():
    outcome = on_gpu(residual_network)
    assert outcome.is_identical
    assert outcome.kernels == ["range", *["elementwise", "conv"] * 3, "elementwise", "matmul"]


def test_batch_height_and_width_may_vary():
    like_default(residual_network, [[(1, 3, 1, 1)], [(3, 3, 5, 11)], [(0, 3, 4, 4)]])


@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize("x_type", [U8, I8])
def test_constant_parameters_and_an_int32_result(x_type, dtype):
    def make(b):
        x, w = b.input(x_type, (1, 5, 9, 8)), layers.weights(b, dtype, (6, 5, 2, 3))
        sums = b.ConvInteger(x, w, x_type(99), dtype(3), auto_pad="SAME_LOWER", strides=[4, 2])
        matrix, zeros = layers.weights(b, dtype, (8, 4)), layers.weights(b, dtype, [4])
        biased = b.Add(b.MatMulInteger(x, matrix, None, zeros), b.random(np.int32, [4]))
        return sums, biased

    assert on_gpu(make).is_identical


def test_a_convolution_may_have_a_weight_zero_point_for_each_channel():
    """ORT refuses these, so ONNX's own evaluator is the reference."""
    b = GraphBuilder()
    x, _, zero = layers.quantized(b, b.input(F32, (1, 4, 5, 5)))
    model = b.model(b.ConvInteger(x, b.random(U8, (6, 4, 3, 3)), zero, b.random(U8, [6]), **PADDED))
    fast = onnxopt.optimize(model, arch=())
    assert onnxopt.inspect(fast).full_gpu
    assert_same_bits(onnxopt.interpret(fast, b.feeds), ReferenceEvaluator(model).run(None, b.feeds))


@pytest.mark.parametrize("zeros", [(), (3, 1, 4)])
def test_a_stack_of_matrices(zeros):
    def make(b):
        x = b.input(F32, (2, 3, 5, 6))
        return layers.matmul(b, x, (3, 6, 4), U8, b.random(U8, zeros))

    model, feeds = build(make)  # a default session's fusion changes this graph's results
    found = onnxopt.interpret(on_gpu(make).optimized, feeds)
    assert_same_bits(found, run_stock(model, feeds, optimize=False))


def as_float(b, y):
    return b.Cast(y, to=1)  # ONNX infers no type for an operator of com.microsoft


@pytest.mark.parametrize("scales", [((), ()), ((1,), (7,)), ((7,), ())], ids=str)
@pytest.mark.parametrize("dtype", [U8, I8])
def test_matmul_integer_to_float(dtype, scales):
    def make(b):
        x, zero = b.input(dtype, (3, 10)), b.input(dtype, ())
        first, second = b.input(F32, scales[0]), b.random(F32, scales[1])
        operands = layers.weights(b, I8, (10, 7)), first, second, zero, I8(2), b.random(F32, [7])
        return as_float(b, b.MatMulIntegerToFloat(x, *operands, **MICROSOFT))

    assert on_gpu(make).is_identical


def fused_matmul(b, shape=(6, 4), scale=0.01, *others):
    x, w = b.input(F32, (2, 3, 6)), layers.weights(b, I8, shape)
    return as_float(b, b.DynamicQuantizeMatMul(x, w, scale, *others, **MICROSOFT))


def test_dynamic_quantize_matmul_with_no_optional_input():
    outcome = on_gpu(fused_matmul)
    assert outcome.is_identical
    assert outcome.kernels == ["range", "elementwise", "matmul"]


@pytest.mark.parametrize("op_type", ["MatMulInteger", "MatMulIntegerToFloat"])
def test_a_matmul_of_two_tensors_that_are_quantized_dynamically(op_type):
    def make(b):
        (x, x_scale, x_zero), (y, y_scale, y_zero) = (
            layers.quantized(b, b.input(F32, shape)) for shape in [(2, 3, 5, 9), (3, 9, 7)]
        )
        if op_type == "MatMulInteger":
            return b.MatMulInteger(x, y, x_zero, y_zero)
        operands = x, y, x_scale, y_scale, x_zero, y_zero, b.random(F32, [7])
        return as_float(b, b.MatMulIntegerToFloat(*operands, **MICROSOFT))

    assert on_gpu(make).is_identical


def test_a_scale_and_a_zero_point_that_are_outputs_too():
    def make(b):
        x, scale, zero = layers.quantized(b, b.input(F32, (1, 4, 5, 5)))
        return b.ConvInteger(x, b.random(U8, (4, 4, 3, 3)), zero, **PADDED), scale, zero

    assert on_gpu(make).is_identical


def test_layers_on_both_sides_of_a_fallback_node():
    def make(b):
        y = layers.conv(b, b.input(F32, (1, 4, 5, 5)), (4, 4, 3, 3), **PADDED)
        return layers.conv(b, b.Asinh(y), (4, 4, 3, 3), **PADDED)

    model, feeds = build(make)
    fast = onnxopt.optimize(model, arch=())
    assert [node.op_type for node in onnxopt.inspect(fast).stock] == ["Asinh"]
    assert_same_bits(onnxopt.interpret(fast, feeds), run_stock(model, feeds))


def gated(b):
    """Its Sigmoid is not ORT's to the last place, and so neither is the range."""
    x = b.input(F32, (1, 4, 6, 6))
    y = b.Sigmoid(layers.conv(b, x, (8, 4, 1, 1)))
    return layers.quantized(b, b.Concat(y, b.Neg(y), axis=1))


def test_validation_checks_each_range():
    found = {kernel.output: kernel for kernel in on_gpu(gated).validation.kernels}
    assert [kernel.mismatches for kernel in found.values() if kernel.kind == "range"] == [0, 0]
    assert not any(kernel.different for name, kernel in found.items() if name.startswith("dynamic"))


def test_validation_fails_a_range_that_misses_a_part(monkeypatch):
    whole = ranges._pieces

    def first_channel(x, producers):
        pieces = whole(x, producers)
        return pieces and [replace(pieces[0], shape=(1, 1, 6, 6))]

    monkeypatch.setattr(ranges, "_pieces", first_channel)
    model, feeds = build(gated)
    report = onnxopt.validate(model, onnxopt.optimize(model, arch=()), inputs=feeds)
    assert [kernel.kind for kernel in report.kernels if kernel.mismatches] == ["range"]
    assert not report.passed


def matmul(b, w=None, *zeros):
    w = b.random(U8, (6, 4)) if w is None else w
    return b.MatMulInteger(b.input(U8, (3, 6)), w, *zeros)


REFUSALS = {
    "weight zero point is computed at run time": lambda b: matmul(b, None, None, b.input(U8, ())),
    "not a matrix": lambda b: matmul(b, b.random(U8, [6])),
    "has no weights": lambda b: matmul(b, b.random(U8, (6, 0))),
    "more than one zero point": lambda b: matmul(b, None, b.random(U8, [3])),
    "operands is not a matrix": lambda b: fused_matmul(b, (2, 6, 4)),
    "its scales are not one number": lambda b: fused_matmul(b, (6, 4), np.ones((3, 1), F32)),
    "its bias is not a vector": lambda b: fused_matmul(b, (6, 4), 0.01, None, np.ones((1, 4), F32)),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_near_miss_passes_through_unchanged(reason):
    (given,) = (why for op_type, why in reasons(REFUSALS[reason]).items() if "MatMul" in op_type)
    assert reason in given
    model, _ = build(REFUSALS[reason])
    assert onnxopt.optimize(model, arch=()) == model


MALFORMED = {
    "weights are not int8": lambda b: matmul(b, b.random(F32, (6, 4))),
    "not one for each channel": lambda b: matmul(b, None, None, b.random(U8, [3])),
    "weights and their zero point differ": lambda b: matmul(b, None, None, I8(0)),
    "input and its zero point differ": lambda b: matmul(b, None, I8(0)),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_a_matmul_that_no_runtime_can_run_is_an_error(message):
    with pytest.raises(InvalidInputError, match=message):
        onnxopt.optimize(build(lambda b: as_float(b, MALFORMED[message](b)))[0], arch=())


def test_a_dynamically_quantized_tensor_is_moved_and_dequantized():
    def make(b):
        x = b.input(F32, (2, 5, 6), declared=["n", "s", 6])
        y, scale, zero_point = b.DynamicQuantizeLinear(x, outputs=3)
        return b.Relu(b.DequantizeLinear(b.Transpose(y, perm=[0, 2, 1]), scale, zero_point))

    assert on_gpu(make).is_identical
    like_default(make, [[(1, 1, 6)], [(3, 70, 6)], [(0, 2, 6)]])


@pytest.mark.parametrize("dtypes", [(np.uint8, F32), (np.int8, np.float16)])
@pytest.mark.parametrize(("shape", "axis"), [((), 1), ((1,), 1), ((3,), 1), ((4,), -1)])
def test_a_scale_and_a_zero_point_that_are_inputs(dtypes, shape, axis):
    def make(b):
        x, scale = b.input(dtypes[0], (2, 3, 4)), b.input(dtypes[1], shape)
        given = b.DequantizeLinear(x, scale, b.input(dtypes[0], shape), axis=axis)
        stored = b.DequantizeLinear(x, scale, b.random(dtypes[0], shape), axis=axis)
        return given, stored, b.DequantizeLinear(x, scale, axis=axis)

    assert on_gpu(make).is_identical


@pytest.mark.parametrize("op_type", ["Softmax", "GlobalAveragePool", "Sigmoid"])
def test_a_run_time_scale_before_an_operator_that_is_quantized_again(op_type):
    def make(b):
        x = b.dq(b.input(np.uint8, (4, 30, 7)), b.input(F32, [], data=0.03))
        return b.q(b.node(op_type, x), 0.0047, np.uint8(3))

    model, feeds = build(make)
    (ours,) = onnxopt.interpret(onnxopt.optimize(model, arch=()), feeds)
    assert abs(ours.astype(int) - run_stock(model, feeds)[0]).max() <= 1
    on_gpu(make)


def test_run_time_scales_in_blocks_fall_back():
    def make(b):
        return b.DequantizeLinear(b.input(np.int8, (2, 4)), b.input(F32, (2, 2)), block_size=2)

    assert reasons(make, opset=21) == {"DequantizeLinear": "it is quantized in blocks"}


def test_validate_catches_a_run_time_zero_point_that_is_left_out(monkeypatch):
    model, feeds = build(lambda b: b.dq(b.input(np.uint8, (3, 9)), b.input(F32, []), np.uint8(1)))
    name, fast = model.graph.output[0].name, onnxopt.optimize(model, arch=())
    computing(monkeypatch, name, lambda right, x0, x1: x0 * x1)
    assert onnxopt.validate(model, fast, inputs=feeds).first_divergence.output == name

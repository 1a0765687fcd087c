"""Shape arithmetic splits no region, and one file serves every shape."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxopt
from tests.passes.checks import build, on_gpu, validated

FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
DYNAMIC = ["n", 4, "h", "w"]


def features(b, declared=DYNAMIC):
    x = b.input(np.uint8, (2, 4, 6, 8), declared=declared)
    return b.qlinear_conv(x, 4, 6, (3, 3), pads=[1] * 4)


def size(b, x, axis):
    return b.Unsqueeze(b.Gather(b.Shape(x), axis), [0])


def flatten_by_batch(b, x):
    return b.Reshape(x, b.Concat(size(b, x, 0), [-1], axis=0))


def through_int32(b, x):
    sizes = b.Cast(b.Shape(x), to=onnx.TensorProto.INT32)
    pixels = b.ReduceProd(b.Slice(sizes, [2], [4]))
    return b.Reshape(x, b.Cast(b.Concat(b.Slice(sizes, [0], [2]), pixels, axis=0), to=INT64))


def resize_to_twice_the_size(b, x):
    doubled = b.Floor(b.Mul(b.Cast(b.Shape(x, start=2), to=FLOAT), 2.0))
    return b.Resize(x, None, None, b.Concat(b.Shape(x, end=2), b.Cast(doubled, to=INT64), axis=0))


def pad_to_a_multiple(b, x):
    missing = b.Mod(b.Neg(size(b, x, 3)), [5])
    half = b.Div(missing, [2])
    return b.Pad(x, b.Concat([0, 0, 0], half, [0, 0, 0], b.Sub(missing, half), axis=0))


def crop_the_middle(b, x):
    start = b.Div(b.Sub(size(b, x, 3), [2]), [2])
    return b.Slice(x, start, b.Add(start, [2]), [3])


def expand_as_pytorch_exports_it(b, x):
    wanted = b.Concat([3], size(b, x, 0), [-1], b.Shape(x, start=2), axis=0)
    ones = b.ConstantOfShape(b.Shape(wanted), value=numpy_helper.from_array(np.ones(1, np.int64)))
    return b.Expand(x, b.Where(b.Equal(wanted, b.Mul(ones, -1)), ones, wanted))


def pad_as_pytorch_exports_it(b, x):
    pairs = b.Reshape(b.Concat(size(b, x, 2), [1, 0, 2, 0, 0, 0, 0], axis=0), [-1, 2])
    return b.Pad(x, b.Reshape(b.Transpose(b.Slice(pairs, [-1], [-9], [0], [-1])), [-1]))


def grid_of_a_detector(b, x):
    columns = b.Cast(b.Range(0, b.Gather(b.Shape(x), 3), 1), to=FLOAT)
    rows = b.Unsqueeze(b.Range(b.Cast(b.Gather(b.Shape(x), 2), to=FLOAT), 0.0, -1.0), [1])
    return b.Add(b.Add(b.dq(x), columns), rows)


def zeros_of_the_same_shape(b, x):
    return b.Concat(b.dq(x), b.ConstantOfShape(b.Shape(x)), axis=1)


def halves_of_the_channels(b, x):
    half = b.Div(b.Add(size(b, x, 1), [1]), [2])
    return b.Concat(b.Slice(x, half, [99], [1]), b.Slice(x, [0], half, [1]), axis=1)


def upsampled_skip(b, x):
    small = b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    return b.Concat(x, b.Resize(small, None, [1.0, 1.0, 2.0, 2.0]), axis=1)


def average_of_what_may_be_the_whole(b, x):
    return b.QLinearAveragePool(x, 0.05, np.uint8(120), 0.02, np.uint8(99), kernel_shape=[2, 2])


@pytest.mark.parametrize(
    "follow",
    [
        flatten_by_batch, through_int32, resize_to_twice_the_size, pad_to_a_multiple,
        crop_the_middle, expand_as_pytorch_exports_it, halves_of_the_channels, upsampled_skip,
        average_of_what_may_be_the_whole, pad_as_pytorch_exports_it, grid_of_a_detector,
        zeros_of_the_same_shape,
    ],
)  # fmt: skip
def test_one_region_serves_every_shape(follow):
    def make(b):
        return follow(b, features(b))

    outcome = on_gpu(make)
    assert outcome.is_identical
    for shape in [(1, 4, 2, 2), (3, 4, 4, 10)]:
        report = onnxopt.validate(build(make)[0], outcome.optimized, shape={"x0": shape})
        assert report.passed, report.failures
        assert report.outputs[0].ours.largest_difference == 0


def test_whatever_follows_from_fixed_sizes_is_a_constant():
    def make(b):
        x = features(b, ["n", 4, 6, 8])
        width = b.Cast(b.Gather(b.Shape(x), 3), to=FLOAT)
        grid = b.Asinh(b.Div(b.Range(0.0, width, 1.0), b.Sqrt(width)))
        return b.Add(b.dq(x), grid)

    outcome = on_gpu(make)
    assert outcome.kernels == ["conv"]
    assert outcome.is_identical


def test_sizes_that_a_quantizer_has_quantized():
    def make(b):
        x, zero = features(b, ["n", 4, 6, 8]), np.uint8(0)
        width = b.q(b.Cast(size(b, x, 3), to=FLOAT), 0.1, zero)
        quarter = b.QLinearMul(width, 0.1, zero, np.uint8([25]), 0.01, zero, 0.5, zero)
        pads = b.Concat([0] * 7, b.Cast(b.dq(quarter, 0.5, zero), to=INT64), axis=0)
        return b.Pad(x, pads)

    assert on_gpu(make).is_identical


def test_a_shape_that_is_an_output_falls_back():
    outcome = validated(*build(lambda b: [y := features(b), b.Shape(y)]))
    assert outcome.is_identical
    assert [(node.op_type, node.reason) for node in outcome.report.stock] == [
        ("Shape", "it computes a shape that is needed as a tensor")
    ]


@pytest.mark.parametrize("unknown", [-1, "?", "None", None])
def test_dimensions_without_a_name_are_independent(unknown):
    def make(b):
        x, y = (b.input(np.uint8, (n, 4, 3, 3), declared=[unknown, 4, 3, 3]) for n in (3, 1))
        return b.q(b.Add(b.dq(b.qlinear_conv(x, 4, 4)), b.dq(y)))

    assert on_gpu(make).is_identical


def test_one_name_for_height_and_width_promises_nothing():
    assert on_gpu(lambda b: features(b, ["n", 4, "size", "size"])).is_identical


def test_dynamic_channels_and_an_unknown_rank():
    model, feeds = build(lambda b: features(b, ["n", "c", "h", "w"]))
    assert validated(model, feeds).report.full_gpu
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert validated(model, feeds).report.full_gpu


def test_stale_declared_sizes_are_not_believed():
    model, feeds = build(lambda b: b.qlinear_conv(b.q(b.Asinh(b.dq(features(b)))), 6, 2))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("asinh2", FLOAT, [1, 6, 6, 8]))
    assert len(validated(model, feeds).report.regions) == 2


def test_a_size_that_onnx_infers_otherwise_than_the_runtime():
    def make(b):
        x = b.input(np.float32, (1, 4, 10, 10))
        y = b.Resize(x, None, [1.0, 1.0, 0.7, 0.7], mode="cubic")
        return b.qlinear_conv(b.q(y), 4, 4)

    assert validated(*build(make)).is_identical


def test_an_empty_batch():
    model, _ = build(lambda b: b.Flatten(b.dq(features(b))))
    feeds = {"x0": np.zeros((0, 4, 6, 8), np.uint8)}
    assert onnxopt.interpret(onnxopt.optimize(model, arch=()), feeds)[0].shape == (0, 288)


def test_a_shape_that_the_model_cannot_take_is_an_error_that_names_the_node():
    model, _ = build(lambda b: b.Reshape(features(b), [0, 288]))
    fast = onnxopt.optimize(model, arch=())
    with pytest.raises(onnxopt.OnnxOptError, match="'reshape1': its input does not have as many"):
        onnxopt.interpret(fast, {"x0": np.zeros((1, 4, 5, 5), np.uint8)})

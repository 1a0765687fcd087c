"""Norms, as operators and decomposed."""

import numpy as np
import pytest

import onnxopt
from onnxopt.models.model_files import Model
from onnxopt.models.regions import restore
from onnxopt.passes.translation import norms
from tests.passes.checks import assert_same_bits, build, like_default, on_gpu, reasons, run_stock

U8, F16, F32 = np.uint8, np.float16, np.float32
SHAPE = (2, 6, 5, 8)


def vector(b, *shape, dtype=F32):
    return b.random(dtype, shape) / dtype(3)


def spread(b, x, axes, square=None):
    return b.Sqrt(b.Add(b.ReduceMean(square or b.Pow(x, 2.0), axes), 1e-6))


def centred(b, x, axes):
    return b.Sub(x, b.ReduceMean(x, axes))


def decomposed_layer_norm(b, x):
    d = centred(b, x, [-1])
    return b.Add(b.Mul(b.Div(d, spread(b, d, [-1])), vector(b, 8)), vector(b, 8))


def channel_norm(b, x):
    """ConvNeXt's, which subtracts the mean twice."""
    mean = b.ReduceMean(x, [1])
    return b.Mul(vector(b, 6, 1, 1), b.Div(b.Sub(x, mean), spread(b, b.Sub(x, mean), [1])))


def decomposed_group_norm(b, x, between=lambda x: x):
    y = b.InstanceNormalization(between(b.Reshape(x, [0, 2, -1])), [1.0] * 2, [0.0] * 2)
    y = b.Reshape(between(y), b.Shape(x))
    return b.Add(b.Mul(y, vector(b, 6, 1, 1)), vector(b, 6, 1, 1))


NORMS = {
    "layer": lambda b, x: b.LayerNormalization(x, vector(b, 8), vector(b, 8)),
    "layer over two axes": lambda b, x: b.LayerNormalization(x, vector(b, 5, 8), axis=2),
    "rms": lambda b, x: b.RMSNormalization(x, vector(b, 8), epsilon=0.1),
    "instance": lambda b, x: b.InstanceNormalization(x, vector(b, 6), vector(b, 6)),
    "group": lambda b, x: b.GroupNormalization(x, vector(b, 6), vector(b, 6), num_groups=2),
    "decomposed layer": decomposed_layer_norm,
    "decomposed over channels": channel_norm,
    "decomposed rms": lambda b, x: b.Mul(b.Mul(x, b.Div(1.0, spread(b, x, [-1]))), vector(b, 8)),
    "decomposed rms, reciprocal first": lambda b, x: b.Mul(
        b.Reciprocal(spread(b, x, [-1], b.Mul(x, x))), x
    ),
    "decomposed group": decomposed_group_norm,
    "decomposed group, quantized": lambda b, x: decomposed_group_norm(b, x, b.qdq),
}


@pytest.mark.parametrize("name", NORMS)
def test_one_launch_takes_the_add_the_norm_and_the_quantization(name):
    def make(b):
        total = b.Add(b.input(F32, SHAPE), b.dq(b.input(U8, SHAPE)))
        return b.q(NORMS[name](b, total))

    (step,) = on_gpu(make, opset=23).kernels
    assert step == "norm"


@pytest.mark.parametrize("name", NORMS)
def test_a_float_result(name):
    assert on_gpu(lambda b: NORMS[name](b, b.input(F32, SHAPE)), opset=23).kernels == ["norm"]


def test_float16():
    def make(b):
        total = b.Add(b.input(F16, SHAPE), b.input(F16, SHAPE))
        return b.LayerNormalization(total, vector(b, 8, dtype=F16), vector(b, 8, dtype=F16))

    assert on_gpu(make).kernels == ["norm"]


@pytest.mark.parametrize(
    "name", ["instance", "group", "decomposed over channels", "decomposed group"]
)
def test_batch_height_and_width_may_vary(name):
    def make(b):
        x = b.dq(b.input(U8, SHAPE, declared=["n", 6, "h", "w"]))
        return NORMS[name](b, b.MaxPool(x, kernel_shape=[1, 2]))  # which is channels-last

    like_default(make, [None, [(3, 6, 2, 9)], [(1, 6, 40, 41)]], opset=21)


@pytest.mark.parametrize("op_type", ["LayerNormalization", "Softmax"])
def test_an_epilogue_may_read_the_dequantized_input_of_its_own_anchor(op_type):
    def make(b):
        x = b.dq(b.input(U8, SHAPE))
        return b.Sub(b.node(op_type, x, None if op_type == "Softmax" else vector(b, 8)), x)

    on_gpu(make)


def test_a_dequantization_with_another_reader_still_joins_the_norm():
    def make(b):
        x = b.dq(b.input(U8, SHAPE))
        return b.LayerNormalization(x, vector(b, 8)), b.Neg(x)

    assert sorted(on_gpu(make).kernels) == ["elementwise", "norm"]


def test_a_part_with_another_reader_is_still_computed():
    def make(b):
        d = centred(b, b.input(F32, SHAPE), [-1])
        return b.Div(d, spread(b, d, [-1])), d

    assert sorted(on_gpu(make).kernels) == ["elementwise", "norm", "sum"]


def near_miss(b, square=lambda b, x: b.Pow(x, 2.0), epsilon=1e-6, keepdims=1):
    x = b.input(F32, (8, 8))
    return b.Div(x, b.Sqrt(b.Add(b.ReduceMean(square(b, x), [1], keepdims=keepdims), epsilon)))


@pytest.mark.parametrize(
    "change",
    [
        {"square": lambda b, x: b.Pow(b.Abs(x), 3.0)},
        {"square": lambda b, x: b.Pow(centred(b, x, [1]), 2.0)},
        {"epsilon": np.linspace(0, 1, 8, dtype=F32)},
        {"keepdims": 0},
    ],
    ids=["a cube", "another tensor's spread", "many epsilons", "axes dropped"],
)
def test_what_only_looks_like_a_norm_runs_as_written(change):
    assert "norm" not in on_gpu(lambda b: near_miss(b, **change)).kernels


@pytest.mark.parametrize(
    "name", ["layer", "instance", "group", "decomposed layer", "decomposed group"]
)
def test_it_validates_where_a_large_mean_costs_ort_its_accuracy(name):
    mean = 1e3 if name == "group" else 1e4  # beyond which ORT gives NaN
    on_gpu(
        lambda b: NORMS[name](b, b.input(F32, SHAPE, data=b.rng.normal(mean, 1, SHAPE))), opset=21
    )


@pytest.mark.parametrize(
    "name", ["layer", "instance", "group", "decomposed layer", "decomposed rms"]
)
def test_validate_catches_a_wrong_epsilon(name, monkeypatch):
    def make(b):
        return NORMS[name](b, b.input(F32, SHAPE, data=b.rng.normal(0, 0.5, SHAPE)))

    model, feeds = build(make, opset=21)
    monkeypatch.setattr(norms, "_epsilon", lambda site, read=norms._epsilon: read(site) + 1e-5)
    faulty = onnxopt.optimize(model, arch=())
    report = onnxopt.validate(model, faulty, inputs=feeds, executor="interpreter")
    assert [kernel.kind for kernel in report.kernels if kernel.mismatches] == ["norm"]


def open_channels(b):
    x = b.input(F32, SHAPE, declared=[2, "c", 5, 8])
    return b.GroupNormalization(x, vector(b, 6), vector(b, 6), num_groups=2)


REFUSED = {
    "it asks for statistics in a type other than float32": lambda b: b.LayerNormalization(
        b.input(F32, SHAPE), vector(b, 8), stash_type=16
    ),
    "its optional outputs are used": lambda b: b.LayerNormalization(
        b.input(F32, SHAPE), vector(b, 8), outputs=2
    ),
    "the number of its channels is not fixed": open_channels,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_gives_its_reason(reason):
    assert list(reasons(REFUSED[reason], opset=21).values()) == [reason]


@pytest.mark.parametrize("op_type", ["LayerNormalization", "SimplifiedLayerNormalization"])
@pytest.mark.parametrize("stash_type", [None, 1])
def test_orts_own_layer_norms_run_in_an_older_opset(op_type, stash_type):
    """With no stash_type they crash it inside a function, such as the body of a region."""

    def make(b):
        y = b.node(op_type, b.input(F32, SHAPE), vector(b, 8), stash_type=stash_type)
        return b.Cast(y, to=1)

    optimized = on_gpu(make, opset=11).optimized
    model, feeds = build(make, opset=11)
    assert_same_bits(run_stock(optimized, feeds), run_stock(model, feeds))
    assert restore(Model(optimized)).proto.graph.node == model.graph.node


def test_before_opset_21_a_group_norm_has_a_scale_for_each_group():
    def make(b, scale=lambda b: vector(b, 2)):
        y = b.GroupNormalization(b.input(F32, SHAPE), scale(b), vector(b, 2), num_groups=2)
        return b.Cast(y, to=1)  # ONNX infers no type for this version

    like_default(make, [None], opset=18)
    found = reasons(lambda b: make(b, lambda b: b.input(F32, [2])), opset=18)
    assert "a scale for each group, which is computed at run time" in found["GroupNormalization"]

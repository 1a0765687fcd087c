"""Every shape that the original accepts runs, whatever the model calls or ONNX infers its axes."""

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.models.model_files import Model
from onnxopt.passes.translation.translator import TRANSLATORS
from onnxopt.pipeline.analysis import analyze
from onnxopt.pipeline.shape_hints import symbol_values
from tests.passes.checks import (
    assert_same_bits,
    assert_same_but_for_rounding,
    build,
    like_default,
    random_data,
    run_stock,
)

F32, WIDTH = np.float32, 8


def layer(b, x):
    return b.MatMul(b.qdq(x), b.dq(b.random(np.uint8, (WIDTH, WIDTH)), 0.002))


def rows(b, *names):
    return b.input(F32, (*[2] * len(names), WIDTH), declared=[*names, WIDTH])


def tokens(b):
    return b.input(np.int64, (2, 5), declared=["batch", "sequence"], data=np.arange(10) % 3)


def agrees(make, *runs):
    """Hold a model to ORT on inputs that are arrays or shapes, and return its report.

    ORT's own optimizer and memory planner may believe the axes' names, so its copy has none.
    """
    model, built = build(make)
    optimized, rng = onnxopt.optimize(model, arch=()), np.random.default_rng(0)
    report = onnxopt.inspect(optimized)
    assert report.regions
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")
    for run in runs:
        feeds = {
            name: given if isinstance(given, np.ndarray) else random_data(rng, like.dtype, given)
            for (name, like), given in zip(built.items(), run, strict=True)
        }
        assert_same_but_for_rounding(onnxopt.interpret(optimized, feeds), run_stock(model, feeds))
    return report


def test_two_towers_whose_batches_share_a_name_take_different_batches():
    def make(b):
        texts, images = layer(b, rows(b, "batch")), layer(b, rows(b, "batch"))
        return b.MatMul(texts, b.Transpose(images))

    assert agrees(make, [(3, WIDTH), (1, WIDTH)], [(2, WIDTH), (5, WIDTH)]).full_gpu


def embeddings(b, *, is_masked=False):
    words, types = (b.Gather(b.random(F32, (3, WIDTH)), tokens(b)) for _ in range(2))
    x = b.LayerNormalization(b.Add(words, types), b.random(F32, [WIDTH]))
    if is_masked:
        x = b.Mul(x, b.Cast(b.Unsqueeze(tokens(b), [2]), to=onnx.TensorProto.FLOAT))
    return x


@pytest.mark.parametrize("is_masked", [False, True])
def test_text_inputs_broadcast_and_that_costs_no_launch(is_masked):
    def make(b):
        return embeddings(b, is_masked=is_masked)

    def ids(*shapes):
        return [np.arange(np.prod(shape)).reshape(shape) % 3 for shape in shapes][: 2 + is_masked]

    runs = ids((2, 5), (1, 1), (2, 1)), ids((1, 5), (1, 1), (3, 5)), ids((1, 5), (3, 1), (1, 1))
    assert agrees(make, *runs).full_gpu
    model, _ = build(make)
    dynamic = onnxopt.inspect(model).launches
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.dim_value = 4
    assert dynamic == onnxopt.inspect(model).launches


def test_axes_of_one_name_that_must_be_equal_are_one_symbol():
    def make(b):
        return b.Concat(*(b.q(layer(b, rows(b, "batch"))) for _ in range(3)), axis=1)

    analysis = analyze(Model(build(make)[0]))
    assert list(analysis.values.origins) == ["batch[0]"]
    assert onnxopt.inspect(build(make)[0]).launches <= 6  # the Concat copies nothing


@pytest.fixture
def einsum_falls_back(monkeypatch):
    """It is the operator whose sizes ONNX infers wrongly."""
    monkeypatch.delitem(TRANSLATORS[""], "Einsum")


@pytest.mark.usefixtures("einsum_falls_back")
def test_a_shape_hint_reaches_the_axes_of_its_name_and_those_behind_a_fallback_node():
    def make(b):
        x = b.Einsum(rows(b, "batch", "s"), rows(b, "batch", "s"), equation="bsc,bsc->bsc")
        return layer(b, b.Asinh(x))

    analysis = analyze(Model(build(make)[0]))
    (values,) = symbol_values(analysis, {"x0": (7, 9, WIDTH)})
    assert {7, 9} <= set(values.values()) <= {7, 9, WIDTH}


@pytest.mark.usefixtures("einsum_falls_back")
def test_a_fallback_einsum_may_broadcast_a_batch_of_one():
    def make(b):
        one = b.input(F32, (1, 3, WIDTH))
        y = b.input(F32, (2, WIDTH, WIDTH), declared=["n", WIDTH, WIDTH])
        return layer(b, b.Einsum(one, y, equation="bij,bjk->bik"))

    assert agrees(make, [(1, 3, WIDTH), (4, WIDTH, WIDTH)]).stock


def test_a_fallback_node_may_broadcast_two_axes_of_one_name():
    def make(b):
        return layer(b, b.Mean(rows(b, "batch"), rows(b, "batch")))

    assert agrees(make, [(1, WIDTH), (3, WIDTH)], [(3, WIDTH), (1, WIDTH)]).stock


def test_the_shape_that_a_branch_declares_is_not_believed():
    def make(b):
        x = rows(b, "n")
        stale = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [2, WIDTH])
        branch = onnx.helper.make_graph(
            [onnx.helper.make_node("Abs", [x], ["y"])], "b", [], [stale]
        )
        return layer(b, b.If(b.input(bool, []), then_branch=branch, else_branch=branch))

    (region,) = analyze(Model(build(make)[0])).regions
    assert not isinstance(region.inputs[0].shape[0], int)


def test_a_concat_skips_an_empty_input_whatever_its_other_sizes():
    def make(b):
        return layer(b, b.Concat(rows(b, "a", "b"), rows(b, "c", "d"), axis=1))

    pairs = [(2, 3), (1, 0)], [(5, 0), (2, 3)], [(2, 3), (2, 1)], [(2, 0), (3, 0)], [(0, 2), (3, 0)]
    like_default(make, [[(*shape, WIDTH) for shape in pair] for pair in pairs])
    fast = onnxopt.optimize(build(make)[0], arch=())
    with pytest.raises(onnxopt.OnnxOptError, match="its inputs differ in shape"):
        onnxopt.interpret(fast, {"x0": np.zeros((2, 3, 8), F32), "x1": np.zeros((1, 1, 8), F32)})


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("length", [5, "length"])
def test_a_concat_of_empty_inputs_has_orts_shape_or_fails(length, is_quantized):
    """ORT takes the first input's other sizes, even if it then has nothing to fill them with."""

    def make(b):
        parts = [rows(b, "a", "b"), b.input(F32, (2, 5, WIDTH), declared=["c", length, WIDTH])]
        if not is_quantized:
            return layer(b, b.Concat(*parts, axis=1))
        scale = 0.05, np.uint8(128)
        operands = [operand for x in parts for operand in (b.q(x, *scale), *scale)]
        return layer(b, b.dq(b.QLinearConcat(*scale, *operands, axis=1), *scale))

    pairs = [(0, 0), (0, 5)], [(0, 3), (0, 5)], [(1, 0), (2, 5)], [(0, 0), (2, 5)]
    like_default(make, [[(*shape, WIDTH) for shape in pair] for pair in pairs])
    model = build(make)[0]
    feeds = {"x0": np.zeros((1, 0, WIDTH), F32), "x1": np.zeros((0, 5, WIDTH), F32)}
    assert run_stock(model, feeds)[0].shape == (1, 5, WIDTH)  # of memory that nothing wrote
    with pytest.raises(onnxopt.OnnxOptError, match="its inputs differ in shape"):
        onnxopt.interpret(onnxopt.optimize(model, arch=()), feeds)


@pytest.mark.parametrize("is_reshaped_again", [False, True])
def test_a_computed_size_of_zero_copies_the_inputs_size(is_reshaped_again):
    def make(b):
        x, other = rows(b, "n"), rows(b, "m")
        y = b.Reshape(x, b.Concat(b.Shape(other, end=1), [-1, WIDTH], axis=0))
        return layer(b, b.Reshape(y, [0, 0, WIDTH]) if is_reshaped_again else y)

    like_default(make, [[(6, WIDTH), (m, WIDTH)] for m in (0, 2, 3)])


def scaled_size(b, x, factor):
    return b.Mul(b.Gather(b.Shape(x), 0), factor)


def test_sizes_and_ranges_have_64_bits():
    def make(b):
        x = rows(b, "n")
        size = scaled_size(b, x, 10**9)
        counted = b.Range(b.Neg(size), size, 10**9 + 1)
        pair = b.Concat(b.Unsqueeze(size, [0]), [1], axis=0)
        added = b.Add(b.input(np.int64, [2]), pair)
        return counted, added, b.Div(layer(b, x), b.Cast(size, to=onnx.TensorProto.FLOAT))

    like_default(make, [[(7, WIDTH), None]])


def test_a_float_range_that_may_drift_falls_back():
    def make(b):
        x = rows(b, "n")
        limit = b.Cast(b.Add(scaled_size(b, x, 6), 2**24 - 4), to=onnx.TensorProto.FLOAT)
        return b.Range(float(2**24 - 4), limit, 3.0), b.q(layer(b, x))

    model, _ = build(make)
    fast, feeds = onnxopt.optimize(model, arch=()), {"x0": np.ones((6, WIDTH), F32)}
    assert "may drift" in onnxopt.inspect(fast).causes[0].reason
    assert_same_bits(onnxopt.interpret(fast, feeds), run_stock(model, feeds))

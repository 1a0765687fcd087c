"""A model's own functions are optimized as if they were inlined."""

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.models.functions import inlined
from onnxopt.models.model_files import Model
from tests.passes.checks import assert_same_bits, run_stock, validated

LAYER = """
<domain: "blocks", opset_import: ["" : 19]>
Layer <step: ints = [1, 1], scale> (x, w) => (y) {
    s = Constant <value_float: float = @scale> ()
    z = Constant <value = uint8 {120}> ()
    ws = Constant <value = float {0.004}> ()
    wz = Constant <value = uint8 {128}> ()
    y = QLinearConv <strides: ints = @step> (x, s, z, w, ws, wz, s, z)
}
<domain: "blocks", opset_import: ["blocks" : 1]>
Pair <step> (x, w) => (y) {
    t = blocks.Layer <scale = 0.05> (x, w)
    y = blocks.Layer <scale = 0.1, step: ints = @step> (t, w)
}
<domain: "blocks", opset_import: ["" : 19]>
Wave (x) => (y) {
    s = Asinh (x)
    y = Neg (s)
}
"""
FEEDS = {"x": np.random.default_rng(0).integers(0, 256, (1, 4, 8, 8), np.uint8)}


def model_of(body, functions="", output="uint8[1, 4, H, W] y"):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 19, "blocks" : 1]>'
        f"g (uint8[1, 4, 8, 8] x) => ({output}) {{ {body} }} {LAYER} {functions}"
    )
    weights = np.random.default_rng(1).integers(0, 256, (4, 4, 1, 1), np.uint8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def nested():
    """Its own tensors have the names of those inside the functions."""
    return model_of(
        "t = blocks.Pair <step = [2, 2]> (x, w)  s = blocks.Pair <step = [1, 2]> (t, w)"
        "  y = blocks.Layer <scale = 0.02> (s, w)"
    )


def test_nested_functions_with_attributes_become_one_region():
    model = nested()
    before = model.SerializeToString()
    outcome = validated(model, FEEDS)
    assert (outcome.report.full_gpu, len(outcome.report.regions)) == (True, 1)
    assert model.SerializeToString() == before
    assert list(outcome.optimized.functions[:3]) == list(model.functions)
    expected = run_stock(model, FEEDS)
    assert (expected[0].shape, len(np.unique(expected[0])) > 9) == ((1, 4, 4, 2), True)
    assert_same_bits(onnxopt.interpret(outcome.optimized, FEEDS), expected)
    assert_same_bits(run_stock(outcome.optimized, FEEDS), expected)
    assert onnxopt.optimize(outcome.optimized, arch=()) == outcome.optimized


def test_a_call_with_nothing_for_us_stays_a_call():
    body = "t = blocks.Layer <scale = 0.05> (x, w)  f = Cast <to = 1> (t)  y = blocks.Wave (f)"
    model = model_of(body, output="float[1, 4, 8, 8] y")
    outcome = validated(model, FEEDS)
    assert [node.op_type for node in outcome.optimized.graph.node] == ["Region0", "Wave"]
    assert outcome.stock == ["Asinh", "Neg"]
    assert_same_bits(run_stock(outcome.optimized, FEEDS), run_stock(model, FEEDS))


def test_a_model_with_nothing_to_speed_up_keeps_its_calls():
    model = model_of("f = Cast <to = 1> (x)  y = blocks.Wave (f)", output="float[1, 4, 8, 8] y")
    assert onnxopt.optimize(model, arch=()) == model
    assert onnxopt.inspect(model).causes[0].operators == ("Asinh",)


@pytest.mark.parametrize("where", ["call", "body", "optimized"])
def test_validate_still_finds_a_difference(where):
    model = nested()
    optimized = onnxopt.optimize(model, arch=())
    if where == "call":
        model.graph.node[2].attribute[0].f = 0.03
    elif where == "body":
        model.functions[0].node[1].attribute[0].t.int32_data[0] = 121
    else:
        optimized.functions[0].node[1].attribute[0].t.int32_data[0] = 121
    (failure,) = onnxopt.validate(model, optimized, inputs=FEEDS).failures
    assert "holds another graph" in failure


AWKWARD = {
    "an omitted input and an unused output": (
        "y, unused = blocks.F (f)",
        '<domain: "blocks", opset_import: ["" : 19]> F (a, low) => (b, c) '
        "{ b = Clip (a, low)  c = Neg (b) }",
    ),
    "a loop whose names are the caller's": (
        "y = blocks.F (f)",
        """<domain: "blocks", opset_import: ["" : 19]> F (a) => (b) {
            n = Constant <value = int64 {3}> ()
            b = Loop (n, , a) <body = g (int64 x, bool go, float[1,4,8,8] f)
                => (bool on, float[1,4,8,8] y) { on = Identity (go)  y = Add (f, a) }>
        }""",
    ),
    "a domain that only it imports": (
        "y = blocks.F (f)",
        '<domain: "blocks", opset_import: ["com.microsoft" : 1]> F (a) => (b) '
        "{ b = com.microsoft.Gelu (a) }",
    ),
    "an older opset with the same meaning": (
        "y = blocks.F (f)",
        '<domain: "blocks", opset_import: ["" : 14]> F (a) => (b) { b = Neg (a) }',
    ),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_inlining_keeps_the_meaning(case):
    call, function = AWKWARD[case]
    model = model_of(f"f = Cast <to = 1> (x)  {call}", function, "float[1, 4, 8, 8] y")
    flat = inlined(Model(model)).proto
    assert "blocks" not in {node.domain for node in flat.graph.node}
    onnx.checker.check_model(flat)
    assert_same_bits(run_stock(flat, FEEDS), run_stock(model, FEEDS))


def test_a_function_whose_opset_means_something_else_is_left_alone():
    function = '<domain: "blocks", opset_import: ["" : 11]> F (a) => (b) { b = Softmax (a) }'
    model = model_of("f = Cast <to = 1> (x)  y = blocks.F (f)", function, "float[1, 4, 8, 8] y")
    assert onnxopt.optimize(model, arch=()) == model
    assert onnxopt.inspect(model).causes[0].reason == "it calls a function that cannot be inlined"


def test_the_order_of_the_calls_changes_no_name():
    model = nested()
    nodes = list(inlined(Model(model)).proto.graph.node)
    model.graph.node.reverse()
    again = inlined(Model(model)).proto.graph.node
    assert sorted(map(str, again)) == sorted(map(str, nodes))


def test_weights_inside_a_function_may_be_in_a_data_file(tmp_path):
    model = model_of(
        "y = blocks.F (x)",
        '<domain: "blocks", opset_import: ["" : 19, "blocks" : 1]> F (a) => (b) '
        "{ k = Constant <value = uint8 {0}> ()  b = blocks.Layer <scale = 0.05> (a, k) }",
    )
    model.functions[-1].node[0].attribute[0].t.CopyFrom(model.graph.initializer.pop())
    expected, path = run_stock(model, FEEDS), tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert len(list(tmp_path.iterdir())) == 2
    optimized = onnxopt.optimize(path, arch=())
    assert_same_bits(onnxopt.interpret(optimized, FEEDS), expected)
    assert onnxopt.validate(path, optimized, inputs=FEEDS).passed

"""Everything in a model survives optimizing, and the result is always the same."""

import hashlib
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import onnxopt
from onnxopt.models.model_files import Model
from onnxopt.models.regions import restore
from tests.passes.checks import assert_same_bits, build, run_stock, validated
from tests.passes.random_graphs.graphs import RandomGraph


def conv(b, x=None):
    return b.qlinear_conv(x or b.input(np.uint8, (2, 4, 5, 5), declared=["batch", 4, "h", 5]), 4, 4)


def two_regions(b):
    first = conv(b)
    return b.dq(conv(b, b.q(b.Asinh(b.dq(first))))), first


def optimize(model, **options):
    return onnxopt.optimize(model, arch=(), **options)


def all_nodes(model):
    return [*model.graph.node, *(node for function in model.functions for node in function.node)]


def test_the_interface_and_every_note():
    model, _ = build(two_regions)
    model.graph.value_info.append(helper.make_tensor_value_info("asinh2", 1, ["batch", 4, "h", 5]))
    graph = model.graph
    model.producer_name, model.producer_version, model.domain = "tool", "1.2", "example"
    model.model_version = 7
    graph.input[0].type.denotation = "IMAGE"
    graph.quantization_annotation.add(tensor_name="x0")
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.doc_string = f"about {getattr(part, 'name', 'it')}"
        part.metadata_props.add(key="note", value="kept")
    before = model.SerializeToString()

    fast = optimize(model)
    assert model.SerializeToString() == before
    assert all(node in all_nodes(fast) for node in graph.node)
    for field in ("initializer", "value_info"):
        kept = getattr(fast.graph, field)
        assert kept[: len(getattr(graph, field))] == list(getattr(graph, field))
    for bare in (model, fast):
        for field in ("node", "initializer", "value_info"):
            bare.graph.ClearField(field)
    assert fast.opset_import.pop().domain == "ai.onnxopt"
    fast.ClearField("functions")
    assert fast == model


@pytest.mark.parametrize("optimizing", [False, True])
def test_with_no_provider_the_file_gives_the_originals_bits(optimizing):
    model, feeds = build(two_regions)
    expected = run_stock(model, feeds, optimize=optimizing)
    assert_same_bits(run_stock(optimize(model), feeds, optimize=optimizing), expected)


def test_qlinearconcat_which_the_runtime_refuses_within_a_function():
    def make(b):
        x, zero = conv(b), np.uint8(120)
        return b.QLinearConcat(0.07, zero, x, 0.05, zero, conv(b, x), 0.07, zero, axis=-3)

    model, feeds = build(make)
    model.graph.node[-1].doc_string = "kept"
    fast = optimize(model)
    assert onnxopt.inspect(fast).full_gpu
    assert_same_bits(run_stock(fast, feeds), run_stock(model, feeds))
    assert restore(Model(fast)).proto.graph.node == model.graph.node


def test_the_file_passes_the_full_checker_if_the_original_does():
    model = onnx.shape_inference.infer_shapes(build(two_regions)[0])
    onnx.checker.check_model(model, full_check=True)
    onnx.checker.check_model(optimize(model), full_check=True)


def overridable():
    model, feeds = build(lambda b: conv(b, conv(b)))
    weights = model.graph.node[1].input[3]
    model.graph.input.append(helper.make_tensor_value_info(weights, TensorProto.INT8, [4, 4, 1, 1]))
    return model, feeds, weights


def test_an_initializer_that_is_an_input_can_still_be_overridden():
    model, feeds, weights = overridable()
    results = []
    for given in (feeds, {**feeds, weights: np.full((4, 4, 1, 1), 9, np.int8)}):
        outcome = validated(model, given)
        assert outcome.is_identical
        results += onnxopt.interpret(outcome.optimized, given)
    assert (results[0] != results[1]).any()
    (node,) = outcome.report.stock
    assert weights in node.reason
    assert "--freeze-initializers" in node.reason


def test_an_overridable_operand_is_an_input_of_its_region():
    model, feeds = build(lambda b: b.Mul(b.dq(conv(b)), 2.0))
    factor = model.graph.node[-1].input[1]
    model.graph.input.append(helper.make_tensor_value_info(factor, TensorProto.FLOAT, []))
    for given in (feeds, {**feeds, factor: np.array(5, np.float32)}):
        outcome = validated(model, given)
        assert outcome.report.full_gpu
        assert outcome.is_identical


@pytest.mark.parametrize("how", ["the flag", "IR version 3"])
def test_frozen_initializers_stop_being_inputs(how):
    model, feeds, _ = overridable()
    if how != "the flag":
        model.ir_version = 3
    outcome = validated(model, feeds, freeze_initializers=how == "the flag")
    assert outcome.report.full_gpu
    assert [value.name for value in outcome.optimized.graph.input] == ["x0"]


def test_a_subgraph_reads_tensors_from_inside_a_region():
    def make(b):
        inner = b.Relu(b.dq(first := conv(b)))
        branches = {
            f"{branch}_branch": helper.make_graph(
                [helper.make_node(op_type, [inner], [branch])],
                branch, [], [helper.make_tensor_value_info(branch, TensorProto.FLOAT, None)],
            )
            for branch, op_type in (("then", "Neg"), ("else", "Sqrt"))
        }  # fmt: skip
        return b.If(b.input(bool, []), **branches), conv(b, b.q(inner)), conv(b, first)

    model, feeds = build(make)
    for condition in (True, False):
        outcome = validated(model, {**feeds, "x1": np.array(condition)})
        assert outcome.stock == ["If"]
        assert outcome.is_identical


def test_the_users_functions_and_domains():
    def make(b):
        return conv(b, b.q(b.node("Twice", b.dq(conv(b)), domain="example")))

    model, feeds = build(make)
    body = [helper.make_node("Add", ["x", "x"], ["y"])]
    twice = helper.make_function("example", "Twice", ["x"], ["y"], body, model.opset_import[:1])
    model.functions.append(twice)
    outcome = validated(model, feeds)
    assert outcome.report.full_gpu
    assert outcome.is_identical
    assert twice in outcome.optimized.functions
    assert optimize(outcome.optimized) == optimize(model)


def test_external_data(tmp_path):
    model, feeds = build(two_regions)
    expected = onnxopt.interpret(optimize(model), feeds)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_same_bits(onnxopt.interpret(optimize(tmp_path / "m.onnx"), feeds), expected)


def test_the_order_and_the_names_of_nodes_do_not_matter():
    model, feeds = build(two_regions)
    nodes = [helper.make_node(n.op_type, n.input, n.output) for n in reversed(model.graph.node)]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    model.opset_import[0].domain = "ai.onnx"
    outcome = validated(model, feeds)
    assert outcome.kernels == ["conv", "conv"]
    assert_same_bits(run_stock(outcome.optimized, feeds), run_stock(model, feeds))


def test_optimizing_twice_gives_the_same_file_as_once():
    once = optimize(build(two_regions)[0])
    assert optimize(once).SerializeToString() == once.SerializeToString()


def digest():
    files = (optimize(RandomGraph(seed).finished()).SerializeToString() for seed in range(10))
    return hashlib.sha256(b"".join(files)).hexdigest()


def test_the_file_is_the_same_in_every_process(pytestconfig):
    command = [
        sys.executable,
        "-c",
        "from tests.passes.test_nothing_lost import *; print(digest())",
    ]
    for seed in ("1", "2"):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        found = subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath)
        assert found.decode().strip() == digest()

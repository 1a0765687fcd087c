"""Every piece of advice that `inspect` gives works when it is followed."""

import re
import shlex

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxopt
from onnxopt.passes.translation import translator
from tests.cli.commands import exit_status
from tests.passes.checks import build
from tests.pipeline.test_inspect import WIDE, conv, image, subgraph, through, with_if


def advice_on(model, **options):
    report = onnxopt.inspect(model, **options)
    assert not report.full_gpu
    return " ".join(report.advice)


def runs_whole(model, **options):
    report = onnxopt.inspect(model, **options)
    return report.full_gpu and len(report.regions) == 1


def qdq_layer(activations=np.uint8, weights=np.int8, result=np.uint8, opset=21):
    def make(b):
        x = b.dq(b.input(activations, (1, 4, 6, 6)), 0.05, activations(0))
        w = b.dq(b.random(weights, (4, 4, 1, 1)), 0.01, weights(0))
        return b.q(b.Conv(x, w), 0.05, result(0))

    return build(make, opset=opset)[0]


def float_model(dtype=np.float32):
    def make(b):
        x = b.input(dtype, (8, 3, 6, 6), declared=["n", 3, 6, 6])
        return b.Relu(b.Conv(x, b.random(dtype, (8, 3, 3, 3))))

    return build(make)


def test_a_float_model_is_given_the_command_that_quantizes_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, feeds = float_model()
    onnx.save(model, "my model.onnx")
    np.savez("samples.npz", **feeds)
    report = onnxopt.inspect("my model.onnx")
    assert (report.outlook, "float model" in report.verdict) == ("float model", True)
    (advice,) = report.advice
    command = shlex.split(advice.partition(": ")[2])
    assert exit_status(*command) == 0
    assert runs_whole(command[-1])


def test_a_half_precision_model_must_be_exported_in_float32():
    assert "Export it in float32" in advice_on(float_model(np.float16)[0])
    assert runs_whole(onnxopt.quantize(*float_model())[0])


def test_a_model_with_only_its_weights_quantized_is_quantized_again():
    model, _ = build(lambda b: b.Conv(b.input(np.float32, (8, 3, 6, 6)), b.weights((8, 3, 3, 3))))
    assert "Run `onnxopt quantize` on the float model" in advice_on(model)
    assert runs_whole(onnxopt.quantize(*float_model())[0])


@pytest.mark.parametrize(
    ("wide", "advice"),
    [
        ({"activations": np.uint16}, "Quantize activations to 8 bits."),
        ({"result": np.int16}, "Quantize activations to 8 bits."),
        ({"weights": np.int16}, "Quantize weights to 8 bits."),
    ],
)
def test_eight_bits(wide, advice):
    assert advice_on(qdq_layer(**wide)) == advice
    assert runs_whole(qdq_layer())


def test_overridable_initializers_are_frozen():
    model = qdq_layer()
    for tensor in model.graph.initializer:
        model.graph.input.append(
            helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
    assert advice_on(model) == "Pass --freeze-initializers, if no caller overrides an initializer."
    assert runs_whole(model, freeze_initializers=True)


def test_a_parameter_that_is_an_input_is_stored():
    def make(b):
        return b.q(b.Conv(b.dq(image(b)), b.dq(b.input(np.int8, (4, WIDE, 1, 1)), 0.01, None)))

    model, feeds = build(make)
    (name,) = re.findall("If the input '(.*)' is the same in every run", advice_on(model))
    model.graph.input.pop()
    model.graph.initializer.append(numpy_helper.from_array(feeds[name], name))
    assert runs_whole(model)


def test_an_opset_that_we_do_not_know_is_converted():
    model, _ = build(lambda b: b.Relu(b.input(np.float32, [3])), opset=6)
    (oldest,) = re.findall(r"Convert the model to an opset from (\d+)", advice_on(model))
    assert runs_whole(onnx.version_converter.convert_version(model, int(oldest)))


def test_a_node_of_a_later_opset_runs_once_the_model_is_exported_again():
    def make(b):
        return b.Cast(b.Mish(b.dq(conv(b, image(b)))), to=1)

    model, _ = build(make, opset=14)
    with pytest.raises(onnxopt.InvalidInputError, match="Export the model again with opset 18"):
        onnxopt.inspect(model)
    assert runs_whole(build(make, opset=18)[0])


def test_a_scale_for_each_channel_needs_a_later_opset_or_one_for_the_tensor():
    def model(scales, opset):
        def make(b):
            weights = b.dq(b.random(np.int8, (2, WIDE, 1, 1)), scales, None)
            return b.q(b.Conv(b.dq(image(b)), weights))

        return build(make, opset=opset)[0]

    per_channel = model([0.01, 0.02], 11)
    per_channel.graph.node[0].attribute.append(helper.make_attribute("axis", 0))
    with pytest.raises(onnxopt.InvalidInputError, match=r"opset 13 before .* or quantize per"):
        onnxopt.inspect(per_channel)
    per_channel.opset_import[0].version = 13
    assert runs_whole(per_channel)
    assert runs_whole(model(0.01, 11))


def test_the_output_of_a_custom_operator_is_declared():
    def make(b):
        x = b.node("Mystery", b.input(np.float32, (5, 4)), domain="example")
        return b.q(b.MatMul(b.qdq(x), b.weights((4, 4))))

    model, _ = build(make)
    assert "Declare the type and rank" in advice_on(model)
    assert [cause.operators for cause in onnxopt.inspect(model).causes] == [("Mystery",)]
    declared = helper.make_tensor_value_info("mystery0", TensorProto.FLOAT, [None, None])
    model.graph.value_info.append(declared)
    report = onnxopt.inspect(model)
    assert (len(report.regions), report.advice) == (1, ())


def test_an_operator_between_regions_is_replaced():
    def model(op_type):
        return build(lambda b: conv(b, through(b, conv(b, image(b)), op_type)))[0]

    assert "Asinh lies between two regions" in advice_on(model("Asinh"))
    assert runs_whole(model("Tanh"))


def test_the_layers_of_a_branch_become_a_model():
    model, _ = build(with_if)
    assert "inside the If as a model of their own" in advice_on(model)
    branch = helper.get_node_attr_value(model.graph.node[-1], "else_branch")
    branch.input.append(model.graph.input[0])
    branch.input[0].name = branch.node[0].input[0]
    branch.initializer.extend(model.graph.initializer)
    assert runs_whole(helper.make_model(branch, opset_imports=model.opset_import))


def test_the_model_from_before_the_runtimes_optimizer_is_used(tmp_path):
    def make(b):
        return conv(b, b.MaxPool(conv(b, image(b)), kernel_shape=[2, 2]))

    model, _ = build(make)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    assert advice_on(tmp_path / "saved.onnx").startswith("Use the model from before")
    assert runs_whole(model)


def test_a_file_of_a_release_with_fewer_kernels_is_optimized_again(monkeypatch):
    model, _ = build(lambda b: b.Tanh(b.dq(conv(b, image(b)))))
    with monkeypatch.context() as earlier:
        earlier.delitem(translator.TRANSLATORS[""], "Tanh")
        optimized = onnxopt.optimize(model, arch=())
    assert advice_on(optimized) == "Optimize the model again."
    assert runs_whole(onnxopt.optimize(optimized, arch=()))


def a_layer_left_in_float(b):
    x = b.Conv(b.dq(conv(b, image(b))), b.random(np.float32, (WIDE, WIDE, 1, 1)))
    return b.Asinh(b.dq(conv(b, b.q(x))))


def an_if_with_no_layer(b):
    x = conv(b, image(b))
    branch = subgraph(b, lambda: b.Identity(x))
    return b.If(b.input(bool, []), then_branch=branch, else_branch=branch)


@pytest.mark.parametrize(
    "make",
    [
        lambda b: through(b, conv(b, image(b))),
        lambda b: conv(b, through(b, image(b))),
        lambda b: b.q(b.Conv(b.dq(image(b)), b.dq(conv(b, image(b))))),
        a_layer_left_in_float,
        an_if_with_no_layer,
    ],
)
def test_no_advice_is_given_where_none_can_be_followed(make):
    assert advice_on(build(make)[0]) == ""

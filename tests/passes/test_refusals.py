"""What cannot run on the GPU falls back, and says why."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxopt
from onnxopt.errors import InvalidInputError
from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.model_files import Model
from onnxopt.passes.constants import Constants
from onnxopt.passes.normalizing import integer_groups
from onnxopt.passes.refusal import InternalErrorWarning
from onnxopt.passes.translation import quantized_layers
from tests.passes.checks import build, reasons, run_stock
from tests.passes.random_graphs.graphs import RandomGraph
from tests.passes.random_graphs.stock_process import default_outputs

SHAPE = (1, 4, 6, 6)
SCALES = np.float32([0.01, 0.02, 0.03, 0.04])


def image(b, **options):
    return b.dq(b.input(np.uint8, SHAPE, **options))


def dynamic_image(b):
    return image(b, declared=["n", 4, "h", "w"])


def conv(b, x=None, w=None, bias=None, **attributes):
    return b.q(b.Conv(x or image(b), w or b.weights((4, 4, 1, 1)), bias, **attributes))


def resize(b, x=None, factor=2.0, **attributes):
    return b.Resize(x or image(b), None, [1.0, 1.0, factor, factor], **attributes)


def with_input(dtype, *parameters):
    return lambda b: conv(b, b.dq(b.input(dtype, SHAPE), *parameters))


def with_weights(dtype, *parameters, **attributes):
    return lambda b: conv(b, w=b.dq(b.random(dtype, (4, 4, 1, 1)), *parameters, **attributes))


def run_time_scale(b):
    return conv(b, b.dq(b.input(np.uint8, SHAPE), b.input(np.float32, [], data=0.1)))


def four_dimensions(b):
    return conv(b, b.dq(b.input(np.uint8, (1, 4, 2, 2, 2, 2))), b.weights((4, 4, 1, 1, 1, 1)))


def run_time_shape(b):
    return b.Reshape(image(b), b.input(np.int64, [1], data=[-1]))


def pool_with_indices(b):
    return b.MaxPool(image(b), kernel_shape=[2, 2], outputs=2)


def blocks_reshaped(b):
    floats = b.dq(b.random(np.int8, (4, 4)), np.ones((4, 2), "f"), None, block_size=2)
    return conv(b, w=b.Reshape(floats, [4, 4, 1, 1]))


def scales_reshaped(b):
    floats = b.dq(b.random(np.int8, (2, 8)), SCALES[:2], None, axis=0)
    return conv(b, w=b.Reshape(floats, [4, 4, 1, 1]))


def as_the_optimizer_saves_it(b):
    x = b.input(np.uint8, (1, 6, 6, 4))
    x = b.qlinear_conv(x, 4, 4, domain="com.microsoft", channels_last=1)
    return b.NhwcMaxPool(x, kernel_shape=[2, 2], domain="com.microsoft")


def clip_of_a_scalar(b):
    return b.Neg(b.Clip(b.input(np.float32, []), b.input(np.float32, [1])))


def product_in(b, zero_point):
    operands = b.input(np.float32, (3, 4)), b.random(np.float32, (4, 4))
    return b.MatMul(*(b.qdq(x, 0.05, zero_point) for x in operands))


def float8_layer(b):
    return product_in(b, np.zeros((), ir.DataType.FLOAT8E4M3FN.numpy()))


def sixteen_bit_layer(b):
    return product_in(b, np.int16(0))


CONVOLUTIONS = {
    "its input is not quantized": lambda b: conv(b, b.Sigmoid(image(b))),
    "its weights are not quantized": lambda b: conv(b, w=b.constant(np.ones((4, 4, 1, 1), "f"))),
    "its input is uint16": with_input(np.uint16, 1e-3, np.uint16(0)),
    "its weights are int16": with_weights(np.int16, 1e-4, np.int16(0)),
    "weight tensor is computed at run time": lambda b: conv(b, w=image(b)),
    "bias is computed at run time": lambda b: conv(b, bias=b.input(np.float32, [4])),
    "scale is computed at run time": run_time_scale,
    "its scale is -0.05,": with_input(np.uint8, -0.05),
    "scale for each input channel": with_weights(np.int8, SCALES, None, axis=1),
    "it is not depthwise": with_input(np.uint8, SCALES, None),
    "in blocks": with_weights(np.int8, np.ones((4, 2, 1, 1), "f"), None, block_size=2),
    "quantized in blocks": blocks_reshaped,
    "across the axis of their scales": scales_reshaped,
    "more than three spatial axes": four_dimensions,
}
NEAR_MISSES = [
    *(("Conv", reason, make) for reason, make in CONVOLUTIONS.items()),
    ("QuantizeLinear", "float8_e4m3fn, which is not an integer type", float8_layer),
    ("MatMul", "its input is int16", sixteen_bit_layer),
    ("Resize", "it antialiases", lambda b: resize(b, mode="linear", antialias=1)),
    ("Reshape", "shape input is computed at run time", run_time_shape),
    ("Squeeze", "rank of its output depends", lambda b: b.Squeeze(dynamic_image(b))),
    ("MaxPool", "optional outputs are used", pool_with_indices),
    ("Pow", "its input is int64", lambda b: b.Pow(b.input(np.int64, [3]), 2)),
    ("Add", "its input is float64", lambda b: b.Add(b.input(np.float64, [3]), np.float64(1))),
    ("Dropout", "training mode", lambda b: b.Dropout(image(b), 0.0, True)),
    ("QLinearConv", "optimizer wrote it", as_the_optimizer_saves_it),
    ("NhwcMaxPool", "optimizer wrote it", as_the_optimizer_saves_it),
    ("Clip", "a bound has more axes", clip_of_a_scalar),
    ("Asinh", "no kernel for Asinh", lambda b: b.Asinh(image(b))),
    ("DequantizeLinear", "computes a constant", lambda b: b.dq(np.uint8([1, 2]))),
]


@pytest.mark.parametrize(
    ("op_type", "reason", "make"), NEAR_MISSES, ids=[f"{a}: {b}" for a, b, _ in NEAR_MISSES]
)
def test_a_near_miss_passes_through_unchanged(op_type, reason, make):
    assert reason in reasons(make, opset=21)[op_type]
    model, feeds = build(make, opset=21)
    assert onnxopt.optimize(model, arch=()) == model
    run_stock(model, feeds, optimize=False)


@pytest.mark.parametrize("opset", [6, 99])
def test_an_opset_whose_meaning_we_do_not_know(opset):
    found = reasons(lambda b: b.Relu(b.input(np.float32, [3])), opset=opset)
    assert found == {"Relu": f"the model's opset is {opset}"}


def test_an_operator_of_another_domain_is_not_taken_for_ours():
    model, _ = build(lambda b: b.q(b.node("Relu", b.dq(conv(b)), domain="example")))
    report = onnxopt.inspect(model)
    assert "onnxopt has no kernel for example.Relu" in [node.reason for node in report.stock]
    assert len(report.regions) == 1


MALFORMED = [
    ("kernel_shape is", lambda b: conv(b, kernel_shape=[3, 3])),
    ("3 groups do not divide", lambda b: conv(b, group=3)),
    ("strides are", lambda b: conv(b, strides=[0, 1])),
    ("3 biases for 4 channels", lambda b: conv(b, bias=[1.0] * 3)),
    ("3 weight scales for 4", with_weights(np.int8, SCALES[:3], None, axis=0)),
    ("the 5 channels", lambda b: b.qlinear_conv(b.input(np.uint8, (1, 4, 6, 6)), 5, 4)),
    ("five inputs", lambda b: b.QLinearSigmoid(conv(b), 0.1, np.uint8(0), 0.1)),
    ("schema", lambda b: b.Relu(b.dq(conv(b)), alpha=1.0)),
    ("wrong type", lambda b: b.QLinearLeakyRelu(conv(b), *[0.1, np.uint8(0)] * 2, alpha="x")),
    ("do not broadcast", lambda b: b.Add(b.dq(conv(b)), [1.0] * 5)),
]


@pytest.mark.parametrize(("message", "make"), MALFORMED, ids=[case[0] for case in MALFORMED])
def test_a_node_that_no_runtime_can_run_is_an_error(message, make):
    model, feeds = build(make)
    with pytest.raises(InvalidInputError, match=f"is not valid: .*{message}"):
        onnxopt.optimize(model, arch=())
    assert default_outputs(model, feeds) is None


def test_a_scale_for_each_channel_needs_opset_13():
    model, feeds = build(with_weights(np.int8, SCALES, None, axis=0), opset=11)
    with pytest.raises(InvalidInputError, match=r"opset 13 .* or quantize per tensor"):
        onnxopt.optimize(model, arch=())
    assert default_outputs(model, feeds) is None


def test_a_node_that_seems_malformed_falls_back_if_ort_runs_it():
    def make(b):
        return b.Pad(b.input(np.float32, (0, 5)), [1, 0, 1, 0])

    model, feeds = build(make)
    assert default_outputs(model, feeds)
    assert onnxopt.optimize(model, arch=()) == model
    assert reasons(make)["Pad"] == "it reads from an empty tensor"


@pytest.mark.parametrize("error", [AttributeError, TypeError])
@pytest.mark.parametrize(
    ("module", "function"),
    [(quantized_layers, "_split_bias"), (integer_groups, "_per_tensor_output")],
)
def test_a_bug_of_ours_makes_its_node_fall_back(monkeypatch, module, function, error):
    def typo(*arguments):
        raise error("a typo")

    model, _ = build(lambda b: b.dq(b.qlinear_conv(b.input(np.uint8, SHAPE), 4, 4)))
    monkeypatch.setattr(module, function, typo)
    with pytest.warns(InternalErrorWarning):
        report = onnxopt.inspect(model)
    assert report.stock[0].reason == f"internal error in translation ({error.__name__}: a typo)"
    with pytest.raises(InternalErrorWarning):  # in every test that does not expect it
        onnxopt.inspect(model)


def damage(model, rng):
    """Make one random edit that a careless producer might."""

    def pick(choices):
        return choices[rng.integers(len(choices))]

    node, tensor = pick(model.graph.node), pick(model.graph.initializer)
    data = onnx.numpy_helper.to_array(tensor)
    match rng.integers(7):
        case 0:
            node.input[rng.integers(len(node.input))] = pick(["", tensor.name, "x0"])
        case 1:
            node.input.pop()
        case 2:
            node.op_type = pick(model.graph.node).op_type
        case 3:
            name = pick([a.name for n in model.graph.node for a in n.attribute] or ["axis"])
            value = pick([-1, 0, 7, 2**40, 0.5, "x", [1], [0, 0], [-3] * 4, [2**33] * 2, [0.5]])
            kept = [a for a in node.attribute if a.name != name]
            del node.attribute[:]
            node.attribute.extend([*kept, onnx.helper.make_attribute(name, value)])
        case 4:
            data = data.astype(pick([np.float16, np.float64, np.int32, np.uint8, np.bool_]))
        case 5:
            data = pick([data[None], data.ravel(), data.ravel()[:0], np.stack([data] * 2)])
        case 6:
            data = np.full_like(data, pick([0, 1, 100]))
    tensor.CopyFrom(onnx.numpy_helper.from_array(data, tensor.name))


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 100))]
)
def test_no_damage_crashes_the_optimizer(seed):
    graph = RandomGraph(seed)
    for _ in range(10):
        model = graph.finished()
        damage(model, graph.rng)
        try:
            report = onnxopt.inspect(onnxopt.optimize(model, arch=()))
        except InvalidInputError as error:
            assert "is not valid" in str(error)
            assert default_outputs(model, graph.feeds) is None, error
            continue
        # Each node that an output needs runs in a kernel, or falls back with a reason.
        listed = {node.name for node in report.stock if node.reason}
        listed.update(n for region in report.regions for step in region.steps for n in step.nodes)
        index = GraphIndex(Model(model))
        constants = Constants(index, range(len(index.nodes)), ())
        for position in index.between((), [value.name for value in model.graph.output]):
            node = index.nodes[position]
            assert node.name in listed or node.output[0] in constants, node.name

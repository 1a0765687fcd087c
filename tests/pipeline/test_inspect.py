"""`inspect` gives a true verdict, counts all arithmetic, and finds the root causes."""

import html.parser

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import onnxopt
from onnxopt import html_report
from onnxopt.html_report.network_rows import lanes_of, rows_of
from onnxopt.models.model_files import Model
from onnxopt.pipeline.arithmetic import Arithmetic
from onnxopt.pipeline.report import InspectReport
from onnxopt.support import records
from tests import fused_attention_layers as layers
from tests.cli.commands import exit_status
from tests.passes.checks import build
from tests.passes.translation.test_fused_norms import quantized_embedding

WIDE = 64


def image(b, side=8):
    return b.input(np.uint8, (1, WIDE, side, side), declared=["n", WIDE, "h", "w"])


def conv(b, x):
    return b.qlinear_conv(x, WIDE, WIDE, (3, 3), pads=[1] * 4)


def through(b, x, op_type="Asinh", **attributes):
    return b.q(b.node(op_type, b.dq(x), **attributes))


def inspected(make, side=None):
    shape = side and {"x0": (1, WIDE, side, side)}
    return onnxopt.inspect(build(make)[0], shape=shape)


def subgraph(b, make, inputs=(), first_outputs=()):
    """Move the nodes that `make` adds into a graph of their own."""
    start = len(b.nodes)
    names = [*(make_one() for make_one in first_outputs), make()]
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    graph = helper.make_graph(b.nodes[start:], "inner", inputs, outputs)
    for node in b.nodes[start:]:  # the builder makes names by counting its nodes
        node.CopyFrom(helper.make_node("Identity", ["x0"], [f"unread_{node.name}"]))
    return graph


def with_if(b):
    x = conv(b, image(b))
    costly = subgraph(b, lambda: conv(b, conv(b, conv(b, x))))
    cheap = subgraph(b, lambda: b.Identity(x))
    return b.If(b.input(bool, []), then_branch=cheap, else_branch=costly)


def with_loop(b, turns):
    x = conv(b, image(b))
    kinds = {"turn": TensorProto.INT64, "go": TensorProto.BOOL, "state": TensorProto.UINT8}
    inputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]
    body = subgraph(b, lambda: conv(b, "state"), inputs, [lambda: b.Identity("go")])
    return b.Loop(turns, None, x, body=body)


@pytest.mark.parametrize(
    ("make", "share"), [(with_if, 1 / 4), (lambda b: with_loop(b, np.int64(9)), 1 / 10)]
)
def test_the_share_counts_the_work_in_subgraphs(make, share):
    report = inspected(make)
    assert report.gpu_share == pytest.approx(share, abs=0.002)
    assert report.outlook == "helps little"
    assert report.causes[0].share == pytest.approx(1 - share, abs=0.002)


@pytest.mark.parametrize(
    "make",
    [
        lambda b: with_loop(b, b.input(np.int64, [])),
        lambda b: b.q(b.node("Mystery", b.dq(conv(b, image(b))), domain="example")),
    ],
)
def test_an_unknown_cost_gives_no_figure(make):
    report = inspected(make)
    assert (report.gpu_share, report.outlook, len(report.uncounted)) == (0, "unknown", 1)
    assert "%" not in report.verdict
    assert [cause.share for cause in report.causes] == [None]


def floats(b, *shape):
    return b.input(np.float32, shape)


def four_bits(b):
    weights, scales = b.random(np.uint8, (8, 2, 16)), b.random(np.float32, [16])
    sizes = {"K": 64, "N": 8, "bits": 4, "block_size": 32}
    return b.MatMulNBits(floats(b, 5, 64), weights, scales, domain="com.microsoft", **sizes)


def fused_attention(b):
    operands = floats(b, 2, 5, 8), floats(b, 8, 24), floats(b, 24)
    return b.Attention(*operands, num_heads=2, domain="com.microsoft")


def after_the_runtimes_own_norms(b):
    y = b.SimplifiedLayerNormalization(quantized_embedding(b)[0], floats(b, 12))
    return b.MatMul(b.SkipLayerNormalization(y, y, floats(b, 12)), floats(b, 12, 2))


def transposed_batch(b):
    return b.FusedMatMul(floats(b, 8, 2, 5), floats(b, 2, 8, 7), transA=1, transBatchA=1)


def reshaped_by_its_own_shape(b):
    x = floats(b, 6, 4)
    return b.MatMul(b.Reshape(x, b.Div(b.Mul(b.Shape(x), [1, 4]), [2, 2])), floats(b, 8, 5))


def scan(b):
    inputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in ("h", "row")]
    x, start = floats(b, 7, 3, 3), floats(b, 2, 3)
    body = subgraph(b, lambda: b.MatMul("h", "row"), inputs)
    return b.Scan(start, x, body=body, num_scan_inputs=1)


def lstm(b):
    return b.LSTM(floats(b, 7, 2, 3), floats(b, 1, 20, 3), floats(b, 1, 20, 5), hidden_size=5)


PRODUCTS = [
    (four_bits, 5 * 64 * 8),
    (fused_attention, 10 * 8 * 24 + 2 * 10 * 5 * 8),
    (layers.quantized_attention, 15 * 20 * 96 + 15 * 5 * (32 + 32)),
    (lambda b: layers.attention(b, widths=[16, 16, 24]), 15 * 20 * 56 + 15 * 5 * (16 + 24)),
    (layers.multi_head_attention, 15 * 7 * (32 + 48)),
    (transposed_batch, 2 * 5 * 7 * 8),
    (after_the_runtimes_own_norms, 15 * 12 * 2),
    (reshaped_by_its_own_shape, 3 * 8 * 5),
    (scan, 7 * 2 * 3 * 3),
    (lstm, 7 * 2 * 20 * 8),
    (lambda b: b.Gemm(floats(b, 3, 2), floats(b, 3, 5), transA=1), 2 * 3 * 5),
    (lambda b: b.ConvTranspose(floats(b, 1, 2, 5), floats(b, 2, 3, 4), strides=[2]), 10 * 12),
    (lambda b: b.Einsum(floats(b, 2, 3, 4), floats(b, 4, 5), equation="...ij,jk->...ik"), 120),
]


@pytest.mark.parametrize(("make", "products"), PRODUCTS)
def test_the_count_of_an_operator(make, products):
    model, feeds = build(lambda b: b.Cast(make(b), to=TensorProto.FLOAT))
    counts = Arithmetic(Model(model), {name: x.shape for name, x in feeds.items()}).by_position
    assert counts[len(counts) - 2] == 2 * products


def test_the_shape_sets_the_size_and_can_change_the_verdict():
    def make(b):
        return conv(b, through(b, conv(b, image(b))))

    small, large = inspected(make, side=4), inspected(make, side=100)
    assert [(c.region, c.direction, c.bytes) for c in large.crossings] == [
        ("Region0", "out", WIDE * 100**2),
        ("Region1", "in", WIDE * 100**2),
    ]
    assert (small.outlook, large.outlook) == ("does not help", "may help")
    assert "copies" in small.verdict
    assert small.regions[1].steps[-1].shape == (1, WIDE, 4, 4)


def test_a_dimension_has_the_size_given_for_its_name():
    model, _ = build(lambda b: b.Add(image(b), image(b)))
    assert onnxopt.inspect(model, shape={"x0": (2, WIDE, 3, 5)}).shapes["x1"] == (2, WIDE, 3, 5)
    with pytest.raises(onnxopt.InvalidInputError, match="does not fit 'x0'"):
        onnxopt.inspect(model, shape={"x0": (2, 3)})


def three_causes(b):
    x = image(b)
    for _ in range(3):
        x = b.q(b.Relu(b.Asinh(b.dq(conv(b, x)))))
    x = b.dq(conv(b, through(b, conv(b, x), "LRN", size=3)))
    x = b.Cast(x, to=TensorProto.DOUBLE)
    return b.Einsum(x, x, equation="nchw,ncgw->nchg")


def test_each_node_is_counted_under_its_root_cause_and_the_largest_is_first():
    report = inspected(three_causes)
    assert [(cause.operators, len(cause.nodes)) for cause in report.causes] == [
        (("Einsum",), 1),
        (("Asinh",), 3),
        (("LRN",), 1),
        (("Cast",), 1),
    ]
    names = [name for cause in report.causes for name in (*cause.nodes, *cause.followers)]
    assert sorted(names) == sorted(node.name for node in report.stock)
    assert {node.op_type for node in report.stock if node.cause == 2} == {
        "DequantizeLinear", "LRN", "QuantizeLinear",
    }  # fmt: skip
    assert sum(cause.share for cause in report.causes) + report.gpu_share == pytest.approx(1)


def test_an_optimized_model_has_the_report_of_its_original():
    model = build(three_causes)[0]
    before, after = onnxopt.inspect(model), onnxopt.inspect(onnxopt.optimize(model, arch=()))
    assert (after.verdict, after.crossings) == (before.verdict, before.crossings)
    assert after.causes == before.causes
    assert records.from_json(InspectReport, records.to_json(after), "") == after


def test_a_report_of_the_first_release_opens():
    stock = [{"name": "a", "op_type": "Asinh", "reason": "why"}]
    data = {"optimized": False, "regions": [], "stock": stock, "gpu_share": 0.0, "launches": 0}
    assert records.from_json(InspectReport, {**data, "advice": []}, "").stock[0].reason == "why"


def test_the_drawing_follows_the_graph():
    def make(b):
        x = conv(b, image(b))
        return b.QLinearAdd(
            x, 0.05, np.uint8(120), through(b, conv(b, x)), 0.05, np.uint8(120), 0.1, np.uint8(0)
        ), conv(b, through(b, x, "LRN", size=3))

    report = inspected(make)
    rows = rows_of(report)
    made = set()
    for row in rows:
        assert made.issuperset(row.reads)
        made.update(row.makes)
    drawn = [node.name for row in rows for node in row.nodes]
    assert sorted(drawn) == sorted(node.name for node in report.stock)
    coming_down = set()
    for lanes in lanes_of(rows):
        assert {*lanes.sources, *lanes.passing} == coming_down
        assert lanes.own not in lanes.passing
        coming_down = {*lanes.passing, *[lanes.own] * lanes.goes_on}
    assert not coming_down


def test_the_page_names_every_node_as_text_and_fetches_nothing():
    model = build(three_causes)[0]
    for node in model.graph.node:
        node.name = f'<img src="{node.name}">'
    tags, texts = set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(html_report.render(onnxopt.inspect(model)))
    assert "svg" in tags
    assert tags.isdisjoint(["img", "script", "link", "src", "href"])
    assert [node.name for node in model.graph.node if node.name not in "".join(texts)] == []


def bnb4(b):
    weights, scales = b.random(np.uint8, [256]), b.random(np.float32, [16])
    sizes = {"K": 64, "N": 8, "block_size": 32, "quant_type": 1}
    return b.MatMulBnb4(floats(b, 5, 64), weights, scales, domain="com.microsoft", **sizes)


@pytest.mark.parametrize(("layer", "op_type"), [(four_bits, "MatMulNBits"), (bnb4, "MatMulBnb4")])
def test_weight_only_quantization_is_the_one_cause_of_what_follows_it(layer, op_type):
    def make(b):
        y = layer(b)
        shape = b.Concat(b.Slice(b.Shape(y), [0], [1]), [2, 4], axis=0)
        return b.Cast(b.Softmax(b.Reshape(floats(b, 5, 8), shape)), to=1), b.Relu(y)

    report = inspected(make)
    assert report.outlook == "does not help"
    assert [(cause.operators, cause.code) for cause in report.causes] == [
        ((op_type,), "weight only")
    ]
    assert "only its weights are quantized" in report.causes[0].reason


def test_refusals_that_differ_only_in_their_tensor_are_one_cause():
    def make(b):
        return [b.Relu(b.input(np.float32, [3])) for _ in range(2)]

    model, _ = build(make)
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    report = onnxopt.inspect(model)
    assert [(cause.code, len(cause.nodes)) for cause in report.causes] == [("unknown type", 2)]
    assert ["'x0'" in node.reason for node in report.stock] == [True, False]


def masked_scores(scale):
    def make(b):
        scores = b.MatMul(b.qdq(floats(b, 3, 4)), b.weights((4, 4)))
        return b.Softmax(b.qdq(scores, scale))

    return make


@pytest.mark.parametrize(
    ("make", "scale"),
    [
        (masked_scores(np.inf), "inf"),
        (masked_scores(np.nan), "nan"),
        (masked_scores(1.3e36), "1.3e+36"),
        (masked_scores(10000 / 255), "39.2157"),
        (lambda b: b.QLinearAdd(*[image(b), 0.1, np.uint8(0)] * 2, 1e36, np.uint8(0)), "1e+36"),
    ],
)
def test_a_scale_that_a_mask_blew_up_gets_a_warning(make, scale, tmp_path, capsys):
    (warning,) = inspected(make).warnings
    assert f"a scale of {scale}" in warning and "Quantize the float model again" in warning
    onnx.save(build(make)[0], tmp_path / "model.onnx")
    assert exit_status("onnxopt", "inspect", str(tmp_path / "model.onnx")) == 0
    assert "Warning: Node" in capsys.readouterr().out


def test_a_large_scale_that_an_activation_may_have_gets_none():
    assert inspected(masked_scores(0.5)).warnings == ()
    assert inspected(lambda b: b.qdq(floats(b, 3), 400.0)).warnings == ()

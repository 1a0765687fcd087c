"""Fused attention with a KV cache, and rotary embeddings."""

import dataclasses

import numpy as np
import pytest

import onnxopt
from onnxopt.custom_ops.ir.tensor import Tensor
from onnxopt.models.graph_index import tensor_type
from onnxopt.passes.translation import attention, group_query_attention, kv_cache, rotary
from onnxopt.passes.translation.site import Site
from tests import kv_cache_layers as layers
from tests.fused_attention_layers import F16, beside_a_quantized_product
from tests.passes.checks import build, run_stock, validated

GQA = layers.group_query_attention
PATTERNS = {
    "ONNX": (layers.onnx_attention, {"is_causal": 1}),
    "ONNX, masked": (layers.onnx_attention, {"mask": True, "softcap": 2.0}),
    "ONNX, more keys than queries": (layers.onnx_attention, {"is_causal": 1, "keys": 4}),
    "ONNX, float16": (layers.onnx_attention, {"is_causal": 1, "dtype": F16}),
    "Attention": (layers.attention, {"unidirectional": 1}),
    "QAttention": (layers.quantized_attention, {"unidirectional": 1}),
    "MultiHead": (layers.multi_head_attention, {"unidirectional": 1, "bias": True}),
    "MultiHead, split": (layers.multi_head_attention, {"split": True}),
    "GroupQuery": (GQA, {}),
    "GroupQuery, rotary": (GQA, {"pairs": 8, "packed": True, "softcap": 2.0, "scale": 0.4}),
    "GroupQuery, ids": (GQA, {"pairs": 8, "ids": True, "rotary_interleaved": 1, "bias": True}),
    "GroupQuery, spare rows": (GQA, {"spare": 3, "local_window_size": 3, "bias": True}),
    "GroupQuery, capped window": (GQA, {"local_window_size": 2, "softcap": 3.0}),
    "GroupQuery, float16": (GQA, {"pairs": 8, "dtype": F16}),
    "TensorScatter": (layers.fixed_cache, {}),
    "TensorScatter, circular": (layers.fixed_cache, {"mode": "circular"}),
    "rotary": (layers.rotary, {}),
    "rotary, partial": (layers.rotary, {"rank": 3, "pairs": 3, "interleaved": 1}),
    "rotary, no ids": (layers.rotary, {"ids": False, "pairs": 4}),
    "rotary, float16": (layers.rotary, {"dtype": F16}),
    "ORT's rotary": (layers.rotary, {"ort": True, "rank": 3, "interleaved": 1}),
    "ORT's rotary, partial": (layers.rotary, {"ort": True, "ids": False, "pairs": 4}),
}
STEPS = [(7, 1), (0, 5), (130, 3), (0, 1)]  # cached tokens, and new ones


def with_a_quantized_product(make, opset=24):
    def both(b):
        outputs, product = beside_a_quantized_product(make)(b)
        return [*outputs, product]

    return build(both, opset=opset)


def built(name, past, new, opset=24):
    make, options = PATTERNS[name]
    return with_a_quantized_product(lambda b: make(b, past, new, **options), opset)


def assert_close_to_stock(model, optimized, feeds):
    """A check that shares nothing with `validate`. Adding -10000 leaves a score three decimals."""
    for ours, theirs in zip(
        onnxopt.interpret(optimized, feeds), run_stock(model, feeds), strict=True
    ):
        assert np.isfinite(theirs).all()
        atol = 1e-2 if theirs.dtype == F16 else 2e-5
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol, strict=True)


QUICK = ("QAttention", "GroupQuery, ids", "rotary, partial")
CACHES = ("ONNX", "QAttention", "MultiHead", "GroupQuery, spare rows", "TensorScatter")


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in PATTERNS]
)
def test_one_plan_serves_every_step(name):
    model, feeds = built(name, *STEPS[0])
    outcome = validated(model, feeds)
    assert outcome.report.full_gpu, outcome.report.stock
    assert outcome.kernels.count("attention") == (PATTERNS[name][0] is not layers.rotary)
    for step in STEPS:
        assert_close_to_stock(model, outcome.optimized, built(name, *step)[1])
    runs = [built(name, *step)[1] for step in STEPS[1:3]]
    assert not onnxopt.validate(model, outcome.optimized, inputs=runs).failures


@pytest.mark.parametrize(
    "name", ["ONNX", "Attention", "QAttention", "MultiHead", "MultiHead, split", "GroupQuery, ids"]
)
def test_a_first_step_may_only_return_a_cache(name):
    model, feeds = built(name, None, 3)
    outcome = validated(model, feeds)
    assert outcome.report.full_gpu, outcome.report.stock
    assert_close_to_stock(model, outcome.optimized, feeds)


@pytest.mark.parametrize(
    ("name", "past"),
    [("MultiHead", 7), ("GroupQuery, rotary", 0)]
    + [pytest.param(x, n, marks=pytest.mark.slow) for x in CACHES for n in (0, 3)],
)
def test_every_size_may_be_static(name, past):
    model, feeds = built(name, past, 2)
    for value in model.graph.input:
        value.type.CopyFrom(tensor_type(feeds[value.name]))
    outcome = validated(model, feeds)
    assert outcome.report.full_gpu, outcome.report.stock
    assert_close_to_stock(model, outcome.optimized, feeds)


@pytest.mark.parametrize("make", [layers.multi_head_attention, layers.onnx_attention, GQA])
def test_a_present_that_is_read_lies_in_a_region_with_the_queries(make):
    """They come from a fallback node, and the present alone could be computed before it."""

    def split(b):
        _, keys, _ = make(b, 7, 1)
        attention = b.nodes.pop()
        attention.input[0] = b.Asinh(attention.input[0])
        b.nodes.append(attention)
        return b.MatMulInteger(b.q(keys), b.random(np.uint8, (layers.SIZE, 4))), keys

    assert validated(*build(split, opset=24)).stock == ["Asinh"]


@pytest.mark.parametrize("name", ["ONNX", "ONNX, more keys than queries"])
def test_opset_25_means_what_this_release_runs(name):
    model, feeds = built(name, 7, 1, opset=25)
    assert_close_to_stock(model, validated(model, feeds).optimized, feeds)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("name", ["QAttention", "GroupQuery, ids", "TensorScatter, circular"])
def test_the_compiled_code_passes(name, arch):
    model, _ = built(name, 7, 1)
    runs = [built(name, *step)[1] for step in STEPS]
    report = onnxopt.validate(model, onnxopt.optimize(model, arch=arch), inputs=runs)
    assert report.passed, report.failures
    assert report.executor != "interpreter"


@pytest.mark.parametrize(
    ("name", "position", "change", "message"),
    [
        ("rotary", 1, lambda ids: ids + layers.POSITIONS, "a position is out of range"),
        ("rotary", 1, lambda ids: -1 - ids, "a position is out of range"),
        ("TensorScatter", 3, lambda starts: starts + 4, "an index is out of range"),
        ("GroupQuery", 5, lambda mask: mask * 2, "a sequence's length does not fit its cache"),
        ("GroupQuery", 5, lambda mask: mask * 0, "a sequence's length does not fit its cache"),
        ("QAttention", 2, lambda past: past[:, :1], "input 'x2' has shape"),
    ],
)
def test_a_run_that_ort_refuses_fails(name, position, change, message):
    model, feeds = built(name, 7, 1)
    feeds[f"x{position}"] = change(feeds[f"x{position}"])
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run_stock(model, feeds)
    with pytest.raises(onnxopt.OnnxOptError, match=message):
        onnxopt.interpret(onnxopt.optimize(model, arch=()), feeds)


def causal_mask_ignores_the_cache(monkeypatch):
    monkeypatch.setattr(attention.Heads, "position", attention.Heads.row)


def new_tokens_come_first(monkeypatch):
    right = Site.move

    def move(site, movement, inputs, shape):
        return right(site, movement, inputs[::-1], shape)  # only a Concat has two

    monkeypatch.setattr(Site, "move", move)


def written_one_row_early(monkeypatch):
    right = kv_cache.written
    for module in (kv_cache, group_query_attention):
        monkeypatch.setattr(module, "written", lambda old, new, t, n: right(old, new, t + 1, n))


def rotation_with(**changes):
    def plant(monkeypatch):
        right = rotary.Rotation.of

        def wrong(*arguments):
            found = right(*arguments)
            return dataclasses.replace(found, **{k: change(found) for k, change in changes.items()})

        monkeypatch.setattr(rotary.Rotation, "of", wrong)

    return plant


OTHER_PAIRS = rotation_with(is_interleaved=lambda r: not r.is_interleaved)
NEXT_POSITION = rotation_with(position=lambda r: lambda token: r.position(token) + 1)
LONGER_SINES = rotation_with(sin=lambda r: Tensor.of(r.sin.data * np.float32(1 + 2e-6)))


@pytest.mark.parametrize(
    ("plant", "name"),
    [
        (causal_mask_ignores_the_cache, "ONNX"),
        (causal_mask_ignores_the_cache, "QAttention"),
        (new_tokens_come_first, "Attention"),
        (new_tokens_come_first, "MultiHead"),
        (written_one_row_early, "GroupQuery"),
        (written_one_row_early, "TensorScatter"),
        (OTHER_PAIRS, "rotary, partial"),
        (NEXT_POSITION, "ORT's rotary, partial"),
        (NEXT_POSITION, "GroupQuery, rotary"),
        (LONGER_SINES, "rotary"),
        (LONGER_SINES, "GroupQuery, rotary"),
    ],
)
def test_validate_catches(plant, name, monkeypatch):
    plant(monkeypatch)
    model, feeds = built(name, 7, 3)
    report = onnxopt.validate(model, onnxopt.optimize(model, arch=()), inputs=feeds)
    assert any(kernel.mismatches for kernel in report.kernels)


def edited(make, inputs=None, outputs=None, **options):
    """Replace some of the last node's inputs, or drop its last outputs."""

    def change(b):
        results, node = make(b, 7, 1, **options), b.nodes[-1]
        for position, data in (inputs or {}).items():
            name = data(b) if callable(data) else b.constant(data)
            node.input.extend([""] * (position + 1 - len(node.input)))
            node.input[position] = name
        del node.output[outputs or len(node.output) :]
        return results[:outputs]

    return change


WIDE_TABLES = dict(enumerate(layers.tables(8), 2))
REFUSED = [
    ("it does not return its whole KV cache", edited(layers.multi_head_attention, outputs=2)),
    ("it does not return its whole KV cache", edited(GQA, outputs=1)),
    ("share one buffer", edited(layers.multi_head_attention, {8: np.int32([7])})),
    ("share one buffer", edited(layers.attention, past_present_share_buffer=1)),
    ("attention sinks", edited(GQA, {11: np.zeros(layers.HEADS, np.float32)})),
    ("attention sinks", edited(GQA, smooth_softmax=1)),
    ("its KV cache is quantized", edited(GQA, kv_cache_bit_width=8)),
    ("keeps only a window", edited(GQA, sliding_window_cache=1)),
    ("it is not causal", edited(GQA, causal=0)),
    ("inputs for scales, norms", edited(GQA, {14: np.ones(layers.SIZE, np.float32)})),
    ("the KV cache of another layer", edited(GQA, {1: np.zeros((3, 0, 32), np.float32)})),
    ("total sequence length", edited(GQA, {6: lambda b: b.input(np.int32, [], data=8)})),
    ("one angle for each pair", edited(layers.rotary, WIDE_TABLES, ort=True, pairs=4)),
]


@pytest.mark.parametrize(("reason", "make"), REFUSED)
def test_a_refusal_gives_its_reason(reason, make):
    model, _ = with_a_quantized_product(make)
    fused = [x for x in onnxopt.inspect(model).stock if x.op_type.endswith(("Attention", "ding"))]
    assert [reason in node.reason for node in fused] == [True], fused


def test_a_float_decoder_passes_through():
    model, _ = build(lambda b: GQA(b, 7, 1, pairs=8))
    assert onnxopt.optimize(model, arch=()) == model
    assert onnxopt.inspect(model).outlook == "float model"

"""Attention as one node, ONNX's or ONNX Runtime's, and FusedMatMul."""

import functools

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxopt
from onnxopt.custom_ops.ir.expressions import Load, Scalar
from onnxopt.passes.translation import attention as translation
from onnxopt.passes.translation import ort_attention
from tests.fused_attention_layers import (
    BATCH,
    F16,
    F32,
    HEADS,
    KEYS,
    LOWEST,
    QUERIES,
    U8,
    attention,
    beside_a_quantized_product,
    boolean_mask,
    float_mask,
    floats,
    multi_head_attention,
    onnx_attention,
    quantized_attention,
)
from tests.passes.checks import build, on_gpu, reasons, run_stock, validated

PAIRS = (QUERIES, KEYS)
ONNX = {
    "plain": {},
    "three axes": {"rank": 3, "scale": 0.7},
    "causal": {"is_causal": 1},
    "boolean mask": {"mask": boolean_mask(*PAIRS)},
    "causal and masked": {"mask": boolean_mask(BATCH, 1, *PAIRS), "is_causal": 1},
    "float mask and softcap": {"mask": float_mask(HEADS, *PAIRS), "softcap": 1.5},
    "lowest float": {"mask": float_mask(*PAIRS, blocked=LOWEST)},
    "a finite mask": {"mask": float_mask(*PAIRS, blocked=-1e4)},
    "grouped": {"groups": 2, "mask": float_mask(BATCH, HEADS, *PAIRS), "is_causal": 1},
    "one group": {"groups": 1, "rank": 3, "mask": boolean_mask(BATCH, 1, *PAIRS)},
    "lengths": {"lengths": [0, KEYS, 3]},
    "causal lengths": {"lengths": [0, KEYS, 3], "is_causal": 1},
    "float16": {"dtype": F16, "mask": boolean_mask(*PAIRS), "is_causal": 1},
    "float16 with softcap": {"dtype": F16, "mask": float_mask(*PAIRS), "softcap": 2.0},
}
MASKS = ["lengths", "ends and starts", "packed lengths", "keys", "one column", "pairs"]
PATTERNS = {
    **{f"ONNX, {name}": (onnx_attention, options) for name, options in ONNX.items()},
    **{f"Attention, {mask}": (attention, {"mask": mask}) for mask in MASKS},
    "Attention, bias": (attention, {"bias": (1, HEADS), "mask": "keys", "scale": 0.2}),
    "Attention, widths": (attention, {"widths": [16, 16, 24], "unidirectional": 1}),
    "QAttention": (quantized_attention, {"mask": "lengths", "mask_filter_value": LOWEST}),
    "QAttention, static": (quantized_attention, {"dynamic": False, "dtype": U8, "mask": "keys"}),
    "QAttention, each column": (quantized_attention, {"columns": [96], "unidirectional": 1}),
    "MultiHead": (multi_head_attention, {}),
    "MultiHead, biases": (multi_head_attention, {"biases": True, "bias": (BATCH, 1)}),
    "MultiHead, split": (multi_head_attention, {"biases": True, "split": True, "mask": "pairs"}),
    "MultiHead, causal": (
        multi_head_attention,
        {"unidirectional": 1, "mask": "keys", "mask_filter_value": LOWEST},
    ),
    "MultiHead, weak mask": (
        multi_head_attention,
        {"mask": "lengths", "mask_filter_value": -2.0},
    ),
}


def named_form(name):
    make, options = PATTERNS[name]
    return beside_a_quantized_product(functools.partial(make, **options))


def assert_close_to_stock(model, feeds, optimized):
    """A check that shares nothing with `validate`. Adding -10000 leaves a score three decimals."""
    ours, theirs = onnxopt.interpret(optimized, feeds)[0], run_stock(model, feeds)[0]
    assert np.isfinite(theirs).all()
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=4e-3, strict=True)


def check(make, opset=24):
    outcome = on_gpu(make, opset=opset)
    assert outcome.kernels.count("attention") == 1
    assert not {"softmax", "product"} & set(outcome.kernels)
    assert_close_to_stock(*build(make, opset=opset), outcome.optimized)


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_gives_orts_result(name):
    check(named_form(name))


def test_from_opset_25_the_lowest_float_blocks_as_it_does_in_this_release():
    check(named_form("ONNX, lowest float"), opset=25)


@pytest.mark.skipif(
    "left_window_size" not in onnx.defs.get_schema("Attention").attributes
    or ort.__version__.startswith("1.30"),
    reason="this release has no windows",
)
def test_a_window():
    window = functools.partial(onnx_attention, left_window_size=1, right_window_size=2)
    check(beside_a_quantized_product(window), opset=25)


def with_open_sizes(b):
    """Nothing says how the sizes of the mask follow from those of the input."""
    x = floats(b, BATCH, QUERIES, 20, declared=["batch", "tokens", 20])
    results = [quantized_attention(b, mask, x=x) for mask in ("lengths", "keys")]
    for mask in b.inputs[1:]:
        for axis, dim in enumerate(mask.type.tensor_type.shape.dim):
            dim.dim_param = f"{mask.name}_{axis}"
    return b.Concat(*results, axis=2)


@pytest.mark.parametrize(
    ("tokens", "bounds", "mask"),
    [
        (1, [1], [[1]]),
        (70, [70, 9, 3, 0], [[0], [0]]),
        (6, [2, *range(4)], [[1, 0, 1, 1, 0, 0]]),
    ],
)
def test_the_form_of_a_mask_may_show_only_in_a_run(tokens, bounds, mask):
    model, _ = build(with_open_sizes)
    x = np.random.default_rng(0).normal(0, 1, (len(mask), tokens, 20)).astype(F32)
    feeds = {"x0": x, "x1": np.int32(bounds), "x2": np.int32(mask)}
    optimized = validated(model, feeds).optimized
    assert_close_to_stock(model, feeds, optimized)
    with pytest.raises(onnxopt.OnnxOptError, match="the length of its mask does not fit"):
        onnxopt.interpret(optimized, {**feeds, "x1": np.zeros(7, np.int32)})


@pytest.mark.parametrize("name", ["QAttention", "ONNX, grouped"])
def test_the_compiled_code_passes(name):
    outcome = validated(*build(named_form(name), opset=24), arch="sm_80")
    assert outcome.validation.executor != "interpreter"


def wrong_scale(factor):
    def plant(monkeypatch):
        right = translation.Heads._scale.fget
        monkeypatch.setattr(translation.Heads, "_scale", property(lambda x: right(x) * factor))

    return plant


def mask_off_by_one(monkeypatch):
    right = translation.Heads.column
    monkeypatch.setattr(translation.Heads, "column", property(lambda x: right.fget(x) - 1))


def mask_of_another_row(monkeypatch):
    def first_row(heads, x, what):
        return Load(x, (*[Scalar(0)] * (x.rank - 1), 3))

    monkeypatch.setattr(translation.Heads, "beside_scores", first_row)


def weak_mask(monkeypatch):
    monkeypatch.setattr(ort_attention, "_MASK_FILTER_VALUE", -8.0)


def no_guard(monkeypatch):
    right = translation.Heads.attend
    monkeypatch.setattr(translation.Heads, "attend", lambda x, score, _: right(x, score))


@pytest.mark.parametrize(
    ("plant", "name"),
    [
        (wrong_scale(1.0002), "ONNX, plain"),
        (wrong_scale(1.1), "ONNX, float16"),
        (wrong_scale(1.001), "Attention, bias"),
        (wrong_scale(1.0002), "QAttention"),
        (wrong_scale(1.0002), "MultiHead, biases"),
        (mask_off_by_one, "ONNX, causal"),
        (mask_off_by_one, "QAttention"),
        (mask_of_another_row, "MultiHead, split"),
        (weak_mask, "QAttention, static"),
        (no_guard, "ONNX, boolean mask"),
    ],
)
def test_validate_catches(plant, name, monkeypatch):
    plant(monkeypatch)
    model, feeds = build(named_form(name), opset=24)
    faulty = onnxopt.optimize(model, arch=())
    report = onnxopt.validate(model, faulty, inputs=feeds, executor="interpreter")
    assert any(kernel.mismatches for kernel in report.kernels)


def fused_matmul(b, left, right, stored=False, dtype=F32, **attributes):
    other = b.random(dtype, right) if stored else floats(b, *right, dtype=dtype)
    return b.FusedMatMul(floats(b, *left, dtype=dtype), other, **attributes)


EVERY_TRANSPOSE = dict.fromkeys(["transA", "transB", "transBatchA", "transBatchB"], 1)
PRODUCTS = {
    "scores": ((2, 3, 5, 8), (2, 3, 7, 8), {"transB": 1, "alpha": -0.3}),
    "batches": ((8, 2, 5), (7, 2, 8), EVERY_TRANSPOSE),
    "weights": ((2, 8, 5), (6, 8), {"stored": True, "transA": 1, "transB": 1, "alpha": 2.0}),
    "a stack of weights": ((2, 5, 8), (2, 8, 6), {"stored": True}),
    "a vector": ((2, 5, 8), (8,), {"transB": 1}),
}  # fmt: skip


@pytest.mark.parametrize("name", PRODUCTS)
def test_fused_matmul(name):
    left, right, options = PRODUCTS[name]
    on_gpu(beside_a_quantized_product(lambda b: fused_matmul(b, left, right, **options)))


@pytest.mark.parametrize(
    "make",
    [onnx_attention, attention, multi_head_attention, lambda b: fused_matmul(b, (2, 3), (3, 4))],
)
def test_a_float_model_passes_through(make):
    model, _ = build(make, opset=23)
    assert onnxopt.optimize(model, arch=()) == model
    assert list(reasons(make, opset=23).values()) == ["its input is not quantized"]


def test_a_model_whose_one_quantized_matmul_is_in_its_attention_is_quantized():
    def make(b):
        return b.MatMul(quantized_attention(b), b.random(F32, (32, 4)))

    assert onnxopt.inspect(build(make)[0]).full_gpu


def open_heads(b, *declared):
    return b.Attention(*(floats(b, 1, 2, 3, 4, declared=dims) for dims in declared))


def packed(b):
    return b.MultiHeadAttention(floats(b, 1, 3, 2, 3, 4), num_heads=2)


def megatron_mask(b):
    y = attention(b, mask="keys")
    b.nodes[-1].input[3] = b.input(np.int32, (BATCH, 1, 9, 9))
    return y


def with_scores(b):
    y, _, _, scores = onnx_attention(b, outputs=4)
    b.nodes[-1].output[1:3] = ["", ""]
    return b.Add(b.ReduceMean(scores), y)


REFUSED = {
    "it rotates its queries and keys, which ORT's CPU kernel does not": lambda b: attention(
        b, do_rotary=1
    ),
    "its keys and values are packed into one tensor": packed,
    "its mask does not have one, two or three axes": megatron_mask,
    "its mask is shorter than its keys": lambda b: onnx_attention(b, boolean_mask(QUERIES, 2)),
    "the size of its heads is not fixed": lambda b: open_heads(b, *[[1, 2, 3, "size"]] * 3),
    "the number of its heads is not fixed": lambda b: open_heads(
        b, [1, "all", 3, 4], *[[1, "groups", 3, 4]] * 2
    ),
    "its optional outputs are used": with_scores,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_gives_its_reason(reason):
    found = reasons(beside_a_quantized_product(REFUSED[reason]), opset=24)
    assert [why for op_type, why in found.items() if "Attention" in op_type] == [reason]

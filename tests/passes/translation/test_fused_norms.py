"""The norms, embeddings and Gelus that ONNX Runtime's transformer optimizer writes."""

import numpy as np
import pytest

import onnxopt
from onnxopt.custom_ops.ir.expressions import Coordinate, where
from onnxopt.models.model_files import Model
from onnxopt.models.regions import restore
from onnxopt.passes.translation import fused_layers, fused_norms
from tests.passes.checks import (
    assert_same_bits,
    build,
    like_default,
    on_gpu,
    reasons,
    run_stock,
    validated,
)

U8, I8, I32, F16, F32 = np.uint8, np.int8, np.int32, np.float16, np.float32
BATCH, TOKENS, WIDTH = SHAPE = (3, 5, 12)


def vector(b, dtype=F32):
    return b.random(dtype, [WIDTH]) / dtype(3)


def skip_norm(b, op_type="SkipLayerNormalization", vectors=3, skip=SHAPE, dtype=F32, **options):
    x, other = b.input(dtype, SHAPE), b.input(dtype, skip)
    return b.node(op_type, x, other, *(vector(b, dtype) for _ in range(vectors)), **options)


SKIP_NORMS = {
    "both biases": {},
    "no bias": {"vectors": 1},
    "one skip for the batch": {"skip": SHAPE[1:], "vectors": 2, "epsilon": 0.5},
    "float16": {"dtype": F16},
    "simplified": {"op_type": "SkipSimplifiedLayerNormalization", "vectors": 2},
}


@pytest.mark.parametrize("name", SKIP_NORMS)
def test_a_skip_norm_is_one_launch(name):
    assert on_gpu(lambda b: skip_norm(b, **SKIP_NORMS[name])).kernels == ["norm"]


@pytest.mark.parametrize("name", SKIP_NORMS)
def test_the_sum_of_a_skip_norm_has_orts_bits(name):
    def make(b):
        y, _, _, total = skip_norm(b, outputs=4, **SKIP_NORMS[name])
        b.nodes[-1].output[1:3] = ["", ""]
        return y, total

    results = {kernel.output: kernel for kernel in on_gpu(make).validation.kernels}
    (total,) = (results[name] for name in results if name.endswith("_3"))
    assert total.elements and not total.different


def after_a_float_product(b):
    """The MatMul's kernel adds the skip, so its own result is never seen."""
    x = b.MatMul(b.input(F32, (BATCH, TOKENS, 300)), b.random(F32, (300, WIDTH)) / 30)
    y = b.SkipLayerNormalization(x, b.input(F32, SHAPE), vector(b), vector(b))
    return y, b.MatMulInteger(b.input(U8, (2, 4)), b.random(U8, (4, 4)))


def test_a_skip_norm_allows_for_the_error_of_a_matmul_before_it():
    (norm,) = (k for k in on_gpu(after_a_float_product).validation.kernels if k.kind == "norm")
    assert norm.different


def test_the_statistics_of_a_skip_norm_are_not_computed():
    found = reasons(lambda b: skip_norm(b, outputs=2))
    assert found == {"SkipLayerNormalization": "its optional outputs are used"}


def ids(b, limit, shape=(BATCH, TOKENS), declared=("batch", "tokens"), low=0):
    return b.input(I32, shape, declared=declared, data=b.rng.integers(low, limit, shape))


def embedding(b, segments=True, segment_ids=True, mask=True, positions=None, **options):
    tables = [b.random(F32, (rows, WIDTH)) / 10 for rows in (20, 8, 2)]
    return b.EmbedLayerNormalization(
        ids(b, 20), ids(b, 2) if segments and segment_ids else None,
        *tables[:2], tables[2] if segments else None, vector(b), vector(b),
        ids(b, 3, low=-1) if mask else None,
        positions and ids(b, 8, positions, declared=("rows", "tokens")),
        **{"outputs": 3, **options},
    )  # fmt: skip


def quantized_embedding(b, dtype=U8, segments=True, **options):
    def each(make):
        return [make(i) if segments or i != 2 else None for i in range(5)]

    shapes = [(20, WIDTH), (8, WIDTH), (2, WIDTH), [WIDTH], [WIDTH]]
    return b.QEmbedLayerNormalization(
        ids(b, 20), ids(b, 2) if segments else None, *each(lambda i: b.random(dtype, shapes[i])),
        ids(b, 2), *each(lambda i: 0.002 * (i + 1)), *each(lambda _: b.random(dtype, ())),
        outputs=2, **options,
    )  # fmt: skip


EMBEDDINGS = {
    "whole": embedding,
    "no segments or mask": lambda b: embedding(b, segments=False, mask=False, epsilon=0.1),
    "segments with no ids": lambda b: embedding(b, segment_ids=False),
    "positions": lambda b: embedding(b, positions=(BATCH, TOKENS)),
    "shared positions": lambda b: embedding(b, positions=(1, TOKENS)),
    "uint8": quantized_embedding,
    "int8 with no segments": lambda b: quantized_embedding(b, I8, segments=False),
}


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_embeddings_give_orts_sum_and_mask_index(name):
    model, feeds = build(EMBEDDINGS[name])
    ours = onnxopt.interpret(on_gpu(EMBEDDINGS[name]).optimized, feeds)
    for found, expected in zip(ours[1:], run_stock(model, feeds)[1:], strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_embeddings_take_any_number_of_tokens_that_they_have_positions_for():
    like_default(embedding, [[np.ones(shape, I32)] * 3 for shape in [(1, 1), (2, 8)]])
    model, feeds = build(embedding)
    fast = onnxopt.optimize(model, arch=())
    too_many = {name: np.ones((1, 9), I32) for name in feeds}
    for bad in (too_many, {**feeds, "x0": feeds["x0"] * 0 - 1}, {**feeds, "x1": feeds["x1"] + 2}):
        with pytest.raises(onnxopt.OnnxOptError, match="an index is out of range"):
            onnxopt.interpret(fast, bad)


def test_a_mask_whose_count_nothing_reads_costs_no_launch():
    assert "sum" not in on_gpu(lambda b: embedding(b)[0]).kernels


def test_the_outputs_of_embeddings_stay_in_one_region_behind_a_fallback_node():
    def make(b):
        tokens = b.Cast(b.Asinh(b.Cast(ids(b, 20), to=1)), to=6)
        y, count, _ = embedding(b)
        b.nodes[-1].input[0] = tokens
        quantized = b.DynamicQuantizeLinear(y, outputs=3)[0]
        return b.MatMulInteger(quantized, b.random(U8, (WIDTH, 4))), count

    outcome = validated(*build(make))
    assert len(outcome.report.regions) == 1
    assert "Asinh" in outcome.stock
    assert "EmbedLayerNormalization" not in outcome.stock


@pytest.mark.parametrize("name", ["whole", "uint8", "int8 with no segments"])
def test_with_no_provider_embeddings_give_the_same_bits_and_can_be_restored(name):
    """A region's body writes them otherwise."""
    model, feeds = build(EMBEDDINGS[name])
    optimized = onnxopt.optimize(model, arch=())
    assert_same_bits(run_stock(optimized, feeds), run_stock(model, feeds))
    assert restore(Model(optimized)).proto.graph.node == model.graph.node


def test_quantized_embeddings_need_all_that_segments_take():
    def make(b):
        outputs = quantized_embedding(b)
        b.nodes[-1].input[1] = ""
        return outputs

    assert list(reasons(make).values()) == ["it has only some of the inputs for segments"]


GELUS = {
    "exact": lambda b: b.BiasGelu(b.input(F32, SHAPE), vector(b)),
    "a bias that is an input": lambda b: b.BiasGelu(b.input(F32, SHAPE), b.input(F32, [WIDTH])),
    "tanh": lambda b: b.FastGelu(b.input(F32, SHAPE), vector(b)),
    "tanh with no bias": lambda b: b.FastGelu(b.input(F32, SHAPE)),
    "float16": lambda b: b.FastGelu(b.input(F16, SHAPE), vector(b, F16)),
}


@pytest.mark.parametrize("name", GELUS)
def test_a_gelu_takes_its_bias(name):
    assert on_gpu(GELUS[name]).kernels == ["elementwise"]


def kernels_that_fail(make):
    model, feeds = build(make)
    faulty = onnxopt.optimize(model, arch=())
    report = onnxopt.validate(model, faulty, inputs=feeds, executor="interpreter")
    return [kernel.kind for kernel in report.kernels if kernel.mismatches]


@pytest.mark.parametrize("make", [skip_norm, after_a_float_product, embedding, quantized_embedding])
def test_validate_catches_a_wrong_epsilon(make, monkeypatch):
    epsilon = {skip_norm: 1e-3, after_a_float_product: 1e-1}.get(make, 1e-5)  # for their variance
    monkeypatch.setattr(fused_norms, "_EPSILON", epsilon)
    assert kernels_that_fail(make) == ["norm"]


def test_validate_catches_a_wrong_position_or_count(monkeypatch):
    monkeypatch.setattr(fused_norms, "Coordinate", lambda _: Coordinate(0))
    assert "norm" in kernels_that_fail(quantized_embedding)
    monkeypatch.undo()
    monkeypatch.setattr(fused_norms, "where", lambda is_one, a, b: where(is_one, b, a))
    assert kernels_that_fail(quantized_embedding) == ["reshape"]


def test_validate_tells_one_gelu_from_the_other(monkeypatch):
    gelu = fused_layers.FLOAT_FUNCTIONS["Gelu"]
    monkeypatch.setitem(fused_layers.FLOAT_FUNCTIONS, "Gelu", lambda x, _: gelu(x, "tanh"))
    assert kernels_that_fail(GELUS["exact"]) == ["elementwise"]

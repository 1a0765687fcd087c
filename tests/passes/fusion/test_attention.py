"""Attention is found by its structure, and MatMuls of one input share a launch."""

import numpy as np
import pytest

import onnxopt
from onnxopt.custom_ops.lowering.tiling.schedules import by_rule
from tests import attention_layers as layers
from tests.attention_layers import F32, I8, LOWEST, U8, anchor, merged, of_bytes, of_floats
from tests.custom_ops.harness import lowered
from tests.passes.checks import build, like_default, on_gpu, reasons


def plain(b, q, k, v):
    return merged(b, b.MatMul(b.Softmax(b.MatMul(q, k)), v))


def with_scores(change):
    return lambda b, q, k, v: of_floats(b, q, k, v, scores=lambda x: change(b, x))


def with_weights(change):
    return lambda b, q, k, v: of_floats(b, q, k, v, weights=lambda x: change(b, x))


def real_keys(b):
    return layers.padding(b, [19, 0])  # the second sequence is masked throughout


def additive_mask(b, lowest):
    return b.Mul(b.Sub(1.0, b.Cast(real_keys(b), to=1)), lowest)


def guarded_after_a_mask(b, q, k, v):
    real = b.And(real_keys(b), layers.causal(b, q))
    return of_floats(
        b, q, k, v, lambda x: b.Add(x, b.Where(real, 0.0, -np.inf)), lambda x: layers.guarded(b, x)
    )


def as_one_stack(b, q, k, v):
    """The batch and the heads are one axis, but for the mask."""
    keys = b.Transpose(b.Reshape(b.Transpose(k, perm=[0, 1, 3, 2]), [4, 19, 32]), perm=[0, 2, 1])
    scores = b.Reshape(b.MatMul(b.Reshape(q, [4, 19, 32]), keys), [2, 2, 19, 19])
    weights = b.Softmax(b.Reshape(b.Add(scores, additive_mask(b, LOWEST)), [4, 19, 19]))
    return merged(b, b.Reshape(b.MatMul(weights, b.Reshape(v, [4, 19, 32])), [2, 2, 19, 32]))


def keys_by_way_of_a_stack(b, q, k, v):
    keys = b.Transpose(b.Reshape(b.Transpose(k, perm=[0, 1, 3, 2]), [4, 19, 32]), perm=[0, 2, 1])
    return plain(b, b.Mul(q, 0.4), b.Mul(b.Reshape(keys, [2, 2, 32, 19]), 0.4), v)


def only_products_quantized(b, q, k, v):
    scores = b.Mul(b.qdq(b.MatMul(b.qdq(q, 0.03), b.qdq(k, 0.03)), 0.2), 0.2)
    weights = b.qdq(b.Softmax(b.Add(scores, additive_mask(b, LOWEST))), 0.003, U8(0))
    return b.q(b.MatMul(weights, b.qdq(v, 0.03)), 0.01)


def symmetric(b, q, k, v):
    q, k, v = (b.qdq(x, 0.02, I8(0)) for x in (b.Mul(q, 0.4), b.Mul(k, 0.4), v))
    return merged(b, b.MatMul(b.qdq(b.Softmax(b.MatMul(q, k)), 0.005, I8(0)), v))


PATTERNS = {
    "no scale": plain,
    "divided after": with_scores(lambda b, x: b.Div(x, 1.7)),
    "scaled before": lambda b, q, k, v: plain(b, b.Div(q, 5.0), k, v),
    "scale split": lambda b, q, k, v: plain(b, b.Mul(q, 0.4), b.Mul(0.4, k), v),
    "additive mask": with_scores(lambda b, x: b.Add(x, additive_mask(b, -10000.0))),
    "lowest float as a mask": with_scores(lambda b, x: b.Add(additive_mask(b, LOWEST), x)),
    "boolean mask": with_scores(lambda b, x: b.Where(real_keys(b), x, LOWEST)),
    "unguarded infinities": with_scores(lambda b, x: b.Where(real_keys(b), x, -np.inf)),
    "causal, from the scores' shape": with_scores(
        lambda b, x: b.Where(layers.causal(b, x), x, -1e9)
    ),
    "position bias": with_scores(lambda b, x: b.Add(x, b.random(F32, (2, 19, 19)))),
    "capped": with_scores(lambda b, x: b.Mul(b.Tanh(x), 3.0)),
    "guarded": guarded_after_a_mask,
    "masked again": with_weights(lambda b, x: b.Where(real_keys(b), x, 0.0)),
    "dropout": with_weights(lambda b, x: b.Dropout(x)),
    "one stack": as_one_stack,
    "keys by way of a stack": keys_by_way_of_a_stack,
    "shared keys and values": lambda b, q, k, v: of_floats(
        b, q, *(b.Slice(x, [0], [1], [1]) for x in (k, v))
    ),
    "only products quantized": only_products_quantized,
    "symmetric": symmetric,
}


def kernels_of(pattern, **options):
    def make(b):
        return pattern(b, *layers.operands(b, **options)), anchor(b)

    return [kind for kind in on_gpu(make).kernels if kind != "conv"]


@pytest.mark.parametrize("name", PATTERNS)
def test_one_kernel_takes_each_pattern(name):
    *masks, last = kernels_of(PATTERNS[name])
    assert last == "attention"
    assert masks in ([], ["elementwise"], ["elementwise"] * 2)  # of vectors, and the positions


def scores_are_an_output(b):
    q, k, v = layers.operands(b)
    weights = b.Softmax(b.MatMul(q, k))
    return b.MatMul(weights, v), weights, anchor(b)


def near_miss(weights):
    def make(b):
        q, k, v = layers.operands(b)
        return b.MatMul(weights(b, b.MatMul(q, k)), v), anchor(b)

    return make


NEAR_MISSES = {
    "the weights are an output": scores_are_an_output,
    "softmax over the queries": near_miss(lambda b, x: b.Softmax(x, axis=2)),
    "a logarithm": near_miss(lambda b, x: b.LogSoftmax(x)),
    "transposed weights": near_miss(lambda b, x: b.Transpose(b.Softmax(x), perm=[0, 1, 3, 2])),
    "scores read twice": near_miss(lambda b, x: b.Mul(b.Softmax(x), x)),
    "no softmax": near_miss(lambda b, x: b.Relu(x)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_runs_in_kernels_of_its_own(name):
    kernels = on_gpu(NEAR_MISSES[name]).kernels
    assert kernels.count("product") == 2 and "attention" not in kernels


def test_cross_attention_at_any_size():
    def make(b):
        q, k, v = layers.operands(b, 5, 40, 24, 10, is_open=True)
        mask = layers.padding(b, [40, 9], 40, is_open=True)
        return of_floats(b, q, k, v, lambda x: b.Where(mask, x, LOWEST)), anchor(b)

    def run(batch, queries, keys):
        tokens = [(batch, queries, 48), (batch, keys, 48), (batch, keys, 20)]
        data = [np.random.default_rng(1).normal(0, 1, shape).astype(F32) for shape in tokens]
        return [*data, np.arange(batch * keys).reshape(batch, keys) % 3, None]

    like_default(make, [run(1, 1, 1), run(3, 130, 67), run(2, 3, 1)])


def test_a_mask_that_is_gathered_by_position_takes_one_launch():
    """PyTorch's exporter indexes the padding mask with a GatherND of two stacked Ranges."""

    def make(b):
        q, k, v = layers.operands(b)
        mask = b.input(np.int64, (2, 19), data=np.arange(38) % 5)
        rows, keys = (b.Range(0, b.Gather(b.Shape(mask), axis), 1) for axis in (0, 1))
        both = (b.Expand(x, [2, 1, 1, 19]) for x in (b.Unsqueeze(rows, [1, 2, 3]), keys))
        indices = b.Concat(*(b.Unsqueeze(x, [4]) for x in both), axis=4)
        real = b.And(b.GatherND(b.Cast(mask, to=9), indices), layers.causal(b, q))
        return of_floats(b, q, k, v, lambda x: b.Where(real, x, LOWEST)), anchor(b)

    def dynamic(b):
        outputs = make(b)
        for value in b.inputs[:4]:
            batch, length, *_ = value.type.tensor_type.shape.dim
            batch.dim_param, length.dim_param = "batch", "length"
        return outputs

    assert on_gpu(dynamic).kernels[:-1] == ["elementwise", "attention"]


def test_a_bias_that_is_looked_up_by_position_is_laid_out_by_key():
    def make(b):
        q, k, v = layers.operands(b, is_open=True)
        data = np.arange(19 * 19) % 7
        buckets = b.input(np.int64, (19, 19), declared=("rows", "columns"), data=data)
        bias = b.Transpose(b.Gather(b.random(F32, (7, 2)), buckets), perm=[2, 0, 1])
        return of_floats(b, q, k, v, lambda x: b.Add(x, bias)), anchor(b)

    model, feeds = build(make)
    plan = lowered(model, form=by_rule).plan
    sizes = plan.evaluate([feeds[port.name].shape for port in plan.inputs])
    (gather,) = (step for step in plan.steps if step.output.startswith("gather"))
    assert [sizes[stride] for stride in gather.placement.strides] == [2 * 19, 1, 19]
    assert "attention" in on_gpu(make).kernels


def test_a_scale_for_each_channel_of_the_merged_heads_joins_attention():
    def smoothed(b, q, k, v):
        return b.q(b.Mul(plain(b, q, k, v), b.random(F32, [64])))

    assert kernels_of(smoothed) == ["attention"]


def test_a_norm_gathers_and_sums_its_embeddings():
    def make(b):
        words = b.input(np.int64, (3, 7), data=np.arange(21) - 9)
        positions = b.input(np.int64, (1, 7), data=np.arange(7)[::-1])
        terms = (b.Gather(b.random(F32, (12, 40)), x) for x in (words, positions))
        return b.LayerNormalization(b.Add(*terms), b.random(F32, [40])), anchor(b)

    outcome = on_gpu(make)
    assert sorted(outcome.kernels) == ["conv", "norm"]
    feeds = build(make)[1] | {"x1": np.full((1, 7), 12)}
    with pytest.raises(onnxopt.InvalidInputError, match="out of"):
        onnxopt.interpret(outcome.optimized, feeds)


def test_weights_whose_heads_may_broadcast_against_the_values():
    """The number of heads follows from a dynamic width, so it is not known to be the values'."""

    def make(b):
        split = b.Reshape(b.input(F32, (2, 5, 64), declared=(2, 5, "width")), [2, 5, -1, 32])
        q, k = (b.Transpose(split, perm=p) for p in ([0, 2, 1, 3], [0, 2, 3, 1]))
        return plain(b, b.Mul(q, 0.01), k, layers.heads(b, 5, 32)), anchor(b)

    like_default(make, [None, [(2, 5, 32), None, None]])
    assert "attention" in on_gpu(make).kernels


def test_inputs_whose_sizes_have_no_names_may_still_broadcast():
    def make(b):
        x = b.input(F32, (2, 2, 7, 8), declared=["a", 2, "b", 8])
        mask = b.input(F32, (2, 1, 1, 7), declared=["c", 1, 1, "b"])
        keys = b.Transpose(x, perm=[0, 1, 3, 2])
        return of_floats(b, x, keys, x, lambda s: b.Add(s, mask), scale=0.02), anchor(b)

    assert "attention" in on_gpu(make).kernels
    like_default(make, [[(1, 2, 7, 8), (3, 1, 1, 7), None], [(3, 2, 7, 8), (1, 1, 1, 7), None]])


def test_a_quantized_softmax_is_exact_where_its_length_is_fixed():
    def rules(is_open):
        outcome = on_gpu(lambda b: of_bytes(b, *layers.operands(b, dtype=U8, is_open=is_open)))
        return {kernel.rule for kernel in outcome.validation.kernels}

    assert rules(is_open=False) == {"exact"}
    assert "one step" in rules(is_open=True)


@pytest.mark.parametrize("length", [1, 2, 300])
def test_a_lone_quantized_softmax_of_a_dynamic_length(length):
    def make(b):
        x = b.input(U8, (40, length), declared=[40, "length"])
        return b.q(b.Softmax(b.dq(x)), 1 / 255, U8(0))

    model, feeds = build(make)
    report = onnxopt.validate(model, onnxopt.optimize(model, arch=()), inputs=feeds)
    assert report.passed and [kernel.kind for kernel in report.kernels] == ["softmax"]


def linear(b, x, width, bias=True):
    y = b.qdq(b.MatMul(x, b.weights((64, width), 0.0015)))
    return b.qdq(b.Add(y, b.dq(b.random(U8, [width]), 0.002))) if bias else y


def dynamic_linear(b, x, width, bias=True):
    quantized, scale, zero = x
    sums = b.MatMulInteger(quantized, b.random(I8, (64, width)), zero, I8(0))
    y = b.Mul(b.Cast(sums, to=1), b.Mul(scale, 0.0015))
    return b.Add(y, b.random(F32, [width]) / 30) if bias else y


def encoder(b, is_dynamic):
    """Two layers that share a causal padding mask, after positions from a table of 512."""
    x = b.input(F32, (2, 19, 64), declared=["batch", "keys", 64])
    positions = b.Slice(b.random(F32, (512, 64)), [0], b.Shape(x, start=1, end=2))
    x = b.LayerNormalization(b.Add(x, positions), np.ones(64, F32))
    real = b.And(layers.padding(b, [19, 7], is_open=True), layers.causal(b, b.Unsqueeze(x, [1])))
    mask = b.Where(real, 0.0, LOWEST)
    layer = dynamic_linear if is_dynamic else linear
    kept = (lambda x, *_: x) if is_dynamic else b.qdq

    def quantized(x):
        return b.node("DynamicQuantizeLinear", x, outputs=3) if is_dynamic else x

    def norm(x, y):
        return kept(b.LayerNormalization(kept(b.Add(x, y)), np.ones(64, F32)))

    x = kept(x)
    for _ in range(2):
        tokens = quantized(x)
        q, k, v = (
            kept(b.Transpose(b.Reshape(layer(b, tokens, 64, bias), [0, 0, 2, 32]), perm=order))
            for order, bias in (([0, 2, 1, 3], True), ([0, 2, 3, 1], False), ([0, 2, 1, 3], True))
        )
        weights = kept(b.Softmax(b.Add(b.Mul(b.MatMul(q, k), 0.2), mask)), 1 / 255, U8(0))
        x = norm(x, layer(b, quantized(kept(merged(b, b.MatMul(weights, v)))), 64))
        hidden = kept(b.Gelu(layer(b, quantized(x), 64)))
        x = norm(x, layer(b, quantized(hidden), 64))
    return x


@pytest.mark.parametrize(("is_dynamic", "most"), [(False, 7), (True, 11)])
def test_an_encoder_layer_takes_few_launches_and_linear_memory(is_dynamic, most):
    def make(b):
        return encoder(b, is_dynamic)

    steps = on_gpu(make, opset=20).report.regions[0].steps
    kinds = [step.kind for step in steps for _ in range(step.launches)]
    first, second = (place for place, kind in enumerate(kinds) if kind == "attention")
    assert second - first == most
    assert [step.kind for step in steps].count("3 matmuls") == 2

    plan = lowered(build(make, opset=20)[0], form=by_rule).plan

    def scratch(length):
        sizes = plan.evaluate([[2, length, 64][: len(port.shape)] for port in plan.inputs])
        return sum(sizes[piece] for piece in plan.scratch)

    assert scratch(512) <= 4 * scratch(128)


SIBLINGS = {
    "unequal widths": (lambda b, x: [linear(b, x, n) for n in (100, 7, 64)], ["3 matmuls"]),
    "four": (lambda b, x: [linear(b, x, 32) for _ in range(4)], ["3 matmuls", "matmul"]),
    "floats": (
        lambda b, x: [anchor(b), *(b.MatMul(x, b.random(F32, (64, n))) for n in (40, 64))],
        ["conv", "elementwise", "2 float matmuls"],
    ),
}


@pytest.mark.parametrize("name", SIBLINGS)
def test_matmuls_of_one_input_share_a_launch(name):
    make, expected = SIBLINGS[name]
    kernels = on_gpu(lambda b: make(b, b.dq(b.input(U8, (2, 9, 64))))).kernels
    assert sorted(kernels) == sorted(expected)


def test_a_matmul_whose_epilogue_reads_what_follows_from_its_sibling_stays_apart():
    def make(b):
        x = b.dq(b.input(U8, (2, 9, 64)))
        gate = b.Softmax(linear(b, x, 32))
        return b.Mul(linear(b, x, 32), gate), gate

    assert on_gpu(make).kernels.count("matmul") == 2


def test_products_that_each_quantize_the_input_alike_share_a_launch():
    def make(b):
        x = b.input(F32, (2, 9, 64))
        return [linear(b, b.qdq(x), 32) for _ in range(3)]

    assert on_gpu(make).kernels == ["elementwise", "3 matmuls"]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((6,), (2, 6, 3)),
        ((2, 5, 6), (6,)),
        ((6,), (6,)),
        ((3, 1, 4, 6), (2, 6, 5)),
        ((4, 0), (0, 3)),
    ],
)
def test_products_of_activations_follow_numpy(left, right):
    def make(b):
        return b.MatMul(b.input(F32, left), b.input(F32, right)), anchor(b)

    like_default(make, [None])


def test_a_gemm_of_activations_and_a_constant_on_the_left():
    def make(b):
        x, y = b.input(F32, (6, 4)), b.input(F32, (5, 6))
        gemm = b.Gemm(x, y, b.random(F32, [5]), transA=1, transB=1, alpha=0.5, beta=2.0)
        return gemm, b.q(b.MatMul(b.weights((3, 6)), b.qdq(x)))

    assert on_gpu(make).kernels.count("product") == 2


def test_two_activations_with_a_scale_for_each_column_stay():
    def make(b):
        right = b.dq(b.input(I8, (6, 3)), np.full(3, 0.1, F32), np.zeros(3, I8))
        return b.q(b.MatMul(b.dq(b.input(U8, (4, 6))), right))

    assert "is not dequantized from" in reasons(make)["MatMul"]

"""Fused transformer operators as cases, with the names that published specs give their tensors."""

import pytest

from onnxopt.workloads.building.chains import build_chain
from onnxopt.workloads.building.cutting import cut_down
from tests.workloads.specs import check, read


def case(op, inputs, outputs=None, dtype="float32", **attrs):
    def tensors(shapes):
        is_int = lambda name: any(word in name for word in ("Ids", "maskT", "Index"))  # noqa: E731
        return {
            n: {"shape": s, "dtype": "int32" if is_int(n) else dtype} for n, s in shapes.items()
        }

    described = {"inputs": tensors(inputs), "outputs": outputs and tensors(outputs)}
    return {"name": op, "op": op, "attrs": attrs, **described}


def embedding(batch=2, tokens=5, hidden=8, outputs=("outputT", "maskIndexT", "embeddingSumT")):
    ids = dict.fromkeys(["inputIdsT", "segmentIdsT", "maskT"], (batch, tokens))
    tables = {"word": 30, "position": tokens, "segment": 2}
    weights = {f"{name}EmbeddingT": [rows, hidden] for name, rows in tables.items()}
    shapes = {name: [batch] if "Index" in name else [batch, tokens, hidden] for name in outputs}
    norm = {"gammaT": [hidden], "betaT": [hidden]}
    return case("EmbedLayerNormalization", ids | weights | norm, shapes)


def skip_norm(shape=(3, 8), outputs=("outputT", "residualT"), **settings):
    inputs = {"inputT": shape, "skipT": shape, "gammaT": shape[-1:], "biasT": shape[-1:]}
    return case("SkipLayerNormalization", inputs, dict.fromkeys(outputs, shape), **settings)


def multi_head(batch=2, queries=3, keys=5, hidden=16, **more):
    inputs = {"queryT": [batch, queries, hidden], "biasT": [3 * hidden]}
    inputs |= dict.fromkeys(["keyT", "valueT"], (batch, keys, hidden))
    return case("MultiHeadAttention", inputs | more, {"outputT": inputs["queryT"]}, num_heads=2)


def attention(shape=(1, 2, 5, 8), **settings):
    return case("Attention", dict.fromkeys("qkv", shape), {"y": shape}, **settings)


@pytest.mark.parametrize(
    ("entry", "kernel"),
    [
        (embedding(), "norm"),
        (embedding(outputs=["outputT"]), "norm"),
        (skip_norm(), "norm"),
        (skip_norm((2, 3, 8), ["outputT"], dtype="float16"), "norm"),
        (multi_head(), "flash_decoding"),
        (multi_head(queries=40, attentionBiasT=[1, 2, 40, 5]), "attention"),
        (attention(is_causal=1), "attention"),
        (attention(dtype="float16"), "attention"),
    ],
    ids=lambda value: value if isinstance(value, str) else value["name"],
)
def test_a_float_operator_runs_alone_on_our_kernel(entry, kernel):
    result = check(entry)
    assert (result.verdict, result.detail, result.mismatches) == ("pass", "", 0)
    assert kernel in result.kernels


def test_activations_are_fed_and_attention_counts_both_matmuls():
    graph = build_chain(read(multi_head())[0].work)
    assert (list(graph.inputs), list(graph.constants)) == (["query", "key", "value"], ["bias"])
    assert graph.operations == 2 * 2 * (2 * 3 * 5 * 16)


@pytest.mark.parametrize(
    ("entry", "shapes"),
    [
        (embedding(32, 512, 512), {"input_ids": (2, 64), "position_embedding": (512, 512)}),
        (skip_norm((4096, 4096)), {"input": (16, 4096), "skip": (16, 4096), "gamma": (4096,)}),
        (
            multi_head(1, 1024, 1024, 1024, attentionBiasT=[1, 2, 1024, 1024]),
            {"key": (1, 64, 1024), "attention_bias": (1, 2, 64, 64), "bias": (3072,)},
        ),
        (attention((64, 64, 64, 64)), {"Q": (2, 64, 16, 64), "V": (2, 64, 16, 64)}),
    ],
)
def test_only_the_batch_and_the_tokens_are_cut(entry, shapes):
    (call,) = cut_down(read(entry)[0].work)
    assert {name: call.inputs[name].shape for name in shapes} == shapes

"""A decoder's inputs fit its KV cache with no flags: seeded data, shape hints and `inspect`."""

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.errors import InvalidInputError
from onnxopt.html_report.network_page import network_page
from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.model_files import Model
from onnxopt.pipeline.analysis import analyze
from onnxopt.pipeline.shape_hints import symbol_values
from onnxopt.samples.generated import make_inputs
from onnxopt.samples.kv_cache import find_kv_cache
from onnxopt.validation.reference.graph import Original
from tests import dynamic_layers
from tests import kv_cache_layers as layers
from tests.fused_attention_layers import F32, floats
from tests.mock_driver import mock_cuda
from tests.passes.checks import build, run_stock
from tests.small_decoder import HEADS, POSITIONS, SIZE, Decoder, FusedDecoder

KEY = "past_key_values.0.key"
AXES = ("batch", "new", "total", "past", "frames")
NAMES = {
    "named": {},
    "unnamed": dict.fromkeys(AXES),
    "one name for every length": dict.fromkeys(AXES[1:], "sequence"),
}


def lengths(feeds):
    """Return the cached, the new and the masked tokens."""
    return feeds[KEY].shape[2], feeds["input_ids"].shape[1], feeds["attention_mask"].shape[1]


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize(
    ("new", "expected"), [(1, (19, 1, 20)), (5, (15, 5, 20)), (99, (0, 20, 20))]
)
def test_seeded_data_is_one_step(names, new, expected):
    model = Decoder(groups=2, crosses=True, names=NAMES[names]).finished()
    feeds = make_inputs(Model(model), extent=20, new_tokens=new, edge_cases=True)
    assert lengths(feeds) == expected
    assert feeds["position_ids"].tolist() == [list(range(expected[0], 20))] * 2
    assert np.isfinite(run_stock(model, feeds)[0]).all()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({KEY: (3, HEADS, 130, SIZE)}, (130, 1, 131)),
        ({KEY: (3, HEADS, 0, SIZE), "input_ids": (3, 4)}, (0, 4, 4)),
        ({KEY: (3, HEADS, 7, SIZE), "attention_mask": (3, 10)}, (7, 3, 10)),
        ({"attention_mask": (3, 10)}, (9, 1, 10)),
        ({"input_ids": (3, 300)}, (0, 300, 300)),
    ],
)
def test_the_other_shapes_follow_from_those_given(given, expected):
    model = Decoder(groups=HEADS).finished()
    feeds = make_inputs(Model(model), shape=given)
    assert lengths(feeds) == expected
    assert {len(x) for x in feeds.values()} == {3}
    assert onnxopt.inspect(model, shape=given).shapes == {k: x.shape for k, x in feeds.items()}


def test_only_the_cache_may_be_given_as_empty():
    with pytest.raises(InvalidInputError, match="must be positive"):
        onnxopt.inspect(Decoder().finished(), shape={"input_ids": (1, 0)})


def test_positions_stay_within_their_table():
    feeds = make_inputs(Model(Decoder().finished()), extent=POSITIONS + 24)
    assert feeds["position_ids"].max() < POSITIONS


def test_a_model_for_one_new_token_gets_one():
    feeds = make_inputs(Model(Decoder(names={"new": 1}).finished()), extent=20, new_tokens=5)
    assert lengths(feeds) == (19, 1, 20)


def masks_named(model):
    """Exporters name a mask so, and these tests' builder does not."""
    for value in model.graph.input:
        if value.type.tensor_type.shape.dim[-1].dim_param == "total":
            for node in model.graph.node:
                node.input[:] = [x + "_mask" * (x == value.name) for x in node.input]
            value.name += "_mask"
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda b: layers.onnx_attention(b, 7, 1, mask=True),
        lambda b: layers.quantized_attention(b, 7, 1),
        lambda b: layers.multi_head_attention(b, 7, 1, bias=True),
        lambda b: layers.group_query_attention(b, 7, 1, pairs=8),
        lambda b: layers.fixed_cache(b, 7, 1),
    ],
)
@pytest.mark.parametrize("new", [1, 20])
def test_a_fused_operator_takes_seeded_data(make, new):
    model = masks_named(build(make, opset=24)[0])
    y, present, *_ = run_stock(model, make_inputs(Model(model), extent=20, new_tokens=new))
    assert (y.shape[-2], present.shape[-2]) == (new, 20)


def weighing(b, values):
    scores = b.MatMul(floats(b, 1, 1, 8), b.Transpose(values, perm=[0, 2, 1]))
    return b.MatMul(b.Softmax(scores), values)


def after(b, first):
    return b.Concat(first, floats(b, 1, 1, 8), axis=1)


NO_CACHE = {
    "a memory that is not returned": lambda b: weighing(b, after(b, floats(b, 1, 5, 8))),
    "a learned prefix": lambda b: [weighing(b, x := after(b, b.random(F32, (1, 5, 8)))), x],
    "computed tokens": lambda b: [weighing(b, x := after(b, b.Relu(floats(b, 1, 5, 8)))), x],
    "a state that no attention weighs": lambda b: [b.Relu(x := after(b, floats(b, 1, 5, 8))), x],
}


@pytest.mark.parametrize("name", NO_CACHE)
def test_what_only_resembles_a_cache(name):
    assert find_kv_cache(GraphIndex(Model(build(NO_CACHE[name])[0]))) is None


def streaming(b):
    """As in Zipformer: frames pass a convolution, and the batch is the cache's second axis."""
    frames = floats(b, 2, 8, 9, declared=["batch", 8, "frames"])
    state = b.Concat(floats(b, 2, 8, 2, declared=["batch", 8, 2]), frames, axis=2)
    tokens = b.Transpose(dynamic_layers.conv(b, state, (8, 8, 7), strides=[2]), perm=[2, 0, 1])
    memory = b.Concat(floats(b, 5, 2, 8, declared=[5, "batch", 8]), tokens, axis=0)
    values = b.Transpose(memory, perm=[1, 0, 2])
    scores = b.MatMul(b.Transpose(tokens, perm=[1, 0, 2]), b.Transpose(memory, perm=[1, 2, 0]))
    kept = b.Slice(memory, [-5], [2**31], [0]), b.Slice(state, [-2], [2**31], [2])
    return b.MatMul(b.Softmax(b.Mul(scores, 0.01)), values), *kept


def test_a_streaming_model_keeps_its_frames_and_its_batch():
    model, _ = build(streaming)
    feeds = make_inputs(Model(model), batch=3)
    assert [x.shape for x in feeds.values()] == [(3, 8, 64), (3, 8, 2), (5, 3, 8)]
    report = onnxopt.inspect(model)
    assert (report.full_gpu, report.kv_cache.tokens) == (True, 5)
    assert onnxopt.validate(model, onnxopt.optimize(model, arch=()), inputs=feeds).passed


def test_a_static_cache_sets_the_length_of_the_mask():
    assert lengths(make_inputs(Model(Decoder(names={"past": 9}).finished()))) == (9, 1, 10)


def test_kernels_are_chosen_for_a_step_and_for_a_prompt():
    hints = symbol_values(analyze(Model(Decoder().finished())), None)
    assert [hint["new[1]"] for hint in hints] == [1, 1, 223]


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"groups": 2, "crosses": True}, marks=pytest.mark.slow)],
    ids=["GPT-2", "Llama"],
)
def test_validate_tries_one_new_token_several_and_an_empty_cache(options, monkeypatch):
    seen, run = [], Original.__init__
    monkeypatch.setattr(Original, "__init__", lambda *a: seen.append(lengths(a[2])) or run(*a))
    model = Decoder(**options).finished()
    fast = onnxopt.optimize(model, arch=())
    assert onnxopt.inspect(fast).full_gpu
    report = onnxopt.validate(model, fast)
    assert report.passed, report.failures
    assert (report.batches, seen) == (3, [(63, 1, 64), (126, 5, 131), (0, 19, 19)])


@pytest.mark.slow
def test_group_query_attention_gets_several_new_tokens_in_a_batch_of_one():
    model = FusedDecoder(layers=2).finished()
    fast = onnxopt.optimize(model, arch=())
    assert onnxopt.inspect(fast).full_gpu
    report = onnxopt.validate(model, fast)
    assert report.passed, report.failures
    assert (report.batches, report.edge_case_shapes["input_ids"]) == (3, (1, 5))


@pytest.mark.slow
def test_the_commands_need_no_flags(tmp_path):
    model, fast = tmp_path / "model.onnx", tmp_path / "fast.onnx"
    onnx.save(Decoder(layers=2).finished(), model)
    for program, *arguments, expected in [
        ("optimize-model", model, "-o", fast, "I/O binding"),
        ("onnxopt", "validate", model, fast, "and 2 more with edge cases, then an empty KV cache"),
        ("onnxopt", "bench", model, fast, "--seconds", "0", "input_ids=1x1, attention_mask=1x224"),
    ]:
        done = mock_cuda.command(program, *arguments, timeout=900)
        assert done.returncode == 0, done.stderr
        assert expected in " ".join(done.stdout.split()), done.stdout


def test_an_empty_cache_may_have_any_batch():
    """ORT's Concat skips it, and some programs rely on that."""
    model = Decoder().finished()
    feeds = make_inputs(Model(model), batch=3, extent=4, new_tokens=4)
    feeds |= {name: x[:1] for name, x in feeds.items() if name.startswith("past")}
    report = onnxopt.validate(model, onnxopt.optimize(model, arch=()), inputs=[feeds])
    assert report.passed, report.failures


def test_inspect_says_what_numpy_feeds_would_copy():
    model = Decoder(layers=2, crosses=True).finished()
    report = onnxopt.inspect(model, shape={"attention_mask": (1, 101)})
    per_token = 2 * 2 * HEADS * SIZE * 4
    assert report.kv_cache.tokens == 100
    assert report.kv_cache.bytes_in == (100 + 224) * per_token  # the encoder's keys come too
    assert report.kv_cache.bytes_out == 101 * per_token
    assert (report.outlook, report.full_gpu) == ("may help", True)
    assert "if the KV cache stays on the GPU" in report.verdict
    assert "I/O binding" in network_page(report)


def test_a_float_decoder_is_told_to_quantize():
    report = onnxopt.inspect(Decoder(quantized=False).finished())
    assert (report.outlook, report.kv_cache) == ("float model", None)
    assert "onnxopt quantize" in report.advice[0]

"""Recurrent layers, decoders and scatters as cases. Their generated data must be valid."""

import numpy as np
import pytest

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building.chains import build_chain
from onnxopt.workloads.building.cutting import cut_down
from onnxopt.workloads.reading.specs import read_specs, select, shipped_specs
from onnxopt.workloads.running.subjects import make_subject
from tests.workloads.specs import changed, check_case, read


def case(op, attrs=None, **shapes):
    inputs = {name: {"shape": shape} for name, shape in shapes.items()}
    return {"name": op, "op": op, "inputs": inputs, "attrs": attrs}


def lstm(steps=6, batch=40, hidden=8, **attrs):
    weights = {"W": [1, 4 * hidden, 300], "R": [1, 4 * hidden, hidden]}
    more = {"sequence_lens": [batch], "initial_h": [1, batch, hidden]}
    return case("LSTM", attrs, X=[steps, batch, 300], **weights, **more)


def quantized_lstm(dtype):
    quantization = {f"{w}_{part}": [1] for w in "WR" for part in ("scale", "zero_point")}
    entry = case(
        "DynamicQuantizeLSTM", X=[6, 40, 300], W=[1, 300, 32], R=[1, 8, 32], **quantization
    )
    return changed(entry, "inputs.W.dtype", dtype)


def ort_attention(mask):
    shapes = {"input": [40, 2, 8], "weights": [8, 24], "bias": [24], "past": [2, 40, 2, 3, 4]}
    return case("com.microsoft.Attention", {"num_heads": 2}, mask_index=mask, **shapes)


def group_query(**attrs):
    tokens = {"query": [2, 1, 32], "key": [2, 1, 16], "value": [2, 1, 16]}
    cache = dict.fromkeys(["past_key", "past_value"], (2, 1, 9, 16))
    lengths = {"seqlens_k": [2]} | ({} if attrs else {"total_sequence_length": []})
    heads = {"num_heads": 2, "kv_num_heads": 1}
    return case("GroupQueryAttention", heads | attrs, **tokens, **cache, **lengths)


def scatter(count=60, **attrs):
    return case("ScatterND", attrs, data=[3, 20, 4], indices=[count, 2], updates=[count, 4])


TABLES = {"cos_cache": [9, 2], "sin_cache": [9, 2]}


def subject(entry):
    return make_subject(*read(entry), cut=False, device_bytes=None)


@pytest.mark.parametrize(
    ("entry", "name", "low", "high"),
    [
        (lstm(), "sequence_lens", 1, 6),
        (ort_attention([40]), "mask_index", 1, 5),
        (ort_attention([80]), "mask_index", 0, 5),
        (ort_attention([40, 5]), "mask_index", 0, 1),
        (group_query(), "seqlens_k", 9, 9),
        (group_query(total_sequence_length=6), "seqlens_k", 5, 5),
        (
            case(
                "Attention",
                Q=[40, 1, 2, 4],
                K=[40, 1, 5, 4],
                V=[40, 1, 5, 4],
                nonpad_kv_seqlen=[40],
            ),
            *("nonpad_kv_seqlen", 2, 5),
        ),
        (
            case(
                "TensorScatter", past_cache=[40, 1, 5, 4], update=[40, 1, 2, 4], write_indices=[40]
            ),
            *("write_indices", 0, 3),
        ),
        (
            case("RotaryEmbedding", X=[9, 1, 9, 4], position_ids=[9, 9], **TABLES),
            "position_ids",
            0,
            8,
        ),
        (
            case("com.microsoft.RotaryEmbedding", input=[2, 9, 4], position_ids=[1], **TABLES),
            *("position_ids", 0, 0),
        ),
        (case("GatherND", {"batch_dims": 1}, data=[50, 3], indices=[50, 1]), "indices", 0, 2),
        (case("GridSample", X=[1, 1, 4, 4], grid=[1, 30, 30, 2]), "grid", -1.1, 1.1),
    ],
    ids=lambda value: value["op"] if isinstance(value, dict) else None,
)
def test_lengths_and_positions_are_fed_and_span_what_ort_takes(entry, name, low, high):
    made = subject(entry)
    assert (made.feeds[name].min(), made.feeds[name].max()) == pytest.approx((low, high), abs=0.01)
    results = made.stock_values(list(made.output_names.values()))
    assert [y.shape for y in results] == [y.shape for y in made.graph.outputs.values()]
    assert all(np.isfinite(y).all() for y in results)


def test_a_scatter_writes_no_place_twice_while_there_is_another():
    assert len(np.unique(subject(scatter()).feeds["indices"], axis=0)) == 3 * 20
    assert subject(scatter(600)).feeds["indices"].max(axis=0).tolist() == [2, 19]


@pytest.mark.parametrize("entry", [lstm(), quantized_lstm("int8"), quantized_lstm("uint8")])
def test_generated_weights_do_not_saturate_the_gates(entry):
    made = subject(entry)
    (y,) = made.stock_values(list(made.output_names.values()))
    assert 0.1 < np.median(np.abs(y[0])) < 0.3  # saturated gates would give 0 or tanh(1)


def test_a_past_brings_its_present_and_only_declared_states_are_outputs():
    def shapes(entry):
        return [y.shape for y in build_chain(read(entry)[0].work).outputs.values()]

    assert shapes(ort_attention([40])) == [(40, 2, 8), (2, 40, 2, 5, 4)]
    last = {"Y_c": {"dtype": "float32", "shape": [1, 40, 8]}}
    assert shapes(lstm() | {"outputs": last}) == [(6, 1, 40, 8), (1, 40, 8)]


def test_a_case_may_feed_a_constant_or_fix_an_input():
    entry = changed(case("DequantizeLinear", x=[4], x_scale=[]), "inputs.x_scale.fed", True)
    assert list(subject(entry).feeds) == ["x", "x_scale"]
    assert list(subject(changed(case("Add", A=[4], B=[4]), "inputs.B.fed", False)).feeds) == ["A"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            lstm(direction="bidirectional"),
            "inputs.W.shape: expected [2, 32, 300], got [1, 32, 300]",
        ),
        (lstm(direction="revers"), "did you mean 'reverse'"),
        (lstm(hidden_size=9), "inputs.W.shape: expected [1, 36, 300]"),
        (changed(lstm(), "inputs.X.shape", [6, 300]), "expected X and R of rank 3"),
        (changed(scatter(), "inputs.updates.shape", [60]), "updates.shape: expected [60, 4]"),
        (changed(scatter(), "inputs.indices.shape", [60, 4]), "a last size of 1 to 3"),
        (case("ScatterElements", data=[9], indices=[4], updates=[]), "updates.shape: expected [4]"),
        (changed(ort_attention([40]), "inputs.bias", None), "Attention needs 'bias'"),
    ],
)
def test_a_shape_that_does_not_fit_is_named(entry, message):
    with pytest.raises(InvalidInputError) as raised:
        read(entry)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("entry", "shapes"),
    [
        (lstm(4000, 64), {"X": (63, 2, 300), "initial_h": (1, 2, 8), "sequence_lens": (2,)}),
        (changed(lstm(4000, 64), "inputs.sequence_lens.max", 4000), {"X": (4000, 2, 300)}),
        (scatter(10**6), {"data": (3, 20, 4), "indices": (15625, 2), "updates": (15625, 4)}),
        (
            case("STFT", {"frame_step": 160}, signal=[1, 10**6, 1], window=[400]),
            {"signal": (1, 15625, 1), "window": (400,)},
        ),
    ],
)
def test_a_cut_keeps_weights_windows_and_data_whole(entry, shapes):
    (call,) = cut_down(read(entry)[0].work)
    assert {name: call.inputs[name].shape for name in shapes} == shapes


@pytest.fixture(scope="module")
def smoke_cases():
    names = ("recurrent", "decoders", "speech")
    paths = [path for path in shipped_specs() if path.name.startswith(names)]
    return select(read_specs(paths).cases, presets=["smoke"])


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("dynamic_lstm*", "recurrent"),
        ("gru*", "recurrent"),
        ("attention*", "flash_decoding"),
        ("rotary*", "elementwise"),
        ("one_row*", "gemv"),
        ("stft*", "float_conv"),
        ("grid_sample*", "elementwise"),
        ("scatter*", "scatter_index"),
        ("einsum*", "product"),
        ("dequantize*", "elementwise"),
    ],
)
def test_a_shipped_case_passes_on_its_kernel(smoke_cases, name, kernel):
    result = check_case(*select(smoke_cases, names=[name]))
    assert (result.verdict, result.detail, result.warnings) == ("pass", "", ())
    assert kernel in result.kernels and result.elements

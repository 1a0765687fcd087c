"""LSTM, GRU, RNN and DynamicQuantizeLSTM mean what ORT's CPU kernels compute."""

import numpy as np
import pytest

import onnxopt
from onnxopt.errors import InvalidInputError
from tests.passes.checks import build, on_gpu, reasons, run_stock, validated
from tests.recurrent_layers import GATES, QUANTIZED, layer, make_quantized, recurrent

F32 = np.float32
BOTH = {"direction": "bidirectional"}
RAGGED = {"batch": 4, "lengths": [3, 0, 4, 1], "states": True, "dynamic": True}


def like_ort(kind, **options):
    """A few steps are too few for rounding to grow, so the whole result is held to ORT too."""
    outcome = on_gpu(layer(kind, **options))
    assert outcome.kernels.count("recurrence") == 1
    limit = 2e-3 if options.get("dtype") == np.float16 else 2e-6
    assert all(y.relative_difference < limit for y in outcome.validation.outputs)
    assert outcome.is_identical or kind != QUANTIZED
    return outcome


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize(
    "options",
    [
        {"bias": False, "hidden": 1, "width": 1},
        {"direction": "reverse", "hidden": 37, "clip": 0.4},
        {**BOTH, **RAGGED},
        {"direction": "reverse", "outputs": [1], **RAGGED},
    ],
    ids=["tiny", "reverse and clipped", "lengths and states", "only the final state"],
)
def test_every_cell(kind, options):
    like_ort(kind, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"peepholes": True, "input_forget": 1}),
        ("LSTM", {"peepholes": True, "outputs": [2]}),
        ("LSTM", {"dtype": np.float16, **RAGGED}),
        ("GRU", {"linear_before_reset": 1, **RAGGED}),
        ("GRU", {"linear_before_reset": 1, "dtype": np.float16, "bias": False}),
        ("GRU", {"activations": ["HardSigmoid", "Relu"] * 2}),
        ("RNN", {"activations": ["Relu"] * 2}),
        (QUANTIZED, {"peepholes": True, "weight_type": np.uint8}),
        (QUANTIZED, {"per_channel": True, "input_forget": 1}),
        (QUANTIZED, {"per_channel": True, "weight_type": np.uint8, "outputs": [0, 2]}),
        (QUANTIZED, {"gain": 60, "steps": 12}),  # far into saturation
    ],
)
def test_attributes_and_types(kind, options):
    like_ort(kind, **BOTH, **options)


@pytest.mark.parametrize("kind", ["LSTM", QUANTIZED])
def test_activations_take_the_next_alpha_and_beta(kind):
    activations = ["HardSigmoid", "LeakyRelu", "Affine"]
    like_ort(
        kind, activations=activations, activation_alpha=[0.3, -0.2, 0.7], activation_beta=[0.4]
    )


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 3, "dynamic": True},
        pytest.param({"batch": 5, "dynamic": True}, marks=pytest.mark.slow),
        {**RAGGED, **BOTH},
        pytest.param({**RAGGED, "lengths": [1, 2, 4, 1], "outputs": [1]}, marks=pytest.mark.slow),
    ],
    ids=["together", "apart", "an ended sequence counts as zeros", "or as its last state"],
)
def test_ort_quantizes_a_small_batch_of_a_wide_layer_together(options):
    like_ort(QUANTIZED, hidden=257, steps=4, **options)


def test_the_input_range_ends_with_the_longest_sequence():
    model, feeds = build(layer(QUANTIZED, lengths=[3, 1], **BOTH))
    feeds["x0"][3:] *= 100  # outside the range
    feeds["x0"][2, 1] *= 5  # padding, but inside it
    assert validated(model, feeds).is_identical


@pytest.mark.parametrize("kind", ["LSTM", "GRU", QUANTIZED])
def test_streaming_in_chunks(kind):
    model, feeds = build(
        layer(kind, steps=6, batch=1, states=True, dynamic=True, weight_type=np.uint8)
    )
    fast, count = onnxopt.optimize(model, arch=()), 2 if kind.endswith("LSTM") else 1
    ours, theirs = dict(feeds), dict(feeds)
    for chunk in np.split(feeds["x0"], [1, 4]):
        found = onnxopt.interpret(fast, ours | {"x0": chunk})
        expected = run_stock(model, theirs | {"x0": chunk})
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=0, atol=0 if kind == QUANTIZED else 2e-6)
        for state in range(1, count + 1):
            ours[f"x{state}"], theirs[f"x{state}"] = found[state], expected[state]


@pytest.mark.parametrize("kind", ["GRU", QUANTIZED])
def test_empty_inputs_and_lengths_out_of_range(kind):
    model, feeds = build(layer(kind, lengths=[5, 2], dynamic=True, **BOTH))
    fast = onnxopt.optimize(model, arch=())

    def run(steps, lengths):
        x = np.ones((steps, len(lengths), 9), F32)
        return onnxopt.interpret(fast, feeds | {"x0": x, "x1": np.int32(lengths)})

    y, state, *_ = run(0, [0, 0])
    assert (y.shape, state.shape, state.any()) == ((0, 2, 2, 12), (2, 2, 12), False)
    assert run(3, [])[0].shape == (3, 2, 0, 12)
    assert not any(y.any() for y in run(3, [0, 0])[:2])
    for lengths in ([6, 2], [3, -1]):
        with pytest.raises(InvalidInputError, match="a sequence length is negative, or longer"):
            run(5, lengths)


def test_validate_outlives_an_empty_batch_on_which_ort_aborts():
    model, feeds = build(layer("LSTM", dynamic=True))
    fast = onnxopt.optimize(model, arch=())
    with pytest.raises(InvalidInputError, match="ONNX Runtime crashes on it"):
        onnxopt.validate(model, fast, inputs=[feeds | {"x0": np.ones((3, 0, 9), F32)}])


@pytest.mark.parametrize("kind", ["LSTM", "RNN", QUANTIZED])
@pytest.mark.parametrize("bias", [True, False])
def test_a_nan_in_the_input(kind, bias):
    model, feeds = build(layer(kind, bias=bias))
    feeds["x0"][2, 1, 4] = np.nan
    assert validated(model, feeds).report.full_gpu


def stacked(kind, b):
    """Two bidirectional layers and a head, as PyTorch writes them."""
    x = b.input(F32, (2, 6, 10), declared=("n", "t", 10))
    x = b.Transpose(b.Tanh(x), perm=[1, 0, 2])
    batch = b.Slice(b.Shape(x), [1], [2])
    zeros = b.ConstantOfShape(b.Concat([4], batch, [10], axis=0))
    for first, width in ((0, 10), (2, 20)):
        state = b.Slice(zeros, [first], [first + 2], [0])
        y = recurrent(b, kind, x, width, 10, states=[state] * (1 + kind.endswith("LSTM")), **BOTH)
        x = b.Reshape(b.Transpose(y[0], perm=[0, 2, 1, 3]), [0, 0, -1])
    levels, _, zero_point = b.DynamicQuantizeLinear(x, outputs=3)
    return b.MatMulInteger(levels, b.random(np.uint8, (20, 7)), zero_point)


@pytest.mark.parametrize(
    ("kind", "each_layer"),
    [
        (QUANTIZED, ["elementwise", "matmul", "recurrence"]),
        ("GRU", ["float matmul", "recurrence"]),
    ],
)
def test_stacked_layers_need_no_copy_and_no_launch_for_a_range(kind, each_layer):
    outcome = on_gpu(lambda b: stacked(kind, b))
    assert outcome.kernels == ["elementwise", *each_layer * 2, "elementwise", "matmul"]


def test_a_streaming_step_takes_no_launch_to_copy_its_states():
    outcome = like_ort(QUANTIZED, steps=1, batch=1, states=True)
    assert outcome.kernels == ["range", "elementwise", "matmul", "recurrence"]


def test_activations_of_the_final_states():
    def make(b):
        y, hidden, memory = layer(QUANTIZED, **BOTH, **RAGGED)(b)
        return [y, b.Tanh(b.Concat(hidden, memory, axis=0)), b.Mul(b.Sigmoid(memory), "x2")]

    on_gpu(make)


def test_no_time_step_leaves_a_cell_state_of_zeros():
    outcome = validated(*build(layer(QUANTIZED, steps=0, states=True, dynamic=True)))
    assert "leaves its cell state unwritten" in " ".join(outcome.validation.notes)


def test_ranges_of_the_final_state_and_of_the_sequence():
    def make(b):
        outputs = layer(QUANTIZED, **BOTH, **RAGGED)(b)
        return [b.DynamicQuantizeLinear(y, outputs=3)[0] for y in outputs]

    assert on_gpu(make).is_identical


def test_a_float16_result_that_is_an_output_and_is_read_again():
    def make(b):
        y, state, other = layer("GRU", dtype=np.float16)(b)
        return [y, b.MatMul(y, b.random(np.float16, (12, 5))), b.Add(state, state), other]

    on_gpu(make)


def test_dequantized_weights_and_input():
    def make(b):
        x = b.qdq(b.input(F32, (5, 2, 9)))
        y = b.GRU(x, b.weights((1, 24, 9)), b.weights((1, 24, 8)), hidden_size=8)
        return [b.q(y, 0.01), make_quantized(b)]

    assert "recurrence" in on_gpu(make).kernels


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("LSTM", {"layout": 1, "steps": 2}, "batch-first"),
        ("GRU", {"activations": ["Sigmoid", "Elu"]}, "no GRU cell with the activation Elu"),
        ("RNN", {"activations": ["LeakyRelu"]}, "no RNN cell with the activation LeakyRelu"),
        ("RNN", {"activations": ["Relu", "Tanh"], **BOTH}, "different activations"),
        ("RNN", {"hidden": 3073}, "does not fit in shared memory"),
        ("RNN", {"clip": -1.0}, "clip is not positive"),
    ],
)
def test_refusals(kind, options, reason):
    assert reason in reasons(layer(kind, **options))[kind]


def test_a_constant_input():
    def make(b):
        state = b.input(F32, (1, 2, 5))
        y, *_ = recurrent(b, QUANTIZED, b.random(F32, (3, 2, 4)), 4, 5, states=[state])
        return b.Add(state, y)

    assert reasons(make)[QUANTIZED] == "its input is a constant"


def test_a_float_model_is_left_to_ort():
    def make(b):
        return recurrent(b, "LSTM", b.input(F32, (3, 2, 4)), 4, 5)

    assert reasons(make) == {"LSTM": "its input is not quantized"}

"""The time loop with the threads, passes and clusters that a GPU gets."""

import numpy as np
import pytest

from onnxopt.custom_ops.lowering.tiling.schedules import Schedule, by_rule
from tests.custom_ops.harness import assert_identical, launched, lowered, stock
from tests.passes.checks import build
from tests.recurrent_layers import QUANTIZED, layer

RAGGED = {"steps": 3, "batch": 3, "lengths": [2, 0, 3], "states": True, "dynamic": True}
BOTH = {"direction": "bidirectional"}


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def tile(rows, cluster, split, warps):
    return Schedule("recurrent", rows, cluster, split, warps)


@pytest.mark.parametrize(
    ("kind", "options", "schedule"),
    [
        pytest.param(QUANTIZED, {"hidden": 256, "steps": 2, "batch": 1}, None, id="one SM"),
        pytest.param("GRU", {"hidden": 19, **RAGGED}, tile(2, 2, 4, 1), id="passes in a cluster"),
        slow(QUANTIZED, {"hidden": 260, **RAGGED}, None, id="a joint range"),
        slow(
            QUANTIZED, {"hidden": 260, "steps": 3, "batch": 1, "dynamic": True}, None, id="of one"
        ),
        slow(QUANTIZED, {"hidden": 1030, "per_channel": True, **RAGGED}, None, id="wide"),
        slow(QUANTIZED, {"hidden": 5, "peepholes": True, **RAGGED}, None, id="one warp"),
        slow(QUANTIZED, {"hidden": 70, **RAGGED}, tile(2, 4, 2, 1), id="rows with their own range"),
        slow("LSTM", {"hidden": 256, **RAGGED}, None, id="a cluster's registers"),
        slow("LSTM", {"hidden": 40, "dtype": np.float16, **RAGGED}, None, id="float16"),
        slow(
            "GRU", {"hidden": 128, "linear_before_reset": 1, **RAGGED}, None, id="partly resident"
        ),
        slow("RNN", {"hidden": 33, **RAGGED}, None, id="rnn"),
    ],
)
def test_like_ort(executor, kind, options, schedule):
    model, feeds = build(layer(kind, **BOTH, **options))
    ours, expected = executor.run(model, feeds, schedule=schedule), stock(model, feeds)
    assert "recurrent" in executor.kernel_names
    if kind == QUANTIZED:
        assert_identical(ours, expected)
    for a, b in zip(ours, expected, strict=True):
        limit = 2e-3 if a.dtype == np.float16 else 2e-6
        np.testing.assert_allclose(a, b, rtol=0, atol=limit, strict=True)


@pytest.mark.slow
def test_the_rows_of_a_block_change_no_float(executor):
    model, feeds = build(layer("LSTM", hidden=24, **RAGGED))
    one, four = (executor.run(model, feeds, schedule=tile(rows, 1, 8, 8)) for rows in (1, 4))
    assert_identical(one, four)


@pytest.mark.slow
def test_sigmoid_and_tanh_have_orts_bits_over_their_whole_range(executor):
    """The biases are the gates, from far below the limits to far above, and down to subnormals."""
    model, feeds = build(layer(QUANTIZED, steps=2, batch=1, hidden=256, **BOTH))
    rng, biases = np.random.default_rng(0), model.graph.node[0].input[3]
    (tensor,) = (each for each in model.graph.initializer if each.name == biases)
    values = rng.uniform(-11, 11, tensor.dims) * 10.0 ** -rng.choice([0, 0, 0, 2, 39], tensor.dims)
    tensor.raw_data = values.astype(np.float32).tobytes()
    feeds["x0"][:] = 0
    assert_identical(executor.run(model, feeds), stock(model, feeds))


def test_the_launches_do_not_depend_on_the_length():
    model, _ = build(layer(QUANTIZED, dynamic=True, **BOTH))
    plan = lowered(model, {"x0": [64, 1, 9]}, form=by_rule).plan
    short, long = (launched(plan, [(steps, 1, 9)]) for steps in (1, 5000))
    assert short == long

"""`validate` catches a wrong recurrence, however long the sequence, and passes a right one."""

from dataclasses import replace

import numpy as np
import pytest

import onnxopt
from onnxopt.passes.translation import recurrent
from onnxopt.passes.translation.site import Site
from onnxopt.validation import recurrence
from onnxopt.validation.bounds import recurrent_bounds
from onnxopt.validation.reference import graph
from tests.passes.checks import build, validated
from tests.recurrent_layers import QUANTIZED, layer
from tests.validation.faults import computing

LONG = 200


def model_of(kind, steps=4, **options):
    lengths = [steps, steps - 3]
    return build(
        layer(kind, steps, lengths=lengths, states=True, direction="bidirectional", **options)
    )


def failed_steps(model, feeds):
    report = onnxopt.validate(model, onnxopt.optimize(model, arch=()), inputs=[feeds])
    assert report.passed == (not any(kernel.mismatches for kernel in report.kernels))
    return {kernel.kind for kernel in report.kernels if kernel.mismatches}


def swapped_gates(anchor, inputs):
    order = [1, 0, *range(2, anchor.weights.shape[1])]
    return replace(anchor, weights=anchor.weights[:, order]), inputs


def wrong_direction(anchor, inputs):
    return replace(anchor, backward=(False, False)), inputs


def ignored_hidden_state(anchor, inputs):
    return anchor, [inputs[0], inputs[1].of(np.zeros((), np.float32)), *inputs[2:]]


def ignored_cell_state(anchor, inputs):
    return anchor, [*inputs[:2], inputs[2].of(np.zeros((), np.float32)), inputs[3]]


def ignored_lengths(anchor, inputs):
    return anchor, inputs[:3]


def one_missing_bias(anchor, inputs):
    biases = anchor.cell.biases.copy()
    biases[1, 1, -1, 3] = 0
    return replace(anchor, cell=replace(anchor.cell, biases=biases)), inputs


def weights_of_float16(anchor, inputs):
    return replace(anchor, weights=anchor.weights.astype(np.float16)), inputs


def wrong_zero_point(anchor, inputs):
    return replace(anchor, weight_zero=anchor.weight_zero + 1), inputs


def plant(monkeypatch, fault):
    emit = Site.emit

    def faulty(site, expression, dtype, shape, anchor=None, inputs=(), *rest, **options):
        if isinstance(anchor, recurrent.Recurrence):
            site.depend_on(*inputs)
            anchor, inputs = fault(anchor, inputs)
        return emit(site, expression, dtype, shape, anchor, inputs, *rest, **options)

    monkeypatch.setattr(Site, "emit", faulty)


ANY_CELL = [swapped_gates, wrong_direction, ignored_hidden_state, ignored_lengths, one_missing_bias]
FAULTS = [
    *((kind, fault) for kind in ("LSTM", "GRU", QUANTIZED) for fault in ANY_CELL),
    ("LSTM", ignored_cell_state),
    ("LSTM", weights_of_float16),
    ("GRU", weights_of_float16),
    ("RNN", one_missing_bias),
    (QUANTIZED, ignored_cell_state),
    (QUANTIZED, wrong_zero_point),
]


@pytest.mark.parametrize(
    ("kind", "fault", "steps"),
    [
        *(
            (kind, fault, 4)
            for kind, fault in FAULTS
            if kind == "LSTM" or fault is wrong_zero_point
        ),
        *(pytest.param(*fault, LONG, marks=pytest.mark.slow) for fault in FAULTS),
    ],
)
def test_a_planted_fault(monkeypatch, kind, fault, steps):
    plant(monkeypatch, fault)
    assert failed_steps(*model_of(kind, steps)) == {"recurrence"}


@pytest.mark.parametrize("kind", ["LSTM", QUANTIZED])
@pytest.mark.parametrize("place", [-3, -2], ids=["the last step", "the final state"])
def test_one_element_that_is_a_little_off(monkeypatch, kind, place):
    def nudged(states, **_):
        states[place, 0, 0, 5] += 3e-4
        return states

    computing(monkeypatch, "recurrence", nudged)
    assert "recurrence" in failed_steps(*model_of(kind))


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_the_intervals_hold_ort_and_stay_narrow_over_a_long_sequence(kind):
    model, feeds = model_of(kind, 1000, outputs=[0], gain=3)
    index = graph.GraphIndex(graph.Model(model))
    node = index.nodes[0]
    operands = [feeds[name] if name in feeds else index.array(name) for name in node.input]
    y = graph.Reference(index, feeds, node.output[:1]).values[node.output[0]]
    bounds, *_ = recurrent_bounds.intervals(node, operands, y)
    assert ((bounds.low <= y) & (y <= bounds.high)).all()
    assert bounds.radius.max() < 5e-4


@pytest.mark.slow
def test_a_chaotic_layer_passes_although_it_drifts_far_from_ort():
    outcome = validated(*model_of("RNN", LONG, hidden=64, gain=12))
    assert outcome.validation.outputs[0].relative_difference > 0.1


def test_intervals_that_do_not_hold_ort_excuse_nothing(monkeypatch):
    """The kernel and the rule both take a GRU for the other kind."""
    attribute = recurrent_bounds.attribute

    def misread(node, name, default=None):
        return 0 if name == "linear_before_reset" else attribute(node, name, default)

    def fault(anchor, inputs):
        return replace(anchor, cell=replace(anchor.cell, linear_before_reset=False)), inputs

    plant(monkeypatch, fault)
    monkeypatch.setattr(recurrent_bounds, "attribute", misread)
    assert failed_steps(*model_of("GRU", linear_before_reset=1)) == {"recurrence"}


def test_too_few_threads_are_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(graph.stock, "DEFAULT", graph.stock.Settings(threads=1))
    outcome = validated(*build(layer(QUANTIZED, batch=5, weight_type=np.uint8)))
    assert outcome.is_identical
    assert [cause.setting for cause in outcome.validation.default_causes] == [
        "intra_op_num_threads=5"
    ]


def test_a_batch_with_more_sequences_than_a_session_gets_threads(monkeypatch):
    for module in (graph, recurrence):
        monkeypatch.setattr(module, "MAX_THREADS", 16)
    model, feeds = build(layer(QUANTIZED, batch=21, lengths=[1, 2, 3] * 6 + [2, 4, 0], states=True))
    assert failed_steps(model, feeds) == set()
    plant(monkeypatch, wrong_zero_point)
    assert failed_steps(model, feeds) == {"recurrence"}

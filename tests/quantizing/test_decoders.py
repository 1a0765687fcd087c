"""`quantize` on a float decoder with a KV cache."""

import numpy as np
import pytest

import onnxopt
from onnxopt.models.model_files import Model
from onnxopt.samples.generated import make_inputs
from tests import kv_cache_layers
from tests.passes.checks import build, run_stock
from tests.small_decoder import Decoder

STEPS = [(9, 9), (12, 1), (30, 1), (7, 7), (20, 3), (5, 1)]  # all tokens, and the new ones


def steps_of(model):
    return [
        make_inputs(Model(model), seed=seed, batch=4, extent=total, new_tokens=new)
        for seed, (total, new) in enumerate(STEPS)
    ]


@pytest.mark.parametrize(
    "dynamic", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["static", "dynamic"]
)
def test_the_result_is_one_region_that_hands_its_cache_on_unrounded(dynamic):
    original = Decoder(groups=2, quantized=False).finished()
    model, report = onnxopt.quantize(original, steps_of(original), dynamic=dynamic)
    assert (report.regions, report.fallback_nodes, report.int8_share) == (1, 0, 1)
    assert report.error < 0.06
    feeds = make_inputs(Model(model), seed=9, extent=12, new_tokens=2)
    _, keys, values = run_stock(model, feeds)
    np.testing.assert_array_equal(keys[:, :, :10], feeds["past_key_values.0.key"])
    np.testing.assert_array_equal(values[:, :, :10], feeds["past_key_values.0.value"])
    validation = onnxopt.validate(model, onnxopt.optimize(model, arch=()), inputs=feeds)
    assert validation.passed, validation.failures


def test_new_tokens_that_are_padding_do_not_count():
    original = Decoder(quantized=False).finished()
    feeds = make_inputs(Model(original), batch=2, extent=10, new_tokens=4)
    feeds["attention_mask"][:] = np.arange(10) < [[10], [7]]
    _, report = onnxopt.quantize(original, [feeds], dynamic=True, max_error=1)
    assert report.outputs[0].predictions == 4 + 1


def test_orts_attention_keeps_its_cache():
    original, feeds = build(lambda b: kv_cache_layers.attention(b, 7, 3, unidirectional=1))
    model, report = onnxopt.quantize(original, [feeds], dynamic=True)
    assert "QAttention" in [node.op_type for node in model.graph.node]
    assert (report.regions, report.fallback_nodes) == (1, 0)
    assert report.error < 0.03

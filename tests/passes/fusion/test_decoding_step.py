"""A decoder's layer takes few launches: what it does to its KV cache is one of them."""

import numpy as np
import pytest

import onnxopt
from onnxopt.custom_ops.lowering.tiling.schedules import by_rule
from tests import attention_layers
from tests.builders import GraphBuilder
from tests.custom_ops.cached_layers import llama
from tests.custom_ops.harness import launched, lowered
from tests.passes.checks import validated

LAYER = [
    *("norm", "gemv", "elementwise_group", "flash_decoding", "gemv"),
    *("norm", "gemv", "gemv", "gemv"),
]


def planned(model, feeds):
    """Return the plan for these inputs, and the kernels of its launches."""
    plan = lowered(model, {name: x.shape for name, x in feeds.items()}, form=by_rule).plan
    return plan, launched(plan, [feeds[port.name].shape for port in plan.inputs])


def test_a_llama_layer_is_nine_launches_and_later_layers_add_no_kernel():
    (three, _), (five, kernels) = (planned(*llama(layers=count)) for count in (3, 5))
    assert [kernel.name for kernel in kernels] == LAYER * 5
    assert len(five.kernels) == len(three.kernels)


def test_grouped_heads_are_views_and_share_their_keys():
    _, kernels = planned(*llama(group=3))
    (attention,) = (kernel for kernel in kernels if kernel.name == "flash_decoding")
    assert dict(attention.constants)["GROUP"] == 3


@pytest.mark.parametrize(
    ("new", "past", "batch"),
    [
        (1, 400, 2),
        pytest.param(9, 0, 1, marks=pytest.mark.slow),
        pytest.param(3, 1, 2, marks=pytest.mark.slow),
    ],
)
def test_a_step_is_right(new, past, batch):
    outcome = validated(*llama(new, past, batch))
    assert not outcome.stock and "7 elementwise" in outcome.kernels


@pytest.mark.slow
def test_one_position_may_serve_a_whole_batch():
    model, feeds = llama(batch=2)
    assert not validated(model, {**feeds, "x1": feeds["x1"][:1], "x2": feeds["x2"][:1]}).stock


def test_operators_that_depend_on_each_other_stay_apart():
    b = GraphBuilder()
    past = b.input(np.float32, (2, 5, 8), declared=(2, "past", 8))
    present = b.Concat(past, b.Relu(b.input(np.float32, (2, 1, 8))), axis=1)
    both = b.Concat(b.Abs(present), b.Neg(b.Slice(present, [1], [5], [2])), axis=2)
    model = b.model(present, both, attention_layers.anchor(b))
    outcome = validated(model, b.feeds)
    assert [kind for kind in outcome.kernels if kind != "conv"] == ["2 elementwise"] * 2


def test_a_cache_of_a_fixed_length_is_one_launch_and_may_have_a_graph():
    b = GraphBuilder()
    parts = [[b.input(np.uint8, (2, length, 8)) for length in (5, 1)] for _ in range(2)]
    model = b.model(*(b.Concat(*each, axis=1) for each in parts), attention_layers.anchor(b))
    plan, kernels = planned(model, b.feeds)
    assert sorted(k.name for k in kernels) == ["conv", "elementwise_group"] and not plan.grows


@pytest.mark.parametrize("epilogue_reads_it", [False, True])
def test_a_norm_takes_a_residual_add_that_only_later_kernels_read_too(epilogue_reads_it):
    b = GraphBuilder()
    x, y = (b.input(np.float32, (2, 40), declared=(name, 40)) for name in "ab")
    total = b.Add(b.Sigmoid(x), y)
    normalized = b.LayerNormalization(total, b.random(np.float32, (40,)))
    result = b.Add(normalized, total) if epilogue_reads_it else normalized
    model = b.model(result, total, attention_layers.anchor(b))
    assert ("elementwise" in validated(model, b.feeds).kernels) == epilogue_reads_it


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_a_step_is_right_on_every_generation(arch):
    model, feeds = llama(new=2, past=400)
    fast = onnxopt.optimize(model, arch=arch, shape={name: x.shape for name, x in feeds.items()})
    report = onnxopt.validate(model, fast, inputs=[feeds], executor="simulator")
    assert (report.failures, report.kernels_not_run) == ((), 0)
    assert not any(kernel.different for kernel in report.kernels if kernel.rule == "exact")

"""What a token costs the host, where the KV cache stays on the device. No kernel runs."""

from functools import partial

import numpy as np
import onnxruntime as ort
import pytest

import onnxopt
from tests.builders import GraphBuilder
from tests.custom_ops.cached_layers import llama, projections
from tests.custom_ops.harness import lowered
from tests.custom_ops.provider import networks
from tests.mock_driver import mock_cuda

COUNTERS = ("calls", "launches", "cuMemAlloc_v2", "cuGraphCreate")
MOST_CALLS_BEYOND_LAUNCHES = 7


def generate(session, feeds, tokens):
    """Feed each step's outputs to the next. Return what each added to each counter."""
    names = [value.name for value in session.get_inputs()]
    outputs = [value.name for value in session.get_outputs()]
    given = {name: ort.OrtValue.ortvalue_from_numpy(feeds[name]) for name in names}
    costs = []
    for _ in range(tokens):
        before = [mock_cuda.count(name) for name in COUNTERS]
        binding = session.io_binding()
        for name, value in given.items():
            binding.bind_ortvalue_input(name, value)
        for name in outputs:
            binding.bind_output(name, "cuda")
        session.run_with_iobinding(binding)
        given = dict(zip(names, binding.get_outputs(), strict=True))
        costs.append(np.array([mock_cuda.count(name) for name in COUNTERS]) - before)
    assert given[names[-1]].shape()[1] == tokens
    return dict(zip(COUNTERS, np.transpose(costs), strict=True))


def generations(model, feeds, tokens, count):
    session = onnxopt.session(model)
    return [generate(session, feeds, tokens) for _ in range(count)]


@pytest.fixture(scope="module")
def decoder():
    b = GraphBuilder()
    x = b.input(np.float32, (8, 1, 64))
    pasts = [b.input(np.float32, (8, 0, 64), declared=(8, "past", 64)) for _ in range(2)]
    keys, values = map(partial(b.Concat, axis=1), pasts, projections(b, x, 64, 64, 64))
    model = b.model(b.Sigmoid(x), keys, values)
    return onnxopt.optimize(model, arch="compute_80"), b.feeds


def test_no_length_gets_a_graph_however_often_it_comes(decoder):
    for costs in mock_cuda.run(generations, *decoder, 5, 100, skips_kernels=True):
        assert not costs["cuGraphCreate"].any() and costs["launches"].all()


def test_a_growing_cache_seldom_allocates_and_costs_few_calls(decoder):
    """It grows to 1 MiB, through five of the allocator's size classes."""
    for costs in mock_cuda.run(generations, *decoder, 512, 2, skips_kernels=True):
        allocates = costs["cuMemAlloc_v2"] > 0
        assert allocates.sum() <= 16
        others = (costs["calls"] - costs["launches"])[~allocates]
        assert others[1:].max() <= MOST_CALLS_BEYOND_LAUNCHES  # the first copies from the host


def test_only_a_plan_with_a_cache_grows():
    assert lowered(llama()[0]).plan.grows
    assert not lowered(networks.two_layers()).plan.grows

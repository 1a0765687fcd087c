"""Random quantized graphs keep their meaning."""

import pytest

import onnxopt
from onnxopt.passes.refusal import UNREADABLE
from tests.passes.checks import assert_same_bits, run_stock, validated
from tests.passes.random_graphs import RandomGraph

QUICK, LONG = 50, 1500


def runs(model, feeds):
    try:
        return run_stock(model, feeds, optimize=False)
    except Exception:  # the sizes within some graphs fit only the shape that they were built for
        return None


def check(seed):
    graph = RandomGraph(seed)
    model = graph.finished()
    if not (expected := runs(model, graph.feeds)):
        pytest.skip("ONNX's shape inference is wrong about this graph, so no session opens")
    outcome = validated(model, graph.feeds, arch=None if seed < QUICK else ())
    assert not [node for node in outcome.report.stock if UNREADABLE in node.reason]
    assert onnxopt.optimize(outcome.optimized, arch=()) == onnxopt.optimize(model, arch=())
    assert_same_bits(run_stock(outcome.optimized, graph.feeds, optimize=False), expected)
    if graph.other_feeds and runs(model, graph.other_feeds):
        report = onnxopt.validate(model, outcome.optimized, inputs=graph.other_feeds)
        assert report.passed, report.failures
    return outcome


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(n, marks=pytest.mark.slow) for n in range(QUICK, LONG))]
)
def test_a_random_graph(seed):
    check(seed)


def test_the_random_graphs_reach_our_kernels():
    """A graph that stays on the stock runtime passes the test above, and proves nothing."""
    reports = [onnxopt.inspect(RandomGraph(seed).finished()) for seed in range(QUICK)]
    assert sum(report.launches > 0 for report in reports) >= 0.8 * QUICK

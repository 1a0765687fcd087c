"""Random quantized graphs keep their meaning, and lose no node to the CPU without cause."""

import pytest

import onnxopt
from tests.passes.checks import run_stock, validated
from tests.passes.random_graphs import RandomGraph

QUICK, LONG = 60, 2000


def check(seed):
    graph = RandomGraph(seed)
    model = graph.finished()
    outcome = validated(model, graph.feeds)
    assert onnxopt.optimize(outcome.optimized, arch=()) == outcome.optimized
    try:
        run_stock(model, graph.other_feeds, optimize=False)
    except Exception:  # sizes within the graph fit the first shape alone
        return outcome
    assert onnxopt.validate(model, outcome.optimized, inputs=graph.other_feeds).failures == ()
    return outcome


@pytest.mark.parametrize("seed", range(QUICK))
def test_a_random_graph(seed):
    check(seed)

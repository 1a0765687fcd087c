"""Random quantized graphs keep their meaning, at every shape. `sweep` runs many more."""

from collections import Counter

import pytest

import onnxopt
from tests.passes.checks import assert_same_bits, run_stock, validated
from tests.passes.random_graphs import (
    attention_layers,
    decoder_layers,
    float_layers,
    indexing_layers,
    recurrent_layers,
)
from tests.passes.random_graphs.differential import check, has_enough_identical_runs
from tests.passes.random_graphs.graphs import RandomGraph
from tests.passes.random_graphs.stock_process import default_outputs


def seeds(quick, long):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, long))]


def batches(quick, end):
    """Ranges of seeds. Slow ones are long, so that their share of identical runs is steady."""
    long = (range(start, min(start + 100, end)) for start in range(quick, end, 100))
    return [range(quick), *(pytest.param(seeds, marks=pytest.mark.slow) for seeds in long)]


def checked(batch, first_seed=0):
    tally = Counter()
    for seed in batch:
        check(first_seed + seed, tally)
    return tally


@pytest.mark.parametrize("batch", batches(25, 1025), ids=str)
def test_random_graphs_give_what_a_default_session_does(batch):
    tally = checked(batch)
    # A graph that falls back to ORT agrees with it, and proves nothing.
    assert tally["runs in which our kernels ran"] >= 30
    assert tally["runs with an empty input"]
    assert has_enough_identical_runs(tally, 0), tally


@pytest.mark.parametrize("batch", batches(25, 525), ids=str)
def test_so_do_those_with_float_matmuls_norms_and_output_ops(batch):
    tally = checked(batch, float_layers.FIRST_SEED)
    assert tally["runs in which our kernels ran"] >= 20
    assert has_enough_identical_runs(tally, float_layers.FIRST_SEED), tally


@pytest.mark.parametrize("batch", batches(8, 208), ids=str)
def test_so_do_those_that_gather_and_scatter(batch):
    tally = checked(batch, indexing_layers.FIRST_SEED)
    assert tally["runs in which our kernels ran"] >= len(batch)
    assert has_enough_identical_runs(tally, float_layers.FIRST_SEED), tally


@pytest.mark.parametrize("batch", batches(2, 102), ids=str)
def test_so_do_those_with_recurrent_layers(batch):
    tally = checked(batch, recurrent_layers.FIRST_SEED)
    assert tally["graphs in which a recurrence ran"] >= len(batch) / 4
    assert has_enough_identical_runs(tally, attention_layers.FIRST_SEED), tally


LONG = [pytest.param(range(n, n + 60), marks=pytest.mark.slow) for n in range(0, 240, 60)]


@pytest.mark.parametrize("batch", [range(6, 12), *LONG], ids=str)
def test_so_do_those_with_attention(batch):
    tally = checked(batch, attention_layers.FIRST_SEED)
    assert tally["graphs in which attention's kernel ran"]
    assert has_enough_identical_runs(tally, attention_layers.FIRST_SEED), tally


@pytest.mark.parametrize("batch", [range(4), *LONG[:2]], ids=str)
def test_so_do_those_with_a_kv_cache(batch):
    tally = checked(batch, decoder_layers.FIRST_SEED)
    assert tally["graphs in which attention's kernel ran"]
    assert has_enough_identical_runs(tally, decoder_layers.FIRST_SEED), tally


@pytest.mark.parametrize("seed", seeds(8, 500))
def test_a_random_graph_validates_and_keeps_its_original(seed):
    graph = RandomGraph(seed)
    model = graph.finished()
    if default_outputs(model, graph.feeds) is None:
        pytest.skip("the stock runtime's optimizer or shape inference fails on this graph")
    optimized = validated(model, graph.feeds, arch=None if seed < 50 else ()).optimized
    assert onnxopt.optimize(optimized, arch=()) == onnxopt.optimize(model, arch=())
    expected = run_stock(model, graph.feeds, optimize=False)
    assert_same_bits(run_stock(optimized, graph.feeds, optimize=False), expected)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(1481, id="a repeated quantization is an output"),
        pytest.param(2604, id="a softmax near a tie"),
        pytest.param(2874, id="a part that the stock runtime refuses alone"),
        pytest.param(3622, id="a blocked pool"),
        pytest.param(5027, id="a float bias after a stack of rows"),
        pytest.param(5539, id="a bias with its own scale after a MatMul"),
        pytest.param(6144, id="a float output that is transposed and quantized"),
        pytest.param(7617, id="a layout in a fused graph that cannot run"),
    ],
)
def test_a_graph_that_once_failed(seed):
    tally = Counter()
    check(seed, tally)
    assert tally["runs in which our kernels ran"]

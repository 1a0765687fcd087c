"""A scatter through ONNX Runtime and the provider. Its table must not outlive a run."""

import numpy as np
import pytest

import onnxopt
from tests.custom_ops.samples import SAMPLES
from tests.mock_driver import mock_cuda
from tests.passes.checks import assert_same_bits, run_stock


def run_with_new_indices(model, feeds, fast):
    session, rng = onnxopt.session(fast), np.random.default_rng(0)
    with pytest.raises(Exception, match="an index is out of range"):
        session.run(None, {**feeds, "x1": feeds["x1"] + 40})
    for places in (40, 9, 2):  # a shape that repeats is replayed as a graph
        given = {**feeds, "x1": rng.integers(0, places, feeds["x1"].shape)}
        assert_same_bits(session.run(None, given), run_stock(model, given))


def test_each_run_starts_afresh():
    model, feeds = SAMPLES["scatter_reduce"]()
    mock_cuda.run(run_with_new_indices, model, feeds, onnxopt.optimize(model, arch="sm_90"))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["scatter_index", "scatter_reduce"])
def test_each_run_starts_afresh_on_a_gpu(kernel):
    model, feeds = SAMPLES[kernel]()
    run_with_new_indices(model, feeds, onnxopt.optimize(model))

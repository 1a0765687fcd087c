"""A model of format version 1, which every later release must open. Never write it again.

It is `network()` as onnxopt 0.1 optimized it for sm_90.
"""

from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime as ort
import pytest
from numpy.testing import assert_array_equal

import onnxopt
from onnxopt.custom_ops.interpreter import Interpreter
from tests.builders import GraphBuilder
from tests.provider import standin
from tests.provider.networks import reference

FIXTURE = Path(__file__).with_name("fixtures") / "version1.onnx"


def network():
    """Its values are so small that no CPU saturates, and follow from no random generator."""
    b, zero = GraphBuilder(), np.uint8(120)
    x = b.q(b.input(np.float32, (2, 16, 3, 3), declared=("batch", 16, 3, 3)))
    weights = (np.arange(16 * 16).reshape(16, 16, 1, 1) * 7 % 61 - 30).astype(np.int8)
    return b.model(b.dq(b.QLinearConv(x, 0.05, zero, weights, 0.01, np.int8(0), 0.05, zero)))


X = (np.arange(2 * 16 * 9, dtype=np.float32).reshape(2, 16, 3, 3) * 11 % 97 - 48) / 10


def test_it_is_whole():
    report = onnxopt.inspect(FIXTURE)
    assert (report.optimized, report.full_gpu) == (True, True)
    assert [(r.intact, r.archs) for r in report.regions] == [(True, ("sm_90", "compute_80"))]


def test_the_stock_runtime_runs_it():
    session = ort.InferenceSession(FIXTURE, providers=["CPUExecutionProvider"])
    assert_array_equal(session.run(None, {"x0": X}), reference(network(), X))


def test_it_can_be_optimized_again():
    report = onnxopt.validate(network(), onnxopt.optimize(FIXTURE, arch=()), inputs={"x0": X})
    assert report.passed and report.kernels


@standin.child()
def test_the_provider_loads_and_launches_it():
    with mock.patch.object(Interpreter, "launch"):  # today's source is not what it was made from
        (y,) = onnxopt.session(FIXTURE).run(None, {"x0": X})
    assert y.shape == X.shape
    assert standin.count("launches") == onnxopt.inspect(FIXTURE).launches


@pytest.mark.gpu
def test_a_gpu_runs_it():
    assert_array_equal(onnxopt.session(FIXTURE).run(None, {"x0": X}), reference(network(), X))

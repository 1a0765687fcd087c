import os
import signal

import numpy as np
import onnx
import pytest

from onnxopt.errors import UnavailableError
from onnxopt.models import ort_process
from tests.builders import GraphBuilder

FEEDS = {"x0": np.float32([1, -2])}


def negation():
    b = GraphBuilder()
    return b.model(b.Neg(b.input(np.float32, [2]))).SerializeToString()


def test_a_model_is_described_run_or_refused():
    assert ort_process.describe_outputs(negation()) == [("tensor(float)", [2])]
    assert ort_process.run(negation(), FEEDS)[0].tolist() == [-1, 2]
    with pytest.raises(ort_process.OrtFailure, match="x0"):
        ort_process.run(negation(), {})


@pytest.mark.parametrize(
    ("ending", "error"),
    [(signal.SIGSEGV, ort_process.OrtFailure), (signal.SIGKILL, UnavailableError)],
)
def test_a_crash_is_the_models_fault_and_a_kill_is_not(ending, error):
    process, _ = ort_process._process(os.getpid())
    os.kill(process.call(os.getpid), ending)
    with pytest.raises(error):
        ort_process.run(negation(), FEEDS)
    assert ort_process.describe_outputs(negation())


def test_an_endless_loop_times_out_and_the_next_model_runs():
    endless = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 19]>
        endless (bool go, float x) => (float y) {
            y = Loop("", go, x) <body = step (int64 i, bool c, float a) => (bool d, float b) {
                d = Identity(c)
                b = Neg(a)
            }>
        }
    """)
    feeds = {"go": np.array(True), "x": np.array(1, np.float32)}
    with pytest.raises(TimeoutError):
        ort_process.run(endless.SerializeToString(), feeds, timeout=0.3)
    assert ort_process.run(negation(), FEEDS)[0].tolist() == [-1, 2]

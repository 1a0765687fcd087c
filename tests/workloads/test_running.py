"""Cases through the compiler, the validator and the worker process."""

import os
import signal
import subprocess
import threading

import numpy as np
import pytest

import onnxopt
from onnxopt.custom_ops.devices.cuda_device import gpus
from onnxopt.custom_ops.devices.interpreter import Interpreter
from onnxopt.custom_ops.devices.simulator import Simulator
from onnxopt.errors import InvalidInputError, UnavailableError
from onnxopt.pipeline import analysis
from onnxopt.workloads.building.chains import build_chain
from onnxopt.workloads.case import Case
from onnxopt.workloads.gaps import Gap, read_gaps
from onnxopt.workloads.reading.fields import SHIPPED
from onnxopt.workloads.reading.specs import read_specs, select, shipped_specs
from onnxopt.workloads.results import CaseResult, MetricValue
from onnxopt.workloads.running import pytorch, references
from onnxopt.workloads.running.subjects import make_subject
from tests.workloads.specs import (
    FIXTURES,
    WORKLOADS,
    changed,
    check,
    check_case,
    constant,
    conv_case,
    needs_workloads,
    partly_rewritten_case,
    read,
    read_row,
    relu_case,
    run,
    unsuccessful,
)


def test_a_large_case_is_cut_checked_and_not_timed():
    metrics = [{"type": "gflops", "value": "numel(shapes.y)"}]
    result = check(conv_case((4096, 4, 20, 20), bench={"metrics": metrics}))
    assert (result.verdict, result.mismatches, result.warnings) == ("pass", 0, ())
    assert result.cut == "x 4096x4x20x20 to 16x4x20x20"
    assert result.elements >= 16 * 8 * 18 * 18 and result.kernels
    assert result.metrics == (MetricValue("gflops", 4096 * 8 * 18 * 18, "GFLOP/s", None),)
    assert (result.times, result.roofline_share) == ({}, None)


def test_outputs_that_prove_little_get_a_warning():
    (saturated,) = check(conv_case(y_scale=0.001)).warnings
    (flat,) = check(changed(conv_case(), "inputs.x", constant(128, (1, 4, 6, 6)))).warnings
    assert "saturated" in saturated and "constant" in flat


@pytest.mark.parametrize(
    "arguments",
    [
        "T([], f16), 0",
        "T([0, 3], f16), 2",
        "T([2], i32), T([], f16)",
        "T([50], f32), T([], f64)",
        "T([8, 3, 4], f32), T([3, 1], f16)",
        "T([70, 1], f16, stride=(4, 4)), 1.0",
        "T([3, 9, 10], f16, stride=(1, 30, 3)), T([3, 1, 1], f16)",
        "T([6, 40], f16, stride=(0, 0)), T([6, 40], f16, stride=(1, 0))",
        "T([6, 40], f16, stride=(200, 1)), T([6, 1], f16)",
    ],
)
def test_a_division_of_any_form_is_one_kernel(arguments):
    result = check_case(Case("s", "a", (read_row("aten.div.Tensor", f"(({arguments}), {{}})"),)))
    assert (result.verdict, result.detail, result.mismatches) == ("pass", "", 0)
    assert result.kernels == (("elementwise",) if result.elements else ())


def test_a_chain_is_one_kernel():
    (case,) = select(read_specs([SHIPPED / "chains.spec.json"]).cases, names=["scaled*_2x96*"])
    result = check_case(case)
    assert (result.verdict, result.kernels) == ("pass", ("elementwise",))


def test_a_wrong_kernel_fails_the_case(monkeypatch):
    read_back = Interpreter.read
    monkeypatch.setattr(Interpreter, "read", lambda *arguments: read_back(*arguments) ^ 2)
    result = check(conv_case())
    assert result.verdict == "fail" and result.mismatches
    assert "diverge" in result.detail


def test_the_simulator_runs_compiled_code(monkeypatch):
    assert check(relu_case(), "simulator").verdict == "pass"
    read_back = Simulator.read
    monkeypatch.setattr(Simulator, "read", lambda *arguments: read_back(*arguments) ^ 2)
    assert check(relu_case(), "simulator").verdict == "fail"


def test_the_passes_run_once(monkeypatch):
    runs = []
    monkeypatch.setattr(
        analysis, "partition", lambda *a, run=analysis.partition: runs.append(a) or run(*a)
    )
    assert check(conv_case()).verdict == "pass"
    assert len(runs) == 1


def test_a_fallback_node_fails_the_case():
    result = check(changed(relu_case(), "inputs.X.dtype", "float64"))
    assert result.verdict == "fail"
    assert result.detail.startswith("left on the stock runtime: Relu")


@pytest.mark.skipif(not pytorch.is_installed(), reason="PyTorch is not installed")
def test_pytorch_is_a_second_oracle(monkeypatch):
    entry = {"name": "a", "op": "aten.hardswish", "inputs": {"self": {"shape": [999]}}}
    assert check(entry).pytorch_mismatches == 0
    monkeypatch.setattr(references, "run_on", lambda *_: [np.full(999, -1, np.float32)])
    assert check(entry).detail == "999 elements differ from PyTorch's"


def test_a_model_file_is_a_case():
    entry = {
        "name": "whole",
        "model": "relu.onnx",
        "inputs": {"x": {"dtype": "float32", "shape": [10**6, 4]}},
        "outputs": {"y": {"dtype": "float32", "shape": [10**6, 4]}},
    }
    result = check(entry)
    assert (result.verdict, result.cut) == ("pass", "x 1000000x4 to 131072x4")
    assert result.bytes_moved == 2 * 131072 * 16
    for path, value, message in [
        ("outputs.y.shape", [10**6, 5], "outputs.y: declared as float32"),
        ("inputs.x.shape", [2, 5], r"has shape \[2, 5\], expected \[N, 4\]"),
        ("inputs.x.dtype", "int8", "inputs.x.dtype: expected float32"),
        ("inputs.xx", {"dtype": "int8", "shape": []}, "did you mean 'x'"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            check(changed(entry, path, value))


def test_a_partly_rewritten_model_passes_with_a_warning(tmp_path):
    result = check(partly_rewritten_case(tmp_path))
    assert (result.verdict, result.mismatches, result.inputs) == ("pass", 0, {"x0": (1, 8, 6, 6)})
    assert (
        result.warnings[0].startswith("left on the stock runtime") and "Det" in result.warnings[0]
    )
    assert result.operations >= 2 * 2 * 8 * 8 * 9 * 36


@pytest.mark.parametrize(
    ("entry", "device_bytes", "message"),
    [
        (relu_case(shape=(2**20, 2**20)), None, "GB of memory"),
        (relu_case(shape=(2**10, 2**10)), 2**20, "GB of GPU memory"),
        (conv_case((1, 2**16, 1, 1), (2**16, 2**16, 1, 1)), None, "4.3 GB of weights"),
    ],
)
def test_what_does_not_fit_is_refused(entry, device_bytes, message):
    with pytest.raises(UnavailableError, match=message):
        make_subject(read(entry)[0], cut=False, device_bytes=device_bytes)


def test_a_crash_or_a_time_out_costs_one_case(tmp_path, monkeypatch):
    # Reading a pipe holds the worker: for ever at one, and until it is killed at the other.
    stuck, fatal = tmp_path / "stuck.onnx", tmp_path / "fatal.onnx"
    os.mkfifo(stuck)
    os.mkfifo(fatal)
    workers, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: workers.append(start(*a, **k)) or workers[-1]
    )

    def kill():
        with fatal.open("wb"):
            workers[-1].send_signal(signal.SIGKILL)
            workers[-1].wait()

    threading.Thread(target=kill, daemon=True).start()
    indices = constant(9, [3])
    cases = read(
        {"name": "fatal", "model": str(fatal)},
        {"name": "stuck", "model": str(stuck)},
        relu_case("huge", (2**20, 2**20)),
        {
            "name": "stray",
            "op": "aten.embedding",
            "inputs": {"weight": {"shape": [9, 4]}, "indices": indices},
        },
    )
    crash, timeout, huge, stray = (
        run(cases[:3], timeout=2, full_size=True).results
        + run(cases[3:], executor="interpreter").results
    )
    assert (crash.verdict, "process ended: Killed" in crash.detail) == ("crash", True)
    assert (timeout.verdict, timeout.detail) == ("timeout", "not done after 2 s")
    assert (huge.verdict, stray.verdict) == ("refused", "invalid")
    assert "out of" in stray.detail
    assert all(worker.poll() is not None for worker in workers)


def test_known_gaps_are_strict():
    gap = Gap("*", "*", "fail", "a known fault", "overflow")

    def judged(verdict, detail=""):
        return gap.judge(CaseResult("s", "a", verdict, detail)).verdict

    assert judged("fail", "an overflow") == "xfail"
    assert judged("fail", "something else") == "fail"
    assert judged("pass") == "xpass"


def test_a_gap_needs_its_reason_and_may_hold_on_one_kind_of_machine(tmp_path):
    path = tmp_path / "gaps.json"
    entry = '"name": "a", "expect": "skip", "only": "gpu"'
    path.write_text(f'{{"version": 1, "gaps": [{{{entry}, "reason": "why"}}]}}')
    assert read_gaps(path, on_gpu=True) == [Gap("*", "a", "skip", "why")]
    assert read_gaps(path, on_gpu=False) == []
    path.write_text(f'{{"version": 1, "gaps": [{{{entry}}}]}}')
    with pytest.raises(InvalidInputError, match=r"gaps\[0\]: the key 'reason' is missing"):
        read_gaps(path, on_gpu=True)


def test_the_rows_and_traces_of_the_fixtures_pass():
    cases = read_specs([FIXTURES / "rows.txt", FIXTURES / "trace.txt"]).cases
    assert [(result.verdict, result.detail) for result in map(check_case, cases)] == [
        ("pass", "")
    ] * 7


@needs_workloads
@pytest.mark.slow
def test_the_shared_convolutions_match_at_full_size():
    results = run(read_specs([WORKLOADS / "qlinearconv.json"]).cases, seconds=0.01).results
    assert [(r.verdict, r.mismatches, r.cut) for r in results] == [("pass", 0, "")] * 12


def test_the_version_1_spec_still_passes():
    results = [check_case(case) for case in read_specs([FIXTURES / "version1.spec.json"]).cases]
    assert [result.verdict for result in results] == ["pass"] * 6


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("op", ["aten.embedding", "aten.embedding_bag"])
def test_an_index_out_of_range_is_an_error(op, dtype):
    inputs = {"weight": {"dtype": dtype, "shape": [9, 4]}, "indices": {"shape": [3]}}
    attrs = {"offsets": [0]} if "bag" in op else {}
    (case,) = read({"name": "a", "op": op, "inputs": inputs, "attrs": attrs})
    fast = onnxopt.optimize(build_chain(case.work).model(), arch=())
    assert onnxopt.interpret(fast, {"indices": np.array([0, 8, -9])})[0].any()
    for stray in (9, -10, 2**32, -(2**63)):
        with pytest.raises(InvalidInputError, match="index"):
            onnxopt.interpret(fast, {"indices": np.array([0, stray, 1])})


@pytest.mark.slow
@pytest.mark.parametrize("path", shipped_specs(), ids=lambda path: path.name)
def test_every_shipped_case_passes(path):
    executor = "gpu" if gpus() else "interpreter"  # which spares a thousand compilations
    report = run(read_specs([path]).cases, seconds=0.01, executor=executor)
    assert unsuccessful(report) == {}
    for result in report.results:
        tags, kernels = {*result.tags}, {*result.kernels}
        assert "recurrent" not in tags or result.kernels.count("recurrent") == 1, result.name
        has_layer = kernels & {"conv", "gemv", "depthwise", "direct", "reduce"}
        if not (has_layer or tags & {"dynamic", "recurrent", "kv_cache", "stft", "scatter"}):
            assert len(result.kernels) == 1, result.name

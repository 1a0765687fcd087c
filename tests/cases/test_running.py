"""Cases through the compiler, the validator and the worker process."""

import os
import signal
import subprocess
import threading
from dataclasses import replace

import numpy as np
import pytest

from onnxopt.custom_ops.interpreter import Interpreter
from onnxopt.errors import InvalidInputError, UnavailableError
from onnxopt.workloads.case import Metric
from onnxopt.workloads.gaps import KNOWN_GAPS, Gap, read_gaps
from onnxopt.workloads.reading.specs import read_specs, select, shipped_specs
from onnxopt.workloads.results import CaseResult, Ceilings, MetricValue
from onnxopt.workloads.running import checking, measuring, pytorch
from onnxopt.workloads.running.machine import Machine, measure_machine
from onnxopt.workloads.running.runner import run_cases
from onnxopt.workloads.running.settings import Settings
from onnxopt.workloads.running.subjects import make_subject
from tests.cases.specs import FIXTURES, changed, constant, conv_case, read, relu_case
from tests.provider import standin

NO_GPU = Machine(Interpreter.name)


def check(entry):
    (case,) = read(entry)
    return checking.run_case(case, NO_GPU, Settings())


def run(cases, **settings):
    *_, report = run_cases(cases, {}, KNOWN_GAPS, Settings(**settings))
    return report


def unsuccessful(report):
    return {r.name: r.detail for r in report.results if r.verdict not in ("pass", "xfail", "skip")}


def test_a_large_case_is_cut_checked_and_not_timed():
    metrics = [{"type": "gflops", "value": "numel(shapes.y)"}]
    result = check(conv_case((4096, 4, 20, 20), bench={"metrics": metrics}))
    assert (result.verdict, result.mismatches, result.warnings) == ("pass", 0, ())
    assert result.cut == "x 4096x4x20x20 to 128x4x20x20"
    assert result.elements >= 128 * 8 * 18 * 18 and result.launches
    assert result.metrics == (MetricValue("gflops", 4096 * 8 * 18 * 18, "GFLOP/s", None),)
    assert (result.times, result.roofline_share) == ({}, None)


def test_outputs_that_prove_little_get_a_warning():
    (saturated,) = check(conv_case(y_scale=0.001)).warnings
    (flat,) = check(changed(conv_case(), "inputs.x", constant(128, (1, 4, 6, 6)))).warnings
    assert "saturated" in saturated and "constant" in flat


def test_a_wrong_kernel_fails_the_case(monkeypatch):
    read_back = Interpreter.read
    monkeypatch.setattr(Interpreter, "read", lambda *arguments: read_back(*arguments) ^ 2)
    result = check(conv_case())
    assert result.verdict == "fail" and result.mismatches
    assert "diverge" in result.detail


def test_a_node_on_the_stock_runtime_fails_the_case():
    result = check(changed(relu_case(), "inputs.X.dtype", "float64"))
    assert result.verdict == "fail"
    assert result.detail.startswith("left on the stock runtime: Relu")


@pytest.mark.skipif(not pytorch.is_installed(), reason="PyTorch is not installed")
def test_pytorch_is_a_second_oracle(monkeypatch):
    entry = {"name": "a", "op": "aten.hardswish", "inputs": {"self": {"shape": [999]}}}
    assert check(entry).pytorch_mismatches == 0
    monkeypatch.setattr(checking, "interpret", lambda *_: [np.full(999, -1, np.float32)])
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
        run(cases[:3], timeout=2, full_size=True).results + run(cases[3:]).results
    )
    assert (crash.verdict, crash.detail) == ("crash", "the process that ran it ended: Killed")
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


def test_rates_follow_from_the_kernel_time():
    metric = MetricValue("gflops", 4e9, "GFLOP/s", None)
    result = CaseResult("s", "a", "pass", kernel_us=1000, bytes_moved=10**8, metrics=(metric,))
    for operations, share in ((10**9, 0.1), (5 * 10**10, 0.5)):
        counted = replace(result, operations=operations)
        rated = measuring.add_rates(
            counted, [Metric("gflops", "gflops", 4e9)], Ceilings(1e12, 1e14)
        )
        assert (rated.metrics[0].rate, rated.roofline_share) == pytest.approx((4000, share))


def test_the_rows_and_traces_of_the_fixtures_pass():
    report = run(read_specs([FIXTURES / "rows.txt", FIXTURES / "trace.txt"]).cases, seconds=0.01)
    assert (len(report.results), unsuccessful(report)) == (7, {})


@standin.child(large_tiles=True)
def test_on_the_stand_in_gpu_a_case_gets_every_figure():
    machine = measure_machine()
    assert machine.arch == ("sm_90",) and machine.ceilings.operations_per_second
    metrics = [{"type": "bandwidth", "value": 64}]
    (case,) = read(relu_case(bench={"metrics": metrics}))
    result = checking.run_case(case, machine, Settings(seconds=0.001))
    assert (result.verdict, result.mismatches) == ("pass", 0)
    assert {"ours", "stock_cpu"} <= result.times.keys()
    assert result.metrics[0].rate == pytest.approx(64 / result.kernel_us / 1000)
    assert result.roofline_share > 0 and standin.count("launches")


@pytest.mark.slow
@pytest.mark.parametrize("path", shipped_specs(), ids=lambda path: path.name)
def test_every_shipped_case_passes(path):
    assert unsuccessful(run(read_specs([path]).cases, seconds=0.01)) == {}


@pytest.mark.gpu
def test_the_smoke_preset_is_timed_on_a_gpu():
    report = run(select(read_specs(shipped_specs()).cases, presets=["smoke"]), seconds=0.02)
    assert unsuccessful(report) == {}
    for result in report.results:
        assert not result.cut
        assert {"ours", "stock_cpu"} <= result.times.keys()
        assert result.kernel_us > 0 and result.roofline_share > 0


@pytest.mark.gpu
def test_tuning_reports_the_best_direct_tile():
    (case,) = read(conv_case((1, 4, 32, 32)))
    (result,) = run([case], tune=True, seconds=0.02).results
    assert result.sweep.best_tile in case.tiles
    assert result.sweep.direct_us > 0 and result.sweep.tensor_core_us > 0

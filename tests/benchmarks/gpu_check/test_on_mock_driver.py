"""`gpu-check` on the mock driver, whose times say nothing about speed."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks.gpu_check import network_jobs, suite
from benchmarks.gpu_check.job import ROOT, Stop
from benchmarks.gpu_check.journal import Journal
from benchmarks.gpu_check.scheduler import Scheduler
from onnxopt.benchmark.report import BenchReport
from onnxopt.custom_ops.devices.cuda_device import CudaDevice, gpus
from onnxopt.custom_ops.lowering.registry import KERNELS
from onnxopt.support import records
from tests.builders import GraphBuilder
from tests.mock_driver import mock_cuda

PROJECT = {
    "pytest.ini": "[pytest]\nmarkers =\n  gpu\n  alone\n  slow\n",
    "conftest.py": "from tests.conftest import pytest_addoption, pytest_collection_modifyitems\n",
    "test_broken.py": "import nothing_of_that_name\n",
    "test_some.py": """
import time
import pytest

pytestmark = pytest.mark.gpu

@pytest.mark.parametrize("kernel", ["crash", "a::fine one"])
def test_kernel(kernel):
    from tests.custom_ops.provider.handmade import Region, chain, data, open_session

    region = Region()
    region.launch("crash")
    open_session((region if kernel == "crash" else chain()).model()).run(None, {"x0": data(1)})

def test_hang():
    time.sleep(600)

@pytest.mark.alone
@pytest.mark.slow
def test_skip():
    pytest.skip("no such GPU")
""",
}


@mock_cuda.child(timeout=300)
def test_a_faulting_kernel_a_hung_test_and_a_broken_file_cost_only_themselves(tmp_path):
    for name, text in PROJECT.items():
        (tmp_path / name).write_text(text)
    journal = Journal(tmp_path / "out", {}, lambda outcomes: None)
    scheduler = Scheduler(journal, 1, 300)
    scheduler.run([suite.collecting_job(tmp_path, 100)])
    patient, hasty = (suite.listed_jobs(tmp_path, journal.outcomes, limit) for limit in (100, 3))
    scheduler.run([b if "hang" in a.name else a for a, b in zip(patient, hasty, strict=True)])
    found = {name.partition("::")[2] or name: end for name, end in journal.outcomes.items()}
    assert {name: outcome.status for name, outcome in found.items()} == {
        "tests": "failed",
        "test_kernel[crash]": "failed",
        "test_kernel[a::fine one]": "passed",
        "test_hang": "failed",
        "test_skip": "skipped",
    }
    assert "nothing_of_that_name" in found["tests"].detail
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in found["test_kernel[crash]"].detail
    assert found["test_skip"].detail == "no such GPU"

    # In one process, the same fault does take the next test with it.
    command = [sys.executable, "-m", "pytest", "-k", "kernel", "test_some.py"]
    assert "2 failed" in subprocess.run(command, cwd=tmp_path, stdout=-1, text=True).stdout


def check(*arguments):
    """Return the exit status and the output of what `scripts/gpu-check` runs."""
    command = [sys.executable, "-m", "benchmarks.gpu_check", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def on_tiny_networks(folder, *arguments):
    """Check a network of one layer, and one whose file is damaged if `arguments` name it."""
    b = GraphBuilder()
    x = b.input(np.uint8, (1, 16, 1, 1), declared=["n", 16, 1, 1])
    for kind in ("qoperator", "fp16"):
        onnx.save(b.model(b.qlinear_conv(x, 16, 16)), folder / f"tiny.{kind}.onnx")
        (folder / f"damaged.{kind}.onnx").write_text("no model")
    options = ["--models", folder, "--out", folder / "out", "--batch", 2, "--seconds", 0]
    status, output = mock_cuda.run(check, *arguments, "tiny", *options, memory=8 << 20, timeout=600)
    assert "mock violation" not in (folder / "out/log.txt").read_text()
    jobs = json.loads((folder / "out/results.json").read_text())["jobs"]
    return status, output, jobs, (folder / "out/results.md").read_text()


def test_a_failed_network_leaves_the_others_measured(tmp_path):
    arguments = ["--only", "networks", "--json", tmp_path / "bench.json", "damaged"]
    status, output, jobs, page = on_tiny_networks(tmp_path, *arguments)
    assert status == 1, output
    assert "not an ONNX model" in jobs["damaged/optimize fused"]["detail"]
    assert jobs["damaged/batch 2/validate fused"]["status"] == "blocked"
    assert "CUDAExecutionProvider" in jobs["tiny/batch 2/fp16 on cuda"]["detail"]

    timing = jobs["tiny/batch 2/time fused, dependent launch"]["value"]["timing"]
    line = f"| tiny | 2 | passed | {timing['resident']['median_ms']:.3f} |"
    assert line in page and line in output
    assert "| damaged | 2 | blocked | - |" in page
    (row,) = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert records.from_json(BenchReport, row["bench"], "").validation.on_gpu

    # Another machine gets only results.json, in which one figure is missing.
    results = json.loads((tmp_path / "out/results.json").read_text())
    del results["jobs"]["tiny/batch 2/time fused, dependent launch"]
    (tmp_path / "fresh/out").mkdir(parents=True)
    (tmp_path / "fresh/out/results.json").write_text(json.dumps(results))
    _, _, resumed, page = on_tiny_networks(tmp_path / "fresh", *arguments)
    assert [name for name in jobs if resumed[name]["status"] != jobs[name]["status"]] == []
    assert resumed["tiny/batch 2/validate fused"] == jobs["tiny/batch 2/validate fused"]
    assert "| tiny | 2 | passed | " in page


def write_text_models(folder):
    """Stand in for the export, which needs torch: embeddings, and one MatMul."""
    for kind in ("qdq", "dynamic", "fp16"):
        b = GraphBuilder()
        ids = b.input(np.int64, (1, 1), declared=["batch", "sequence"])
        x = b.q(b.Gather(b.random(np.float32, (50, 16)), ids))
        onnx.save(
            b.model(b.MatMul(b.dq(x), b.weights((16, 16)))), folder / f"bert-test.{kind}.onnx"
        )


@pytest.mark.slow
@pytest.mark.parametrize("is_exported", [False, True])
def test_a_transformer_is_timed_in_both_formats_beside_its_targets(is_exported, tmp_path):
    if is_exported:
        pytest.importorskip("torch")
    else:
        write_text_models(tmp_path)
    options = ["--models", tmp_path, "--out", tmp_path, "--batch", 1, "--seconds", 0]
    arguments = ["bert-test", "--only", "networks", *options]
    status, output = mock_cuda.run(check, *arguments, memory=64 << 20, timeout=900)
    assert status == 0, output
    jobs = json.loads((tmp_path / "results.json").read_text())["jobs"]
    shapes = jobs["bert-test qdq/batch 1/validate fused"]["value"]["shapes"]
    assert set(map(tuple, shapes.values())) == {(1, 128)}
    assert [name for name in jobs if "fp16" in name] == ["bert-test/batch 1/fp16 on cuda"]
    assert "| 1.5x | unknown: no time for torch.compile fp16 (no stock CUDA here) |" in output
    assert "| bert-test dynamic | 1 | int8 on cpu |" in output


@pytest.mark.slow
def test_starts_and_mixed_traffic_are_timed(tmp_path):
    write_text_models(tmp_path)
    options = ["--models", tmp_path, "--out", tmp_path, "--batch", 1, "--seconds", 0]
    arguments = ["bert-test", "--format", "qdq", "--only", "serving", *options]
    _, output = mock_cuda.run(check, *arguments, memory=256 << 20, timeout=900)
    jobs = json.loads((tmp_path / "results.json").read_text())["jobs"]
    seconds = jobs["bert-test qdq/start"]["value"]
    assert 0 < seconds["warm"] < seconds["cold"], output
    assert f"| bert-test qdq | {seconds['cold']:.1f} | {seconds['warm']:.1f} |" in output
    ours = jobs["bert-test qdq/traffic/onnxopt"]["value"]
    assert f"| bert-test qdq | onnxopt | {ours['median_ms']:.3f} | {ours['p99_ms']:.3f} |" in output
    assert jobs["bert-test/traffic/fp16 on cuda"]["status"] == "skipped"


@pytest.mark.slow
def test_every_variant_and_baseline_and_the_estimate(tmp_path):
    parts = [f"--only={part}" for part in ("networks", "profiles", "variants", "other-rivals")]
    status, output, jobs, page = on_tiny_networks(tmp_path, *parts)
    assert status == 0, output
    assert len({job["value"]["outputs"] for name, job in jobs.items() if "/time " in name}) == 1
    for column in ("unfused, ordinary launch", "int8 on cpu", "Estimated for an H100"):
        assert f"| {column} |" in page
    assert "## Launches of tiny at batch 2" in page


def time_alternatives_of_a_deep_matmul(folder):
    """Real replays take minutes on the simulator."""
    network_jobs.wait_for_turn = lambda: None
    CudaDevice.time = lambda *arguments, **keywords: [1.0]
    network, b = network_jobs.Network("deep", folder, "qoperator"), GraphBuilder()
    x = b.input(np.int8, (1, 1024), declared=["n", 1024])
    onnx.save(b.model(b.MatMulInteger(x, b.random(np.int8, (1024, 16)))), network.file("int8"))
    try:
        return records.to_json(network_jobs.Row(network, 32).timing_alternatives().work())
    except Stop as stop:
        return stop.outcome.detail


@pytest.mark.slow
def test_an_alternative_is_timed_unless_its_results_are_wrong(tmp_path):
    first, *_ = mock_cuda.run(time_alternatives_of_a_deep_matmul, tmp_path)
    assert (first["default"]["split_k"], first["alternative"]["split_k"]) == (1, 2)
    failure = mock_cuda.run(time_alternatives_of_a_deep_matmul, tmp_path, skips_kernels=True)
    assert "gives wrong results" in failure


@pytest.mark.slow
def test_every_kernel_is_checked(tmp_path):
    status, output = mock_cuda.run(check, "--only", "kernels", "--out", tmp_path, timeout=900)
    assert status == 0, output
    assert all(f"| {kernel.name} | passed |" in output for kernel in KERNELS)


def test_a_run_that_is_out_of_time_says_how_to_go_on(tmp_path):
    status, output = mock_cuda.run(check, "--out", tmp_path, "--minutes", 1e-9)
    assert status == 1
    assert f"run this again with --out {tmp_path}" in output


@pytest.mark.skipif(bool(gpus()), reason="needs a machine with no GPU")
def test_with_no_gpu_the_benchmark_exits_3(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/networks.py", "--json", "out.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "driver" in done.stderr, list(Path(tmp_path).iterdir())) == (
        3,
        True,
        [],
    )

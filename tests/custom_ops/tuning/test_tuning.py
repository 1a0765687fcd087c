"""Tuning, on the mock driver. Its clock runs by the number of blocks, so fewer blocks win."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import onnxopt
from onnxopt.benchmark.direct_sweep import sweep_direct
from onnxopt.custom_ops.devices.cuda_device import CudaDevice, gpus
from onnxopt.custom_ops.lowering.per_kernel.depthwise import Depthwise
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule
from onnxopt.custom_ops.tuning import file
from onnxopt.custom_ops.tuning.alternatives import time_alternatives
from onnxopt.models.model_files import load
from onnxopt.models.regions import read_regions
from onnxopt.pipeline.analysis import analyze
from tests.builders import GraphBuilder
from tests.mock_driver import mock_cuda
from tests.paths import RELEASED

FIXTURE = RELEASED / "version1.tuning.jsonl"
CANDIDATES = [Schedule("depthwise", 128, 2, 1), Schedule("depthwise", 256, 4, 1, 8)]
SHAPE = {"x0": (2, 16, 8, 8)}


def network():
    b = GraphBuilder()
    x = b.input(np.uint8, SHAPE["x0"], declared=["n", 16, 8, 8])
    x = b.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)  # or the layer would read NCHW itself
    return b.model(b.qlinear_conv(x, 16, 16, (3, 3), group=16, pads=[1] * 4))


def tuned(path, **options):
    return onnxopt.optimize(
        network(), arch="sm_90", shape=SHAPE, tune=True, tuning_file=path, **options
    )


def strips(model):
    kernels = read_regions(load(model))[0].plan.kernels
    return [dict(k.constants).get("STRIP") for k in kernels if k.name == "depthwise"]


def few_candidates():
    """For a child process only. Each candidate costs a compilation, and each replay a launch."""
    Depthwise.candidates = lambda self, hint: CANDIDATES
    CudaDevice.time = lambda self, calls, samples: [float(sum(c.blocks for c in calls))] * samples


def tune_twice(path):
    few_candidates()
    first = tuned(path)
    launches = mock_cuda.count("launches")
    assert tuned(path) == first
    assert mock_cuda.count("launches") == launches > 0
    assert not mock_cuda.live_objects()
    return first


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    path = tmp_path_factory.mktemp("tuning") / "new folder" / "tuning.jsonl"
    return path, mock_cuda.run(tune_twice, path)


def test_the_fastest_candidate_wins_and_is_recorded_once(measured):
    path, model = measured
    (entry,) = file.read(path)
    assert (entry.arch, entry.schedule) == ("sm_90", CANDIDATES[1])
    assert entry.microseconds < entry.default_microseconds
    assert strips(model) == [4]
    assert onnxopt.validate(network(), model).passed


@pytest.mark.skipif(bool(gpus()), reason="needs a machine with no GPU")
def test_a_machine_with_no_gpu_tunes_from_a_copied_file(measured, tmp_path):
    path, model = measured
    assert tuned(path) == model
    (entry,) = file.read(path)
    stale = [{"arch": "sm_80"}, {"triton": "3.0.0"}, {"kernels": "0"}, {"task": "other"}]
    foreign = {"schedule": Schedule("depthwise", 128, 10**6, 1)}
    for number, change in enumerate([*stale, foreign]):
        file.append(tmp_path / str(number), replace(entry, **change))
        with pytest.raises(onnxopt.UnavailableError, match=r"no GPU.*holds no measurement"):
            tuned(tmp_path / str(number))


@mock_cuda.child()
def test_a_candidate_that_writes_nothing_cannot_win(tmp_path):
    few_candidates()
    launch = CudaDevice.launch

    def skipping(device, call):
        if dict(call.kernel.constants).get("STRIP") != 4:
            launch(device, call)

    CudaDevice.launch = skipping
    with pytest.warns(UserWarning, match="gives wrong results"):
        assert strips(tuned(tmp_path / "tuning.jsonl")) != [4]


@mock_cuda.child()
def test_with_no_time_the_defaults_stay_and_a_warning_says_so(tmp_path):
    with pytest.warns(UserWarning, match="1 of 1 layers keep their default.*time ran out"):
        model = tuned(tmp_path / "tuning.jsonl", tune_seconds=0)
    assert model == onnxopt.optimize(network(), arch="sm_90", shape=SHAPE)


@mock_cuda.child()
def test_the_direct_sweep_names_the_best_tile_beside_tensor_cores():
    few_candidates()
    result = sweep_direct(load(network()), [(8, 16, 16), (32, 16, 16)], SHAPE)
    assert (result.best_tile, result.direct_us, result.tensor_core_us) == ((32, 16, 16), 4, 2)


@mock_cuda.child()
def test_split_k_is_timed_against_the_default():
    few_candidates()
    b = GraphBuilder()
    x = b.input(np.int8, (8, 1024))
    y = b.MatMulInteger(x, b.random(np.int8, (1024, 16)))
    comparison = time_alternatives(analyze(load(b.model(y))).regions[0], {})[0]
    assert (comparison.default.split_k, comparison.alternative.split_k) == (1, 2)
    assert (comparison.default_us, comparison.alternative_us) == (1, 2)


def test_damage_costs_only_the_damaged_lines(tmp_path):
    first, second = file.read(FIXTURE)
    path = tmp_path / "tuning"
    file.append(path, first)
    whole = path.read_bytes()
    future = json.dumps({**json.loads(whole), "version": 99}).encode()
    path.write_bytes(b"\xff\0\n[1]\n" + future + whole + whole[:-20])
    file.append(path, second)
    assert file.read(path) == [first, second]


def test_processes_that_write_at_once_lose_nothing(tmp_path):
    script = (
        "import sys; from pathlib import Path; from onnxopt.custom_ops.tuning import file\n"
        "entry = file.read(Path(sys.argv[1]))[0]\n"
        "for _ in range(300): file.append(Path(sys.argv[2]), entry)"
    )
    command = [sys.executable, "-c", script, FIXTURE, tmp_path / "tuning"]
    assert [p.wait() for p in [subprocess.Popen(command), subprocess.Popen(command)]] == [0, 0]
    assert len(file.read(tmp_path / "tuning")) == 600


def test_a_version_1_file_opens_whole():
    entries = [json.loads(line) for line in FIXTURE.read_text().splitlines()]
    for entry in entries:
        entry["schedule"] |= {"window": [], "split_k": 1, "max_registers": 0}
    assert [onnxopt.support.records.to_json(entry) for entry in file.read(FIXTURE)] == entries


def test_wrong_options_are_refused(tmp_path):
    model = tmp_path / "model.onnx"
    model.write_bytes(network().SerializeToString())
    data_set = tmp_path / "data.jsonl"
    data_set.write_text('{"text": "not ours"}\n')
    for options, message in [
        ({"tune": True, "tuning_file": data_set}, "is not a tuning file"),
        ({"tune": True, "tuning_file": model}, "is not a tuning file"),
        ({"tune": True, "tuning_file": tmp_path}, "cannot read the tuning file"),
        ({"tune": True, "tune_seconds": -1}, "expected 0 or more"),
        ({"tuning_file": FIXTURE}, "add --tune"),
    ]:
        with pytest.raises(onnxopt.InvalidInputError, match=message):
            onnxopt.optimize(model, **options)


@pytest.mark.gpu
@pytest.mark.alone
def test_tuning_on_a_gpu_keeps_the_results(tmp_path):
    path = tmp_path / "tuning.jsonl"
    model = onnxopt.optimize(network(), tune=True, tuning_file=path)
    assert all(0 < e.microseconds <= e.default_microseconds for e in file.read(path))
    assert len(file.read(path)) == 2
    for batch in (1, 128):
        assert onnxopt.validate(network(), model, shape={"x0": (batch, 16, 8, 8)}).passed

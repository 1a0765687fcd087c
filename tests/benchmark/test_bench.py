"""`bench` and the GPU side of `validate`. The mock driver's times say nothing about speed."""

import itertools
import sys
import time
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxopt
from onnxopt.benchmark import baselines, comparison, providers, timing
from onnxopt.benchmark.comparison import contender, verdict
from onnxopt.benchmark.report import Contender, Latency, Timing
from onnxopt.custom_ops.devices.cuda_device import CudaDevice, gpus
from onnxopt.errors import OnnxOptError, UnavailableError
from onnxopt.models.model_files import embed, load
from onnxopt.pipeline.optimizer import optimize_model
from onnxopt.validation import on_gpu
from onnxopt.validation.reference import stock
from tests.builders import GraphBuilder
from tests.mock_driver import mock_cuda


def network(seed=0):
    b = GraphBuilder(seed=seed)
    x = b.input(np.uint8, (1, 16, 1, 1), declared=["n", 16, 1, 1])
    return b.model(b.qlinear_conv(x, 16, 16))


def float_network():
    b = GraphBuilder()
    x = b.input(np.float32, (1, 16, 1, 1), declared=["n", 16, 1, 1])
    return b.model(b.Conv(x, b.random(np.float32, (16, 16, 1, 1))))


@pytest.fixture(scope="module")
def fast():
    return onnxopt.optimize(network(), arch="sm_90")


def test_measure_reports_the_median_the_tail_and_the_noise(monkeypatch):
    durations = iter([9, 1, 2, 3, 4, 100])  # the first warms up
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    latency = timing.measure(lambda: now.__setitem__(0, now[0] + next(durations) / 1000), 0)
    assert (latency.median_ms, latency.runs) == (pytest.approx(3), 5)
    assert 90 < latency.p99_ms <= 100
    assert latency.noise_ms == pytest.approx(49.5)


def timed(provider, resident, with_transfers):
    latencies = (Latency(ms, ms, 0.05, 100) for ms in (resident, with_transfers))
    return Timing(provider, (), *latencies, 1, 1, None, 0)


def test_the_verdict_names_the_fastest_baseline_and_admits_a_loss():
    ours = timed("onnxopt", 1, 4)
    cpu = contender("original", timed("cpu", 10, 10), ours)
    half = contender("half", timed("cuda", 2, 2), ours)
    assert (half.speedup, half.speedup_with_transfers) == (2, 0.5)
    assert verdict(ours, [cpu, half]) == (
        "With data in place, onnxopt is 2.00x as fast as the fastest baseline (half on cuda). "
        "With transfers, onnxopt loses: it takes 2.00x as long as the fastest baseline "
        "(half on cuda)."
    )
    assert "draws" in verdict(ours, [contender("half", timed("cuda", 1.05, 4), ours)])
    assert verdict(ours, [cpu, Contender("half", "cuda", None, "It is missing")]).endswith(
        "No baseline ran on the GPU, so that is only a comparison with the CPU. It is missing."
    )


@pytest.mark.skipif(bool(gpus()), reason="needs a machine with no GPU")
def test_with_no_gpu_only_the_cpu_is_timed(fast):
    feeds = {"x0": np.zeros((1, 16, 1, 1), np.uint8)}
    assert timing.time_model(network(), "cpu", feeds, seconds=0).cpu_nodes > 0
    for provider in ("cuda", "tensorrt", "onnxopt"):
        with pytest.raises(UnavailableError):
            timing.time_model(fast, provider, feeds)
    with pytest.raises(UnavailableError, match="driver"):
        onnxopt.bench(network(), fast)


@mock_cuda.child()
def test_bench_validates_on_the_gpu_and_times_our_kernels(fast):
    report = onnxopt.bench(
        network(), fast, baseline=float_network(), shape={"x0": (3, 16, 1, 1)}, seconds=0
    )
    assert report.validation.on_gpu
    assert report.validation.executor == report.gpu == gpus()[0].name
    assert report.shapes == report.validation.shapes == {"x0": (3, 16, 1, 1)}
    ours = report.ours.timing
    assert mock_cuda.count("cuGraphLaunch") > ours.resident.runs + ours.with_transfers.runs
    assert (ours.cpu_nodes, ours.device_bytes > 0) == (0, True)

    # ONNX Runtime's own GPU providers cannot run on the mock driver, and the CPU must not stand in.
    cpu, *others = report.rivals
    assert cpu.speedup == cpu.timing.resident.median_ms / ours.resident.median_ms
    on_cuda = [r.model for r in others if r.provider == "cuda"]
    assert on_cuda == ["original", "baseline 1", "baseline 1 as fp16"]
    assert onnxopt.runtime.cuda_provider_problem() in report.verdict
    assert all(r.timing is None and r.reason for r in others)

    with pytest.raises(OnnxOptError, match=r"nothing was timed.*other weights"):
        onnxopt.bench(network(seed=1), fast)


@mock_cuda.child()
def test_a_provider_that_departs_from_the_plan_fails_validation(fast):
    run = on_gpu.run_provider
    on_gpu.run_provider = lambda *arguments: [y ^ 1 for y in run(*arguments)]
    report = onnxopt.validate(network(), fast)
    assert report.first_divergence is None
    assert "the provider's 'qlinearconv0' differs" in report.failures[0]


@mock_cuda.child()
def test_the_fastest_settings_win_and_a_refused_one_is_passed_over(fast):
    """Our provider plays CUDA here, since the mock driver cannot run that one."""
    tried = []

    def open_stock(model, provider, settings, feeds):
        tried.append(settings)
        if len(settings) == 2:
            raise RuntimeError("cannot capture")
        return onnxopt.session(fast)

    def measure(run, seconds):
        run()
        milliseconds = {(): 3, ("prefer_nhwc",): 4, ("enable_cuda_graph",): 2}[tried[-1]]
        return Latency(milliseconds, milliseconds, 0, 1)

    providers.STOCK_PROVIDERS["cuda"] = [onnxopt.runtime.PROVIDER]
    providers.open_stock, timing.measure = open_stock, measure
    providers.require = lambda provider: None
    best = timing.time_model(
        fast, "cuda", {"x0": np.arange(16, dtype=np.uint8).reshape(1, 16, 1, 1)}
    )
    assert len(set(tried)) == 4
    assert (best.settings, best.with_transfers.median_ms) == (("enable_cuda_graph",), 2)


def copies(monkeypatch, baseline):
    """What each baseline made of `baseline` would run, by its name and provider."""
    monkeypatch.setattr(baselines, "is_installed", lambda provider: True)
    feeds = {"x0": np.zeros((3, 16, 1, 1), np.uint8)}
    found = baselines.find_baselines(load(network()), baseline, feeds)
    return {(r.name, r.provider): r for r in found if r.name != "original"}


def test_a_float_baseline_gets_an_fp16_copy_and_no_other_baseline_does(monkeypatch):
    entry = copies(monkeypatch, float_network())["baseline 1 as fp16", "cuda"]
    half = entry.model()
    assert {t.data_type for t in half.proto.graph.initializer} == {onnx.TensorProto.FLOAT16}
    (expected,) = stock.run(load(float_network()), entry.feeds).values()
    (found,) = stock.run(half, entry.feeds).values()
    assert found.dtype == np.float32
    assert 0 < np.abs(found - expected).max() < 0.01 * np.abs(expected).max()
    for other in (half.proto, network()):
        assert {name for name, _ in copies(monkeypatch, other)} == {"baseline 1"}


def test_tensorrt_gets_symmetric_int8_with_a_float_bias(monkeypatch):
    b = GraphBuilder()
    y = b.input(np.float32, (1, 16, 1, 1), declared=["n", 16, 1, 1])
    for _ in range(2):
        y = b.Relu(b.Conv(y, b.random(np.float32, (16, 16, 1, 1)), b.random(np.float32, [16])))
    model = copies(monkeypatch, b.model(y))["baseline 1 as symmetric int8", "tensorrt"].model()
    graph = model.proto.graph
    constants = {tensor.name: model.array(tensor) for tensor in graph.initializer}
    producers = {node.output[0]: node.op_type for node in graph.node}
    zero_points = [constants[node.input[2]] for node in graph.node if "Linear" in node.op_type]
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zero_points)
    layers = [node for node in graph.node if node.op_type == "Conv"]
    assert [[producers[name] for name in n.input[:2]] for n in layers] == [
        ["DequantizeLinear"] * 2
    ] * 2
    assert all(constants[node.input[2]].dtype == np.float32 for node in layers)
    assert {producers[n.input[0]] for n in graph.node if n.op_type == "Relu"} == {"Conv"}
    assert "trt_int8_enable" in providers.settings_to_try(model, "tensorrt")[0]


def test_a_tensorrt_wheel_is_loaded_before_its_provider(monkeypatch, tmp_path):
    (tmp_path / "tensorrt_libs.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt_libs", raising=False)
    monkeypatch.setattr(providers, "is_installed", lambda provider: True)

    def open_stock(*arguments):
        loaded = [providers.TENSORRT] if sys.modules.pop("tensorrt_libs", None) else []
        return SimpleNamespace(get_providers=lambda: loaded)

    monkeypatch.setattr(providers, "open_stock", open_stock)
    assert providers._tensorrt_problem.__wrapped__() is None
    monkeypatch.setitem(sys.modules, "tensorrt_libs", None)
    assert "install the TensorRT" in providers._tensorrt_problem.__wrapped__()


def test_a_copy_that_cannot_be_made_costs_only_its_row():
    def refuse():
        raise onnxopt.InvalidInputError("too odd")

    row = comparison._time_baseline(
        baselines.Baseline("copy", "cpu", refuse, {}), timed("onnxopt", 1, 1), 0
    )
    assert (row.timing, row.reason) == (None, "too odd")


def test_a_baseline_does_no_arithmetic_on_shapes():
    b = GraphBuilder()
    x = b.input(np.float32, (3, 4), declared=["n", 4])
    model = load(b.model(b.Add(x, b.Cast(b.ReduceProd(b.Shape(x)), to=onnx.TensorProto.FLOAT))))
    parts = providers.open_stock(model, "cpu", (), b.feeds).get_provider_graph_assignment_info()
    assert [node.op_type for part in parts for node in part.get_nodes()] == ["Add"]


@pytest.mark.gpu
@pytest.mark.alone
def test_on_a_real_gpu(tmp_path):
    onnx.save(float_network(), tmp_path / "float.onnx")
    fast = onnxopt.optimize(network())
    report = onnxopt.bench(network(), fast, baseline=tmp_path / "float.onnx", seconds=0.05)
    assert report.ours.timing.resident.median_ms < report.ours.timing.with_transfers.median_ms
    baseline = next(r for r in report.rivals if (r.model, r.provider) == ("float.onnx", "cuda"))
    assert baseline.timing or baseline.reason
    assert "CUDAExecutionProvider" in ort.get_available_providers() or not baseline.timing


@mock_cuda.child(memory=8 << 20)
def test_the_profile_has_each_launch_and_its_roofline_bound_with_the_most_time_lost_first():
    fast = embed(optimize_model(load(network()), arch="sm_90", fuse_layers=False))
    times = itertools.count(1.0)
    CudaDevice.time = lambda device, calls: [next(times)]  # it would run each launch 1,600 times
    report = onnxopt.bench(network(), fast, shape={"x0": (3, 16, 1, 1)}, seconds=0, profile=True)
    rows = {row.kernel: row for row in report.profile}
    assert sorted(rows) == ["conv", "elementwise"]
    conv, copy = rows["conv"], rows["elementwise"]
    assert (conv.operations, conv.bytes_moved) == (2 * 3 * 16 * 16, 2 * 3 * 16 + 16 * 16)
    assert conv.nodes == ("qlinearconv0",)
    assert copy.bytes_moved == 2 * 3 * 16
    assert conv.floor_microseconds > copy.floor_microseconds > 0
    assert conv.lost_microseconds == conv.microseconds - conv.floor_microseconds
    lost = [row.lost_microseconds for row in report.profile]
    assert lost == sorted(lost, reverse=True)
    assert [row.position for row in report.profile] == [1, 0]

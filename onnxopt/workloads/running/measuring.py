"""Time a case that passed, beside its rivals. All of this needs a GPU."""

from __future__ import annotations

import importlib
import statistics
from collections.abc import Sequence
from dataclasses import replace

from onnxopt.benchmark.report import Latency, Provider
from onnxopt.benchmark.timing import measure, time_model
from onnxopt.custom_ops.cuda_device import CudaDevice
from onnxopt.custom_ops.execution import PlanRun
from onnxopt.errors import UnavailableError
from onnxopt.model_files import Model
from onnxopt.regions import read_regions
from onnxopt.workloads.case import METRIC_UNITS, Metric, Tile
from onnxopt.workloads.results import RIVALS, CaseResult, Ceilings, Sweep
from onnxopt.workloads.running import pytorch
from onnxopt.workloads.running.subjects import Subject

_STOCK: dict[str, Provider] = {"stock_cpu": "cpu", "stock_cuda": "cuda"}


def add_times(result: CaseResult, subject: Subject, optimized: Model, seconds: float) -> CaseResult:
    """Add our times and each rival's. A rival that cannot run leaves a warning."""
    times = {"ours": time_model(optimized, "onnxopt", subject.feeds, seconds=seconds).resident}
    warnings = list(result.warnings)
    for rival in RIVALS:
        try:
            if rival in _STOCK:
                timing = time_model(subject.model, _STOCK[rival], subject.feeds, seconds=seconds)
                times[rival] = timing.resident
            elif subject.calls and pytorch.is_rival(subject.calls) and pytorch.is_installed():
                times[rival] = _time_pytorch(subject, seconds)
        except UnavailableError as error:
            warnings.append(f"{RIVALS[rival]} was not timed: {error}")
    kernel_us = _time_kernels(subject, optimized)
    return replace(result, times=times, kernel_us=kernel_us, warnings=tuple(warnings))


def _time_pytorch(subject: Subject, seconds: float) -> Latency:
    torch = importlib.import_module("torch")
    if subject.graph is None or not torch.cuda.is_available():
        raise UnavailableError("this build of it cannot use the GPU")
    torch.backends.cudnn.benchmark = True
    try:
        with torch.inference_mode():
            run = pytorch.prepare(subject.calls, subject.graph, subject.feeds, "cuda")
            wait = torch.cuda.current_stream().synchronize
            return measure(lambda: (run(), wait()), seconds)
    except RuntimeError as error:
        raise UnavailableError(str(error).partition("\n")[0]) from error
    finally:
        torch.cuda.empty_cache()


def _time_kernels(subject: Subject, optimized: Model) -> float:
    """Return the microseconds that the launches of every region take on the GPU."""
    tensors = dict(subject.feeds)
    total = 0.0
    with CudaDevice() as device:
        for region in read_regions(optimized):
            plan = region.plan
            inputs = [tensors[port.name] for port in plan.inputs]
            with PlanRun(plan, region.blobs, device, inputs) as run:
                tensors.update(zip((port.name for port in plan.outputs), run.run(), strict=True))
                if calls := [call for step in plan.steps for call in run.calls(step)]:
                    total += statistics.median(device.time(calls))
    return total


def add_rates(result: CaseResult, metrics: Sequence[Metric], ceilings: Ceilings) -> CaseResult:
    """Add the spec's metrics and the share of the roofline, both over the kernels' time."""
    if not result.kernel_us:
        return result
    seconds = result.kernel_us / 1e6
    rates = (metric.amount / seconds / METRIC_UNITS[metric.type][1] for metric in metrics)
    return replace(
        result,
        metrics=tuple(replace(m, rate=rate) for m, rate in zip(result.metrics, rates, strict=True)),
        roofline_share=ceilings.floor_seconds(result.operations, result.bytes_moved) / seconds,
    )


def add_sweep(result: CaseResult, subject: Subject, tiles: Sequence[Tile]) -> CaseResult:
    """Add the best tile of the direct kernel, for a case that has a QLinearConv."""
    from onnxopt.tuning import sweep_direct

    if subject.graph is None or not any(n.op_type == "QLinearConv" for n in subject.graph.nodes):
        return result
    found = sweep_direct(subject.model.proto, tiles)
    return replace(result, sweep=Sweep(found.best_tile, found.direct_us, found.tensor_core_us))

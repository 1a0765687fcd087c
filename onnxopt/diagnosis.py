"""Find out whether this machine can optimize and serve, and what to fix if not."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnxruntime as ort

from onnxopt import runtime
from onnxopt.custom_ops.codegen import targets
from onnxopt.custom_ops.devices import cuda_device
from onnxopt.custom_ops.devices.cuda_device import Gpu, driver_version, gpus, require_gpus
from onnxopt.custom_ops.devices.execution import PlanRun
from onnxopt.custom_ops.devices.simulator import Simulator
from onnxopt.errors import OnnxOptError, UnavailableError
from onnxopt.models.model_files import load
from onnxopt.models.regions import read_regions
from onnxopt.pipeline.optimizer import optimize
from onnxopt.support.isolation import IsolatedProcess
from onnxopt.validation.reference.stock import cpu_saturates
from onnxopt.workloads.demo import INPUT, demo_model

_WHEELS = ("onnxruntime", "onnxruntime-gpu")
_OLDEST_CUDA = (12, 0)  # the provider's calls, and the cubins and PTX that the compiler makes
_OLDEST_TRITON, _NEWEST_TRITON = (3, 6), (3, 9)
_TRIAL_SECONDS = 300


@dataclass(frozen=True)
class Finding:
    """One thing that was looked at. A problem makes the machine not ready."""

    subject: str
    status: Literal["ok", "warning", "problem"]
    detail: str


@dataclass(frozen=True)
class DoctorReport:
    """The state of this machine."""

    ready: bool  # it runs optimized models on a GPU, and can optimize if Triton is installed
    driver: str | None  # the newest CUDA version that the driver runs
    gpus: tuple[Gpu, ...]
    onnxruntime: str
    triton: str | None
    findings: tuple[Finding, ...]


def doctor() -> DoctorReport:
    """Look at the driver, ONNX Runtime, the provider, Triton and the CPU, and try each GPU."""
    driver, triton = driver_version(), _version("triton")
    compiler = _triton(triton)
    findings = (
        _driver(driver),
        *_gpus(can_compile=compiler.status == "ok"),
        _runtime(),
        _provider(),
        *_stock_cuda(),
        compiler,
        _cpu(),
    )
    ready = all(finding.status != "problem" for finding in findings)
    return DoctorReport(ready, driver, tuple(gpus()), ort.__version__, triton, findings)


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def _driver(version: str | None) -> Finding:
    if version is None:
        advice = "none found; install NVIDIA's, or start the container with `--gpus all`"
        return Finding("Driver", "problem", advice)
    detail = f"runs CUDA {version}, and our code needs {_dotted(_OLDEST_CUDA)}"
    if _numbers(version) < _OLDEST_CUDA:
        return Finding("Driver", "problem", f"{detail}; upgrade to R535 or later")
    could_start_early = any(targets.has_dependent_launch(gpu.arch) for gpu in gpus())
    if could_start_early and not cuda_device.driver_starts_kernels_early():
        detail += "; from R545 (CUDA 12.3) on, graphs use programmatic dependent launch"
    return Finding("Driver", "ok", detail)


def _gpus(*, can_compile: bool) -> list[Finding]:
    try:
        present = require_gpus()
    except UnavailableError as error:
        return [Finding("GPU", "problem", f"{error}; optimize, inspect and validate need none")]
    findings = [_gpu(gpu, can_compile) for gpu in present]
    if all(finding.status == "problem" for finding in findings):
        return findings
    # One GPU that works is enough.
    return [replace(f, status="warning") if f.status == "problem" else f for f in findings]


def _gpu(gpu: Gpu, can_compile: bool) -> Finding:
    subject, oldest = f"GPU {gpu.index}", targets.ARCHS[0]
    detail = f"{gpu.name}, {gpu.arch}, {gpu.memory / 2**30:.0f} GiB, {gpu.multiprocessors} SMs"
    if targets.capability(gpu.arch) < targets.capability(oldest):
        return Finding(subject, "problem", f"{detail}; the kernels need {oldest} or later")
    if not can_compile:
        return Finding(subject, "warning", f"{detail}; not tried, since that takes Triton")
    if failure := _in_another_process(_network_failure, gpu):
        return Finding(subject, "problem", f"{detail}; a small network failed: {failure}")
    return Finding(subject, "ok", f"{detail}; a small network ran, with exact results")


def _stock_cuda() -> list[Finding]:
    if not gpus():
        return []
    if problem := _in_another_process(_cuda_provider_problem):
        detail = f"fallback nodes and `bench`'s baselines cannot use the GPU: {problem}"
        return [Finding("Stock CUDA", "warning", detail)]
    return [Finding("Stock CUDA", "ok", "CUDAExecutionProvider runs a convolution")]


def _in_another_process(trial: Callable[..., str | None], *arguments: object) -> str | None:
    """Return what went wrong in `trial`, or None. A kernel's fault ruins its process's context."""
    with IsolatedProcess({}) as process:
        try:
            return process.call(trial, *arguments, timeout=_TRIAL_SECONDS)
        except TimeoutError:
            return f"it had not ended after {_TRIAL_SECONDS} s"
        except OnnxOptError as error:
            return str(error)


def _network_failure(gpu: Gpu) -> str | None:
    """Compare the GPU with the simulator, whose results do not depend on the CPU."""
    model = demo_model()
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims[0].dim_value = 1  # which spares compiling the kernels for large batches
    image = np.random.default_rng(0).standard_normal([d.dim_value for d in dims], np.float32)
    # A GPU that is newer than we know runs the portable code.
    fast = optimize(model, arch=targets.for_gpu(gpu.arch))
    opened = runtime.open_optimized(fast, device_id=gpu.index)
    try:
        (found,) = opened.run(None, {INPUT: image})
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        return str(error)
    (region,) = read_regions(load(fast))
    with PlanRun(region.plan, region.blobs, Simulator(), [image]) as run:
        (expected,) = run.run()
    if wrong := np.count_nonzero(found != expected):
        return f"{wrong} of its {expected.size} results are wrong; please report this"
    return None


def _cuda_provider_problem() -> str | None:
    ort.set_default_logger_severity(4)  # it would log what the finding says
    return runtime.cuda_provider_problem()


def _runtime() -> Finding:
    wheels = [wheel for wheel in _WHEELS if _version(wheel)]
    if len(wheels) > 1:
        return Finding(
            "ONNX Runtime",
            "warning",
            f"{ort.__version__}, but {' and '.join(wheels)} are both installed and overwrite each "
            "other; uninstall both, then install one",
        )
    return Finding("ONNX Runtime", "ok", " from ".join([ort.__version__, *wheels]))


def _provider() -> Finding:
    try:
        runtime.register()
    except OnnxOptError as error:
        return Finding("Provider", "problem", str(error))
    if gpus() and (reason := runtime.devices()[0].ep_metadata.get("unavailable")):
        return Finding("Provider", "problem", reason)
    return Finding("Provider", "ok", f"loads from {runtime.library_path()}")


def _triton(version: str | None) -> Finding:
    consequence = "optimizing needs it, and serving an optimized file does not"
    if version is None and importlib.util.find_spec("triton") is None:
        return Finding("Triton", "warning", f"not installed; {consequence}")
    if version is None or _is_supported(version):
        # In another process, so that the caller's stays free of Triton.
        command = [sys.executable, "-P", "-c", "import triton; print(triton.__version__)"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            cause = (done.stderr.strip().splitlines() or ["it crashed"])[-1]
            return Finding("Triton", "problem", f"does not import ({cause}); {consequence}")
        version = version or done.stdout.strip()  # torch's own build has another name
    if not _is_supported(version):
        supported = f"{_dotted(_OLDEST_TRITON)} to {_dotted(_NEWEST_TRITON)}"
        return Finding("Triton", "problem", f"{version}, and {supported} work; {consequence}")
    return Finding("Triton", "ok", version)


def _is_supported(triton: str) -> bool:
    return _OLDEST_TRITON <= _numbers(triton) <= _NEWEST_TRITON


def _cpu() -> Finding:
    if cpu_saturates():
        return Finding(
            "CPU",
            "warning",
            "ONNX Runtime's uint8 x int8 kernels saturate here, so plain CPU sessions can be "
            "wrong; `validate` avoids them",
        )
    return Finding("CPU", "ok", "ONNX Runtime's uint8 x int8 kernels are exact here")

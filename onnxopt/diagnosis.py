"""Find out whether this machine can optimize and serve, and what to mend if not."""

from __future__ import annotations

import importlib.metadata
import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

import onnxruntime as ort

from onnxopt import runtime
from onnxopt.custom_ops.devices.cuda_device import Gpu, driver_version, gpus, require_gpus
from onnxopt.errors import OnnxOptError, UnavailableError
from onnxopt.validation.stock import cpu_saturates

_WHEELS = ("onnxruntime", "onnxruntime-gpu")
_OLDEST_ARCH = 80
_OLDEST_TRITON = (3, 6)


@dataclass(frozen=True)
class Finding:
    """One thing that was looked at. A problem keeps optimized models off the GPU."""

    subject: str
    status: Literal["ok", "warning", "problem"]
    detail: str


@dataclass(frozen=True)
class DoctorReport:
    """The state of this machine."""

    ready: bool  # it can run optimized models on a GPU
    driver: str | None  # the newest CUDA version that the driver runs
    gpus: tuple[Gpu, ...]
    onnxruntime: str
    triton: str | None
    findings: tuple[Finding, ...]


def doctor() -> DoctorReport:
    """Look at the driver, the GPUs, ONNX Runtime, the provider, Triton and the CPU."""
    driver, triton = driver_version(), _version("triton")
    findings = (_driver(driver), *_gpus(), _runtime(), _provider(), _triton(triton), _cpu())
    ready = all(finding.status != "problem" for finding in findings)
    return DoctorReport(ready, driver, tuple(gpus()), ort.__version__, triton, findings)


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _driver(version: str | None) -> Finding:
    if version is None:
        advice = "none found; install NVIDIA's, or start the container with `--gpus all`"
        return Finding("Driver", "problem", advice)
    return Finding("Driver", "ok", f"runs CUDA {version}")


def _gpus() -> list[Finding]:
    try:
        present = require_gpus()
    except UnavailableError as error:
        return [Finding("GPU", "problem", f"{error}; optimize, inspect and validate need none")]
    usable = [gpu for gpu in present if int(gpu.arch.removeprefix("sm_")) >= _OLDEST_ARCH]
    findings = []
    for gpu in present:
        subject = f"GPU {gpu.index}"
        detail = f"{gpu.name}, {gpu.arch}, {gpu.memory / 2**30:.0f} GiB, {gpu.multiprocessors} SMs"
        if gpu in usable:
            findings.append(Finding(subject, "ok", detail))
        else:
            detail += f"; the kernels need sm_{_OLDEST_ARCH} or later"
            findings.append(Finding(subject, "warning" if usable else "problem", detail))
    return findings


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
    devices = [device for device in ort.get_ep_devices() if device.ep_name == runtime.PROVIDER]
    if gpus() and (reason := devices[0].ep_metadata.get("unavailable")):
        return Finding("Provider", "problem", reason)
    return Finding("Provider", "ok", f"loads from {runtime.library_path()}")


def _triton(version: str | None) -> Finding:
    # In another process, so that the caller's stays free of Triton.
    command = [sys.executable, "-P", "-c", "import triton; print(triton.__version__)"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    consequence = "optimizing needs it, and serving does not"
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or ["it crashed"])[-1]
        return Finding("Triton", "warning", f"does not import ({cause}); {consequence}")
    found = version or done.stdout.strip()
    if tuple(map(int, found.split(".")[:2])) < _OLDEST_TRITON:
        oldest = ".".join(map(str, _OLDEST_TRITON))
        return Finding("Triton", "warning", f"{found} is older than {oldest}; {consequence}")
    return Finding("Triton", "ok", found)


def _cpu() -> Finding:
    if cpu_saturates():
        return Finding(
            "CPU",
            "warning",
            "ONNX Runtime's uint8 x int8 kernels saturate here, so plain CPU sessions can be "
            "wrong; `validate` avoids them",
        )
    return Finding("CPU", "ok", "ONNX Runtime's uint8 x int8 kernels are exact here")

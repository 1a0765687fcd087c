"""What is done to each model. A step returns its figures, which are kept so that it runs once."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

import onnxopt
from benchmarks.models import decoders, pretrained, scoring
from benchmarks.models.decoders import Generative
from benchmarks.models.pretrained import Data, Pretrained
from onnxopt.passes.refusal import Code

Figures = dict[str, Any]

ARCH = "sm_90"
_VALIDATED_SAMPLES = {"sentences": 2, "pairs": 2, "images": 1}


@dataclass(frozen=True)
class Job:
    """One model, and the folder that holds its files."""

    model: Pretrained
    folder: Path

    def data(self, name: str) -> Data:
        """Return the "calibration" or the "test" samples."""
        return dict(np.load(self.folder / f"{name}.npz"))

    def calibration_runs(self) -> list[Data]:
        """Return the calibration samples one by one."""
        data, numbers = self.data("calibration"), range(pretrained.CALIBRATION_SAMPLES)
        return [{name: x[number][None] for name, x in data.items()} for number in numbers]

    def score(self, name: str, *, avoid_saturation: bool = False) -> Figures:
        """Compare one of the folder's models with the float one, on the test samples."""
        data = self.data("test")
        found = scoring.outputs(self.folder / name, data, avoid_saturation=avoid_saturation)
        return scoring.scores(found, np.load(self.folder / "expected.npy"), data)


def download(job: Job) -> Figures:
    calibration, test = pretrained.samples(job.model)
    for name, data in (("calibration", calibration), ("test", test)):
        arrays: dict[str, Any] = data
        np.savez(job.folder / f"{name}.npz", **arrays)
    pretrained.export(job.model, test, job.folder / "float.onnx")
    np.save(job.folder / "expected.npy", scoring.outputs(job.folder / "float.onnx", test))
    return {"test_samples": len(next(iter(test.values())))}


def quantize(job: Job) -> Figures:
    start = time.process_time()
    model, report = onnxopt.quantize(job.folder / "float.onnx", job.folder / "calibration.npz")
    seconds = time.process_time() - start
    onnx.save(model, job.folder / "int8.onnx")
    return job.score("int8.onnx") | {"int8_share": report.int8_share, "cpu_seconds": seconds}


def validate(job: Job) -> Figures:
    int8, fast = job.folder / "int8.onnx", job.folder / "fast.onnx"
    count = _VALIDATED_SAMPLES[job.model.reads]
    data = {name: array[:count] for name, array in job.data("test").items()}
    return _validated(int8, fast, data)


def _validated(int8: Path, fast: Path, data: Data | None) -> Figures:
    """With no `data`, every command runs with no flags."""
    shape = {name: array.shape for name, array in data.items()} if data else None
    onnx.save(onnxopt.optimize(int8, arch=ARCH, shape=shape), fast)
    plan = onnxopt.inspect(fast, shape=shape)
    report = onnxopt.validate(int8, fast, inputs=data)
    return {
        "regions": len(plan.regions),
        "launches": plan.launches,
        "fallback_nodes": len(plan.stock),
        "fallback_operators": sorted(
            {x for cause in plan.causes if cause.code != Code.FOLLOWER for x in cause.operators}
        ),
        "passed": report.passed,
        "failures": report.failures,
        "executor": report.executor,
    }


def _baseline(job: Job, package: str, write: Callable[[onnx.ModelProto, Path], object]) -> Figures:
    """Another tool's failure is a result. Its int8 weights are scored as if no CPU saturated."""
    version = {"version": importlib.metadata.version(package)}
    model, target = onnx.load(job.folder / "float.onnx"), job.folder / f"{package}.onnx"
    if model.opset_import[0].version < 13:  # the first with a scale for each channel
        model = onnx.version_converter.convert_version(model, 13)
    try:
        write(model, target)
        return version | job.score(target.name, avoid_saturation=True)
    except (MemoryError, OSError):
        raise
    except Exception as error:
        return version | {"failure": f"{type(error).__name__}: {error}"}


def ort_default(job: Job) -> Figures:
    def write(model: onnx.ModelProto, target: Path) -> None:
        runs = iter(job.calibration_runs())
        onnx.save(model, target)
        quantization.quant_pre_process(target, target, skip_symbolic_shape=True)
        reader = SimpleNamespace(get_next=lambda: next(runs, None))
        quantization.quantize_static(target, target, reader)

    return _baseline(job, "onnxruntime", write)


def nncf_default(job: Job) -> Figures:
    os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")  # or it reports its use
    nncf = importlib.import_module("nncf")
    kind = None if job.model.loader == "timm" else nncf.ModelType.TRANSFORMER

    def write(model: onnx.ModelProto, target: Path) -> None:
        runs = job.calibration_runs()
        result = nncf.quantize(model, nncf.Dataset(runs), subset_size=len(runs), model_type=kind)
        onnx.save(result, target)

    return _baseline(job, "nncf", write)


STEPS = {
    "download": download,
    "quantize": quantize,
    "validate": validate,
    "ort": ort_default,
    "nncf": nncf_default,
}


def download_int8(model: Generative, folder: Path) -> Figures:
    decoders.write_int8(model, folder / "int8.onnx")
    return {"bytes": (folder / "int8.onnx").stat().st_size}


def validate_int8(model: Generative, folder: Path) -> Figures:
    return _validated(folder / "int8.onnx", folder / "fast.onnx", decoders.inputs(model))


GENERATIVE_STEPS = {"download": download_int8, "validate": validate_int8}

"""Does each kind of kernel run on this GPU, and agree with the stock runtime?"""

from __future__ import annotations

import functools

from benchmarks.gpu_check.job import Job, Stop
from onnxopt.custom_ops.lowering.registry import KERNELS
from onnxopt.diagnosis import DoctorReport, doctor
from onnxopt.models.model_files import load
from onnxopt.models.regions import read_regions
from onnxopt.pipeline.optimizer import optimize_model
from onnxopt.validation.report import ValidationReport
from onnxopt.validation.validator import validate

PREFIX = "kernel/"


def jobs(timeout: float) -> list[Job]:
    """Return `doctor`, and a job for each kernel that lowering knows."""
    kernels = [Job(PREFIX + k.name, functools.partial(_check, k.name), timeout) for k in KERNELS]
    return [Job("doctor", _doctor, timeout), *kernels]


def _doctor() -> DoctorReport:
    report = doctor()
    for finding in report.findings:
        print(f"{finding.subject}: {finding.status}: {finding.detail}")
    if problems := [finding for finding in report.findings if finding.status == "problem"]:
        raise Stop("failed", f"{problems[0].subject}: {problems[0].detail}", report)
    return report


def _check(name: str) -> ValidationReport:
    """Validation launches every kernel in the file by itself, and then through the provider."""
    from tests.custom_ops.samples import SAMPLES

    model, feeds = SAMPLES[name]()
    fast = optimize_model(load(model), shape={key: array.shape for key, array in feeds.items()})
    if not any(k.name == name for region in read_regions(fast) for k in region.plan.kernels):
        raise Stop("failed", "its sample does not reach it on this GPU")
    report = validate(model, fast, inputs=[feeds], executor="gpu")
    if not report.passed:
        raise Stop("failed", report.failures[0], report)
    return report

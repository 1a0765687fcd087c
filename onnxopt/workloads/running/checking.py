"""Rewrite one case's model, check it, and on a GPU time it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx

from onnxopt.errors import InvalidInputError
from onnxopt.external_data import byte_count
from onnxopt.inspection import inspect
from onnxopt.interpretation import interpret
from onnxopt.model_files import Model
from onnxopt.optimizer import optimize_model
from onnxopt.regions import read_regions
from onnxopt.runtime import session
from onnxopt.validation.report import ValidationReport
from onnxopt.validation.validator import validate
from onnxopt.workloads.case import METRIC_UNITS, Case, ModelFile, Tensor
from onnxopt.workloads.messages import unknown
from onnxopt.workloads.results import CaseResult, MetricValue
from onnxopt.workloads.running import measuring, pytorch
from onnxopt.workloads.running.machine import Machine
from onnxopt.workloads.running.settings import Settings
from onnxopt.workloads.running.subjects import Subject, make_subject

_MOSTLY = 0.5


def run_case(case: Case, machine: Machine, settings: Settings) -> CaseResult:
    """Return all that there is to know of a case. Only one that passes is timed."""
    cut = not (machine.on_gpu or settings.full_size)
    subject = make_subject(case, cut=cut, device_bytes=machine.device_bytes)
    shapes = {name: feed.shape for name, feed in subject.feeds.items()}
    optimized = optimize_model(subject.model, arch=machine.arch, shape=shapes)
    result = _check(case, subject, optimized, machine)
    if result.verdict != "pass" or machine.ceilings is None:
        return result
    result = measuring.add_times(result, subject, optimized, settings.seconds)
    result = measuring.add_rates(result, case.metrics, machine.ceilings)
    return measuring.add_sweep(result, subject, case.tiles) if settings.tune else result


def _check(case: Case, subject: Subject, optimized: Model, machine: Machine) -> CaseResult:
    inspection = inspect(optimized)
    result = replace(
        CaseResult.of(case, "fail"),
        cut=subject.cut,
        kernels=tuple(
            s.kernel for region in inspection.regions for s in region.steps if s.launches
        ),
        launches=inspection.launches,
        metrics=tuple(
            MetricValue(m.name, m.amount, METRIC_UNITS[m.type][0], None) for m in case.metrics
        ),
    )
    if not inspection.full_gpu:
        left = (f"{node.op_type} {node.name!r}: {node.reason}" for node in inspection.stock[:3])
        return replace(result, detail=f"left on the stock runtime: {'; '.join(left)}")
    if subject.graph is not None:
        operations, bytes_moved = subject.graph.operations, subject.graph.bytes_moved
    else:
        operations, bytes_moved = _survey_file(case, subject, optimized)
    validation = validate(subject.model, optimized, inputs=subject.feeds)
    failures = list(validation.failures)
    if not failures and not validation.kernels:
        failures.append("no kernel ran")
    mismatches = sum(kernel.mismatches for kernel in validation.kernels)
    wrong = None if failures else _ask_pytorch(subject, optimized, machine)
    if wrong:
        failures.append(f"{wrong:,} elements differ from PyTorch's")
    return replace(
        result,
        verdict="fail" if failures else "pass",
        detail="; ".join(failures),
        elements=sum(kernel.elements for kernel in validation.kernels),
        mismatches=mismatches if mismatches or validation.passed else None,
        pytorch_mismatches=wrong,
        warnings=_weaknesses(validation, subject),
        operations=operations,
        bytes_moved=bytes_moved,
    )


def _ask_pytorch(subject: Subject, optimized: Model, machine: Machine) -> int | None:
    if subject.graph is None or not pytorch.is_oracle(subject.calls) or not pytorch.is_installed():
        return None
    feeds = subject.feeds
    (ours,) = session(optimized).run(None, feeds) if machine.on_gpu else interpret(optimized, feeds)
    return pytorch.count_mismatches(subject.calls[0], subject.graph, feeds, ours)


def _weaknesses(validation: ValidationReport, subject: Subject) -> tuple[str, ...]:
    if subject.graph is not None and subject.graph.result.size == 1:
        return ()
    warnings = []
    for output in validation.outputs:
        label = "the output" if len(validation.outputs) == 1 else f"output {output.name!r}"
        if output.constant:
            warnings.append(f"{label} is constant, so the case proves little")
        elif (share := output.saturated_share or 0) > _MOSTLY:
            warnings.append(f"{share:.0%} of {label} is saturated, so the case proves little")
    return tuple(warnings)


def _survey_file(case: Case, subject: Subject, optimized: Model) -> tuple[int, int]:
    """Check a model's declared outputs, and return its operations and its least bytes."""
    assert isinstance(case.work, ModelFile)
    operations = 0
    tensors = {name: Tensor(feed.dtype.name, feed.shape) for name, feed in subject.feeds.items()}
    for region in read_regions(optimized):
        sizes = region.plan.evaluate([tensors[port.name].shape for port in region.plan.inputs])
        operations += sum(sizes[step.operations] for step in region.plan.steps)
        for port in region.plan.outputs:
            dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(port.dtype)).name
            tensors[port.name] = Tensor(dtype, tuple(sizes[size] for size in port.shape))
    graph = subject.model.proto.graph
    outputs = {value.name: tensors[value.name] for value in graph.output if value.name in tensors}
    first_axis = 1 if subject.cut else 0
    for name, declared in case.work.outputs.items():
        if name not in outputs:
            raise InvalidInputError(f"outputs: {unknown('output', name, outputs)}")
        actual = outputs[name]
        if (declared.dtype, declared.shape[first_axis:]) != (
            actual.dtype,
            actual.shape[first_axis:],
        ):
            raise InvalidInputError(
                f"outputs.{name}: declared as {declared.dtype} {list(declared.shape)}, "
                f"but the model gives {actual.dtype} {list(actual.shape)}"
            )
    weights = sum(map(byte_count, graph.initializer))
    return operations, weights + sum(tensor.nbytes for tensor in tensors.values())

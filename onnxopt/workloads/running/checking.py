"""Rewrite one case's model, check it, and on a GPU time it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from onnxopt.benchmark.direct_sweep import sweep_direct
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.errors import InvalidInputError, OnnxOptError
from onnxopt.models.external_data import byte_count
from onnxopt.models.model_files import Model
from onnxopt.models.regions import read_regions
from onnxopt.pipeline import optimizer
from onnxopt.pipeline.analysis import analyze
from onnxopt.pipeline.inspection import InspectReport
from onnxopt.workloads.case import METRIC_UNITS, Case, ModelFile, TensorSpec
from onnxopt.workloads.messages import unknown
from onnxopt.workloads.results import CaseResult, MetricValue
from onnxopt.workloads.running import measuring
from onnxopt.workloads.running.machine import Machine
from onnxopt.workloads.running.references import check_results
from onnxopt.workloads.running.settings import Settings
from onnxopt.workloads.running.subjects import Subject, make_subject


def run_case(case: Case, machine: Machine, settings: Settings) -> CaseResult:
    """Return all that there is to know of a case. Only one that passes is timed."""
    cut = not (machine.on_gpu or settings.full_size)
    subject = make_subject(case, cut=cut, device_bytes=machine.device_bytes)
    shapes = {name: feed.shape for name, feed in subject.feeds.items() if feed.size}
    compiling = optimizer.Settings(arch=machine.archs, shape=shapes)
    # A model file is optimized as `optimize-model` would. A float operator is there to be tested.
    analysis = analyze(subject.model, float_models=subject.graph is not None)
    optimized = optimizer.optimize_analysis(analysis, compiling)
    result = _check(case, subject, optimized, machine)
    if result.verdict != "pass" or machine.ceilings is None:
        return result
    try:
        result = measuring.add_our_times(result, subject, optimized.model, settings.seconds)
        result = measuring.add_rates(result, case.metrics, machine.ceilings)
        if settings.tune:
            result = replace(result, sweep=sweep_direct(subject.model, case.tiles, shapes))
    except OnnxOptError as error:
        return replace(result, verdict="fail", detail=f"right, but failed when timed: {error}")
    return measuring.add_baseline_times(result, subject, settings.seconds)


def _check(
    case: Case, subject: Subject, optimized: optimizer.Optimized, machine: Machine
) -> CaseResult:
    inspection = optimized.inspect()
    steps = [step for region in inspection.regions for step in region.steps if step.launches]
    left = _describe_fallbacks(inspection)
    result = replace(
        CaseResult.of(case, "fail"),
        inputs={name: feed.shape for name, feed in subject.feeds.items()},
        cut=subject.cut,
        kernels=tuple(kernel for step in steps for kernel in step.kernel.split(", ")),
        metrics=tuple(
            MetricValue(m.name, m.amount, METRIC_UNITS[m.type][0], None) for m in case.metrics
        ),
    )
    # Nodes of a whole model may fall back, but an operator that does has not been tested.
    if not inspection.regions or (left and subject.graph):
        return replace(result, detail=left or "the model computes nothing")
    operations, bytes_moved = _amount_of_work(case, subject, optimized.model)
    findings = check_results(subject, optimized.model, machine.executor, case.stated)
    return replace(
        result,
        verdict="fail" if findings.failures else "pass",
        detail="; ".join(findings.failures),
        elements=findings.elements,
        mismatches=findings.mismatches,
        stated_mismatches=findings.stated_mismatches,
        pytorch_mismatches=findings.pytorch_mismatches,
        warnings=tuple(filter(None, [left, *findings.warnings])),
        operations=operations,
        bytes_moved=bytes_moved,
    )


def _describe_fallbacks(inspection: InspectReport) -> str:
    if not inspection.stock:
        return ""
    named = [f"{node.op_type} {node.name!r}: {node.reason}" for node in inspection.stock[:3]]
    rest = [f"and {len(inspection.stock) - 3} more"] if inspection.stock[3:] else []
    # Known-gaps files match this wording.
    return f"left on the stock runtime: {'; '.join(named + rest)}"


def _amount_of_work(case: Case, subject: Subject, optimized: Model) -> tuple[int, int]:
    """Return the operations and the least bytes of one run. Checks a model's declared outputs."""
    if subject.graph is not None:
        return subject.graph.operations, subject.graph.bytes_moved
    assert isinstance(case.work, ModelFile)
    graph = subject.model.proto.graph
    names = [value.name for value in graph.output if value.type.HasField("tensor_type")]
    outputs = dict(zip(names, subject.stock_values(names), strict=True))
    _check_declared(case.work.outputs, outputs, first_axis=1 if subject.cut else 0)
    operations = 0
    for region in read_regions(optimized):
        sizes = region.plan.evaluate([array.shape for array in subject.region_inputs(region)])
        operations += sum(sizes[step.operations] for step in region.plan.steps)
    tensors = sum(array.nbytes for array in (subject.feeds | outputs).values())
    return operations, tensors + sum(map(byte_count, graph.initializer))


def _check_declared(
    declared: Mapping[str, TensorSpec], outputs: Mapping[str, Array], *, first_axis: int
) -> None:
    for name, tensor in declared.items():
        if name not in outputs:
            raise InvalidInputError(f"outputs: {unknown('output', name, outputs)}")
        actual = outputs[name]
        if tensor.dtype != actual.dtype or tensor.shape[first_axis:] != actual.shape[first_axis:]:
            raise InvalidInputError(
                f"outputs.{name}: declared as {tensor.dtype} {list(tensor.shape)}, "
                f"but the model gives {actual.dtype} {list(actual.shape)}"
            )

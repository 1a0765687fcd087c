"""Hold a case's results against each reference that it has: the runtime, its spec and PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxopt.custom_ops.devices.executors import Executor, open_device
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.models.model_files import Model
from onnxopt.validation.interpretation import run_on
from onnxopt.validation.on_gpu import run_provider
from onnxopt.validation.reference.graph import Reference
from onnxopt.validation.reference.stock import StockError
from onnxopt.validation.report import MOSTLY_SATURATED, NOTHING_COMPARED, ValidationReport
from onnxopt.validation.validator import validate
from onnxopt.workloads.case import StatedOutput
from onnxopt.workloads.running import pytorch, stated
from onnxopt.workloads.running.subjects import Subject


@dataclass
class Findings:
    """A count of mismatches is None where that reference was not asked."""

    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    elements: int = 0
    mismatches: int | None = None
    stated_mismatches: int | None = None
    pytorch_mismatches: int | None = None


def check_results(
    subject: Subject, optimized: Model, executor: Executor, outputs: Mapping[str, StatedOutput]
) -> Findings:
    """Run `optimized`, and compare. `outputs` are those that the spec states."""
    checker = _Checker(subject, optimized, executor)
    findings = checker.findings
    if outputs and (reason := subject.why_not_as_stated):
        findings.warnings.append(f"its stated outputs were not checked: {reason}")
        outputs = {}
    if outputs.keys() == subject.output_names.keys() and checker.stock_outputs is None:
        findings.warnings.append("the stock runtime cannot run it, so its spec is the reference")
    else:
        checker.compare_with_ort()
    if outputs and not findings.failures:
        checker.compare_with_spec(outputs)
    if not findings.failures:
        checker.compare_with_pytorch()
    return findings


class _Checker:
    def __init__(self, subject: Subject, optimized: Model, executor: Executor) -> None:
        self._subject, self._optimized, self._executor = subject, optimized, executor
        self.findings = Findings()

    @functools.cached_property
    def our_outputs(self) -> dict[str, Array]:
        model, feeds = self._optimized, self._subject.feeds
        if self._executor == "gpu":
            results = run_provider(model, feeds)
        else:
            with open_device(self._executor) as device:
                results = run_on(device, model, feeds, lambda *part: Reference(*part).values)
        by_name = dict(zip((y.name for y in model.proto.graph.output), results, strict=True))
        return {written: by_name[name] for written, name in self._subject.output_names.items()}

    @functools.cached_property
    def stock_outputs(self) -> dict[str, Array] | None:
        """None where the stock runtime cannot run the case."""
        names = self._subject.output_names
        try:
            return dict(zip(names, self._subject.stock_values(list(names.values())), strict=True))
        except StockError:
            return None

    def compare_with_ort(self) -> None:
        subject, findings = self._subject, self.findings
        report = validate(
            subject.model, self._optimized, inputs=[subject.feeds], executor=self._executor
        )
        findings.failures += report.failures
        if set(report.failures) <= {NOTHING_COMPARED} and self._is_rightly_empty():
            findings.failures.clear()
            findings.warnings.append("the output is empty, so only its shape was checked")
        elif report.passed and not report.kernels:
            findings.failures.append("no kernel ran")
        else:
            findings.warnings += _weaknesses(report, subject)
        findings.elements = sum(kernel.elements for kernel in report.kernels)
        mismatches = sum(kernel.mismatches for kernel in report.kernels)
        findings.mismatches = mismatches if mismatches or not findings.failures else None

    def _is_rightly_empty(self) -> bool:
        graph = self._subject.graph
        if graph is None or any(output.size for output in graph.outputs.values()):
            return False
        return all(self.our_outputs[name].shape == y.shape for name, y in graph.outputs.items())

    def compare_with_spec(self, outputs: Mapping[str, StatedOutput]) -> None:
        difference = stated.compare(outputs, self.our_outputs)
        self.findings.stated_mismatches = difference.mismatches
        self.findings.elements = self.findings.elements or difference.elements
        if not difference.mismatches:
            return
        failure = difference.description
        if self.stock_outputs and stated.compare(outputs, self.stock_outputs).mismatches:
            failure += "; the stock runtime, which we follow, does not give what is stated either"
        self.findings.failures.append(failure)

    def compare_with_pytorch(self) -> None:
        calls, graph = self._subject.calls, self._subject.graph
        if graph is None or not pytorch.is_oracle(calls) or not pytorch.is_installed():
            return
        (ours,) = self.our_outputs.values()
        wrong = pytorch.count_mismatches(calls[0], graph, self._subject.feeds, ours)
        self.findings.pytorch_mismatches = wrong
        if wrong:
            self.findings.failures.append(f"{wrong:,} elements differ from PyTorch's")


def _weaknesses(report: ValidationReport, subject: Subject) -> list[str]:
    outputs = subject.graph.outputs.values() if subject.graph else ()
    single_numbers = {output.name for output in outputs if output.size == 1}
    written = {name: written for written, name in subject.output_names.items()}
    warnings = []
    for output in report.outputs:
        if output.name in single_numbers:
            continue
        label = "the output" if len(report.outputs) == 1 else f"output {written[output.name]!r}"
        if output.constant:
            warnings.append(f"{label} is constant, so the case proves little")
        elif (share := output.saturated_share or 0) > MOSTLY_SATURATED:
            warnings.append(f"{share:.0%} of {label} is saturated, so the case proves little")
    return warnings

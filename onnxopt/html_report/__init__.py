"""Reports as one self-contained HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from onnxopt.benchmark.report import BenchReport
from onnxopt.html_report.case_pages import cases_page
from onnxopt.html_report.model_pages import bench_page, validation_page
from onnxopt.html_report.network_page import network_page
from onnxopt.pipeline.report import InspectReport
from onnxopt.validation.report import ValidationReport
from onnxopt.workloads.results import RunReport


def render(report: InspectReport | ValidationReport | BenchReport | RunReport) -> str:
    """Return the page for a report of `inspect`, `validate`, `bench` or `cases run`."""
    if isinstance(report, InspectReport):
        return network_page(report)
    if isinstance(report, ValidationReport):
        return validation_page(report)
    return bench_page(report) if isinstance(report, BenchReport) else cases_page(report)

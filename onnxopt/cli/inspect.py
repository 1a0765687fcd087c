"""`onnxopt inspect`, and its tables."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from onnxopt.cli.options import (
    Freeze,
    RequireFullGpu,
    check_outputs,
)
from onnxopt.cli.output import (
    JsonFile,
    print_table,
    say,
    write_json,
)
from onnxopt.cli.phrases import count, shortened, some
from onnxopt.errors import OnnxOptError
from onnxopt.models.model_files import load
from onnxopt.pipeline.inspection import InspectReport, StepReport, inspect


def inspect_command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An original or optimized model.")],
    freeze_initializers: Freeze = False,
    require_full_gpu: RequireFullGpu = False,
    json: JsonFile = None,
) -> None:
    """Show what fuses into which kernel, what stays on the stock runtime, and why."""
    source = load(model)
    check_outputs([json], [model], [source])
    report = inspect(source, freeze_initializers=freeze_initializers)
    write_json(json, "inspect", report)
    print_inspection(report)
    if not all(region.intact for region in report.regions):
        raise OnnxOptError("the model was edited after it was optimized; optimize it again")
    if require_full_gpu and not report.full_gpu:
        raise OnnxOptError(left_behind(report))


def left_behind(report: InspectReport) -> str:
    """Return why --require-full-gpu fails."""
    return f"--require-full-gpu: {count(len(report.stock), 'node')} left on the stock runtime"


def print_inspection(report: InspectReport) -> None:
    """Print each region's steps, then what is left."""
    for region in report.regions:
        steps = (step for step in region.steps if step.launches or step.nodes)
        rows = ((s.kernel or "none", s.launches, _operators(s), shortened(s.output)) for s in steps)
        title = f"{region.name}: {some(region.inputs)} -> {some(region.outputs)}"
        print_table(title, ("kernel", ">launches", "operators", "makes"), rows)
        if region.archs:
            say(f"Compiled for {', '.join(region.archs)}.")
        if not region.intact:
            say(f"{region.name} was edited after it was optimized.", "red")
    print_coverage(report)


def _operators(step: StepReport) -> str:
    abbreviations = {"QuantizeLinear": "Q", "DequantizeLinear": "DQ"}
    names = (abbreviations.get(name, name) for name in step.operators)
    return " ".join(names) or "(part of a later step)"


def print_coverage(report: InspectReport) -> None:
    """Print what stays on the stock runtime, the share on the GPU, and how to get the rest."""
    groups: dict[tuple[str, str], list[str]] = {}
    for node in report.stock:
        groups.setdefault((node.op_type, node.reason), []).append(node.name)
    if groups:
        rows = ((op, len(names), reason, some(names)) for (op, reason), names in groups.items())
        print_table("On the stock runtime", ("operator", ">count", "reason", "nodes"), rows)
    share = report.gpu_share if report.full_gpu else min(report.gpu_share, 0.999)
    say(
        f"{share:.1%} of the arithmetic runs on the GPU, in {count(len(report.regions), 'region')} "
        f"and {count(report.launches, 'launch', 'launches')}.",
        "bold",
    )
    for advice in report.advice:
        say(advice, "yellow")

"""`onnxopt inspect`: the short form, and the tables behind it."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from onnxopt.cli.options import Freeze, InputShapes, RequireFullGpu, check_outputs, one_shape_set
from onnxopt.cli.output import HtmlFile, JsonFile, print_table, say, write_html, write_json
from onnxopt.cli.phrases import count, shapes_text, shortened, some
from onnxopt.errors import OnnxOptError
from onnxopt.html_report import wording
from onnxopt.models.model_files import load
from onnxopt.pipeline.inspection import inspect
from onnxopt.pipeline.report import Cause, InspectReport, StepReport

_CAUSES_SHOWN = 3
_STEPS_THAT_FIT = 6  # on one screen, beside a cause
_STYLES = {"good": "bold green", "warn": "bold yellow", "bad": "bold red"}


def inspect_command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An original or optimized model.")],
    everything: Annotated[
        bool, typer.Option("--all", help="List every kernel, crossing tensor and fallback node.")
    ] = False,
    shape: InputShapes = None,
    freeze_initializers: Freeze = False,
    require_full_gpu: RequireFullGpu = False,
    json: JsonFile = None,
    html: HtmlFile = None,
) -> None:
    """Tell whether optimizing will help, what falls back to ONNX Runtime, and what to do."""
    shapes, source = one_shape_set(shape), load(model, hold_weights=True)
    check_outputs([json, html], [model], [source])
    report = inspect(source, freeze_initializers=freeze_initializers, shape=shapes)
    write_json(json, "inspect", report)
    write_html(html, report)
    if everything:
        print_inspection(report)
    else:
        print_summary(report)
        steps = sum(len(region.steps) for region in report.regions)
        if steps <= _STEPS_THAT_FIT and len(report.regions) == 1 and len(report.causes) <= 1:
            _print_kernels(report)
        elif report.outlook != "float model":
            say("--all lists every kernel and node, and --html FILE draws them.", "dim")
    if edited := [region.name for region in report.regions if not region.intact]:
        raise OnnxOptError(f"{some(edited)} was edited after it was optimized; optimize it again")
    if require_full_gpu and not report.full_gpu:
        raise OnnxOptError(full_gpu_failure(report))


def full_gpu_failure(report: InspectReport) -> str:
    """Return why --require-full-gpu fails."""
    return f"--require-full-gpu: {count(len(report.stock), 'node')} would fall back to ONNX Runtime"


def print_summary(report: InspectReport, most_causes: int = _CAUSES_SHOWN) -> None:
    """Print the verdict and its largest causes, which fit one screen."""
    say(report.verdict, _STYLES[wording.TONES[report.outlook]])
    for warning in report.warnings:
        say(f"Warning: {warning}", "bold yellow")
    if report.outlook == "float model":
        for advice in report.advice:
            say(advice, "yellow")
        return
    shapes = [shapes_text({name: shape}) for name, shape in report.shapes.items() if shape]
    if report.regions and shapes:
        say(f"Counted for {some(shapes)}.")
    if report.crossings:
        say(wording.crossing_traffic(report.crossings))
    if report.kv_cache:
        say(wording.cache_traffic(report.kv_cache), "yellow")
    if report.uncounted:
        say(f"The cost of {some(report.uncounted)} is unknown.")
    if report.causes:
        say("")
        say(f"Falls back to ONNX Runtime: {count(len(report.stock), 'node')}", "bold")
    given: set[str] = set()
    for cause in report.causes[:most_causes]:
        _print_cause(cause)
        for advice in cause.advice:
            if advice not in given:
                say(f"{'':8}{advice}", "yellow")
        given.update(cause.advice)
    if rest := report.causes[most_causes:]:
        operators = list(dict.fromkeys(name for cause in rest for name in cause.operators))
        say(f"{'':8}And {count(len(rest), 'smaller cause')}: {some(operators)}.")


def _print_cause(cause: Cause) -> None:
    say(f"{wording.share(cause):>6}  {some(cause.operators)}: {cause.reason}")
    names = shortened(cause.nodes[0])
    if cause.nodes[1:]:
        names += f" and {len(cause.nodes) - 1} more"
    if cause.followers:
        names += f"; this also keeps {count(len(cause.followers), 'other node')}"
    say(f"{'':8}{names}", "dim")


def print_inspection(report: InspectReport) -> None:
    """Print all causes, and then every kernel, crossing tensor and fallback node."""
    print_summary(report, len(report.causes))
    _print_kernels(report)
    if report.crossings:
        crossings = (
            (shortened(c.tensor), c.region, c.direction, wording.size(c.bytes))
            for c in report.crossings
        )
        print_table("Crossing tensors", ("tensor", "region", "way", ">size"), crossings)
    for number, cause in enumerate(report.causes):
        nodes = (node for node in report.stock if node.cause == number)
        rows = ((shortened(node.name), node.op_type, node.reason) for node in nodes)
        print_table(f"Because of {some(cause.operators)}", ("node", "operator", "reason"), rows)


def _print_kernels(report: InspectReport) -> None:
    say("")
    for region in report.regions:
        steps = (step for step in region.steps if step.launches or step.nodes)
        rows = ((s.kernel or "none", s.launches, _operators(s), shortened(s.output)) for s in steps)
        title = f"{region.name}: {some(region.inputs)} -> {some(region.outputs)}"
        print_table(title, ("kernel", ">launches", "operators", "makes"), rows)
    if archs := wording.archs(report):
        say(f"Compiled for {archs}.")


def _operators(step: StepReport) -> str:
    return " ".join(map(wording.operator, step.operators)) or "(part of a later step)"

"""`onnxopt validate`, and its tables."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from onnxopt.cli.options import (
    InputShapes,
    Optimized,
    Original,
    check_outputs,
    one_shape_set,
)
from onnxopt.cli.output import (
    HtmlFile,
    JsonFile,
    plain,
    print_table,
    progress_bars,
    say,
    write_html,
    write_json,
)
from onnxopt.cli.phrases import count, shapes_text
from onnxopt.custom_ops.devices.executors import Executor
from onnxopt.errors import OnnxOptError
from onnxopt.models.model_files import load
from onnxopt.validation.report import Agreement, KernelResult, ValidationReport
from onnxopt.validation.validator import validate

InputData = Annotated[
    list[Path] | None,
    typer.Option(
        "--inputs",
        metavar="PATH",
        help="Real data: an .npz, .npy or .pb file, or a folder of those; repeatable.",
    ),
]
SampleLimit = Annotated[
    int | None,
    typer.Option("--samples", metavar="N", help="Use only the first N samples of --inputs."),
]
ExecutorChoice = Annotated[
    Executor | None,
    typer.Option(
        "--executor",
        help="What runs the kernels. By default a GPU, or with none the simulator.",
    ),
]


def validate_command(
    original: Original,
    optimized: Optimized,
    inputs: InputData = None,
    samples: SampleLimit = None,
    shape: InputShapes = None,
    seed: Annotated[int, typer.Option(help="The seed of the data, without --inputs.")] = 0,
    executor: ExecutorChoice = None,
    json: JsonFile = None,
    html: HtmlFile = None,
) -> None:
    """Check that an optimized model gives the original's results, kernel by kernel."""
    shapes, models = one_shape_set(shape), (load(original), load(optimized))
    check_outputs([json, html], [original, optimized, *(inputs or ())], models)
    with progress_bars() as progress:
        report = validate(
            *models,
            inputs=inputs or None,
            samples=samples,
            shape=shapes,
            seed=seed,
            executor=executor,
            progress=progress,
        )
    write_json(json, "validate", report)
    write_html(html, report)
    print_validation(report)
    raise typer.Exit(0 if report.passed else OnnxOptError.exit_status)


def print_validation(report: ValidationReport) -> None:
    """Print each kernel, the outputs, and the verdict."""
    if report.kernels:
        headers = ("step", "makes", "rule", ">elements", ">differ", ">largest", ">mismatches")
        print_table(f"Kernels, run by {report.executor}", headers, map(_kernel_row, report.kernels))
    if report.outputs:
        headers_ = ("output", "compared", ">identical", ">largest difference", ">top-1")
        print_table("End to end", headers_, _output_rows(report))
    if report.shapes:
        source = "given" if report.seed is None else f"from seed {report.seed}"
        batches = f", in {report.batches} batches" if report.batches > 1 else ""
        if report.edge_case_shapes:
            batches = f", then {shapes_text(report.edge_case_shapes)} with edge cases"
            batches += ", then an empty KV cache" * (report.batches > 2)
        say(f"Inputs {source}: {shapes_text(report.shapes)}{batches}.")
    if report.kernels:
        say(f"{report.coverage} {report.blind_spots}", "yellow" if report.kernels_not_run else "")
    for note in report.notes:
        say(note, "yellow")
    if report.passed and report.outputs:
        say(report.end_to_end, "bold yellow" if report.has_large_difference else "")
    for failure in report.failures:
        say(f"FAILED: {failure}.", "bold red")
    if report.passed:
        say(f"PASSED: {tally(report)}.", "bold green")


def tally(report: ValidationReport) -> str:
    """Return what a validation that passed has shown."""
    if not report.kernels:
        return "both models hold the same graph and weights"
    identical = sum(not kernel.different for kernel in report.kernels)
    checked = (
        f"{count(len(report.kernels), 'step')} checked on {report.executor}, "
        f"{identical} identical to the reference and none beyond its rule"
    )
    if report.has_large_difference:
        return f"{checked}; but the outputs differ widely from the reference's, as noted above"
    if report.default_differs:
        return f"{checked}; but a default CPU session gives other outputs, as noted above"
    if report.outputs and all(output.default_session for output in report.outputs):
        return f"{checked}; a default CPU session gives the same outputs"
    return checked


def _kernel_row(kernel: KernelResult) -> tuple[object, ...]:
    is_of_one_target = bool(kernel.mismatches and kernel.target)
    return (
        ", ".join([kernel.kind, *["forced"] * kernel.forced, *[kernel.target] * is_of_one_target]),
        kernel.output,
        kernel.rule,
        f"{kernel.elements:,}",
        f"{kernel.different:,}",
        f"{kernel.largest_difference:.3g}",
        plain(f"{kernel.mismatches:,}", "bold red" if kernel.mismatches else "green"),
    )


def _output_rows(report: ValidationReport) -> Iterator[tuple[str, ...]]:
    for output in report.outputs:
        yield output.name, "onnxopt with the reference", *_agreement_cells(output.ours)
        if output.default_session:
            yield "", "onnxopt with a default session", *_agreement_cells(output.default_session)
        if output.stock_spread:
            yield "", "unoptimized stock with the reference", *_agreement_cells(output.stock_spread)
        if own := output.stock_sensitivity:
            yield "", "stock, 1 ULP off, with the reference", *_agreement_cells(own)


def _agreement_cells(agreement: Agreement) -> tuple[str, str, str]:
    steps, top1, samples = agreement.largest_steps, agreement.top1_matches, agreement.samples
    return (
        f"{agreement.identical_samples} of {samples}",
        f"{agreement.largest_difference:.3g}" if steps is None else f"{steps:g} LSB",
        "" if top1 is None else f"{top1} of {samples}",
    )

"""The commands about models and the machine. Their docstrings are their help."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from onnxopt import html_report
from onnxopt.benchmark.comparison import bench
from onnxopt.benchmark.report import BenchReport
from onnxopt.cli import tables
from onnxopt.cli.options import (
    Archs,
    Freeze,
    InputShapes,
    Optimized,
    Original,
    RequireFullGpu,
    check_outputs,
    one_shape_set,
    shape_sets,
)
from onnxopt.cli.output import HtmlFile, JsonFile, progress_bars, say, write_json
from onnxopt.diagnosis import doctor
from onnxopt.errors import OnnxOptError, UnavailableError
from onnxopt.models.model_files import load, save
from onnxopt.pipeline.inspection import InspectReport, inspect
from onnxopt.pipeline.optimizer import TUNE_SECONDS, optimize_model
from onnxopt.support import atomic
from onnxopt.validation.report import ValidationReport
from onnxopt.validation.validator import validate
from onnxopt.workloads.demo import demo_model


@dataclass(frozen=True)
class OptimizeReport:
    """What `optimize` did."""

    input: str
    output: str | None  # None where --require-full-gpu kept it from being written
    seconds: float
    inspection: InspectReport


@dataclass(frozen=True)
class DemoReport:
    """What `demo` found. It has timings only where there is a GPU."""

    inspection: InspectReport
    validation: ValidationReport
    bench: BenchReport | None


def optimize_command(
    model: Original,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.onnx", help="Where to write the result.")
    ],
    arch: Archs = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=AxBxC",
            help="An input shape to choose kernels for; repeatable. Other shapes still run.",
        ),
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Measure kernels on the GPU.")] = False,
    tune_seconds: Annotated[
        float, typer.Option(metavar="S", help="Start no measurement after this time.")
    ] = TUNE_SECONDS,
    tuning_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Keep measurements here, and not in the cache folder."),
    ] = None,
    freeze_initializers: Freeze = False,
    require_full_gpu: RequireFullGpu = False,
    json: JsonFile = None,
) -> None:
    """Rewrite a model so that its int8 layers run on the GPU."""
    start = time.perf_counter()
    shapes, source = shape_sets(shape), load(model)
    check_outputs([output], [], [source])
    check_outputs([json, tuning_file], [model, output], [source])

    def write_report(written: Path | None, inspection: InspectReport) -> None:
        seconds = round(time.perf_counter() - start, 3)
        report = OptimizeReport(str(model), str(written) if written else None, seconds, inspection)
        write_json(json, "optimize", report)

    if require_full_gpu:  # found out before the minutes of compiling
        planned = inspect(source, freeze_initializers=freeze_initializers)
        if not planned.full_gpu:
            write_report(None, planned)
            tables.print_coverage(planned)
            raise OnnxOptError(f"{_left_behind(planned)}, so {output} was not written")
    with progress_bars() as progress:
        result = optimize_model(
            source,
            arch=arch or None,
            shape=shapes or None,
            tune=tune,
            tune_seconds=tune_seconds,
            tuning_file=tuning_file,
            freeze_initializers=freeze_initializers,
            progress=progress,
        )
    inspection = inspect(result, freeze_initializers=freeze_initializers)
    save(result, output)
    write_report(output, inspection)
    tables.print_coverage(inspection)
    archs = ", ".join(dict.fromkeys(a for region in inspection.regions for a in region.archs))
    if inspection.regions:
        say(f"Wrote {output} for {archs} in {time.perf_counter() - start:.1f} s.", "bold")
    else:
        say(f"Wrote {output} unchanged: nothing in it can be sped up.", "yellow")


def _left_behind(report: InspectReport) -> str:
    return (
        f"--require-full-gpu: {tables.count(len(report.stock), 'node')} left on the stock runtime"
    )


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
    tables.print_inspection(report)
    if not all(region.intact for region in report.regions):
        raise OnnxOptError("the model was edited after it was optimized; optimize it again")
    if require_full_gpu and not report.full_gpu:
        raise OnnxOptError(_left_behind(report))


def validate_command(
    original: Original,
    optimized: Optimized,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Real data, an array for each input.")
    ] = None,
    shape: InputShapes = None,
    seed: Annotated[int, typer.Option(help="The seed of the data, without --inputs.")] = 0,
    json: JsonFile = None,
    html: HtmlFile = None,
) -> None:
    """Check that an optimized model gives the original's results, kernel by kernel."""
    shapes, models = one_shape_set(shape), (load(original), load(optimized))
    check_outputs([json, html], [original, optimized, inputs], models)
    with progress_bars() as progress:
        report = validate(*models, inputs=inputs, shape=shapes, seed=seed, progress=progress)
    write_json(json, "validate", report)
    _write_html(html, report)
    tables.print_validation(report)
    raise typer.Exit(0 if report.passed else OnnxOptError.exit_status)


def bench_command(
    original: Original,
    optimized: Optimized,
    baseline: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="OTHER.onnx", help="Another rival, such as the fp16 model; repeatable."
        ),
    ] = None,
    shape: InputShapes = None,
    seconds: Annotated[float, typer.Option(help="Time spent on each timed figure.")] = 1.0,
    profile: Annotated[
        bool, typer.Option("--profile", help="Also time each launch alone, beside its floor.")
    ] = False,
    json: JsonFile = None,
    html: HtmlFile = None,
) -> None:
    """Validate an optimized model, then time it beside the stock runtime."""
    shapes, baselines = one_shape_set(shape), baseline or []
    paths = [original, optimized, *baselines]
    models = [load(path) for path in paths]
    check_outputs([json, html], paths, models)
    with progress_bars() as progress:
        report = bench(
            *models[:2],
            baseline=baselines,
            shape=shapes,
            seconds=seconds,
            profile=profile,
            progress=progress,
        )
    write_json(json, "bench", report)
    _write_html(html, report)
    tables.print_bench(report)


def _write_html(path: Path | None, report: ValidationReport | BenchReport) -> None:
    if path is not None:
        atomic.write_bytes(path, html_report.render(report).encode())


def doctor_command(json: JsonFile = None) -> None:
    """Check the driver, the GPUs, ONNX Runtime, the provider and Triton."""
    check_outputs([json], [])
    report = doctor()
    write_json(json, "doctor", report)
    tables.print_diagnosis(report)
    raise typer.Exit(0 if report.ready else UnavailableError.exit_status)


def demo_command(
    arch: Archs = None,
    keep: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write demo.onnx and demo.fast.onnx into this folder."),
    ] = None,
    json: JsonFile = None,
) -> None:
    """Optimize, inspect and validate a small built-in network, and time it if there is a GPU."""
    files = [keep / "demo.onnx", keep / "demo.fast.onnx"] if keep else []
    check_outputs([json, *files], [])
    original = load(demo_model())
    with progress_bars() as progress:
        optimized = optimize_model(original, arch=arch or None, progress=progress)
    for model, path in zip((original, optimized), files, strict=False):
        save(model, path)
    inspection = inspect(optimized)
    tables.print_inspection(inspection)
    with progress_bars() as progress:
        validation = validate(original, optimized, progress=progress)
    tables.print_validation(validation)
    timings = None
    if validation.passed and validation.on_gpu:
        with progress_bars() as progress:
            timings = bench(original, optimized, seconds=0.3, progress=progress)
        tables.print_bench(timings)
    elif validation.passed:
        say("Nothing was timed, since that needs a GPU.")
    write_json(json, "demo", DemoReport(inspection, validation, timings))
    raise typer.Exit(0 if validation.passed else OnnxOptError.exit_status)

"""`onnxopt optimize`, which is also `optimize-model`."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from onnxopt.cli.inspect import left_behind, print_coverage
from onnxopt.cli.options import (
    Archs,
    Freeze,
    Original,
    RequireFullGpu,
    check_outputs,
    shape_sets,
)
from onnxopt.cli.output import (
    JsonFile,
    progress_bars,
    say,
    write_json,
)
from onnxopt.errors import OnnxOptError
from onnxopt.models.model_files import load, save
from onnxopt.pipeline.inspection import InspectReport, inspect
from onnxopt.pipeline.optimizer import TUNE_SECONDS, optimize_model


@dataclass(frozen=True)
class OptimizeReport:
    """What `optimize` did."""

    input: str
    output: str | None  # None where --require-full-gpu kept it from being written
    seconds: float
    inspection: InspectReport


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
            print_coverage(planned)
            raise OnnxOptError(f"{left_behind(planned)}, so {output} was not written")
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
    print_coverage(inspection)
    archs = ", ".join(dict.fromkeys(a for region in inspection.regions for a in region.archs))
    if inspection.regions:
        say(f"Wrote {output} for {archs} in {time.perf_counter() - start:.1f} s.", "bold")
    else:
        say(f"Wrote {output} unchanged: nothing in it can be sped up.", "yellow")

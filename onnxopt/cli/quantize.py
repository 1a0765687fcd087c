"""`onnxopt quantize`, and its tables."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from onnxopt.cli.options import check_outputs
from onnxopt.cli.output import JsonFile, print_table, progress_bars, say, write_json
from onnxopt.cli.phrases import count, some
from onnxopt.cli.validate import InputData, SampleLimit
from onnxopt.models.model_files import Model, load, save
from onnxopt.quantizing.quantizer import quantize
from onnxopt.quantizing.report import OutputError, QuantizeReport

_LAYERS_SHOWN = 5


def quantize_command(
    model: Annotated[Path, typer.Argument(metavar="FLOAT.onnx", help="The float32 model.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.onnx", help="Where to write the result.")
    ],
    inputs: InputData = None,
    samples: SampleLimit = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Leave nodes in float: a name, a pattern like '/head/*', an operator; repeatable.",
        ),
    ] = None,
    dynamic: Annotated[
        bool,
        typer.Option("--dynamic", help="Find activations' ranges at run time; for transformers."),
    ] = False,
    json: JsonFile = None,
) -> None:
    """Make an int8 model of a float one with ONNX Runtime's quantizer, and report its error."""
    source = load(model)
    check_outputs([output, json], [model, *(inputs or ())], [source])
    with progress_bars() as progress:
        quantized, report = quantize(
            source,
            inputs or None,
            exclude=exclude or (),
            dynamic=dynamic,
            samples=samples,
            progress=progress,
        )
    save(Model(quantized), output)
    write_json(json, "quantize", report)
    _print_report(report)
    following = shlex.join(
        ["optimize-model", str(output), "-o", f"{output.with_suffix('')}.fast.onnx"]
    )
    say(f"Wrote {output}. Next: {following}", "bold")


def _print_report(report: QuantizeReport) -> None:
    if not report.dynamic:
        say(f"Calibrated on {count(report.calibration_samples, 'sample')}.")
    if report.excluded:
        say(f"Left {count(len(report.excluded), 'node')} in float: {some(report.excluded)}.")
    print_table(
        f"Against the float model, on {count(report.compared_samples, 'sample')}",
        ("output", ">relative error", ">largest difference", ">same top-1"),
        map(_output_row, report.outputs),
    )
    print_table(
        "The layers that lose the most by themselves",
        ("node", "operator", ">relative error"),
        (
            (layer.name, layer.op_type, f"{layer.relative_error:.1%}")
            for layer in report.layers[:_LAYERS_SHOWN]
        ),
    )
    say("--exclude NAME leaves a layer in float.")
    if not report.dynamic:
        say("A tensor between two layers is rounded until both are excluded.")
    for note in report.notes:
        say(note, "yellow")


def _output_row(output: OutputError) -> tuple[str, ...]:
    top1 = f"{output.top1_matches} of {output.predictions}" if output.predictions else ""
    return output.name, f"{output.relative_error:.1%}", f"{output.largest_difference:.3g}", top1

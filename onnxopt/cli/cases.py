"""`onnxopt cases`: list, run and compare the cases of specs."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from onnxopt import atomic, html_report, records
from onnxopt.cli.options import check_outputs
from onnxopt.cli.output import (
    REPORT_VERSION,
    HtmlFile,
    JsonFile,
    console,
    plain,
    print_table,
    progress_bars,
    say,
    write_json,
)
from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building.chains import build_chain
from onnxopt.workloads.case import Case, ModelFile, shape_text
from onnxopt.workloads.columns import columns, fit, to_csv
from onnxopt.workloads.comparison import compare
from onnxopt.workloads.gaps import KNOWN_GAPS
from onnxopt.workloads.messages import located
from onnxopt.workloads.reading.specs import read_specs, select, shipped_specs
from onnxopt.workloads.reading.text import parse_json, read_text
from onnxopt.workloads.results import FAILURES, RunReport, describe_left_out
from onnxopt.workloads.running.runner import run_cases
from onnxopt.workloads.running.settings import Settings

app = typer.Typer(help="Validate and bench the cases of a spec.", no_args_is_help=True)

Specs = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[SPEC]...",
        help="JSON specs, PyTorch operator logs or ONNX models. With none, onnxopt's own specs.",
        show_default=False,
    ),
]
Presets = Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Only this preset.")]
Tags = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Only cases with this tag.")
]
Names = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Only cases of this name.")
]
Op = Annotated[str | None, typer.Option(metavar="NAME", help="For cases that name no operator.")]


@dataclass(frozen=True)
class ListedCase:
    """A case as `list` shows it."""

    spec: str
    name: str
    preset: str
    tags: tuple[str, ...]
    work: str
    output: str


@dataclass(frozen=True)
class Listing:
    """The report of `list`."""

    cases: tuple[ListedCase, ...]
    left_out: dict[str, int]


@app.command("list")
def list_command(
    specs: Specs = None,
    preset: Presets = None,
    tag: Tags = None,
    name: Names = None,
    op: Op = None,
    json: JsonFile = None,
) -> None:
    """Check specs, and show their cases without running them."""
    check_outputs([json], specs or [])
    spec = read_specs(specs or shipped_specs(), op=op)
    cases = select(spec.cases, presets=preset or (), tags=tag or (), names=name or ())
    listing = Listing(tuple(map(_listed, cases)), spec.left_out)
    write_json(json, "cases.list", listing)
    for title in dict.fromkeys(case.spec for case in cases):
        rows = (
            (case.name, case.work, case.output, case.preset, " ".join(case.tags))
            for case in listing.cases
            if case.spec == title
        )
        print_table(title, ("case", "work", "output", "preset", "tags"), rows)
    say(f"Cases: {len(cases)}.")
    if spec.left_out:
        say(describe_left_out(spec.left_out))


def _listed(case: Case) -> ListedCase:
    if isinstance(case.work, ModelFile):
        work, output = str(case.work.path), ""
    else:
        result = build_chain(case.work).result
        work = ", ".join(call.op for call in case.work)
        output = f"{result.dtype} {shape_text(result.shape)}"
    return ListedCase(case.spec, case.name, case.preset, case.tags, work, output)


@app.command("run")
def run_command(
    specs: Specs = None,
    preset: Presets = None,
    tag: Tags = None,
    name: Names = None,
    op: Op = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Sweep the tiles of the direct convolution.")
    ] = False,
    full_size: Annotated[
        bool, typer.Option("--full-size", help="Cut no shape down, even with no GPU.")
    ] = False,
    seconds: Annotated[
        float, typer.Option(help="Time spent on each timed figure.")
    ] = Settings.seconds,
    timeout: Annotated[float, typer.Option(help="Seconds allowed for a case.")] = Settings.timeout,
    known_gaps: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own expected failures and skips.")
    ] = None,
    json: JsonFile = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the table as CSV.")
    ] = None,
    html: HtmlFile = None,
) -> None:
    """Rewrite, check and time each case. With no file and no selection, run the smoke preset."""
    for flag, value in (("--seconds", seconds), ("--timeout", timeout)):
        if not 0 < value <= 1e6:
            raise InvalidInputError(f"{flag} is {value:g}, expected above 0 and at most a million")
    gaps = known_gaps or KNOWN_GAPS
    spec = read_specs(specs or shipped_specs(), op=op)
    models = [case.work.path for case in spec.cases if isinstance(case.work, ModelFile)]
    check_outputs([json, csv, html], [*(specs or []), gaps, *models])
    presets = preset or ([] if specs or tag or name else ["smoke"])
    cases = select(spec.cases, presets=presets, tags=tag or (), names=name or ())
    reports = run_cases(cases, spec.left_out, gaps, Settings(full_size, tune, seconds, timeout))
    with contextlib.closing(reports):
        report = next(reports)
        try:
            with progress_bars() as progress:
                progress("cases", 0, len(cases))
                for report in reports:
                    _write_run(report, json, csv, html)
                    progress("cases", len(report.results), len(cases))
            if not cases:
                _write_run(report, json, csv, html)
        finally:  # an interrupted run shows what it has
            _print_run(report)
    raise typer.Exit(report.exit_status)


def _write_run(report: RunReport, json: Path | None, csv: Path | None, html: Path | None) -> None:
    write_json(json, "cases.run", report)
    if csv is not None:
        atomic.write_bytes(csv, to_csv(report))
    if html is not None:
        atomic.write_bytes(html, html_report.render(report).encode())


def _print_run(report: RunReport) -> None:
    tables = fit(columns(report), report, console.width)
    for title in dict.fromkeys(result.spec for result in report.results):
        results = [result for result in report.results if result.spec == title]
        for shown in tables:
            rows = (
                [plain(column.text(r), "red" * (r.verdict in FAILURES)) for column in shown]
                for r in results
            )
            print_table(title, [">" * column.numeric + column.title for column in shown], rows)
        for result in results:
            if result.detail:
                style = "red" if result.verdict in FAILURES else "yellow"
                first, *rest = result.detail.strip().split("\n")
                for line in (
                    f"{result.name}: {result.verdict}: {first}",
                    *(f"  {r}" for r in rest),
                ):
                    say(line, style)
            for warning in result.warnings:
                say(f"{result.name}: warning: {warning}", "yellow")
    if report.left_out:
        say(describe_left_out(report.left_out))
    for line in report.summary():
        say(line, "bold")


@app.command("compare")
def compare_command(
    old: Annotated[Path, typer.Argument(metavar="OLD.json", help="From `cases run --json`.")],
    new: Annotated[Path, typer.Argument(metavar="NEW.json", help="A later run.")],
    json: JsonFile = None,
) -> None:
    """Name the cases that got worse by more than the measured noise, and exit 1 if any did."""
    check_outputs([json], [old, new])
    comparison = compare(_read_run(old), _read_run(new))
    write_json(json, "cases.compare", comparison)
    for title, changes in (
        ("In one run only", comparison.unmatched),
        ("Improvements", comparison.improvements),
        ("Regressions", comparison.regressions),
    ):
        if changes:
            rows = ((change.spec, change.name, change.description) for change in changes)
            print_table(title, ("spec", "case", "change"), rows)
    for note in comparison.notes:
        say(note, "yellow")
    say(f"Regressions: {len(comparison.regressions)} of {comparison.compared} cases.", "bold")
    raise typer.Exit(1 if comparison.regressions else 0)


def _read_run(path: Path) -> RunReport:
    with located(str(path)):
        data = parse_json(read_text(path))
        if not isinstance(data, dict) or data.get("schema") != "onnxopt.cases.run":
            raise InvalidInputError("is not a report of `onnxopt cases run --json`")
        if data.get("version") != REPORT_VERSION:
            raise InvalidInputError(
                f"has version {data.get('version')}, and this onnxopt reads {REPORT_VERSION}"
            )
        return records.from_json(RunReport, data, "report")

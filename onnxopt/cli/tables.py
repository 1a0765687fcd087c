"""Reports as text for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from onnxopt.benchmark.report import BenchReport, Contender, Latency, LaunchProfile
from onnxopt.cli.output import plain, print_table, say
from onnxopt.diagnosis import DoctorReport
from onnxopt.pipeline.inspection import InspectReport, StepReport
from onnxopt.validation.report import Agreement, KernelResult, ValidationReport

_NAMES_SHOWN = 3
_NAME_END = 22
_STATUS_STYLES = {"ok": "green", "warning": "yellow", "problem": "red"}


def count(number: int, noun: str, plural: str = "") -> str:
    """Return a number with its noun."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(_short, names[:_NAMES_SHOWN])) + more


def _short(name: str) -> str:
    """Converters write names of hundreds of characters. `--json` keeps them whole."""
    return name if len(name) <= 2 * _NAME_END + 3 else f"{name[:_NAME_END]}...{name[-_NAME_END:]}"


def _operators(step: StepReport) -> str:
    abbreviations = {"QuantizeLinear": "Q", "DequantizeLinear": "DQ"}
    names = (abbreviations.get(name, name) for name in step.operators)
    return " ".join(names) or "(part of a later step)"


def _shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items())


def print_inspection(report: InspectReport) -> None:
    """Print each region's steps, then what is left."""
    for region in report.regions:
        steps = (step for step in region.steps if step.launches or step.nodes)
        rows = ((s.kernel or "none", s.launches, _operators(s), _short(s.output)) for s in steps)
        title = f"{region.name}: {_some(region.inputs)} -> {_some(region.outputs)}"
        print_table(title, ("kernel", ">launches", "operators", "makes"), rows)
        if region.archs:
            say(f"Compiled for {', '.join(region.archs)}.")
        if not region.intact:
            say(f"{region.name} was edited after it was optimized.", "red")
    print_coverage(report)


def print_coverage(report: InspectReport) -> None:
    """Print what stays on the stock runtime, the share on the GPU, and how to get the rest."""
    groups: dict[tuple[str, str], list[str]] = {}
    for node in report.stock:
        groups.setdefault((node.op_type, node.reason), []).append(node.name)
    if groups:
        rows = ((op, len(names), reason, _some(names)) for (op, reason), names in groups.items())
        print_table("On the stock runtime", ("operator", ">count", "reason", "nodes"), rows)
    share = report.gpu_share if report.full_gpu else min(report.gpu_share, 0.999)
    say(
        f"{share:.1%} of the arithmetic runs on the GPU, in {count(len(report.regions), 'region')} "
        f"and {count(report.launches, 'launch', 'launches')}.",
        "bold",
    )
    for advice in report.advice:
        say(advice, "yellow")


def print_validation(report: ValidationReport) -> None:
    """Print each kernel, the outputs, and the verdict."""
    if report.kernels:
        headers = ("step", "makes", "rule", ">elements", ">differ", ">largest", ">mismatches")
        print_table(f"Kernels, run by {report.executor}", headers, map(_kernel_row, report.kernels))
    if report.outputs:
        headers_ = ("output", "against stock", ">identical", ">largest difference", ">top-1")
        print_table("End to end", headers_, _output_rows(report))
    if report.shapes:
        source = "given" if report.seed is None else f"from seed {report.seed}"
        say(f"Inputs {source}: {_shapes(report.shapes)}.")
    for note in report.notes:
        say(note, "yellow")
    for failure in report.failures:
        say(f"FAILED: {failure}.", "bold red")
    if report.passed:
        say(f"PASSED: {_tally(report)}.", "bold green")


def _tally(report: ValidationReport) -> str:
    if not report.kernels:
        return "both models hold the same graph and weights"
    identical = sum(not kernel.different for kernel in report.kernels)
    return (
        f"{count(len(report.kernels), 'step')} checked on {report.executor}, "
        f"{identical} identical to the stock runtime and none beyond its rule"
    )


def _kernel_row(kernel: KernelResult) -> tuple[object, ...]:
    return (
        kernel.kind,
        kernel.output,
        kernel.rule,
        f"{kernel.elements:,}",
        f"{kernel.different:,}",
        f"{kernel.largest_difference:.3g}",
        plain(f"{kernel.mismatches:,}", "bold red" if kernel.mismatches else "green"),
    )


def _output_rows(report: ValidationReport) -> Iterator[tuple[str, ...]]:
    for output in report.outputs:
        yield output.name, "onnxopt", *_agreement_cells(output.ours)
        if output.stock_spread:
            yield "", "stock, unoptimized", *_agreement_cells(output.stock_spread)


def _agreement_cells(agreement: Agreement) -> tuple[str, str, str]:
    steps, top1, samples = agreement.largest_steps, agreement.top1_matches, agreement.samples
    return (
        f"{agreement.identical_samples} of {samples}",
        f"{agreement.largest_difference:.3g}"
        if steps is None
        else f"{steps:g} step{'s' * (steps != 1)}",
        "" if top1 is None else f"{top1} of {samples}",
    )


def print_bench(report: BenchReport) -> None:
    """Print the timings, the costs of starting, and the verdict."""
    say(f"Validated: {_tally(report.validation)}.", "green")
    say(f"{report.gpu} ({report.driver}); {report.cpu}; ONNX Runtime {report.onnxruntime}.")
    say(f"Inputs: {_shapes(report.shapes)}.")
    everyone = (report.ours, *report.rivals)
    timed = [(contender, contender.timing) for contender in everyone if contender.timing]
    headers = ("model", "provider", ">median ms", ">p99 ms", ">our speed-up")
    print_table(
        "Data in place",
        headers,
        (_latency_row(who, timing.resident, who.speedup) for who, timing in timed),
    )
    print_table(
        "With transfers",
        headers,
        (_latency_row(who, t.with_transfers, who.speedup_with_transfers) for who, t in timed),
    )
    print_table(
        "Sessions",
        ("model", "provider", "settings", ">start ms", ">first run ms", ">GPU MB", ">CPU nodes"),
        (
            (
                who.model,
                who.provider,
                " ".join(timing.settings),
                f"{timing.startup_ms:,.0f}",
                f"{timing.first_run_ms:,.1f}",
                "" if timing.device_bytes is None else f"{timing.device_bytes / 1e6:,.0f}",
                timing.cpu_nodes,
            )
            for who, timing in timed
        ),
    )
    if report.profile:
        _print_profile(report.profile)
    for who in everyone:
        if who.timing is None:
            say(f"{who.model} on {who.provider} did not run: {who.reason}", "yellow")
    say(report.verdict, "bold")


def _print_profile(launches: Sequence[LaunchProfile]) -> None:
    labels = [(p.kernel, "x".join(map(str, p.tile)), _some(p.nodes)) for p in launches]
    times = [(p.microseconds, p.floor_microseconds, p.lost_microseconds) for p in launches]
    labels.append(("total", "", count(len(launches), "launch", "launches")))
    total = [sum(column) for column in zip(*times, strict=True)]
    print_table(
        "Each launch alone, in microseconds",
        ("kernel", "tile", "from nodes", ">time", ">floor", ">lost"),
        (
            (*label, *(f"{time:,.1f}" for time in row))
            for label, row in zip(labels, [*times, total], strict=True)
        ),
    )


def _latency_row(who: Contender, latency: Latency, speedup: float | None) -> tuple[object, ...]:
    ratio = "" if speedup is None else plain(f"{speedup:.2f}x", "red" if speedup < 1 else "green")
    return who.model, who.provider, f"{latency.median_ms:,.3f}", f"{latency.p99_ms:,.3f}", ratio


def print_diagnosis(report: DoctorReport) -> None:
    """Print each finding, and the verdict."""
    rows = (
        (f.subject, plain(f.status, _STATUS_STYLES[f.status]), f.detail) for f in report.findings
    )
    print_table("This machine", ("subject", "status", "detail"), rows)
    if report.ready:
        say("Ready to run optimized models on the GPU.", "bold green")
    else:
        say("This machine cannot run optimized models on a GPU.", "bold red")

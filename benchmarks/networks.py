"""Time whole networks: onnxopt beside the stock runtime in int8 and fp16, and torch.compile.

    python benchmarks/networks.py
    python benchmarks/networks.py rexnet_100 --batch 8 --batch 32 --torch-compile --json out.json

Needs a GPU, torch and timm, and no network. Every model is validated before it is timed.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import timm_models
import torch  # before any session, since it brings the libraries of the stock CUDA provider

from onnxopt.benchmark.comparison import bench
from onnxopt.benchmark.report import BenchReport, Latency
from onnxopt.benchmark.timing import measure
from onnxopt.cli.output import say, write_json
from onnxopt.custom_ops.devices.cuda_device import require_gpus
from onnxopt.errors import OnnxOptError
from onnxopt.models.model_files import load, save
from onnxopt.pipeline.optimizer import optimize_model

_SPAWN = multiprocessing.get_context("spawn")  # a forked process cannot use CUDA


@dataclass(frozen=True)
class Row:
    """One network at one batch size."""

    network: str
    batch: int
    bench: BenchReport
    torch_compile: Latency | None = None


@dataclass(frozen=True)
class Results:
    """What `--json` holds."""

    format: str
    tuned: bool
    torch: str
    rows: tuple[Row, ...]


def files(name: str, options: argparse.Namespace) -> tuple[Path, Path, Path]:
    """Return the paths of the int8, fp16 and optimized models."""
    stem = options.models / name.replace("/", "_")
    kinds = (options.format, "fp16", f"{options.format}.fast")
    int8, fp16, fast = (Path(f"{stem}.{kind}.onnx") for kind in kinds)
    return int8, fp16, fast


def build(name: str, options: argparse.Namespace) -> None:
    """Export and quantize a network, unless an earlier run left its files."""
    int8, fp16, _ = files(name, options)
    if not (int8.exists() and fp16.exists()):
        timm_models.build(name, options.format, int8, fp16)


def optimize(name: str, options: argparse.Namespace) -> None:
    """Optimize a network for the GPU that is present, and for every batch size."""
    int8, _, fast = files(name, options)
    shapes = [{timm_models.INPUT: (batch, *timm_models.IMAGE)} for batch in options.batch]
    save(optimize_model(load(int8), shape=shapes, tune=options.tune), fast)


def time_compiled(
    name: str, batch: int, seconds: float, compiled: threading.Barrier, turn: threading.Lock
) -> Latency:
    """Time torch.compile at its best: fp16, frozen, channels last, in one CUDA graph."""
    try:
        torch.backends.cudnn.benchmark = True
        model = timm_models.network(name).cuda().half().to(memory_format=torch.channels_last)
        x = timm_models.images(batch).cuda()

        def forward(x: torch.Tensor) -> torch.Tensor:
            return model(x.half().contiguous(memory_format=torch.channels_last)).float()

        run = torch.compile(forward, dynamic=False, options={"freezing": True})
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.no_grad():
            with torch.cuda.stream(stream):
                for _ in range(3):
                    run(x)
            with torch.cuda.graph(graph, stream=stream):
                run(x)
    finally:
        compiled.wait()  # nothing is timed while another process compiles

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    with turn:
        return measure(replay, seconds)


def with_torch_compile(rows: Sequence[Row], seconds: float) -> list[Row]:
    """Add torch.compile to each row. Compiling takes a minute or more, so all start at once."""
    with _SPAWN.Manager() as manager, ProcessPoolExecutor(len(rows), _SPAWN) as pool:
        shared = manager.Barrier(len(rows)), manager.Lock()
        jobs = [pool.submit(time_compiled, r.network, r.batch, seconds, *shared) for r in rows]
        for row, job in zip(rows, jobs, strict=True):
            if error := job.exception():
                say(f"torch.compile failed for {row.network} at batch {row.batch}: {error}", "red")
    return [
        row if job.exception() else replace(row, torch_compile=job.result())
        for row, job in zip(rows, jobs, strict=True)
    ]


def cells(row: Row) -> dict[str, str]:
    """Return the table's cells for a row, by their column."""
    ours = row.bench.ours.timing
    assert ours is not None
    mine = ours.resident.median_ms

    def rival(latency: Latency | None) -> str:
        return f"{latency.median_ms:.3f} ({latency.median_ms / mine:.2f}x)" if latency else "-"

    found = {"Network": row.network, "Batch": str(row.batch), "onnxopt": f"{mine:.3f}"}
    found["onnxopt MB"] = f"{(ours.device_bytes or 0) / 1e6:.0f}"
    for other in row.bench.rivals:
        column = f"{'int8' if other.model == 'original' else 'fp16'} on {other.provider}"
        found[column] = rival(other.timing.resident if other.timing else None)
    return found | {"torch.compile fp16": rival(row.torch_compile)}


def print_results(rows: Sequence[Row]) -> None:
    """Print a Markdown table, ready for the docs."""
    table = [cells(row) for row in rows]
    columns = [name for name in table[0] if any(line[name] != "-" for line in table)]
    report = rows[0].bench
    say(f"{report.gpu} ({report.driver}); {report.cpu}.")
    say(f"ONNX Runtime {report.onnxruntime}, torch {torch.__version__}.")
    say("Median milliseconds for a run with data in place, and how many times as fast onnxopt is.")
    say("")
    for line in (columns, ["---"] * len(columns), *([t[c] for c in columns] for t in table)):
        say(f"| {' | '.join(line)} |")
    say("")
    absent = {r.reason: r.provider for row in rows for r in row.bench.rivals if r.timing is None}
    for reason, provider in absent.items():
        say(f"Not timed on {provider}: {reason}", "yellow")


def run(options: argparse.Namespace) -> None:
    """Build, optimize, validate and time every network."""
    require_gpus()
    say(f"Building {', '.join(options.networks)}.")
    with ProcessPoolExecutor(len(options.networks), _SPAWN) as pool:
        list(pool.map(build, options.networks, itertools.repeat(options)))
    rows: list[Row] = []

    def write() -> None:
        results = Results(options.format, options.tune, torch.__version__, tuple(rows))
        write_json(options.json, "benchmarks.networks", results)

    try:
        for name in options.networks:
            optimize(name, options)
            int8, fp16, fast = files(name, options)
            for batch in options.batch:
                shape = {timm_models.INPUT: (batch, *timm_models.IMAGE)}
                report = bench(int8, fast, baseline=fp16, shape=shape, seconds=options.seconds)
                say(f"{name} at batch {batch}: {report.verdict}")
                rows.append(Row(name, batch, report))
                write()
        if options.torch_compile:
            rows = with_torch_compile(rows, options.seconds)
            write()
    finally:  # GPU time is scarce, so a failed run still shows what it measured
        if rows:
            print_results(rows)


def main() -> None:
    """Read the command line and run."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("networks", nargs="*", default=["resnet50", "mobilenetv2_100"], help="timm's names")
    add("--batch", type=int, action="append", help="repeatable; by default 1 and 128")
    add("--format", choices=timm_models.FORMATS, default="qoperator", help="of the int8 model")
    add("--tune", action="store_true", help="measure kernels while optimizing")
    add("--torch-compile", action="store_true", help="add torch.compile as a rival")
    add("--seconds", type=float, default=0.5, help="time spent on each figure")
    add("--models", type=Path, metavar="FOLDER", help="keep the models here, and reuse them")
    add("--json", type=Path, metavar="FILE", help="write every report")
    options = parser.parse_args()
    options.batch = options.batch or [1, 128]
    with tempfile.TemporaryDirectory() as folder:
        options.models = options.models or Path(folder)
        options.models.mkdir(parents=True, exist_ok=True)
        try:
            run(options)
        except OnnxOptError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(error.exit_status)


if __name__ == "__main__":
    main()

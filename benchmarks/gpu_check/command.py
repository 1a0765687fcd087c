"""The command lines of `scripts/gpu-check` and `benchmarks/networks.py`."""

from __future__ import annotations

import argparse
import hashlib
import math
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import onnxruntime as ort

from benchmarks.catalog import CNN, CONVOLUTIONAL, SEQUENTIAL, TRANSFORMERS, family
from benchmarks.gpu_check import bench_reports, journal
from benchmarks.gpu_check.job import ROOT, Job, Outcome
from benchmarks.gpu_check.network_jobs import Network, Row
from benchmarks.gpu_check.order import PARTS, rounds
from benchmarks.gpu_check.scheduler import Scheduler
from benchmarks.gpu_check.tables import Tables
from onnxopt.benchmark.comparison import cpu_name
from onnxopt.cli.output import say
from onnxopt.custom_ops.devices.cuda_device import driver_version, require_gpus
from onnxopt.errors import OnnxOptError, UnavailableError
from onnxopt.support import atomic

FORMATS = ("qoperator", "qdq", "dynamic")


def check_everything() -> NoReturn:
    """Check and time everything that needs a GPU, the most valuable first."""
    parser = _parser("scripts/gpu-check", check_everything.__doc__)
    parser.set_defaults(
        networks=(*CONVOLUTIONAL, *TRANSFORMERS, *SEQUENTIAL),
        minutes=8,
        timeout=240,
        models=ROOT / "build/gpu-check-models",
    )
    options = parser.parse_args()
    if options.out is None:
        options.out = ROOT / "build/gpu-check-results"
        journal.set_aside(options.out)
    _exit(options, default_parts=PARTS)


def time_networks(description: str | None) -> NoReturn:
    """Only the networks and their baselines, with all the time that they need."""
    parser = _parser(None, description)
    with tempfile.TemporaryDirectory() as folder:
        parser.set_defaults(
            networks=(*CONVOLUTIONAL[:2], *TRANSFORMERS), minutes=math.inf, timeout=1800
        )
        parser.set_defaults(models=Path(folder), out=Path(folder))
        _exit(parser.parse_args(), default_parts=("networks", "torch-compile", "other-rivals"))


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not (number := kind(text)) > 0:
            raise ValueError(text)
        return number

    return positive


def _parser(program: str | None, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        program, description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, count, amount = parser.add_argument, _positive(int), _positive(float)
    add("networks", nargs="*", help=f"timm's names, or {', '.join(TRANSFORMERS + SEQUENTIAL)}")
    add("--out", type=Path, metavar="FOLDER", help="write results here, and go on from any there")
    add("--only", choices=PARTS, action="append", help="run only this part; repeatable")
    add("--retry", action="store_true", help="run again what did not pass")
    add("--minutes", type=amount, help="stop after this time (default: %(default)s)")
    add("--timeout", type=amount, help="seconds for a job, half for a test (default: %(default)s)")
    add("--jobs", type=count, default=min(16, len(os.sched_getaffinity(0))), help="at one time")
    add("--batch", type=count, action="append", help="repeatable; by default 1 and a large one")
    add(
        "--format",
        choices=FORMATS,
        help="by default qoperator for a CNN, qdq and dynamic for an encoder, and else dynamic",
    )
    add("--tune", action="store_true", help="measure kernels while optimizing")
    add("--torch-compile", action="store_true", help="add the part torch-compile")
    add("--seconds", type=float, default=0.5, help="time spent on each figure")
    add("--models", type=Path, metavar="FOLDER", help="keep the models here, and reuse them")
    add("--json", type=Path, metavar="FILE", help="also write a report of `bench` for each row")
    return parser


def _exit(options: argparse.Namespace, default_parts: Sequence[str]) -> NoReturn:
    parts = {*(options.only or default_parts)}
    if options.torch_compile:
        parts.add("torch-compile")
    # An exception, unlike the signal's default, ends the jobs and prints what there is.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run(options, parts)
    except OnnxOptError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    sys.exit(0)


def _networks(options: argparse.Namespace) -> Iterator[Network]:
    folder = options.models.absolute()
    for name in dict.fromkeys(options.networks):
        formats, large = family(name).formats, family(name).large_batch
        batches = tuple(sorted({*(options.batch or (1, large))}))
        # Only the CNNs are made in every format.
        is_possible = options.format and (options.format in formats or family(name) is CNN)
        for int8_format in [options.format] if is_possible else formats:
            yield Network(
                name, folder, int8_format, batches, options.tune, options.seconds, options.timeout
            )


def _run(options: argparse.Namespace, parts: set[str]) -> None:
    rows = [Row(network, batch) for network in _networks(options) for batch in network.batches]
    conditions = _conditions(options)
    heading = _heading(conditions)

    def publish(outcomes: Mapping[str, Outcome]) -> None:
        tables = Tables(rows, outcomes)
        text = heading + tables.summary() + tables.alternatives() + tables.launches()
        atomic.write_bytes(options.out / journal.TABLES, text.encode())
        if options.json:
            bench_reports.write(options.json, rows, outcomes)

    journal.make_folder(options.models.absolute())
    results = journal.Journal(options.out, conditions, publish)
    if options.json:
        results.refuse_own_file(options.json)
        atomic.check_writable(options.json)
    results.write()
    scheduler = Scheduler(results, options.jobs, 60 * options.minutes, retry=options.retry)
    wanted: list[Job] = []
    try:
        for jobs in rounds(parts, rows, results.outcomes, options.timeout):
            wanted += jobs
            scheduler.run(jobs)
    finally:
        for line in (heading + Tables(rows, results.outcomes).summary()).splitlines():
            say(line)
    _judge(wanted, rows, results)


def _judge(wanted: Sequence[Job], rows: Sequence[Row], results: journal.Journal) -> None:
    """Raise unless all is done and well."""
    statuses = [outcome.status for outcome in results.outcomes.values()]
    failures = statuses.count("failed") + len(Tables(rows, results.outcomes).disagreements())
    troubles = [f"{failures} failed"] if failures else []
    if left := {job.name for job in wanted} - results.outcomes.keys():
        troubles.append(
            f"the time ran out with {len(left)} jobs or more left; to go on, run this again "
            f"with --out {results.folder}"
        )
    if troubles:
        raise OnnxOptError(", and ".join(troubles))
    if "unavailable" in statuses:
        raise UnavailableError(
            "a package is missing. Install it, or bring along what `pip install --target "
            "build/test-tools NAME` writes on a machine with a network, and go on with --retry"
        )


def _conditions(options: argparse.Namespace) -> dict[str, Any]:
    """Return what a figure depends on."""
    return {
        "gpu": require_gpus()[0].name,
        "driver": f"CUDA {driver_version()}",
        "onnxruntime": ort.__version__,
        "triton": bench_reports.version("triton"),
        "source": _source_digest(),
        "format": options.format or "qoperator, or as their names say",
        "batches": sorted({*options.batch}) if options.batch else "the usual ones",
        "tuned": options.tune,
    }


def _source_digest() -> str:
    digest = hashlib.sha256()
    for folder in ("custom_ops", "onnxopt", "passes"):
        for file in sorted((ROOT / folder).rglob("*")):
            if file.suffix in (".cc", ".h", ".py"):
                digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def _heading(conditions: Mapping[str, Any]) -> str:
    return (
        f"# {conditions['gpu']}\n\n"
        f"{conditions['driver']}; {cpu_name()}. ONNX Runtime {conditions['onnxruntime']}, Triton "
        f"{conditions['triton']}, torch {bench_reports.version('torch')}. The networks are "
        f"{conditions['format']}, {'tuned' if conditions['tuned'] else 'untuned'}.\n"
    )

"""The order of the jobs: the most valuable first, since a GPU may be ours for minutes only."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from benchmarks import catalog
from benchmarks.gpu_check import kernel_jobs, serving_jobs, suite
from benchmarks.gpu_check.job import ROOT, Job, Outcome
from benchmarks.gpu_check.network_jobs import (
    DEPENDENT,
    FUSED,
    LAUNCHES,
    OTHER_BASELINES,
    Row,
)
from onnxopt.benchmark import providers

PARTS = (
    "kernels", "networks", "torch-compile", "profiles", "variants", "serving", "tests",
    "alternatives", "other-rivals", "max-autotune",
)  # fmt: skip
_PROVIDER_TESTS = f"{suite.PREFIX}tests/custom_ops/provider/"


def rounds(
    parts: set[str], rows: Sequence[Row], outcomes: Mapping[str, Outcome], timeout: float
) -> Iterator[list[Job]]:
    """Yield the jobs of `parts`, a round at a time.

    Nothing is timed until every job of its round is at rest, so a slow job comes a round after the
    figures that must not wait for it.
    """

    def part(name: str, jobs: list[Job]) -> list[Job]:
        return jobs if name in parts else []

    def tests() -> list[Job]:
        return part("tests", suite.listed_jobs(ROOT, outcomes, timeout / 2))

    def torch_compile(rows: Sequence[Row]) -> list[Job]:
        return part("torch-compile", [row.torch_compile() for row in rows])

    collecting = suite.collecting_job(ROOT, timeout / 2)
    yield part("kernels", kernel_jobs.jobs(timeout / 2)) + part("tests", [collecting])

    headline = [row for row in rows if row.network == rows[0].network]
    yield part("networks", _ours(headline, LAUNCHES) + _stock_baselines(headline))
    yield [
        *([] if providers.is_installed("cuda") else torch_compile(headline)),
        *(job for job in tests() if job.name.startswith(_PROVIDER_TESTS)),
    ]

    # A transformer takes minutes to export, for which no other network's figure should wait.
    for families in ([catalog.CNN], [catalog.ENCODER], [catalog.DECODER, catalog.CRNN]):
        group = [row for row in rows if row.network.family in families]
        yield part("networks", _ours(group, [DEPENDENT]) + _stock_baselines(group))
        profiles = [job for row in group for job in (row.estimating(), row.profiling())]
        yield part("profiles", profiles) + torch_compile(group)

    forms = [(row, form) for row in rows for form in row.network.forms]
    variants = [row.smallest.validating(form) for row, form in forms]
    variants += [row.timing(form, launch) for row, form in forms for launch in LAUNCHES]
    yield part("variants", variants)
    yield part("serving", _serving(rows))

    # The large batches and the tests take long and time nothing, so they share a round.
    yield [
        *part("networks", [row.validating(FUSED) for row in rows]),
        *part("variants", [row.validating(form) for row, form in forms]),
        *tests(),
    ]
    yield part("alternatives", [row.timing_alternatives() for row in rows])
    yield part("other-rivals", [row.baseline(*each) for each in OTHER_BASELINES for row in rows])
    yield part("max-autotune", [row.torch_compile(max_autotune=True) for row in rows])


def _ours(rows: Sequence[Row], launches: Sequence[str]) -> list[Job]:
    validations = [row.smallest.validating(FUSED) for row in rows]
    return validations + [row.timing(FUSED, launch) for launch in launches for row in rows]


def _serving(rows: Sequence[Row]) -> list[Job]:
    jobs = [rows[0].smallest.validating(FUSED), serving_jobs.starting(rows[0].network)]
    for row in rows:
        if serving_jobs.takes_text(row.network):
            jobs.append(row.smallest.validating(FUSED))
            jobs += [serving_jobs.serving_traffic(row.network, c) for c in serving_jobs.CONTENDERS]
    return jobs


def _stock_baselines(rows: Sequence[Row]) -> list[Job]:
    return [row.baseline(*baseline) for row in rows for baseline in row.network.target_baselines]

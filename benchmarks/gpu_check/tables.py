"""The outcomes so far, as Markdown that is ready for the docs."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmarks import catalog
from benchmarks.gpu_check import kernel_jobs, serving_jobs, suite
from benchmarks.gpu_check.job import Job, Outcome
from benchmarks.gpu_check.network_jobs import (
    DEPENDENT,
    FIRST_BASELINE,
    FUSED,
    MAX_AUTOTUNE,
    OTHER_BASELINES,
    SAME_FILE_BASELINES,
    TORCH_COMPILE,
    VARIANTS,
    Network,
    Row,
)
from onnxopt.benchmark.report import Provider

_Latencies = dict[str, Any]  # by the name of a baseline; None while it has no time

_NOTHING = "-"
_DETAIL_SHOWN = 200
_NAMES_SHOWN = 3


class Tables:
    """Each method returns one section, or nothing while it has no figure."""

    def __init__(self, rows: Sequence[Row], outcomes: Mapping[str, Outcome]) -> None:
        self._rows, self._outcomes = rows, outcomes

    def value(self, job: Job) -> Any:
        """Return the result of a job that passed, and else None."""
        outcome = self._outcomes.get(job.name)
        return outcome.value if outcome and outcome.status == "passed" else None

    def ours(self, row: Row, form: str = FUSED, launch: str = DEPENDENT) -> Any:
        """Return our timing, once the file has passed validation at its smallest batch."""
        timed = self.value(row.timing(form, launch))
        if not timed or self._disagrees(row) or not self.value(row.smallest.validating(form)):
            return None
        is_refuted = self._status(row.validating(form)) == "failed"
        return None if is_refuted else timed["timing"]

    def disagreements(self) -> list[Row]:
        """Return the rows whose validated variants gave different outputs."""
        return [row for row in self._rows if self._disagrees(row)]

    def _disagrees(self, row: Row) -> bool:
        valid = [v for v in VARIANTS if self.value(row.smallest.validating(v[0]))]
        timings = filter(None, (self.value(row.timing(*variant)) for variant in valid))
        results = {(timed["original"], timed["outputs"]) for timed in timings}
        return len(results) > len({original for original, _ in results})

    def summary(self) -> str:
        """Return every section but the launches and the alternatives, which are many."""
        sections = (
            self.kernels, self.networks, self.targets, self.variants, self.starts, self.traffic,
            self.profiles, self.tests, self.problems,
        )  # fmt: skip
        return "".join(section() for section in sections)

    def kernels(self) -> str:
        lines = []
        for name, outcome in sorted(self._outcomes.items()):
            if name.startswith(kernel_jobs.PREFIX):
                steps = outcome.value["kernels"] if outcome.value else []
                lines.append({
                    "Kernel": name.removeprefix(kernel_jobs.PREFIX),
                    "Result": outcome.status,
                    "Rule": ", ".join(sorted({step["rule"] for step in steps})),
                    "Elements compared": f"{sum(step['elements'] for step in steps):,}",
                    "Not identical": f"{sum(step['different'] for step in steps):,}",
                })  # fmt: skip
        return _section("Kernels", "Each on a small model, against the stock runtime.", lines)

    def networks(self) -> str:
        lines = []
        for row in self._rows:
            ours, validation = self.ours(row), self._status(row.validating(FUSED))
            line = {
                "Validation": "pending" if ours and validation != "passed" else validation,
                "onnxopt": _milliseconds(ours and ours["resident"]),
                "onnxopt MB": f"{ours['device_bytes'] / 1e6:.0f}" if ours else _NOTHING,
            }
            latencies = self._torch(row) | self._stock(row, [FIRST_BASELINE, *OTHER_BASELINES])
            for column, latency in latencies.items():
                line[column] = _milliseconds(latency)
                if latency and ours:
                    line[column] += (
                        f" ({latency['median_ms'] / ours['resident']['median_ms']:.2f}x)"
                    )
            lines += _for_row(row, line)
        caption = (
            "Median milliseconds with data in place, and how many times as fast onnxopt is. Where "
            "validation is pending, it has passed at the smallest batch only."
        )
        return _section("Networks", caption, lines)

    def _stock(self, row: Row, baselines: Sequence[tuple[str, Provider]]) -> _Latencies:
        timings = {" on ".join(each): self.value(row.baseline(*each)) for each in baselines}
        return {name: timing and timing["resident"] for name, timing in timings.items()}

    def _torch(self, row: Row) -> _Latencies:
        """No verdict waits for `max-autotune`, which comes last, but it counts once it is there."""
        autotuned = self.value(row.torch_compile(max_autotune=True))
        latencies = {TORCH_COMPILE: self.value(row.torch_compile())}
        return latencies | ({MAX_AUTOTUNE: autotuned} if autotuned else {})

    def targets(self) -> str:
        lines = []
        for row in self._rows:
            if ours := self.ours(row):
                for target, baselines in self._targets(row):
                    lines += _for_row(row, _against(target, ours["resident"], baselines))
        caption = "How many times as fast onnxopt is. The targets are for an H100 or H200."
        return _section("Targets", caption, lines)

    def _targets(self, row: Row) -> Iterator[tuple[float, _Latencies]]:
        """Yield each ratio to reach, and the baselines of which the fastest is the one to beat."""
        network, same_file = row.network, self._stock(row, SAME_FILE_BASELINES)
        if network.family is catalog.CNN:
            if network.name in catalog.CONVOLUTIONAL and row.batch in catalog.CNN_TARGETS_OVER_FP16:
                yield catalog.CNN_TARGETS_OVER_FP16[row.batch], self._stock(row, [FIRST_BASELINE])
                yield catalog.CNN_TARGETS_OVER_TORCH[row.batch], self._torch(row)
        elif network.family is not catalog.ENCODER:
            yield catalog.SEQUENTIAL_TARGET, same_file
            yield catalog.SEQUENTIAL_TARGET_OVER_FP16, self._fp16(row)
        elif network.format == "dynamic":
            yield catalog.DYNAMIC_TARGET, same_file
        else:
            yield catalog.STATIC_TARGET, self._fp16(row)

    def _fp16(self, row: Row) -> _Latencies:
        """Return the fp16 model on stock CUDA, or where that did not run, in torch."""
        if self._status(row.baseline(*FIRST_BASELINE)) != "skipped":
            return self._stock(row, [FIRST_BASELINE])
        return {f"{name} (no stock CUDA here)": time for name, time in self._torch(row).items()}

    def variants(self) -> str:
        lines = []
        for row in self._rows:
            timings = {", ".join(variant): self.ours(row, *variant) for variant in VARIANTS}
            if sum(map(bool, timings.values())) > 1:
                cells = {name: _milliseconds(t and t["resident"]) for name, t in timings.items()}
                lines += _for_row(row, cells)
        return _section("What fusing and dependent launch gain", "Median milliseconds.", lines)

    def _valid_networks(self) -> Iterator[Network]:
        smallest = dict.fromkeys(row.smallest for row in self._rows)
        return (row.network for row in smallest if self.value(row.validating(FUSED)))

    def starts(self) -> str:
        lines = [
            {"Network": network.title} | {k.title(): f"{s:.1f}" for k, s in seconds.items()}
            for network in self._valid_networks()
            if (seconds := self.value(serving_jobs.starting(network)))
        ]
        caption = "Seconds from `import onnxopt` to the first result, given the original file."
        return _section("Starts", caption, lines)

    def traffic(self) -> str:
        lines = [
            {
                "Network": network.title,
                "Run by": contender,
                "Median": _milliseconds(latency),
                "99th percentile": f"{latency['p99_ms']:.3f}",
            }
            for network in self._valid_networks()
            for contender in serving_jobs.CONTENDERS
            if (latency := self.value(serving_jobs.serving_traffic(network, contender)))
        ]
        caption = f"Milliseconds for {serving_jobs.PATTERN} sentences, from NumPy to NumPy."
        return _section("Mixed traffic", caption, lines)

    def profiles(self) -> str:
        lines = []
        for row in self._rows:
            if launches := self._launches(row):
                line = {"Launches": str(len(launches))} | {
                    column: f"{sum(launch[key] for launch in launches):.1f}"
                    for column, key in _TIMES.items()
                    if key in launches[0]
                }
                if "estimate" in launches[0]:
                    errors = [abs(x["estimate"] / x["microseconds"] - 1) for x in launches]
                    line["Median error of the estimate"] = f"{statistics.median(errors):.0%}"
                lines += _for_row(row, line)
        return _section("Profiles", "Sums over the launches, each alone, in microseconds.", lines)

    def launches(self) -> str:
        text = ""
        for row in self._rows:
            lines = [
                {
                    "Launch": str(launch["position"]),
                    "Kernel": launch["kernel"],
                    "Tile": "x".join(map(str, launch["tile"])),
                    "First node": next(iter(launch["nodes"]), ""),
                    **{name: f"{launch[key]:.1f}" for name, key in _TIMES.items() if key in launch},
                }
                for launch in self._launches(row)
            ]
            title = f"Launches of {row.network.title} at batch {row.batch}"
            text += _section(title, "In microseconds, the most time lost first.", lines)
        return text

    def alternatives(self) -> str:
        lines = [
            line
            for row in self._rows
            for comparison in self.value(row.timing_alternatives()) or ()
            for line in _for_row(row, _compared(comparison))
        ]
        caption = "Layers whose schedule rests on the cautious estimate, in microseconds."
        return _section("Defaults and their alternatives", caption, lines)

    def _launches(self, row: Row) -> list[dict[str, Any]]:
        """Return each measured launch, with its estimates where they are known."""
        profile, estimates = self.value(row.profiling()), self.value(row.estimating())
        launches: list[dict[str, Any]] = profile["launches"] if profile else []
        if estimates and len(estimates) == len(launches):
            return [launch | estimates[launch["position"]] for launch in launches]
        return launches

    def tests(self) -> str:
        outcomes = self._outcomes.items()
        counts = Counter(found.status for name, found in outcomes if name.startswith(suite.PREFIX))
        lines = [{"Result": status, "Tests": str(count)} for status, count in counts.items()]
        return _section("Tests", "Those that need a GPU, each in a process of its own.", lines)

    def problems(self) -> str:
        groups: dict[tuple[str, str], list[str]] = {}
        for name, outcome in self._outcomes.items():
            if outcome.status != "passed":
                groups.setdefault((outcome.status, outcome.detail[:_DETAIL_SHOWN]), []).append(name)
        for row in self.disagreements():
            reason = "the variants give different outputs"
            groups.setdefault(("failed", reason), []).append(
                f"{row.network.title}/batch {row.batch}"
            )
        lines = []
        for (status, detail), names in sorted(groups.items(), key=lambda g: g[0][0] != "failed"):
            more = f"; {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            jobs = "; ".join(names[:_NAMES_SHOWN]) + more
            lines.append({"Result": status, "Jobs": jobs, "Why": detail})
        return _section("What did not pass", "The log has what each job printed.", lines)

    def _status(self, job: Job) -> str:
        return self._outcomes[job.name].status if job.name in self._outcomes else _NOTHING


_TIMES = {
    "Measured": "microseconds",
    "Roofline bound": "floor_microseconds",
    "Estimated for an H100": "estimate",
    "Cautious estimate": "cautious",
}


def _against(target: float, ours: Mapping[str, float], baselines: _Latencies) -> dict[str, str]:
    times = {name: latency["median_ms"] for name, latency in baselines.items() if latency}
    missing = [name for name in baselines if name not in times]
    line = {"Baseline": _NOTHING, "Ratio": _NOTHING, "Target": f"{target:g}x"}
    line["Met"] = f"unknown: no time for {' or '.join(missing)}"
    if times:
        fastest = min(times, key=times.__getitem__)
        ratio = times[fastest] / ours["median_ms"]
        line |= {"Baseline": fastest, "Ratio": f"{ratio:.2f}x"}
        if ratio < target or not missing:
            line["Met"] = "no" if ratio < target else "yes"
    return line


def _compared(comparison: Mapping[str, Any]) -> dict[str, str]:
    cells = {"Layer": comparison["task"]}
    for name in ("default", "alternative"):
        cells[name.title()] = " ".join(f"{k}={v}" for k, v in comparison[name].items() if v)
        cells[f"{name.title()}'s time"] = f"{comparison[f'{name}_us']:.1f}"
    return cells


def _milliseconds(latency: Mapping[str, float] | None) -> str:
    return f"{latency['median_ms']:.3f}" if latency else _NOTHING


def _for_row(row: Row, cells: dict[str, str]) -> list[dict[str, str]]:
    is_empty = all(cell == _NOTHING for cell in cells.values())
    return [] if is_empty else [{"Network": row.network.title, "Batch": str(row.batch), **cells}]


def _section(title: str, caption: str, lines: Sequence[Mapping[str, str]]) -> str:
    """Return a heading and a table, which leaves out the columns that hold nothing."""
    if not lines:
        return ""
    names = dict.fromkeys(name for line in lines for name in line)
    columns = [n for n in names if any(line.get(n, _NOTHING) != _NOTHING for line in lines)]
    cells = [[line.get(name, _NOTHING) for name in columns] for line in lines]
    table = "".join(
        f"| {' | '.join(map(_escaped, row))} |\n"
        for row in (columns, ["---"] * len(columns), *cells)
    )
    return f"\n## {title}\n\n{caption}\n\n{table}"


def _escaped(cell: str) -> str:
    return " ".join(cell.split()).replace("|", "\\|")

"""Put the results into the page, between the markers of each table."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from benchmarks.models.pretrained import MODELS
from benchmarks.models.steps import Figures
from onnxopt.cli.phrases import count
from onnxopt.support import atomic

Results = Mapping[str, Mapping[str, Figures]]  # by model, then by step

_START, _END = "<!-- {}, written by `python -m benchmarks.models`. -->\n", "<!-- End. -->\n"
_FORMATS = {"cosine": ".3f", "top-1": ".0%", "error": ".1%"}


def write_table(page: Path, title: str, table: str) -> None:
    """Replace one of the page's tables, and keep its prose."""
    start = _START.format(title)
    before, rest = page.read_text("utf-8").split(start)
    text = f"{before}{start}\n{table}\n{_END}{rest.partition(_END)[2]}"
    atomic.write_bytes(page, text.encode())


def generative_table(results: Results) -> str:
    """Return how each speech or text-generation model runs."""
    lines = ["| Model | Regions | Launches | Falls back | `validate` |", "|---|--:|--:|---|---|"]
    for name, steps in results.items():
        plan, fallback = steps["validate"], "Nothing"
        if nodes := plan["fallback_nodes"]:
            fallback = f"{count(nodes, 'node')}: {', '.join(plan['fallback_operators'])}"
        verdict = "passes" if plan["passed"] else "fails"
        lines.append(
            f"| {name} | {plan['regions']} | {plan['launches']} | {fallback} | {verdict} |"
        )
    return "\n".join(lines) + "\n"


def quantized_table(results: Results) -> str:
    """Return how well `quantize` and its baselines keep each model, and how ours runs."""
    first = next(iter(results.values()))
    baselines = f"ORT {first['ort']['version']} | NNCF {first['nncf']['version']}"
    lines = [
        f"| Model | Metric | onnxopt | {baselines} | 8-bit weights | CPU seconds "
        "| Regions | Launches | `validate` |",
        "|---|---|" + "--:|" * 7 + "---|",
    ]
    for name, steps in results.items():
        metric, ours, plan = MODELS[name].metric, steps["quantize"], steps["validate"]
        accuracies = (
            format(figures[metric], _FORMATS[metric]) if metric in figures else "fails"
            for figures in (ours, steps["ort"], steps["nncf"])
        )
        fallback = f", and {plan['fallback_nodes']} other nodes" if plan["fallback_nodes"] else ""
        cells = [
            *(name, metric, *accuracies, f"{ours['int8_share']:.0%}", f"{ours['cpu_seconds']:.0f}"),
            *(f"{plan['regions']}{fallback}", str(plan["launches"])),
            "passes" if plan["passed"] else "fails",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"

"""How an inspection reads, on its page and in the terminal alike."""

from __future__ import annotations

from collections.abc import Sequence

import rich.filesize

from onnxopt.pipeline.report import CacheTraffic, Cause, Crossing, InspectReport, Outlook
from onnxopt.pipeline.verdict import percent

TONES: dict[Outlook, str] = {
    "helps": "good",
    "may help": "warn",
    "helps little": "warn",
    "unknown": "warn",
    "float model": "warn",
    "does not help": "bad",
}
_ABBREVIATIONS = {"QuantizeLinear": "Q", "DequantizeLinear": "DQ"}


def operator(op_type: str) -> str:
    """Return an operator's name, or for the commonest two their initials."""
    return _ABBREVIATIONS.get(op_type, op_type)


def share(cause: Cause) -> str:
    """Return a cause's share of the arithmetic."""
    if cause.share is None:
        return "?"
    return "<0.1%" if cause.share < 0.001 else percent(cause.share)


def size(count: int | None) -> str:
    """Return a number of bytes."""
    return "unknown" if count is None else rich.filesize.decimal(count)


def archs(report: InspectReport) -> str:
    """Return the targets for which a model holds code."""
    return ", ".join(dict.fromkeys(arch for region in report.regions for arch in region.archs))


def crossing_traffic(crossings: Sequence[Crossing]) -> str:
    """Return a sentence on all that passes between the regions and the stock runtime."""
    sizes = [crossing.bytes for crossing in crossings]
    amount = size(sum(filter(None, sizes))) + (" or more" if None in sizes else "")
    tensors = "1 tensor crosses" if len(crossings) == 1 else f"{len(crossings):,} tensors cross"
    return f"{tensors} between regions and the stock runtime: {amount} in each run."


def cache_traffic(cache: CacheTraffic) -> str:
    """Return what a KV cache costs with NumPy feeds, and how to avoid that."""
    return (
        f"With NumPy feeds, a step after {cache.tokens:,} tokens copies {size(cache.bytes_in)} of "
        f"KV cache to the GPU and {size(cache.bytes_out)} back. Use I/O binding, and bind each "
        "step's cache outputs as the next step's inputs."
    )

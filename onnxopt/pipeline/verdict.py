"""Answer in one sentence whether optimizing a model will help."""

from __future__ import annotations

from collections.abc import Sequence

from onnxopt.pipeline.report import Crossing, InspectReport, Outlook

# Round figures for a server. The first is what ONNX Runtime reaches on ResNet-50 with 16 cores.
_CPU_OPERATIONS_PER_SECOND = 1e12
_COPIED_BYTES_PER_SECOND = 1e10
_SECONDS_PER_CROSSING = 20e-6  # to start a copy, and to wait for it
_MOST, _LITTLE = 0.9, 0.5  # shares of the arithmetic


def copies_outweigh(crossings: Sequence[Crossing], operations: int) -> bool:
    """Guess whether copying takes longer than a CPU would for the regions' `operations`."""
    copied = sum(crossing.bytes or 0 for crossing in crossings)
    copying = len(crossings) * _SECONDS_PER_CROSSING + copied / _COPIED_BYTES_PER_SECOND
    return copying > operations / _CPU_OPERATIONS_PER_SECOND


def percent(share: float) -> str:
    """Return a share, which reads as all or nothing only if it is."""
    return f"{share if share in (0, 1) else min(max(share, 0.001), 0.999):.1%}"


def verdict(report: InspectReport, *, is_float: bool, is_outweighed: bool) -> tuple[Outlook, str]:
    """Judge a report that lacks only this."""
    if is_float:
        return "float model", "This is a float model, and onnxopt speeds up only quantized ones."
    if not report.regions:
        return "does not help", "Optimizing will not help: no node would run in onnxopt's kernels."
    regions = f"{len(report.regions)} region{'s' * (len(report.regions) != 1)}"
    launches = f"{report.launches:,} launch{'es' * (report.launches != 1)}"
    if report.uncounted:
        facts = f"an unknown share of the arithmetic runs on the GPU, in {regions} and {launches}"
    else:
        share = percent(report.gpu_share)
        facts = f"{share} of the arithmetic runs on the GPU, in {regions} and {launches}"
    if is_outweighed:
        copies = "the copies to and from ONNX Runtime probably cost more than that saves"
        return "does not help", f"Optimizing will probably not help: {facts}, but {copies}."
    if report.uncounted:
        return "unknown", f"Only `onnxopt bench` can tell whether optimizing helps: {facts}."
    if report.gpu_share < _LITTLE:
        return "helps little", f"Optimizing will help little: only {facts}."
    if len(report.regions) > 1:
        waits = "but it waits for ONNX Runtime between regions"
        return "may help", f"Optimizing may help: {facts}, {waits}, so run `onnxopt bench`."
    if report.gpu_share < _MOST:
        return "may help", f"Optimizing may help: {facts}, and the rest limits the gain."
    if report.kv_cache:  # copying it can take longer than a CPU does for the whole step
        return "may help", f"Optimizing should help if the KV cache stays on the GPU: {facts}."
    return "helps", f"Optimizing should help: {facts}."

"""Time an optimized model beside its rivals."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnxruntime as ort

from onnxopt.benchmark.launches import profile_launches
from onnxopt.benchmark.report import BenchReport, Contender, Provider, Timing
from onnxopt.benchmark.timing import is_installed, time_model
from onnxopt.custom_ops.devices.cuda_device import driver_version, require_gpus
from onnxopt.errors import InvalidInputError, OnnxOptError, UnavailableError
from onnxopt.models.model_files import Model, ModelSource, load
from onnxopt.models.regions import read_regions, restore
from onnxopt.support.progress import Progress, silent
from onnxopt.validation.inputs import Array, Shapes, make_inputs, required_inputs
from onnxopt.validation.validator import validate


def bench(
    original: ModelSource | Model,
    optimized: ModelSource | Model,
    *,
    baseline: ModelSource | Sequence[ModelSource] = (),
    shape: Shapes | None = None,
    seconds: float = 1.0,
    profile: bool = False,
    progress: Progress = silent,
) -> BenchReport:
    """Validate `optimized`, then time it beside `original` and each baseline.

    Dimensions that `shape` leaves open are 1 for the batch and 224 otherwise. `seconds` is spent on
    each figure. With `profile`, each launch is also timed alone. Raises UnavailableError with no
    GPU, and OnnxOptError if validation fails.
    """
    if not 0 <= seconds <= 3600:
        raise InvalidInputError(f"the time for each figure is {seconds} s, expected 0 to 3600")
    source, fast = restore(load(original)), load(optimized)
    feeds = make_inputs(source, shape=shape, batch=1, extent=224)
    entries = _entries(source, baseline, feeds)
    gpu = require_gpus()[0]
    if not read_regions(fast):
        raise InvalidInputError("the second model has no region; `onnxopt inspect` says why")
    shapes = {name: array.shape for name, array in feeds.items()}
    validation = validate(source, fast, shape=shapes, progress=progress)
    if not validation.passed:
        raise OnnxOptError(f"validation failed, so nothing was timed: {validation.failures[0]}")

    progress("Timing", 0, len(entries) + 1)
    ours = time_model(fast, "onnxopt", feeds, seconds=seconds)
    rivals = []
    for done, (name, model, provider, data) in enumerate(entries, start=1):
        progress("Timing", done, len(entries) + 1)
        try:
            rivals.append(rival(name, time_model(model, provider, data, seconds=seconds), ours))
        except UnavailableError as error:
            rivals.append(Contender(name, provider, None, str(error)))
    progress("Timing", len(entries) + 1, len(entries) + 1)
    launches, ceilings = profile_launches(source, fast, feeds) if profile else ((), None)
    return BenchReport(
        gpu=gpu.name,
        driver=f"CUDA {driver_version()}",
        cpu=_cpu(),
        onnxruntime=ort.__version__,
        shapes=shapes,
        validation=validation,
        ours=Contender("optimized", "onnxopt", ours),
        rivals=tuple(rivals),
        verdict=verdict(ours, rivals),
        profile=launches,
        ceilings=ceilings,
    )


def _entries(
    original: Model, baseline: ModelSource | Sequence[ModelSource], feeds: Mapping[str, Array]
) -> list[tuple[str, Model, Provider, Mapping[str, Array]]]:
    """Return each rival's name, model, provider and inputs."""
    providers: list[Provider] = ["cuda", "tensorrt"] if is_installed("tensorrt") else ["cuda"]
    entries: list[tuple[str, Model, Provider, Mapping[str, Array]]]
    entries = [("original", original, provider, feeds) for provider in ("cpu", *providers)]
    if isinstance(baseline, onnx.ModelProto | str | os.PathLike):
        baseline = [baseline]
    for number, source in enumerate(baseline, start=1):
        name = f"baseline {number}" if isinstance(source, onnx.ModelProto) else Path(source).name
        model = load(source)
        try:
            data = make_inputs(model, shape=_matching_shapes(model, feeds))
        except InvalidInputError as error:
            raise InvalidInputError(f"{name} cannot take the original's inputs: {error}") from error
        entries += [(name, model, provider, data) for provider in providers]
    return entries


def _matching_shapes(model: Model, feeds: Mapping[str, Array]) -> Shapes:
    """Pair a baseline's inputs with the original's: by name, or else by position."""
    names = [value.name for value in required_inputs(model)]
    if len(names) != len(feeds):
        raise InvalidInputError(f"it has {len(names)} inputs, expected {len(feeds)}")
    order = feeds if set(names) == set(feeds) else names
    return {name: array.shape for name, array in zip(order, feeds.values(), strict=True)}


def rival(model: str, timing: Timing, ours: Timing) -> Contender:
    """Return the row for a rival that ran."""
    return Contender(
        model,
        timing.provider,
        timing,
        speedup=timing.resident.median_ms / ours.resident.median_ms,
        speedup_with_transfers=timing.with_transfers.median_ms / ours.with_transfers.median_ms,
    )


def verdict(ours: Timing, rivals: Sequence[Contender]) -> str:
    """Say how we fare against the fastest rival, without and with transfers."""
    timed = [(f"{r.model} on {r.provider}", r.timing) for r in rivals if r.timing]
    if not timed:
        return "No rival could run, so there is nothing to compare with."
    sentences = []
    for condition, mine, others in (
        ("With data in place", ours.resident, [(name, t.resident) for name, t in timed]),
        ("With transfers", ours.with_transfers, [(name, t.with_transfers) for name, t in timed]),
    ):
        name, best = min(others, key=lambda other: other[1].median_ms)
        if abs(best.median_ms - mine.median_ms) <= best.noise_ms + mine.noise_ms:
            outcome = "draws, within the noise, with"
        elif mine.median_ms < best.median_ms:
            outcome = f"is {best.median_ms / mine.median_ms:.2f}x as fast as"
        else:
            outcome = f"loses: it takes {mine.median_ms / best.median_ms:.2f}x as long as"
        sentences.append(f"{condition}, onnxopt {outcome} the fastest rival ({name}).")
    if all(timing.provider == "cpu" for _, timing in timed):
        sentences.append("No rival ran on the GPU.")
    return " ".join(sentences)


def _cpu() -> str:
    match = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{match[1] if match else platform.machine()}, {len(os.sched_getaffinity(0))} threads"

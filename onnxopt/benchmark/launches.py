"""Time each launch of an optimized model alone, beside its roofline bound."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace

from onnxopt.benchmark.report import LaunchProfile
from onnxopt.benchmark.roofline import Ceilings
from onnxopt.custom_ops.devices.cuda_device import CudaDevice
from onnxopt.custom_ops.devices.execution import PlanRun
from onnxopt.custom_ops.ir.plan import Size
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.models.graph_index import GraphIndex, label
from onnxopt.models.model_files import Model
from onnxopt.models.regions import PackagedRegion, read_regions
from onnxopt.validation.reference.graph import with_values

_TILE = ("BLOCK_ROWS", "BLOCK_COLUMNS", "BLOCK_DEPTH", "STRIP")


def region_inputs(
    original: GraphIndex, feeds: Mapping[str, Array], region: PackagedRegion
) -> list[Array]:
    """Return what a region reads in a run on `feeds`, as ONNX Runtime computes it."""
    names = [port.name for port in region.plan.inputs]
    values = with_values(original, feeds, names)
    return [values[name] for name in names]


def profile_launches(
    original: Model, optimized: Model, feeds: Mapping[str, Array]
) -> tuple[tuple[LaunchProfile, ...], Ceilings]:
    """Return every launch of a run on `feeds`, ordered by the time that it loses, and the roof."""
    index = GraphIndex(original)
    rows: list[LaunchProfile] = []
    with CudaDevice() as device:
        ceilings = Ceilings.of(device)
        for region in read_regions(optimized):
            inputs = region_inputs(index, feeds, region)
            with PlanRun(region.plan, region.blobs, device, inputs) as run:
                rows += _launches(label(region.node), run, device, ceilings)
    rows = [replace(row, position=position) for position, row in enumerate(rows)]
    return tuple(sorted(rows, key=lambda row: -row.lost_microseconds)), ceilings


def _launches(
    region: str, run: PlanRun, device: CudaDevice, ceilings: Ceilings
) -> Iterator[LaunchProfile]:
    for step in run.plan.steps:
        calls = run.calls(step)
        launches = [launch for launch in step.launches if run.sizes[launch.blocks]]
        for launch, call in zip(launches, calls, strict=True):
            # Timing a launch also runs it, so the next has its input.
            microseconds = statistics.median(device.time([call]))
            is_last = call is calls[-1]
            moved = _share(run, launch.bytes_moved, step.bytes_moved, is_last)
            operations = _share(run, launch.operations, step.operations, is_last)
            floor = 1e6 * ceilings.floor_seconds(operations, moved)
            constants = dict(call.kernel.constants)
            yield LaunchProfile(
                region=region,
                kernel=call.kernel.name,
                tile=tuple(n for name in _TILE if isinstance(n := constants.get(name), int)),
                nodes=step.nodes,
                microseconds=microseconds,
                bytes_moved=moved,
                operations=operations,
                floor_microseconds=floor,
                lost_microseconds=microseconds - floor,
            )


def _share(run: PlanRun, own: Size | None, of_step: Size, is_last: bool) -> int:
    """Where a plan states no shares, a step's last launch does its work, and the others prepare."""
    if own is not None:
        return run.sizes[own]
    return run.sizes[of_step] if is_last else 0

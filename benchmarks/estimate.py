"""Estimate an optimized model's time on an H100, from its plans and its code. It needs no GPU.

    python benchmarks/estimate.py FAST.onnx [--dim 1 --dim 128] [--length 128] [--launches]
                                  [--cached 127] [--json OUT.json]

The file must hold code for sm_90. What this prints is an estimate, never a measurement. The plain
one counts bytes to and from memory, bytes through each SM's port to the L2 cache,
instructions and tensor-core operations. The cautious one also charges every sector that is
touched, bank conflicts, spills, synchronous loads in a loop, and low occupancy.
"""

from __future__ import annotations

import argparse
import collections
import json
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.estimation import LaunchEstimate, estimate_plan
from benchmarks.estimation.costs import Terms
from onnxopt.custom_ops.ir.plan import Plan
from onnxopt.errors import InvalidInputError, OnnxOptError
from onnxopt.models.model_files import load
from onnxopt.models.regions import read_regions
from onnxopt.support import atomic


def input_shapes(plan: Plan, dim: int, length: int | None = None) -> list[list[int]]:
    """Return the shapes of a plan's inputs. A dynamic axis is `dim` if first, else `length`."""
    ranks = (len(port.shape) for port in plan.inputs)
    sizes = plan.values([[dim, *[length or dim] * rank][:rank] for rank in ranks])
    return [[sizes[size] for size in port.shape] for port in plan.inputs]


def step_shapes(plan: Plan, batch: int, new: int, cached: int, frames: int) -> list[list[int]]:
    """Return those of a decoding step, whose inputs are known by their usual names."""
    lengths = {"encoder": frames, "cross": frames, "mask": cached + new, "past": cached}
    shapes = []
    for port in plan.inputs:
        length = next((n for word, n in lengths.items() if word in port.name), new)
        rules = (plan.sizes[size] for size in port.shape)
        known = (value if operator == "const" else None for operator, value, _ in rules)
        batch_axis = int(len(port.shape) == 5)  # keys and values may be stacked before it
        typical = (batch if axis == batch_axis else length for axis in range(len(port.shape)))
        shapes.append([b if a is None else a for a, b in zip(known, typical, strict=True)])
    return shapes


def describe(terms: Terms) -> str:
    """Return a time and what it is made of."""
    parts = " ".join(f"{name} {us:5.1f}" for name, us in asdict(terms).items())
    return f"{terms.microseconds:6.1f} us | {parts}"


def print_launch(row: LaunchEstimate) -> None:
    """Print the plain estimate of a launch, and the cautious one under it."""
    title = f"{row.kernel.name:12} {'x'.join(map(str, row.shape))}"
    print(f"{title:32}{describe(row.plain)} | {row.blocks} blocks, {row.instructions} instructions")
    print(
        f"{'  cautious':32}{describe(row.cautious)} | {row.registers} registers, "
        f"{row.spills} spills, {row.resident_warps} warps resident"
    )


def print_summary(dim: int, rows: list[LaunchEstimate]) -> None:
    """Print a run's totals, and where its time goes."""
    totals = summarize(rows)
    print(
        f"batch {dim}: {len(rows)} launches, {totals['bytes'] / 1e6:.0f} MB moved, "
        f"{totals['instructions'] / 1e6:.1f} M warp instructions, "
        f"estimated {totals['estimated_ms']:.3f} ms (cautious {totals['cautious_ms']:.3f} ms)"
    )
    by_kernel, by_bound = (collections.defaultdict[str, float](float) for _ in range(2))
    for row in rows:
        by_kernel[row.kernel.name] += row.plain.microseconds
        by_bound[row.plain.bound] += row.plain.microseconds
    for title, times in (("kernel", by_kernel), ("bound", by_bound)):
        slowest_first = sorted(times, key=times.__getitem__, reverse=True)
        shares = (f"{name} {times[name] / sum(times.values()):.0%}" for name in slowest_first)
        print(f"  by {title}:", ", ".join(shares))


def summarize(rows: list[LaunchEstimate]) -> dict[str, float]:
    """Return a run's totals."""
    return {
        "launches": len(rows),
        "bytes": sum(row.bytes_moved for row in rows),
        "instructions": sum(row.instructions for row in rows),
        "estimated_ms": sum(row.plain.microseconds for row in rows) / 1e3,
        "cautious_ms": sum(row.cautious.microseconds for row in rows) / 1e3,
    }


def to_json(row: LaunchEstimate) -> dict[str, object]:
    """Return a launch's entry in the report."""
    return {
        **{name: getattr(row.plain, name) for name in ("memory", "port", "issue", "tensor")},
        "instructions": row.instructions,
        "registers": row.registers,
        "spills": row.spills,
        "kernel": row.kernel.name,
        "shape": row.shape,
        "microseconds": row.plain.microseconds,
        "cautious": {**asdict(row.cautious), "microseconds": row.cautious.microseconds},
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--dim", type=int, action="append", help="the batch; 1 and 128 by default")
    parser.add_argument("--length", type=int, help="of other dynamic axes; by default the batch")
    parser.add_argument("--cached", type=int, help="tokens before a decoding step of --length")
    parser.add_argument("--frames", type=int, default=1500, help="that its cross attention reads")
    parser.add_argument("--launches", action="store_true", help="print each launch")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if any(size is not None and size < 1 for size in (*(options.dim or ()), options.length)):
        parser.error("--dim and --length must be positive")
    if min(options.cached or 0, options.frames) < 0:
        parser.error("--cached and --frames must not be negative")
    if not (regions := read_regions(load(options.model))):
        raise InvalidInputError(f"{options.model} holds no region; optimize it first")
    report = {}
    for dim in options.dim or (1, 128):
        rows = []
        for region in regions:
            if options.cached is None:
                shapes = input_shapes(region.plan, dim, options.length)
            else:
                new = options.length or 1
                shapes = step_shapes(region.plan, dim, new, options.cached, options.frames)
            rows += estimate_plan(region.plan, region.blobs, shapes)
        if options.launches:
            for row in rows:
                print_launch(row)
        print_summary(dim, rows)
        report[dim] = {**summarize(rows), "rows": [to_json(row) for row in rows]}
    if options.json:
        atomic.write_bytes(options.json, json.dumps(report).encode())


if __name__ == "__main__":
    try:
        main()
    except OnnxOptError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)

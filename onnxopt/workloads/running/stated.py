"""Compare a case's results with the outputs that its spec states."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.workloads.building.data import generate
from onnxopt.workloads.case import StatedOutput


@dataclass(frozen=True)
class Difference:
    """How the results differ from what is stated."""

    elements: int
    mismatches: int
    description: str  # of the first output that has a mismatch


def compare(stated: Mapping[str, StatedOutput], results: Mapping[str, Array]) -> Difference:
    """Count the elements that lie outside their tolerance."""
    elements, mismatches, descriptions = 0, 0, []
    for name, output in stated.items():
        expected, result = generate(name, output.tensor), results[name]
        elements += expected.size
        if (result.dtype, result.shape) != (expected.dtype, expected.shape):
            mismatches += max(expected.size, 1)
            descriptions.append(f"output {name!r} is {result.dtype} {list(result.shape)}")
        elif (wrong := np.flatnonzero(~_agree(result, expected, output))).size:
            mismatches += wrong.size
            index = [int(i) for i in np.unravel_index(wrong[0], expected.shape)]
            descriptions.append(
                f"{wrong.size:,} of {expected.size:,} elements of output {name!r} are not as "
                f"stated, within {_tolerance_text(output)}; the first, at {index}, is "
                f"{result.flat[wrong[0]]} and not {expected.flat[wrong[0]]}"
            )
    return Difference(elements, mismatches, descriptions[0] if descriptions else "")


def _agree(result: Array, expected: Array, output: StatedOutput) -> Array:
    """An infinity or a NaN agrees only with its like."""
    if expected.dtype.kind == "f":
        wide, stated = result.astype(np.float64), expected.astype(np.float64)
        return np.isclose(wide, stated, output.relative_tolerance, output.tolerance, equal_nan=True)
    # As floats, large integers that differ could be equal.
    larger, smaller = np.maximum(result, expected), np.minimum(result, expected)
    gap = larger.astype(np.uint64).ravel() - smaller.astype(np.uint64).ravel()
    allowed = output.tolerance + output.relative_tolerance * np.abs(expected.astype(np.float64))
    return gap <= allowed.ravel()


def _tolerance_text(output: StatedOutput) -> str:
    if not output.relative_tolerance:
        return f"{output.tolerance:g}"
    return f"{output.tolerance:g} plus {output.relative_tolerance:g} of the value"

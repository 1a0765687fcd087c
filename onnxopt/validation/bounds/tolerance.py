"""Derive a kernel's tolerance from the graph that ORT ran, and apply it."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from onnxopt.models.tracing import Array
from onnxopt.validation.agreement import differs, distance, largest, ulp
from onnxopt.validation.bounds import float_bounds, norm_bounds, rotary_bounds
from onnxopt.validation.bounds.propagation import Branch, branches
from onnxopt.validation.bounds.structure import Structure
from onnxopt.validation.reference.graph import Reference
from onnxopt.validation.reference.replay import Replay

_MOST_BRANCHES = 3**5


class Comparison(NamedTuple):
    """How a result differs from the reference."""

    different: int
    mismatches: int
    largest_difference: float
    would_pass: str


def compare_exactly(ours: Array, expected: Array) -> Comparison:
    """Compare two tensors that must be identical."""
    if (problem := _other_kind(ours, expected)) is not None:
        return problem
    different = differs(ours, expected)
    return _summary(ours, expected, different, different)


class Tolerance:
    """The rule for one tensor of a reference that kept its intermediates."""

    def __init__(
        self,
        reference: Reference,
        output: str,
        *,
        open_softmax: bool = False,
        stored_as_float16: bool = False,
        half_weights: bool = False,
    ) -> None:
        """`open_softmax` tells that a quantized softmax has a dynamic length, and `half_weights`
        that attention on float16 rounds its weights to that.
        """
        self._output, self._replay = output, Replay(reference, output)
        self._structure = Structure(self._replay, output, open_softmax=open_softmax)
        self._half_weights = half_weights and reference.had_float16
        computed = reference.values[output]
        self._dtype = np.dtype(np.float16) if stored_as_float16 else computed.dtype
        self.rule = self._structure.rule
        self.expected = self._as_stored(computed)
        self.is_rounded_in_memory = stored_as_float16 and differs(self.expected, computed).any()
        self.notes: list[str] = []  # why results have passed that would otherwise not

    def __str__(self) -> str:
        structure, operators = self._structure, self._structure.float_operators
        if self.rule != "exact" and structure.has_attention:
            return "what the bounds of its MatMuls, softmax and quantizations add up to"
        where = "" if structure.rounds_only_its_result else " at a quantization within the kernel"
        clauses = {
            f"1 LSB across a nearby tie{where}": self.rule == "one step",
            "1 ULP": operators,
            float_bounds.TRANSCENDENTAL_BOUND: operators & float_bounds.TRANSCENDENTALS,
            float_bounds.SUM_BOUND: operators & float_bounds.SUMS,
            float_bounds.GEMM_BOUND: operators & float_bounds.GEMMS,
            norm_bounds.CLAUSE: operators & norm_bounds.NORMS,
            rotary_bounds.CLAUSE: rotary_bounds.OPERATOR in operators,
        }
        return ", plus ".join(text for text, applies in clauses.items() if applies) or "no mismatch"

    def compare(self, ours: Array) -> Comparison:
        """Compare a kernel's result with the reference."""
        expected = self.expected
        if (problem := _other_kind(ours, expected)) is not None:
            return problem
        wrong = different = differs(ours, expected)
        if different.any():
            found = branches(self._replay, self._structure, half_weights=self._half_weights)
            for branch in itertools.islice(found, _MOST_BRANCHES):
                if (excused := wrong & self._allows(branch, ours)).any():
                    wrong = wrong & ~excused
                    self.notes += branch.notes
                if not wrong.any():
                    break
        summary = _summary(ours, expected, different, wrong)
        if summary.mismatches and self.rule == "one step" and expected.dtype.kind in "iu":
            mean = np.mean(ours.astype(np.float64) - expected)
            remark = (
                f", wherever the ties lie ({summary.different} moved, by {mean:+.2g} on average)"
            )
            return summary._replace(would_pass=summary.would_pass + remark)
        return summary

    def _allows(self, branch: Branch, ours: Array) -> Array:
        """Return which elements a right kernel can give on one branch."""
        value = self._as_stored(branch.replay.values[self._output])
        allowed = ~differs(ours, value)
        if self._structure.float_operators and ours.dtype.kind == "f":
            allowed |= distance(ours, value) <= ulp(value)
        if interval := branch.intervals.get(self._output):
            low, high = map(self._as_stored, interval) if ours.dtype.kind == "f" else interval
            allowed |= (low <= ours) & (ours <= high)
        return np.asarray(allowed)

    def _as_stored(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(values, self._dtype)


def _other_kind(ours: Array, expected: Array) -> Comparison | None:
    if (ours.dtype, ours.shape) == (expected.dtype, expected.shape):
        return None
    count = max(expected.size, 1)
    found, wanted = (f"{array.dtype}{list(array.shape)}" for array in (ours, expected))
    return Comparison(count, count, 0.0, f"none: the result is {found}, expected {wanted}")


def _summary(ours: Array, expected: Array, different: Array, wrong: Array) -> Comparison:
    gap = largest(distance(ours[different], expected[different]))
    would_pass = ""
    if wrong.any():
        gaps = distance(ours[wrong], expected[wrong])
        if not np.isfinite(gaps).all():
            would_pass = "none: NaN or infinity on one side only"
        elif expected.dtype.kind == "f":
            would_pass = f"{largest(gaps):.3g}, or {largest(gaps / ulp(expected[wrong])):.3g} ULP"
        else:
            would_pass = f"{largest(gaps):.0f} LSB"
    return Comparison(int(different.sum()), int(wrong.sum()), gap, would_pass)

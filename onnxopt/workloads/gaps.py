"""Known gaps: the cases that are skipped or expected to fail, each with its reason."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxopt.workloads.case import Case
from onnxopt.workloads.messages import located
from onnxopt.workloads.reading.fields import SHIPPED, Document, Field
from onnxopt.workloads.reading.specs import matches
from onnxopt.workloads.reading.text import parse_json, read_text
from onnxopt.workloads.results import CaseResult

KNOWN_GAPS = SHIPPED / "known_gaps.json"
_FILE = {"properties": ["version", "gaps"], "required": ["version", "gaps"]}
_REQUIRED = ["name", "expect", "reason"]
_GAP = {"properties": [*_REQUIRED, "spec", "message", "only"], "required": _REQUIRED}


@dataclass(frozen=True)
class Gap:
    """Cases that match `spec` and `name`. They are skipped, or fail with `message`."""

    spec: str
    name: str
    expect: str
    reason: str
    message: str = ""

    def judge(self, result: CaseResult) -> CaseResult:
        """Excuse the expected failure and no other. A case that passes fails the run."""
        if result.verdict == "pass":
            detail = f"passed, but is listed as a known gap; remove it: {self.reason}"
            return replace(result, verdict="xpass", detail=detail)
        if result.verdict != "refused" and self.message in result.detail:
            return replace(result, verdict="xfail", detail=self.reason)
        return result


def read_gaps(path: Path, *, on_gpu: bool) -> list[Gap]:
    """Return the gaps that hold on this kind of machine."""
    gaps = []
    with located(str(path)):
        root = Field(parse_json(read_text(path)), "", Document()).record(_FILE)
        if root["version"].value != 1:
            raise root["version"].expected("1")
        for entry in root["gaps"].items():
            keys = entry.record(_GAP)
            if keys["expect"].choice(("fail", "skip")) == "fail" and "message" not in keys:
                raise entry.error("an expected failure needs a part of its 'message'")
            only = keys.pop("only").choice(("gpu", "interpreter")) if "only" in keys else None
            gap = Gap(**{"spec": "*"} | {key: field.text() for key, field in keys.items()})
            if only is None or on_gpu == (only == "gpu"):
                gaps.append(gap)
    return gaps


def find_gap(gaps: Sequence[Gap], case: Case) -> Gap | None:
    """Return the first gap that covers `case`."""
    return next(
        (g for g in gaps if matches(case.spec, g.spec) and matches(case.name, g.name)), None
    )

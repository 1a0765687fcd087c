"""Compare the model's outputs with the reference's, and with a default session's."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import numpy as np

from onnxopt.validation import default_session, stock
from onnxopt.validation.agreement import differs, is_identical, judge_output, merged_output
from onnxopt.validation.reference import Original, part
from onnxopt.validation.report import MOSTLY_SATURATED, DefaultCause, OutputResult
from onnxopt.validation.stepwise import RunFailure, StepChecker
from onnxopt.validation.tracing import Array

Outputs = Mapping[str, Array]


class EndToEnd:
    """Gathers what is found of the outputs, batch by batch."""

    def __init__(self) -> None:
        self.outputs: dict[str, OutputResult] = {}
        self.default_causes: list[DefaultCause] = []
        self.default_differs = False
        self._notes: list[str] = []

    @property
    def notes(self) -> list[str]:
        """What a reader of the figures should know."""
        notes = list(dict.fromkeys(self._notes))
        for name, result in self.outputs.items():
            if result.constant or (result.saturated_share or 0) > MOSTLY_SATURATED:
                state = "constant" if result.constant else "mostly saturated"
                notes.append(f"Output {name!r} is {state} on this data, which proves little.")
        return notes

    def require_identical(self, original: Original, ours: Outputs, checker: StepChecker) -> None:
        """Raise unless the outputs are the reference's. For when every step was identical."""
        for name, expected in _numbers(original.outputs).items():
            if is_identical(ours[name], expected):
                continue
            if not is_identical(ours[name], checker.stock_values([name])[0]):
                raise RunFailure(
                    f"every step is identical to the reference, but the output {name!r} is not"
                )
            self._notes.append(
                f"Output {name!r} is what the stock runtime gives step by step. Given the whole "
                "graph at once it fuses other nodes, and gives another result."
            )

    def add(self, original: Original, ours: Outputs, *, steps_identical: bool) -> None:
        """Take in the outputs for one batch."""
        index, feeds, expected = original.index, original.feeds, _numbers(original.outputs)
        unoptimized: Outputs = {}
        with contextlib.suppress(stock.StockError):  # some operators exist only once fused
            unoptimized = stock.run(part(index, feeds, list(expected)), feeds)
        default: Outputs = {}
        try:
            default = stock.run(index.model, feeds, stock.DEFAULT)
        except stock.StockError as error:
            self._notes.append(f"A default CPU session cannot run the original: {error}")

        for name in original.outputs:
            if name not in expected:
                self._notes.append(
                    f"Output {name!r} is no tensor of numbers, and was not compared."
                )
            elif ours[name].shape != expected[name].shape:
                # No failure: a shape that follows from values (NonZero) may follow one step.
                self._notes.append(
                    f"Output {name!r} has shape {list(ours[name].shape)}, and the stock runtime's "
                    f"has {list(expected[name].shape)}."
                )
            else:
                others = (unoptimized.get(name), default.get(name))
                result = judge_output(index, name, ours[name], expected[name], *others)
                earlier = self.outputs.get(name)
                self.outputs[name] = merged_output(earlier, result) if earlier else result

        ours = {name: ours[name] for name in expected}
        if default and not self.default_differs and not default_session.is_same(ours, default):
            self.default_differs = True
            self._explain(original, ours, default, steps_identical=steps_identical)

    def _explain(
        self, original: Original, ours: Outputs, default: Outputs, *, steps_identical: bool
    ) -> None:
        expected = _numbers(original.outputs)
        sentences = [f"A default CPU session differs from onnxopt in {_extent(ours, default)}."]
        if not default_session.is_same(expected, default):
            self.default_causes, agrees = default_session.explain(
                original.index, original.feeds, default, [ours, expected]
            )
            causes = ", and ".join(found.cause for found in self.default_causes)
            settings = " and ".join(found.setting for found in self.default_causes)
            if agrees:
                sentences.append(
                    f"That is because {causes}. Run with {settings}, it no longer departs from the "
                    "reference."
                )
            elif causes:
                sentences.append(
                    f"In part that is because {causes}. Run with {settings}, its results changed, "
                    "but no setting that was tried made it agree."
                )
            else:
                sentences.append("No setting that was tried made it agree.")
        if not steps_identical and not default_session.is_same(expected, ours):
            sentences.append(
                "Some steps are close to the reference and not identical, which no setting of "
                "the stock runtime undoes, and a difference of one step grows through a network."
            )
        self._notes.append(" ".join(sentences))


def _numbers(outputs: Outputs) -> dict[str, Array]:
    return {
        name: value
        for name, value in outputs.items()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    }


def _extent(ours: Outputs, theirs: Outputs) -> str:
    if any(array.shape != theirs[name].shape for name, array in ours.items()):
        return "the shape of an output"
    different = sum(int(differs(array, theirs[name]).sum()) for name, array in ours.items())
    return f"{different:,} of {sum(array.size for array in ours.values()):,} elements"

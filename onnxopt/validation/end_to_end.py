"""Compare the model's outputs with the reference's, and with a default session's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnxopt.models.model_files import Model
from onnxopt.models.tracing import Array
from onnxopt.validation import differences
from onnxopt.validation.agreement import (
    differs,
    judge_output,
    merged_output,
    numbers,
    relative_difference,
)
from onnxopt.validation.reference import default_session, stock
from onnxopt.validation.reference.graph import Original
from onnxopt.validation.report import LARGE_DIFFERENCE, MOSTLY_SATURATED, DefaultCause, OutputResult
from onnxopt.validation.stepwise import StepChecker

Outputs = Mapping[str, Array]


class EndToEnd:
    """Gathers what is found of the outputs, batch by batch."""

    def __init__(self, optimized: Model) -> None:
        self._fallback_operators = {node.op_type for node in optimized.proto.graph.node}
        self.outputs: dict[str, OutputResult] = {}
        self.default_causes: list[DefaultCause] = []
        self.default_is_explained = True
        self._elements = self._unlike_default = 0
        self._whole_fuses_otherwise = False
        self._explanation: list[str] = []
        self._notes: dict[str, None] = {}

    @property
    def default_differs(self) -> bool:
        """Whether a default session has given other outputs than ours."""
        return self._unlike_default > 0

    @property
    def notes(self) -> list[str]:
        """What a reader of the figures should know."""
        notes = list(self._notes)
        if self.default_differs:
            extent = f"{self._unlike_default:,} of {self._elements:,} elements"
            finding = f"A default CPU session differs from onnxopt in {extent}."
            notes.append(" ".join([finding, *self._explanation]))
        for name, result in self.outputs.items():
            if result.constant or (result.saturated_share or 0) > MOSTLY_SATURATED:
                state = "constant" if result.constant else "mostly saturated"
                notes.append(f"Output {name!r} is {state} on this data, which proves little.")
        return notes

    def default_outputs(self, original: Original) -> Outputs:
        """Return the original's outputs in a session with no options, or none if that fails."""
        try:
            return stock.run(original.index.model, original.feeds, stock.DEFAULT)
        except stock.StockError as error:
            self._note(f"A default CPU session cannot run the original: {error}")
            return {}

    def check_without_provider(
        self, original: Original, optimized: Model, default: Outputs
    ) -> None:
        """Raise unless the optimized file is the original to ORT alone."""
        self._note(*differences.check_without_provider(original, optimized, default))

    def check_cuts(self, steps: StepChecker, ours: Outputs) -> None:
        """Raise if the outputs differ for another cause than the errors of steps that passed."""
        if steps.is_identical:
            for name in differences.check_identical_steps(steps.original, ours, steps.stored):
                self._whole_fuses_otherwise = True
                self._note(
                    f"Output {name!r} is what ONNX Runtime gives step by step. Given the whole "
                    "graph at once it fuses other nodes, and gives another result."
                )
        elif steps.rounded:
            self._note(*differences.check_float16_cuts(steps.original, ours, steps.rounded))

    def add(self, steps: StepChecker, ours: Outputs, default: Outputs, *, explain: bool) -> None:
        """Take in the outputs for one batch. After a failure there is nothing to `explain`."""
        original = steps.original
        expected, as_written = numbers(original.outputs), differences.as_written(original)
        known = max([LARGE_DIFFERENCE, *(y.relative_difference for y in self.outputs.values())])
        is_worst = any(relative_difference(ours[name], y) > known for name, y in expected.items())
        nudged = differences.nudged(original) if is_worst and explain and not steps.notes else {}
        for name in original.outputs:
            if name not in expected:
                self._note(f"Output {name!r} is no tensor of numbers, and was not compared.")
            elif ours[name].shape != expected[name].shape:
                # No failure: a shape that follows from values (NonZero) may follow one LSB.
                self._note(
                    f"Output {name!r} has shape {list(ours[name].shape)}, and ONNX Runtime's "
                    f"has {list(expected[name].shape)}."
                )
            else:
                others = (run.get(name) for run in (as_written, default, nudged))
                result = judge_output(original.index, name, ours[name], expected[name], *others)
                earlier = self.outputs.get(name)
                self.outputs[name] = merged_output(earlier, result) if earlier else result

        if default:
            ours = {name: ours[name] for name in expected}
            self._elements += sum(array.size for array in ours.values())
            self._unlike_default += sum(_differences(x, default[n]) for n, x in ours.items())
            if explain and self.default_differs and not self._explanation:
                self._explanation = list(self._explain(steps, ours, default))

    def _note(self, *notes: str) -> None:
        self._notes |= dict.fromkeys(notes)

    def _explain(self, steps: StepChecker, ours: Outputs, default: Outputs) -> Iterator[str]:
        """Yield why the default session departs from the reference, and why we do."""
        original = steps.original
        # Where every step was identical, ours is the reference step by step.
        expected = ours if self._whole_fuses_otherwise else numbers(original.outputs)
        reached = None
        if not default_session.is_same(expected, default):
            self.default_causes, reached = default_session.explain(
                original.index,
                original.feeds,
                default,
                [ours, expected],
                self._fallback_operators,
                original.threads,
            )
            self.default_is_explained = reached is not None
        causes = ", and ".join(found.cause for found in self.default_causes)
        settings = " and ".join(found.setting for found in self.default_causes)
        if reached is ours:
            yield f"That is because {causes}. Run with {settings}, it agrees."
            return
        if not default_session.is_same(expected, ours):
            yield (
                "See the note on ONNX Runtime's own result."
                if steps.notes
                else "Float arithmetic is close to the reference's and not identical, and a "
                "difference of 1 LSB grows through a network."
            )
        if reached is expected:
            yield (
                f"That session also departs from the reference, because {causes}. "
                f"Run with {settings}, it gives the reference's outputs."
            )
        elif causes:
            yield (
                f"In part that is because {causes}. Run with {settings}, its results change, "
                "but no setting that was tried makes it agree."
            )
        elif not self.default_is_explained:
            yield "No setting that was tried makes it agree."


def _differences(ours: Array, theirs: Array) -> int:
    if ours.shape != theirs.shape:
        return max(ours.size, 1)
    return int(differs(ours, theirs).sum())

"""Run each plan one step at a time, and hold each step to ORT on the same inputs.

Nothing is replaced on the way, so this is also the whole run. Whatever its outputs differ by is
therefore what the steps' own errors add up to.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from onnxopt.custom_ops.devices.device import Device
from onnxopt.custom_ops.devices.execution import PlanRun
from onnxopt.custom_ops.ir.plan import Placement, Plan, Step
from onnxopt.errors import OnnxOptError, UnavailableError
from onnxopt.models.graph_index import label
from onnxopt.models.regions import PackagedRegion
from onnxopt.models.tracing import Array
from onnxopt.validation import ranges, recurrence
from onnxopt.validation.agreement import distance, is_identical, largest
from onnxopt.validation.bounds.tolerance import Tolerance, compare_exactly
from onnxopt.validation.reference import float32
from onnxopt.validation.reference.graph import Original
from onnxopt.validation.report import KernelResult
from onnxopt.validation.step_inputs import StepInputs, stored_by
from onnxopt.validation.variants import Coverage, Version

_LAST_WITH_HALF_WEIGHTS = 3  # the kernel revision whose attention rounded its weights to float16


class RunFailure(OnnxOptError):
    """A plan failed on inputs that ORT accepts."""


@contextlib.contextmanager
def _failing(region: PackagedRegion, place: str, version: Version | None = None) -> Iterator[None]:
    try:
        yield
    except UnavailableError:
        raise
    except OnnxOptError as error:
        where = place + (version_text(version.forced, version.target) if version else "")
        raise RunFailure(f"region {label(region.node)!r} failed {where}: {error}") from error


def version_text(forced: bool, target: str) -> str:
    """Return the words, each after a comma, that tell which code of a step is meant."""
    return ", in a variant for another size" * forced + f", in the code for {target}" * bool(target)


class StepChecker:
    """Runs regions on one batch, and gathers what it finds."""

    def __init__(self, original: Original, device: Device, after_step: Callable[[], None]) -> None:
        self.original = original
        self.has_float16 = float32.has_float16(original.index.model.proto.graph)
        self.results: list[KernelResult] = []
        self.notes: list[str] = []  # on steps that pass although ORT gives something else
        self.stored: list[str] = []  # the original's tensors that reached memory
        self.rounded: list[str] = []  # those that were rounded to float16 there, and read again
        self.is_identical = True  # every step so far gave what ORT itself gives
        self._device, self._after_step = device, after_step

    def run(
        self, region: PackagedRegion, coverage: Coverage, inputs: Sequence[Array]
    ) -> list[Array]:
        """Check each tensor of the original that a step stores, and return the region's outputs.

        The first run is the plan as it is. Beside it go runs of the other variants and targets.
        They get the first run's tensors after each step, so that all share one reference.
        """
        with contextlib.ExitStack() as stack:
            with _failing(region, "before its first step"):
                versions = coverage.versions([x.shape for x in inputs])
                runs = [
                    PlanRun(x.plan, region.blobs, self._device, inputs, marked=True)
                    for x in versions
                ]
                for run in runs:
                    stack.enter_context(run)
                step_inputs = StepInputs(self.original, region.plan, inputs)
            checker = _RegionChecker(
                self, region, list(zip(runs, versions, strict=True)), step_inputs
            )
            for number in range(len(region.plan.steps)):
                checker.check_step(number)
                for run in runs:
                    coverage.record(run, run.plan.steps[number])
                self._after_step()
            return checker.check_outputs()


class _RegionChecker:
    def __init__(
        self,
        batch: StepChecker,
        region: PackagedRegion,
        runs: Sequence[tuple[PlanRun, Version]],
        inputs: StepInputs,
    ) -> None:
        self._batch, self._region, self._runs, self._inputs = batch, region, runs, inputs
        self._read_outside = {name for names in region.index.reads for name in names}
        self._drift = 0.0  # the furthest that another run's float has been from the first run's

    def check_step(self, number: int) -> None:
        batch, step = self._batch, self._region.plan.steps[number]
        place = f"in the {step.kind} step of {', '.join(map(repr, step.nodes[:3]))}"
        index, given = batch.original.index, self._inputs.given(number)
        if node := recurrence.recurrent_node(index, step):
            self._inputs.advance(number, self._check_recurrence(number, place, node, given))
            return
        stored = stored_by(index, step)
        # Such a range leaves out some of its input. It is checked with the time loop.
        is_range = ranges.finds_a_range(step) and not recurrence.reads_until_a_length(index, step)
        judge = _StepJudge(batch, self._region, step, given, self._inputs.constants)
        first: dict[str, Array] = {}
        findings: list[list[KernelResult]] = []
        for run, version in self._runs:
            with _failing(self._region, place, version):
                run.step(run.plan.steps[number])
                found = {name: run.read(placement) for name, placement in stored.items()}
                if is_range:
                    x = batch.original.values(given, step.inputs[:1])[step.inputs[0]]
                    drift = self._drift if findings else 0.0
                    results = [ranges.check_range(run, label(self._region.node), step, x, drift)]
                elif not findings:
                    first, results = found, judge.check(found)
                elif all(map(is_identical, found.values(), first.values())):
                    continue
                else:
                    results = judge.check(found)
                    self._align(run, stored, found, first)
            findings.append([_in_version(result, version) for result in results])
        self._report(findings)
        batch.stored += stored
        batch.rounded += [
            name
            for name in judge.rounded
            if name in self._read_outside or self._inputs.is_read_by_a_step(name)
        ]
        self._inputs.advance(number, first)

    def _check_recurrence(
        self, number: int, place: str, node: onnx.NodeProto, given: dict[str, Array]
    ) -> dict[str, Array]:
        """Check a time loop, and return its node's outputs."""
        batch, step = self._batch, self._region.plan.steps[number]
        operands = [self._operand(given, name) if name else None for name in node.input]
        judge = recurrence.RecurrenceJudge(batch.original.index, node, operands)
        first, findings = np.empty(0), list[list[KernelResult]]()
        for run, version in self._runs:
            with _failing(self._region, place, version):
                run.step(run.plan.steps[number])
                states = run.read(step.placement)
                if not findings:
                    first = states
                elif is_identical(states, first):
                    continue
                else:
                    self._align(run, {"": step.placement}, {"": states}, {"": first})
                ours = recurrence.split_states(states)
                results = judge.check(label(self._region.node), step, ours)
            findings.append([_in_version(result, version) for result in results])
        self._report(findings)
        batch.notes += judge.notes
        batch.is_identical &= not (judge.notes or batch.has_float16)
        outputs = zip(node.output, recurrence.split_states(first), strict=False)
        return {name: y for name, y in outputs if name}

    def _operand(self, given: dict[str, Array], name: str) -> Array:
        """Return a tensor as a kernel has it, which is with float16 as float32."""
        original = self._batch.original
        if name in given:
            x = given[name]
        elif name in original.index.stored:
            x = original.index.array(name)
        else:
            x = original.kernel_reference(given, self._inputs.constants, name).values[name]
        return x.astype(np.float32) if x.dtype == np.float16 else x

    def _report(self, findings: Sequence[Sequence[KernelResult]]) -> None:
        """Keep the worst of the runs' results for each tensor."""
        self._batch.is_identical &= not any(result.different for result in findings[0])
        self._batch.results += [
            max(results, key=lambda result: (result.mismatches, result.different))
            for results in zip(*findings, strict=True)
        ]

    def check_outputs(self) -> list[Array]:
        """What remains to go wrong is the way from a checked tensor to the output's buffer."""
        plan = self._region.plan
        names = [port.name for port in plan.outputs]
        expected = self._batch.original.values(self._inputs.given(len(plan.steps)), names)
        for port in plan.outputs:
            if port.dtype == onnx.TensorProto.FLOAT16:  # a time loop's results are kept as float32
                expected[port.name] = expected[port.name].astype(np.float16)
        outputs = []
        for run, version in self._runs:
            with _failing(self._region, "after its last step", version):
                outputs.append(run.outputs())
            for name, ours in zip(names, outputs[-1], strict=True):
                if (comparison := compare_exactly(ours, expected[name])).mismatches:
                    subject = (label(self._region.node), "output", (), name)
                    result = KernelResult(*subject, "exact", "no mismatch", ours.size, *comparison)
                    self._batch.results.append(_in_version(result, version))
        return outputs[0]

    def _align(
        self,
        run: PlanRun,
        stored: Mapping[str, Placement],
        found: Mapping[str, Array],
        first: Mapping[str, Array],
    ) -> None:
        for name, placement in stored.items():
            run.write(placement, first[name])
            if first[name].dtype.kind == "f":
                self._drift = max(self._drift, largest(distance(found[name], first[name])))


def _in_version(result: KernelResult, version: Version) -> KernelResult:
    return replace(result, forced=version.forced, target=version.target)


class _StepJudge:
    """Holds each run of one step to the reference."""

    def __init__(
        self,
        batch: StepChecker,
        region: PackagedRegion,
        step: Step,
        given: Mapping[str, Array],
        constants: set[str],
    ) -> None:
        self.rounded: dict[str, None] = {}  # the tensors that lose digits as they are stored
        self._batch, self._region, self._step = batch, region, step
        self._given, self._constants = given, constants
        self._tolerances: dict[Hashable, Tolerance] = {}

    def check(self, found: Mapping[str, Array]) -> list[KernelResult]:
        """Compare each tensor that the step stored."""
        earlier: dict[str, Array] = {}
        results = []
        for name, ours in found.items():
            tolerance = self._tolerance(name, earlier, ours)
            comparison = tolerance.compare(ours)
            if (ours.dtype, ours.shape) != (tolerance.expected.dtype, tolerance.expected.shape):
                raise OnnxOptError(comparison.would_pass.removeprefix("none: "))
            # The step's later tensors followed from this one, before any rounding to float16. An
            # identical float may lie within a QDQ group, which ORT could then no longer fuse.
            if tolerance.is_rounded_in_memory:
                self.rounded[name] = None
            elif comparison.different or ours.dtype.kind != "f":
                earlier[name] = ours
            self._batch.notes += tolerance.notes
            subject = (label(self._region.node), self._step.kind, self._step.nodes, name)
            rule, words = tolerance.rule, str(tolerance)
            results.append(KernelResult(*subject, rule, words, ours.size, *comparison))
        return results

    def _tolerance(self, name: str, earlier: Mapping[str, Array], ours: Array) -> Tolerance:
        key = (name, tuple((other, array.tobytes()) for other, array in earlier.items()))
        if key not in self._tolerances:
            given = {**self._given, **earlier}
            reference = self._batch.original.kernel_reference(given, self._constants, name)
            self._batch.is_identical &= not reference.is_restated
            self._tolerances[key] = Tolerance(
                reference,
                name,
                open_softmax=self._step.open_softmax and _has_dynamic_shape(self._region.plan),
                stored_as_float16=self._batch.has_float16 and ours.dtype == np.float16,
                half_weights=self._region.plan.kernel_revision <= _LAST_WITH_HALF_WEIGHTS,
            )
        return self._tolerances[key]


def _has_dynamic_shape(plan: Plan) -> bool:
    return any(operator == "dim" for operator, _, _ in plan.sizes)

"""Run each plan one step at a time, on the stock runtime's own intermediate tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from onnxopt.custom_ops.devices.device import Device
from onnxopt.custom_ops.devices.execution import PlanRun
from onnxopt.custom_ops.ir.plan import Placement, Step
from onnxopt.errors import OnnxOptError, UnavailableError
from onnxopt.models.graph_index import GraphIndex, label
from onnxopt.models.regions import PackagedRegion
from onnxopt.validation.report import KernelResult
from onnxopt.validation.stock import Reference, StockError, with_values
from onnxopt.validation.tolerance import Tolerance, compare_exactly
from onnxopt.validation.tracing import Array, producer, source


class RunFailure(OnnxOptError):
    """A plan failed on inputs that the stock runtime accepts."""


class StepChecker:
    """Checks regions, which it must be given in graph order."""

    def __init__(self, original: GraphIndex, feeds: Mapping[str, Array]) -> None:
        self._original, self._feeds = original, feeds
        self._values = dict(feeds)

    def region_inputs(self, region: PackagedRegion) -> dict[str, Array]:
        """Return what the stock runtime gives a region."""
        return self._stock_values([port.name for port in region.plan.inputs])

    def check(
        self, region: PackagedRegion, device: Device, after_step: Callable[[], None]
    ) -> Iterator[KernelResult]:
        """Yield a result for each tensor of the original model that a step stores."""
        plan, name = region.plan, label(region.node)
        given = self.region_inputs(region)
        place = "before its first step"
        try:
            inputs = [given[port.name] for port in plan.inputs]
            with PlanRun(plan, region.blobs, device, inputs) as run:
                for step in plan.steps:
                    place = f"in the {step.kind} step of {', '.join(map(repr, step.nodes[:3]))}"
                    run.step(step)
                    yield from self._check_step(name, step, run)
                    after_step()
                place = "after its last step"
                outputs = run.outputs()
        except (StockError, UnavailableError):
            raise
        except OnnxOptError as error:
            raise RunFailure(f"region {name!r} failed {place}: {error}") from error

        # What remains to go wrong is the way from a checked tensor to the output's buffer.
        for port, ours in zip(plan.outputs, outputs, strict=True):
            expected = self._stock_values([port.name])[port.name]
            if (comparison := compare_exactly(ours, expected)).mismatches:
                yield KernelResult(
                    name,
                    "output",
                    (),
                    port.name,
                    "exact",
                    "no mismatch",
                    expected.size,
                    *comparison,
                )

    def _check_step(self, region: str, step: Step, run: PlanRun) -> Iterator[KernelResult]:
        stored = self._stored_by(step)
        found = {name: run.read(placement) for name, placement in stored.items()}
        given = {**self._feeds, **self._stock_values(step.inputs)}
        for name, ours in found.items():
            twins = {name: given[x] for x in step.inputs if self._are_twins(x, name)}
            reference = Reference(self._original, given | twins, [name], keep_intermediates=True)
            tolerance, expected = Tolerance(reference, name), reference.values[name]
            comparison = tolerance.compare(ours)
            if (ours.dtype, ours.shape) != (expected.dtype, expected.shape):
                raise OnnxOptError(comparison.would_pass.removeprefix("none: "))
            if comparison.different:
                run.write(stored[name], expected)
                given[name] = ours  # what else the step stores followed from this value
            self._values[name] = expected
            source = (region, step.kind, step.nodes, name)
            yield KernelResult(*source, tolerance.rule, str(tolerance), expected.size, *comparison)

    def _stored_by(self, step: Step) -> dict[str, Placement]:
        """Return the original's tensors that a step stores, each after those that it reads."""
        stored = {side.name: side.placement for side in step.side_outputs if side.name}
        if step.output:
            stored[step.output] = step.placement
        order = self._original.between(set(step.inputs), stored)
        ranks = {
            name: rank for rank, i in enumerate(order) for name in self._original.nodes[i].output
        }
        return {name: stored[name] for name in sorted(stored, key=lambda name: ranks.get(name, -1))}

    def _are_twins(self, a: str, b: str) -> bool:
        """Tell whether two nodes quantize one tensor alike. The stock runtime merges such nodes."""
        nodes = [producer(self._original, name) for name in (a, b)]
        sources = [
            source(self._original, node.input[0], frozenset({"Identity"}))
            for node in nodes
            if node and node.op_type == "QuantizeLinear"
        ]
        if len(sources) < 2 or sources[0] != sources[1]:
            return False
        given = {**self._feeds, **self._stock_values(sources[:1])}
        results = Reference(self._original, given, [a, b]).values
        return not compare_exactly(results[a], results[b]).mismatches

    def _stock_values(self, names: Sequence[str]) -> dict[str, Array]:
        self._values.update(with_values(self._original, self._values, names))
        return {name: self._values[name] for name in names}

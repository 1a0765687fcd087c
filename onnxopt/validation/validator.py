"""Validate an optimized model against its original."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from onnxopt.custom_ops.devices.device import Device
from onnxopt.custom_ops.devices.executors import (
    BLIND_SPOTS,
    Executor,
    open_device,
    resolve_executor,
)
from onnxopt.errors import InvalidInputError, OnnxOptError
from onnxopt.models.graph_index import GraphIndex, label
from onnxopt.models.model_files import Model, ModelSource, load
from onnxopt.models.regions import PackagedRegion, read_regions, restore
from onnxopt.support.progress import Progress, silent
from onnxopt.validation import sameness, stock
from onnxopt.validation.agreement import judge_output
from onnxopt.validation.inputs import Shapes, make_inputs
from onnxopt.validation.interpretation import run_on
from onnxopt.validation.on_gpu import check_provider, run_provider
from onnxopt.validation.relowering import LOWERED_AGAIN, is_for_other_kernels, lower_again
from onnxopt.validation.report import MOSTLY_SATURATED, KernelResult, OutputResult, ValidationReport
from onnxopt.validation.samples import Inputs, read_samples
from onnxopt.validation.stepwise import RunFailure, StepChecker
from onnxopt.validation.tracing import Array

# The batch and the other open dimensions of seeded data, tried until the stock runtime runs.
_OPEN_SIZES = ((2, 64), (1, 64), (1, 224), (1, 256), (64, 64), (1, 1))


def validate(
    original: ModelSource | Model,
    optimized: ModelSource | Model,
    *,
    inputs: Inputs | None = None,
    shape: Shapes | None = None,
    seed: int = 0,
    executor: Executor | None = None,
    progress: Progress = silent,
) -> ValidationReport:
    """Check each kernel of `optimized`, and the whole, against the stock runtime on `original`.

    `inputs` maps input names to arrays, or names an .npz file. Without it the data follows from
    `seed` and `shape`. A failed check is reported in `passed` and `failures`, not raised.
    """
    if inputs is not None and shape:
        raise InvalidInputError("give inputs or shapes, not both: the inputs have their own shapes")
    validation = _Validation(load(original), load(optimized), progress)
    if validation.compare_models():
        validation.run(inputs, shape, seed, executor)
    return ValidationReport(
        passed=not validation.failures,
        failures=tuple(validation.failures),
        executor=validation.executor,
        on_gpu=validation.on_gpu,
        seed=seed if inputs is None else None,
        shapes={name: array.shape for name, array in validation.feeds.items()},
        kernels=tuple(validation.kernels),
        outputs=tuple(validation.outputs),
        saturating_cpu=stock.cpu_saturates(),
        notes=tuple(validation.notes),
        blind_spots=validation.blind_spots,
    )


class _Validation:
    """Gathers the findings of one validation."""

    def __init__(self, original: Model, optimized: Model, progress: Progress) -> None:
        self.regions: Sequence[PackagedRegion] = read_regions(optimized)
        if not self.regions and read_regions(original):
            raise InvalidInputError("only the first model is optimized; give the original first")
        self.original = GraphIndex(restore(original))
        self.optimized = optimized
        self.progress = progress
        self.executor, self.on_gpu, self.blind_spots = "none", False, ""
        self.feeds: dict[str, Array] = {}
        self.kernels: list[KernelResult] = []
        self.outputs: list[OutputResult] = []
        self.failures: list[str] = []
        self.notes: list[str] = []

    def compare_models(self) -> bool:
        """Look for differences that need no data. Return whether running both makes sense."""
        self.failures += [
            f"region {label(region.node)!r} was edited after it was optimized"
            for region in self.regions
            if not region.intact
        ]
        try:
            restored = GraphIndex(restore(self.optimized))
        except InvalidInputError as error:
            self.failures.append(str(error))
            return False
        if difference := sameness.graph_difference(self.original, restored):
            self.failures.append(f"the optimized model holds another graph: {difference}")
            return False
        if difference := sameness.weights_difference(self.original, restored):
            self.failures.append(f"the optimized model holds other weights: {difference}")
        return True

    def run(
        self, inputs: Inputs | None, shape: Shapes | None, seed: int, wanted: Executor | None
    ) -> None:
        """Run both models."""
        if inputs is not None:
            self.feeds = read_samples(self.original.model, inputs).sets[0].feeds
        if not self.regions:
            self.notes.append("No kernel ran: the model has no region, and stays as it was.")
            return
        archs = [target.arch for region in self.regions for target in region.plan.targets]
        executor = resolve_executor(wanted, archs)
        self.progress("Running the original", 0, 1)
        expected = self._run_original(shape, seed, seeded=inputs is None)
        self.progress("Running the original", 1, 1)
        if stock.cpu_saturates():
            self.notes.append(
                "Stock uint8 x int8 kernels saturate on this CPU, so a plain CPU session may give "
                "wrong results here. The reference runs the equivalent uint8 x uint8 form."
            )
        self._check_without_provider()
        self.on_gpu, self.blind_spots = executor == "gpu", BLIND_SPOTS[executor]
        if executor == "interpreter" and is_for_other_kernels(self.regions):
            self.optimized = lower_again(self.optimized)
            self.regions = read_regions(self.optimized)
            self.notes.append(LOWERED_AGAIN)
        try:
            with open_device(executor, progress=self.progress) as device:
                self.executor = device.name
                self._check_kernels(device)
                self._check_end_to_end(device, expected)
        except RunFailure as failure:
            self.failures.append(str(failure))

    def _run_original(self, shape: Shapes | None, seed: int, *, seeded: bool) -> dict[str, Array]:
        model, errors, tried = self.original.model, [], []
        for batch, extent in _OPEN_SIZES:
            if seeded:
                self.feeds = make_inputs(model, shape=shape, seed=seed, batch=batch, extent=extent)
            shapes = {name: list(array.shape) for name, array in self.feeds.items()}
            if shapes not in tried:
                tried.append(shapes)
                try:
                    return stock.Reference(self.original, self.feeds, self._output_names).values
                except stock.StockError as error:
                    errors.append(error)
        advice = " If the data is at fault, give --shape or --inputs." * seeded
        raise InvalidInputError(
            f"the stock runtime cannot run the original on inputs {tried[0]}: {errors[0]}{advice}"
        )

    @property
    def _output_names(self) -> list[str]:
        return [value.name for value in self.original.model.proto.graph.output]

    def _check_without_provider(self) -> None:
        """The runtime checks the regions' functions as it loads a file, with any provider."""
        try:
            stock.run(self.optimized, self.feeds)
        except stock.StockError as error:
            with contextlib.suppress(stock.StockError):  # some mixes of types have no CPU kernel
                stock.run(self.original.model, self.feeds)
                self.failures.append(f"the stock runtime runs only the original: {error}")

    def _check_kernels(self, device: Device) -> None:
        checker = StepChecker(self.original, self.feeds)
        total, done = sum(len(region.plan.steps) for region in self.regions), itertools.count()

        def advance() -> None:
            self.progress("Checking kernels", next(done), total)

        advance()
        try:
            for region in self.regions:
                self.kernels += checker.check(region, device, advance)
        finally:
            self._name_first_divergence()
        if self.on_gpu:
            index = GraphIndex(self.optimized)
            for region in self.regions:
                check_provider(index, region, checker.region_inputs(region), device)

    def _name_first_divergence(self) -> None:
        if diverging := [kernel for kernel in self.kernels if kernel.mismatches]:
            first = diverging[0]
            self.failures.append(
                f"the first kernel to diverge, of {len(diverging)}, is the {first.kind} that makes "
                f"{first.output!r}: {first.mismatches} of {first.elements} elements break the "
                f"rule ({first.tolerance}); the tolerance that would pass is {first.would_pass}"
            )

    def _check_end_to_end(self, device: Device, expected: Mapping[str, Array]) -> None:
        self.progress("Running end to end", 0, 1)
        if self.on_gpu:
            results = run_provider(self.optimized, self.feeds)
        else:
            results = _run_plans(device, self.optimized, self.feeds)
        names, unoptimized = self._output_names, {}
        with contextlib.suppress(stock.StockError):  # some operators exist only once fused
            unoptimized = stock.run(stock.part(self.original, self.feeds, names), self.feeds)
        for name, ours in zip(names, results, strict=True):
            wanted = expected[name]
            if not isinstance(wanted, np.ndarray) or wanted.dtype.kind not in "biuf":
                self.notes.append(f"Output {name!r} is no tensor of numbers, and was not compared.")
            elif ours.shape != wanted.shape:
                # No failure: a shape that follows from values (NonZero) may follow one step.
                self.notes.append(
                    f"Output {name!r} has shape {list(ours.shape)}, and the stock runtime's "
                    f"has {list(wanted.shape)}."
                )
            else:
                result = judge_output(self.original, name, ours, wanted, unoptimized.get(name))
                self.outputs.append(result)
                if result.constant or (result.saturated_share or 0) > MOSTLY_SATURATED:
                    state = "constant" if result.constant else "mostly saturated"
                    self.notes.append(
                        f"Output {name!r} is {state} on this data, which proves little."
                    )
        self.progress("Running end to end", 1, 1)


def _run_plans(device: Device, model: Model, feeds: Mapping[str, Array]) -> list[Array]:
    try:
        return run_on(device, model, feeds, lambda *part: stock.Reference(*part).values)
    except OnnxOptError as error:
        raise RunFailure(f"the optimized model failed end to end: {error}") from error

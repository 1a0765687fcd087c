"""Optimize a model, and hold the result to ORT."""

import functools
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort

import onnxopt
from onnxopt.pipeline.inspection import InspectReport
from onnxopt.validation.report import NOTHING_COMPARED, ValidationReport
from tests.builders import GraphBuilder, random_data

ARCH = ()  # nothing is compiled, unless conftest.py says so


@dataclass
class Outcome:
    optimized: onnx.ModelProto
    report: InspectReport
    validation: ValidationReport

    @property
    def kernels(self):
        """The kind of each step that launches, in order."""
        return [s.kind for region in self.report.regions for s in region.steps if s.launches]

    @property
    def stock(self):
        return [node.op_type for node in self.report.stock]

    @property
    def is_identical(self):
        """Whether every kernel and every output has ORT's bits."""
        return not any(kernel.different for kernel in self.validation.kernels) and all(
            output.ours.identical_samples == output.ours.samples
            for output in self.validation.outputs
        )


def validated(model, feeds, *, arch=None, **options):
    """Optimize and validate, wherever the nodes end up."""
    optimized = onnxopt.optimize(model, arch=ARCH if arch is None else arch, **options)
    validation = onnxopt.validate(model, optimized, inputs=feeds)
    is_empty = any(np.size(x) == 0 for x in feeds.values())
    assert validation.failures in ((), (NOTHING_COMPARED,) if is_empty else ()), validation.failures
    assert not [note for note in validation.notes if "has shape" in note]
    report = onnxopt.inspect(optimized)
    assert bool(validation.kernels) == bool(report.regions)
    return Outcome(optimized, report, validation)


def build(make, **options):
    """Return the model of `make(builder)`, which names one output or several, and its inputs."""
    b = GraphBuilder(**options)
    outputs = make(b)
    return b.model(*([outputs] if isinstance(outputs, str) else outputs)), b.feeds


def on_gpu(make, **options):
    """Check a model that must become one region, with nothing left over."""
    outcome = validated(*build(make, **options))
    assert not outcome.report.stock, outcome.report.stock
    assert len(outcome.report.regions) == 1
    assert outcome.validation.kernels
    assert not all(output.constant for output in outcome.validation.outputs)
    return outcome


def reasons(make, **options):
    """Return why each kind of node falls back to ORT."""
    report = onnxopt.inspect(build(make, **options)[0])
    return {node.op_type: node.reason for node in report.stock}


def run_stock(model, feeds, *, optimize=True):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, feeds)


@functools.cache
def _stock_reads_negative_axes():
    model, feeds = build(lambda b: b.ArgMax(b.input(np.float32, (0, 2)), axis=-1))
    return run_stock(model, feeds)[0].shape == (0, 1)


def reduced_axis(axis, rank):
    """Write an axis so that ORT reduces it. 1.30 skips a negative one if empty."""
    return axis if _stock_reads_negative_axes() else axis % rank


def assert_same_bits(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def assert_same_but_for_rounding(found, expected):
    """Integers are equal. Floats agree to a few ULPs of the largest."""
    for ours, theirs in zip(found, expected, strict=True):
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs, strict=True)
            continue
        largest = abs(theirs[abs(theirs) < 1e38]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=largest * 2.0**-19, strict=True)


def like_default(make, runs, **options):
    """Hold a model that runs wholly in our kernels to a default session, on several inputs.

    A run has an array or a shape for each input, or is None for new data of the built shapes.
    """
    model, built = build(make, **options)
    optimized = onnxopt.optimize(model, arch=ARCH)
    report = onnxopt.inspect(optimized)
    assert report.full_gpu, report.stock
    rng = np.random.default_rng(0)
    for run in runs:
        feeds = {}
        for (name, like), given in zip(built.items(), run or [None] * len(built), strict=True):
            shape = like.shape if given is None else given
            is_data = isinstance(given, np.ndarray)
            feeds[name] = given if is_data else random_data(rng, like.dtype, shape)
        assert_same_but_for_rounding(onnxopt.interpret(optimized, feeds), run_stock(model, feeds))

"""Run a random graph at several shapes, in our kernels and in a session with no options.

The shapes are empty, tiny and odd, and on each side of a variant switch. Integers must be equal,
and floats within 2**-19 of the largest. Any other run must pass `validate`, which must also
find the settings that explain the difference, unless the input is empty.
"""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort

import onnxopt
from onnxopt.custom_ops.devices.execution import PlanRun
from onnxopt.custom_ops.devices.interpreter import Interpreter
from onnxopt.models.model_files import Model
from onnxopt.models.regions import read_regions
from onnxopt.validation.interpretation import run_regions
from onnxopt.validation.report import NOTHING_COMPARED
from tests.passes.checks import assert_same_bits, assert_same_but_for_rounding
from tests.passes.random_graphs import attention_layers, float_layers
from tests.passes.random_graphs.graphs import RandomGraph
from tests.passes.random_graphs.stock_process import default_outputs

LARGE_BATCH = 40
IDENTICAL = "runs that are identical"
IDENTICAL_IN_KERNELS = "runs in which our kernels ran, and that are identical"
# By the first seed of each kind of graph. Float attention is seldom identical.
LEAST_IDENTICAL = {0: 0.6, float_layers.FIRST_SEED: 0.5, attention_layers.FIRST_SEED: 0.15}


class Recorder(Interpreter):
    """The interpreter, which notes what it launches."""

    def __init__(self):
        super().__init__(large_tiles=True)
        self.kernels, self._sessions = [], {}

    def launch(self, call):
        self.kernels.append(call.kernel)
        super().launch(call)

    def run(self, regions, feeds):
        """Like `onnxopt.interpret`, for plans that are already read."""
        outputs = run_regions(regions, feeds, self._run_region, self._run_stock)
        return [outputs[value.name] for value in regions[0].index.model.proto.graph.output]

    def _run_stock(self, index, known, wanted):
        """The nodes between regions get one session for all shapes, as they do in a real run."""
        if (key := tuple(wanted)) not in self._sessions:
            part = index.extract_for(known, wanted)
            for value in part.graph.input:
                for dim in value.type.tensor_type.shape.dim:
                    dim.Clear()
            options = ort.SessionOptions()
            options.log_severity_level, options.intra_op_num_threads = 4, 1
            self._sessions[key] = ort.InferenceSession(
                part.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        session = self._sessions[key]
        results = session.run(None, {x.name: known[x.name] for x in session.get_inputs()})
        return dict(zip(wanted, results, strict=True))

    def _run_region(self, region, inputs):
        with PlanRun(region.plan, region.blobs, self, inputs) as run:
            return run.run()


def holds(assertion, found, expected):
    try:
        assertion(found, expected)
    except AssertionError:
        return False
    return True


def has_enough_identical_runs(tally, first_seed):
    """Every other verdict rests on a tolerance or on a cause, so those must not take over."""
    floor = LEAST_IDENTICAL[max(start for start in LEAST_IDENTICAL if start <= first_seed)]
    return tally[IDENTICAL_IN_KERNELS] >= floor * tally["runs in which our kernels ran"] > 0


def check(seed, tally=None):
    """Check one graph, and count what was done in `tally`."""
    tally = Counter() if tally is None else tally
    tally["graphs"] += 1
    graph = RandomGraph(seed)
    model = graph.finished()
    if default_outputs(model, graph.feeds) is None:
        tally["graphs skipped: the default session fails"] += 1
        return tally
    (name, data), shapes = *graph.feeds.items(), graph.shapes()
    large = (LARGE_BATCH, *data.shape[1:])
    hints = [data.shape, large] if 0 in graph.dynamic_axes else [data.shape]
    optimized = onnxopt.optimize(model, arch=(), shape=[{name: shape} for shape in hints])
    if not (regions := read_regions(Model(optimized))):
        tally["graphs skipped: nothing for the GPU"] += 1
        return tally
    plans = [region.plan for region in regions]
    if any(launch.variant for plan in plans for step in plan.steps for launch in step.launches):
        shapes.append(large)

    with Recorder() as device:
        for shape in shapes:
            feeds = {name: graph.random(np.float32, shape)}
            if (expected := default_outputs(model, feeds)) is None:
                tally["runs skipped: the default session fails"] += 1
                continue
            tally["runs"] += 1
            launched = len(device.kernels)
            try:
                verdict = judge(device, regions, model, feeds, expected, graph.has_odd_bias)
            except Exception as error:
                if "its inputs differ in shape" in str(error) and has_unfilled_concat(model, feeds):
                    tally["runs refused: ORT leaves a Concat's result unwritten"] += 1
                    continue
                error.add_note(f"seed {seed}, shape {shape}")
                raise
            tally["runs in which our kernels ran"] += len(device.kernels) > launched
            tally["runs with an empty input"] += 0 in shape
            tally[verdict] += 1
            tally[IDENTICAL_IN_KERNELS] += verdict == IDENTICAL and len(device.kernels) > launched
        tally["graphs run on both sides of a variant switch"] += switched(plans, device.kernels)
        kernel_names = {kernel.name for kernel in device.kernels}
        tally["graphs in which attention's kernel ran"] += "attention" in kernel_names
        tally["graphs in which a recurrence ran"] += "recurrent" in kernel_names
    return tally


def has_unfilled_concat(model, feeds):
    """Tell whether ORT makes a Concat of more elements than its inputs have."""
    for node in model.graph.node:
        if node.op_type in ("Concat", "QLinearConcat"):
            names = [*node.output, *(node.input if node.op_type == "Concat" else node.input[2::3])]
            probe = onnx.ModelProto()
            probe.CopyFrom(model)
            del probe.graph.output[:]
            probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
            if (found := default_outputs(probe, feeds)) is not None:
                whole, *parts = found
                if whole.size > sum(part.size for part in parts):
                    return True
    return False


def switched(plans, launched):
    """Tell whether some step has run as two of its variants."""
    for plan in plans:
        for step in plan.steps:
            ran = {x.variant for x in step.launches if plan.kernels[x.kernel] in launched}
            if len(ran) > 1:
                return True
    return False


def judge(device, regions, model, feeds, expected, has_odd_bias):
    """Return how a run agrees with the default session, or fail."""
    found = device.run(regions, feeds)
    if holds(assert_same_bits, found, expected):
        return IDENTICAL
    if holds(assert_same_but_for_rounding, found, expected):
        return "runs that agree up to float rounding"
    report = onnxopt.validate(model, regions[0].index.model, inputs=[feeds], executor="interpreter")
    assert set(report.failures) <= {NOTHING_COMPARED}, report.failures
    if not all(x.size for x in feeds.values()):  # a MatMul of no terms leaves ORT stale memory
        return "runs with an empty input that `validate` passes"
    assert report.default_is_explained, report.notes
    # To turn the optimizer off names no cause. It is known to drop a bias's own scale.
    if any("DISABLE_ALL" in each.setting for each in report.default_causes):
        assert has_odd_bias or quantizes_a_transposed_output(model), report.notes
    return "runs that `validate` accounts for"


def quantizes_a_transposed_output(model):
    """Tell whether ORT moves a Transpose's quantization onto a float output of the model."""
    quantized = {node.input[0] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    transposes = [node for node in model.graph.node if node.op_type == "Transpose"]
    sources = {node.input[0] for node in transposes if node.output[0] in quantized}
    return any(value.name in sources for value in model.graph.output)

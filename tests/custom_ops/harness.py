"""Lower a model that is one region, and run it with the tiles that a GPU would get."""

from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.devices.execution import PlanRun
from onnxopt.custom_ops.lowering.region import lower
from onnxopt.custom_ops.lowering.registry import records_for
from onnxopt.custom_ops.lowering.tiling.gpu_spec import H100
from onnxopt.custom_ops.lowering.tiling.schedules import unfused
from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.model_files import load
from onnxopt.pipeline.analysis import analyze
from onnxopt.pipeline.packaging import assemble
from onnxopt.pipeline.shape_hints import symbol_values
from onnxopt.validation.reference.graph import Reference


def most_fused(task):
    """Take a kernel for the whole operator, even at a size where the rules would split it."""
    whole = (s for s in task.candidates if s.kernel not in task.op.splits)
    return (next(whole, task.default),)


def lowered(model, shape=None, schedule=None, form=unfused, gpu=H100):
    """With `schedule`, every operator takes it that can. `form` chooses for the others."""

    def choose(task):
        takes = schedule and any(each.name == schedule.kernel for each in records_for(task.op))
        is_split = task.op.splits and form is unfused
        return (schedule,) if takes and not is_split else form(task)

    analysis = analyze(load(model))
    assert len(analysis.regions) == 1 and not analysis.fallback, analysis.fallback
    hints = symbol_values(analysis, shape)
    return lower(analysis.regions[0], hints, choose, gpu=gpu)


def launched(plan, shapes):
    """Return the kernel of each launch of a run on inputs of these shapes."""
    sizes = plan.evaluate(shapes)
    launches = (launch for step in plan.steps for launch in step.launches)
    return [plan.kernels[launch.kernel] for launch in launches if sizes[launch.blocks]]


def stock(model, feeds):
    names = [output.name for output in model.graph.output]
    values = Reference(GraphIndex(load(model)), feeds, names).values
    return [values[name] for name in names]


def assert_identical(ours, expected):
    for a, b in zip(ours, expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@dataclass
class Executor:
    device: object
    arch: str | None
    compiler: object
    kernel_names: tuple = ()  # of the latest run's launches

    def run(self, model, feeds, *, shape=None, schedule=None, form=unfused):
        shape = shape or {name: [max(n, 1) for n in x.shape] for name, x in feeds.items()}
        part = lowered(model, shape, schedule, form)
        jobs = [self.compiler.submit(k, self.arch) for k in part.plan.kernels if self.arch]
        plan, blobs = assemble(part, {self.arch: [job.result() for job in jobs]} if jobs else {})
        inputs = [feeds[port.name] for port in plan.inputs]
        self.kernel_names = tuple(k.name for k in launched(plan, [x.shape for x in inputs]))
        with PlanRun(plan, blobs, self.device, inputs) as run:
            results = dict(zip((port.name for port in plan.outputs), run.run(), strict=True))
        return [results[output.name] for output in model.graph.output]

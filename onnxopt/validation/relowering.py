"""Give the interpreter a plan that today's kernels can run.

A plan's own code runs for ever, but the interpreter has only today's source. This is the one module
of validation that calls the optimizer, and what it returns is checked like any other plan.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxopt.custom_ops.ir.plan import KERNEL_REVISION
from onnxopt.errors import InvalidInputError
from onnxopt.models.model_files import Model
from onnxopt.models.regions import PackagedRegion, read_regions
from onnxopt.pipeline.optimizer import optimize_model

LOWERED_AGAIN = (
    "The model's plans are for kernels of another release, whose source the interpreter lacks. "
    "Its original nodes were lowered again, and those new plans ran in place of the file's."
)


def is_for_other_kernels(regions: Sequence[PackagedRegion]) -> bool:
    """Tell whether today's source would misread a plan."""
    return any(region.plan.kernel_revision != KERNEL_REVISION for region in regions)


def lower_again(model: Model) -> Model:
    """Return the model with today's plans, and no code."""
    lowered = optimize_model(model, arch=())
    if not read_regions(lowered):
        raise InvalidInputError(
            "the model's plans are for kernels of another release, and this one speeds up none of "
            "its nodes; the simulator can run the file's own code"
        )
    return lowered

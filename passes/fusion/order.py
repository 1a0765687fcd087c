"""The passes that merge a region's operators, in the order in which they run."""

from __future__ import annotations

import functools
from collections.abc import Callable

from onnxopt.custom_ops.ir.ops import FusedOp, Movement, Region
from onnxopt.models.graph_index import GraphIndex
from onnxopt.passes.fusion.attention import add_operands, gather_attention
from onnxopt.passes.fusion.fuse import fuse
from onnxopt.passes.fusion.hoist import hoist, interleave
from onnxopt.passes.fusion.inline_masks import inline_masks
from onnxopt.passes.fusion.join_layers import add_prologues, compose, compose_kept, sum_early
from onnxopt.passes.fusion.preambles import add_preambles
from onnxopt.passes.fusion.properties import EPILOGUES_ONLY, IN_ORDER, ONE_STAGE_EACH
from onnxopt.passes.fusion.regroup_norms import regroup_norms
from onnxopt.passes.fusion.siblings import join_siblings
from onnxopt.passes.fusion.side_outputs import add_side_outputs
from onnxopt.passes.fusion.tabulate import tabulate
from onnxopt.passes.manager import Pass, Property


def fusion_passes(index: GraphIndex, has_kernel: Callable[[FusedOp], bool]) -> list[Pass[Region]]:
    """Return the passes. `has_kernel` tells whether one kernel can run an operator whole."""
    simple = (IN_ORDER, EPILOGUES_ONLY)
    one_launch_each: Property[Region] = Property(
        "a kernel can run each operator in one launch",
        lambda region: all(
            isinstance(op.producer, Movement) or has_kernel(op) for op in region.ops
        ),
    )
    runnable = (IN_ORDER, one_launch_each)
    return [
        Pass("regroup_norms", regroup_norms, (*simple, ONE_STAGE_EACH), (*simple, ONE_STAGE_EACH)),
        Pass("fuse", fuse, requires=(*simple, ONE_STAGE_EACH), ensures=simple),
        Pass("tabulate", functools.partial(tabulate, index=index), simple, simple),
        Pass("hoist", hoist, simple, simple),
        Pass("gather_attention", gather_attention, simple, simple),
        Pass("inline_masks", inline_masks, simple, simple),
        Pass("add_preambles", add_preambles, simple, simple),
        Pass("add_side_outputs", add_side_outputs, simple, (IN_ORDER,)),
        Pass("add_operands", add_operands, (IN_ORDER,), (IN_ORDER,)),
        Pass("interleave", interleave, (IN_ORDER,), (IN_ORDER,)),
        *(
            Pass(join.__name__, functools.partial(join, has_kernel=has_kernel), runnable, runnable)
            for join in (compose, sum_early, add_prologues, compose_kept, join_siblings)
        ),
    ]

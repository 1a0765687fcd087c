"""The passes that merge a region's operators, in the order in which they run."""

from __future__ import annotations

import functools
from collections.abc import Callable

from onnxopt.custom_ops.ir.ops import FusedOp, Region
from onnxopt.models.graph_index import GraphIndex
from onnxopt.passes.fusion.fuse import fuse
from onnxopt.passes.fusion.hoist import hoist
from onnxopt.passes.fusion.properties import EPILOGUES_ONLY, IN_ORDER, ONE_STAGE_EACH
from onnxopt.passes.fusion.tabulate import tabulate
from onnxopt.passes.manager import Pass


def fusion_passes(index: GraphIndex, has_kernel: Callable[[FusedOp], bool]) -> list[Pass[Region]]:
    """Return the passes. `has_kernel` tells whether one kernel can run an operator whole."""
    simple = (IN_ORDER, EPILOGUES_ONLY)
    return [
        Pass("fuse", fuse, requires=(*simple, ONE_STAGE_EACH), ensures=simple),
        Pass("tabulate", functools.partial(tabulate, index=index), simple, simple),
        Pass("hoist", hoist, simple, simple),
    ]

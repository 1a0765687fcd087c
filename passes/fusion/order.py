"""The fusion passes, in the order in which they run, and why.

1. *Epilogues.* `regroup_norms` matches one node to an operator, so it precedes `fuse`. The lookup
   tables and the short GELU match whole chains of stages, so they follow it. ONNX Runtime fills the
   tables by the original's names and types, which the later passes give up. `keep_float32` needs
   to know what reaches memory, and spares the later passes any care for float16's rounding.
2. *Across views.* Each pass offers what is left to the next, the cheapest place for an elementwise
   op first: the epilogue of its producer (`hoist`), a side output, and only then the loads of
   attention, which it makes synchronous. `gather_attention` needs the scores to have one use, and
   `inline_masks` needs the attention. Before `hoist` stand two passes whose patterns it would
   take apart: it copies an op onto each part of a Concat, and stores a dequantization as floats.
   `interleave` comes last, since it hides a Concat's parts.
3. *Across anchors.* An operator can join only one neighbour, so the fusion that saves the most
   goes first: a whole tensor (`compose`), a pass over one (`sum_early`, `add_prologues`), a launch
   (`fuse_horizontally`), and one read (`compose_kept`). Each asks `has_kernel` about the operator
   as it will finally be, so nothing may be added to an epilogue afterwards.
   `add_shared_prologues` saves only a launch, so it must take nothing from the others.
   `group_elementwise` gathers whatever is left.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from onnxopt.custom_ops.ir.anchors import Movement
from onnxopt.custom_ops.ir.ops import Region
from onnxopt.models.graph_index import GraphIndex
from onnxopt.passes.fusion.attention import add_operands, gather_attention
from onnxopt.passes.fusion.elementwise_groups import group_elementwise
from onnxopt.passes.fusion.float16 import keep_float32
from onnxopt.passes.fusion.fuse import fuse
from onnxopt.passes.fusion.growing_concats import reuse_concats
from onnxopt.passes.fusion.hoist import hoist, interleave
from onnxopt.passes.fusion.horizontal import fuse_horizontally
from onnxopt.passes.fusion.inline_masks import inline_masks
from onnxopt.passes.fusion.join_layers import (
    add_prologues,
    compose,
    compose_kept,
    dequantize_in_norms,
    sum_early,
)
from onnxopt.passes.fusion.lookup_tables import tabulate
from onnxopt.passes.fusion.preambles import add_preambles
from onnxopt.passes.fusion.properties import EPILOGUES_ONLY, IN_ORDER, ONE_STAGE_EACH
from onnxopt.passes.fusion.regroup_norms import regroup_norms
from onnxopt.passes.fusion.rewriting import HasKernel
from onnxopt.passes.fusion.shared_prologues import add_shared_prologues
from onnxopt.passes.fusion.shorten_gelus import shorten_gelus
from onnxopt.passes.fusion.side_outputs import add_side_outputs
from onnxopt.passes.fusion.stacks import regroup_stacks
from onnxopt.passes.manager import Pass, Property


def fusion_passes(index: GraphIndex, has_kernel: HasKernel) -> list[Pass[Region]]:
    """Return the passes. `has_kernel` tells whether one kernel can run an operator whole."""
    one_launch_each: Property[Region] = Property(
        "a kernel can run each operator in one launch",
        lambda region: all(isinstance(op.anchor, Movement) or has_kernel(op) for op in region.ops),
    )
    simple = (IN_ORDER, EPILOGUES_ONLY)
    launchable = (IN_ORDER, one_launch_each)
    return [
        _keeping((*simple, ONE_STAGE_EACH), regroup_norms),
        Pass("fuse", fuse, requires=(*simple, ONE_STAGE_EACH), ensures=simple),
        _keeping(simple, tabulate, index=index),
        _keeping(simple, shorten_gelus),
        _keeping(simple, keep_float32),
        # Across views.
        _keeping(simple, reuse_concats),
        _keeping((IN_ORDER,), dequantize_in_norms, has_kernel=has_kernel),
        _keeping((IN_ORDER,), hoist),
        _keeping((IN_ORDER,), gather_attention),
        _keeping((IN_ORDER,), regroup_stacks),
        _keeping((IN_ORDER,), inline_masks),
        _keeping((IN_ORDER,), add_preambles),
        _keeping((IN_ORDER,), add_side_outputs),
        _keeping((IN_ORDER,), add_operands),
        _keeping((IN_ORDER,), interleave),
        # Across anchors.
        _keeping(launchable, compose, has_kernel=has_kernel),
        _keeping(launchable, sum_early, has_kernel=has_kernel),
        _keeping(launchable, add_prologues, has_kernel=has_kernel),
        _keeping(launchable, fuse_horizontally, has_kernel=has_kernel),
        _keeping(launchable, compose_kept, has_kernel=has_kernel),
        _keeping(launchable, add_shared_prologues, has_kernel=has_kernel),
        _keeping(launchable, group_elementwise),
    ]


def _keeping(
    properties: tuple[Property[Region], ...], run: Callable[..., Region], **arguments: object
) -> Pass[Region]:
    """Return a pass that both requires and ensures these properties."""
    return Pass(run.__name__, partial(run, **arguments), properties, properties)

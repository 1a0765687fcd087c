"""Lower operators with no producer, and the copies that change a tensor's layout."""

from __future__ import annotations

from collections.abc import Sequence

from onnxopt.custom_ops.ir.expressions import Coordinate, Load
from onnxopt.custom_ops.ir.ops import Stage
from onnxopt.custom_ops.ir.sizes import Dim, ceil_div, evaluate, power_of_two, product, round_up
from onnxopt.custom_ops.ir.tensor import Tensor
from onnxopt.custom_ops.lowering.context import Context, Draft
from onnxopt.custom_ops.lowering.emitter import Tiling, column_count
from onnxopt.custom_ops.lowering.plan_builder import Integer
from onnxopt.custom_ops.lowering.views import View, merge_axes

TILE = 2048  # elements: 16 for each thread of four warps, a whole vector even of bytes


def tile_width(columns: int, widest: int) -> int:
    """Return the widest tile that wastes no more than a quarter of its columns, or else 32."""
    width = min(power_of_two(columns), widest)
    while width > 32 and round_up(columns, width) * 3 > columns * 4:
        width //= 2
    return width


def column_reach(columns: Dim, width: int) -> Dim | None:
    """Return the end of the last column tile, where it is known."""
    return round_up(columns, width) if isinstance(columns, int) else None


def lower_elementwise(context: Context, stages: Sequence[Stage], output: View) -> None:
    """Walk the output in the order of its memory, with as many axes as possible in the columns."""
    exprs = [expr for stage in stages for expr in stage.expression.walk()]
    made = {stage.output for stage in stages}
    loads = [expr for expr in exprs if isinstance(expr, Load) and expr.tensor not in made]
    views = [context.view(load.tensor).expanded(output.shape) for load in loads if not load.indices]
    indexed = any(isinstance(e, Coordinate) for e in exprs) or len(views) < len(loads)

    axes = [axis for axis, extent in enumerate(output.shape) if extent != 1 or axis == output.lane]
    axes.sort(key=lambda axis: (axis == output.lane, -abs(context.typical(output.strides[axis]))))

    def is_one_run(tail: Sequence[int]) -> bool:
        shape = [output.shape[axis] for axis in tail]
        runs = (merge_axes(shape, [v.strides[axis] for axis in tail]) for v in (output, *views))
        return not indexed and output.writable == 0 and all(len(run) <= 1 for run in runs)

    split = max(0, len(axes) - 1)
    while split and is_one_run(axes[split - 1 :]):
        split -= 1
    row_axes, column_axes = tuple(axes[:split]), tuple(axes[split:])
    rows = product(output.shape[axis] for axis in row_axes)
    columns = column_count(output, column_axes)

    # A transposing kernel needs tall tiles, so that its loads too use whole cache lines.
    steps = [view.strides[column_axes[-1]] for view in views] if row_axes else []
    widest = 64 if any(step not in (0, 1) for step in steps) else TILE
    if isinstance(rows, int):
        widest = max(widest, TILE // power_of_two(rows))
    width = tile_width(max(evaluate(columns, hint) for hint in context.hints), widest)
    height = TILE // width if not isinstance(rows, int) else min(TILE // width, power_of_two(rows))
    long_columns = not isinstance(columns, int) or columns >= 2**30
    draft = Draft(
        "elementwise",
        {"row_count": rows, "column_count": Integer(columns, "i64") if long_columns else columns},
        {"LONG_COLUMNS": int(long_columns), "BLOCK_ROWS": height, "BLOCK_COLUMNS": width},
        rows,
        ceil_div(columns, width),
        Tiling(row_axes, column_axes, column_reach(columns, width)),
    )
    context.launch(draft, stages, output)


def copy(context: Context, source: View, target: View) -> View:
    """Copy a tensor to another place, and return that."""
    tensor = Tensor(source.dtype, source.shape)
    context.views[tensor] = source
    lower_elementwise(context, [Stage(Tensor(target.dtype, target.shape), Load(tensor))], target)
    return target


def relayout(context: Context, source: View, lane: int) -> View:
    """Return a copy of a tensor whose axis `lane` is innermost. All its readers share one."""
    if (source, lane) not in context.copies:
        target = View.allocate(source.dtype, source.shape, lane)
        context.copies[source, lane] = copy(context, source, target)
    return context.copies[source, lane]

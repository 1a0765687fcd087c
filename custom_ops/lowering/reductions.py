"""Lower pools, sums and softmax."""

from __future__ import annotations

from collections.abc import Sequence

from onnxopt.custom_ops.ir import ops
from onnxopt.custom_ops.ir.sizes import (
    Dim,
    Hint,
    Shape,
    ceil_div,
    evaluate,
    power_of_two,
    product,
    round_up,
)
from onnxopt.custom_ops.ir.tensor import BYTES, UINT8
from onnxopt.custom_ops.lowering.context import Context, Draft
from onnxopt.custom_ops.lowering.elementwise import TILE, column_reach, copy, tile_width
from onnxopt.custom_ops.lowering.emitter import Tiling
from onnxopt.custom_ops.lowering.plan_builder import Pointer
from onnxopt.custom_ops.lowering.schedules import Schedule, Task, sum_schedules
from onnxopt.custom_ops.lowering.views import VECTOR_BYTES, View, merge_axes
from onnxopt.custom_ops.lowering.windows import Sliding


def lower_pool(context: Context, op: ops.FusedOp, output: View) -> None:
    """Add the launch of a max or average pool."""
    pool = op.producer
    assert isinstance(pool, ops.Pool)
    x = context.view(op.inputs[0])
    sliding = Sliding(x, output.shape[2:], pool.window, (1,) * len(pool.window.kernel))
    context.requirements.append(sliding.requirement)
    columns, shift = _readable_columns(x, 1), 128 * x.flipped
    width = tile_width(context.typical(columns), 128)
    window = sliding.arguments(1)
    assert isinstance(window["strides"], tuple)
    draft = Draft(
        "pool",
        {
            "x": Pointer.to(x),
            "scale": pool.scale,
            "zero_point": float(pool.zero_point - shift),
            "unscaled": pool.unscaled,
            "row_count": sliding.pixels,
            "column_count": columns,
            **window,
            "strides": (*window["strides"], x.strides[1] if x.shape[1] != 1 else 1),
        },
        {
            "MAXIMUM": int(pool.mode == "max"),
            "LOWEST": 0 if x.dtype == UINT8 and not x.flipped else -128,
            "SHIFT": shift,
            **sliding.constants(),
            "BLOCK_ROWS": TILE // width,
            "BLOCK_COLUMNS": width,
        },
        sliding.pixels,
        ceil_div(columns, width),
        Tiling((0, *range(2, len(x.shape))), (1,), column_reach(columns, width)),
    )
    context.launch(draft, op.stages, output)


def lower_sum(context: Context, op: ops.FusedOp, output: View) -> None:
    """Add the launch of a sum. Its columns are the kept axis that is innermost in memory."""
    assert isinstance(op.producer, ops.Sum)
    x, summed = context.view(op.inputs[0]), op.producer.axes
    kept = [axis for axis in range(len(x.shape)) if axis not in summed]
    kept.sort(key=lambda axis: axis == x.lane)
    row_axes, column_axes = tuple(kept[:-1]), tuple(kept[-1:])
    x, (rows, length, columns), strides = _merged(context, x, [row_axes, summed, column_axes])
    if column_axes:
        columns = _readable_columns(x, column_axes[0])

    def task(hint: Hint) -> Task:
        height, width, depth = (max(1, evaluate(n, hint)) for n in (rows, columns, length))
        if strides[2] == 1 and width > 1:
            vector = min(VECTOR_BYTES // x.dtype.itemsize, power_of_two(width))
            tiles = sum_schedules(height, width, depth, vector)
        else:
            depth = min(power_of_two(depth), TILE)
            width = min(power_of_two(width), TILE // depth)
            height = min(power_of_two(height), TILE // (depth * width))
            tiles = [Schedule("reduce", height, width, depth)]
        # The tile orders a float sum, and tuning must not change a result.
        others = tiles if x.dtype in BYTES else ()
        return Task(op, hint, (summed, strides[2] == 1), tiles[0], others)

    def draft(schedule: Schedule) -> Draft:
        return Draft(
            "reduce",
            {
                "x": Pointer.to(x),
                "row_count": rows,
                "column_count": columns,
                "length": length,
                "strides": strides,
            },
            {"SHIFT": 128 * x.flipped, **schedule.tile},
            rows,
            ceil_div(columns, schedule.columns),
            Tiling(row_axes, column_axes, column_reach(columns, schedule.columns)),
            schedule.warps,
        )

    context.launch_variants(rows * length * columns, task, draft, op.stages, output)


def lower_softmax(context: Context, op: ops.FusedOp, output: View) -> None:
    """Add the launch of a softmax."""
    softmax = op.producer
    assert isinstance(softmax, ops.Softmax)
    x = context.view(op.inputs[0])
    row_axes = tuple(axis for axis in range(len(x.shape)) if axis != softmax.axis)
    x, (rows, columns), strides = _merged(context, x, [row_axes, (softmax.axis,)])
    width = min(power_of_two(context.typical(columns)), 1024)
    table = softmax.exponentials
    draft = Draft(
        "softmax",
        {
            "x": Pointer.to(x),
            "exponentials": None if table is None else context.constant(table),
            "gain": softmax.gain,
            "row_count": rows,
            "column_count": columns,
            "strides": strides,
        },
        {"BLOCK_ROWS": 1024 // width, "BLOCK_COLUMNS": width},
        rows,
        1,
        Tiling(row_axes, (softmax.axis,), column_reach(columns, width)),
    )
    context.launch(draft, op.stages, output)


def _readable_columns(x: View, axis: int) -> Dim:
    extent = x.shape[axis]
    if axis == x.lane and isinstance(extent, int):
        return min(extent + x.readable, round_up(extent, VECTOR_BYTES))
    return extent


def _merged(
    context: Context, x: View, groups: Sequence[Sequence[int]]
) -> tuple[View, Shape, Shape]:
    """Return `x`, or a copy in which each group of axes is one run, and their sizes and steps."""
    runs = [merge_axes([x.shape[a] for a in g], [x.strides[a] for a in g]) for g in groups]
    if all(len(run) <= 1 for run in runs):
        extents = tuple(product(x.shape[axis] for axis in group) for group in groups)
        return x, extents, tuple(run[0][1] if run else 1 for run in runs)
    order = [axis for group in groups for axis in group]
    target = View.allocate(x.dtype, x.transposed(order).shape, None)
    target = target.transposed([order.index(axis) for axis in range(len(order))])
    return _merged(context, copy(context, x, target), groups)

"""The text form of a plan: one line to a step.

    y = conv(x) in scratch0 | 1: conv#2 64x32x64 | 2: conv#3 128x64x64

After each bar stands one variant, as its launches: the kernel, its number in the plan and its tile.
"""

from __future__ import annotations

import itertools

from onnxopt.custom_ops.ir.notation import quoted
from onnxopt.custom_ops.ir.plan import Launch, Plan, Step


def plan_text(plan: Plan) -> str:
    """Return the text of a plan."""
    inputs, outputs = (", ".join(quoted(p.name) for p in s) for s in (plan.inputs, plan.outputs))
    steps = (_step_text(plan, step) for step in plan.steps)
    return "\n".join([f"inputs {inputs}", *steps, f"outputs {outputs}"])


def _step_text(plan: Plan, step: Step) -> str:
    names = [*(side.name for side in step.side_outputs), step.output]
    made = ", ".join(quoted(name) if name else "_" for name in names)
    buffer = plan.buffers[step.placement.buffer]
    inputs = ", ".join(map(quoted, step.inputs))
    parts = [f"{made} = {step.kind}({inputs}) in {buffer.kind}{buffer.index}"]
    for variant, launches in itertools.groupby(step.launches, lambda launch: launch.variant):
        text = ", ".join(_launch_text(plan, launch) for launch in launches)
        parts.append(f"{variant}: {text}" if variant else text)
    return " | ".join(parts)


def _launch_text(plan: Plan, launch: Launch) -> str:
    kernel = plan.kernels[launch.kernel]
    tile = "x".join(str(value) for name, value in kernel.constants if name.startswith("BLOCK_"))
    return f"{kernel.name}#{launch.kernel} {tile}"

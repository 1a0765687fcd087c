"""Give the epilogues of horizontally fused MatMuls to a kernel, with no two copies of one code.

The epilogue is most of a large tile's code, and those of Q, K and V often differ only in their
arguments. Such neighbours become one function, in which a block picks its own MatMul's arguments.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from onnxopt.custom_ops.ir.plan import Instruction, Parameter
from onnxopt.custom_ops.lowering.emission.program import Name, Program

Code: TypeAlias = tuple[Instruction, ...]

ROLES = ("EPILOGUE", "SECOND_EPILOGUE", "THIRD_EPILOGUE")  # as `store_sibling` has them


def merge_epilogues(
    epilogues: Mapping[int, Code], parameters: Sequence[Parameter]
) -> dict[int, Code]:
    """Merge alike neighbours. Both mappings are keyed by an epilogue's first column.

    `parameters` are those that the instruction "argument" indexes.
    """

    def structure(start: int) -> list[Instruction | Parameter]:
        return [parameters[int(x[1])] if x[0] == "argument" else x for x in epilogues[start]]

    groups = [list(starts) for _, starts in itertools.groupby(epilogues, structure)]
    return {starts[0]: _merged(starts, [epilogues[start] for start in starts]) for starts in groups}


def sibling_starts(known: Mapping[str, Any]) -> list[int]:
    """Return the columns at which a MatMul follows another, from a kernel's constants and code."""
    code = (instruction for role in ROLES for instruction in known.get(role, ()))
    merged = [int(x[2]) for x in code if x[:2] == ("less", "first_column")]
    return [*merged, *(known[name] for name in known if name.endswith("_START"))]


def _merged(starts: Sequence[int], epilogues: Sequence[Code]) -> Code:
    if len(epilogues) == 1:
        return epilogues[0]
    program = Program([])

    def own(values: Sequence[Name]) -> Name:
        """Pick the value of the MatMul that the block's tile lies in."""
        picked = values[0]
        for start, value in zip(starts[1:], values[1:], strict=True):
            is_before = program.emit("less", "first_column", start)
            picked = program.emit("where", is_before, picked, value)
        return picked

    own_columns = program.emit("sub", "columns", own([start - starts[0] for start in starts]))
    names: dict[Name, Name] = {"columns": own_columns}
    for number, alike in enumerate(zip(*epilogues, strict=True)):
        name, *operands = alike[0]
        if name == "argument":
            value = own([program.emit(*each) for each in alike])
        else:
            value = program.emit(name, *(names.get(x, x) for x in operands))
        names[f"v{number}"] = value
    return program.finish()

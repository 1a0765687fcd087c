"""The instructions of a generated function, and the Triton source that they stand for.

An instruction is its name and its operands. An operand is an integer or the name of a value: one
of the function's parameters, or "v" and the number of an earlier instruction. Nothing else can
reach generated source, whatever a model or a plan holds.

An epilogue ends by handing the pointers, values and mask of its store back to the kernel. One that
runs it several times stores afterwards, so that the compiler can share their loads, and folds all
of its tiles into a dynamic range at once. A prologue, and the function between two anchors,
ends by returning its values.

| Parameter | Meaning |
|---|---|
| `result` | What the anchor computed |
| `images`, `rows`, `columns` | Indices that walk the axes of a `Tiling` |
| `live` | Whether a row is real |
| `earlier` | What a composite's first anchor computed, where both feed one epilogue |
| `stores` | For a prologue whose output must reach memory, whether this block stores it |
| `first_column` | The start of the block's tile, for an epilogue that several MatMuls share |
"""

import re
import string
from collections.abc import Mapping, Sequence

from onnxopt.custom_ops.ir.plan import Instruction
from onnxopt.errors import InvalidInputError

TEMPLATES = {
    # Floats or integers.
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "abs": "tl.abs({0})",
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "where": "tl.where({0}, {1}, {2})",
    # Floats.
    "div": "intrinsics.divide({0}, {1})",
    "fma": "intrinsics.fma({0}, {1}, {2})",
    "sqrt": "tl.sqrt_rn({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "erf": "tl.erf({0})",
    "one_plus_erf": "intrinsics.one_plus_erf({0})",
    "floor": "tl.floor({0})",
    "ceil": "tl.ceil({0})",
    "saturate": "tl.minimum(tl.maximum({0}, {1}), {2})",
    # Integers. The quotient is rounded towards zero.
    "quotient": "{0} // {1}",
    "remainder": "{0} % {1}",
    "shift_right": "{0} >> {1}",
    # Conditions. The first three also take integers, bit by bit.
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "{0} == 0",
    # Rounding to 0..255, as an integer or ready to be stored.
    "to_byte": "intrinsics.to_byte({0})",
    "to_stored_byte": "intrinsics.to_stored_byte({0}, {1})",
    # Conversions. The small one is exact below 2**22.
    "small_to_float": "intrinsics.small_to_float({0}, {1})",
    "int8_to_float": "intrinsics.int8_to_float({0}, {1}, {2})",
    "from_int8": "tl.cast({0}, tl.int32)",
    "to_bits": "tl.cast({0}, tl.int32, bitcast=True)",
    "to_bool": "{0} != 0",
    "to_float": "tl.cast({0}, tl.float32)",
    "to_half": "tl.cast({0}, tl.float16)",
    "to_int": "tl.cast({0}, tl.int32)",
    "to_long": "tl.cast({0}, tl.int64)",
    # Memory.
    "argument": "arguments[{0}]",
    "load": "tl.load({0})",
    "masked_load": "tl.load({0}, mask={1}, other=0)",
    "lookup": "intrinsics.lookup({0}, {1})",
    "store": "return {0}, {1}, {2}",
    "store_with_range": "return {0}, {1}, {2}, {3}, {4}",
    "give": "return tl.cast({0}, tl.int8)",
    "give_float": "return {0}",
    "side_store": "tl.store({0}, {1}, mask={2})",
    "fill": "intrinsics.fill({0}, {1}, {2})",
    # A range is spread over several slots: a pointer, their number and their distance.
    "own_slot": "{0} + tl.program_id(0) % {1} * {2}",
    "largest_slot": "tl.max(tl.load({0} + tl.arange(0, {1}) * {2}))",
    "widen_range": "intrinsics.widen_range({0}, {1}, {1})",
    "flag": "intrinsics.flag({0}, {1})",
}
_RETURNS = ("store", "store_with_range", "give", "give_float")
EFFECTS = (*_RETURNS, "side_store", "fill", "widen_range", "flag")
PARAMETERS = ("result", "rows", "columns", "live", "images", "earlier", "stores", "first_column")

_HEADER = """\
import triton
import triton.language as tl

from onnxopt.custom_ops.kernels import intrinsics
"""
_FUNCTION = """

@triton.jit
def {name}(result, rows, columns, live, arguments, images=0, earlier=0, stores=0, first_column=0):
"""


def function_name(role: str) -> str:
    """Return what the function for a kernel's parameter, or for a member of one, is called."""
    return role.lower().replace(".", "_")


def source(programs: Mapping[str, Sequence[Instruction]]) -> str:
    """Return the source of a module with a function for each program, named by its role."""
    lines = [_HEADER]
    for role, program in programs.items():
        if not re.fullmatch(r"[A-Z_]+(\.[0-9]+\.[A-Z_]+)?", role):
            raise InvalidInputError(f"the plan holds an unknown function: {role!r:.80}")
        lines.append(_FUNCTION.format(name=function_name(role)))
        for number, instruction in enumerate(program):
            if not _is_valid(instruction):
                message = f"the plan holds an unknown instruction: {instruction!r:.80}"
                raise InvalidInputError(message)
            name, *operands = instruction
            text = TEMPLATES[str(name)].format(*operands)
            lines.append(f"    {text}\n" if name in EFFECTS else f"    v{number} = {text}\n")
    return "".join(lines)


def _is_valid(instruction: Instruction) -> bool:
    if not instruction or instruction[0] not in TEMPLATES:
        return False
    name, *operands = instruction
    fields = {field for _, field, _, _ in string.Formatter().parse(TEMPLATES[str(name)]) if field}
    return len(operands) == len(fields) and all(
        isinstance(operand, int) or operand in PARAMETERS or re.fullmatch("v[0-9]+", operand)
        for operand in operands
    )

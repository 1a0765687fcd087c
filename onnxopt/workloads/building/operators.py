"""Every operator that a case can name."""

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building.aten_elementwise import ATEN_ELEMENTWISE
from onnxopt.workloads.building.aten_embedding import ATEN_EMBEDDING
from onnxopt.workloads.building.aten_int8 import ATEN_INT8
from onnxopt.workloads.building.onnx_operators import ONNX_OPERATORS
from onnxopt.workloads.building.schemas import MICROSOFT
from onnxopt.workloads.messages import unknown

OPERATORS = ONNX_OPERATORS | ATEN_INT8 | ATEN_EMBEDDING | ATEN_ELEMENTWISE


def operator_named(name: str) -> str:
    """Return the key in OPERATORS of a name, which may start with its domain."""
    short = name.removeprefix("ai.onnx.").removeprefix(f"{MICROSOFT}.")
    for key in (name, short):
        if key in OPERATORS:
            return key
    raise InvalidInputError(unknown("operator", short, OPERATORS))

"""Every operator that a case can name."""

from onnxopt.workloads.building.aten_elementwise import ATEN_ELEMENTWISE
from onnxopt.workloads.building.aten_embedding import ATEN_EMBEDDING
from onnxopt.workloads.building.aten_int8 import ATEN_INT8
from onnxopt.workloads.building.onnx_operators import ONNX_OPERATORS

OPERATORS = ONNX_OPERATORS | ATEN_INT8 | ATEN_EMBEDDING | ATEN_ELEMENTWISE

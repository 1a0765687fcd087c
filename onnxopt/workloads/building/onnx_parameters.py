"""The parameters that a case gives to an operator, worked out from the operator's schema."""

from __future__ import annotations

from dataclasses import replace

from onnxopt.workloads.building.indexing import INDEXING
from onnxopt.workloads.building.recurrent import RECURRENT
from onnxopt.workloads.building.schemas import Formal, Schema
from onnxopt.workloads.building.signature import Kind, Parameter
from onnxopt.workloads.building.transformers import TRANSFORMERS
from onnxopt.workloads.case import DTYPES, Fill

FAMILIES = INDEXING | RECURRENT | TRANSFORMERS
# The data, the weights and the bias of each convolution and MatMul.
LAYERS = {
    "QLinearConv": ("x", "w", "B"),
    "ConvInteger": ("x", "w", ""),
    "Conv": ("X", "W", "B"),
    "ConvTranspose": ("X", "W", "B"),
    "QLinearMatMul": ("a", "b", ""),
    "MatMulInteger": ("A", "B", ""),
    "MatMul": ("A", "B", ""),
    "Gemm": ("A", "B", "C"),
    "QGemm": ("A", "B", "C"),
}
# These have constant weights too, but no other form for a case to stand for.
_FUSED_MATMULS = ("DynamicQuantizeMatMul", "MatMulIntegerToFloat")
_USUAL_DTYPES = ("float32", "uint8", "int64", "int32", "bool", *DTYPES)
_FILLS = {
    "_scale": Fill("uniform", (0.01, 0.02)),
    "_zero_point": Fill("cycle", (0,)),
    "_var": Fill("uniform", (0.5, 2)),
}
_KINDS: dict[str, Kind] = {
    "INT": "integer",
    "INTS": "integers",
    "FLOAT": "number",
    "FLOATS": "numbers",
    "STRING": "word",
    "STRINGS": "words",
    "TENSOR": "number",
}
_LEAST_INTEGER = -(2**31)
# Attributes that mean the same in every operator, and of which a schema says too little.
_REFINED = (
    Parameter("strides", "integers", default=(1,), least=1),
    Parameter("dilations", "integers", default=(1,), least=1),
    Parameter("pads", "integers", default=(0,)),
    Parameter("kernel_shape", "integers", least=1),
    Parameter("output_padding", "integers"),
    Parameter("group", "integer", default=1, least=1),
    Parameter("blocksize", "integer", least=1),
    Parameter("num_groups", "integer", least=1),
    Parameter("block_size", "integer"),
    Parameter("num_outputs", "integer", least=1),
    Parameter(
        "auto_pad", "word", default="NOTSET", words=("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    ),
    Parameter("hidden_size", "integer", least=1),
    Parameter("approximate", "word", words=("none", "tanh")),
    *(Parameter(name, "dtype") for name in ("to", "output_dtype", "precision", "stash_type")),
)


def parameters(schema: Schema) -> tuple[Parameter, ...]:
    """Return the inputs, then the attributes that JSON can hold."""
    inputs = [input_parameter(schema, formal, formal.name) for formal in schema.inputs]
    refined = {parameter.name: parameter for parameter in _REFINED}
    attributes = []
    for name, attribute_type in schema.attributes.items():
        if kind := _KINDS.get(attribute_type):
            parameter = Parameter(name, kind, least=_LEAST_INTEGER)
            if name in refined and refined[name].kind in (kind, "dtype"):
                parameter = refined[name]
            attributes.append(replace(parameter, required=name in schema.required_attributes))
    return (*inputs, *attributes)


def input_parameter(schema: Schema, formal: Formal, name: str) -> Parameter:
    """Return an input. One that is variadic has the `name` that the case gives it."""
    is_quantization = name.lower().endswith(("_scale", "_zero_point"))
    dtype = _usual_dtype(schema, formal, name)
    # A layer that takes floats stands for its int8 form, whose inputs differ in type.
    is_free = schema.op_type in LAYERS and "float32" in formal.dtypes
    return Parameter(
        name,
        "setting" if is_quantization else _kind(schema, formal),
        required=not (formal.optional or formal.variadic),
        dtype=dtype,
        fill=next((fill for end, fill in _FILLS.items() if name.lower().endswith(end)), None),
        type_name="" if is_free or (formal.variadic and is_quantization) else formal.type_name,
        is_sizes=dtype == "int64" and formal.dtypes <= {"int32", "int64"},
    )


def _kind(schema: Schema, formal: Formal) -> Kind:
    """Data is fed to the model. Weights, and whatever only steers an operator, are in it."""
    names = {other.name for other in schema.inputs}
    if schema.op_type in (*LAYERS, *_FUSED_MATMULS):
        return "input" if formal == schema.inputs[0] else "constant"
    is_binary = formal.name in ("A", "B") and {"A", "B"} <= names
    if is_binary or (schema.op_type == "Where" and formal.name != "condition"):
        return "operand"
    if formal == schema.inputs[0] or formal.variadic:
        return "input"
    family = FAMILIES.get(schema.op_type)
    return "operand" if family and formal.name in family.fed else "setting"


def _usual_dtype(schema: Schema, formal: Formal, name: str) -> str:
    if name.lower().endswith("_scale"):
        return "float32"
    if schema.op_type in LAYERS:
        _, weights, bias = LAYERS[schema.op_type]
        if name.lower().removesuffix("_zero_point") == weights.lower():
            return "int8"
        return "int32" if name == bias else "uint8"
    if schema.op_type in RECURRENT and "int8" in formal.dtypes:
        return "int8"
    if schema.op_type.startswith("QLinear") and "uint8" in formal.dtypes:
        return "uint8"
    return next((dtype for dtype in _USUAL_DTYPES if dtype in formal.dtypes), "float32")

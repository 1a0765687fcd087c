"""What ONNX and the stock runtime declare of their operators, in one form."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

MICROSOFT = "com.microsoft"
USUAL_OPSET = 21
_NEWEST_OPSET = 25  # that every stock runtime which we support can load
_CEIL_MODE_OPSET = 22  # before it, ONNX infers a window too many for some pools
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


@dataclass(frozen=True)
class Formal:
    """An input or output. Those with one `type_name` have one type, which is among `dtypes`."""

    name: str
    type_name: str
    dtypes: frozenset[str]
    optional: bool
    variadic: bool

    @property
    def is_present(self) -> bool:
        """Tell whether this output is the KV cache with the new tokens in it."""
        return self.name.startswith("present")


@dataclass(frozen=True)
class Schema:
    """An operator. A case uses the first of `opsets` that takes its types and attributes."""

    op_type: str
    domain: str
    opsets: tuple[int, ...]
    inputs: tuple[Formal, ...]
    outputs: tuple[Formal, ...]
    attributes: dict[str, str]  # the type of each, such as "INTS"
    required_attributes: frozenset[str]
    is_standard: bool


def dtype_name(type_text: str) -> str:
    """Return NumPy's name for a type such as "tensor(float)"."""
    name = type_text.removeprefix("tensor(").removesuffix(")")
    return _NUMPY_NAMES.get(name, name)


def all_schemas() -> dict[str, Schema]:
    """Return the operators by name, which has its domain only where ONNX has that name too."""
    histories: dict[str, list[onnx.defs.OpSchema]] = defaultdict(list)
    for version in onnx.defs.get_all_schemas_with_history():
        if not version.domain:
            histories[version.name].append(version)
    schemas = {name: _standard(history) for name, history in sorted(histories.items())}
    for declared in get_all_operator_schema():
        is_taken = declared.name in histories
        if declared.domain == MICROSOFT or not (declared.domain or is_taken):
            name = f"{MICROSOFT}.{declared.name}" if is_taken else declared.name
            schemas[name] = _schema(declared, (USUAL_OPSET,), is_standard=False)
    return {name: schema for name, schema in schemas.items() if schema.inputs}


def _standard(history: list[onnx.defs.OpSchema]) -> Schema:
    history.sort(key=lambda version: version.since_version)
    current = [version for version in history if not version.deprecated] or history
    loadable = [version for version in current if version.since_version <= _NEWEST_OPSET]
    newest = loadable[-1] if loadable else current[0]
    usual = _CEIL_MODE_OPSET if "ceil_mode" in newest.attributes else USUAL_OPSET
    if history[-1].deprecated or current[0].since_version > usual:
        return _schema(newest, (newest.since_version,), is_standard=True)
    return _schema(newest, (usual, max(usual, newest.since_version)), is_standard=True)


def _schema(declared: Any, opsets: tuple[int, ...], *, is_standard: bool) -> Schema:
    def formal(parameter: Any) -> Formal:
        return Formal(
            parameter.name,
            parameter.type_str if is_standard else parameter.typeStr,
            frozenset(map(dtype_name, parameter.types)),
            optional=parameter.option.name == "Optional",
            variadic=parameter.option.name == "Variadic",
        )

    inputs = tuple(map(formal, declared.inputs))
    names = sorted(declared.attributes.keys() - {parameter.name for parameter in inputs})
    attributes = {name: declared.attributes[name] for name in names}
    return Schema(
        declared.name,
        declared.domain,
        opsets,
        inputs,
        tuple(map(formal, declared.outputs)),
        {name: attribute.type.name for name, attribute in attributes.items()},
        frozenset(name for name, attribute in attributes.items() if attribute.required),
        is_standard,
    )

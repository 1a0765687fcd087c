"""Read what one case computes: a chain of operators or a model file, and its outputs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building.chains import build_chain
from onnxopt.workloads.building.operators import OPERATORS, operator_named
from onnxopt.workloads.case import Call, ModelFile, Shape, StatedOutput, TensorSpec
from onnxopt.workloads.messages import located, unknown
from onnxopt.workloads.reading import limits
from onnxopt.workloads.reading.calls import read_call
from onnxopt.workloads.reading.fields import SCHEMAS, Field, Keys
from onnxopt.workloads.reading.names import infer_operator, match_names
from onnxopt.workloads.reading.tensors import read_input, read_output, read_stated


@dataclass(frozen=True)
class Work:
    """`shapes` are those of the inputs and outputs, by the names that a metric may use."""

    work: tuple[Call, ...] | ModelFile
    shapes: dict[str, Shape]
    stated: dict[str, StatedOutput]


def read_operator(field: Field) -> str:
    """Read the name of an operator."""
    name = field.text()
    with located(field.where):
        return operator_named(name)


def read_work(case: Field, keys: Keys, folder: Path, op: str | None) -> Work:
    """Read the `keys` of a case. `op` is for one that names no operator."""
    fields = keys["outputs"].entries() if "outputs" in keys else {}
    outputs = {name: read_output(field) for name, field in fields.items()}
    stated = {
        name: read_stated(fields[name], tensor, keys)
        for name, tensor in outputs.items()
        if tensor.fill
    }
    if "model" in keys:
        model = _model(keys, folder, outputs)
        return Work(model, {name: t.shape for name, t in (model.inputs | outputs).items()}, stated)
    return Work(*_chain(case, keys, op, outputs), stated)


def _model(keys: Keys, folder: Path, outputs: dict[str, TensorSpec]) -> ModelFile:
    for key in ("op", "attrs", "then"):
        if key in keys:
            raise keys[key].error("does not go with model")
    inputs = keys["inputs"].entries() if "inputs" in keys else {}
    model = ModelFile(
        folder / keys["model"].text().replace("\\", "/"),
        {name: read_input(field, "") for name, field in inputs.items()},
        outputs,
    )
    try:
        model.path.stat()
    except (OSError, ValueError) as error:
        raise keys["model"].error(f"there is no file {str(model.path)!r}") from error
    for name, tensor in model.inputs.items():
        if tensor.strides:
            raise inputs[name].error("the inputs of a model are dense, and take no strides")
    return model


def _chain(
    case: Field, keys: Keys, op: str | None, outputs: dict[str, TensorSpec]
) -> tuple[tuple[Call, ...], dict[str, Shape]]:
    if "inputs" not in keys:
        raise InvalidInputError("expected the key 'inputs' or 'model'")
    if "op" in keys:
        op = read_operator(keys["op"])
    op = operator_named(op) if op else infer_operator(keys["inputs"].entries())
    links = keys["then"].items(limits.CHAIN_LINKS) if "then" in keys else []
    first, written = read_call(op, *_arguments(case, keys), outputs=None if links else outputs)
    calls = [first, *map(_link, links)]
    if outputs:
        calls[-1] = replace(calls[-1], outputs=_positions(calls[-1].op, keys["outputs"]))
    graph = build_chain(calls)
    case.document.spend(limits.VALUES_PER_NODE * len(graph.nodes))
    for name, declared in outputs.items():
        result = graph.outputs[name]
        if (declared.dtype, declared.shape) != (result.dtype, result.shape):
            raise InvalidInputError(
                f"outputs.{name}: declared as {declared.dtype} {list(declared.shape)}, "
                f"but the inputs give {result.dtype} {list(result.shape)}"
            )
    tensors = outputs | first.inputs | written
    return tuple(calls), {"y": graph.result.shape} | {n: t.shape for n, t in tensors.items()}


def _link(link: Field) -> Call:
    keys = {"op": link} if isinstance(link.value, str) else link.record(SCHEMAS["link"])
    call, _ = read_call(read_operator(keys["op"]), *_arguments(link, keys), chained=True)
    return call


def _arguments(owner: Field, keys: Keys) -> tuple[Field, Field]:
    def member(key: str) -> Field:
        return keys.get(key) or Field({}, f"{owner.where}.{key}".lstrip("."), owner.document)

    return member("inputs"), member("attrs")


def _positions(op: str, outputs: Field) -> dict[str, int]:
    """Find each declared output among the operator's: by its name, or else in order."""
    schema = OPERATORS[op].schema
    declared = list(outputs.entries())
    if schema and schema.outputs[-1].variadic and len(declared) <= limits.LIST_ATTRIBUTE:
        return {key: position for position, key in enumerate(declared)}
    known = [formal.name for formal in schema.outputs] if schema else ["y"]
    if len(declared) > len(known):
        raise outputs.expected("one output" if len(known) == 1 else f"at most {len(known)} outputs")
    meant, unknown_keys = match_names(outputs, known)
    free = [name for name in known if name not in meant.values()]
    if unknown_keys and len(free) > len(unknown_keys) and known[0] not in free:
        raise outputs.error(unknown("key", unknown_keys[0], known))  # it could be any of them
    meant |= dict(zip(unknown_keys, free, strict=False))
    return {key: known.index(meant[key]) for key in declared}

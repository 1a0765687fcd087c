"""Read the JSON spec format, which `docs/cases.md` and `cases/schema.json` describe."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building.chains import build_chain
from onnxopt.workloads.building.operators import OPERATORS
from onnxopt.workloads.case import (
    KNOBS,
    METRIC_UNITS,
    Call,
    Case,
    Metric,
    ModelFile,
    Shape,
    Spec,
    Tile,
)
from onnxopt.workloads.messages import located
from onnxopt.workloads.reading import expressions, limits
from onnxopt.workloads.reading.calls import infer_operator, read_call
from onnxopt.workloads.reading.fields import Allowance, Field
from onnxopt.workloads.reading.grids import Grid, Variables, fill_name
from onnxopt.workloads.reading.tensors import read_input, read_output

VERSION = 1
SPEC_KEYS = ("$schema", "version", "description", "op", "tunableSpace", "cases")
CASE_KEYS = (
    *("name", "description", "preset", "tags", "vars", "grid"),
    *("op", "inputs", "attrs", "then", "model", "outputs", "bench"),
)
LINK_KEYS = ("op", "inputs", "attrs")
_DEFAULT_KNOBS = ((8, 16), (8, 16), (16, 32, 64))


def _tiles(space: Field | None) -> tuple[Tile, ...]:
    knobs = space.record(KNOBS) if space else {}
    spatial, outputs, inputs = (
        [_tile_size(item) for item in knobs[knob].items(limits.TILE_CHOICES, least=1)]
        if knob in knobs
        else default
        for knob, default in zip(KNOBS, _DEFAULT_KNOBS, strict=True)
    )
    return tuple(dict.fromkeys(itertools.product(spatial, outputs, inputs)))


def _tile_size(field: Field) -> int:
    size = field.integer(1, 1024)
    if size.bit_count() != 1:
        raise field.expected("a power of two")
    return size


DEFAULT_TILES = _tiles(None)


def read_json_spec(data: Any, name: str, folder: Path, op: str | None) -> Spec:
    """Return the cases of a spec. `op` is for those that name no operator."""
    root = Field(data, "", Allowance())
    if "version" in root.entries() and root.entries()["version"].integer(1, 2**31) != VERSION:
        raise InvalidInputError(
            f"has format version {data['version']}, and this onnxopt reads {VERSION}; "
            "upgrade onnxopt"
        )
    keys = root.record(SPEC_KEYS, ["cases"])
    op = keys["op"].choice(OPERATORS) if "op" in keys else op
    tiles = _tiles(keys.get("tunableSpace"))
    # Grids are counted before any is expanded, so that too many cases are refused at once.
    templates = [_Template.of(field) for field in keys["cases"].items(limits.CASES, least=1)]
    if sum(len(template.grid) for template in templates) > limits.CASES:
        raise InvalidInputError(f"makes more than the limit of {limits.CASES:,} cases")
    cases: dict[str, Case] = {}
    for template in templates:
        for variables in template.grid:
            with located(template.label):
                case_name = fill_name(template.keys["name"], variables)
            with located(f"case {case_name!r}"):
                if case_name in cases:
                    hint = "; put the grid's variables in it, in braces" * (len(template.grid) > 1)
                    raise InvalidInputError(f"name: an earlier case has this name{hint}")
                case = Case(name, case_name, (), tiles=tiles)
                cases[case_name] = template.expand(case, variables, folder, op)
    return Spec(tuple(cases.values()))


@dataclass(frozen=True)
class _Template:
    """An entry of `cases`, which stands for one case at each point of its grid."""

    label: str
    root: Field
    keys: dict[str, Field]
    grid: Grid

    @staticmethod
    def of(field: Field) -> _Template:
        name = field.entries().get("name")
        label = f"case {name.text()!r}" if name else field.where
        root = replace(field, where="")
        with located(label):
            keys = root.record(CASE_KEYS, ["name"])
            return _Template(label, root, keys, Grid(keys.get("vars"), keys.get("grid")))

    def expand(self, case: Case, variables: Variables, folder: Path, op: str | None) -> Case:
        self.root.allowance.spend(len(variables))
        literal = ("name", "description", "vars", "grid", "bench")
        keys = {k: field.resolved(variables) for k, field in self.keys.items() if k not in literal}
        keys = {key: field for key, field in keys.items() if field.value is not None}
        work: tuple[Call, ...] | ModelFile
        work, shapes = _model(keys, folder) if "model" in keys else _chain(self.root, keys, op)
        tags = [tag.text() for tag in keys["tags"].items()] if "tags" in keys else []
        bench = self.keys["bench"].record(("primary", "metrics")) if "bench" in self.keys else {}
        if "primary" in bench and bench["primary"].boolean():
            tags.append("primary")
        metrics = bench["metrics"].items(limits.METRICS) if "metrics" in bench else []
        return replace(
            case,
            work=work,
            preset=keys["preset"].text() if "preset" in keys else "",
            tags=tuple(dict.fromkeys(tags)),
            metrics=tuple(_metric(m, {"args": variables, "shapes": shapes}) for m in metrics),
        )


def _model(keys: dict[str, Field], folder: Path) -> tuple[ModelFile, dict[str, Shape]]:
    for key in ("op", "attrs", "then"):
        if key in keys:
            raise keys[key].error("does not go with model")
    inputs = keys["inputs"].entries() if "inputs" in keys else {}
    outputs = keys["outputs"].entries() if "outputs" in keys else {}
    model = ModelFile(
        folder / keys["model"].text().replace("\\", "/"),
        {name: read_input(field, "") for name, field in inputs.items()},
        {name: read_output(field) for name, field in outputs.items()},
    )
    try:
        model.path.stat()
    except (OSError, ValueError) as error:
        raise keys["model"].error(f"there is no file {str(model.path)!r}") from error
    for name, tensor in model.inputs.items():
        if tensor.strides:
            raise inputs[name].error("the inputs of a model are dense, and take no strides")
    return model, {name: t.shape for name, t in (model.inputs | model.outputs).items()}


def _chain(
    root: Field, keys: dict[str, Field], op: str | None
) -> tuple[tuple[Call, ...], dict[str, Shape]]:
    if "inputs" not in keys:
        raise InvalidInputError("expected the key 'inputs' or 'model'")
    op = keys["op"].choice(OPERATORS) if "op" in keys else op
    calls = [_call(root, keys, op or infer_operator(keys["inputs"].entries()), chained=False)]
    for link in keys["then"].items(limits.CHAIN_LINKS) if "then" in keys else []:
        members = {"op": link} if isinstance(link.value, str) else link.record(LINK_KEYS, ["op"])
        calls.append(_call(link, members, members["op"].choice(OPERATORS), chained=True))
    graph = build_chain(calls)
    root.allowance.spend(limits.VALUES_PER_NODE * len(graph.nodes))
    result = graph.result
    shapes = {name: tensor.shape for name, tensor in calls[0].inputs.items()}
    declared = keys["outputs"].entries() if "outputs" in keys else {}
    if len(declared) > 1:
        raise keys["outputs"].expected("one output")
    for field in declared.values():
        output = read_output(field)
        if (output.dtype, output.shape) != (result.dtype, result.shape):
            raise field.error(
                f"declared as {output.dtype} {list(output.shape)}, "
                f"but the inputs give {result.dtype} {list(result.shape)}"
            )
    return tuple(calls), {next(iter(declared), "y"): result.shape} | shapes


def _call(owner: Field, keys: dict[str, Field], op: str, *, chained: bool) -> Call:
    inputs, attrs = (
        keys.get(key) or Field({}, f"{owner.where}.{key}".lstrip("."), owner.allowance)
        for key in ("inputs", "attrs")
    )
    return read_call(op, inputs, attrs, chained=chained)


def _metric(field: Field, scope: expressions.Scope) -> Metric:
    keys = field.record(("type", "name", "value"), ["type", "value"])
    kind, value = keys["type"].choice(METRIC_UNITS), keys["value"]
    if isinstance(value.value, str):
        value.allowance.spend(len(value.value) // 8)
        with located(value.where):
            value = replace(value, value=expressions.evaluate(value.value, scope))
    if not 0 <= value.number() < math.inf:
        raise value.expected("a finite number that is not negative")
    return Metric(keys["name"].text() if "name" in keys else kind, kind, value.number())

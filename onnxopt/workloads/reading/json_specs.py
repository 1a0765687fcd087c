"""Read the JSON spec format, which `docs/cases.md` and `cases/schema.json` describe."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.case import KNOBS, METRIC_UNITS, Case, Metric, Spec, Tile
from onnxopt.workloads.messages import located, probably_meant, unknown
from onnxopt.workloads.reading import expressions, limits
from onnxopt.workloads.reading.fields import SCHEMAS, Document, Field
from onnxopt.workloads.reading.grids import Grid, Variables, fill_name
from onnxopt.workloads.reading.work import read_operator, read_work

VERSION = 1
# These are read as they stand. In the other keys of a case, strings may be expressions.
_LITERAL_KEYS = ("name", "description", "provenance", "vars", "grid", "tunableSpace", "bench")

Knobs = dict[str, list[int]]
_DEFAULT_KNOBS: Knobs = dict(zip(KNOBS, ([8, 16], [8, 16], [16, 32, 64]), strict=True))
_TYPO_KNOB = 0.93  # other runtimes have knobs that are two letters from ours


def _knobs(space: Field | None, inherited: Knobs) -> Knobs:
    knobs = dict(inherited)
    for name, field in (space.entries() if space else {}).items():
        if name in KNOBS:
            knobs[name] = [_tile_size(item) for item in field.items(limits.TILE_CHOICES, least=1)]
        elif space and probably_meant(name, KNOBS, _TYPO_KNOB):
            raise space.error(unknown("key", name, KNOBS))
        else:
            field.document.ignored[name] = None
    return knobs


def _tile_size(field: Field) -> int:
    size = field.integer(1, 1024)
    if size.bit_count() != 1:
        raise field.expected("a power of two")
    return size


def _tiles(knobs: Knobs) -> tuple[Tile, ...]:
    spatial, outputs, inputs = (knobs[name] for name in KNOBS)
    return tuple(dict.fromkeys(itertools.product(spatial, outputs, inputs)))


DEFAULT_TILES = _tiles(_DEFAULT_KNOBS)


def read_json_spec(
    data: Any, name: str, folder: Path, op: str | None, *, is_published: bool = False
) -> Spec:
    """Return the cases of a spec. `op` is for those that name no operator.

    A file that `is_published` is not its reader's to fix, so a wrong case costs only itself.
    """
    document = Document(data, is_published)
    root = Field(data, "", document)
    if "version" in root.entries() and root.entries()["version"].integer(1, 2**31) != VERSION:
        raise InvalidInputError(
            f"has format version {data['version']}, and this onnxopt reads {VERSION}; "
            "upgrade onnxopt"
        )
    keys = root.record(SCHEMAS["spec"])
    if "op" in keys:
        op = keys["op"].text() if is_published else read_operator(keys["op"])
    knobs = _knobs(keys.get("tunableSpace"), _DEFAULT_KNOBS)
    # Grids are counted before any is expanded, so that too many cases are refused at once.
    entries = keys["cases"].items(limits.CASES, least=0 if is_published else 1)
    templates = [_Template.of(field, knobs) for field in entries]
    if sum(len(template.grid) for template in templates) > limits.CASES:
        raise InvalidInputError(f"makes more than the limit of {limits.CASES:,} cases")
    cases: dict[str, Case] = {}
    for template in templates:
        for variables in template.grid:
            with located(template.label):
                case_name = fill_name(template.keys["name"], variables)
            with located(f"case {case_name!r}"):
                if case_name in cases:
                    has_grid = "grid" in template.keys
                    hint = "; put the grid's variables in it, in braces" if has_grid else ""
                    raise InvalidInputError(f"name: an earlier case has this name{hint}")
                case = Case(name, case_name, (), tiles=template.tiles)
                cases[case_name] = template.expand(case, variables, folder, op)
    return Spec(tuple(cases.values()), ignored=tuple(document.ignored))


@dataclass(frozen=True)
class _Template:
    """An entry of `cases`, which stands for one case at each point of its grid."""

    label: str
    root: Field
    keys: dict[str, Field]
    grid: Grid
    tiles: tuple[Tile, ...] = ()
    error: str = ""

    @staticmethod
    def of(field: Field, knobs: Knobs) -> _Template:
        name = field.entries().get("name")
        label = f"case {name.text()!r}" if name else field.where
        root = replace(field, where="")
        with located(label):
            try:
                keys = root.record(SCHEMAS["case"])
                grid = Grid(keys.get("vars"), keys.get("grid"))
                tiles = _tiles(_knobs(keys.get("tunableSpace"), knobs))
            except InvalidInputError as error:
                if name is None or not root.document.tolerates_errors():
                    raise
                return _Template(label, root, {"name": name}, Grid(None, None), error=str(error))
        return _Template(label, root, keys, grid, tiles)

    def expand(self, case: Case, variables: Variables, folder: Path, op: str | None) -> Case:
        if self.error:
            return replace(case, error=self.error)
        document = self.root.document
        document.spend(len(variables))
        resolved = {
            key: field.resolved(variables)
            for key, field in self.keys.items()
            if key not in _LITERAL_KEYS
        }
        keys = {key: field for key, field in resolved.items() if field.value is not None}
        tags = [tag.text() for tag in keys["tags"].items()] if "tags" in keys else []
        bench = self.keys["bench"].record(SCHEMAS["bench"]) if "bench" in self.keys else {}
        if "primary" in bench and bench["primary"].boolean():
            tags.append("primary")
        preset = keys["preset"].text() if "preset" in keys else ""
        case = replace(case, preset=preset, tags=tuple(dict.fromkeys(tags)))
        try:
            work = read_work(self.root, keys, folder, op)
        except InvalidInputError as error:
            if not document.tolerates_errors():
                raise
            return replace(case, error=str(error))
        scope = {"args": variables, "shapes": work.shapes, "attrs": _plain(keys.get("attrs"))}
        metrics = bench["metrics"].items(limits.METRICS) if "metrics" in bench else []
        return replace(
            case, work=work.work, stated=work.stated, metrics=tuple(_metrics(metrics, scope))
        )


def _plain(attrs: Field | None) -> dict[str, Any]:
    return {name: field.value for name, field in (attrs.entries() if attrs else {}).items()}


def _metrics(fields: list[Field], scope: expressions.Scope) -> Iterator[Metric]:
    for field in fields:
        try:
            yield _metric(field, scope)
        except InvalidInputError as error:
            if not field.document.tolerates_errors():
                raise
            field.document.ignored[f"a metric ({error})"] = None


def _metric(field: Field, scope: expressions.Scope) -> Metric:
    keys = field.record(SCHEMAS["metric"])
    kind, value = keys["type"].choice(METRIC_UNITS), keys["value"]
    if isinstance(value.value, str):
        value.document.spend(len(value.value) // 8)
        with located(value.where):
            value = replace(value, value=expressions.evaluate(value.value, scope))
    return Metric(keys["name"].text() if "name" in keys else kind, kind, value.amount())

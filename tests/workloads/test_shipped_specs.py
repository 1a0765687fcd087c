"""The shipped specs follow the schema, and hold every workload that the project must serve."""

import json
from collections import Counter
from dataclasses import replace

import onnx_ir as ir
import pytest

from onnxopt.workloads.building.chains import build_chain
from onnxopt.workloads.building.cutting import cut_down
from onnxopt.workloads.building.operators import OPERATORS
from onnxopt.workloads.case import DTYPES, KNOBS, METRIC_UNITS
from onnxopt.workloads.gaps import KNOWN_GAPS, find_gap, read_gaps
from onnxopt.workloads.reading import fields, fills
from onnxopt.workloads.reading.specs import read_specs, select, shipped_specs
from tests.workloads.specs import FIXTURES, WORKLOADS, changed, conv_case, needs_workloads

SCHEMA = json.loads((fields.SHIPPED / "schema.json").read_text())


@pytest.fixture(scope="module")
def shipped():
    return read_specs(shipped_specs()).cases


@pytest.fixture(scope="module")
def validator():
    jsonschema = pytest.importorskip("jsonschema")
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    return jsonschema.Draft202012Validator(SCHEMA)


def test_the_schema_has_the_choices_that_the_reader_has():
    parts = SCHEMA["$defs"]
    for schema, words in [
        (parts["knobs"]["properties"], KNOBS),
        (parts["input"]["properties"]["dist"]["anyOf"][0]["enum"], fills.DISTRIBUTIONS),
        (parts["metric"]["properties"]["type"]["enum"], METRIC_UNITS),
        (parts["dtype"]["anyOf"][0]["enum"], DTYPES),
        (parts["operator"]["anyOf"][0]["enum"], [op for op in OPERATORS if op.startswith("aten.")]),
    ]:
        assert set(schema) == set(words)
    assert list(parts["case"]["patternProperties"]) == [f"^({'|'.join(fields.FOREIGN_KEYS)})$"]


def test_the_schema_accepts_our_specs_and_no_misspelling(validator):
    for path in [
        *shipped_specs(),
        FIXTURES / "version1.spec.json",
        FIXTURES / "published.test.json",
    ]:
        validator.validate(json.loads(path.read_text()))
    assert validator.is_valid({"cases": [conv_case(then=[op]) for op in OPERATORS]})
    assert not validator.is_valid({"cases": [changed(conv_case(), "inputs.x.dtype", "u8")]})
    assert not validator.is_valid({"cases": [conv_case(atrs={})]})


def test_the_operator_grids_are_whole(shipped):
    tags = Counter(case.tags[0] for case in shipped if case.spec == "operator_grids.spec.json")
    assert tags == {
        "conv1d": 10,
        "conv2d": 9,
        "conv_transpose2d": 9,
        "conv3d": 1,
        "conv_transpose3d": 1,
        "linear": 11,
        "embedding": 24,
        "embedding_bag": 48,
    }


def test_the_smoke_preset_needs_no_cutting(shipped):
    assert all(cut_down(case.work) == case.work for case in select(shipped, presets=["smoke"]))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_each_known_gap_covers_a_case(shipped, on_gpu):
    gaps = read_gaps(KNOWN_GAPS, on_gpu=on_gpu)
    assert {find_gap(gaps, case) for case in shipped} - {None} == set(gaps)


def essence(case):
    """Return what a case computes, without its random data."""
    graph = build_chain(case.work)
    sources = [
        (t.dtype, t.shape, t.fill if t.fill and t.fill.kind == "cycle" else None)
        for t in (graph.inputs | graph.constants).values()
    ]
    attrs = {k: float(v) for k, v in case.work[0].attrs.items() if type(v) in (int, float)}
    attrs.pop("padding_idx", None)
    return repr(
        [
            sources,
            attrs,
            [ir.serde.serialize_node(node).SerializeToString() for node in graph.nodes],
        ]
    )


@needs_workloads
def test_every_shared_workload_is_shipped(shipped):
    paths = [*WORKLOADS.glob("*_rows.txt"), *WORKLOADS.glob("traces/*.txt")]
    shared = read_specs([WORKLOADS / "qlinearconv.json", *paths]).cases
    ours = {essence(case) for case in shipped}
    assert len(shared) > 800
    assert [case.name for case in shared if essence(case) not in ours] == []


@needs_workloads
def test_the_shared_files_are_read_in_full(validator):
    plain, page = (
        read_specs([WORKLOADS / name]).cases
        for name in ("qlinearconv.json", "qlinearconv.copied-from-page.txt")
    )
    assert len(plain) == 12
    assert [replace(case, spec="") for case in plain] == [replace(case, spec="") for case in page]
    assert all(cut_down(case.work) == case.work for case in plain)
    assert plain[2].metrics[0].amount == 2 * 128 * 56 * 56 * 64
    validator.validate(json.loads((WORKLOADS / "qlinearconv.json").read_text()))
    for path in WORKLOADS.parent.glob("faults/family.*.json"):
        validator.validate(json.loads(path.read_text()))
    for path in WORKLOADS.glob("*_rows.txt"):
        spec = read_specs([path])
        rows = {
            tuple(line.split(" | ")[1:]) for line in path.read_text().splitlines() if "((" in line
        }
        assert (sum(len(case.tags) - 1 for case in spec.cases), spec.left_out) == (len(rows), {})

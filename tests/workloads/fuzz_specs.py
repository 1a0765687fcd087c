"""Fuzz the spec readers with atheris: any input gives cases or an InvalidInputError.

`.ci/fuzz-specs` runs this. Its arguments are libFuzzer's.
"""

import contextlib
import json
import random
import re
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["onnxopt.workloads"]):
    from onnxopt.errors import InvalidInputError
    from onnxopt.workloads.building.chains import build_chain
    from onnxopt.workloads.building.cutting import cut_down
    from onnxopt.workloads.building.operators import OPERATORS
    from onnxopt.workloads.case import DTYPES
    from onnxopt.workloads.reading.fields import SCHEMAS
    from onnxopt.workloads.reading.fills import DATA_KINDS, DISTRIBUTIONS
    from onnxopt.workloads.reading.specs import parse_spec
    from onnxopt.workloads.reading.text import decode

FIXTURES = Path(__file__).parent / "fixtures"
PARAMETERS = {p.name for operator in OPERATORS.values() for p in operator.parameters}
KEYS = {key for schema in SCHEMAS.values() for key in schema.get("properties", ())}
WORDS = [
    sorted(OPERATORS),
    sorted(PARAMETERS),
    sorted(
        {*DTYPES, *KEYS, *DATA_KINDS, *DISTRIBUTIONS, "inf", "NaN", "args.rows", "$ref", "#/cases"}
    ),
]
NUMBERS = ["0", "1", "2", "3", "-1", "0.5", "1e999", "2147483647", "1099511627776", "9" * 25]
SHAPES = ["[]", "[0]", "[1]", "[2, 3]", "[[1]]", "{}", "null", "None", "true", "True"]
TOKEN = re.compile(rb'"[^"\n]*"|\[[^][]*\]|aten\.\w+|\b[fibu]\d+|-?[\d.]+')


def read(data):
    spec = None
    with contextlib.suppress(InvalidInputError):
        spec = parse_spec(decode(data), "fuzzed", FIXTURES, is_published=len(data) % 2 == 0)
    for case in spec.cases[:2] if spec else ():
        if isinstance(case.work, tuple) and not case.error:
            build_chain(cut_down(case.work))


def mutate(data, most, seed):
    """Mostly swap one token for another of its kind, which keeps the syntax whole."""
    chance = random.Random(seed)
    tokens = list(TOKEN.finditer(data))
    if not tokens or chance.random() < 0.2:
        return atheris.Mutate(data, most)
    old = chance.choice(tokens)
    if chance.random() < 0.15:
        new = chance.choice(NUMBERS + SHAPES)
    elif old[0].startswith(b'"'):
        new = json.dumps(chance.choice(chance.choice(WORDS)))
    elif old[0].startswith(b"["):
        new = f"[{', '.join(chance.choices(NUMBERS[:4] * 5 + NUMBERS, k=chance.randrange(6)))}]"
    elif old[0].startswith(b"aten."):
        new = chance.choice([op for op in OPERATORS if op.startswith("aten.")])
    elif old[0][:1].isalpha():
        new = chance.choice(["f16", "f32", "f64", "i8", "u8", "i64", "b8", "bf16"])
    else:
        new = chance.choice(NUMBERS)
    return (data[: old.start()] + new.encode() + data[old.end() :])[:most]


if __name__ == "__main__":
    atheris.Setup(sys.argv, read, custom_mutator=mutate)
    atheris.Fuzz()

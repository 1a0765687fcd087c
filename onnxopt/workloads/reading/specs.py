"""Open specs of any kind, and choose among their cases."""

from __future__ import annotations

import fnmatch
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from onnxopt import cases as shipped
from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building.operators import OPERATORS
from onnxopt.workloads.case import Case, ModelFile, Spec
from onnxopt.workloads.messages import located, unknown
from onnxopt.workloads.reading.json_specs import DEFAULT_TILES, read_json_spec
from onnxopt.workloads.reading.operator_logs import looks_like_log, read_log
from onnxopt.workloads.reading.text import has_json, parse_json, read_text

SHIPPED = Path(shipped.__file__).parent


def shipped_specs() -> list[Path]:
    """Return the specs that come with onnxopt."""
    return sorted(SHIPPED.glob("*.spec.json"))


def read_specs(paths: Sequence[Path], *, op: str | None = None) -> Spec:
    """Return the cases of all these files. `op` is for cases that name no operator."""
    if op is not None and op not in OPERATORS:
        raise InvalidInputError(f"--op: {unknown('operator', op, OPERATORS)}")
    file_names = Counter(path.name for path in set(paths))
    cases: list[Case] = []
    left_out: Counter[str] = Counter()
    repeats = 0
    for path in dict.fromkeys(paths):
        name = path.name if file_names[path.name] == 1 else str(path)
        with located(str(path)):
            if path.suffix.lower() == ".onnx" and path.is_file():
                model = ModelFile(path, {}, {})
                spec = Spec((Case(name, path.stem, model, tiles=DEFAULT_TILES),))
            else:
                spec = parse_spec(read_text(path), name, path.parent, op)
        cases += spec.cases
        left_out.update(spec.left_out)
        repeats += spec.repeats
    return Spec(tuple(cases), dict(left_out.most_common()), repeats)


def parse_spec(text: str, name: str, folder: Path, op: str | None = None) -> Spec:
    """Return the cases in `text`, whose content, not its file's name, tells its kind."""
    if '"cases"' not in text and looks_like_log(text):
        return read_log(text, name)
    if has_json(text) or text.lstrip().startswith(("{", "[")):
        return read_json_spec(parse_json(text), name, folder, op)
    found = "is empty" if not text.strip() else "has no cases"
    raise InvalidInputError(
        f'{found}: expected JSON with "cases", rows such as '
        "'aten.div.Tensor | model | ((T([8], f16), 2), {})', or a trace with 'Operator:' lines"
    )


def select(
    cases: Sequence[Case],
    *,
    presets: Sequence[str] = (),
    tags: Sequence[str] = (),
    names: Sequence[str] = (),
) -> list[Case]:
    """Return the cases that match one of the patterns of each kind that is given."""
    kinds: list[tuple[str, Sequence[str], Callable[[Case], Iterable[str]]]] = [
        ("preset", presets, lambda case: [case.preset]),
        ("tag", tags, lambda case: case.tags),
        ("name", names, lambda case: [case.name]),
    ]
    chosen = list(cases)
    for kind, patterns, words_of in kinds:
        known = dict.fromkeys(word for case in cases for word in words_of(case) if word)
        wanted: set[str] = set()
        for pattern in patterns:
            found = [word for word in known if matches(word, pattern)]
            if not found:
                raise InvalidInputError(unknown(kind, pattern, known))
            wanted.update(found)
        chosen = [case for case in chosen if not patterns or wanted.intersection(words_of(case))]
    if cases and not chosen:
        raise InvalidInputError("no case matches the preset, the tag and the name together")
    return chosen


def matches(word: str, pattern: str) -> bool:
    """Match with shell wildcards. A word always matches itself, even one with brackets."""
    return word == pattern or fnmatch.fnmatchcase(word, pattern)

"""Open specs of any kind, and choose among their cases."""

from __future__ import annotations

import contextlib
import fnmatch
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building.operators import operator_named
from onnxopt.workloads.case import Case, ModelFile, Spec
from onnxopt.workloads.messages import located, unknown
from onnxopt.workloads.reading.fields import SHIPPED
from onnxopt.workloads.reading.json_specs import DEFAULT_TILES, read_json_spec
from onnxopt.workloads.reading.names import is_published, operator_in
from onnxopt.workloads.reading.operator_logs import looks_like_log, read_log
from onnxopt.workloads.reading.text import has_json, parse_json, read_text

_LOG_SUFFIXES = (".txt", ".log", ".csv", ".tsv")


def shipped_specs() -> list[Path]:
    """Return the specs that come with onnxopt."""
    return sorted(SHIPPED.glob("*.spec.json"))


def spec_files(paths: Sequence[Path]) -> list[Path]:
    """Return these paths, with each folder replaced by the specs that lie anywhere in it."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        found = [file for file in sorted(path.rglob("*")) if _is_spec(file, path)]
        if not found:
            raise InvalidInputError(f"{path}: holds no JSON spec and no operator log")
        files += found
    return list(dict.fromkeys(files))


def _is_spec(path: Path, folder: Path) -> bool:
    """Beside its specs a folder may hold manifests, models and reports. A broken spec counts."""
    is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
    suffix = path.suffix.lower()
    if is_hidden or suffix not in (".json", *_LOG_SUFFIXES) or not path.is_file():
        return False
    try:
        text = read_text(path)
    except InvalidInputError:
        return is_published(path) or path.name.endswith(".spec.json")
    if '"cases"' not in text:
        return suffix != ".json" and looks_like_log(text)
    with contextlib.suppress(InvalidInputError):
        data = parse_json(text)
        return (
            isinstance(data, dict) and isinstance(data.get("cases"), list) and "schema" not in data
        )
    return suffix == ".json"


def read_specs(paths: Sequence[Path], *, op: str | None = None) -> Spec:
    """Return the cases of these files and folders. `op` is for cases that name no operator."""
    with located("--op"):
        op = op if op is None else operator_named(op)
    files = spec_files(paths)
    file_names = Counter(path.name for path in files)
    specs = []
    for path in files:
        with located(str(path)):
            specs.append(
                _read_file(path, path.name if file_names[path.name] == 1 else str(path), op)
            )
    cases = tuple(case for spec in specs for case in spec.cases)
    if cases and all(case.error for case in cases):
        raise InvalidInputError(f"{cases[0].spec}: case {cases[0].name!r}: {cases[0].error}")
    left_out = sum((Counter(spec.left_out) for spec in specs), Counter[str]())
    ignored = dict.fromkeys(key for spec in specs for key in spec.ignored)
    repeats = sum(spec.repeats for spec in specs)
    return Spec(cases, dict(left_out.most_common()), repeats, tuple(ignored))


def _read_file(path: Path, name: str, op: str | None) -> Spec:
    if path.suffix.lower() == ".onnx" and path.is_file():
        return Spec((Case(name, path.stem, ModelFile(path, {}, {}), tiles=DEFAULT_TILES),))
    op = operator_in(path) or op
    return parse_spec(read_text(path), name, path.parent, op, is_published=is_published(path))


def parse_spec(
    text: str, name: str, folder: Path, op: str | None = None, *, is_published: bool = False
) -> Spec:
    """Return the cases in `text`, whose content, not its file's name, tells its kind."""
    if '"cases"' not in text and looks_like_log(text):
        return read_log(text, name)
    if has_json(text) or text.lstrip().startswith(("{", "[")):
        return read_json_spec(parse_json(text), name, folder, op, is_published=is_published)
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

"""Compiled kernels on disk, each under a hash of all that its code follows from.

Triton's own cache misses changes to inline PTX, and cannot be asked without starting Triton.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
from collections.abc import Mapping
from pathlib import Path

from onnxopt.custom_ops.ir.plan import Kernel
from onnxopt.errors import OnnxOptError
from onnxopt.support import atomic

_CODEGEN = Path(__file__).parent
_KERNELS = _CODEGEN.parent / "kernels"
_GENERATORS = tuple(
    file
    for file in sorted(_CODEGEN.glob("*.py"))
    if file.stem not in ("compiler", "compiler_cache")
)
# Text and not syntax, so that it also finds the imports of generated source.
_IMPORT = re.compile(r"^from onnxopt\.custom_ops\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_COMPILER_VARIABLE = re.compile("TRITON_(?!CACHE|HOME|INTERPRET|DISABLE_LINE)|PTX|LLVM|DISABLE_MMA")


@functools.cache
def source_digest() -> str:
    """Return a hash of every kernel's source, and of how it is compiled."""
    return _digest(*map(_source, [*sorted(_KERNELS.glob("*.py")), *_GENERATORS]))


def entry(kernel: Kernel, arch: str, variables: Mapping[str, str] = os.environ) -> Path:
    """Return the file that keeps this kernel's code. It need not exist."""
    home = Path(variables.get("TRITON_HOME") or os.path.expanduser("~"))  # noqa: PTH111
    folder = Path(variables.get("TRITON_CACHE_DIR") or home / ".triton" / "cache")
    settings = sorted(item for item in variables.items() if _COMPILER_VARIABLE.search(item[0]))
    key = _digest(_producer_digest(kernel.producer), repr((kernel, arch, settings)))
    return folder / "onnxopt" / f"{key}.json"


def read(path: Path) -> str:
    """Return an entry's text, or nothing where it cannot be read."""
    try:
        return path.read_text()
    except (OSError, ValueError):
        return ""


def write(path: Path, text: str) -> None:
    """Keep an entry if there is room. Without it the next run only takes longer."""
    with contextlib.suppress(OSError, OnnxOptError):
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_bytes(path, text.encode())


@functools.cache
def _producer_digest(producer: str) -> str:
    """Hash Triton's version, the generators, the producer's file and what those import."""
    triton = importlib.metadata.version("triton")
    own = _KERNELS / f"{producer}.py"
    if own not in _KERNELS.glob("*.py"):
        return _digest(triton, source_digest())
    files = [own, *_GENERATORS]
    for file in files:  # the list grows
        for imported in _imports(file):
            if imported not in files and _KERNELS in (file.parent, imported.parent):
                files.append(imported)
    return _digest(triton, *map(_source, files))


def _imports(file: Path) -> list[Path]:
    candidates = []
    for module, names in _IMPORT.findall(_source(file)):
        path = _CODEGEN.parent.joinpath(*module.split("."))
        candidates.append(path.with_suffix(".py"))
        candidates += [path / f"{name}.py" for name in re.findall(r"\w+", names)]
    return [candidate for candidate in candidates if candidate.is_file()]


@functools.cache
def _source(file: Path) -> str:
    return file.read_text(encoding="utf-8")


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:24]

"""Compiled kernels on disk, each under a hash of all that its code follows from.

Triton's own cache misses changes to inline PTX, and cannot be asked without starting Triton.
An entry starts with a checksum of its name and its content, so a damaged one is only a miss.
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
    _CODEGEN / f"{name}.py"
    for name in ("compiler_worker", "instructions", "ptx_rewrites", "triton_kernel")
)
_ASSEMBLERS = tuple(_CODEGEN / f"{name}.py" for name in ("assembler", "sass_checks"))
_CHECKSUM_BYTES = 32
# Text and not syntax, so that it also finds the imports of generated source.
_IMPORT = re.compile(r"^from onnxopt\.custom_ops\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_COMPILER_VARIABLE = re.compile("TRITON_(?!CACHE|HOME|INTERPRET|DISABLE_LINE)|PTX|LLVM|DISABLE_MMA")


@functools.cache
def source_digest() -> str:
    """Return a hash of every kernel's source, and of how it is compiled."""
    return _digest(*map(_source, [*sorted(_KERNELS.glob("*.py")), *_GENERATORS]))


def ptx_entry(kernel: Kernel, arch: str, variables: Mapping[str, str] = os.environ) -> Path:
    """Return the file that keeps a kernel's PTX for a virtual architecture. It need not exist."""
    return _entry(variables, _kernel_digest(kernel.name), repr(kernel), arch)


def cubin_entry(ptx: str, arch: str) -> Path:
    """Return the file that keeps the cubin of this PTX."""
    return _entry(os.environ, *map(_source, _ASSEMBLERS), ptx, arch)


def read(path: Path) -> bytes | None:
    """Return an entry's content, unless it is missing or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    checksum, content = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(path, content) else None


def write(path: Path, content: bytes) -> None:
    """Keep an entry if there is room. Without it the next run only takes longer."""
    with contextlib.suppress(OSError, OnnxOptError):
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_bytes(path, _checksum(path, content) + content)


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _entry(variables: Mapping[str, str], *key: str) -> Path:
    home = Path(variables.get("TRITON_HOME") or os.path.expanduser("~"))  # noqa: PTH111
    folder = Path(variables.get("TRITON_CACHE_DIR") or home / ".triton" / "cache")
    settings = sorted(item for item in variables.items() if _COMPILER_VARIABLE.search(item[0]))
    return folder / "onnxopt" / _digest(_triton_version(), repr(settings), *key)


@functools.cache
def _triton_version() -> str:
    return importlib.metadata.version("triton")


@functools.cache
def _kernel_digest(name: str) -> str:
    """Hash the generators, a kernel's file and the kernel sources that those import."""
    own = _KERNELS / f"{name}.py"
    if own not in _KERNELS.glob("*.py"):
        return source_digest()
    files = [own, *_GENERATORS]
    for file in files:  # the list grows
        for imported in _imports(file):
            if imported not in files and _KERNELS in (file.parent, imported.parent):
                files.append(imported)
    return _digest(*map(_source, files))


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

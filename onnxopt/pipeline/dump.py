"""Write what the compiler makes of a model into a folder, pass by pass."""

from __future__ import annotations

import hashlib
import itertools
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxopt.custom_ops.codegen import instructions
from onnxopt.custom_ops.codegen.compiler import Compiled
from onnxopt.custom_ops.ir.plan import Kernel
from onnxopt.errors import InvalidInputError
from onnxopt.support import atomic

_MANIFEST = ".onnxopt-dump.sha256"  # what was written, in the format of `sha256sum`


class Dump:
    """A folder of texts, numbered in the order of the passes.

    It removes the files that an earlier dump recorded, unless they were edited since. It never
    touches another file, whatever its name.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0
        self._manifest = folder / _MANIFEST
        self._has_warned = False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._remove_earlier_dump()
        except OSError as error:
            raise InvalidInputError(f"cannot dump into {folder}: {error.strerror}") from error

    def observe(self, name: str, subject: object) -> None:
        """Write the text of what a pass left."""
        self._write(f"{self._count:02}-{name}.txt", f"{subject}\n")
        self._count += 1

    def kernels(
        self, region: str, kernels: Sequence[Kernel], code: Mapping[str, Sequence[Compiled]]
    ) -> None:
        """Write each kernel's generated source, and its PTX for each target."""
        for number, kernel in enumerate(kernels):
            stem = f"{region}.kernel{number}.{kernel.name}"
            settings = [*kernel.constants, ("warps", kernel.warps)]
            header = "".join(f"# {name} = {value}\n" for name, value in settings)
            self._write(f"{stem}.py", header + instructions.source(kernel.programs))
            for arch, compiled in code.items():
                self._write(f"{stem}.{arch}.ptx", compiled[number].ptx)

    def _remove_earlier_dump(self) -> None:
        if not self._manifest.exists():
            return
        lines = self._manifest.read_text(errors="replace").splitlines()
        digests = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
        for file in self._folder.iterdir():
            is_recorded = file.name in digests and file.is_file() and not file.is_symlink()
            if is_recorded and _digest(file.read_bytes()) == digests[file.name]:
                file.unlink()
        self._manifest.unlink()

    def _write(self, name: str, text: str) -> None:
        path, data = self._unused_path(name), text.encode()
        # Recorded first, so that an interrupt leaves no file that the next dump would not remove.
        with atomic.writing(self._manifest), self._manifest.open("a") as manifest:
            manifest.write(f"{_digest(data)}  {path.name}\n")
        atomic.write_bytes(path, data)

    def _unused_path(self, name: str) -> Path:
        wanted = self._folder / name
        if not os.path.lexists(wanted):
            return wanted
        numbered = (wanted.with_suffix(f".{n}{wanted.suffix}") for n in itertools.count(2))
        path = next(path for path in numbered if not os.path.lexists(path))
        if not self._has_warned:
            self._has_warned = True
            message = f"kept {wanted}, which was edited or is from no dump; ours is {path.name}"
            warnings.warn(message, stacklevel=2)
        return path


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()

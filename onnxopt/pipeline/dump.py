"""Write what the compiler makes of a model into a folder, pass by pass."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxopt.custom_ops.codegen import instructions
from onnxopt.custom_ops.codegen.compiler import Compiled
from onnxopt.custom_ops.ir.plan import Kernel
from onnxopt.errors import InvalidInputError
from onnxopt.support import atomic

_OUR_FILES = re.compile(r"\d\d+-[\w.]+\.txt|Region\d+\.kernel\d+\.\w+\.(py|\w+\.ptx)")


class Dump:
    """A folder of texts, numbered in the order of the passes. It replaces an earlier dump."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for file in folder.iterdir():
                if _OUR_FILES.fullmatch(file.name):
                    file.unlink()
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
            stem = f"{region}.kernel{number}.{kernel.producer}"
            settings = [*kernel.constants, ("warps", kernel.warps)]
            header = "".join(f"# {name} = {value}\n" for name, value in settings)
            self._write(f"{stem}.py", header + instructions.source(kernel.programs))
            for arch, compiled in code.items():
                self._write(f"{stem}.{arch}.ptx", compiled[number].ptx)

    def _write(self, name: str, text: str) -> None:
        atomic.write_bytes(self._folder / name, text.encode())

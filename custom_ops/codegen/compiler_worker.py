"""The process behind `compiler`: Triton's ahead-of-time compilation, which needs no GPU.

It runs Triton's stages one by one, as `triton.compile` does. That function would also hash all of
Triton, write each stage's text to disk, and assemble PTX whose cubin nobody wants.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from triton import knobs
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from onnxopt.custom_ops.codegen import compiler_cache, targets, triton_kernel
from onnxopt.custom_ops.codegen.compiler import Compiled
from onnxopt.custom_ops.ir.plan import Kernel, Parameter
from onnxopt.custom_ops.ir.sizes import round_up
from onnxopt.errors import UnavailableError
from onnxopt.support import worker

_PTX_OF_CUDA_12_0 = 80  # every CUDA 12 driver compiles it
_NEWEST_CAPABILITY_OF_CUDA_12_0 = 90


class _Constant(NamedTuple):
    value: Any


class Service:
    """Compiles one kernel at a time."""

    def __init__(self) -> None:
        self._callers_variables = dict(os.environ)
        # Before Hopper this pass carries int8 tiles around a loop as single bytes, and packing
        # them again takes several times the instructions that the products do.
        passes.ttgpuir.add_prefetch = lambda manager: None
        # This one analyses all of shared memory, to change only kernels that run in clusters.
        nvidia.passes.ttnvgpuir.add_initialize_ws_cluster_barriers = lambda *arguments: None
        # Cubins from CUDA 12 load on every CUDA 12 driver. Those from CUDA 13 need R580.
        if not knobs.nvidia.ptxas_blackwell.version.startswith("12."):
            os.environ.setdefault("TRITON_PTXAS_BLACKWELL_PATH", knobs.nvidia.ptxas.path)

    def compile(self, kernel: Kernel, arch: str) -> Compiled:
        # Hashed here, where the source is imported: the caller may have read it long ago.
        entry = compiler_cache.entry(kernel, arch, self._callers_variables)
        try:
            compiled = _compile(kernel, arch)
        except OSError as error:
            raise UnavailableError(
                f"compiling needs a temporary folder with room ({error}); name one in TMPDIR"
            ) from error
        compiler_cache.write(entry, compiled.to_text())
        return compiled


def _compile(kernel: Kernel, arch: str) -> Compiled:
    module, stages = _start(_source(kernel, arch), _options(kernel, arch), arch)
    assemble = stages.pop("cubin")
    metadata: dict[str, Any] = {"num_warps": kernel.warps}
    for stage in stages.values():
        module = stage(module, metadata)
    assert not metadata["global_scratch_size"], "plans give kernels no scratch memory of Triton's"
    ptx = _without_comments_and_blanks(module)
    header = ptx[ptx.index(".entry") :].partition(")")[0]
    return Compiled(
        ptx=ptx,
        cubin=b"" if targets.is_portable(arch) else assemble(ptx, metadata),
        entry=metadata["name"],
        threads=32 * metadata["num_warps"],
        shared_bytes=_shared_bytes(kernel, metadata["shared"]),
        null_pointers=header.count(".param ") - len(kernel.parameters),
    )


def _source(kernel: Kernel, arch: str) -> Any:
    """Return the kernel's function, with the types, constants and alignments of its arguments."""
    constants: dict[tuple[int, ...], Any] = {}
    hints: dict[tuple[int, ...], Any] = {}
    order: list[Parameter] = []

    def signature_of(value: Any, path: tuple[int, ...]) -> Any:
        if isinstance(value, _Constant):
            constants[path] = value.value
            return "constexpr"
        if isinstance(value, Parameter):
            order.append(value)
            if value.aligned:
                hints[path] = [["tt.divisibility", 16]]
            return value.type
        items = [signature_of(item, (*path, i)) for i, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)

    values = triton_kernel.bind(kernel, lambda index, parameter: parameter, _Constant)
    if "DEPENDENT" in values:
        values["DEPENDENT"] = _Constant(targets.has_dependent_launch(arch))
    signature = {name: signature_of(v, (i,)) for i, (name, v) in enumerate(values.items())}
    assert tuple(order) == kernel.parameters, "arguments are not in the kernel's order"
    return ASTSource(triton_kernel.producer_function(kernel), signature, constants, hints)


def _options(kernel: Kernel, arch: str) -> dict[str, Any]:
    known_to_cuda_12_0 = targets.capability(arch) <= _NEWEST_CAPABILITY_OF_CUDA_12_0
    return {
        "num_warps": kernel.warps,
        "num_stages": kernel.pipelining,
        "enable_fp_fusion": False,  # a contracted multiply-add rounds differently
        "enable_reflect_ftz": False,  # and subnormal numbers are numbers
        "sanitize_overflow": False,  # its checks are built, only to be dropped unless debugging
        "ptx_version": _PTX_OF_CUDA_12_0 if known_to_cuda_12_0 else None,
    }


def _start(
    source: Any, settings: dict[str, Any], arch: str
) -> tuple[Any, dict[str, Callable[[Any, dict[str, Any]], Any]]]:
    """Return the source as Triton's first IR, and the stages that lead from it to a cubin."""
    target = GPUTarget("cuda", targets.capability(arch), 32)
    backend = make_backend(target)
    options = backend.parse_options(settings)
    stages: dict[str, Callable[[Any, dict[str, Any]], Any]] = {}
    backend.add_stages(stages, options, source.language)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    generators = backend.get_codegen_implementation(options)
    return source.make_ir(target, options, generators, backend.get_module_map(), context), stages


def _shared_bytes(kernel: Kernel, for_triton: int) -> int:
    """A kernel may keep a tile of its own at the end of shared memory."""
    own = dict(kernel.constants).get("OWN_SHARED_BYTES", 0)
    assert isinstance(own, int)
    return round_up(for_triton, 16) + own if own else for_triton


def _without_comments_and_blanks(ptx: str) -> str:
    lines = (" ".join(line.split()) for line in re.sub("//.*", "", ptx).splitlines())
    return "".join(f"{line}\n" for line in lines if line)


if __name__ == "__main__":
    worker.serve(Service())

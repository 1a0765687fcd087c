"""The process behind `compiler`: Triton's ahead-of-time compilation, which needs no GPU."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
from triton._C.libtriton import passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from onnxopt.custom_ops.codegen import triton_kernel
from onnxopt.custom_ops.codegen.compiler import Compiled, capability
from onnxopt.custom_ops.ir.plan import Kernel, Parameter
from onnxopt.support import worker


class _Constant(NamedTuple):
    value: Any


class Service:
    """Compiles one kernel at a time."""

    def __init__(self) -> None:
        # Before Hopper this pass carries int8 tiles around a loop as single bytes, and packing
        # them again takes several times the instructions that the products do.
        passes.ttgpuir.add_prefetch = lambda manager: None

    def compile(self, kernel: Kernel, arch: str) -> Compiled:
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
            return tuple(signature_of(item, (*path, i)) for i, item in enumerate(value))

        values = triton_kernel.bind(kernel, lambda index, parameter: parameter, _Constant)
        signature = {name: signature_of(v, (i,)) for i, (name, v) in enumerate(values.items())}
        assert tuple(order) == kernel.parameters, "arguments are not in the kernel's order"
        compiled = triton.compile(
            ASTSource(triton_kernel.producer_function(kernel), signature, constants, hints),
            target=GPUTarget("cuda", capability(arch), 32),
            options={
                "num_warps": kernel.warps,
                "num_stages": kernel.pipelining,
                "enable_fp_fusion": False,  # a contracted multiply-add rounds differently
                "enable_reflect_ftz": False,  # and subnormal numbers are numbers
                "ptx_options": None if arch.startswith("sm_") else "-O0",  # only the PTX is kept
            },
        )
        ptx, metadata = compiled.asm["ptx"], compiled.metadata
        assert not metadata.global_scratch_size, "plans give kernels no scratch memory of Triton's"
        header = ptx[ptx.index(".entry") :].partition(")")[0]
        return Compiled(
            ptx=ptx,
            cubin=compiled.asm["cubin"],
            entry=metadata.name,
            threads=32 * metadata.num_warps,
            shared_bytes=metadata.shared,
            null_pointers=header.count(".param ") - len(order),
        )


if __name__ == "__main__":
    worker.serve(Service())

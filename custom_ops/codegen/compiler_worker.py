"""The process behind `compiler`: from a kernel to its PTX with Triton, which needs no GPU.

It runs Triton's stages one by one. `triton.compile` would also hash all of Triton and write each
stage to disk, and could not lay a kernel out for one architecture and lower it for another.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from triton._C.libtriton import ir, llvm, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from onnxopt.custom_ops.codegen import compiler_cache, ptx_rewrites, targets, triton_kernel
from onnxopt.custom_ops.codegen.compiler import Compiled
from onnxopt.custom_ops.codegen.targets import AMPERE, BLACKWELL, HOPPER, TURING
from onnxopt.custom_ops.ir.plan import Kernel, Parameter
from onnxopt.custom_ops.ir.sizes import round_up
from onnxopt.support import worker

_PTX_OF_CUDA_12_0 = 80  # every CUDA 12 driver compiles it


class _Route(NamedTuple):
    """The compute capabilities that Triton is given for one generation's PTX."""

    layouts: int  # decides the tensor-core instructions, and the layouts and pipelining around them
    instructions: int  # decides every other instruction


_ROUTES = {
    # Triton uses no tensor core on Turing, so Ampere's MMAs are split afterwards.
    TURING: _Route(AMPERE, TURING),
    AMPERE: _Route(AMPERE, AMPERE),
    HOPPER: _Route(HOPPER, HOPPER),
    # Ampere's `mma.sync` with dependent launch. The simulator could not check `tcgen05`.
    BLACKWELL: _Route(AMPERE, HOPPER),
}


_SKIPPED_PASSES = (
    # Before Hopper it carries int8 tiles around a loop as single bytes, and packing them again
    # takes several times the instructions that the MMAs do.
    "prefetch",
    # `ptx_rewrites` adds these fences under every release of Triton, at far less cost.
    "proxy_fence_insertion",
    # LLVM repeats its work.
    "canonicalize_llvm_ir",
    # The rest serve what no kernel of ours has, and each would still walk and verify all the IR.
    # A select on the condition of a branch:
    "combine_tensor_select_and_if",
    # Tensor descriptors and TMA:
    "rewrite_tensor_descriptor_to_pointer", "optimize_descriptor_encoding", "tma_lowering",
    # Clusters:
    "assign_cga_layouts", "optimize_cta_locality", "cluster_barrier_mbar_allocator",
    "initialize_ws_cluster_barriers",
    # Warp specialization, and loops marked to be flattened:
    "hopper_warpspec", "warp_specialize_to_llvm", "fuse_nested_loops",
    # Blackwell's tensor memory:
    "optimize_tmem_layouts", "tmem_load_reduce", "interleave_tmem", "lower_mma",
    "check_matmul_two_cta", "hoist_mbarrier_lifecycle", "allocate_tensor_memory",
    "tmem_barrier_insertion", "tmem_wait_insertion",
)  # fmt: skip

# These passes are skipped for a kernel whose TTIR has no match for the pattern.
_PASSES_FOR = {
    r"tt\.dot": ("accelerate_matmul", "optimize_dot_operands", "reduce_data_duplication"),
    r"tt\.dot.*f32": ("f32_dot_tc",),
    r"scf\.(for|while)": ("assign_latencies", "schedule_loops", "pipeline", "coalesce_async_copy"),
    r"tt\.(reduce|gather)": ("optimize_thread_locality",),
}


class _Constant(NamedTuple):
    value: Any


class Service:
    """Compiles one kernel at a time."""

    def __init__(self) -> None:
        self._callers_variables = dict(os.environ)
        gc.set_threshold(100_000)  # the front end makes many objects, and few are garbage
        passes.gluon.add_inliner = _skip  # all was inlined in the first stage
        modules = (passes.ttir, passes.ttgpuir, nvidia.passes.ttnvgpuir, nvidia.passes.hopper)
        for module, name in itertools.product(modules, _SKIPPED_PASSES):
            if hasattr(module, f"add_{name}"):  # no release of Triton has them all
                setattr(module, f"add_{name}", _skip)

    def compile(self, kernel: Kernel, arch: str) -> Compiled:
        # Hashed here, where the source is imported: the caller may have read it long ago.
        entry = compiler_cache.ptx_entry(kernel, arch, self._callers_variables)
        compiled = _compile(kernel, arch)
        compiler_cache.write(entry, compiled.to_bytes())
        return compiled


def _compile(kernel: Kernel, arch: str) -> Compiled:
    generation = targets.capability(arch)
    route, settings = _ROUTES[generation], _options(kernel, arch)
    metadata: dict[str, Any] = {"num_warps": kernel.warps}

    backend, options = _backend(route.layouts, settings)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    generators = backend.get_codegen_implementation(options)
    source = _source(kernel, arch)
    module = source.make_ir(backend.target, options, generators, backend.get_module_map(), context)
    module = backend.make_ttir(module, metadata, options, route.layouts)
    with _layout_passes(str(module), has_tf32=generation != TURING):
        module = backend.make_ttgir(module, metadata, options, route.layouts)

    backend, options = _backend(route.instructions, settings)
    module.set_attr("ttg.target", ir.builder(context).get_string_attr(f"cuda:{route.instructions}"))
    with _lowering_passes():
        llvm_ir = backend.make_llir(module, metadata, options, route.instructions)
    ptx = backend.make_ptx(llvm_ir, metadata, options, route.instructions)
    assert not metadata["global_scratch_size"], "plans give kernels no scratch memory of Triton's"

    ptx = _rewritten(_without_comments_and_blanks(ptx), generation)
    if "barrier.cluster" in ptx:
        blocks = dict(kernel.constants)["CLUSTER"]
        assert isinstance(blocks, int)
        ptx = ptx_rewrites.in_clusters(ptx, blocks)
    header = ptx[ptx.index(".entry") :].partition(")")[0]
    return Compiled(
        ptx=ptx,
        entry=metadata["name"],
        threads=32 * metadata["num_warps"],
        shared_bytes=_shared_bytes(kernel, metadata["shared"]),
        null_pointers=header.count(".param ") - len(kernel.parameters),
    )


def _backend(capability: int, settings: dict[str, Any]) -> tuple[Any, Any]:
    backend = make_backend(GPUTarget("cuda", capability, 32))
    return backend, backend.parse_options(settings)


@contextlib.contextmanager
def _layout_passes(ttir: str, *, has_tf32: bool) -> Iterator[None]:
    """Adapt the TTGIR stage. Verifying the IR after each pass costs more than most passes do."""
    split_dots = passes.ttgpuir.add_f32_dot_tc
    remove_conversions = passes.ttgpuir.add_remove_layout_conversions
    canonicalize = passes.common.add_canonicalizer

    def add_f32_dot_tc(manager: Any, _: bool) -> None:
        # Unless this pass splits a float32 `tl.dot` into TF32 MMAs, it becomes a chain of FMAs.
        split_dots(manager, has_tf32)

    # These two would also run to tidy up after passes that are skipped.
    def add_remove_layout_conversions(manager: Any) -> None:
        if "remove-layout-conversions" not in manager.get_pipeline_str().rpartition(",")[2]:
            remove_conversions(manager)

    def add_canonicalizer(manager: Any) -> None:
        if "triton-licm" in manager.get_pipeline_str():
            canonicalize(manager)

    idle = [names for pattern, names in _PASSES_FOR.items() if not re.search(pattern, ttir)]
    with (
        _replaced(
            passes.ttgpuir,
            add_f32_dot_tc=add_f32_dot_tc,
            add_remove_layout_conversions=add_remove_layout_conversions,
        ),
        _replaced(passes.ttgpuir, **{f"add_{name}": _skip for names in idle for name in names}),
        _replaced(
            passes.common,
            add_canonicalizer=add_canonicalizer,
            add_cse=_skip,  # the loop-aware one has just run
            add_sccp=_skip,
            add_symbol_dce=_skip,
        ),
    ):
        yield


@contextlib.contextmanager
def _lowering_passes() -> Iterator[None]:
    """Adapt the stage that leads to LLVM IR."""
    optimize = llvm.optimize_module

    def optimize_module(*arguments: Any, **options: Any) -> None:
        # Our kernels pack their own values, so the SLP vectorizer searches long and gains nothing.
        if "disable_slp_vectorizer" in options:  # Triton 3.6 has no such switch
            options["disable_slp_vectorizer"] = True
        optimize(*arguments, **options)

    with (
        # LLVM's own optimizer follows, and does this tidying anyway.
        _replaced(passes.common, add_canonicalizer=_skip, add_cse=_skip, add_symbol_dce=_skip),
        _replaced(llvm, optimize_module=optimize_module),
    ):
        yield


@contextlib.contextmanager
def _replaced(module: Any, **functions: Callable[..., Any]) -> Iterator[None]:
    """Replace functions in one of Triton's modules for the length of a stage."""
    before = {name: getattr(module, name) for name in functions}
    vars(module).update(functions)
    try:
        yield
    finally:
        vars(module).update(before)


def _skip(*arguments: Any) -> None:
    """Stand in for the function that adds a pass."""


def _rewritten(ptx: str, generation: int) -> str:
    ptx = ptx_rewrites.with_shared_memory(ptx)
    if generation == TURING:
        return ptx_rewrites.for_turing(ptx)
    if generation == HOPPER:
        return ptx_rewrites.with_proxy_fences(ptx)
    return ptx.replace(".target sm_90a", ".target sm_90")  # which later GPUs can run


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
    has_async_copies = targets.capability(arch) >= AMPERE
    return {
        "num_warps": kernel.warps,
        "num_stages": kernel.pipelining if has_async_copies else 1,
        "maxnreg": kernel.max_registers,
        "enable_fp_fusion": False,  # a contracted multiply-add rounds differently
        "enable_reflect_ftz": False,  # and subnormal numbers are numbers
        "sanitize_overflow": False,  # its checks are built, only to be dropped unless debugging
        "ptx_version": _PTX_OF_CUDA_12_0,
    }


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

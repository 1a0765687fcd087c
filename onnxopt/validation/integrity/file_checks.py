"""Find the faults of a region that need no data to show."""

from __future__ import annotations

import re

from onnxopt.custom_ops.codegen.targets import ARCHS, PORTABLE_ARCHS
from onnxopt.custom_ops.devices.gpu_specs import max_shared_bytes
from onnxopt.custom_ops.ir.plan import Argument, Binary
from onnxopt.errors import InvalidInputError
from onnxopt.models.regions import PackagedRegion
from onnxopt.validation.integrity.device_code import Signature, read_signature

_POINTER_BYTES = 8


def wiring_fault(region: PackagedRegion) -> str | None:
    """The provider finds tensors by position and the other checks by name, so both must agree."""
    plan, node = region.plan, region.node
    for role, ports, names in (
        ("input", plan.inputs, dict(enumerate(node.input))),
        ("output", plan.outputs, dict(enumerate(node.output))),
    ):
        for port in ports:
            if (name := names.get(port.position)) != port.name:
                return f"has {name!r} as {role} {port.position}, where its plan has {port.name!r}"
    if unmade := set(node.output).difference(port.name for port in plan.outputs):
        return f"has a plan that does not make {min(unmade)!r}"
    return None


def code_fault(region: PackagedRegion) -> str | None:
    """Every target's code must be well formed, for its GPU, and take what its launches pass."""
    launches = (launch for step in region.plan.steps for launch in step.launches)
    uses = sorted({(x.kernel, tuple(map(_argument_bytes, x.arguments))) for x in launches})
    for target in region.plan.targets:
        for kernel, passed in uses:
            if problem := _problem(region, target.arch, target.binaries[kernel], passed):
                name = region.plan.kernels[kernel].name
                return f"holds bad {target.arch} code for kernel {kernel} ({name}): {problem}"
    return None


def _argument_bytes(argument: Argument) -> int:
    return 4 if argument.type in ("i32", "f32") else _POINTER_BYTES


def _problem(
    region: PackagedRegion, arch: str, binary: Binary, passed: tuple[int, ...]
) -> str | None:
    named = re.fullmatch(r"(sm|compute)_(\d+)[a-z]?", arch)
    if named is None:
        return "no GPU has that name"
    if arch in (*ARCHS, *PORTABLE_ARCHS) and binary.shared_bytes > max_shared_bytes(arch):
        return f"it needs {binary.shared_bytes} bytes of shared memory, which such a GPU lacks"
    passed += (_POINTER_BYTES,) * binary.null_pointers
    planned = Signature(int(named[2]), binary.threads, passed)
    try:
        code = binary.code.read(region.blobs).tobytes()
        signatures = {"it": read_signature(code, binary.entry, is_ptx=named[1] == "compute")}
        if binary.ptx:
            source = read_signature(binary.read_ptx(region.blobs), binary.entry, is_ptx=True)
            # PTX assembles for any GPU from its own target on.
            capability = max(source.capability, planned.capability)
            signatures["its PTX"] = source._replace(capability=capability)
    except (ValueError, InvalidInputError) as error:
        return str(error)
    for subject, found in signatures.items():
        for field, theirs, ours in zip(Signature._fields, found, planned, strict=True):
            if theirs != ours:
                name = field.replace("_", " ")
                return f"{subject} has {name} {theirs}, where the plan has {ours}"
    return None

"""The GPUs that a file can be compiled for, and what the code of each needs and runs on."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from onnxopt.errors import InvalidInputError

ARCHS = (
    "sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121",
)  # fmt: skip
_DEFAULT_ARCHS = ("sm_80", "sm_90")
_AMPERE, _JETSON_ORIN, _HOPPER = 80, 87, 90


def capability(arch: str) -> int:
    """Return the compute capability that `arch` names: 90 for "sm_90" and "compute_90"."""
    return int(arch.partition("_")[2])


def is_portable(arch: str) -> bool:
    """Whether the target holds PTX, which the driver compiles, and not cubins."""
    return arch.startswith("compute_")


def choose(arch: str | Sequence[str] | None, present: Iterable[str]) -> list[str]:
    """Return a file's targets: those asked for, or else those `present`, and a portable one."""
    if arch is None:
        arch = [name for name in present if name in ARCHS] or _DEFAULT_ARCHS
    names = {arch} if isinstance(arch, str) else set(arch)
    for name in names:
        if name not in ARCHS:
            known = ", ".join(ARCHS)
            raise InvalidInputError(f"unknown architecture {name!r}; expected one of {known}")
    if not names:
        return []
    oldest_first = sorted(names, key=capability)
    return [*oldest_first, f"compute_{min(capability(oldest_first[0]), _AMPERE)}"]


def have_int8_tensor_cores(archs: Iterable[str]) -> bool:
    """Whether an int8 `tl.dot` compiles for all of them. Triton has none for the T4's cores."""
    return all(capability(arch) >= _AMPERE for arch in archs)


def has_dependent_launch(arch: str) -> bool:
    """Whether a kernel can start before the one that it follows has ended."""
    return capability(arch) >= _HOPPER


def runnable(gpu_arch: str, archs: Iterable[str]) -> list[str]:
    """Return those of `archs` that a GPU can run, in the order in which the provider tries them."""
    named = [arch for arch in archs if re.fullmatch(r"(sm|compute)_\d+", arch)]
    usable = [arch for arch in named if _runs_on(arch, capability(gpu_arch))]
    return sorted(usable, key=lambda arch: (is_portable(arch), -capability(arch)))


def _runs_on(arch: str, gpu: int) -> bool:
    version = capability(arch)
    if is_portable(arch):
        return version <= gpu
    # From Hopper on, Triton uses instructions that one architecture alone has.
    if gpu >= _HOPPER or _JETSON_ORIN in (version, gpu):
        return version == gpu
    return version <= gpu and version // 10 == gpu // 10

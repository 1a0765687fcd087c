"""Read a kernel's signature from its cubin or its PTX."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

from onnxopt.custom_ops.codegen import cubin

_ELF_64 = b"\x7fELF\x02"
_MACHINE_CUDA = 190
# Records in a kernel's .nv.info section: the form of those with a length, and two attributes.
_SIZED, _BLOCK_SIZE, _PARAMETER = 4, 0x10, 0x17


class Signature(NamedTuple):
    """What a launch must agree with."""

    capability: int  # 90 for sm_90
    threads: int
    parameter_bytes: tuple[int, ...]


def read_signature(code: bytes, entry: str, *, is_ptx: bool) -> Signature:
    """Return the signature of a kernel. Raises ValueError where the code is not well formed."""
    try:
        return _read_ptx(code.decode(errors="replace"), entry) if is_ptx else _read_elf(code, entry)
    except (struct.error, IndexError, OverflowError):
        raise ValueError("it is truncated or damaged") from None


def _read_ptx(text: str, entry: str) -> Signature:
    target = re.search(r"^\.target sm_(\d+)", text, re.MULTILINE)
    if target is None:
        raise ValueError("it is not PTX")
    header = re.search(rf"\.entry {re.escape(entry)}\(([^)]*)\)[^{{]*\.reqntid (\d+)", text)
    if header is None:
        raise ValueError(f"it has no entry {entry!r}")
    if "\0" in text or not re.search(r"^}", text[header.end() :], re.MULTILINE):
        raise ValueError("it is truncated or damaged")
    sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", header[1])]
    return Signature(int(target[1]), int(header[2]), tuple(sizes))


def _read_elf(code: bytes, entry: str) -> Signature:
    if not code.startswith(_ELF_64) or struct.unpack_from("<H", code, 0x12) != (_MACHINE_CUDA,):
        raise ValueError("it is not a cubin")
    sections = cubin.sections(code)
    instructions, records = (sections.get(f"{kind}.{entry}") for kind in (".text", ".nv.info"))
    if instructions is None or records is None:
        raise ValueError(f"it has no entry {entry!r}")
    starts = range(0, len(instructions), cubin.INSTRUCTION_BYTES)
    if not starts or not all(any(instructions[at : at + cubin.INSTRUCTION_BYTES]) for at in starts):
        raise ValueError("it has zeros in place of instructions")

    threads, sizes, at = 0, {}, 0
    while at < len(records):
        form, attribute, length = struct.unpack_from("<BBH", records, at)
        if attribute == _BLOCK_SIZE:
            (threads,) = struct.unpack_from("<I", records, at + 4)
        elif attribute == _PARAMETER:
            ordinal, packed = struct.unpack_from("<4xH2xI", records, at + 4)
            sizes[ordinal] = packed >> 18
        at += 4 + (length if form == _SIZED else 0)
    (flags,), abi_version = struct.unpack_from("<I", code, 0x30), code[8]
    capability = (flags >> 8 if abi_version >= 8 else flags) & 0xFF
    return Signature(capability, threads, tuple(sizes[ordinal] for ordinal in sorted(sizes)))

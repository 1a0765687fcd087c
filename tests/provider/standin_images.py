"""What a driver reads from a module's image."""

import re
import struct
from typing import NamedTuple

NO_BINARY_FOR_GPU, UNSUPPORTED_PTX_VERSION, INVALID_IMAGE = 209, 222, 200


class Image(NamedTuple):
    is_cubin: bool
    capability: int
    driver_version: int  # the oldest that loads it
    threads: int
    parameter_bytes: list[int]

    def refusal(self, capability, driver_version):
        """The driver's error for this image on such a machine, or None."""
        other_family = self.capability // 10 != capability // 10
        if self.capability > capability or (self.is_cubin and other_family):
            return NO_BINARY_FOR_GPU
        if driver_version < self.driver_version:
            return INVALID_IMAGE if self.is_cubin else UNSUPPORTED_PTX_VERSION
        return None


def read_image(code, entry):
    """Return what the code says of `entry`, or None if it has no such kernel."""
    return _read_cubin(code, entry) if code.startswith(b"\x7fELF") else _read_ptx(code, entry)


def _read_ptx(code, entry):
    text = code.decode()
    header = re.search(rf"\.entry {re.escape(entry)}\((.*?)\)\s*\.reqntid (\d+)", text, re.DOTALL)
    if header is None:
        return None
    sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", header[1])]
    major, minor = map(int, re.search(r"\.version (\d+)\.(\d+)", text).groups())
    # PTX 8.0 came with CUDA 12.0. From 12.6 on, CUDA's minor number is one ahead.
    driver_version = 1000 * (major + 4) + 10 * (minor + (major == 8 and minor > 5))
    capability = int(re.search(r"\.target sm_(\d+)", text)[1])
    return Image(False, capability, driver_version, int(header[2]), sizes)


def _read_cubin(code, entry):
    """Read the records in the entry's section .nv.info."""
    table, flags, _, _, _, stride, count, names = struct.unpack_from("<QI6H", code, 0x28)
    sections = [struct.unpack_from("<I20xQQ", code, table + i * stride) for i in range(count)]
    wanted = f".nv.info.{entry}\0".encode()
    spans = [s[1:] for s in sections if code.startswith(wanted, sections[names][1] + s[0])]
    if not spans:
        return None
    at, end = spans[0][0], sum(spans[0])
    threads, sizes = 0, {}
    while at < end:
        form, attribute, length = struct.unpack_from("<BBH", code, at)
        if attribute == 0x10:  # the required block size
            (threads,) = struct.unpack_from("<I", code, at + 4)
        elif attribute == 0x17:  # a parameter
            ordinal, packed = struct.unpack_from("<4xH2xI", code, at + 4)
            sizes[ordinal] = packed >> 18
        at += 4 + (length if form == 4 else 0)
    capability = (flags >> 8 if code[8] >= 8 else flags) & 0xFF  # by the ELF's ABI version
    # A cubin loads on every driver of its toolkit's major version. Older toolkits leave no note.
    toolkit = re.search(rb"Cuda compilation tools, release (\d+)", code)
    driver_version = 1000 * (int(toolkit[1]) if toolkit else 12)
    return Image(True, capability, driver_version, threads, [sizes[i] for i in sorted(sizes)])

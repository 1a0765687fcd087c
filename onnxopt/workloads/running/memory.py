"""Refuse a case that would not fit, before any of it is allocated."""

from __future__ import annotations

import contextlib
from pathlib import Path

from onnxopt.errors import UnavailableError
from onnxopt.models.model_files import MAX_FILE_BYTES

# Validation holds each tensor as ours, as the stock runtime's and in the type that it computes in.
_HOST_COPIES = 4
_DEVICE_COPIES = 2


def check_fits(tensor_bytes: int, weight_bytes: int, device_bytes: int | None) -> None:
    """Raise UnavailableError unless tensors and weights of these sizes fit this machine."""
    total = tensor_bytes + weight_bytes
    needs = [
        ("memory", _HOST_COPIES * total, _available_bytes()),
        ("GPU memory", _DEVICE_COPIES * total, device_bytes),
    ]
    for kind, needed, available in needs:
        if available is not None and needed > available:
            raise UnavailableError(
                f"needs about {needed / 1e9:,.1f} GB of {kind}, "
                f"and {available / 1e9:,.1f} GB are free"
            )


def check_weights(weight_bytes: int) -> None:
    """Raise UnavailableError for weights that, with their packed copy, no ModelProto holds."""
    if 2 * weight_bytes > MAX_FILE_BYTES:
        raise UnavailableError(
            f"has {weight_bytes / 1e9:,.1f} GB of weights; past 1 GB, give a model file instead"
        )


def _available_bytes() -> int | None:
    """Return the free memory of the machine, or the limit of the container if that is less."""
    limits = []
    with contextlib.suppress(OSError, ValueError, IndexError):
        kibibytes = Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
        limits.append(int(kibibytes) << 10)
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits, default=None)

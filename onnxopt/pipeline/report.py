"""What `inspect` reports. Fields with a default came after the first release."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Outlook = Literal["helps", "may help", "helps little", "does not help", "unknown", "float model"]


@dataclass(frozen=True)
class StepReport:
    """One fused operator. `kernel` is empty, and `launches` zero, where it needs no launch."""

    kind: str
    kernel: str
    nodes: tuple[str, ...]
    operators: tuple[str, ...]  # of those nodes
    output: str
    launches: int
    inputs: tuple[str, ...] = ()
    side_outputs: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()  # of the output


@dataclass(frozen=True)
class RegionReport:
    """One region. `intact` is false if its body or weights were edited after it was optimized."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    archs: tuple[str, ...]
    intact: bool
    steps: tuple[StepReport, ...]


@dataclass(frozen=True)
class StockNode:
    """A node that falls back to ONNX Runtime."""

    name: str
    op_type: str
    reason: str
    cause: int = 0  # its position among the report's causes
    inputs: tuple[str, ...] = ()  # without the constants
    outputs: tuple[str, ...] = ()
    code: str = ""  # the kind of reason, for programs


@dataclass(frozen=True)
class Cause:
    """Why `nodes` fall back to ONNX Runtime. The `followers` do so only because those do.

    `share` is that of the arithmetic in both, or None where some arithmetic cannot be counted.
    """

    reason: str
    operators: tuple[str, ...]
    nodes: tuple[str, ...]
    followers: tuple[str, ...]
    share: float | None
    advice: tuple[str, ...]
    code: str = ""  # the kind of reason, for programs


@dataclass(frozen=True)
class Crossing:
    """A tensor that passes between a region and a fallback node."""

    tensor: str
    region: str
    direction: Literal["in", "out"]  # of the region
    bytes: int | None  # None where its size depends on the data


@dataclass(frozen=True)
class CacheTraffic:
    """What one step of a decoder copies for its KV cache, unless that is bound on the device."""

    tokens: int  # in the cache
    bytes_in: int
    bytes_out: int


@dataclass(frozen=True)
class InspectReport:
    """How a model runs, or for an original, how it would run once optimized.

    The figures are those of one run with inputs of these `shapes`. `gpu_share` is that of the
    arithmetic, from 0 to 1. Where the cost of some nodes is unknown, it is 0, the least it may be.
    """

    optimized: bool
    regions: tuple[RegionReport, ...]
    stock: tuple[StockNode, ...]
    gpu_share: float
    launches: int
    advice: tuple[str, ...]
    verdict: str = ""
    outlook: Outlook = "unknown"  # the verdict, for programs
    causes: tuple[Cause, ...] = ()  # the largest share first
    crossings: tuple[Crossing, ...] = ()
    uncounted: tuple[str, ...] = ()  # the fallback nodes whose cost is unknown
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict, hash=False)
    outputs: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # about the model itself, however it runs
    kv_cache: CacheTraffic | None = None

    @property
    def full_gpu(self) -> bool:
        """Whether the model has a region, and no node falls back."""
        return bool(self.regions) and not self.stock

"""Rewrite Triton's PTX where a target lacks an instruction, or the ISA asks for one more.

The input has one statement to a line, single spaces and no comments.
"""

from __future__ import annotations

import re

_MMA = re.compile(
    r"^mma\.sync\.aligned\.(m16n8k32|m16n8k16)(\S+) " + r",? ?".join([r"\{([^}]*)\}"] * 4) + ";$",
    re.MULTILINE,
)
_PROXY_FENCE = "fence.proxy.async.shared::cta;"


def for_turing(ptx: str) -> str:
    """Split each of Ampere's int8 and float16 MMAs into the smaller ones that sm_75 has."""
    return _MMA.sub(_split_mma, ptx)


def _split_mma(mma: re.Match[str]) -> str:
    """A's four registers are the upper and the lower 8 rows of one half of K, then of the other."""
    shape, types = mma[1], mma[2]
    d, a, b, c = (group.replace(" ", "").split(",") for group in mma.groups()[2:])
    if shape == "m16n8k16":  # float16: the halves of K
        smaller = "m16n8k8"
        parts = [(d, a[:2], b[:1], c), (d, a[2:], b[1:], d)]
    else:  # int8: the halves of K, by the halves of the rows
        smaller = "m8n8k16"
        upper, lower = d[:2], d[2:]
        parts = [
            (upper, a[0:1], b[:1], c[:2]),
            (lower, a[1:2], b[:1], c[2:]),
            (upper, a[2:3], b[1:], upper),
            (lower, a[3:4], b[1:], lower),
        ]
    # The first part writes D before the last reads A and B.
    assert set(d).isdisjoint([*a, *b]), f"an MMA overwrites its own operand: {mma[0]}"
    return "\n".join(
        f"mma.sync.aligned.{smaller}{types} {', '.join(map(_vector, operands))};"
        for operands in parts
    )


def _vector(registers: list[str]) -> str:
    return "{" + ", ".join(registers) + "}"


def with_proxy_fences(ptx: str) -> str:
    """Put a proxy fence before each `wgmma` group whose basic block has none since its last store.

    `wgmma` reads shared memory through the async proxy, which need not see an ordinary store or a
    `cp.async` without that fence. Triton 3.6 leaves it out after `cp.async`.
    """
    lines, is_fenced = [], False
    for line in ptx.splitlines():
        if line.startswith("fence.proxy.async"):
            is_fenced = True
        elif re.search(r"cp\.async\.wait|\bst(matrix\S*|\.\S*)?\.shared|^\$\w+:$", line):
            is_fenced = False
        elif line.startswith("wgmma.fence") and not is_fenced:
            lines.append(_PROXY_FENCE)
            is_fenced = True
        lines.append(line)
    return "".join(f"{line}\n" for line in lines)


def in_clusters(ptx: str, blocks: int) -> str:
    """Fix the size of the clusters in the code, so that an ordinary launch forms them."""
    directives = f".explicitcluster\n.reqnctapercluster {blocks}, 1, 1\n"
    return ptx.replace(".reqntid", directives + ".reqntid", 1)


def with_shared_memory(ptx: str) -> str:
    """Declare shared memory where only a kernel's inline PTX uses it, which LLVM cannot see."""
    if "global_smem" not in ptx or ".extern .shared" in ptx:
        return ptx
    declaration = ".extern .shared .align 16 .b8 global_smem[];\n"
    return ptx.replace(".visible .entry", declaration + ".visible .entry", 1)

"""The instructions with which each thread computes on integers, bits and predicates."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable

import numpy as np

from onnxopt.custom_ops.devices.simulator.opcodes import Handler, OpcodeTable, each_thread
from onnxopt.custom_ops.devices.simulator.parser import Operand
from onnxopt.custom_ops.devices.simulator.threads import Threads
from onnxopt.custom_ops.devices.simulator.values import (
    BOOL,
    S32,
    U32,
    U64,
    UNSIGNED,
    Values,
    join,
    split,
    type_of,
)

OPCODES = OpcodeTable()
COMPARISONS: dict[str, Callable[[Values, Values], Values]] = {
    "eq": np.equal, "ne": np.not_equal,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal,
}  # fmt: skip
_INTEGER = "([su](?:16|32|64))"
_BITS = "(b16|b32|b64)"
_ANY = "([bsuf](?:16|32|64))"


def _remainder(a: Values, b: Values) -> Values:
    remainder: Values = np.fmod(a, b)
    return remainder


def _quotient(a: Values, b: Values) -> Values:
    """Divide towards zero."""
    quotient: Values = (a - _remainder(a, b)) // b
    return quotient


BINARY: dict[str, Callable[[Values, Values], Values]] = {
    "add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "div": _quotient, "rem": _remainder,
}  # fmt: skip
_UNARY: dict[str, Callable[[Values], Values]] = {
    "neg": np.negative,
    "abs": np.abs,
    "not": np.invert,
    "popc": lambda a: np.bitwise_count(a).astype(U32),
}


@OPCODES.add(f"(add|sub|min|max|div|rem).{_INTEGER}")
@OPCODES.add("(and|or|xor).(pred|b16|b32|b64)")
def _binary(name: str, kind: str) -> Handler:
    return each_thread(BINARY[name], type_of(kind), type_of(kind))


@OPCODES.add("(min|max).relu.s32")
def _not_below_zero(name: str) -> Handler:
    return each_thread(lambda a, b: np.maximum(BINARY[name](a, b), np.int32(0)), S32, S32)


@OPCODES.add("(neg|abs).(s16|s32|s64)")
@OPCODES.add("(not|popc).(pred|b16|b32|b64)")
def _unary(name: str, kind: str) -> Handler:
    return each_thread(_UNARY[name], type_of(kind))


@OPCODES.add("(add|min|max).([su]16)x2")
def _pairs(name: str, kind: str) -> Handler:
    def compute(a: Values, b: Values) -> Values:
        halves = BINARY[name](split(a, type_of(kind)), split(b, type_of(kind)))
        return halves.view(U32)[..., 0]

    return each_thread(compute, U32, U32)


@OPCODES.add("mov.(pred|[bsuf](?:16|32|64))")
def _move(kind: str) -> Handler:
    dtype = type_of(kind)

    def execute(threads: Threads, target: Operand, source: Operand) -> None:
        if isinstance(source, list):
            narrow = UNSIGNED[dtype.itemsize // len(source)]
            threads.set(target, join([threads.get(part, narrow) for part in source]))
        elif isinstance(target, list):
            parts = split(threads.get(source, dtype), UNSIGNED[dtype.itemsize // len(target)])
            for index, register in enumerate(target):
                threads.set(register, parts[..., index])
        else:
            threads.set(target, threads.get(source, dtype))

    return execute


@OPCODES.add(f"selp.{_ANY}")
def _select(kind: str) -> Handler:
    def choose(a: Values, b: Values, holds: Values) -> Values:
        return np.where(holds, a, b)

    return each_thread(choose, type_of(kind), type_of(kind), BOOL)


@OPCODES.add(f"setp.({'|'.join(COMPARISONS)}).([bsu](?:16|32|64))")
def _compare(test: str, kind: str) -> Handler:
    return each_thread(COMPARISONS[test], type_of(kind), type_of(kind))


@OPCODES.add(f"(mul|mad).(lo|hi).{_INTEGER}")
@OPCODES.add("(mul|mad).(wide).([su](?:16|32))")
def _multiply(name: str, part: str, kind: str) -> Handler:
    dtype = type_of(kind)
    wide = np.dtype(object if dtype.itemsize == 8 else f"{dtype.kind}{2 * dtype.itemsize}")

    def product(a: Values, b: Values) -> Values:
        whole: Values = a * b if part == "lo" else a.astype(wide) * b.astype(wide)
        return (whole >> 8 * dtype.itemsize).astype(dtype) if part == "hi" else whole

    if name == "mul":
        return each_thread(product, dtype, dtype)
    addend = wide if part == "wide" else dtype
    return each_thread(lambda a, b, c: product(a, b) + c, dtype, dtype, addend)


@OPCODES.add(f"(shl).{_BITS}")
@OPCODES.add("(shr).([bsu](?:16|32|64))")
def _shift(name: str, kind: str) -> Handler:
    dtype, direction = type_of(kind), np.left_shift if name == "shl" else np.right_shift
    # NumPy, like PTX, shifts everything out where the count is too large.
    return each_thread(
        lambda a, count: direction(a, np.minimum(count, 64).astype(dtype)), dtype, U32
    )


@OPCODES.add("shf.(l|r).(wrap|clamp).b32")
def _funnel_shift(direction: str, mode: str) -> Handler:
    def compute(low: Values, high: Values, count: Values) -> Values:
        count = count % 32 if mode == "wrap" else np.minimum(count, 32)
        whole = join([low, high])
        return (whole << count >> 32 if direction == "l" else whole >> count).astype(U32)

    return each_thread(compute, U32, U32, U32)


@OPCODES.add("bfe.([su](?:32|64))")
def _extract_bits(kind: str) -> Handler:
    dtype = type_of(kind)
    bits = 8 * dtype.itemsize

    def compute(a: Values, start: Values, length: Values) -> Values:
        unwanted = (bits - np.minimum(length & 255, bits)).astype(dtype)
        field: Values = a >> (start & 255).astype(dtype) << unwanted >> unwanted
        return field

    return each_thread(compute, dtype, U32, U32)


@OPCODES.add("bfi.(b32|b64)")
def _insert_bits(kind: str) -> Handler:
    dtype = type_of(kind)

    def compute(field: Values, base: Values, start: Values, length: Values) -> Values:
        mask = ((dtype.type(1) << (length & 255)) - 1) << (start & 255)
        merged: Values = (base & ~mask) | (field << (start & 255) & mask)
        return merged

    return each_thread(compute, dtype, dtype, U32, U32)


@OPCODES.add("lop3.b32")
def _any_logic() -> Handler:
    def compute(a: Values, b: Values, c: Values, table: Values) -> Values:
        result = np.zeros((1, 1), U32)
        for row in range(8):
            if table.item() >> row & 1:
                result = result | (
                    (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
                )
        return result

    return each_thread(compute, U32, U32, U32, U32)


@functools.cache
def _byte_moves(selector: int) -> dict[tuple[int, int], int]:
    """Return the mask of the bytes that come from each source by each shift to the left."""
    masks = collections.Counter[tuple[int, int]]()
    for index in range(4):
        source, byte = divmod(selector >> 4 * index & 7, 4)
        masks[source, 8 * (index - byte)] += 255 << 8 * index
    return masks


def _permute(a: Values, b: Values, selector: Values) -> Values:
    terms = []
    if selector.size == 1 and not selector.item() & 0x8888:  # the usual case, done faster
        for (source, shift), mask in _byte_moves(selector.item()).items():
            word = b if source else a
            terms.append((word << shift if shift >= 0 else word >> -shift) & mask)
    else:
        whole = join([a, b])
        for index in range(4):
            digit = selector >> 4 * index
            byte = (whole >> (digit & 7) * 8).astype(U32) & 255
            terms.append(np.where(digit & 8, (byte >> 7) * 255, byte) << 8 * index)
    return functools.reduce(np.bitwise_or, terms)


@OPCODES.add("prmt.b32")
def _permute_bytes() -> Handler:
    return each_thread(_permute, U32, U32, U32)


def _field(word: Values, index: int, bits: int) -> Values:
    """Return one of a word's equal fields as int32, with a sign if the word's type has one."""
    above = 32 - bits * (index + 1)
    return ((word << above if above else word) >> 32 - bits).view(S32)


@OPCODES.add("dp(4)a().([su]32).([su]32)")
@OPCODES.add("dp(2)a.(lo|hi).([su]32).([su]32)")
def _dot_product(terms: str, half: str, left: str, right: str) -> Handler:
    count, first_byte = int(terms), 2 if half == "hi" else 0

    def compute(a: Values, b: Values, total: Values) -> Values:
        for index in range(count):
            total = total + _field(a, index, 32 // count) * _field(b, first_byte + index, 8)
        return total

    return each_thread(compute, type_of(left), type_of(right), S32)


@OPCODES.add("cvt(.sat)?.([su](?:8|16|32|64)).([su](?:8|16|32|64))")
def _convert(saturates: str, target: str, source: str) -> Handler:
    dtype, limits = type_of(target), np.iinfo(type_of(target))
    if saturates:
        return each_thread(lambda a: a.clip(limits.min, limits.max).astype(dtype), type_of(source))
    return each_thread(lambda a: a.astype(dtype), type_of(source))


@OPCODES.add("cvt.pack.sat.([su]8).s32.b32")
@OPCODES.add("cvt.pack.sat.([su]16).s32")
def _pack(kind: str) -> Handler:
    limits = np.iinfo(type_of(kind))

    def narrow(a: Values) -> Values:
        clipped: Values = a.clip(np.int32(limits.min), np.int32(limits.max))
        return clipped & (1 << limits.bits) - 1 if limits.min else clipped

    if limits.bits == 16:
        return each_thread(lambda high, low: narrow(high) << 16 | narrow(low), S32, S32)
    return each_thread(
        lambda high, low, above: above << 16 | narrow(high) << 8 | narrow(low), S32, S32, S32
    )


@OPCODES.add("cvta(?:.to)?.global.u64")
def _same_address() -> Handler:
    return each_thread(lambda address: address, U64)

"""The PTX instructions that each thread computes alone."""

import operator

import numpy as np

_COMPARISONS = {
    "eq": operator.eq, "ne": lambda a, b: (a < b) | (a > b), "lt": operator.lt, "le": operator.le,
    "gt": operator.gt, "ge": operator.ge, "nan": lambda a, b: (a != a) | (b != b),
    "num": lambda a, b: (a == a) & (b == b),
}  # fmt: skip
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def dtype_of(name):
    if name == "pred":
        return np.dtype(bool)
    return np.dtype({"b": "u", "s": "i"}.get(name[0], name[0]) + str(int(name[1:]) // 8))


def _fma(a, b, c):
    """x86's long double holds the product exactly; where the sum is inexact, round it to odd."""
    product, c = a.astype(np.longdouble) * b, c.astype(np.longdouble)
    total = (product + c).astype(np.float64)
    error = np.where(abs(product) > abs(c), (product - total) + c, (c - total) + product)
    nudge = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.where(error > 0, np.inf, -np.inf)), total)


def _remainder(a, b):
    return np.fmod(a, np.where(b == 0, 1, b))


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - _remainder(a, b)) // np.where(b == 0, 1, b)


_PLAIN = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": _divide, "fma": _fma,
    "rem": _remainder, "neg": operator.neg, "abs": abs, "min": np.fmin, "max": np.fmax,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert,
    "sqrt": np.sqrt, "rcp": np.reciprocal, "ex2": np.exp2, "lg2": np.log2,
    "copysign": lambda a, b: np.copysign(b, a), "mov": lambda a: a,
}  # fmt: skip


def execute(threads, instruction):
    name, modifiers, (target, *sources) = (
        instruction.name, instruction.modifiers, instruction.operands,
    )  # fmt: skip
    if name == "mov" and (isinstance(target, tuple) or isinstance(sources[0], tuple)):
        _move_parts(threads, int(modifiers[-1][1:]), target, sources[0])
    elif modifiers[-1].endswith("x2") and name != "cvt":
        dtype = dtype_of(modifiers[-1][:-2])
        pairs = [threads.get(source, np.uint32).view(dtype) for source in sources]
        threads.set(target, _PLAIN[name](*pairs).view(np.uint32))
    elif name in _SPECIAL and (name != "mul" or modifiers[0] in ("lo", "hi", "wide")):
        threads.set(target, _SPECIAL[name](threads.get, modifiers, *sources))
    else:
        dtype, function = dtype_of(modifiers[-1]), _PLAIN[name]
        assert not {"rz", "rm", "rp"} & set(modifiers) or name == "fma", instruction
        if "NaN" in modifiers:
            function = {"min": np.minimum, "max": np.maximum}[name]
        exact = function(*(threads.get(source, dtype) for source in sources))
        result = exact.astype(dtype)
        if "rm" in modifiers:
            result = np.where(result > exact, np.nextafter(result, -np.inf), result)
        threads.set(target, result.clip(0, 1) if "sat" in modifiers else result)


def _move_parts(threads, bits, target, source):
    parts = target if isinstance(target, tuple) else source
    width = bits // len(parts)
    if parts is target:
        whole = threads.get(source)
        for index, part in enumerate(parts):
            threads.set(part, whole >> index * width)
    else:
        values = (threads.get(part) % 2**width << i * width for i, part in enumerate(parts))
        threads.set(target, sum(values))


def _multiply(get, modifiers, a, b, c=None):
    part, dtype = modifiers[0], dtype_of(modifiers[-1])
    is_long = dtype.itemsize == 8
    wide = (object if part == "hi" else dtype) if is_long else f"{dtype.kind}{2 * dtype.itemsize}"
    result = get(a, dtype).astype(wide) * get(b, dtype).astype(wide)
    if part != "wide":
        result = (result >> 8 * dtype.itemsize if part == "hi" else result).astype(dtype)
    return result if c is None else result + get(c, result.dtype)


def _shift(direction):
    def shift(get, modifiers, a, count):
        a = get(a, dtype_of(modifiers[-1]))
        return direction(a, np.minimum(get(count, np.uint32), 64).astype(a.dtype))

    return shift


def _funnel_shift(get, modifiers, low, high, count):
    count = get(count) % 32 if "wrap" in modifiers else np.minimum(get(count) % 2**32, 32)
    both = get(high) << 32 | get(low) % 2**32
    return both << count >> 32 if "l" in modifiers else both >> count


def _extract_bits(get, modifiers, a, start, length):
    start, length = get(start) % 256, get(length) % 256
    top = get(a, dtype_of(modifiers[-1])).astype(np.uint64) >> start << 64 - length
    wide = np.int64 if modifiers[-1][0] == "s" else np.uint64
    return top.view(wide) >> (64 - length).astype(wide)


def _insert_bits(get, modifiers, a, b, start, length):
    mask = (np.uint64(1) << get(length) % 256) - np.uint64(1) << get(start) % 256
    return get(b) & ~mask | get(a) << get(start) % 256 & mask


def _compare(get, modifiers, a, b):
    a, b, test = get(a, dtype_of(modifiers[-1])), get(b, dtype_of(modifiers[-1])), modifiers[0]
    if test not in _COMPARISONS:  # such as "ltu", which holds for NaN too
        return _COMPARISONS[test.removesuffix("u")](a, b) | _COMPARISONS["nan"](a, b)
    return _COMPARISONS[test](a, b)


def _permute(get, modifiers, a, b, selector):
    both, result = get(b) << 32 | get(a) % 2**32, 0
    for index in range(4):
        digit = get(selector) >> 4 * index & 15
        byte = both >> digit % 8 * 8 & 255
        result |= np.where(digit & 8, (byte >> 7) * 255, byte) << 8 * index
    return result


def _dp4a(get, modifiers, a, b, c):
    a, b = (
        get(x, np.uint32).view(dtype_of(f"{kind[0]}8")).reshape(-1, 4).astype(np.int32)
        for x, kind in zip((a, b), modifiers, strict=True)
    )
    return (a * b).sum(axis=1, dtype=np.int32) + get(c, np.int32)


def _convert(get, modifiers, a, *more):
    if modifiers[0] == "pack":
        assert modifiers == ("pack", "sat", "u8", "s32", "b32")
        high, low = (get(x, np.int32).clip(0, 255).astype(np.uint64) for x in (a, more[0]))
        return get(more[1]) << 16 | high << 8 | low
    if modifiers[-2] == "f16x2":
        high, low = (get(x, np.float32).astype(np.float16).view(np.uint16) for x in (a, *more))
        return high.astype(np.uint32) << 16 | low
    dtype, value = dtype_of(modifiers[-2]), get(a, dtype_of(modifiers[-1]))
    if modifiers[0] in _ROUNDINGS:
        value = _ROUNDINGS[modifiers[0]](value)
    if value.dtype.kind == "f" and dtype.kind != "f":
        limits = np.iinfo(dtype)
        value = np.nan_to_num(value.astype(np.longdouble)).clip(limits.min, limits.max)
    elif "sat" in modifiers:
        assert dtype.kind == "f"
        value = np.nan_to_num(value).clip(0, 1)
    return value.astype(dtype)


_SPECIAL = {
    "mul": _multiply,
    "mad": _multiply,
    "shl": _shift(np.left_shift),
    "shr": _shift(np.right_shift),
    "shf": _funnel_shift,
    "bfe": _extract_bits,
    "bfi": _insert_bits,
    "setp": _compare,
    "selp": lambda get, modifiers, a, b, condition: np.where(get(condition, bool), get(a), get(b)),
    "prmt": _permute,
    "dp4a": _dp4a,
    "cvt": _convert,
}

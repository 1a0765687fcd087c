"""Small exact building blocks. `interpreter_patches` gives the inline assembly its meaning."""

import triton
import triton.language as tl

# Floats near 1.5 * 2**23 are whole numbers, and their low bits count up from it. Adding it rounds
# ties to even at full speed, where a conversion instruction runs at an eighth of that.
ROUNDER = tl.constexpr(12582912.0)
ROUNDER_BITS = tl.constexpr(0x4B400000)


@triton.jit
def round_small(x):
    """Round a float below 2**22 to the nearest int32, ties to even."""
    return (x + ROUNDER).to(tl.int32, bitcast=True) - ROUNDER_BITS


@triton.jit
def small_to_float(x, zero_point):
    """Return `x - zero_point`, for an int32 and a whole float below 2**22."""
    return (x + ROUNDER_BITS).to(tl.float32, bitcast=True) - (zero_point + ROUNDER)


@triton.jit
def divide(a, b):
    """Divide with IEEE rounding. Triton's `/` is off by up to two units in the last place."""
    a, b = tl.broadcast(a, b)
    return tl.div_rn(a, b)


@triton.jit
def fma(a, b, c):
    """Return `a * b + c` with one rounding."""
    a, b = tl.broadcast(a, b)
    a, c = tl.broadcast(a, c)
    a, b = tl.broadcast(a, b)
    return tl.fma(a, b, c)


@triton.jit
def lookup(table, index):
    """Return `table[index]`, a uint8, as int32.

    For `tl.load` the compiler would move the tile to another layout and back.
    """
    address = (table + index).to(tl.int64, bitcast=True)
    return tl.inline_asm_elementwise(
        "ld.global.nc.u8 $0, [$1];", "=r,l", [address], tl.int32, is_pure=True, pack=1
    )


@triton.jit
def flag(fault, condition):
    """Set the int32 at `fault` if `condition` holds anywhere."""
    tl.store(fault + tl.zeros(condition.shape, tl.int32), 1, mask=condition)


@triton.jit
def dp4a(a, b, total):
    """Add to `total` the products of the four signed bytes of `a` and `b`."""
    return tl.inline_asm_elementwise(
        "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, is_pure=True, pack=1
    )


@triton.jit
def pick_bytes(a, b, SELECTOR: tl.constexpr):
    """Build a word from bytes 0 to 3 (of `a`) and 4 to 7 (of `b`), one for each hex digit."""
    selector = tl.full(a.shape, SELECTOR, tl.int32)
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, selector], tl.int32, is_pure=True, pack=1
    )

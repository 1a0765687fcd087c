"""The PTX that kernels inline. `interpreter_patches` gives each text its meaning in NumPy."""

import triton.language as tl

DP4A = tl.constexpr("dp4a.s32.s32 $0, $1, $2, $3;")
PRMT = tl.constexpr("prmt.b32 $0, $1, $2, $3;")
LOAD_BYTE = tl.constexpr("ld.global.nc.s8 $0, [$1];")
TO_BYTE = tl.constexpr("cvt.rni.sat.u8.f32 $0, $1;")

# From sm_86 on, two conversions and the `cvt.pack` that reads them are one instruction.
_PACK = """{
.reg .s32 a, b, c, d, high;
cvt.rni.s32.f32 a, $1;
cvt.rni.s32.f32 b, $2;
cvt.rni.s32.f32 c, $3;
cvt.rni.s32.f32 d, $4;
cvt.pack.sat.u8.s32.b32 high, d, c, 0;
cvt.pack.sat.u8.s32.b32 $0, b, a, high;
"""
PACK_UNSIGNED = tl.constexpr(_PACK + "}")
PACK_SIGNED = tl.constexpr(_PACK + "xor.b32 $0, $0, 0x80808080;\n}")

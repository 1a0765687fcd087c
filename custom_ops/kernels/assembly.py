"""The PTX that kernels inline. `interpreter_patches` gives each text its meaning in NumPy."""

import triton.language as tl

DP4A = tl.constexpr("dp4a.s32.s32 $0, $1, $2, $3;")
PRMT = tl.constexpr("prmt.b32 $0, $1, $2, $3;")
LOAD_BYTE = tl.constexpr("ld.global.nc.s8 $0, [$1];")
LOAD_FLOAT = tl.constexpr("ld.global.nc.f32 $0, [$1];")
LOAD_VECTOR = tl.constexpr("ld.global.nc.v4.b32 {$0, $1, $2, $3}, [$4];")
RECIPROCAL = tl.constexpr("rcp.approx.ftz.f32 $0, $1;")
SHUFFLE = tl.constexpr("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;")
POWER_OF_TWO = tl.constexpr("ex2.approx.ftz.f32 $0, $1;")
TO_BYTE = tl.constexpr("cvt.rni.sat.u8.f32 $0, $1;")
# A dp4a extracts a signed byte and adds it to the bits of 1.5 * 2**23, on a pipe that is idle.
UNPACK_ONTO_ROUNDER = tl.constexpr("""{
.reg .b32 word;
mov.b32 word, $4;
dp4a.s32.s32 $0, word, 0x1, 0x4B400000;
dp4a.s32.s32 $1, word, 0x100, 0x4B400000;
dp4a.s32.s32 $2, word, 0x10000, 0x4B400000;
dp4a.s32.s32 $3, word, 0x1000000, 0x4B400000;
}""")
PREFETCH = tl.constexpr("prefetch.global.L2 [$1]; mov.u32 $0, 0;")

# Triton keeps shared memory to itself. A kernel's own part lies at the end, after Triton's.
OWN_SHARED = tl.constexpr("""{
.reg .u32 start, length;
mov.u32 start, global_smem;
mov.u32 length, %dynamic_smem_size;
add.u32 start, start, length;
sub.u32 $0, start, $1;
}""")
LOAD_SHARED = tl.constexpr("ld.shared.b32 $0, [$1];")
STORE_SHARED = tl.constexpr("st.shared.b32 [$1], $2; mov.u32 $0, 0;")
STORE_SHARED_2 = tl.constexpr("st.shared.v2.b32 [$1], {$2, $3}; mov.u32 $0, 0;")
STORE_SHARED_4 = tl.constexpr("st.shared.v4.b32 [$1], {$2, $3, $4, $5}; mov.u32 $0, 0;")
LOAD_SHARED_4 = tl.constexpr("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];")
STORE_SHARED_BYTE = tl.constexpr("st.shared.b8 [$1], $2; mov.u32 $0, 0;")

# From sm_90 on, the blocks of a cluster run together and can write each other's shared memory.
CLUSTER_BARRIER = tl.constexpr(
    "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned; mov.u32 $0, 0;"
)
STORE_CLUSTER = tl.constexpr("""{
.reg .b32 remote;
mapa.shared::cluster.u32 remote, $1, $3;
st.shared::cluster.b32 [remote], $2;
mov.u32 $0, 0;
}""")

# A dot product of two vectors of four words, added to a sum.
_DOT = """{
.reg .b32 sum;
OP sum, $1, $5, $9;
OP sum, $2, $6, sum;
OP sum, $3, $7, sum;
OP $0, $4, $8, sum;
}"""
DOT_INT8 = tl.constexpr(_DOT.replace("OP", "dp4a.s32.s32"))
DOT_FLOAT = tl.constexpr(_DOT.replace("OP", "fma.rn.f32"))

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

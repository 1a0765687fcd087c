"""Each instruction against values worked out from the PTX manual, or against NumPy."""

import numpy as np
import pytest
import triton
import triton.language as tl

from tests.custom_ops.devices.simulator.assembler import run, run_triton

LANES = np.arange(32)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("div.s32 a, -7, 2", -3),
        ("rem.s32 a, -7, 2", -1),
        ("mul.hi.s32 a, -2, 0x40000000", -1),
        ("mul.hi.u64 address, -1, 10; cvt.u32.u64 a, address", 9),
        ("shr.s32 a, -8, 300", -1),
        ("shl.b16 h, 1, 0x10001; cvt.u32.u16 a, h", 0),
        ("shf.l.wrap.b32 a, 0x80000000, 1, 33", 3),
        ("bfe.s32 a, 0x0000F000, 12, 4", -1),
        ("bfe.u32 a, -1, 28, 8", 15),
        ("bfe.s32 a, -1, 4, 0", 0),
        ("bfi.b32 a, 5, -1, 4, 4", 0xFFFFFF5F),
        ("lop3.b32 a, 0xF0, 0xCC, 0xAA, 0x6A", 0x6A),
        ("prmt.b32 a, 0x33221100, 0x77665544, 0x0573", 0x00557733),
        ("prmt.b32 a, 0x00008001, 0, 0x9981", 0xFFFF0080),
        ("dp4a.s32.u32 a, 0x02FF0180, 0x0102FF03, 7", -384 + 255 - 2 + 2 + 7),
        ("dp2a.hi.s32.s32 a, 0xFFFE0100, 0x03FF0000, 1", -256 - 6 + 1),
        ("max.relu.s32 a, -7, -2", 0),
        ("min.relu.s32 a, 7, 2", 2),
        ("max.s16x2 a, 0x80000005, 0x0001FFFF", 0x00010005),
        ("cvt.sat.u8.s32 a, -4", 0),
        ("cvt.s8.s32 a, 0x180", -128),
        ("cvt.pack.sat.s8.s32.b32 a, -200, 200, 0x1234", 0x1234807F),
        ("cvt.rni.s32.f32 a, 2.5", 2),
        ("cvt.rni.s32.f32 a, 0f4F000000", 2**31 - 1),
        ("cvt.rni.s32.f32 a, 0f7FC00000", 0),
        ("cvt.rni.sat.u8.f32 a, 300.0", 255),
        ("cvt.rz.f32.s32 a, 0x01000003", 0x4B800001),
        ("cvt.rn.bf16x2.f32 a, 0f3F808000, 0f3F818000", 0x3F803F82),
        ("cvt.rn.bf16.f32 h, 0f7F7FFFFF; cvt.f32.bf16 a, h", 0x7F800000),
        ("cvt.rz.f16.f32 h, 70000.0; cvt.u32.u16 a, h", 0x7BFF),
        ("cvt.rna.tf32.f32 a, 0f3F801000", 0x3F802000),
        ("add.sat.f32 a, 0f7FC00000, 1.0", 0),
        ("add.rp.f32 a, 1.0, 0f00000001", 0x3F800001),
        ("add.ftz.f32 a, 0f00000001, 0f00000001", 0),
        ("max.f32 a, 0f80000000, 0f00000000", 0),
        ("min.f32 a, 0f7FC00000, 1.0", 0x3F800000),
        ("max.f16x2 a, 0xBC004000, 0x3C003C00", 0x3C004000),
        ("fma.rn.bf16x2 a, 0x40003F80, 0x40404000, 0x3F803F80", 0x40E04040),
        # The product is a tie, which a sum in float64 would leave as one.
        ("fma.rn.f32 a, 0f3F800800, 0f3F800800, 0f00800000", 0x3F801001),
        ("fma.rm.f32 a, 1.0, 1.0, 0f80000001", 0x3F7FFFFF),
        ("rsqrt.approx.f32 a, 4.0", 0x3F000000),
        ("tanh.approx.f32 a, 100.0", 0x3F800000),
        ("setp.ne.f32 p, 0f7FC00000, 1.0; selp.b32 a, 1, 2, p", 2),
        ("setp.ltu.f32 p, 0f7FC00000, 1.0; selp.b32 a, 1, 2, p", 1),
        ("mov.u32 a, %dynamic_smem_size", 1024),
        (".local .b8 unused[1]; mov.u32 a, b", 0xA5A5A5A5),
        ("prefetch.global.L2 [address]; ld.volatile.global.s8 a, [%x+1]", -128),
        ("ld.global.nc.L1::evict_last.u8 a, [%x+1]", 128),
        ("mov.b32 a, 7; setp.eq.u32 p, %thread, 0; @p ld.global.s8 a, [%x+1]", [-128] + [7] * 31),
        ("setp.lt.u32 p, %thread, 3; vote.sync.ballot.b32 a, !p, -1", 0xFFFFFFF8),
        ("setp.eq.u32 p, %thread, 3; vote.sync.any.pred q, p, -1; selp.b32 a, 1, 2, q", 1),
        ("redux.sync.add.s32 a, %thread, -1", 496),
        ("shfl.sync.bfly.b32 a, %thread, 5, 31, -1", LANES ^ 5),
        ("shfl.sync.up.b32 a, %thread, 2, 0, -1", np.where(LANES < 2, LANES, LANES - 2)),
        ("shfl.sync.idx.b32 a, %thread, 1, 0x181F, -1", LANES // 8 * 8 + 1),
        ("atom.global.gpu.relaxed.add.u32 a, [%x+4], 2", 2 * LANES),
        ("atom.global.exch.b32 a, [%x+4], %thread", np.maximum(LANES - 1, 0)),
        ("red.global.max.s32 [%x+4], %thread; ld.global.b32 a, [%x+4]", 31),
        ("red.global.add.v2.f32 [%x+8], {1.0, 2.0}; ld.global.b32 a, [%x+12]", 0x42800000),
    ],
)  # fmt: skip
def test_an_instruction_gives_what_the_manual_says(code, expected):
    _, y = run(f"{code}; st.global.b32 [%mine], a;", [0x8000, 0, 0, 0])
    np.testing.assert_array_equal(y, np.broadcast_to(expected, 32) % 2**32)


def test_threads_that_loop_differently_meet_again_at_a_barrier():
    _, y = run(
        """mov.b32 a, 0;
        $again: add.s32 a, a, 3; setp.le.u32 p, a, %number; @p bra $again;
        shl.b32 b, %thread, 2; st.shared.b32 [b], a; bar.sync 0;
        xor.b32 b, b, 128; ld.shared.b32 a, [b]; st.global.b32 [%mine], a;""",
        blocks=2,
        threads=64,
    )
    np.testing.assert_array_equal(y, (np.arange(128) ^ 32) // 3 * 3 + 3)


@pytest.mark.parametrize(("left", "expected"), [(0, 9), (1, 0xA5A5A5A5)])
def test_an_asynchronous_copy_arrives_only_once_it_is_waited_for(left, expected):
    _, y = run(
        f"""cp.async.ca.shared.global [smem], [%x], 4; cp.async.commit_group;
        cp.async.wait_group {left}; ld.shared.b32 a, [smem]; st.global.b32 [%mine], a;""",
        [9],
    )
    assert set(y) == {expected}


def test_an_mma_of_depth_16_saturates():
    _, y = run(
        """mov.b32 b, 0x01010101; mov.b32 c, 0x03030303; mad.lo.s32 d, %thread, -1, 0x7FFFFFDF;
        mma.sync.aligned.m16n8k16.row.col.satfinite.s32.s8.s8.s32
            {a, b, c, d}, {b, c}, {b}, {0, 0, d, 0};
        sub.s32 a, c, a; st.global.b32 [%mine], a;"""
    )
    np.testing.assert_array_equal(y, np.minimum(0x7FFFFFDF - LANES + 48, 2**31 - 1) - 16)


@triton.jit
def matmul(a, b, out, depth, TRANSPOSED: tl.constexpr):
    rows, columns, inner = tl.arange(0, 64)[:, None], tl.arange(0, 128)[None, :], tl.arange(0, 32)
    total = tl.zeros((64, 128), out.dtype.element_ty)
    for start in range(0, depth, 32):
        k = start + inner
        left = tl.load(a + (rows + k[None, :] * 64 if TRANSPOSED else rows * 96 + k[None, :]))
        right = tl.load(
            b + (k[:, None] * 128 + columns if TRANSPOSED else k[:, None] + columns * 96)
        )
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(out + rows * 128 + columns, total)


@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma.sync"), (90, "wgmma")])
@pytest.mark.parametrize(
    ("kind", "transposed"), [("s8", 0), ("f16", 0), ("f16", 1), ("bf16", 1), ("tf32", 0)]
)
def test_tensor_cores_multiply_what_triton_gives_them(kind, transposed, capability, instruction):
    generator = np.random.default_rng(0)
    a, b = (
        generator.integers(-128, 128, shape).astype(np.float32) for shape in ((64, 96), (96, 128))
    )

    def stored(matrix):
        if kind == "bf16":
            return (matrix.view(np.uint32) >> 16).astype(np.uint16, order="C")
        return matrix.astype({"s8": "i1", "f16": "f2", "tf32": "f4"}[kind], order="C")

    out = np.zeros((64, 128), np.int32 if kind == "s8" else np.float32)
    arrays = [*map(stored, (a.T, b) if transposed else (a, b.T)), out, 96]
    ptx = run_triton(matmul, arrays, capability, stages=3, TRANSPOSED=transposed)
    assert instruction in ptx and f".{kind}.{kind}" in ptx
    np.testing.assert_array_equal(out, a @ b)

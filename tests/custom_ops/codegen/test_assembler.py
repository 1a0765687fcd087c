"""No cubin with a known fault of its assembler leaves the compiler."""

import re
from dataclasses import replace

import pytest

from onnxopt.custom_ops.codegen import assembler, compiler, cubin, sass_checks
from onnxopt.custom_ops.lowering.tiling.schedules import by_rule
from onnxopt.errors import OnnxOptError, UnavailableError
from tests.custom_ops.harness import lowered
from tests.custom_ops.samples import SAMPLES

# ptxas 12.9 derives the second sum from the first, and loses what it adds.
PACKED_ADDS = """.version 8.0
.target sm_90a
.address_size 64
.visible .entry test(.param .u64 out) .reqntid 32
{
.reg .b16 h<8>;
.reg .b32 r<12>;
.reg .b64 address;
ld.param.b64 address, [out];
mov.u32 r0, %tid.x;
shl.b32 r1, r0, 2;
and.b32 r1, r1, 124;
or.b32 r2, r1, 128; or.b32 r3, r1, 129; or.b32 r4, r1, 130; or.b32 r5, r1, 131;
cvt.u16.u32 h0, r2; cvt.u16.u32 h1, r3; cvt.u16.u32 h2, r4; cvt.u16.u32 h3, r5;
mul.lo.s16 h4, h0, 9; mul.lo.s16 h5, h1, 9; mul.lo.s16 h6, h2, 9; mul.lo.s16 h7, h3, 9;
mov.b32 r6, {h4, h5};
mov.b32 r7, {h6, h7};
mov.b32 r8, 65537;
add.s16x2 r9, r6, r8;
add.s16x2 r10, r7, r8;
mov.b32 {h0, h1}, r9;
mov.b32 {h2, h3}, r10;
shr.u16 h0, h0, 3; shr.u16 h2, h2, 3;
st.global.v2.b16 [address], {h0, h2};
ret;
}
"""
MMA = "IGMMA.64x16x32.S8.S8 R24, R40, gdesc[UR4], R24, gsb0"
NEXT_MMA = "IGMMA.64x16x32.S8.S8 R24, R44, gdesc[UR4], R24, gsb0"
WAIT, WAIT_FOR_OLDER = "WARPGROUP.DEPBAR.LE gsb0, 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"


def fault_in(*instructions):
    lines = [f"/*{0x100 + 16 * n:04x}*/  {text} ;" for n, text in enumerate(instructions)]
    return sass_checks.find_fault(lines)


@pytest.mark.parametrize(
    "between",
    [
        "MOV R43, R1",
        "LDS.128 R40, [R2]",
        "@P0 SHFL.BFLY PT, R41, R3, 0x1, 0x1f",
        "IADD3 R2, R31, R3, RZ",
        "STS.64 [R2], R30",
        "IGMMA.64x16x32.S8.S8 R40, gdesc[UR4], RZ, !UPT, gsb0",
        "IGMMA.64x16x32.S8.S8 R48, R28, gdesc[UR4], RZ, !UPT, gsb0",
    ],
)
def test_the_registers_of_a_running_mma_are_out_of_bounds(between):
    assert between.removeprefix("@P0 ") in fault_in(MMA, between, WAIT, "EXIT")
    assert fault_in(MMA, WAIT, between, WAIT, "EXIT") is None


@pytest.mark.parametrize(
    "between",
    [
        "MOV R44, R40",
        "MOV R32, R23",
        "ISETP.NE.AND P0, PT, R40, RZ, PT",
        "STS [R40], R41",
        NEXT_MMA,
    ],
)
def test_its_inputs_may_be_read_and_other_mmas_may_follow(between):
    assert fault_in(MMA, between, WAIT, "EXIT") is None


def test_every_path_to_the_wait_is_followed():
    overwrite = "MOV R40, R1"
    assert fault_in(overwrite, MMA, "@P0 BRA 0x100", WAIT, "EXIT")
    assert fault_in(MMA, "@P0 BRA 0x130", WAIT, overwrite, "EXIT")
    assert fault_in(MMA, "CALL.REL.NOINC 0x140", WAIT, "EXIT", overwrite, "RET.REL.NODEC R2 0x0")
    assert not fault_in(MMA, "BRA 0x130", overwrite, WAIT, "EXIT")
    assert fault_in(MMA, WAIT_FOR_OLDER, overwrite, WAIT, "EXIT")
    assert not fault_in(MMA, NEXT_MMA, WAIT_FOR_OLDER, overwrite, WAIT, "EXIT")
    assert fault_in(MMA.removesuffix(", gsb0"), WAIT, overwrite, "EXIT")


def test_a_maximum_that_lost_its_negation():
    assert "lost an operand" in fault_in("VIMNMX3 R7, R8, R8, R7, !PT", "EXIT")
    assert fault_in("VIMNMX3 R7, R8, R80, R7, !PT", "EXIT") is None
    ptx = "neg.s32 %r2, %r1;\nmax.s32 %r3, %r1, %r2;\n"
    assert [sass_checks.is_at_risk(ptx, arch) for arch in ("sm_90", "sm_100")] == [False, True]


@pytest.fixture
def attention(compiler):
    kernels = lowered(SAMPLES["attention"]()[0], form=by_rule).plan.kernels
    kernel = next(kernel for kernel in kernels if kernel.name == "attention")
    return compiler.submit(kernel, "sm_90").result()


def test_real_code_is_sound_until_its_waits_are_taken_out(attention):
    assert sass_checks.is_at_risk(attention.ptx, "sm_90")
    assert not cubin.needs_cuda_13(attention.cubin)
    assert cubin.is_whole(attention.cubin) and not cubin.is_whole(attention.cubin[:-1])
    first, second = assembler.disassemble([attention.cubin] * 2, "sm_90")
    assert sass_checks.find_fault(first) is sass_checks.find_fault(second) is None
    hasty = [re.sub("WARPGROUP.DEPBAR.*;", "NOP ;", line) for line in second]
    assert "may still be running" in sass_checks.find_fault(hasty)


def assemblers():
    tools = assembler._assemblers(assembler._tool("ptxas"), assembler._tool("ptxas-blackwell"))
    return {assembler._version(tool): tool for tool in tools}


def test_a_miscompiled_kernel_is_refused_where_no_assembler_is_sound(monkeypatch):
    for name in ("PTXAS", "PTXAS_BLACKWELL"):
        monkeypatch.setenv(f"TRITON_{name}_PATH", assemblers()[12, 9])
    with pytest.raises(UnavailableError, match=r"ptxas 12\.9, `VIADD.16x2 .* lost an operand"):
        assembler.assemble([PACKED_ADDS], "sm_90")


def test_only_a_miscompiled_kernel_gets_cuda_13_and_the_user_is_told(monkeypatch):
    if max(assemblers()) < (13, 3):
        pytest.skip("this Triton has no ptxas with the fix")
    sources = [PACKED_ADDS.replace("add.s16x2", "add.s32"), PACKED_ADDS]
    template = compiler.Compiled("", "test", 32, 0, 0)
    monkeypatch.setattr(
        compiler.Compiler, "_compile", lambda _, ptx, arch: replace(template, ptx=ptx)
    )
    with pytest.warns(UserWarning, match="need driver R580"):
        compiled = compiler.compile_kernels([(ptx, "sm_90") for ptx in sources])
    assert [cubin.needs_cuda_13(each.cubin) for each in compiled] == [False, True]


def test_bad_ptx_is_our_fault_and_a_killed_assembler_the_machines(tmp_path, monkeypatch):
    with pytest.raises(OnnxOptError, match="frobnicate") as refusal:
        assembler.assemble([PACKED_ADDS.replace("shl", "frobnicate")], "sm_90")
    assert refusal.value.exit_status == 1
    (tmp_path / "ptxas").write_text("#!/bin/sh\nkill -KILL $$\n")
    (tmp_path / "ptxas").chmod(0o700)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(tmp_path / "ptxas"))
    with pytest.raises(UnavailableError, match="ptxas ended: Killed"):
        assembler.assemble([PACKED_ADDS], "sm_90")


def test_a_cubin_that_a_full_disk_cut_short_is_the_machines_fault(tmp_path, monkeypatch):
    for number, ptxas in enumerate(assemblers().values()):
        limited = tmp_path / str(number)
        limited.write_text(f"#!/bin/sh\ntrap '' XFSZ\nulimit -f 2\nexec '{ptxas}' \"$@\"\n")
        limited.chmod(0o700)
        for name in ("PTXAS", "PTXAS_BLACKWELL"):
            monkeypatch.setenv(f"TRITON_{name}_PATH", str(limited))
        with pytest.raises(UnavailableError, match="temporary folder with room"):
            assembler.assemble([PACKED_ADDS], "sm_90")

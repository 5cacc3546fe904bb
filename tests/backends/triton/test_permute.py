"""The interpreter spells out `prmt` and `perm`, so it cannot show that the real instructions are
used rightly. The vendors' compilers can: given constants, they work out the result themselves."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from anybit.backends.triton.layout import layout_of
from anybit.backends.triton.unpacking import decode
from anybit.formats.spec import Spec

ENTRIES = [-64, 63, -51, 40, -33, 27, -19, 0, 2, -8, 14, -21, 58, -36, 46, -1]


@triton.jit
def digest(out, CODES: tl.constexpr, TABLE: tl.constexpr, L: tl.constexpr):
    zeros = tl.zeros([1, 1, 4], tl.uint32)
    table = (zeros + TABLE[0], zeros + TABLE[1], zeros + TABLE[2], zeros + TABLE[3], zeros)
    result = zeros
    for word in tl.static_range(2):
        a, b = decode.entry_bytes((zeros + CODES[word], 0, 0), table, L)
        for n in tl.static_range(8):
            result = result * 31 + (
                decode.entry(out, a, b, table, n, L).to(tl.uint32, bitcast=True) >> 16
            )
    tl.store(out + tl.arange(0, 4)[None, None, :], result)


@pytest.mark.parametrize(
    "target", [GPUTarget("cuda", 80, 32), GPUTarget("hip", "gfx942", 64)], ids=["prmt", "perm"]
)
def test_the_real_instructions_look_up_every_code(target, tmp_path):
    codes = [9, 0, 15, 4, 7, 8, 2, 13, 1, 14, 11, 6, 3, 12, 5, 10]
    words = [sum(code << 4 * n for n, code in enumerate(codes[at : at + 8])) for at in (0, 8)]
    table = np.frombuffer(bytes(entry + 64 for entry in ENTRIES), "<u4").tolist()
    layout = replace(layout_of(Spec("any4", 32, False, 1, 32), target.backend), native=True)
    expected = 0
    for code in codes:
        bits = int(np.float32(ENTRIES[code] + layout.bias).view(np.uint32))
        expected = (expected * 31 + (bits >> 16)) % 2**32
    constants = {"CODES": tuple(words), "TABLE": tuple(table), "L": layout}
    source = ASTSource(digest, {"out": "*u32"} | dict.fromkeys(constants, "constexpr"), constants)
    compiled = triton.compile(source, target, {"enable_fp_fusion": True})
    if target.backend == "hip":
        text = compiled.asm["amdgcn"]
    else:
        (binary := tmp_path / "digest.cubin").write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", binary]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"{expected:#x}" in text or f"{expected - 2**32:#x}" in text

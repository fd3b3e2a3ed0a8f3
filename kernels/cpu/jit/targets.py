"""The kinds of processor that kernels are built for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from rewrite.kernels.unsupported import Unsupported

_NARROW_COST = 1.08  # of a multiply-add in a tile of half the width, which loads more for each


@dataclass(frozen=True)
class Target:
    """What LLVM compiles for, and the width of the register tile there."""

    name: str
    triple: str
    processor: str
    features: str
    lanes: int
    """Floats in a vector."""
    vectors: int
    """Vectors across a register tile."""
    pairs: bool = False
    """Whether bfloat16 is multiplied in pairs, and not widened first."""

    @property
    def width(self) -> int:
        """Floats across a register tile."""
        return self.lanes * self.vectors

    def fitted(self, columns: int) -> Target:
        """With a tile of half the width, if a product of so many columns then wastes far less."""
        half = replace(self, vectors=max(self.vectors // 2, 2))
        wide, narrow = (columns + -columns % each.width for each in (self, half))
        return half if narrow * _NARROW_COST < wide else self

    def __str__(self) -> str:
        return self.name

    def has(self, *features: str) -> bool:
        return {f"+{name}" for name in features} <= set(self.features.split(","))


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX512 = Target(
    "AVX-512", _X86, "x86-64-v4", "+avx512f,+avx512bw,+avx512dq,+avx512vl", lanes=16, vectors=4
)
AVX2 = Target("AVX2", _X86, "x86-64-v3", "+avx2,+fma,+f16c", lanes=8, vectors=2)
NEON = Target("NEON", _ARM, "generic", "+neon", lanes=4, vectors=4)
TARGETS = (AVX512, AVX2, NEON)
"""The least processor of each kind, the best kind first."""


@cache
def host() -> Target:
    """This machine's processor."""
    triple, processor = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if triple.startswith(("aarch64", "arm64")):
        features = f"{NEON.features},{_host_features()}".rstrip(",")
    else:
        features = _host_features()
    for kind in TARGETS:
        target = Target(kind.name, triple, processor, features, kind.lanes, kind.vectors)
        if target.has(*kind.features.replace("+", "").split(",")):
            # Intel's processors with AMX are no faster at `vdpbf16ps` than at two multiply-adds.
            has_dot = target.has("bf16") or (
                target.has("avx512bf16") and not target.has("amx-bf16")
            )
            return replace(target, pairs=has_dot)
    raise Unsupported(f"the processor ({processor}) has none of AVX-512, AVX2 and NEON")


def _host_features() -> str:
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot ask every operating system
        return ""

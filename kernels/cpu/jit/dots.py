"""The multiply-adds of the register tile. Each works on *words*: 32 bits of a row.

A word is one float32, a pair of bfloat16, or four bytes, and is carried as the bits of a `Real`.
Each instruction has a twin, which gives the same sums from the same words on any processor.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import llvmlite.binding as llvm
import torch
from llvmlite import ir

from rewrite.kernels.cpu.jit import values
from rewrite.kernels.cpu.jit.memory import rounded
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.jit.values import I8, I16, I32, Real, Test

# Between these peaks, what the bfloat16 instructions flush to zero is below 2**-66 of a product.
ORDINARY = 2.0**-30, 2.0**30


@dataclass(frozen=True)
class Dot:
    """`add(left, right, total, part)` must be called for each of its parts."""

    element: torch.dtype
    """Of the left operand. With int8, the right one has unsigned bytes, and totals are int32."""
    add: Callable[[Real, Real, Real, int], Real]
    parts: int = 1
    offset: int = 0
    """What it subtracts from each byte of the right operand."""

    @property
    def per_word(self) -> int:
        return 4 // self.element.itemsize


class _BFloat(ir.Type):
    """llvmlite has no such type."""

    def _to_string(self) -> str:
        return "bfloat"


_BF16 = _BFloat()


def halves(words: Real) -> tuple[Real, Real]:
    """The two bfloat16 of each word, in their order."""
    return words.of_bits(words.bits() << 16), words.of_bits(words.bits() & -0x10000)


def joined(first: Real, second: Real) -> Real:
    """The words of two floats that bfloat16 holds exactly."""
    return first.of_bits(first.bits() >> 16 | second.bits())


def paired(first: Real, second: Real) -> Real:
    return joined(rounded(first, torch.bfloat16), rounded(second, torch.bfloat16))


def peak_of_pairs(peak: Real, words: Real) -> Real:
    first, second = halves(words)
    return peak.peak(first.peak(second))


def is_ordinary(peak: Real) -> Test:
    """Whether a row with this largest magnitude may go through an instruction that flushes."""
    return peak.equals(0.0) | ((peak >= ORDINARY[0]) & (peak < ORDINARY[1]))


def _as(words: Real, element: ir.Type, per_word: int) -> ir.Value:
    return words.code.bitcast(words.ir, ir.VectorType(element, words.ir.type.count * per_word))


def _instruction(
    name: str, element: ir.Type, per_word: int, left: Real, right: Real, total: Real, _: int
) -> Real:
    sums = total.ir if element is _BF16 else total.bits().ir
    given = sums, _as(right, element, per_word), _as(left, element, per_word)
    result = values.call(total.code, name, sums.type, *given)
    return Real(total.code, total.code.bitcast(result, total.ir.type))


def _signed(name: str, left: Real, right: Real, total: Real, part: int) -> Real:
    signed = right.of_bits(right.bits() ^ right.with_bits(0x80808080).bits())
    return _instruction(name, I8, 4, left, signed, total, part)


def _add_pairs(left: Real, right: Real, total: Real, part: int) -> Real:
    return halves(left)[1 - part].fma(halves(right)[1 - part], total)


def _add_quads(left: Real, right: Real, total: Real, part: int) -> Real:
    """Every other byte as 16 bits, so that nothing saturates. On x86 this is `pmaddwd`."""
    code, lanes = total.code, total.ir.type.count
    a, b = _as(left, I16, 2), _as(right, I16, 2)
    byte, wide = values.constant(a.type, 8), ir.VectorType(I32, 2 * lanes)
    if not part:
        a, b = code.shl(a, byte), code.shl(b, byte)
    a, b = code.sext(code.ashr(a, byte), wide), code.sext(code.lshr(b, byte), wide)
    terms = total.of_bits(values.Int(code, code.mul(a, b)))
    even, odd = (terms.shuffled(terms, range(at, 2 * lanes, 2)).bits() for at in range(2))
    return total.of_bits(total.bits() + (even + odd))


FLOATS = Dot(torch.float32, lambda left, right, total, _: left.fma(right, total))
PAIRS = Dot(torch.bfloat16, _add_pairs, parts=2)
"""The twin of the bfloat16 instructions. It also keeps denormals, which they take for zero."""
QUADS = Dot(torch.int8, _add_quads, parts=2)


def for_dtype(target: Target, dtype: torch.dtype) -> Dot:
    """The best that a target has for a left operand of this dtype."""
    bits = 32 * target.lanes
    if dtype == torch.int8:
        if target.has("avx512vnni") or (target.has("avxvnni") and bits < 512):
            element = (I8, 4) if llvm.llvm_version_info >= (22,) else (I32, 1)
            return Dot(dtype, partial(_instruction, f"llvm.x86.avx512.vpdpbusd.{bits}", *element))
        if target.has("dotprod") and bits == 128:
            return Dot(dtype, partial(_signed, "llvm.aarch64.neon.sdot.v4i32.v16i8"), offset=128)
        return QUADS
    if dtype != torch.bfloat16 or not target.pairs:
        return FLOATS
    if target.has("avx512bf16"):
        name = f"llvm.x86.avx512bf16.dpbf16ps.{bits}"
    elif target.has("bf16") and bits == 128:
        name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
    else:
        return PAIRS
    return Dot(dtype, partial(_instruction, name, _BF16, 2))

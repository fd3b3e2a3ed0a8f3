"""Loads and stores. Whatever dtype a tensor has, a kernel sees float32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from llvmlite import ir

from rewrite.kernels.cpu.jit import values
from rewrite.kernels.cpu.jit.values import F32, I8, I16, I32, I64, VOID, Int, Real, Test, shaped

LINE = 64
"""Bytes in a cache line."""

_STORED = {torch.float32: F32, torch.float16: I16, torch.bfloat16: I16, torch.bool: I8}
_STORED |= {torch.int8: I8, torch.uint8: I8, torch.int32: I32, torch.int64: I64}


@dataclass(frozen=True)
class Memory:
    """An address in a tensor or in scratch space. Adding to it moves it by elements.

    A `count` says how many elements are left in the row. Nothing beyond them is touched, and
    the lanes that a load leaves out are zero.
    """

    code: ir.IRBuilder
    pointer: ir.Value
    dtype: torch.dtype
    lanes: int
    strides: Sequence[Any] = ()
    step: Int | int | None = None
    """The stride along a row, unless it is 1."""

    def __bool__(self) -> bool:
        """False for an optional operand that is not given."""
        return not isinstance(self.pointer, ir.Constant)

    def __add__(self, offset: Int | int) -> Memory:
        if not self:
            return self
        index = offset.ir if isinstance(offset, Int) else I64(offset)
        moved = self.code.gep(self.pointer, [index], source_etype=_STORED[self.dtype])
        return replace(self, pointer=moved)

    @property
    def per_word(self) -> int:
        return 4 // self.dtype.itemsize

    def of(self, dtype: torch.dtype) -> Memory:
        """The same address, for other elements."""
        return replace(self, dtype=dtype)

    def matrix(self, pitch: Int | int, step: int | None = None) -> Memory:
        """With rows that are `pitch` apart."""
        return replace(self, strides=[pitch], step=step)

    def row(self, *indices: Int | int) -> Memory:
        """At these indices along the first axes."""
        return self + sum(step * at for step, at in zip(self.strides, indices, strict=False))

    def at(self, column: Int | int) -> Memory:
        """Further along the row."""
        return self + (column if self.step is None else self.step * column)

    def unless(self, test: Test, other: Memory) -> Memory:
        return replace(self, pointer=self.code.select(test.ir, other.pointer, self.pointer))

    def scalar(self, column: Int | int = 0) -> Real:
        return _widened(self.code, self._load(column, _STORED[self.dtype]), self.dtype)

    def integer(self, column: Int | int) -> Int:
        return Int(self.code, self.code.sext(self._load(column, _STORED[self.dtype]), I64))

    def set_integer(self, column: Int | int, value: Int) -> None:
        """In a tensor of int64."""
        self.code.store(value.ir, self.at(column).pointer)

    def copy(self, source: Memory, count: Int | int) -> None:
        """Bring this many neighbouring elements here, bit for bit."""
        size = Int(self.code, I64(self.dtype.itemsize)) * count
        given = self.pointer, source.pointer, size.ir, values.I1(False)
        values.call(self.code, "llvm.memcpy.p0.p0.i64", VOID, *given)

    def vector(self, column: Int | int = 0, count: Int | None = None) -> Real:
        return _widened(self.code, self._lanes(column, count, self.lanes), self.dtype)

    def words(self, column: Int | int = 0, count: Int | None = None) -> Real:
        """The bits of as many elements as fill a vector."""
        raw = self._lanes(column, count, self.lanes * self.per_word)
        return Real(self.code, self.code.bitcast(raw, ir.VectorType(F32, self.lanes)))

    def store_words(self, column: Int | int, words: Real) -> None:
        self.code.store(words.ir, self.at(column).pointer, align=self.dtype.itemsize)

    def flags(self, column: Int | int, count: int) -> Test:
        """`count` booleans that lie side by side."""
        raw = self._load(column, ir.VectorType(I8, count))
        return ~Int(self.code, raw).equals(0)

    def store(self, column: Int | int, value: Real, count: Int | None = None) -> None:
        code, pointer = self.code, self.at(column).pointer
        raw = _narrowed(value, self.dtype)
        if count is None:
            code.store(raw, pointer, align=self.dtype.itemsize)
            return
        with code.if_else((count >= self.lanes).ir, likely=True) as (whole, part):
            with whole:
                code.store(raw, pointer, align=self.dtype.itemsize)
            with part:
                name = f"llvm.masked.store.{values.suffix(raw.type)}.p0"
                values.call(
                    code, name, VOID, raw, pointer, I32(1), count.lanes_below(self.lanes).ir
                )

    def prefetch(self, offset: Int | int = 0, *, nearest: bool = True, write: bool = False) -> None:
        """Ask for a cache line. A hint never faults, so the address may be outside the tensor."""
        options = I32(int(write)), I32(3 if nearest else 2), I32(1)
        values.call(self.code, "llvm.prefetch.p0", VOID, (self + offset).pointer, *options)

    def _load(self, column: Int | int, kind: ir.Type) -> ir.Value:
        return self.code.load(self.at(column).pointer, typ=kind, align=self.dtype.itemsize)

    def _lanes(self, column: Int | int, count: Int | None, lanes: int) -> ir.Value:
        code, kind = self.code, ir.VectorType(_STORED[self.dtype], lanes)
        if self.step is not None:
            return self._gathered(column, count, kind)
        if count is None:
            return self._load(column, kind)
        with code.if_else((count >= lanes).ir, likely=True) as (whole, part):
            with whole:
                first = self._load(column, kind), code.block
            with part:
                name = f"llvm.masked.load.{values.suffix(kind)}.p0"
                args = self.at(column).pointer, I32(1), count.lanes_below(lanes).ir, kind(None)
                second = values.call(code, name, kind, *args), code.block
        either = code.phi(kind)
        either.add_incoming(*first)
        either.add_incoming(*second)
        return either

    def _gathered(self, column: Int | int, count: Int | None, kind: ir.VectorType) -> ir.Value:
        """Lane by lane. Those past the end load the row's last element, and are then cleared."""
        raw = kind(None)
        for lane in range(kind.count):
            place = lane if count is None else (count - 1).min(lane)
            raw = self.code.insert_element(raw, self._load(column + place, kind.element), I32(lane))
        if count is None:
            return raw
        return self.code.select(count.lanes_below(kind.count).ir, raw, kind(None))


def rounded(value: Real, dtype: torch.dtype) -> Real:
    """What a tensor of `dtype` would keep of `value`."""
    return _widened(value.code, _narrowed(value, dtype), dtype)


def from_half(bits: Int) -> Real:
    """The float16 in the low bits of each word."""
    return _widened(bits.code, bits.resized(I16).ir, torch.float16)


def _widened(code: ir.IRBuilder, raw: ir.Value, dtype: torch.dtype) -> Real:
    floats, words = shaped(F32, raw.type), shaped(I32, raw.type)
    if dtype == torch.float16:
        raw = code.fpext(code.bitcast(raw, shaped(ir.HalfType(), raw.type)), floats)
    elif dtype == torch.bfloat16:
        raw = code.bitcast(code.shl(code.zext(raw, words), values.constant(words, 16)), floats)
    elif dtype == torch.int8:
        raw = code.sitofp(code.sext(raw, words), floats)
    elif dtype in (torch.bool, torch.uint8):
        raw = code.sitofp(code.zext(raw, words), floats)
    return Real(code, raw)


def _narrowed(value: Real, dtype: torch.dtype) -> ir.Value:
    code, halves = value.code, shaped(I16, value.ir.type)
    if dtype == torch.float16:
        return code.bitcast(code.fptrunc(value.ir, shaped(ir.HalfType(), halves)), halves)
    if dtype == torch.bfloat16:  # to the nearest, and to the even one of two
        bits = value.bits()
        nearest = (bits + 0x7FFF + bits // 0x10000 % 2) // 0x10000
        return code.trunc(value.equals(value).choose(nearest, 0x7FC0).ir, halves)
    if dtype == torch.int8:  # of whole numbers in its range
        return value.integer().resized(I8).ir
    return value.ir

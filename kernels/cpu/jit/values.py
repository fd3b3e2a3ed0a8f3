"""The values of a kernel that is being built. Each Python operator on them emits an instruction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, POINTER, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()


def shaped(element: ir.Type, like: ir.Type) -> ir.Type:
    """`element`, or a vector of it if `like` is a vector."""
    return ir.VectorType(element, like.count) if isinstance(like, ir.VectorType) else element


def constant(kind: ir.Type, number: float) -> ir.Constant:
    return kind([number] * kind.count) if isinstance(kind, ir.VectorType) else kind(number)


def spread(code: ir.IRBuilder, value: ir.Value, like: ir.Type) -> ir.Value:
    """A scalar in every lane, if `like` is a vector."""
    if isinstance(value.type, ir.VectorType) or not isinstance(like, ir.VectorType):
        return value
    first = code.insert_element(shaped(value.type, like)(ir.Undefined), value, I32(0))
    return code.shuffle_vector(first, first, constant(shaped(I32, like), 0))


def suffix(kind: ir.Type) -> str:
    """How the name of an overloaded intrinsic spells a type."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{suffix(kind.element)}"
    return str(kind.intrinsic_name)


def call(code: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Call an intrinsic, or a function that the process provides."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return code.call(code.module.globals.get(name) or ir.Function(code.module, kind, name), args)


class Value:
    """A scalar or a vector. Where the two meet, the scalar goes into every lane."""

    def __init__(self, code: ir.IRBuilder, value: ir.Value) -> None:
        self.code, self.ir = code, value

    def aligned(self, *others: Any) -> list[ir.Value]:
        """This value and the others, all of one type."""
        values = [self.ir, *(other.ir for other in others if isinstance(other, Value))]
        like = next((v.type for v in values if isinstance(v.type, ir.VectorType)), self.ir.type)
        return [
            spread(self.code, x.ir, like) if isinstance(x, Value) else constant(like, x)
            for x in (self, *others)
        ]

    def _new(self, value: ir.Value) -> Self:
        return type(self)(self.code, value)

    def like(self, other: Any) -> Self:
        """A number or a scalar, in the shape of this value."""
        return self._new(self.aligned(other)[1])

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is built; use `when` or `choose`")


V = TypeVar("V", bound=Value)


def _binary(instruction: str) -> Callable[[V, V | float], V]:
    """The method that emits this instruction."""
    return lambda x, other: type(x)(x.code, getattr(x.code, instruction)(*x.aligned(other)))


def _comparison(how: str) -> Callable[[Number, Number | float], Test]:
    def compare(x: Number, other: Number | float) -> Test:
        instruction = x.code.icmp_signed if isinstance(x, Int) else x.code.fcmp_ordered
        return Test(x.code, instruction(how, *x.aligned(other)))

    return compare


class Test(Value):
    """The outcome of a comparison."""

    __and__ = _binary("and_")
    __or__ = _binary("or_")

    def __invert__(self) -> Test:
        return self._new(self.code.xor(*self.aligned(True)))

    def choose(self, yes: V, no: V | float) -> V:
        first, second = (spread(self.code, value, self.ir.type) for value in yes.aligned(no))
        return type(yes)(self.code, self.code.select(self.ir, first, second))

    def any(self) -> Test:
        name = f"llvm.vector.reduce.or.{suffix(self.ir.type)}"
        return self._new(call(self.code, name, I1, self.ir))

    def all(self) -> Test:
        return ~(~self).any()


class Number(Value):
    """What integers and floats share."""

    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")


class Int(Number):
    """A size or an offset in 64 bits, or the 32 bits of a float. Nothing negative is divided."""

    __add__ = __radd__ = _binary("add")
    __sub__ = _binary("sub")
    __mul__ = __rmul__ = _binary("mul")
    __floordiv__ = _binary("udiv")
    __mod__ = _binary("urem")
    __and__ = _binary("and_")
    __or__ = _binary("or_")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("lshr")  # it fills with zeros

    def __neg__(self) -> Int:
        return self._new(self.code.neg(self.ir))

    def __divmod__(self, other: Int | int) -> tuple[Int, Int]:
        return self // other, self % other

    def rotated(self, left: Int) -> Int:
        bits, count = self.aligned(left)
        name = f"llvm.fshl.{suffix(bits.type)}"
        return self._new(call(self.code, name, bits.type, bits, bits, count))

    def resized(self, element: ir.IntType) -> Int:
        """In no more bits than it has."""
        return self._new(self.code.trunc(self.ir, shaped(element, self.ir.type)))

    def real(self) -> Real:
        return Real(self.code, self.code.sitofp(self.ir, shaped(F32, self.ir.type)))

    def ceil_div(self, other: Int | int) -> Int:
        return (self + other - 1) // other

    def is_index_of(self, size: Int) -> Test:
        return Test(self.code, self.code.icmp_unsigned("<", *self.aligned(size)))

    def min(self, other: Int | int) -> Int:
        return (self < other).choose(self, other)

    def max(self, other: Int | int) -> Int:
        return (self > other).choose(self, other)

    def lanes_below(self, lanes: int) -> Test:
        """Which lanes of a vector have an index below this number."""
        kind = ir.VectorType(I32, lanes)
        bound = spread(self.code, self.code.trunc(self.max(0).min(lanes).ir, I32), kind)
        return Test(self.code, self.code.icmp_signed("<", kind(list(range(lanes))), bound))


class Real(Number):
    """A float32. No operation on it is reordered or fused unless the kernel says so."""

    __add__ = _binary("fadd")
    __sub__ = _binary("fsub")
    __mul__ = _binary("fmul")
    __truediv__ = _binary("fdiv")

    def __neg__(self) -> Real:
        return self._new(self.code.fneg(self.ir))

    def __rsub__(self, other: float) -> Real:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Real:
        return self.like(other) / self

    def _intrinsic(self, name: str, *others: Real | float) -> Real:
        values = self.aligned(*others)
        kind = values[0].type
        return self._new(call(self.code, f"llvm.{name}.{suffix(kind)}", kind, *values))

    def __abs__(self) -> Real:
        return self._intrinsic("fabs")

    def sqrt(self) -> Real:
        return self._intrinsic("sqrt")

    def round(self) -> Real:
        """To the nearest whole number, and to the even one of two."""
        return self._intrinsic("roundeven")

    def fma(self, factor: Real | float, addend: Real | float) -> Real:
        """self * factor + addend, rounded once."""
        return self._intrinsic("fma", factor, addend)

    def at_least(self, bound: Real | float) -> Real:
        """The larger of the two. A NaN here stays, and a NaN in `bound` is ignored."""
        return (self < bound).choose(self.like(bound), self)

    def at_most(self, bound: Real | float) -> Real:
        """The smaller of the two. A NaN here stays, and a NaN in `bound` is ignored."""
        return (self > bound).choose(self.like(bound), self)

    def integer(self) -> Int:
        """A whole number, in 32 bits."""
        return Int(self.code, self.code.fptosi(self.ir, shaped(I32, self.ir.type)))

    def bits(self) -> Int:
        """The 32 bits of each float."""
        return Int(self.code, self.code.bitcast(self.ir, shaped(I32, self.ir.type)))

    def of_bits(self, bits: Int) -> Real:
        return self._new(self.code.bitcast(bits.ir, shaped(F32, bits.ir.type)))

    def with_bits(self, word: int) -> Real:
        """A constant of this shape."""
        return self.of_bits(self.bits().like((word + 2**31) % 2**32 - 2**31))

    def peak(self, other: Real) -> Real:
        """The larger magnitude, or NaN if either is: as integers, their bits are in that order."""
        return self.of_bits(abs(self).bits().max(abs(other).bits()))

    def shuffled(self, other: Real, places: Sequence[int]) -> Real:
        """The lanes at `places`, counted through this vector and then through `other`."""
        order = ir.VectorType(I32, len(places))(list(places))
        return self._new(self.code.shuffle_vector(self.ir, other.ir, order))

    def across(self, combine: Callable[[Real, Real], Real]) -> Real:
        """All lanes combined into a scalar."""
        x, count = self, self.ir.type.count
        while count := count // 2:
            x = combine(x.shuffled(x, range(count)), x.shuffled(x, range(count, 2 * count)))
        return self._new(self.code.extract_element(x.ir, I32(0)))

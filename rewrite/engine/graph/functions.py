"""What the functions and operators of the rule language compute."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from rewrite.compat.symbols import NeedsGuard
from rewrite.compiler.functions import TENSOR_OPERATORS
from rewrite.engine.graph.builder import Absent, Builder
from rewrite.engine.graph.einsum import as_matmul
from rewrite.ops.schemas import Axis
from rewrite.shapes import Sizes, Truth, every, negated, simplest, some
from rewrite.values import Declined, Value, first_line

# People type a constant such as sqrt(2 / pi) with five digits or more.
ABOUT = 5e-5
MAX_ITEMS = 4096


class _Unknown:
    def __repr__(self) -> str:
        return "unknown"


# The third truth value. None is taken: it is the value of an absent tensor.
UNKNOWN = _Unknown()


@dataclass(frozen=True)
class About:
    value: float


def truth(value: Any) -> Truth:
    return None if value is UNKNOWN else bool(value)


def flag(value: Truth) -> Any:
    return UNKNOWN if value is None else value


def _comparable(a: Any, b: Any) -> tuple[Any, Any]:
    """Two values, with an axis counted from the same end as the other."""
    return (
        a.counted_like(b) if isinstance(a, Axis) else a,
        b.counted_like(a) if isinstance(b, Axis) else b,
    )


def equal(sizes: Sizes, a: Any, b: Any) -> Truth:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and every(equal(sizes, x, y) for x, y in zip(a, b, strict=True))
    if a is UNKNOWN or b is UNKNOWN:
        return None
    a, b = _comparable(a, b)
    if isinstance(a, torch.SymInt) or isinstance(b, torch.SymInt):
        return all(isinstance(n, int | float | torch.SymInt) for n in (a, b)) and sizes.equal(a, b)
    if isinstance(a, str) and isinstance(b, torch.device):
        a, b = b, a
    if isinstance(a, torch.device) and isinstance(b, str):
        return b in (a.type, str(a))
    return bool(a == b)


_COMPARISONS: dict[str, Callable[[Sizes, Any, Any], Truth]] = {
    "==": equal,
    "!=": lambda sizes, a, b: negated(equal(sizes, a, b)),
    "<": lambda sizes, a, b: sizes.less(*_comparable(a, b)),
    ">": lambda sizes, a, b: sizes.less(*_comparable(b, a)),
    "<=": lambda sizes, a, b: sizes.at_most(*_comparable(a, b)),
    ">=": lambda sizes, a, b: sizes.at_most(*_comparable(b, a)),
    "in": lambda sizes, a, items: some(equal(sizes, a, item) for item in items),
    "not in": lambda sizes, a, items: negated(some(equal(sizes, a, item) for item in items)),
}


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether `wide` has every value of `narrow`."""
    if wide.is_floating_point and not (narrow.is_floating_point or narrow == torch.bool):
        return torch.iinfo(narrow).max <= 2 / torch.finfo(wide).eps
    return torch.promote_types(wide, narrow) == wide


def _same_padding(window: list[int], dilation: list[int]) -> list[Any]:
    """Padding for both ends of each axis, and the argument of `pad` for what is left over."""
    gaps = dilation * len(window) if len(dilation) == 1 else dilation
    totals = [gap * (size - 1) for size, gap in zip(window, gaps, strict=True)]
    extra = [amount for total in reversed(totals) for amount in (0, total % 2)]
    return [[total // 2 for total in totals], extra if any(extra) else None]


def _power(base: Any, exponent: Any) -> Any:
    # A float cannot grow until it fills the memory.
    return base**exponent if abs(exponent) <= 64 and abs(base) < 2**64 else math.pow(base, exponent)


def _times(a: Any, b: Any) -> Any:
    if isinstance(a, list) or isinstance(b, list):
        items, count = (a, b) if isinstance(a, list) else (b, a)
        _check_length(len(items) * count)
        return [item for _ in _range(count) for item in items]
    return a * b


def _range(count: int) -> list[int]:
    _check_length(count)
    return list(range(count))


def _plus(a: Any, b: Any) -> Any:
    if isinstance(a, list) and isinstance(b, list):
        _check_length(len(a) + len(b))
    return a + b


def _check_length(count: int) -> None:
    if count > MAX_ITEMS:
        raise Declined("limit", f"a list of {count:,} items is longer than {MAX_ITEMS:,}")


def _unpack(items: list[Any], count: int) -> list[Any]:
    if len(items) != count:
        raise ValueError(f"{count} names cannot take {len(items)} values")
    return items


def _extreme(plain: Any, symbolic: Any) -> Callable[[Any, Any], Any]:
    return lambda a, b: (symbolic if torch.SymInt in (type(a), type(b)) else plain)(a, b)


_PLAIN: dict[str, Callable[..., Any]] = {
    "+": _plus,
    "-": operator.sub,
    "*": _times,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _power,
    "neg": operator.neg,
    "[]": operator.getitem,
    "not": lambda value: flag(negated(truth(value))),
    ".type": lambda device: device.type,
    ".index": lambda device: device.index,
    "about": About,
    "abs": abs,
    "epsilon": lambda dtype: torch.finfo(dtype).eps,
    "exp": math.exp,
    "finite": lambda number: isinstance(number, torch.SymInt) or math.isfinite(number),
    "holds": _holds,
    "len": len,
    "log": math.log,
    "max": _extreme(max, torch.sym_max),
    "min": _extreme(min, torch.sym_min),
    "prod": math.prod,
    "promote": torch.promote_types,
    "range": _range,
    "same_padding": _same_padding,
    "sqrt": math.sqrt,
    "unpack": _unpack,
}

_ATTRIBUTES: dict[str, Callable[[torch.Tensor], Any]] = {
    ".shape": lambda tensor: list(map(simplest, tensor.shape)),
    ".ndim": lambda tensor: tensor.dim(),
    ".dtype": lambda tensor: tensor.dtype,
    ".device": lambda tensor: tensor.device,
}


def call(builder: Builder, name: str, args: list[Any]) -> Any:
    try:
        return _call(builder, name, args)
    except (ArithmeticError, TypeError, ValueError, LookupError, AttributeError, RuntimeError) as e:
        raise Declined("build", f"`{name}` fails here: {first_line(e)}") from e
    except NeedsGuard as error:
        raise Declined("size", f"`{name}` needs a size that is not known") from error


def _call(builder: Builder, name: str, args: list[Any]) -> Any:
    facts = builder.facts
    match name:
        case "is" | "is not":
            return (args[0] is None) == (name == "is")
        case "==" | "!=" | "in" | "not in":
            return flag(_COMPARISONS[name](facts.sizes, *args))
        case "fits":
            shape = () if args[0] is None else builder.tensor(args[0], "`fits`").shape
            return flag(facts.sizes.broadcasts(shape, args[1]))
        case "broadcast":
            return facts.sizes.broadcast(*args)
        case "is_frozen":
            return facts.constants.freeze and (args[0] is None or facts.constants.is_known(args[0]))
        case "below_diagonal" | "above_diagonal":
            return _triangles(builder, *args)[name == "above_diagonal"]
    if any(arg is None for arg in args):
        raise Absent(f"an argument of `{name}`")
    if name in _ATTRIBUTES:
        return _ATTRIBUTES[name](builder.tensor(args[0], f"`{name}`"))
    if name == "fold":
        return builder.fold(*args)
    if name == "as_matmul":
        return as_matmul(builder, *args)
    if any(isinstance(arg, Value) for arg in args):
        return builder.arithmetic(TENSOR_OPERATORS.get(name, name), *args)
    if name in _COMPARISONS:
        return flag(_COMPARISONS[name](facts.sizes, *args))
    result = _PLAIN[name](*args)
    if isinstance(result, torch.SymFloat | complex):
        raise ValueError("the result is not a plain real number")
    return simplest(result)


def _triangles(builder: Builder, value: Any, rows: Any, columns: Any) -> tuple[Any, Any]:
    """The one number on and below the diagonal of a constant, and the one above it.

    Both are None if either part holds several, or if the value is no constant.
    """
    facts = builder.facts
    if value is None or not (type(rows) is type(columns) is int):
        return None, None
    key = value, rows, columns
    if key not in facts.diagonals:
        tensor = facts.constants.read(value)
        found: tuple[Any, Any] = None, None
        if tensor is not None and tensor.numel() and rows and columns:
            first = tensor[(0,) * tensor.dim()]
            if (tensor == first).all():
                found = first.item(), first.item()
            elif tensor.shape[-2:] == (rows, columns):
                corner = tensor[(*(0,) * (tensor.dim() - 1), -1)]
                below = torch.ones(rows, columns, dtype=torch.bool, device=tensor.device).tril()
                if (tensor == torch.where(below, first, corner)).all():
                    found = first.item(), corner.item()
        elif tensor is None:
            builder.note_unread(value)
            return found
        facts.diagonals[key] = found
    return facts.diagonals[key]

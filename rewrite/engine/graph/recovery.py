"""Find the codes, scales and zeros of a matrix, from the steps that a program computes it by.

No format is known here. The steps are run, and beside each value goes its form as
`codes * scale + offset`, element by element. The groups are read off the last form, and the result
is compared with the matrix itself. So a step that is not of that form can only make this give up.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.compat.operators import short_name
from rewrite.kernels import codes as formats
from rewrite.ops import schemas, traits
from rewrite.runtime.program import Program, Step
from rewrite.values import leaves, mapped

aten = torch.ops.aten

MIN_GROUP = 8
MAX_CODES = 1 << 27
"""The steps take about 40 bytes for each."""
MAX_GROWTH = 2
"""Codes of 3, 5, 6 or 7 bits take the next power of two."""

BITWISE = re.compile("shift|bitwise|__(and|or|xor)__")
_ARITHMETIC = "add", "sub", "mul", "div"
_CASTS = "to", "_to_copy", "type_as", "copy"
_LOOKUPS = "index", "index_select", "gather", "embedding", "take"


class Form(NamedTuple):
    """`codes * scale + offset`. All three have one shape."""

    codes: Tensor
    scale: Tensor
    offset: Tensor

    def value(self) -> Tensor:
        return torch.addcmul(self.offset, self.codes.float(), self.scale)


@dataclass(frozen=True, eq=False)
class _Known:
    """A value that the steps have computed."""

    tensor: Tensor
    variety: int
    """At most how many of its elements are stored, and not repeats. Codes have the most."""
    form: Form | None = None
    """None for mere codes, and for what is not made of any."""

    def as_form(self) -> Form | None:
        if self.form or (self.tensor.is_floating_point() and self.tensor.itemsize > 1):
            return self.form
        plain = (self.tensor.new_full((), n, dtype=torch.float32) for n in (1, 0))
        return Form(*torch.broadcast_tensors(self.tensor, *plain))


def recovered(program: Program, *stored: Tensor) -> tuple[Tensor, ...]:
    """Of the matrix or stack that a program gives: [bits, group], codes, scales, zeros and order.

    The order is that of the matrix's columns among the codes. Zeros and order are empty if they
    change nothing. Everything is empty if there are no such codes.
    """
    steps = [Step(_step, (target, *args), kwargs) for target, args, kwargs, *_ in program.steps]
    given = (_Known(tensor.detach(), tensor.numel()) for tensor in stored)
    (matrix,) = Program(program.inputs, steps, program.outputs)(*given)
    form = matrix.form and Form(*(part.flatten(0, -2) for part in matrix.form))
    found = form and _in_groups(form, matrix.tensor.flatten(0, -2))
    room = MAX_GROWTH * sum(tensor.nbytes for tensor in stored)
    if not found or sum(tensor.nbytes for tensor in found) > room:
        return tuple(torch.empty(0, dtype=torch.int64) for _ in range(5))
    return tuple(t.unflatten(0, matrix.tensor.shape[:-1]) if t.dim() > 1 else t for t in found)


def _step(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if op is operator.getitem:
        return op(*args)
    read = args[1] if short_name(op) == "copy" else (args, kwargs)
    given = [leaf for leaf in leaves(read) if isinstance(leaf, _Known)]
    result = _call(op, args, kwargs, lambda known: known.tensor)
    if not given or schemas.name_of(op) in traits.IGNORES_VALUES:
        return _Known(result, 1)
    main, forms = max(given, key=lambda known: known.variety), None
    with contextlib.suppress(RuntimeError, IndexError, TypeError):
        forms = _forms(op, args, kwargs, main, result)
    variety = main.variety
    if isinstance(args[0], list) or short_name(op).endswith("_scatter"):
        variety = sum(known.variety for known in given)
    elif BITWISE.search(short_name(op)):  # a word may give many codes
        variety *= result.numel() // max(main.tensor.numel(), 1)
    pairs = itertools.zip_longest(leaves(result), forms or ())
    found = [_Known(x, min(variety, x.numel()), form) for x, form in pairs]
    return found[0] if isinstance(result, Tensor) else found


def _call(op: Any, args: Any, kwargs: Any, part: Callable[[_Known], Any]) -> Any:
    args, kwargs = mapped((args, kwargs), lambda x: part(x) if isinstance(x, _Known) else x)
    return op(*args, **kwargs)


def _forms(op: Any, args: Any, kwargs: Any, main: _Known, result: Any) -> list[Form] | None:
    name, results = short_name(op), leaves(result)
    if name in _CASTS or name in _ARITHMETIC:
        form = main.as_form() if name in _CASTS else _after(name, args, main)
        # `alpha` and `rounding_mode` make other arithmetic of it, and float8 other codes.
        is_plain = name in _CASTS or (len(args) == 2 and {*kwargs.values()} <= {1, None})
        if not (form and is_plain) or result.dtype in formats.FLOAT8:
            return None
        forms = [Form(*(part.expand(result.shape) for part in form))]
    elif main.form and (torch.Tag.pointwise not in op.tags or name == "clone"):
        if name in _LOOKUPS and main is not args[0]:
            return None
        data = leaves(args[0])
        op, like = aten.reshape.default if op in traits.STRICT_VIEWS else op, main.form
        parts = (leaves(_call(op, args, kwargs, partial(_part, like, data, at))) for at in range(3))
        forms = list(map(Form, *parts))
    else:
        return None
    # Integers may have wrapped around. They are then codes of their own.
    pairs = zip(forms, results, strict=True)
    is_right = all(x.is_floating_point() or torch.equal(f.value(), x.float()) for f, x in pairs)
    return forms if is_right else None


def _part(like: Form, data: Any, at: int, known: _Known) -> Tensor:
    """Other elements beside the codes are an offset. An index stays as it is."""
    if known.form or not (known.tensor.is_floating_point() or known in data):
        return known.form[at] if known.form else known.tensor
    return (known.tensor if at == 2 else torch.zeros_like(known.tensor)).to(like[at].dtype)


def _after(name: str, args: Any, main: _Known) -> Form | None:
    """For arithmetic between codes and something that many of them share."""
    form, is_first = main.as_form(), args[0] is main
    other = args[1] if is_first else args[0]
    if isinstance(other, _Known):
        form = form if other.variety * MIN_GROUP <= main.variety else None
        other = other.tensor.float()
    if not form or (name == "div" and not is_first):
        return None
    codes, scale, offset = form
    if name in ("mul", "div"):
        scale, offset = (getattr(torch, name)(part, other) for part in (scale, offset))
    elif name == "sub" and not is_first:
        scale, offset = -scale, other - offset
    else:
        offset = getattr(torch, name)(offset, other)
    return Form(*torch.broadcast_tensors(codes, scale, offset))


def _in_groups(form: Form, matrix: Tensor) -> tuple[Tensor, ...] | None:
    order = matrix.new_empty(0, dtype=torch.int64)
    if (group := _group_size(form)) < MIN_GROUP:  # perhaps the columns of a group lie apart
        sample = torch.cat([part[:: max(len(part) // 16, 1)] for part in form[1:]])
        kinds, counts = sample.unique(dim=1, return_inverse=True, return_counts=True)[1:]
        order = (kinds - counts[kinds] * len(counts)).argsort(stable=True)  # a short group last
        form, matrix = Form(*(part[:, order] for part in form)), matrix[:, order]
        if (group := _group_size(form)) < MIN_GROUP:
            return None
    codes, (scales, offsets) = form.codes, (part[:, ::group].double() for part in form[1:])

    def spread(table: Tensor) -> Tensor:
        return table.float().repeat_interleave(group, 1)[:, : matrix.shape[1]]

    if not codes.is_floating_point():
        least, greatest = map(int, codes.long().aminmax())
        codes, offsets = codes.long() - least, offsets + least * scales
    if (is_flat := (scales == 0) & (offsets != 0)).any():  # as 0 less a zero of -1
        codes = codes.float().masked_fill(spread(is_flat) > 0, 0).to(codes.dtype)
        scales = torch.where(is_flat, offsets, scales)
    zeros = (-offsets / scales).nan_to_num(0.0)
    zeros = torch.where((zeros - zeros.round()).abs() < 1e-4, zeros.round(), zeros)
    again, size = (codes.float() - spread(zeros)) * spread(scales), form.offset.abs()
    tolerance = 4 * torch.finfo(matrix.dtype).eps * (size + again.abs())
    if not ((again - matrix).abs() <= tolerance).all():
        return None
    bits = 8
    if not codes.is_floating_point():
        if not (bits := next((n for n in formats.BITS if greatest - least < 2**n), 0)):
            return None
        codes = formats.packed(codes.to(torch.uint8), bits)
    elif codes.dtype not in formats.FLOAT8:
        return None
    scales = _narrowest(scales, torch.float16, torch.bfloat16)
    zeros = _narrowest(zeros, torch.uint8, torch.int8, torch.float16) if zeros.any() else order[:0]
    return torch.tensor([bits, group]), codes.contiguous(), scales, zeros, order


def _group_size(form: Form) -> int:
    changes = (part[:, 1:] != part[:, :-1] for part in form[1:])
    starts = torch.logical_or(*changes).any(0).nonzero().flatten() + 1
    return math.gcd(*starts.tolist()) or form.codes.shape[1]


def _narrowest(table: Tensor, *dtypes: torch.dtype) -> Tensor:
    table = table.float().contiguous()
    return next((t for t in map(table.to, dtypes) if torch.equal(t.float(), table)), table)

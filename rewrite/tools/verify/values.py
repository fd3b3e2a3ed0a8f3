"""Other data for a program that has been rewritten: the values at which rules tend to break."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from rewrite.compiler.terms import Rule
from rewrite.tools.generate import cases
from rewrite.tools.generate.programs import Example, Input, confined, tiled
from rewrite.tools.verify.closeness import is_cast
from rewrite.values import tensors_in

MAX_BITS = 16
"""Of all the inputs together, for every value to be tried."""
_MAX_SINGLED_OUT = 4
_SCATTERED = 4096
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOATS = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32)
# Where an integer dtype ends, or a floating-point one stops holding every integer or half.
_POWERS = (4, 7, 8, 10, 11, 15, 16, 23, 24, 31, 32, 53, 63)
_WHOLE = sorted({*range(4), *(2**power + step for power in _POWERS for step in (-1, 0, 1))})
_FRACTIONS = (1e-4, 0.1, 0.5, 1.5, 2.5, 3.5, 10, 20, 50, 100, 1000)

Change = Callable[[Tensor], Tensor]


class Values:
    """Variations of the `data` on which a program agrees. Frozen inputs stay as they are.

    Any change in the order of operations moves an overflow. So for a rule that `rounds`, only one
    input at a time is extreme, and not up to the end of its dtype unless that can be blamed on the
    rule: where the match widens it, or is a function of one number.
    """

    def __init__(self, rule: Rule, program: Example, data: Sequence[Tensor], rounds: bool) -> None:
        self.program, self.data, self.rounds = program, data, rounds
        self.generator = torch.Generator().manual_seed(program.recipe.seed)
        self.has_non_finite = "finite" not in rule.assumptions
        free = [leaf for leaf in program.inputs if not (leaf.frozen or leaf.positive)]
        self.floats = [leaf for leaf in free if _dtype(leaf).is_floating_point]
        self.flags = [leaf for leaf in free if _dtype(leaf) == torch.bool]
        self.integers = [leaf for leaf in free if _is_integer(_dtype(leaf))]
        ends = [end for pair in program.recipe.ranges.values() for end in pair]
        self.numbers = (*cases.numbers(rule), *program.numbers, *filter(math.isfinite, ends))

    def probes(self) -> Iterator[list[Tensor]]:
        if self.program.recipe.values == "long":
            yield from self._long()
            return
        for leaves, changes in (
            (self.floats, self._together()),
            (self.integers, self._whole()),
            (self.flags, (torch.ones_like, torch.zeros_like)),
        ):
            yield from (self._changed(dict.fromkeys(leaves, c)) for c in changes if leaves)
        tame: dict[Input, Change] = dict.fromkeys(self.floats, _tame)
        for leaf in self.floats[:_MAX_SINGLED_OUT]:
            yield from (self._changed({**tame, leaf: change}) for change in self._alone(leaf))

    def _changed(self, changes: dict[Input, Change]) -> list[Tensor]:
        return [
            confined(leaf, self.program.recipe, torch.empty_like(x).copy_(changes[leaf](x)))
            if leaf in changes
            else x
            for leaf, x in zip(self.program.inputs, self.data, strict=True)
        ]

    def _long(self) -> Iterator[list[Tensor]]:
        """Sums that keep growing, the largest element last, and indices at the far end."""
        longest = max(size for x in self.data for size in x.shape or [1])

        def last(x: Tensor) -> Tensor:
            x = x.double().clone(memory_format=torch.contiguous_format)
            x.view(-1)[-1:] = 8
            return x

        yield self._changed(
            dict.fromkeys(self.floats + self.flags + self.integers, torch.ones_like)
        )
        yield self._changed(dict.fromkeys(self.floats, lambda x: x.double().abs() + 2))
        yield self._changed(dict.fromkeys(self.floats, last))
        if self.integers:
            yield self._changed(dict.fromkeys(self.integers, self._among([0, longest - 1])))
            yield self._changed(dict.fromkeys(self.integers, self._edges))

    def _together(self) -> Iterator[Change]:
        """Halves, one sign, each magnitude, and values that are nearly or exactly equal."""
        yield lambda x: (x.double() * 4).round() / 2
        yield from (lambda x: x.double().abs(), lambda x: -x.double().abs(), torch.zeros_like)
        is_narrow = any(x.dtype == torch.float16 for x in self.program.held)
        for scale in () if is_narrow else (1e-2, 1e-4, 1e-6, 1e-8, 10, 1e4):
            yield functools.partial(_scaled, scale)
        for centre, roundings in ((1, 100), (8 if is_narrow else 1000.3, 100), (0.7, 0)):
            yield functools.partial(_around, centre, roundings)

    def _alone(self, leaf: Input) -> Iterator[Change]:
        """Values whose squares overflow or underflow, the edges, and one that is not finite."""
        info = torch.finfo(torch.float32 if _dtype(leaf) == torch.float64 else _dtype(leaf))
        low, high = math.sqrt(info.tiny) / 16, math.sqrt(info.max) * 2
        yield from (functools.partial(_scaled, scale) for scale in (low, high))
        edges = _edges(_dtype(leaf), self.numbers)
        if self.rounds and not self._is_widened:
            edges = _between(edges, low, high)
        yield self._among(edges)
        for number in dict.fromkeys(n for n in self.numbers[:8] if low < abs(n) < high):
            yield functools.partial(_around, number, 1)
        for special in (
            (math.nan, math.inf, -math.inf) if self.has_non_finite and not leaf.finite else ()
        ):
            yield functools.partial(self._with_one, special)

    @property
    def _is_widened(self) -> bool:
        """Whether the inputs are float16, and all arithmetic on them has a wider range."""
        calls = (call for call in self.program.calls if not is_cast(call.target))
        results = tensors_in([call.meta["val"] for call in calls])
        is_half = all(_dtype(leaf) == torch.float16 for leaf in self.floats)
        return is_half and all(y.dtype != torch.float16 for y in results)

    def _whole(self) -> Iterator[Change]:
        """Indices that are in range, negative or repeated; and then the whole of the dtype."""
        for size in sorted({size for x in self.program.held for size in x.shape if size})[:4]:
            yield from map(self._among, (range(size), range(-size, size), [size - 1], [-1]))
        yield from (self._edges, self._edges, lambda x: self._scattered(x.dtype, x.shape))
        yield lambda x: torch.full_like(x, torch.iinfo(x.dtype).max)
        yield lambda x: torch.full_like(x, torch.iinfo(x.dtype).min)

    def _among(self, values: Sequence[int] | Tensor) -> Change:
        items = torch.as_tensor(values)
        return lambda x: tiled(items[torch.randint(len(items), x.shape, generator=self.generator)])

    def _edges(self, x: Tensor) -> Tensor:
        return self._among(_edges(x.dtype, self.numbers))(x)

    def _with_one(self, special: float, x: Tensor) -> Tensor:
        place = torch.randint(x.numel() or 1, (), generator=self.generator)
        return x.double().where(torch.arange(x.numel()).reshape(x.shape) != place, special)

    def _scattered(self, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        """Values of every magnitude that the dtype has."""
        bits = torch.randint(-(2**63), 2**63 - 1, shape, generator=self.generator)
        if _is_integer(dtype):
            return (bits >> torch.randint(64, shape, generator=self.generator)).to(dtype)
        return bits > 0 if dtype == torch.bool else bits.to(_BITS[dtype.itemsize]).view(dtype)

    @property
    def can_sweep(self) -> bool:
        """Whether the program is a function of single elements, each of which can be chosen."""
        free = len(self.floats + self.flags + self.integers)
        shapes = {x.shape for x in self.data}
        return self.program.is_elementwise and free == len(self.data) and len(shapes) == 1

    @property
    def is_exhaustive(self) -> bool:
        return sum(1 if x.dtype == torch.bool else 8 * x.itemsize for x in self.data) <= MAX_BITS

    def sweep(self) -> Iterator[list[Tensor]]:
        """Every combination of values if there are few enough, and else that of the edges."""
        dtypes = [x.dtype for x in self.data]
        if self.is_exhaustive:
            columns = _product(list(map(_every_value, dtypes)))
        else:
            edges = [self._fair(_edges(dtype, self.numbers)) for dtype in dtypes]
            if math.prod(map(len, edges)) > 2**MAX_BITS:
                picks = torch.randint(2**31, (len(edges), 2**MAX_BITS), generator=self.generator)
                columns = [x[at % len(x)] for x, at in zip(edges, picks, strict=True)]
            else:
                columns = _product(edges)
            for at, dtype in enumerate(dtypes):
                more = self._fair(self._scattered(dtype, [16 * _SCATTERED]))
                columns[at] = torch.cat([columns[at], more[torch.arange(_SCATTERED) % len(more)]])
        count, shape = len(columns[0]), self.data[0].shape
        for start in range(0, count, shape.numel()):
            places = (torch.arange(shape.numel()).reshape(shape) + start) % count
            pairs = zip(self.program.inputs, columns, strict=True)
            yield [confined(leaf, self.program.recipe, column[places]) for leaf, column in pairs]

    def _fair(self, values: Tensor) -> Tensor:
        if not (self.rounds and values.is_floating_point()):
            return values
        if len(self.floats) > 1 and not self._is_widened:
            high = 16 if any(x.dtype == torch.float16 for x in self.program.held) else 1e5
            return _between(values, 1 / high, high)
        return _between(values, 1e-45, torch.finfo(torch.float32).max)


@functools.lru_cache(maxsize=256)
def _edges(dtype: torch.dtype, numbers: tuple[float, ...]) -> Tensor:
    """The ends of each dtype, halves, the rule's own numbers, and the neighbours of all these."""
    if dtype == torch.bool:
        return _every_value(dtype)
    if _is_integer(dtype):
        near = {*_WHOLE, *(int(n) + step for n in numbers for step in (-1, 0, 1))}
        info = torch.iinfo(dtype)
        fitting = sorted(n for n in near | {-n for n in near} if info.min <= n <= info.max)
        return torch.tensor(fitting, dtype=dtype)
    infos = [torch.finfo(other) for other in (*_FLOATS, dtype)]
    ends = [end for i in infos for end in (i.max, i.tiny, i.tiny * i.eps, 1 + i.eps / 2)]
    marks = torch.tensor([0.5, 1, *map(float, numbers)], dtype=torch.float64)
    step = torch.finfo(dtype).eps
    points = torch.tensor([*map(float, _WHOLE), *_FRACTIONS, *ends], dtype=torch.float64)
    points = torch.cat([points, *(marks * f for f in (1, 1 - step / 2, 1 - step, 1 + step, 2))])
    points = points.abs().to(dtype).double().nan_to_num(0, 0).unique()
    return torch.cat([points, -points]).to(dtype)


def _every_value(dtype: torch.dtype) -> Tensor:
    if dtype == torch.bool:
        return torch.tensor([False, True])
    return torch.arange(256**dtype.itemsize).to(_BITS[dtype.itemsize]).view(dtype)


def _product(columns: list[Tensor]) -> list[Tensor]:
    places = torch.meshgrid([torch.arange(len(column)) for column in columns], indexing="ij")
    return [column[at.flatten()] for column, at in zip(columns, places, strict=True)]


def _between(values: Tensor, low: float, high: float) -> Tensor:
    size = values.double().abs()
    return values[(size == 0) | ((size >= low) & (size <= high))]


def _tame(x: Tensor) -> Tensor:
    return x.double().abs().clamp(0.5, 2).copysign(x.double())


def _scaled(scale: float, x: Tensor) -> Tensor:
    return x.double() * scale


def _around(centre: float, roundings: int, x: Tensor) -> Tensor:
    step = min(roundings * torch.finfo(x.dtype).eps, 0.05)
    return centre * (1 + x.double() * step)


def _dtype(leaf: Input) -> torch.dtype:
    return leaf.meta["val"].dtype


def _is_integer(dtype: torch.dtype) -> bool:
    return dtype in (torch.uint8, *_BITS.values())

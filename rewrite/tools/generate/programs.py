"""A generated program: its inputs, how to run it, and its text."""

from __future__ import annotations

import keyword
import math
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from rewrite.compat.operators import OpOverload, short_name
from rewrite.compiler.terms import post_order
from rewrite.ops import effects, schemas, traits
from rewrite.tools.generate import cases, safe_call
from rewrite.tools.generate.choices import Stuck
from rewrite.tools.generate.recipes import Recipe
from rewrite.values import AFTER, Built, Value, leaves, mapped, tensors_in

# Names that a script about a program has other uses for.
_RESERVED = ("aten", "inf", "nan", "rewrite", "self", "torch")
_ALSO_ELEMENTWISE = re.compile(
    r"floor_divide|(zeros|ones|full)_like|scalar_tensor|log_sigmoid|isfinite|isclose"
    r"|__([lr]shift|and|x?or)__|(de)?quantize_per_tensor"
)
aten = torch.ops.aten
_FINDERS = (aten.nonzero.default, aten.nonzero_numpy.default, aten.where.default)
PERIOD = 251
"""Long data repeats after this many elements, so that a script can hold it."""


@dataclass(eq=False, repr=False)
class Input(Built):
    frozen: bool = False
    positive: bool = False
    finite: bool = False
    triangular: bool = False
    private: bool = False
    """The program works on a copy, which a rule may leave with any contents."""
    data: Tensor | None = None
    """The author's own."""

    @staticmethod
    def of(name: str, shape: list[int], dtype: torch.dtype, frozen: bool = False) -> Input:
        try:
            torch.ones(1, dtype=torch.float64).to(dtype)  # as `Example.tensors` will
        except RuntimeError:
            raise Stuck(f"PyTorch cannot make test data of {dtype}") from None
        return Input(name, (), {}, {"val": torch.ones(shape, dtype=dtype)}, "placeholder", frozen)


def type_text(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def inputs_of(values: Iterable[Any], by_value: bool = False) -> list[Input]:
    """The inputs behind values; with `by_value`, not those that only lend their shape."""

    def arguments(value: Value) -> Sequence[Value]:
        op = value.target
        lends = isinstance(op, OpOverload) and schemas.name_of(op) in traits.IGNORES_VALUES
        return value.all_input_nodes[by_value and lends :]

    return [value for value in post_order(values, arguments) if isinstance(value, Input)]


def has_size_from_data(value: Value) -> bool:
    """Whether it may have another shape than on the stand-ins that the generator has."""
    behind = post_order([value], operator.attrgetter("all_input_nodes"))
    return any(call.target in _FINDERS for call in behind)


@dataclass(frozen=True)
class Example:
    outputs: tuple[Built, ...]
    recipe: Recipe
    statements: tuple[Built, ...] = ()
    order: tuple[Value, ...] = ()
    """Where there are statements, the steps as they are written."""
    has_readers: bool = False
    origin: Any = None
    """The choices that have made it."""

    @cached_property
    def inputs(self) -> list[Input]:
        return inputs_of([*self.statements, *self.outputs])

    @cached_property
    def calls(self) -> list[Built]:
        parts = operator.attrgetter("all_input_nodes")
        needed = dict.fromkeys(post_order([*self.statements, *self.outputs], parts))
        order: Iterator[Any] = post_order([*(v for v in self.order if v in needed), *needed], parts)
        return [value for value in order if not isinstance(value, Input)]

    @cached_property
    def names(self) -> dict[Built, str]:
        names: dict[Built, str] = {}
        wishes = [str(leaf.target) for leaf in self.inputs]
        wishes += [f"t{at}" for at in range(len(self.calls))]
        for value, name in zip([*self.inputs, *self.calls], wishes, strict=True):
            name = name.lstrip("_") or "t"
            while name in (*_RESERVED, *names.values()) or keyword.iskeyword(name):
                name += "_"
            names[value] = name
        return names

    @cached_property
    def held(self) -> list[Tensor]:
        """A stand-in for each input and each result of a call."""
        return list(tensors_in([value.meta["val"] for value in (*self.inputs, *self.calls)]))

    @cached_property
    def numbers(self) -> tuple[float, ...]:
        return cases.finite_numbers(leaves([(call.args, call.kwargs) for call in self.calls]))

    @cached_property
    def is_elementwise(self) -> bool:
        ops = [call.target for call in self.calls]
        return all(isinstance(op, OpOverload) and _is_elementwise(op) for op in ops)

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self.results(self.values(tensors))

    def results(self, values: dict[Any, Any]) -> list[Tensor]:
        return [values[value] for value in (*self.outputs, *self.written)]

    def values(
        self, tensors: Sequence[Tensor], adjust: Callable[[Any, Any, Built], Any] | None = None
    ) -> dict[Any, Any]:
        """What each call gives. `adjust(value, argument, call)` may change any argument."""
        pairs = zip(self.inputs, tensors, strict=True)
        held: dict[Any, Any] = {leaf: x.clone() if leaf.private else x for leaf, x in pairs}

        def read(call: Built, leaf: Any) -> Any:
            if isinstance(leaf, Built) and self.statements and leaf in effects.written_by(call):
                return held[leaf]
            value = held[leaf] if isinstance(leaf, Built) else leaf
            return adjust(value, leaf, call) if adjust else value

        for call in self.calls:
            if call.op == AFTER:
                held[call] = held[call.args[0]]
                continue
            args, kwargs = mapped((call.args, call.kwargs), partial(read, call))
            held[call] = safe_call.call(call.target, args, kwargs)
        return held

    @cached_property
    def written(self) -> list[Input]:
        """The inputs whose new contents the caller sees. They count as further results."""
        targets: list[Value] = [x for call in self.statements for x in effects.written_by(call)]
        reached = set(post_order(targets, _viewed))
        return [leaf for leaf in self.inputs if leaf in reached and not leaf.private]

    def with_calls_for(self, computed: Mapping[Built, Built]) -> Example:
        """The same, with a computed value in place of some of the inputs."""
        if not computed:
            return self
        new: dict[Any, Any] = dict(computed)

        def renewed(nested: Any) -> Any:
            return mapped(nested, lambda x: new.get(x, x) if isinstance(x, Built) else x)

        for call in self.calls:
            new[call] = replace(call, args=renewed(call.args), kwargs=renewed(call.kwargs))
        outputs, statements, order = map(renewed, (self.outputs, self.statements, self.order))
        return replace(self, outputs=outputs, statements=statements, order=order)

    def with_readers(self) -> Example:
        """The same, with a pointwise call between each result and the caller."""

        def read(y: Built) -> Built:
            flags = Built(torch.ops.aten.eq.Tensor, (y, y), {}, {"val": y.meta["val"] != 0})
            return Built(torch.ops.aten.where.self, (flags, y, y), {}, dict(y.meta))

        return replace(self, outputs=tuple(map(read, self.outputs)), has_readers=True)

    @property
    def draws(self) -> bool:
        return any(effects.waiver_for(call) == "random" for call in self.calls)

    def lines(self) -> list[str]:
        """The program as the body of a Python function."""
        lines = [f"{self.names[x]} = {self.names[x]}.clone()" for x in self.inputs if x.private]
        for call in self.calls:
            args = [self._text(arg) for arg in call.args]
            args += [f"{name}={self._text(arg)}" for name, arg in call.kwargs.items()]
            if call.op == AFTER:
                text = args[0]
            elif call.target is operator.getitem:
                text = f"{args[0]}[{args[1]}]"
            else:
                prefix = "" if call.target.namespace == "aten" else "torch.ops."
                text = f"{prefix}{call.target}({', '.join(args)})"
            lines.append(f"{self.names[call]} = {text}")
        results = (self.names[value] for value in (*self.outputs, *self.written))
        return [*lines, f"return {', '.join(results)}"]

    def _text(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        return self.names[value] if isinstance(value, Built) else repr(value)

    def signature(self) -> str:
        return ", ".join(f"{self.names[i]}: {type_text(i.meta['val'])}" for i in self.inputs)

    def identity(self) -> Hashable:
        """Equal for two programs only if they are the same test."""
        recipe = self.recipe
        inputs = [(type_text(i.meta["val"]), i.frozen, id(i.data)) for i in self.inputs]
        return *self.lines(), *inputs, *recipe.layouts[: len(inputs)], recipe.values, recipe.seed

    def tensors(self, positive: bool = False) -> list[Tensor]:
        """Data for the inputs. With `positive`, data that roots, logarithms and indices take."""
        recipe = self.recipe
        generator = torch.Generator().manual_seed(recipe.seed)
        # One input holds the non-finite values, or else nearly every result would be NaN.
        free = [leaf for leaf in self.inputs if not (leaf.frozen or leaf.finite)]
        odd = free[recipe.seed % len(free)] if free else None
        tensors = []
        for at, leaf in enumerate(self.inputs):
            kind = "signed" if recipe.values == "non-finite" and leaf is not odd else recipe.values
            data = _data(leaf, kind, positive or leaf.positive, generator)
            data = confined(leaf, recipe, tiled(data) if kind == "long" else data)
            data = _laid_out(data, recipe.layouts[at % len(recipe.layouts)])
            tensors.append(data if leaf.data is None else leaf.data)
        return tensors


def tiled(data: Tensor) -> Tensor:
    return data.flatten()[torch.arange(data.numel()) % PERIOD].reshape(data.shape)


def confined(leaf: Input, recipe: Recipe, data: Tensor) -> Tensor:
    """The data, with each value outside the input's range moved to some place inside it."""
    if (ends := recipe.ranges.get(leaf.target)) is None or data.is_complex():
        return data
    low, high = ends
    info = torch.finfo if data.is_floating_point() else torch.iinfo
    limits: Any = info(torch.uint8 if data.dtype == torch.bool else data.dtype)
    first, last = max(low, limits.min), min(high, limits.max)
    wide = data.double()
    share = tiled(torch.rand(data.shape, generator=torch.Generator().manual_seed(recipe.seed)))
    anywhere = first * (1 - share.double()) + last * share.double()
    mirrored = first + wide.abs() if high == math.inf else last - wide.abs()
    # Rounding to the dtype may leave the range again.
    for other in (mirrored if math.inf in (-low, high) else anywhere, first, last, first + 1, last):
        if (inside := (data.double() >= low) & (data.double() <= high)).all():
            return data
        data = data.where(inside, torch.as_tensor(other, dtype=torch.float64).to(data.dtype))
    raise Stuck(f"{data.dtype} has no value in the range of `{leaf.target}`")


def _is_elementwise(op: OpOverload) -> bool:
    return traits.is_elementwise(op) or bool(_ALSO_ELEMENTWISE.fullmatch(short_name(op)))


def _viewed(value: Value) -> Sequence[Value]:
    op = value.target
    is_view = isinstance(op, OpOverload) and traits.viewed_arguments(op)
    shares_storage = is_view or value.op == AFTER or op is operator.getitem
    return value.all_input_nodes[:1] if shares_storage else []


def _data(leaf: Input, kind: str, positive: bool, generator: torch.Generator) -> Tensor:
    shape, dtype = leaf.meta["val"].shape, leaf.meta["val"].dtype
    data = torch.randn(shape, generator=generator, dtype=torch.float64)
    chance = torch.rand(shape, generator=generator)
    if leaf.triangular and len(shape) < 2 and not positive and chance.numel():
        return data.new_full(shape, int(chance.flatten()[0] > 0.7)).to(dtype)
    if leaf.triangular and len(shape) >= 2 and not positive and chance.numel():
        below = torch.ones(shape, dtype=torch.bool).tril()
        if chance.flatten()[0] < 0.5:
            return below if dtype == torch.bool else torch.where(below, 0, -3).to(dtype)
    if dtype == torch.bool:
        return chance < 0.6
    if not (dtype.is_floating_point or dtype.is_complex):
        return (chance * 2 if positive else data * 4).to(dtype)
    if positive:
        return (data.abs() + 0.25).to(dtype)
    if kind == "whole":
        data = data.round()
    elif kind in ("large", "small"):
        # Far enough to overflow an exponential or to meet an epsilon, but not a product of a few.
        narrow = dtype == torch.float16
        data *= (3 if narrow else 100) if kind == "large" else (0.1 if narrow else 1e-3)
    elif kind == "non-finite" and data.numel():
        specials = torch.tensor([math.nan, math.inf, -math.inf], dtype=torch.float64)
        which = torch.randint(3, shape, generator=generator)
        data = torch.where(chance <= chance.min().clamp(min=0.1), specials[which], data)
    return data.to(dtype)


def _laid_out(data: Tensor, layout: str) -> Tensor:
    if layout == "transposed" and data.dim() >= 2:
        return data.mT.contiguous().mT
    if layout == "strided":
        strides = [2 * stride for stride in data.stride()]
        return torch.empty_strided(data.shape, strides, dtype=data.dtype).copy_(data)
    return data

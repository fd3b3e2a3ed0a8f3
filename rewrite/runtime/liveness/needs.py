"""Which elements of each value a program needs. One pass finds that, from the last step back."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from rewrite.compat.operators import OpOverload
from rewrite.ops import axes, schemas, traits
from rewrite.replacements.operators.attention import Attention
from rewrite.runtime.liveness.digits import Digits, moved, whole
from rewrite.runtime.liveness.sources import Keys, Nonzero, Source, Taken
from rewrite.runtime.program import Program, Slot, Step, slots_in
from rewrite.values import leaves, mapped

MAX_TERMS = 8
"""Masks and selections that one value is needed for. With more, all of it is computed."""

ATTENTION = "rewrite.attention"
_LISTS = traits.SPLITS | {
    "rewrite.add_rms_norm",
    "rewrite.add_layer_norm",
    "aten.native_layer_norm",
}
_CUTS = traits.SLICES | traits.SPLITS
_KEEPS_VALUES = traits.CASTS | traits.EXPANDS | {"aten.clone", "aten.contiguous"}
_KEEPS_ORDER = traits.RESHAPES | {"rewrite.autocast"}


class Term(NamedTuple):
    """The elements for which a source's mask is true."""

    source: Source
    digits: Digits


class Everything(NamedTuple):
    """`reader` is a step that reads all of a value. None stands for the program's caller."""

    reader: Step | None


Terms = frozenset[Term]
Need = Terms | Everything


class Needs:
    """A need passes only through steps that give finite results for finite operands.

    A list of results has the type of the tensor that it is taken from.
    """

    def __init__(self, program: Program) -> None:
        self.steps, self.types = dict(enumerate(program.steps, program.inputs)), [*program.types]
        self._computed = set[int]()  # by way of a layer, unlike any mask
        for slot, step in self.steps.items():
            name = name_of(step)
            is_alike = name in _LISTS or name == "aten.contiguous"
            self.types.append(self.types[step.args[0]] if is_alike else step.type)
            is_layer = traits.is_fused(step.target) or name in traits.WEIGHTED
            if is_layer or not self._computed.isdisjoint(step.reads()):
                self._computed.add(slot)
        self.of: dict[int, Need] = dict.fromkeys(slots_in(program.outputs), Everything(None))
        self.keys: dict[int, Keys] = {}
        """By the slot of each attention whose masks hide keys."""
        self.passed: dict[int, list[Slot]] = {}
        """The steps that pass a partial need on, with their operands but for weights and masks."""
        for slot, step in reversed(self.steps.items()):
            if slot in self._computed and name_of(step) not in traits.METADATA_READS:
                need = self.of.setdefault(slot, Everything(step))
                for operand, part in self._of_operands(slot, step, need):
                    self.of[operand] = _union(self.of.get(operand, part), part, step)

    def shape(self, slot: int) -> Any:
        return self.types[slot][1]

    def of_rows(self, slot: int) -> Terms | None:
        """The need of a value as that of a flag for each row. None if it is for every row."""
        shape, need = self.shape(slot), self.of[slot]
        return _moved(need, shape, (*shape[:-1], 1), _same(len(shape), but=-1))

    def _of_operands(self, slot: int, step: Step, need: Need) -> Iterator[tuple[Slot, Need]]:
        own, parts = Everything(step), dict[int, Any]()
        call = self.steps.get(step.args[0], step) if step.target is operator.getitem else step
        given = step.args
        if isinstance(call.target, OpOverload):
            args = schemas.by_name(call.target, call.args, call.kwargs)
            given = args if call is step else given
        tensors = [operand for operand in slots_in(given) if self.types[operand]]
        if step.target in traits.READS_METADATA_OF_OTHER:
            del tensors[1:]
        if self.types[slot] and tensors and isinstance(call.target, OpOverload):
            if call is step:
                parts.update(self._from_sources(slot, step, args, tensors))
            if self._keeps_finite(slot, name_of(call), args):
                if not isinstance(need, Everything):
                    parts |= self._from_result(slot, call, args, tensors)
                elif not self._merges_rows(slot, name_of(call), tensors):
                    own = need
        yield from ((operand, parts.get(at) or own) for at, operand in enumerate(tensors))
        yield from ((operand, own) for operand in step.reads() if not self.types[operand])

    def _merges_rows(self, slot: int, name: str, tensors: list[Slot]) -> bool:
        """Whether the step itself is the reason that every row of an operand is read."""
        if name in _KEEPS_ORDER | traits.PERMUTES | traits.EXPANDS:
            return False
        rows = math.prod(self.shape(slot)[:-1])
        return any(math.prod(self.shape(x)[:-1]) != rows for x in self._computed & {*tensors})

    def _from_result(self, slot: int, call: Step, args: Any, tensors: list[Slot]) -> dict[int, Any]:
        """What the needed part of a result takes of its operands. It may be an item of `call`."""
        name, need, shape = name_of(call), self.of[slot], self.shape(slot)
        is_item, first = call is not self.steps[slot], self.shape(tensors[0])
        parts: dict[int, Any] = {}
        if is_item and name in traits.ROW_NORMS:
            parts[0] = _moved(need, shape, first, _same(len(shape)))
        elif name in _KEEPS_ORDER or (shape == first and name in _CUTS):
            parts[0] = need
        elif name == ATTENTION:  # a causal flag ties a query to its place, and to no other query
            parts[0] = _moved(need, shape, first, _same(len(shape), but=-1))
        elif found := self._map(call, args):
            for at, operand in enumerate(tensors[: len(found.operands)]):
                parts[at] = _moved(need, shape, self.shape(operand), found.carried(at))
        others = self.keys[slot].reads() if slot in self.keys else []
        if name in traits.WEIGHTED or name in traits.ROW_NORMS:
            others = [
                x for at, x in enumerate(tensors) if not (parts.get(at) or x in self._computed)
            ]
        self.passed[slot] = [operand for operand in tensors if operand not in others]
        return {at: part for at, part in parts.items() if part}

    def _from_sources(
        self, slot: int, step: Step, args: Any, tensors: list[Slot]
    ) -> Iterator[tuple[int, Terms | None]]:
        """The operands of which a step reads only a part, whatever is needed of its result."""
        name, shapes = name_of(step), list(map(self.shape, tensors))
        computed = [at for at, operand in enumerate(tensors) if operand in self._computed]

        def part(at: int, source: Source, places: dict[int, int]) -> tuple[int, Terms | None]:
            own = frozenset([Term(source, whole(source.shape))])
            return at, _moved(own, source.shape, shapes[at], places)

        if name == ATTENTION and (keys := self._keys(Attention(**args), shapes)):
            self.keys[slot] = keys
            places = _same(len(keys.shape), but=-2) | {-1: -2}
            yield from (part(at, keys, places) for at in (1, 2))
        elif name in traits.SELECTIONS and (shape := self._taken(slot, name, args, shapes[0])):
            rest = Step(step.target, step.args[1:], step.kwargs)
            yield part(0, Taken(shape, shapes[0], rest), _same(len(shape)))
        elif name == "aten.masked_fill" and 1 not in computed:
            yield part(0, Nonzero(shapes[1], tensors[1], False, True), _same(len(shapes[1])))
        elif name == "aten.where" and 0 not in computed:
            for at in computed:
                is_other = at == 2 or type(args["self"]) is not Slot
                source = Nonzero(shapes[0], tensors[0], False, is_other)
                yield part(at, source, _same(len(shapes[0])))
        elif name in traits.BILINEAR and len(tensors) == 2 and len(computed) == 1:
            (at,), found = computed, self._map(step, args)
            places, masks = found.shared(1 - at, at) if found else {}, {}
            for factor in self._factors(tensors[1 - at]):
                dtype, shape = self.types[factor]
                varying = {axis for axis, size in enumerate(shape, -len(shape)) if size != 1}
                # A weight varies along the features, or along an axis that the other operand lacks.
                if varying <= {a for a in places if places[a] != -1 or not dtype.is_floating_point}:
                    masks[factor] = len(varying)
            if masks:
                mask = max(masks, key=masks.__getitem__)
                yield part(at, Nonzero(self.shape(mask), mask, True), places)

    def _keys(self, call: Attention, shapes: list[Any]) -> Keys | None:
        masks: list[Any] = [mask for mask in (call.bias, call.keep) if mask is not None]
        has_others = any(x is not None for x in call.extras) or call.causal_bias > 0
        if has_others or not masks or not self._computed.isdisjoint(masks):
            return None
        sizes = ((1,) * len(shapes[0]) + self.shape(mask) for mask in masks)
        columns = list(zip(*(own[-len(shapes[0]) :] for own in sizes), strict=True))
        shape = tuple(next((n for n in column if n != 1), 1) for column in columns)
        dtype = self.types[call.q if call.bias is None else call.bias][0]
        return Keys.of(call, dtype, shape, (shapes[0][-2], shapes[1][-2]))

    def _taken(self, slot: int, name: str, args: Any, shape: Any) -> Any:
        """The shape of a mask of what a selection takes. None if it may take most elements."""
        if name == "aten.index":
            along = {at: self.types[x] for at, x in enumerate(args["indices"]) if x is not None}
            if not all(kind and kind[0] in (torch.int32, torch.int64) for kind in along.values()):
                return None
        elif args["dim"] is None:
            return None
        else:
            along = {(axis := args["dim"] % max(len(shape), 1)): None}
            if name in ("aten.gather", "aten.take_along_dim"):
                along |= dict.fromkeys(range(len(shape) - 1))
        if name in ("aten.slice", "aten.narrow"):
            count, size = self.shape(slot)[axis], shape[axis]
            if type(count) is not int or (type(size) is int and 2 * count > size):
                return None
        return tuple(size if at in along else 1 for at, size in enumerate(shape))

    def _unwrapped(self, slot: Slot) -> Slot:
        """The tensor before any casts, copies and expands."""
        while slot in self.steps and name_of(step := self.steps[slot]) in _KEEPS_VALUES:
            slot = step.args[0]
        return slot

    def _factors(self, slot: Slot) -> list[Slot]:
        """Where one of these tensors is zero, this one is zero too, or is NaN."""
        step = self.steps.get(slot := self._unwrapped(slot))
        parts = step.reads() if step and name_of(step) == "aten.mul" else ()
        return [slot, *(self._unwrapped(x) for x in parts if self.types[x])]

    def _least(self, value: Any) -> float:
        """A lower bound of a finite tensor, from the step that gives it."""
        step = self.steps.get(value) if type(value) is Slot else None
        if not (step and isinstance(step.target, OpOverload)):
            return -math.inf
        name, args = name_of(step), schemas.by_name(step.target, step.args, step.kwargs)
        if name in traits.EXPANDS:
            return self._least(args["self"])
        if name in ("aten.clamp", "aten.clamp_min") and args.get("max") is None:
            return args["min"] if type(args["min"]) in (int, float) else -math.inf
        is_last = args.get("factor") is args.get("residual") is None and not args.get("gated")
        is_relu = name == "aten.relu" or (args.get("activation") == "relu" and is_last)
        return 0 if is_relu else -math.inf

    def _map(self, step: Step, args: Any) -> axes.AxesMap | None:
        def stand_in(leaf: Any) -> Any:
            is_tensor = type(leaf) is Slot and self.types[leaf]
            return _of_rank(len(self.shape(leaf))) if is_tensor else leaf

        return axes.map_of(step.target, mapped(args, stand_in))  # type: ignore[arg-type]

    def _keeps_finite(self, slot: int, name: str, args: Any) -> bool:
        if name == ATTENTION:
            call = Attention(**args)
            return slot in self.keys or call.keep is None or math.isfinite(call.options.fill)
        numbers = [n for n in leaves(args) if type(n) is float]
        if not (self.types[slot][0].is_floating_point and all(map(math.isfinite, numbers))):
            return False
        if name == "aten.log1p":
            return self._least(args["self"]) >= 0
        if name == "aten.div" and type(args["other"]) is Slot:
            return self._least(args["other"]) >= torch.finfo(self.types[slot][0]).max ** -0.5
        if name in ("aten.div", "aten.pow"):
            n = args.get("other", args.get("exponent"))
            return type(n) in (int, float) and (n != 0 if name == "aten.div" else n in (1, 2, 3))
        if name in traits.ROW_NORMS:
            return args["eps"] is None or (type(args["eps"]) is float and args["eps"] > 0)
        return name in traits.KEEPS_FINITE


def name_of(step: Step) -> str:
    return schemas.name_of(step.target) if isinstance(step.target, OpOverload) else ""


def _same(rank: int, but: int = 0) -> dict[int, int]:
    return {axis: axis for axis in range(-rank, 0) if axis != but}


def _moved(need: Need, shape: Any, other: Any, places: dict[int, int]) -> Terms | None:
    """None if that is all of the other tensor."""
    if isinstance(need, Everything):
        return None
    terms = frozenset(Term(source, moved(own, shape, other, places)) for source, own in need)
    return terms if all(term.digits for term in terms) else None


def _union(first: Need, second: Need, reader: Step) -> Need:
    if isinstance(first, Everything):
        return first
    if isinstance(second, Everything):
        return second
    return both if len(both := first | second) <= MAX_TERMS else Everything(reader)


@cache
def _of_rank(rank: int) -> torch.Tensor:
    return torch.empty((1,) * rank, device="meta")

"""Likely shapes, dtypes and arguments, from types and operator schemas. The plainest is first."""

from __future__ import annotations

import enum
import itertools
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from rewrite.ops.schemas import Parameter
from rewrite.tools.generate.choices import Choices, Stuck
from rewrite.tools.generate.recipes import FLOATS


class Open(enum.Enum):
    """A place in a shape that is not settled yet."""

    NAMED = "a size with a name"
    ANY = "_"
    MANY = "..."


Template = list[int | Open]

# Arguments that have the shape of their call's result.
AS_THE_RESULT = {
    *(f"{name}.self" for name in ("scatter", "scatter_add", "index_add", "index_copy")),
    *(f"{name}_like.self" for name in ("zeros", "ones", "empty", "full")),
}
_FILTERS = ("conv1d.weight", "conv2d.weight", "conv3d.weight", "convolution.weight")
_CONVOLUTION_RANKS = {f"conv{kind}{n}d": n + 2 for kind in ("", "_transpose") for n in (1, 2, 3)}
_PRODUCTS = ("matmul.", "mm.", "bmm.", "addmm.mat", "baddbmm.batch", "einsum.")
_EQUATIONS = ("...ij,...jk->...ik", "aij,ajk->iak", "abij,abjk->aibk", "...ij,...kj->...ik")
_PADS = ([1, 1], [1, 1, 2, 2], [0, 1], [2, 2, 0, 0], [2, 1, 0, 1], [1, 1, 0, 0, 2, 2], [-1, -1])
_STRINGS: dict[str, tuple[str, ...]] = {
    "equation": _EQUATIONS,
    "approximate": ("none", "tanh"),
    "padding": ("valid", "same"),
    "rounding_mode": ("floor", "trunc"),
}
# The arguments of the operators for quantised tensors, few of whose values are valid.
_CODES: dict[str, Sequence[Any]] = {
    **dict.fromkeys(("low", "qmin", "quant_min"), (-128, -127, -8)),
    **dict.fromkeys(("high", "qmax", "quant_max"), (127, 7)),
    **dict(bits=(8, 4), group=(0, 4), eps=(1e-3, 0.5), dtype=(torch.int8,)),
}


def spread(template: Template, rank: int) -> Template | None:
    """A template with one item for each axis, if it can have that rank."""
    fixed = [item for item in template if item is not Open.MANY]
    if len(fixed) > rank or (len(fixed) == len(template) and len(fixed) != rank):
        return None
    at = template.index(Open.MANY) if len(fixed) < len(template) else 0
    return [*fixed[:at], *[Open.MANY] * (rank - len(fixed)), *fixed[at:]]


def fits(shape: Sequence[int], templates: Sequence[Template]) -> bool:
    for template in templates:
        items = spread(template, len(shape))
        if items is None or any(
            isinstance(item, int) and item != size for item, size in zip(items, shape, strict=True)
        ):
            return False
    return True


class Guesses:
    def __init__(self, choices: Choices, strings: Sequence[str]) -> None:
        self.choices, self.strings = choices, strings
        self.shapes: list[list[int]] = []  # of the tensors so far
        self._places: set[str] = set()  # and where the inputs among them go

    def shape(
        self, key: Hashable, templates: Sequence[Template], like: Sequence[int] | None, place: str
    ) -> list[int]:
        """The shape of an input. `like` is that of a tensor beside it in a call."""
        choices = self.choices
        self._places.add(place)
        ranks = [sum(item is not Open.MANY for item in template) for template in templates]
        least = max(ranks, default=0)
        is_convolved = place.startswith("conv") and place.endswith((".input", ".weight"))
        if like is not None and not least:
            like = self._beside(key, list(like), place)
        closed = [len(template) for template in templates if Open.MANY not in template]
        if closed:
            rank = closed[0]
        elif like is not None and not least:
            rank = len(like)
        else:
            own = next((count for count in reversed(ranks) if count), 0 if templates else 1)
            rank = len(like) if like is not None and len(like) >= least else choices.rank() + own
            rank = _CONVOLUTION_RANKS.get(place.partition(".")[0], rank) if is_convolved else rank
            others = [rank, rank - 1, rank, rank + 1, least]
            rank = max(least, choices.quirk((key, "rank"), others))
        rows = [spread(template, rank) or [Open.ANY] * rank for template in templates]
        outer = next((row for row in reversed(rows) if set(row) != {Open.MANY}), None)
        shape = []
        for axis in range(rank):
            column = [row[axis] for row in rows]
            known = [item for item in column if isinstance(item, int)]
            if known:
                shape.append(known[0])
            elif outer and outer[axis] is not Open.MANY:
                usual_size = None
                if like and len(like) > axis == 1 and place in _FILTERS:
                    usual_size = like[len(like) >= rank] // self._groups() or 1
                if like and axis == 1 and place.startswith("quantized_linear."):
                    usual_size = like[-1] if place.endswith("weight") else 1
                if like and len(like) == rank and place in AS_THE_RESULT:
                    usual_size = like[axis]
                is_grouped = is_convolved and axis == place.endswith(".input")
                size = self._named_size((key, axis), usual_size)
                shape.append(size * self._groups() if is_grouped else size)
            else:
                # Batch axes line up from the right, as they broadcast.
                back = sum(item is Open.MANY for item in outer[axis:]) if outer else rank - axis
                if like is not None and rank - axis <= len(like):
                    usual = like[axis - rank]
                else:
                    usual = choices.size(("batch", back))
                shape.append(self._batch_size((key, axis), usual))
        return choices.shape((key, "shape"), shape)

    def _groups(self) -> int:
        """Of a convolution, whose channels must be multiples of it before it is asked for."""
        groups = self.choices.argument((0, "groups"), (1, 2, 3))
        return groups if type(groups) is int and groups > 0 else 1  # a repair may set any value

    def _beside(self, key: Hashable, like: list[int], place: str) -> list[int]:
        fresh = self.choices.size((key, "beside"))
        product = [*like[:-2], *like[-1:], fresh]
        shapes = [like, like[-1:], [*like[:-1], 1], like[1:], [], [fresh, *like], like[1:2]]
        shapes += [[fresh, *like[-1:]], product, [*like[-1:], fresh], like[::-1]]
        if place.startswith(_PRODUCTS):
            shapes.insert(0, product)
        if place.startswith("quantized_linear.x_"):
            shapes.insert(0, [*like[:-1], 1])
        return self.choices.quirk((key, "like"), shapes)

    def _named_size(self, key: Hashable, usual: int | None) -> int:
        known = list(dict.fromkeys(size for shape in self.shapes for size in shape))
        reused = self.choices.quirk((key, "reuse"), [usual, *known, *_halves(known), None])
        return self.choices.size(key) if reused is None else reused

    def _batch_size(self, key: Hashable, usual: int) -> int:
        size = self.choices.quirk((key, "batch"), [usual, 1, None, 1, *_halves([usual])])
        return self.choices.size(key) if size is None else size

    def reshaped(self, key: Hashable, old: list[int], templates: Sequence[Template]) -> list[int]:
        """A shape with as many elements as `old`. The first template is the one written."""
        count, written = math.prod(old), templates[0]
        shapes = [old, *(shape for shape in reversed(self.shapes) if math.prod(shape) == count)]
        for kept in (2, 1, 0):
            head, tail = old[: max(0, len(old) - kept)], old[max(0, len(old) - kept) :]
            shapes += [[math.prod(head), *tail], [*head, 1, *tail]]
        shapes += [[1, *old], old[::-1], [size for size in old if size != 1]]
        shapes += [
            [*old[:at], factor, size // factor, *old[at + 1 :]]
            for at, size in enumerate(old)
            for factor in (2, 3)
            if size % factor == 0
        ]
        shapes += [[*old[:at], old[at] * old[at + 1], *old[at + 2 :]] for at in range(len(old) - 1)]
        known = [item for item in written if isinstance(item, int)]
        if len(known) >= len(written) - 1:
            rest = count // max(1, math.prod(known))
            shapes.append([item if isinstance(item, int) else rest for item in written])
        fitting = {tuple(s): s for s in shapes if math.prod(s) == count and fits(s, templates)}
        if not fitting:
            raise Stuck(f"no reshape of {old} fits")
        return self.choices.quirk(key, list(fitting.values()))

    def expanded(self, key: Hashable, old: list[int], template: Template) -> list[int]:
        fixed = sum(item is not Open.MANY for item in template)
        rank = max(fixed, len(old) + self.choices.quirk((key, "rank"), (0, 1)))
        items = spread(template, rank) or template
        padded = ([1] * len(items) + old)[len(old) :]
        shape = []
        for axis, (item, size) in enumerate(zip(items, padded, strict=True)):
            if not isinstance(item, int):
                grows = size == 1 and self.choices.quirk((key, axis, "grow"), (True, False))
                item = self.choices.size((key, axis)) if grows else size
            shape.append(item)
        return shape

    def dtype(self, key: Hashable, family: str, place: str, like: Any) -> Any:
        name = place.partition(".")[2]
        if re.fullmatch(r"quantized_linear\.(weight|(x_)?zeros)", place):
            return self.choices.argument(key, [torch.int8] * 4 + [torch.uint8])
        if family == "Bool" or (family == "Tensor" and name in ("condition", "mask")):
            return torch.bool
        if family == "Integer" or (family == "Tensor" and name in ("index", "indices")):
            return torch.int64
        usual = like if like in FLOATS else self.choices.recipe.dtype
        if family == "Float":
            return self.choices.argument(key, [usual] * 4 * (usual in FLOATS) + list(FLOATS))
        return self.choices.argument(key, [usual] * 4 + [*FLOATS, torch.int64, torch.bool])

    def value(
        self,
        key: Hashable,
        kind: str,
        parameter: Parameter | None,
        like: torch.Tensor | None,
        is_own: bool,
        place: str,
    ) -> Any:
        """An argument that is not a tensor. `like` is the first tensor of the call.

        `is_own` says that it is the rule's, and not that of a pattern.
        """
        if parameter and parameter.name in _CODES and re.match(r"(de)?quantize|choose_q", place):
            return self.choices.argument(key, _CODES[parameter.name])
        if place == "quantized_linear.quantize":
            is_given = "quantized_linear.x_scales" in self._places
            schemes = ("given", "codes") if is_given else ("none", "symmetric", "asymmetric")
            return self.choices.argument(key, schemes)
        if is_own and kind in ("Scalar", "Int") and not (parameter and parameter.is_axis):
            self.choices.numbers[key] = kind
        if kind == "Scalar":
            return self.choices.scalar(key)
        if kind == "Scalars":
            return [self.choices.scalar((key, at)) for at in range(2)]
        shape = list(like.shape) if like is not None else []
        name = parameter.name if parameter else ""
        is_axis = bool(parameter and parameter.is_axis)
        options: Sequence[Any]
        if kind == "Int" and name == "groups":
            self.choices.values.pop((0, "groups"), None)  # so that a repair comes to it soon
            options = [self._groups(), 1, 2, 3, *shape[1:2]]
        elif kind == "Int":
            options = _ints(name, is_axis, shape)
        elif kind in ("Ints", "Dims"):
            options = self._lists(key, name, is_axis, shape)
        elif kind == "Str":
            default = parameter.default if parameter else None
            options = [*_STRINGS.get(name, ()), *self.strings, default or ""]
        elif kind == "DType":
            wider = like is not None and like.dtype == torch.float32
            options = [FLOATS[wider], self.choices.recipe.dtype, *FLOATS, torch.int8, torch.int64]
        elif kind in ("Flag", "Device"):
            options = (False, True) if kind == "Flag" else (torch.device("cpu"),)
        else:
            raise Stuck(f"no value of type {kind} can be drawn for `{name}`")
        if is_own and (every := _every_value(kind, parameter, len(shape))):
            self.choices.discrete[key] = every
        if kind in ("Int", "Ints", "Flag") and name not in ("groups", "training", "train"):
            # No axis, stride or flag is plainer than another, so these vary as cases do.
            first = self.choices.variant((key, "first"), range(len(options)))
            options = [*options[first:], *options[:first]]
        return self.choices.argument(key, options)

    def _lists(self, key: Hashable, name: str, is_axis: bool, shape: list[int]) -> list[list[int]]:
        axes, spatial = list(range(len(shape))), max(1, len(shape) - 2)
        if is_axis and name == "dims":
            return [[*axes[:-2], *axes[:-3:-1]], [*axes[1:], *axes[:1]], axes[::-1], axes, [0]]
        if is_axis:
            return [[-1], [0], axes[-2:], axes, axes[1:2], []]
        if "padding" in name:
            return [[0] * spatial, [1] * spatial, [*[0] * (spatial - 1), 1]]
        if name in ("stride", "dilation", "kernel_size"):
            return [[1] * spatial, [2] * spatial, [*[1] * (spatial - 1), 2]]
        last = shape[-1] if shape else 1
        fresh = self.choices.size((key, "item"))
        if name == "split_sizes":
            cuts = ([1, size - 1] for size in reversed(shape) if size > 1)
            finer = (
                [*([2] * (size > 4)), size - 2 - 2 * (size > 4), 2] for size in shape if size > 2
            )
            return [*cuts, *finer, *([1] * size for size in shape), [last]]
        if name == "pad":
            return list(map(list, _PADS))
        if not shape:  # a shape to be made, as for `full`
            return [[last], [], [1, last - 1], [fresh] * 2, [fresh] * 3, [1, 2]]
        return [[last], shape, shape[-2:], [1, last - 1], [1, 2], [fresh] * len(shape), shape[::-1]]


def _every_value(kind: str, parameter: Parameter | None, rank: int) -> Sequence[Any]:
    if kind == "DType":
        return (*FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
    if kind == "Flag":
        return False, True
    if not (parameter and parameter.is_axis):
        return ()
    if kind == "Int":
        return range(rank + 1)  # some operators add an axis
    if parameter.name == "dims" and rank <= 4:
        return list(map(list, itertools.permutations(range(rank))))
    return [list(axes) for n in range(rank + 1) for axes in itertools.combinations(range(rank), n)]


def _halves(sizes: Sequence[int]) -> list[int]:
    return [size // part for size in sizes for part in (2, 3) if size and size % part == 0]


def _ints(name: str, is_axis: bool, shape: list[int]) -> list[int]:
    if is_axis:
        return [-1, 0, *range(1, len(shape)), *range(-len(shape), -1)]
    last = shape[-1] if shape else 4
    first = {"start": 0, "end": last, "step": 1}.get(name, 2)
    return [first, last // 2, 1, 0, 2, 3, last, -1, -2, *shape[:-1]]

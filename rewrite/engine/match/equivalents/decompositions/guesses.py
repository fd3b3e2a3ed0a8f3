"""The arguments that a decomposed call may have had, the likeliest first."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import torch

from rewrite.compat.operators import OpOverload
from rewrite.compiler.builtins.types import schema_type
from rewrite.engine.graph.builder import plain
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.match.equality import as_typed
from rewrite.engine.match.equivalents.decompositions.origins import Region
from rewrite.ops import schemas
from rewrite.ops.schemas import Parameter
from rewrite.ops.shapes import simplest
from rewrite.values import Value, call_key, leaves, mapped

_MAX_COMBINATIONS, _MAX_RANK = 4096, 4


def arguments(
    op: OpOverload, known: Mapping[str, Any], region: Region, facts: GraphFacts
) -> Iterator[dict[str, Any]]:
    """Every tensor that the region reads is an argument. Those in `known` are not guessed."""
    calls = [call for call in map(facts.calls.of, reversed(region.nodes)) if call]
    seen = [(name, mapped(arg, plain)) for call in calls for name, arg in call.args.items()]
    params = schemas.parameters(op)
    tensors = [p for p in params if "Tensor" in p.type and p.name not in known]
    options = [
        [known[p.name]] if p.name in known else _options(p, seen, region, facts) for p in params
    ]
    for at, p in enumerate(params):
        if p in tensors and p.type == "Tensor":  # most calls read their operands in their order
            turn = tensors.index(p)
            options[at] = options[at][turn:] + options[at][:turn]
    for chosen in _nearest_first(options):
        given = [leaf for leaf in leaves(chosen) if isinstance(leaf, Value)]
        if set(given) == set(region.inputs):
            yield {p.name: value for p, value in zip(params, chosen, strict=True)}


def _options(
    p: Parameter, seen: Sequence[tuple[str, Any]], region: Region, facts: GraphFacts
) -> list[Any]:
    absent = [p.default] if p.optional or not p.required else []
    if "Tensor" in p.type:
        return [*([list(region.inputs)] if "List" in p.type else region.inputs), *absent]
    held = [facts.fakes.of(node) for node in (*region.inputs[:1], region.nodes[-1])]
    shapes = [list(map(simplest, x.shape)) for x in held if isinstance(x, torch.Tensor)]
    if p.name == "equation":
        return _equations([facts.fakes.of(n) for n in (*region.inputs, region.nodes[-1])], facts)
    ends = [shape[at:] for shape in shapes for at in reversed(range(len(shape)))]
    counts = range(max(map(len, shapes), default=0) + 1)
    sizes = [size for shape in shapes for size in shape]
    inner = [leaf for _, value in seen for leaf in leaves(value)]
    inner = [number for leaf in inner for number in (as_typed(leaf), leaf)]
    parts = [len(held[-1])] if isinstance(held[-1], list | tuple) else []
    found = [value for name, value in seen if name == p.name] + absent + parts
    found += ends + [v for _, v in seen] if "List" in p.type else [*counts] * p.is_axis + inner
    found += [*counts, *sizes, True, False]
    unique = {call_key(value): value for value in found if _fits(p, value)}
    return list(unique.values())


def _equations(held: Sequence[Any], facts: GraphFacts) -> list[str]:
    """The matrix products that make the last tensor of the two before it, by their sizes."""
    if [isinstance(x, torch.Tensor) and x.dim() <= _MAX_RANK for x in held] != [True] * 3:
        return []
    left, own = ascii_lowercase[: held[0].dim()], ascii_uppercase[: held[1].dim()]
    sizes = dict(zip(left + own, (*held[0].shape, *held[1].shape), strict=True))

    def named(shape: Sequence[Any], among: Sequence[Iterable[str]]) -> Iterator[str]:
        pairs = zip(shape, among, strict=True)
        fitting = [[a for a in labels if facts.sizes.equal(sizes[a], n)] for n, labels in pairs]
        return ("".join(each) for each in product(*fitting) if len(set(each)) == len(each))

    return [
        f"{left},{right}->{result}"
        for right in named(held[1].shape, [left + label for label in own])
        for result in named(held[2].shape, [dict.fromkeys(left + right)] * held[2].dim())
        if len(summed := set(left + right) - set(result)) == 1 and summed <= set(left) & set(right)
    ]


def _fits(p: Parameter, value: Any) -> bool:
    if value is None:
        return p.optional
    if "List" in p.type:
        number = int | float | torch.SymInt
        return isinstance(value, list) and all(isinstance(item, number) for item in value)
    python = schema_type(p.type).python
    is_flag = isinstance(value, bool)
    return value is p.default or (isinstance(value, python) and is_flag == (p.type == "bool"))


def _nearest_first(options: Sequence[Sequence[Any]]) -> Iterator[list[Any]]:
    """One of each list, by the sum of their places."""
    start = (0,) * len(options)
    queue, queued = [(0, start)] * all(options), {start}
    while queue and len(queued) < _MAX_COMBINATIONS:
        total, places = heapq.heappop(queue)
        yield [among[place] for among, place in zip(options, places, strict=True)]
        for at, place in enumerate(places):
            further = (*places[:at], place + 1, *places[at + 1 :])
            if place + 1 < len(options[at]) and further not in queued:
                queued.add(further)
                heapq.heappush(queue, (total + 1, further))

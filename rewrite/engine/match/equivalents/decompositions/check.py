"""Find the call of an operator whose decomposition is just what the graph computes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node, map_arg

from rewrite.compat import decompositions
from rewrite.compat.fakes import is_symbolic
from rewrite.compat.operators import OpOverload, schema_of
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.match.equality import same_calls
from rewrite.engine.match.equivalents.decompositions import guesses, origins
from rewrite.engine.match.equivalents.decompositions.origins import Region
from rewrite.engine.match.equivalents.provider import Equivalent, Provider
from rewrite.ops import schemas, traits
from rewrite.runtime.program import Slot, filled
from rewrite.values import Built, Declined, Value, call_key, mapped

MAX_GUESSES = 64
_NEVER_DECOMPOSED = traits.RESHAPES | traits.CASTS | traits.EXPANDS


def recomposed(
    provider: Provider, root: Node, op: OpOverload, known: Mapping[str, object]
) -> Equivalent | None:
    """`root` as a call of `op` with the `known` arguments, or as one of that call's results."""
    facts, builder = provider.facts, provider.virtual
    gives_one = [str(result.type) for result in schema_of(op).returns] == ["Tensor"]
    if gives_one and isinstance(facts.fakes.of(root), list | tuple):
        return None
    for region in origins.regions(root, op, facts):
        key = op, call_key(known), _signature(region, facts)
        if key not in facts.memo:
            facts.memo[key] = _solved(op, known, region, facts)
        if facts.memo[key]:
            pattern, item = facts.memo[key]
            call = builder.named(op, filled(pattern, region.inputs))
            return Equivalent(call if item is None else builder.item(call, item), region.nodes)
    return None


def _signature(region: Region, facts: GraphFacts) -> Hashable:
    places = {node: at for at, node in enumerate((*region.inputs, *region.nodes))}

    def described(leaf: Node) -> Any:
        return (places[leaf],) if leaf in places else facts.fakes.of(leaf)

    calls = [(n.target, repr(map_arg((n.args, n.kwargs), described))) for n in region.nodes]
    held = [facts.fakes.tensor(node) for node in region.inputs]
    return *calls, repr([x is not None and (x.dtype, x.device, x.shape, x.stride()) for x in held])


def _solved(
    op: OpOverload, known: Mapping[str, Any], region: Region, facts: GraphFacts
) -> tuple[dict[str, Any], int | None] | None:
    """The arguments, and which result it is if the call has several.

    A slot stands for each of the region's inputs, so that the answer serves every layer.
    """
    root, places = region.nodes[-1], {node: Slot(at) for at, node in enumerate(region.inputs)}
    for args in itertools.islice(guesses.arguments(op, known, region, facts), MAX_GUESSES):
        for table in decompositions.tables():
            try:
                result = _decomposed(op, args, table, region, facts)
            except Declined:
                break
            for item, value in _candidates(result):
                if isinstance(value, Built) and same_calls(facts, value, root):
                    return mapped(args, lambda a: places.get(a, a) if type(a) is Node else a), item
    return None


def _candidates(result: Any) -> list[tuple[int | None, Any]]:
    if not isinstance(result, list | tuple):
        return [(None, result)]
    found: list[tuple[int | None, Any]] = list(enumerate(result))
    parent = next(iter(getattr(result[0], "args", ())), None) if result else None
    written = [(getattr(part, "target", None), getattr(part, "args", None)) for part in result]
    are_its_own = written == [(operator.getitem, (parent, at)) for at in range(len(result))]
    is_all = are_its_own and isinstance(parent, Built) and len(parent.meta["val"]) == len(result)
    return [(None, parent)] * is_all + found


def _decomposed(
    op: OpOverload,
    args: dict[str, Any],
    table: decompositions.Table,
    region: Region,
    facts: GraphFacts,
) -> Any:
    """The call, as calls of the operators that the region has."""
    # Two inputs may have one fake tensor, so each gets an object of its own.
    held = {node: facts.fakes.tensor(node) for node in region.inputs}
    if any(fake is None for fake in held.values()):
        raise Declined("build", "only dense tensors can be operands")
    present = {call.op for call in map(facts.calls.of, region.nodes) if call}
    values: dict[int, Value] = {}  # by the `id` of the fake tensor that each keeps alive

    def keeps(inner: OpOverload) -> bool:
        is_present = schemas.normal_operator(inner) in present
        return is_present or schemas.name_of(inner) in _NEVER_DECOMPOSED

    def value_of(leaf: object) -> object:
        return values.get(id(leaf), leaf) if isinstance(leaf, Tensor) else leaf

    def record(inner: OpOverload, positional: Any, named: Any, result: Any) -> None:
        call = Built(inner, mapped(positional, value_of), mapped(named, value_of), {"val": result})
        values[id(result)] = call
        for at, part in enumerate(result if isinstance(result, list | tuple) else ()):
            values[id(part)] = Built(operator.getitem, (call, at), {}, {"val": part})

    def run() -> Any:
        fakes = {node: facts.fakes.of(node).detach() for node in held}
        values.update((id(fake), node) for node, fake in fakes.items())
        given = mapped(args, lambda leaf: fakes[leaf] if isinstance(leaf, Node) else leaf)
        positional, named = schemas.as_written(op, given)
        result = decompositions.traced(lambda: op(*positional, **named), table, keeps, record)
        return mapped(result, value_of)

    return facts.fakes.dispatch(run, (), {}, any(map(is_symbolic, held.values())))

"""What tracing has noted of the call that a node comes from."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch.fx import Node

from rewrite.compat.decompositions import is_composite, may_decompose
from rewrite.compat.operators import OpOverload, short_name
from rewrite.engine.graph.facts import GraphFacts
from rewrite.ops import schemas
from rewrite.ops.views import View
from rewrite.values import tensors_in

Operators = tuple[OpOverload, ...]

MAX_CALLS = 64
"""In one decomposition."""

# As in `aten.linear.default`, `<built-in function linear>` and `function.linear`.
_NAME = re.compile(r"aten\.(\w+)|<.*?(?:function|method) '?(?:\S+\.)?(\w+)|(\w+)$")


def candidates(node: Node, wanted: frozenset[OpOverload]) -> tuple[Operators, Operators]:
    """Of the wanted operators, those that a node's call may be, and those that its step may be."""
    meta = node.meta
    sources, function = meta.get("from_node"), meta.get("torch_fn")
    called = sources[0].target if sources else function[1] if function else ""
    if "<locals>" in called and meta.get("source_fn_stack"):  # a wrapper, as of `max_pool2d`
        called = short_name(meta["source_fn_stack"][-1][1])
    return _named_like(called, meta.get("original_aten"), node.target, wanted)


@functools.lru_cache(maxsize=4096)
def _named_like(
    called: str, original: object, own: object, wanted: frozenset[OpOverload]
) -> tuple[Operators, Operators]:
    match = _NAME.search(called)
    name = match[match.lastindex or 0].strip("_") if match else ""
    itself = schemas.normal_operator(own) if isinstance(own, OpOverload) else own
    step = schemas.normal_operator(original) if isinstance(original, OpOverload) else None
    is_intact = name in (short_name(own).strip("_"), short_name(itself))

    def may_be_call(op: OpOverload) -> bool:
        if short_name(op) == short_name(itself):  # as `upsample_nearest2d` calls itself
            return is_composite(op) and itself not in wanted
        # `F.cross_entropy` calls `cross_entropy_loss`.
        is_named = f"{short_name(op)}_".startswith(f"{name}_") and bool(name) and not is_intact
        return is_named or (step is not None and short_name(op) == short_name(step))

    calls = tuple(sorted(filter(may_decompose, filter(may_be_call, wanted)), key=str))
    return calls, (step,) if step and step in wanted and step is not itself else ()


def _call_of(node: Node) -> object:
    sources = node.meta.get("from_node")
    return sources[0].name if sources else node.meta.get("torch_fn")


def _step_of(node: Node) -> object:
    """A call such as `layer_norm` may take steps that are decomposed in their turn."""
    return _call_of(node), node.meta.get("original_aten")


def ending(node: Node, calls: Operators, steps: Operators, facts: GraphFacts) -> Operators:
    """Those of a node's candidates whose result it may give."""
    if facts.calls.view(node) is View.IDENTITY:
        return ()
    is_last = isinstance(facts.fakes.of(node), list | tuple)
    is_last |= any(facts.calls.view(user) is View.IDENTITY for user in node.users)

    def ends(origin: Callable[[Node], object]) -> bool:
        return is_last or any(origin(user) != origin(node) for user in node.users)

    return tuple(dict.fromkeys(calls * ends(_call_of) + steps * ends(_step_of)))


@dataclass(frozen=True)
class Region:
    """Nodes in the graph's order, with the result last, and the tensors that they read."""

    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]


def regions(root: Node, op: OpOverload, facts: GraphFacts) -> Iterator[Region]:
    """The nodes that may be a decomposition of `op` that ends at `root`."""
    found: list[list[Node]] = []
    step = root.meta.get("original_aten")
    is_step = isinstance(step, OpOverload) and schemas.normal_operator(step) is op
    for origin in (_step_of, _call_of) if is_step else (_call_of,):
        nodes = [root]
        for node in nodes:
            for arg in _tensors(node, facts):
                is_part = arg.op == "call_function" and arg not in facts.made
                if is_part and arg not in nodes and origin(arg) == origin(root):
                    nodes.append(arg)
            if len(nodes) > MAX_CALLS:
                return
        # Autocast's casts of the operands come from the same call.
        casts = [n for n in nodes[1:] if facts.calls.view(n) is View.CAST]
        leading = [n for n in casts if facts.calls.source(n) not in nodes]
        for inside in (sorted(nodes), sorted(n for n in nodes if n not in leading)):
            if inside not in found:
                found.append(inside)
                read = (arg for node in inside for arg in _tensors(node, facts))
                inputs = dict.fromkeys(arg for arg in read if arg not in inside)
                yield Region(tuple(inside), tuple(inputs))


def _tensors(node: Node, facts: GraphFacts) -> list[Node]:
    return [arg for arg in node.all_input_nodes if tensors_in(facts.fakes.of(arg))]

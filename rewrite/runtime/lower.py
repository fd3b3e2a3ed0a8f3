"""Lower a rewritten graph to a `Program`, and join the programs of a graph's pieces."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from rewrite.compat.operators import OpOverload, full_name, short_name
from rewrite.ops import effects, schemas, traits
from rewrite.ops.effects import Effect
from rewrite.replacements.operators import OPERATORS
from rewrite.replacements.operators.record import Operator
from rewrite.runtime.program import Program, Slot, Step, Type, filled, slots_in
from rewrite.values import mapped

aten = torch.ops.aten

REARRANGING = (
    traits.MAYBE_RESHAPES - traits.DROPOUTS | traits.SPLITS | {"aten.select", "aten.movedim"}
)
"""Each gives views of its first operand, or a copy or a cast of it."""
ARITHMETIC = {f"aten.{name}" for name in ("add", "sub", "mul", "div", "neg", "relu")}
_AUTOCAST = torch.ops.rewrite.autocast.default
WRITES = aten.copy_.default, aten.index_copy_.default
_LAUNCHABLE = REARRANGING | ARITHMETIC | traits.METADATA_READS
_LAUNCHABLE |= {"aten.cat", "aten.embedding", "aten.max_pool2d"}


def attributes(graph: Graph) -> list[str]:
    """The names of what a graph's program takes after the graph's own inputs."""
    return list(dict.fromkeys(str(node.target) for node in graph.find_nodes(op="get_attr")))


def lower(graph: Graph, may_autocast: bool = True) -> Program:
    """For a graph of functions. A call of a module, such as export's input check, is left out."""
    given, names = graph.find_nodes(op="placeholder"), attributes(graph)
    slots: dict[Any, Any] = {key: Slot(at) for at, key in enumerate((*given, *names))}
    inputs, steps = len(slots), list[Step]()
    types = [_type(node.meta.get("val")) for node in given] + [None] * len(names)

    def plain(nested: Any) -> Any:
        return mapped(nested, lambda leaf: slots[leaf] if isinstance(leaf, Node) else leaf)

    for node in graph.nodes:
        if node.op == "get_attr":
            slots[node] = slots[node.target]
            types[slots[node]] = _type(node.meta.get("val"))
        elif _is_its_operand(node) or (node.target is _AUTOCAST and not may_autocast):
            slots[node] = slots[node.args[0]]
        elif node.op == "call_function" and not _checks_a_dtype(node):
            slots[node] = Slot(inputs + len(steps))
            steps.append(_step(node, plain(node.args), plain(node.kwargs)))
    return finished(types, steps, plain(graph.output_node().args[0]))


def _step(node: Any, args: Any, kwargs: Any) -> Step:
    target, held = node.target, node.meta.get("val")
    if record := fused(target):
        named = schemas.by_name(target, args, kwargs)
        args, kwargs = tuple(named[name] for name in record.types), {}
    elif _drops_indices(node):
        target, held = aten.max_pool2d.default, held and held[0]
    return Step(target, args, kwargs, _type(held), node.name)


def _type(held: Any) -> Type | None:
    is_dense = isinstance(held, torch.Tensor) and not held.is_nested
    return (held.dtype, tuple(map(_expression, held.shape))) if is_dense else None


def _is_its_operand(node: Any) -> bool:
    if node.target is operator.getitem:
        return _drops_indices(node.args[0])
    return node.target is aten.dropout.default and node.args[2:] == (False,)


def _drops_indices(node: Any) -> bool:
    is_pooling = getattr(node, "target", None) is aten.max_pool2d_with_indices.default
    return is_pooling and all(u.target is operator.getitem and not u.args[1] for u in node.users)


def _checks_a_dtype(node: Node) -> bool:
    """Export notes the dtype before each cast. That of the inputs settles it, and is checked."""
    is_check = node.target is aten._assert_tensor_metadata.default
    return is_check and len(node.args) == 1 and node.kwargs.keys().isdisjoint(("size", "stride"))


def _expression(size: Any) -> Any:
    size = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(size) if getattr(size, "is_Integer", False) else size


def fused(target: Any) -> Operator[Any] | None:
    return OPERATORS.get(short_name(target)) if traits.is_fused(target) else None


def append(steps: list[Step], types: list[Any], piece: Program, given: Sequence[Any]) -> list[Any]:
    """Add a piece to a program's steps, and to the types of its inputs. Returns its outputs."""
    for slot, kind in zip(given, piece.types, strict=False):
        if type(slot) is Slot and slot < len(types):
            types[slot] = kind
    slots = [*given, *(Slot(len(types) + len(steps) + at) for at in range(len(piece.steps)))]
    steps += (step.with_slots(slots) for step in piece.steps)
    return list(filled(piece.outputs, slots))


def finished(types: Sequence[Any], steps: Iterable[Step], outputs: Sequence[Any]) -> Program:
    """The program of these steps, without their repeats, for inputs of these types."""
    steps, outputs = _without_repeats(len(types), list(steps), outputs)
    # Python may switch on a mode or autocast, which a segment would not notice.
    is_opaque = any(map(effects.is_opaque, steps))
    return Program(len(types), steps, outputs, () if is_opaque else segments(steps), types)


def segments(steps: Sequence[Step]) -> list[range]:
    found = []
    for is_launchable, run in itertools.groupby(enumerate(steps), lambda s: _is_launchable(s[1])):
        if is_launchable and (calls := [at for at, step in run if fused(step.target)]):
            found.append(range(calls[0], calls[-1] + 1))
    return found


def _is_launchable(step: Step) -> bool:
    if not isinstance(step.target, OpOverload):
        return effects.effect_of(step) is Effect.PURE  # arithmetic on sizes, or `getitem`
    if effects.written_by(step):
        return step.target in WRITES
    return full_name(step.target) in _LAUNCHABLE or bool(fused(step.target))


def _without_repeats(inputs: int, steps: list[Step], outputs: Any) -> tuple[list[Step], Any]:
    """Every layer takes the same views of a mask, and converts it in the same way."""
    if any(map(_may_write, steps)):
        return steps, outputs
    # The caller must not get one tensor for two. Only a fused operator is known to give no view.
    exposed = set(slots_in(outputs))
    for slot, step in reversed(list(enumerate(steps, inputs))):
        if not fused(step.target) and (slot in exposed or not _is_repeatable(step)):
            exposed.update([slot, *step.reads()])
    slots, kept, seen = list(map(Slot, range(inputs))), list[Step](), dict[Any, Slot]()
    for slot, step in enumerate(steps, inputs):
        step, own = step.with_slots(slots), Slot(inputs + len(kept))
        is_apart = slot in exposed or fused(step.target)
        slots.append(own if is_apart else seen.setdefault((step.target, repr(step[1:3])), own))
        if slots[-1] == own:
            kept.append(step)
    return kept, filled(outputs, slots)


def _may_write(step: Step) -> bool:
    if isinstance(step.target, OpOverload):
        return step.target.namespace == "c10d" or bool(effects.written_by(step))
    return effects.effect_of(step) is not Effect.PURE


def _is_repeatable(step: Step) -> bool:
    op = step.target
    is_pure = op is operator.getitem or effects.effect_of(step) is Effect.PURE
    return is_pure and (not isinstance(op, OpOverload) or traits.is_repeatable(op))

"""Give the program the strides that it had before the rewrite, with as few copies as possible.

Where a replacement has other strides or storage than the original, `splice` puts a copy after it.
This pass drops each copy whose users all ignore layout. The new strides then travel on through the
graph, and a copy is made only where the program could tell the difference.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node, map_arg

from rewrite.compat.fakes import is_symbolic, storage_of
from rewrite.compat.operators import OpOverload
from rewrite.engine.graph.aliases import OUTSIDE, reads_metadata
from rewrite.engine.graph.eager_strides import is_row_major
from rewrite.engine.graph.facts import GraphFacts
from rewrite.ops import traits
from rewrite.ops.views import inverse
from rewrite.values import Declined, tensors_in

aten = torch.ops.aten

_MAX_ATTEMPTS = 8


def correct_trace(facts: GraphFacts) -> None:
    """Before any rewrite, give the graph's values the strides that they have when it runs."""
    # Fakes are right about a call whose arguments are all row-major, as most are.
    fakes, changed, row_major = facts.fakes, set[Node](), set[Node]()
    for node in () if facts.is_lowered else facts.graph.nodes:
        old = fakes.of(node)
        if not row_major.issuperset(node.all_input_nodes) and _can_run(node) and tensors_in(old):
            args, kwargs = fakes.of_arguments(node.args, node.kwargs)
            if changed.isdisjoint(node.all_input_nodes):
                new = fakes.as_in_eager_mode(node.target, args, kwargs, old)
            else:
                new = _again(node.target, args, kwargs, old, facts)
            if new is not old:
                fakes.update(node, new)
                changed.add(node)
                continue
        held = fakes.tensor(node)
        if held is not None and not is_symbolic(held) and is_row_major(held):
            row_major.add(node)


def _can_run(node: Node) -> bool:
    op = node.target
    if node.meta.get("unbacked_bindings"):
        return False
    if not isinstance(op, OpOverload):
        return op is operator.getitem
    return torch.Tag.inplace_view not in op.tags and op.namespace in traits.DOCUMENTED_NAMESPACES


def _again(op: Any, args: Any, kwargs: Any, old: Any, facts: GraphFacts) -> Any:
    """The result of a call whose arguments have new strides, or `old` if that still serves."""
    try:
        new = facts.fakes.run(op, args, kwargs)
    except Declined:
        return old
    pairs, sizes = list(zip(tensors_in(old), tensors_in(new), strict=False)), facts.sizes
    if not all(a.layout is torch.strided and not a.is_nested for a, _ in pairs):
        return old
    if not all(a.dtype == b.dtype and sizes.same_shape(a.shape, b.shape) for a, b in pairs):
        return old
    given = set(map(storage_of, tensors_in((args, kwargs))))
    is_view = any(storage_of(b) in given for _, b in pairs)
    is_same = all(sizes.same_shape(a.stride(), b.stride()) for a, b in pairs)
    return old if is_same and not is_view else new


def settle(facts: GraphFacts) -> None:
    if not facts.copies:
        return
    pinned = pinned_storages(facts)
    for _ in range(_MAX_ATTEMPTS if facts.gate.admits("the choice of layouts") else 0):
        attempt = _Attempt(facts, pinned)
        if not attempt.trouble:
            attempt.commit()
            break
        pinned |= attempt.trouble
    for copy in sorted(facts.copies):
        _complete(copy, copy.all_input_nodes[0], facts.fakes.of(copy), facts)
    facts.copies.clear()


def pinned_storages(facts: GraphFacts) -> set[Hashable]:
    """The storages that some node could tell from a copy, or from one with other strides."""
    pinned: set[Hashable] = set()
    for node in facts.graph.nodes:
        if not facts.ignores_layout(node):
            pinned |= facts.aliases.storages(*node.all_input_nodes)
    return pinned - {OUTSIDE}


class _Attempt:
    """One pass over the graph, which works out every new layout and changes nothing."""

    def __init__(self, facts: GraphFacts, pinned: set[Hashable]) -> None:
        self.facts, self.pinned = facts, pinned
        self.changed: dict[Node, Any] = {}
        self.dropped: list[Node] = []
        self.restored: dict[Node, Any] = {}
        self.reshaped: list[Node] = []
        self.trouble: set[Hashable] = set()
        self.shared: set[Hashable] = set()  # of dropped copies, which now alias something else
        for node in facts.graph.nodes:
            if node in facts.copies:
                self._copy(node)
            elif not self.changed.keys().isdisjoint(node.all_input_nodes):
                self._follow(node)

    def _is_pinned(self, node: Node) -> bool:
        return not self.pinned.isdisjoint(self.facts.aliases.storages(node))

    def _differs(self, node: Node, held: Any) -> bool:
        pairs = zip(tensors_in(self.facts.fakes.of(node)), tensors_in(held), strict=True)
        return not all(self.facts.sizes.same_strides(old, new) for old, new in pairs)

    def _copy(self, copy: Node) -> None:
        aliases, source = self.facts.aliases, copy.all_input_nodes[0]
        held = self.changed.get(source, self.facts.fakes.of(source))
        is_alone = aliases.is_exclusive(source) and self.shared.isdisjoint(aliases.storages(source))
        differs = self._differs(copy, held)
        if self._is_pinned(copy) and (differs or not is_alone):
            return
        if is_alone or not aliases.is_written(source, copy):
            self.dropped.append(copy)
            if differs or not is_alone:
                self.changed[copy] = held
            if not is_alone:
                self.shared |= aliases.storages(copy)

    def _follow(self, node: Node) -> None:
        facts, old = self.facts, self.facts.fakes.of(node)
        if reads_metadata(node) or not tensors_in(old):
            return
        target = aten.reshape.default if node.target in traits.STRICT_VIEWS else node.target
        if facts.calls.name(node) in traits.SLOW_WITHOUT_ROWS and self._loses_rows(node):
            return self._give_up(node)
        args, kwargs = map_arg((node.args, node.kwargs), lambda arg: self.changed.get(arg, arg))
        try:
            held = facts.fakes.run(target, args, kwargs)
        except Declined:
            return self._give_up(node)
        pairs = zip(tensors_in(old), tensors_in(held), strict=False)
        if not all(facts.sizes.same_shape(a.shape, b.shape) for a, b in pairs):
            return self._give_up(node)  # the shape has another form
        if target is not node.target:
            self.reshaped.append(node)
        is_view = facts.aliases.may_share(node, *node.all_input_nodes)
        differs = self._differs(node, held)
        if not self._is_pinned(node):
            if differs or is_view:
                self.changed[node] = held
        elif not differs:
            return
        elif not is_view and isinstance(old, torch.Tensor) and facts.sizes.dense_order(old):
            self.restored[node] = held
        else:
            self._give_up(node)

    def _loses_rows(self, node: Node) -> bool:
        changed = tensors_in([self.changed.get(arg) for arg in node.all_input_nodes])
        return not all(self.facts.sizes.equal(x.stride(-1), 1) for x in changed if x.dim())

    def _give_up(self, node: Node) -> None:
        changed = (arg for arg in node.all_input_nodes if arg in self.changed)
        self.trouble |= self.facts.aliases.storages(*changed) - {OUTSIDE}

    def commit(self) -> None:
        facts = self.facts
        for node in self.reshaped:
            node.target = aten.reshape.default
            facts.calls.forget(node)
        for node, held in self.changed.items():
            facts.fakes.update(node, held)
        for node, held in self.restored.items():
            with facts.graph.inserting_after(node):
                copy = facts.add_call(aten.clone.default, (), {}, facts.fakes.of(node), node)
            facts.aliases.adopt(copy, node, [copy])
            facts.redirect(node, copy)
            copy.args = (node,)
            facts.constants.forget(copy)
            facts.fakes.update(node, held)
            facts.copies.add(copy)
        for copy in self.dropped:
            facts.aliases.merge(copy, copy.all_input_nodes[0])
            facts.merge(copy, copy.all_input_nodes[0])


def _complete(copy: Node, source: Node, wanted: torch.Tensor, facts: GraphFacts) -> None:
    """Make a copy give the strides that it stands for."""
    order = facts.sizes.dense_order(wanted)
    if order is None:  # nothing can see the gaps
        order = facts.sizes.order_with_gaps(wanted)
        assert order is not None
        wanted = facts.fakes.run(aten.clone.default, (wanted,), {})
        facts.fakes.update(copy, wanted)
    copy.kwargs = {"memory_format": torch.contiguous_format}
    facts.calls.forget(copy)
    if order == sorted(order):
        return
    with facts.graph.inserting_before(copy):
        held = facts.fakes.permuted(facts.fakes.of(source), order)
        turned = facts.add_call(aten.permute.default, (source, order), {}, held, copy)
        held = facts.fakes.permuted(wanted, order)
        dense = facts.add_call(aten.clone.default, (turned,), copy.kwargs, held, copy)
    facts.aliases.adopt(dense, copy, [dense])
    copy.target, copy.kwargs = aten.permute.default, {}
    copy.args = dense, inverse(order)

"""Which values may share storage, and which nodes write to it."""

from __future__ import annotations

import bisect
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property

from torch.fx import Graph, Node

from rewrite.compat.fakes import storage_of
from rewrite.compat.graphs import is_erased
from rewrite.compat.operators import OpOverload
from rewrite.compiler.terms import post_order
from rewrite.engine.graph.fakes import Fakes
from rewrite.ops import effects, schemas, traits
from rewrite.values import AFTER, FOLD, Value, tensors_in, values_in

Storages = frozenset[Hashable]

# Inputs and weights may be views of each other, whatever the example inputs were.
OUTSIDE = "any storage that the caller owns"


def real_users(node: Node) -> list[Node]:
    return [user for user in node.users if not reads_metadata(user)]


def reads_metadata(node: Node) -> bool:
    op = node.target
    return isinstance(op, OpOverload) and schemas.name_of(op) in traits.METADATA_READS


def ignores_values(call: Value) -> bool:
    """Whether a call reads only the layout of its first argument, as `zeros_like` does."""
    op = call.target
    return isinstance(op, OpOverload) and schemas.name_of(op) in traits.IGNORES_VALUES


class Aliases:
    """Alias analysis: the storages that each value may have, and the nodes that write to each."""

    def __init__(self, graph: Graph, fakes: Fakes) -> None:
        self._graph, self._fakes = graph, fakes
        self._storages: dict[Value, Storages] = {}
        self._writers: dict[Hashable, list[Node]] = defaultdict(list)
        self._barriers: list[Node] = []
        for node in graph.nodes:
            if effects.is_opaque(node):
                self._barriers.append(node)
            self.note_writes(node)

    def note_writes(self, node: Node) -> None:
        if written := effects.written_by(node):
            for storage in self.storages(*written):
                bisect.insort(self._writers[storage], node)

    def lineage(self, value: Value) -> list[Value]:
        """A value, and all that it may be a view of."""
        return list(post_order([value], self._sources))

    def bases(self, value: Value) -> list[Value]:
        return [source for source in self.lineage(value) if not self._sources(source)]

    def views(self, node: Node) -> Iterator[Node]:
        """A node, and all that may be a view of it."""
        return post_order([node], lambda view: [u for u in view.users if self.may_share(view, u)])

    def surely_views(self, node: Node) -> bool:
        """Whether a call gives a view here, and so reads nothing. A `reshape` may or may not."""
        own, held = self._traced(node), self._traced(*self._sources(node))
        is_aten = getattr(node.target, "namespace", "") == "aten"
        return (is_aten or node.target is operator.getitem) and bool(own) and set(own) <= set(held)

    def _traced(self, *values: Value) -> list[int | None]:
        """The storage of each fake tensor that the values hold."""
        return [storage_of(x) for value in values for x in tensors_in(self._fakes.of(value))]

    def storages(self, *values: Value) -> Storages:
        """Every storage that the values may have. A storage is named after its first holder."""
        known = self._storages
        stack = [value for value in values if value not in known]
        while stack:
            value = stack[-1]
            sources = self._sources(value)
            if missing := [source for source in sources if source not in known]:
                stack += missing
                continue
            if len(sources) == 1 and (isinstance(value.target, OpOverload) or value.op == AFTER):
                known[stack.pop()] = known[sources[0]]
            else:
                known[stack.pop()] = frozenset(self._own(value)).union(*(known[s] for s in sources))
        if len(values) == 1:
            return known[values[0]]
        return frozenset().union(*(known[value] for value in values))

    def may_share(self, value: Value, *others: Value) -> bool:
        """Whether a value may have the storage of any of the others."""
        return not self.storages(value).isdisjoint(self.storages(*others))

    def _own(self, value: Value) -> set[Hashable]:
        if value.op in ("placeholder", "get_attr"):
            return {value, OUTSIDE}
        if self._is_separate_result(value):
            return {value.args}
        if isinstance(held := self._fakes.of(value), list | tuple):
            return {(value, at) for at in range(len(held))}
        return {value}

    def _is_separate_result(self, value: Value) -> bool:
        """Whether a value is one of several results of a call, each with storage of its own."""
        parent = value.args[0] if value.target is operator.getitem else None
        if not isinstance(parent, Value):
            return False
        if not isinstance(parent.target, OpOverload):
            return bool(effects.functionalized(parent))
        if parent.target.namespace not in traits.DOCUMENTED_NAMESPACES:
            held = self._traced(parent)
            if len(set(held)) < len(held):
                return False
        return not self._sources(parent)

    def _sources(self, value: Value) -> Sequence[Value]:
        """The arguments that a call may return, or return a view of."""
        op = value.target
        if value.op == AFTER:
            return value.all_input_nodes[:1]
        if effects.functionalized(value):
            return ()
        if not isinstance(op, OpOverload):
            is_number = op is not operator.getitem and effects.is_size_arithmetic(value)
            is_new = is_number or value.op == FOLD or self._is_separate_result(value)
            return () if is_new else value.all_input_nodes
        results, shared = tensors_in(self._fakes.of(value)), []
        if op.namespace not in traits.DOCUMENTED_NAMESPACES:
            if effects.effect_of(value) is effects.Effect.EFFECT:
                return value.all_input_nodes  # `wait_tensor` returns its argument
            held = set(self._traced(value))
            shared = [arg for arg in value.all_input_nodes if held.intersection(self._traced(arg))]
        if names := traits.viewed_arguments(op):
            args = schemas.by_name(op, value.args, value.kwargs)
            shared += values_in([args[name] for name in names])
        if schemas.name_of(op) in traits.VIEWS_IF_ONE_OPERAND and len(shared) > 1:
            return ()
        if shared and schemas.name_of(op) in traits.CASTS:
            source = self._fakes.tensor(shared[0])
            if source is not None and results and source.dtype != results[0].dtype:
                return ()
        return shared

    def adopt(self, new: Node, old: Node, made: Iterable[Node]) -> None:
        """Give `new`, one of the nodes just `made`, the storage of the node that it replaces."""
        fresh, inherited = self.storages(new), self.storages(old)
        for node in made:
            if self.storages(node) & fresh:
                self._storages[node] |= inherited

    def merge(self, node: Node, other: Node) -> None:
        """Two storages have become one."""
        if self.escapes(node) or self.escapes(other):
            self._escaping |= self.storages(node, other)
        for writer in list(self.writers(self.storages(node))):
            for storage in self.storages(other):
                bisect.insort(self._writers[storage], writer)

    @property
    def has_writes(self) -> bool:
        return bool(self._writers)

    def writers(self, storages: Storages) -> Iterator[Node]:
        for storage in storages:
            yield from (node for node in self._writers.get(storage, ()) if not is_erased(node))

    def is_written(self, *values: Value) -> bool:
        return bool(self._writers) and any(self.writers(self.storages(*values)))

    def writers_between(self, value: Value, first: Node, last: Node) -> Iterator[Node]:
        """The nodes, from `first` up to but not including `last`, that may write to a value."""
        for storage in self.storages(value) if self._writers else ():
            yield from _between(self._writers.get(storage, []), first, last)

    def barriers_between(self, first: Node, last: Node) -> Iterator[Node]:
        return _between(self._barriers, first, last)

    @cached_property
    def _escaping(self) -> set[Hashable]:
        takers = [*self._graph.find_nodes(op="output"), *self._barriers]
        return set(self.storages(*(value for node in takers for value in node.all_input_nodes)))

    def escapes(self, value: Value) -> bool:
        """Whether the caller may see the storage of a value."""
        return any(s in self._escaping for s in self.storages(value) if s is not OUTSIDE)

    @cached_property
    def _addressed(self) -> Storages:
        read = [
            node.all_input_nodes[0]
            for node in self._graph.nodes
            if isinstance(node.target, OpOverload) and traits.addresses_storage(node.target)
        ]
        return self.storages(*read) - {OUTSIDE}

    def is_addressed(self, value: Value) -> bool:
        """Whether a call such as `as_strided` may read the storage around a value."""
        return not self._addressed.isdisjoint(self.storages(value))

    def is_exclusive(self, node: Node) -> bool:
        """Whether the one user of a node is the only way to reach its storage."""
        while node.op == "call_function" and len(real_users(node)) == 1:
            sources = self._sources(node)
            if self._is_separate_result(node):
                return [user.args for user in node.all_input_nodes[0].users].count(node.args) == 1
            if len(sources) != 1 or not isinstance(sources[0], Node):
                return not sources
            node = sources[0]
        return False

    def is_only_view(self, node: Node) -> bool:
        """Whether a node, though it may be a view, is the only way to reach its storage."""
        sources = self._sources(node)
        return len(sources) == 1 and isinstance(sources[0], Node) and self.is_exclusive(sources[0])

    def updates_privately(self, node: Node) -> bool:
        """Whether a node writes in place what nothing else can see, as in `scores += mask`."""
        op, target = node.target, node.args[0] if node.args else None
        in_place = isinstance(op, OpOverload) and schemas.computes_in_place(op)
        return in_place and isinstance(target, Node) and self.is_exclusive(target)


def _between(nodes: list[Node], first: Node, last: Node) -> Iterator[Node]:
    inside = nodes[bisect.bisect_left(nodes, first) : bisect.bisect_left(nodes, last)]
    return (node for node in inside if not is_erased(node))

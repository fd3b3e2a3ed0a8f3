"""The calls of a graph as the lines of a `match` or a `replace` block."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Node, map_arg

from rewrite.compat import functional
from rewrite.compat.operators import OpOverload, schema_of, short_name
from rewrite.compiler.builtins.constants import CONSTANTS
from rewrite.compiler.terms import post_order
from rewrite.dsl.printer import print_expression
from rewrite.dsl.syntax import Expression
from rewrite.engine.graph.aliases import OUTSIDE
from rewrite.engine.graph.facts import GraphFacts
from rewrite.ops import effects, schemas, traits
from rewrite.ops.views import View
from rewrite.tools.printer import calls, expressions
from rewrite.tools.printer.calls import CallWriter, Style, operator_and_arguments
from rewrite.tools.printer.expressions import Names, Unspellable
from rewrite.values import tensors_in, title

LOCAL = "local_name"
"""In a node's `meta`: the name that the traced function has for it."""

_MAX_INLINED = 40  # characters
_COPIES = {"aten.clone", "aten.contiguous", "aten.alias", *traits.DROPOUTS}
# The constants under the names that they are printed with: `float16`, but not `half`.
_CONSTANTS = {name for name, value in CONSTANTS.items() if str(value) in (name, f"torch.{name}")}


def is_step(node: Node, facts: GraphFacts) -> bool:
    """Whether a node computes or writes tensors, unlike a size or an assertion."""
    if node.op != "call_function" or node in facts.dead:
        return False
    writes = isinstance(node.target, OpOverload) and effects.written_by(node)
    return bool(writes or tensors_in(facts.fakes.of(node)))


def operands(node: Node, facts: GraphFacts) -> list[Node]:
    """The tensors that the text of a call names, each as often as it does."""
    args = node.args[:1] if node.target in traits.READS_METADATA_OF_OTHER else node.args
    found: list[Node] = []
    map_arg((args, node.kwargs), found.append)
    return [arg for arg in found if tensors_in(facts.fakes.of(arg))]


def needed_names(nodes: Sequence[Node]) -> set[str]:
    """A variable with one of these names could hide an operator or a constant from these calls."""
    targets = (effects.functionalized(node) or node.target for node in nodes)
    spaces = {calls.namespace_of(op) for op in targets if isinstance(op, OpOverload)}
    return {"aten", *spaces, *_CONSTANTS}


def written_arguments(node: Node, facts: GraphFacts) -> dict[str, Node]:
    """What a call writes, if it has to be a statement. It raises if no block can have the call."""
    if node.target is operator.getitem:
        return {}
    op, args = operator_and_arguments(node)
    targets = {p.name: args[p.name] for p in schemas.parameters(op) if p.written and args[p.name]}
    if effects.functionalized(node):
        return targets
    if not (targets and effects.written_by(node)):
        return {}
    if not all(isinstance(target, Node) for target in targets.values()):
        raise Unspellable(f"`{title(node)}`, which writes to a list")
    if op.namespace == "aten" and not schemas.computes_in_place(op):
        raise Unspellable(f"`{title(node)}`, which has no form that returns a new tensor")
    storages = facts.aliases.storages
    written = storages(*targets.values())

    def aliases_of(other: Node) -> list[Node]:
        earlier = (near for near in (*other.all_input_nodes, *other.users) if near < node)
        return [near for near in earlier if (storages(near) & written) - {OUTSIDE}]

    for other in post_order(targets.values(), aliases_of):
        is_read_later = any(node < user and user not in facts.dead for user in other.users)
        if is_read_later and other not in targets.values():
            raise Unspellable(f"`{title(node)}`, which writes through a view")
    return targets if OUTSIDE in written or not schemas.computes_in_place(op) else {}


class Writer:
    """Writes one block into `lines`. `inputs` names the tensors that come from outside it."""

    def __init__(
        self, facts: GraphFacts, style: Style, names: Names, inputs: Callable[[Node], str]
    ) -> None:
        self._facts, self._style, self._names, self._inputs = facts, style, names, inputs
        self._known: dict[Node, Expression] = {}
        self._copies: dict[Node, Node] = {}
        self.lines: list[str] = []
        self.values: list[Expression] = []  # of each step, and then of each result

    def write(self, nodes: Sequence[Node], results: list[Node]) -> None:
        """`nodes` are in the graph's order."""
        facts = self._facts
        writes = {node: found for node in nodes if (found := written_arguments(node, facts))}
        buffers = {target for targets in writes.values() for target in targets.values()}
        self._copies = {n: n.all_input_nodes[0] for n in nodes if self._is_copy(n, buffers)}
        for result in results:  # a match has to end in a call
            if self._source(result) not in nodes:
                self._copies.pop(result, None)
        steps = [node for node in nodes if node not in self._copies]
        if self._style.is_general:
            steps = [node for node in steps if calls.literal(node, facts) is None]
        read = [*results, *(arg for node in steps for arg in operands(node, facts))]
        uses = Counter(map(self._source, read))
        for node in steps:
            if node in writes:
                self._statement(node, writes[node])
            elif node not in self._known and not self._unpack(node, value := self._value(node)):
                # Around a statement, each call has to keep its place.
                may_inline = self._style.is_general and not writes and uses[node] == 1
                is_named = LOCAL in node.meta or len(print_expression(value)) > _MAX_INLINED
                if may_inline and (not is_named or [node] == results):
                    self._known[node] = value
                else:
                    self._step(node, [node], value)
        if returned := list(map(self._read, results)):
            self.values += returned
            self.lines.append(f"return {', '.join(map(print_expression, returned))}")

    def text_of(self, node: Node, names: str, value: str, is_statement: bool) -> list[str]:
        """The lines for one step or statement."""
        return [f"{names} = {value}" if names else value]

    def _is_copy(self, node: Node, buffers: set[Node]) -> bool:
        """A match sees through these, and is the more general without them."""
        call = self._facts.calls.of(node)
        if not (self._style.is_match and call and call.view is View.IDENTITY) or node in buffers:
            return False
        return call.name in _COPIES or not self._style.is_general

    def _source(self, node: Node) -> Node:
        while node in self._copies:
            node = self._copies[node]
        return node

    def _read(self, node: Node) -> Expression:
        node = self._source(node)
        return self._known.get(node) or expressions.name(self._inputs(node))

    def _value(self, node: Node) -> Expression:
        if node.target is operator.getitem:
            parent: Any = node.args[0]
            return expressions.indexed(self._read(parent), expressions.constant(node.args[1]))
        return CallWriter(node, self._facts, self._style, self._read).expression(is_statement=False)

    def _name(self, node: Node) -> str:
        if not self._style.is_general:
            return self._names.fresh(node.name)
        if LOCAL in node.meta:
            return self._names.fresh(node.meta[LOCAL])
        is_several = self._facts.fakes.tensor(node) is None
        return self._names.first_free(["parts"] if is_several else "yzuvw", short_name(node.target))

    def _step(
        self, node: Node, holders: Sequence[Node | None], value: Expression, writes: bool = False
    ) -> None:
        names = [
            self._name(holder) if holder else self._names.fresh("unused") for holder in holders
        ]
        self._known |= {h: expressions.name(n) for h, n in zip(holders, names, strict=True) if h}
        self.values.append(value)
        self.lines += self.text_of(node, ", ".join(names), print_expression(value), writes)

    def _items(self, node: Node) -> Mapping[int, Node]:
        users = [user for user in node.users if user not in self._facts.dead]
        return {u.args[1]: u for u in users if u.target is operator.getitem}  # type: ignore[misc]

    def _unpack(self, node: Node, value: Expression) -> bool:
        """`a, b = op(x)`, if every result is used."""
        held, items = self._facts.fakes.of(node), self._items(node)
        count = len(held) if isinstance(held, list | tuple) else 0
        if not self._style.is_general or count < 2 or len(items) != count:
            return False
        self._step(node, [items[at] for at in range(count)], value)
        return True

    def _statement(self, node: Node, targets: Mapping[str, Node]) -> None:
        op, _ = operator_and_arguments(node)
        value = CallWriter(node, self._facts, self._style, self._read).expression(is_statement=True)
        items = self._items(node)
        count = 0 if op.namespace == "aten" else len(schema_of(op).returns)
        if effects.functionalized(node):
            for name, target in targets.items():
                place = functional.place_of(op, node.kwargs, name)
                if place is not None and place in items:
                    self._known[items[place]] = self._read(target)
        elif op.namespace == "aten":
            self._known[node] = self._read(next(iter(targets.values())))
        elif count == 1:
            items = {0: node}
        self._step(node, [items.get(at) for at in range(count)], value, writes=True)

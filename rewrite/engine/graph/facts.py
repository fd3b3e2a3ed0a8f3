"""Everything that the engine knows about one graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from rewrite.compat import functional
from rewrite.compat.fakes import is_inside_compile
from rewrite.compat.graphs import is_erased
from rewrite.compat.operators import OpOverload
from rewrite.engine.gate import Gate
from rewrite.engine.graph.aliases import Aliases, reads_metadata
from rewrite.engine.graph.autocast import Autocast
from rewrite.engine.graph.constants import Constants
from rewrite.engine.graph.fakes import Fakes
from rewrite.engine.graph.fold_log import FoldLog
from rewrite.engine.graph.normal_form import Calls
from rewrite.engine.graph.size_nodes import SizeNodes
from rewrite.ops import effects, schemas, traits
from rewrite.ops.shapes import Ranges

# What tells where in the user's model a node comes from.
ORIGIN = ("nn_module_stack", "stack_trace", "source_fn_stack", "torch_fn", "custom", "seq_nr")


@dataclass(frozen=True)
class Context:
    """What a front end knows about a graph that the graph does not say.

    `weights` and `literals` give the tensors behind placeholders. A literal is a tensor that the
    program's text spells out, so it is a constant even without `freeze`.
    """

    freeze: bool = False
    weights: Mapping[Node, Tensor] = field(default_factory=dict)
    literals: Mapping[Node, Tensor] = field(default_factory=dict)
    written: frozenset[Node] = frozenset()  # weights that the caller of the graph updates
    ranges: Ranges = None
    autocast: bool = False  # the graph may be called under autocast
    is_lowered: bool = False  # a compiler takes the graph next, so PyTorch's kernels never run it
    is_body: bool = False  # the body of a `cond` or the like, which can store no tensor
    is_functional: bool = False  # a call that writes must be wrapped in `auto_functionalized`
    is_region: bool = False  # a body that always runs under one setting of autocast
    no_grad: bool = False  # no gradient will be taken through the graph, even without `freeze`
    read: set[Node] = field(default_factory=set)  # gets the weights whose values were looked at
    share: Callable[[Tensor], Tensor] = lambda tensor: tensor  # an equal constant to store instead
    log: FoldLog | None = None  # is told what is done with the weights
    gate: Gate | None = None  # is asked before each rewrite, fold and pass

    def of_body(self, is_region: bool) -> Context:
        return Context(
            ranges=self.ranges,
            autocast=self.autocast,
            is_lowered=self.is_lowered,
            is_body=True,
            is_functional=self.is_functional,
            is_region=is_region or self.is_region,
            no_grad=self.no_grad or self.freeze,
            gate=self.gate,
        )


class GraphFacts:
    """The analyses of one graph, and the only methods that edit it, which keep them all current.

    `fakes` gives a node's fake tensor, `calls` its normal form, `aliases` what may share its
    storage, and `constants` its contents, if they are known.
    """

    def __init__(self, module: GraphModule, fakes: Fakes, context: Context) -> None:
        self.module, self.graph = module, module.graph
        self.fakes, self.sizes = fakes, fakes.sizes
        self.is_body, self.is_lowered = context.is_body, context.is_lowered
        self.has_gradients = not (context.no_grad or context.freeze or context.is_lowered)
        self.gate = context.gate or Gate()
        self.is_inference = context.no_grad and not context.is_body
        find = self.graph.find_nodes
        used = (v for v in functional.VERSIONS if find(op="call_function", target=v))
        # The version of `auto_functionalized` for new calls, or None if they may write.
        self.functional = next(used, functional.SECOND if context.is_functional else None)
        self.calls = Calls(fakes)
        self.aliases = Aliases(self.graph, fakes)
        self.size_nodes = SizeNodes(self.graph, fakes)
        weights, literals = dict(context.weights), dict(context.literals)
        for node in find(op="get_attr"):
            held = operator.attrgetter(node.target)(module)
            if isinstance(held, Tensor):
                (literals if is_literal(node) else weights)[node] = held
        context = replace(context, weights=weights, literals=literals)
        self.constants = Constants(module, fakes, self.aliases, context)
        # Copies that stand for an old layout until `strides.settle` drops or completes them.
        self.copies: set[Node] = set()
        self.made: set[Node] = set()
        self.retyped: set[Node] = set()  # since the verifier last looked
        # Code that was dead from the start is no user of a value. The first rewrite erases it.
        self.dead: dict[Node, None] = {}
        for node in reversed(self.graph.nodes):
            if all(user in self.dead for user in node.users) and is_removable(node):
                self.dead[node] = None
        self.memo: dict[Any, Any] = {}  # for functions of the language that are slow to compute
        self.scratch: dict[Hashable, Any] = {}  # as `memo`, but emptied when the graph changes
        # A graph inside `torch.compile` has autocast's casts in it already, and runs without.
        autocast = context.autocast and not is_inside_compile()
        self.autocast = Autocast(self.graph, fakes, self.constants.stored, autocast)

    def add_call(self, target: Any, args: Any, kwargs: Any, held: Any, like: Node) -> Node:
        """A node at the insertion point, with the fake result `held` and the origin of `like`."""
        node = self.graph.create_node("call_function", target, args, kwargs)
        node.meta.update({key: like.meta[key] for key in ORIGIN if key in like.meta}, val=held)
        self.made.add(node)
        return node

    def users(self, node: Node) -> list[Node]:
        return [user for user in node.users if user not in self.dead]

    def ignores_layout(self, node: Node) -> bool:
        """Whether a call cannot tell a tensor from a copy of it, or from one with other strides."""
        is_pure = effects.effect_of(node) is effects.Effect.PURE
        if not isinstance(node.target, OpOverload):
            return is_pure
        if reads_metadata(node):
            return schemas.by_name(node.target, node.args, node.kwargs).get("stride") is None
        call = self.calls.of(node)
        if call is None or (call.name == "aten.view" and call.view is None):
            return False
        if not (is_pure and traits.ignores_layout(call.op, call.args)):
            return False
        return not effects.written_by(node) or self.aliases.updates_privately(node)

    def sweep(self, nodes: Iterable[Node]) -> list[Node]:
        """Erase those of the nodes that are dead, and what dies with them. Returns their inputs."""
        stack, touched = list(nodes), []
        while stack:
            node = stack.pop()
            if not is_erased(node) and not node.users and is_removable(node):
                stack += node.all_input_nodes
                touched += node.all_input_nodes
                self.erase(node)
        return touched

    def erase(self, node: Node) -> None:
        self.graph.erase_node(node)
        self.scratch.clear()
        self.calls.forget(node)
        self.constants.release(node)
        self.copies.discard(node)

    def retype(self, node: Node, held: Any) -> None:
        """A node's arguments, or its result, have another dtype from now on."""
        self.retyped.add(node)
        if reads_metadata(node) and node.kwargs.get("dtype"):
            node.update_kwarg("dtype", None)
        elif node.op != "output":
            self.fakes.update(node, held)
        self.calls.forget(node)
        self.constants.release(node)

    def redirect(self, old: Node, new: Node) -> None:
        self.scratch.clear()
        self.constants.replace(old, new)
        self.autocast.replace(old, new)
        for user in old.replace_all_uses_with(new):
            self.calls.forget(user)

    def merge(self, node: Node, other: Node) -> None:
        """Erase a node whose users can take another that holds the same."""
        self.redirect(node, other)
        self.erase(node)


def is_removable(node: Node) -> bool:
    """Whether a node may go once nothing uses it."""
    if effects.effect_of(node) is not effects.Effect.PURE or effects.written_by(node):
        return False
    return not node.meta.get("unbacked_bindings")


def is_literal(node: Node) -> bool:
    """Whether a stored tensor comes from `torch.tensor(...)` inside the traced function."""
    return bool(node.users) and all(map(_copies_a_literal, node.users))


def _copies_a_literal(call: Any) -> bool:
    """Core ATen spells that copy as a clone, so the calls that one came from are asked too."""
    origins = call.meta.get("from_node", ()) if isinstance(call, Node) else call.from_node
    if str(call.target) == "aten.clone.default":
        return any(map(_copies_a_literal, origins))
    return str(call.target) == "aten.lift_fresh_copy.default"

"""A rule set as a pass of Inductor, ahead of its own patterns and its code generation."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from rewrite.compat.operators import OpOverload
from rewrite.compat.tracers import dynamo, inductor
from rewrite.compat.tracers.inductor import CustomGraphPass, config
from rewrite.compiler.ruleset import RuleSet
from rewrite.engine.driver import rewrite_graph
from rewrite.engine.graph.facts import Context
from rewrite.engine.graph.fakes import Fakes
from rewrite.engine.report import Check, Report
from rewrite.files import source_hash
from rewrite.frontends import history
from rewrite.frontends.options import for_this_frame
from rewrite.frontends.subgraphs import all_modules, all_nodes, inline, traced
from rewrite.ops.shapes import Ranges
from rewrite.patterns.loader import builtin, rule_set
from rewrite.replacements.operators import OPERATORS

_POSITIONS = {"joint": "joint_custom_pre_pass", "post_grad": "post_grad_custom_post_pass"}
# For each position, the pass and what takes it out again.
_installed: dict[str, tuple[InductorPass, Callable[[], None]]] = {}


class InductorPass(CustomGraphPass):
    """Runs the passes that were there before it, and then the rules."""

    def __init__(self, rules: RuleSet, previous: Any, position: str = "joint") -> None:
        self.rules, self.previous, self.position = rules, previous, position

    def __call__(self, graph: Graph) -> None:
        if self.position == "joint":
            dynamo.specialize_settings()
        for earlier in self._earlier():
            earlier(graph)
        module = graph.owning_module
        assert module is not None
        # After autograd, Inductor has made its frozen weights attributes of the graph.
        weights = inductor.frozen_by_inductor(module) if self.position == "joint" else None
        history.record(rewrite_lowered(module, self.rules, weights))
        if weights is not None:
            inductor.mark_frozen(module)

    def _earlier(self) -> list[Callable[[Graph], None]]:
        if isinstance(self.previous, list | tuple):
            return list(self.previous)
        return [self.previous] if self.previous else []

    def uuid(self) -> Hashable | None:
        """Inductor's cache key. None, which turns its caches off, if a part of it has none."""
        keys = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self._earlier()]
        # Inductor's own key has no module paths.
        if (rules := self.rules.key) is None or None in keys or self.rules.asking("module_path"):
            return None
        return hashlib.sha256(rules.encode()).hexdigest(), config.freezing, source_hash(), *keys

    def remove(self) -> None:
        """Put back the pass that was there before."""
        if self.position in _installed and _installed[self.position][0] is self:
            _installed.pop(self.position)[1]()
            torch.compiler.reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __deepcopy__(self, _: object) -> Self:
        return self  # Inductor copies its configuration for each graph


def rewrite_lowered(
    module: GraphModule, rules: RuleSet, weights: Mapping[Node, Tensor] | None = None
) -> Report:
    """Rewrite a graph that Inductor takes next. With `weights`, those are frozen."""
    ranges: Ranges = None if inductor.V.aot_compilation is True else "guarded"
    context = Context(
        weights is not None, weights or {}, ranges=ranges, is_lowered=True, is_functional=True
    )
    graphs, before = all_modules(module), set(all_nodes(module))
    report = rewrite_graph(module, for_this_frame(rules), context)
    for part in graphs:
        _decompose(part, (node for node in part.graph.nodes if node not in before))
    return report + Report(checks=(Check("Inductor gives its passes no real inputs"),))


def install_inductor_pass(rules: RuleSet | None = None, position: str = "joint") -> InductorPass:
    """Make every later `torch.compile` with Inductor, in any thread, apply `rules` first.

    The default is the built-in rules, less those for what Inductor fuses better itself. Weights
    are constants when Inductor's own `config.freezing` is on. A second call replaces the rules.
    The result has `remove()`, and is a context manager.

    The pass sees the joint graph, before autograd splits it. With `position="post_grad"` it sees
    the forward and the backward graph, after Inductor's own patterns. Each has its own rules.

    >>> import rewrite, torch
    >>> def attention(q, k, v):
    ...     return (q @ k.mT / 4).softmax(-1) @ v
    >>> qkv = tuple(torch.randn(3, 2, 8, 16))
    >>> with rewrite.install_inductor_pass(), rewrite.record_kernels() as calls:
    ...     y = torch.compile(attention)(*qkv)
    >>> [call.operator for call in calls]
    ['attention']
    """
    if position not in _POSITIONS:
        raise ValueError(f"no position {position!r}; there are: {', '.join(_POSITIONS)}")
    left = (n for n in builtin().names if n in OPERATORS and OPERATORS[n].left_to_inductor)
    chosen = builtin().without(*left) if rules is None else rule_set(rules)
    if position in _installed:
        _installed[position][0].remove()
    name = _POSITIONS[position]
    previous = getattr(config, name)
    if isinstance(previous, InductorPass):  # `config.patch` has put back one that was removed
        previous = previous.previous
    installed = InductorPass(chosen, previous, position)
    _installed[position] = installed, inductor.set_in_every_thread(name, installed)
    # Dynamo does not look at Inductor's configuration before it reuses compiled code.
    torch.compiler.reset()
    return installed


def _decompose(module: GraphModule, nodes: Iterable[Node]) -> None:
    """Spell new calls as Inductor expects them: it has no lowering for what it has decomposed."""
    fakes = Fakes(module)
    for node in list(nodes):
        op = node.target
        if isinstance(op, OpOverload) and op.namespace == "aten" and op not in inductor.lowerings:
            body = traced(node, op, fakes, decomposition_table=inductor.select_decomp_table())
            inline(module, node, body, node.all_input_nodes, node.name)
    module.recompile()

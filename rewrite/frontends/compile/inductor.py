"""A rule set as a pass of Inductor, ahead of its own patterns and its code generation."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Self

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from rewrite.compiler.ruleset import RuleSet, texts
from rewrite.engine.driver import rewrite_graph
from rewrite.engine.graph.facts import Context
from rewrite.frontends.compile import dynamo, history
from rewrite.frontends.compile.decompose import decompose
from rewrite.patterns.loader import builtin, rule_set

# Inductor fuses these with their neighbours, which a call to an operator would prevent.
_LEFT_TO_INDUCTOR = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm", "rotary", "conv")


class InductorPass(CustomGraphPass):
    """Runs the passes that were there before it, and then the rules."""

    def __init__(self, rules: RuleSet, previous: Any) -> None:
        self.rules, self.previous = rules, previous

    def __call__(self, graph: Graph) -> None:
        dynamo.specialize_settings()
        for earlier in self._earlier():
            earlier(graph)
        module = graph.owning_module
        assert module is not None
        weights = dynamo.frozen_by_inductor(module)
        context = Context(freeze=weights is not None, weights=weights or {}, is_lowered=True)
        graphs = [part for part in module.modules() if isinstance(part, GraphModule)]
        before = {node for part in graphs for node in part.graph.nodes}
        history.record(rewrite_graph(module, list(self.rules), context))
        for part in graphs:
            decompose(part, (node for node in part.graph.nodes if node not in before))
        if context.freeze:
            dynamo.mark_frozen(module)

    def _earlier(self) -> list[Callable[[Graph], None]]:
        if isinstance(self.previous, list | tuple):
            return list(self.previous)
        return [self.previous] if self.previous else []

    def uuid(self) -> Hashable | None:
        """Inductor's cache key. None, which turns its caches off, if an earlier pass has none."""
        keys = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self._earlier()]
        if any(key is None for key in keys):
            return None
        rules = repr([(rule.name, rule.stage, texts(rule)) for rule in self.rules])
        return hashlib.sha256(rules.encode()).hexdigest(), config.freezing, _code_hash(), *keys

    def remove(self) -> None:
        """Put back the pass that was there before."""
        if config.joint_custom_pre_pass is self:
            _set_pass(self.previous)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __deepcopy__(self, _: object) -> Self:
        return self  # Inductor copies its configuration for each graph


def install_inductor_pass(rules: RuleSet | None = None) -> InductorPass:
    """Make every later `torch.compile` with Inductor apply `rules` first.

    The default is the built-in rules, less those for what Inductor fuses better itself. Weights
    are constants when Inductor's own `config.freezing` is on. A second call replaces the rules.
    The result has `remove()`, and is a context manager.
    """
    chosen = builtin().without(*_LEFT_TO_INDUCTOR) if rules is None else rule_set(rules)
    previous = config.joint_custom_pre_pass
    if isinstance(previous, InductorPass):
        previous = previous.previous
    installed = InductorPass(chosen, previous)
    _set_pass(installed)
    return installed


def _set_pass(graph_pass: Any) -> None:
    config.joint_custom_pre_pass = graph_pass
    # Dynamo does not look at Inductor's configuration before it reuses compiled code.
    torch.compiler.reset()


@functools.cache
def _code_hash() -> str:
    """Stands for the version, and also tells apart two checkouts that have the same one."""
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.rules")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()

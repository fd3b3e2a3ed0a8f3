"""An inference graph that needs none of AOTAutograd's wrappers, put together from stencils.

A piece is traced and rewritten only if no stencil fits it: none of an earlier layer, and none that
another process has left in the cache.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from rewrite import cache
from rewrite.compat import aot, dynamo
from rewrite.compat.fakes import FakeTensor, is_symbolic, undisturbed
from rewrite.compat.graphs import code_of, copy_graph
from rewrite.compiler.ruleset import RuleSet, texts
from rewrite.engine.driver import rewrite_graph
from rewrite.engine.gate import Gate
from rewrite.engine.graph.facts import Context
from rewrite.engine.graph.journal import Journal
from rewrite.engine.report import Place, Report
from rewrite.files import source_hash
from rewrite.frontends import layers
from rewrite.frontends.check import compare
from rewrite.frontends.check.first_use import Candidate
from rewrite.frontends.check.memory import Footprint
from rewrite.frontends.check.reference import Effects, Reference
from rewrite.frontends.compile import pieces, sharing, stencils, wrappers
from rewrite.frontends.compile.options import Options
from rewrite.frontends.compile.pieces import Piece, value_of
from rewrite.frontends.compile.stencils import Stencil
from rewrite.frontends.compile.supervised import supervised
from rewrite.frontends.live import direct
from rewrite.garbage import collected_afterwards
from rewrite.ops import effects
from rewrite.patterns.loader import rule_set
from rewrite.shapes import Sizes
from rewrite.values import leaves, tensors_in

MOST_TRIES = 4
"""Stencils that are tried on a layer: the one that it had before, and the latest others."""
LEAST_CACHED = 4
"""Calls in a graph. Graph breaks leave many shorter ones, and a file for each is not worth it."""

_Share = Callable[[Tensor], Tensor]


@collected_afterwards()
def compiled(
    module: GraphModule, inputs: Sequence[Any], options: Options
) -> Callable[..., Any] | None:
    """The function for one of Dynamo's graphs, or None if it is not that kind."""
    env, graph = dynamo.shape_env(), module.graph
    if env is None or torch.is_grad_enabled() or aot.is_autocast_on():
        return None
    given = graph.find_nodes(op="placeholder")
    fakes = [t for t in wrappers.unwrapped(map(value_of, given)) if type(t) is FakeTensor]
    # DistributedDataParallel compiles the parts of a graph with fake inputs, and calls them so.
    if not fakes or any(type(t) is FakeTensor for t in inputs) or not pieces.is_plain(graph):
        return None
    # Tracing for fixed sizes is quick enough, and a user's rule may well reach across layers.
    may_cut = options.rules is None and any(map(is_symbolic, map(value_of, given)))
    for cut in (pieces.at_layers, pieces.whole)[not may_cut :]:
        if found := cut(graph):
            program = _Program(graph, found, options.rules, options.freeze, fakes[0].fake_mode)
            if program.prepare(env):
                reference = reference_of(module, program.effects)
                weights = program.weights if options.freeze else ()
                run = supervised(reference, program.built, weights, options.check)
                return wrappers.unwrapping(run, inputs)
    return None


def reference_of(module: GraphModule, known: Effects) -> Reference:
    """Dynamo's own graph, so that a check covers the tracing to ATen and the cache too."""
    fakes = [value_of(node) for node in module.graph.find_nodes(op="placeholder")]
    footprint = Footprint(module.graph, wrappers.unwrapped(fakes))
    call = wrappers.rewrapping(code_of(module), fakes)
    return Reference(call, known, compare.tolerance_for(module), footprint)


@dataclass
class _Kind:
    """What the pieces with one text share."""

    graph: Graph
    fakes: Sequence[Any]
    path: str
    traced: GraphModule | None = None
    stencils: list[Stencil] = field(default_factory=list)


class _Part(NamedTuple):
    """A piece in its place. Values are numbered, the graph's unwrapped inputs first."""

    kind: _Kind
    path: str
    inputs: Sequence[int]
    outputs: Sequence[int]


class _Program:
    """All that it takes to build the function for some weights. It refers to no real tensor."""

    def __init__(
        self, graph: Graph, found: Sequence[Piece], rules: RuleSet | None, freeze: bool, mode: Any
    ) -> None:
        self._rules, self._freeze, self._mode = rules, freeze, mode
        self._is_inference_mode = torch.is_inference_mode_enabled()
        numbers: dict[Node, range] = {}
        self.weights: list[int] = []
        count = 0
        for node in (*graph.find_nodes(op="placeholder"), *(n for p in found for n in p.outputs)):
            values = wrappers.unwrapped([value_of(node)])
            numbers[node], count = range(count, count + len(values)), count + len(values)
            if node.op == "placeholder":
                self._inputs = count
                if aot.is_static(node) and tensors_in(values) and not any(map(is_symbolic, values)):
                    self.weights += numbers[node]
        kinds: dict[str, _Kind] = {}
        self._parts: list[_Part] = []
        for piece in found:
            if piece.text not in kinds:
                fakes = [aot.unshared(value_of(node), mode) for node in piece.inputs]
                kinds[piece.text] = _Kind(piece.graph(), fakes, piece.path)
            ends = (
                [at for n in nodes for at in numbers[n]] for nodes in (piece.inputs, piece.outputs)
            )
            self._parts.append(_Part(kinds[piece.text], piece.path, *ends))
        self._kinds = list(kinds.values())
        self._results = [numbers[node][0] for node in leaves(graph.output_node().args)]
        sizes = Sizes(mode.shape_env)
        # The next piece was traced for the strides that Dynamo expects, and may take a view.
        passed_on = {node for piece in found for node in piece.inputs if node.op != "placeholder"}
        self._dense = {numbers[n][0] for n in passed_on if _is_dense(value_of(n), sizes)}
        self._chosen: dict[int, Stencil] = {}
        self._guards: list[Any] = []
        self.effects = Effects()
        self._key: str | None = None
        has_wrappers = any(aot.is_wrapper(value_of(n)) for n in numbers)  # no key names their code
        if not has_wrappers and sum(len(piece.calls) for piece in found) >= LEAST_CACHED:
            wiring = [(p.text, *part[1:]) for p, part in zip(found, self._parts, strict=True)]
            places = [Place.of(node) for piece in found for node in piece.calls]
            self._key = repr((wiring, places, self._results, self.weights, freeze, _named(rules)))

    def prepare(self, env: Any) -> bool:
        """Find the stencils in the cache, or else trace. Either may add guards on sizes."""
        if self._key:
            about = source_hash(), aot.settings(), aot.assumptions(env), effects.declared()
            self._key = hashlib.sha256(repr((self._key, about)).encode()).hexdigest()
            if (stored := cache.load(self._key)) and aot.assume(env, stored[0]):
                self._guards, self._chosen, self.effects = stored
                return True
        before = len(aot.guards(env))
        for kind in self._kinds:
            if not (traced := self._trace(kind)):
                return False
            _, draws, obstacle = Effects.of(traced)  # such a trace writes to no input
            draws, obstacle = draws or self.effects.draws, obstacle or self.effects.obstacle
            self.effects = Effects(draws=draws, obstacle=obstacle)
        self._guards = aot.guards(env)[before:]
        return True

    def _trace(self, kind: _Kind) -> GraphModule | None:
        if kind.traced is None:
            options = self._mode, layers.DECOMPOSITIONS, self._is_inference_mode
            traced = aot.traced(kind.graph, kind.fakes, *options)
            wanted = len(wrappers.unwrapped(kind.fakes)), _ends(kind.graph)[1]
            kind.traced = traced if traced and _ends(traced.graph) == wanted else None
        return kind.traced

    @collected_afterwards()
    def built(self, weights: Mapping[int, Tensor], gate: Gate | None) -> Candidate:
        if gate:  # no earlier stencil may serve, and none of these is for the cache
            self._chosen, self._key = {}, None
            for kind in self._kinds:
                kind.stencils = []
        root, graph, report = torch.nn.Module(), Graph(), Report()
        inputs = [graph.placeholder(f"given_{at}") for at in range(self._inputs)]
        values: dict[int, Any] = dict(enumerate(inputs))
        share = sharing.among(weights.values())
        read: set[int] = set()
        views: dict[Hashable, Node] = {}
        before = dict(self._chosen)
        for number, part in enumerate(self._parts):
            own = {at: weights[given] for at, given in enumerate(part.inputs) if given in weights}
            stencil, constants = self._fitted(number, own, share, gate)
            given = [values[at] for at in part.inputs]
            for constant in constants:
                root.register_buffer(name := f"folded_{number}_{len(given)}", constant)
                given.append(graph.get_attr(name))
            for at, value in zip(part.outputs, stencil.write(graph, given, views), strict=True):
                values[at] = _contiguous(value) if at in self._dense else value
            sharing.lighten(root, given[len(part.inputs) :], own.values())
            read.update(part.inputs[at] for at in stencil.read)
            report += stencil.report_for(part.path)
        graph.output([values[at] for at in self._results])
        for kind in () if gate else self._kinds:
            kind.traced = None  # it is large, and seldom needed again
        aot.forget_fake_results(self._mode)
        if any(before.get(at) is not stencil for at, stencil in self._chosen.items()):
            self._store()
        steady = [inputs[at] for at in self.weights]
        return Candidate(direct.of_graph(GraphModule(root, graph), steady), report, read)

    def _fitted(
        self, number: int, weights: Mapping[int, Tensor], share: _Share, gate: Gate | None
    ) -> tuple[Stencil, Sequence[Tensor]]:
        kind = self._parts[number].kind
        known = [self._chosen.get(number), *reversed(kind.stencils)]
        for stencil in list({id(s): s for s in known if s}.values())[:MOST_TRIES]:
            if stencil.recipe and stencil.frozen == weights.keys():
                with undisturbed():
                    constants = stencil.recipe.follow(weights, share)
                if constants is not None:
                    break
        else:
            stencil, constants = self._rewritten(kind, weights, share, gate)
        kind.stencils = [*(s for s in kind.stencils if s is not stencil), stencil][-MOST_TRIES:]
        self._chosen[number] = stencil
        return stencil, constants

    def _rewritten(
        self, kind: _Kind, weights: Mapping[int, Tensor], share: _Share, gate: Gate | None
    ) -> tuple[Stencil, list[Tensor]]:
        traced = self._trace(kind)
        assert traced, "it was traced with the same settings before"
        module = copy_graph(traced)
        inputs = module.graph.find_nodes(op="placeholder")
        journal = Journal(weights, len(inputs))
        frozen = {inputs[at]: weight for at, weight in weights.items()}
        context = Context(
            self._freeze,
            frozen,
            is_functional=True,
            share=share,
            journal=journal,
            no_grad=True,
            gate=gate,
        )
        report = rewrite_graph(module, list(rule_set(self._rules)), context)
        constants = stencils.attributes(module)
        read = frozenset(at for at in weights if inputs[at] in context.read)
        about = dict(frozen=frozenset(weights), read=read, report=report, path=kind.path)
        return Stencil.of(module, journal.recipe(constants), **about), list(constants.values())

    def _store(self) -> None:
        used = {id(stencil): stencil for stencil in self._chosen.values()}.values()
        # Another process may give a user's operator another meaning, or have none of that name.
        if self._key and all(aot.name_of(op) for stencil in used for op in stencil.operators()):
            cache.store(self._key, (self._guards, self._chosen, self.effects))


def _contiguous(value: Node) -> Node:
    node = value.graph.call_function(torch.ops.aten.contiguous.default, (value,))
    node.meta.update(value.meta)
    return node


def _is_dense(value: Any, sizes: Sizes) -> bool:
    return isinstance(value, Tensor) and sizes.dense_order(value) == list(range(value.dim()))


def _ends(graph: Graph) -> tuple[int, int]:
    return len(graph.find_nodes(op="placeholder")), len(leaves(graph.output_node().args))


def _named(rules: RuleSet | None) -> Any:
    """The built-in rules are part of the source, and need not be loaded for this."""
    return (
        rules if rules is None else [(r.name, r.stage, texts(r), r.span.source.text) for r in rules]
    )

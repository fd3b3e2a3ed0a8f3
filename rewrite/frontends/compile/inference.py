"""An inference graph that needs none of AOTAutograd's wrappers, compiled piece by piece.

A piece is traced and rewritten only if nothing that was compiled before fits it: not an earlier
layer, and not what another process has left in the cache.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from rewrite import cache
from rewrite.compat import wrappers
from rewrite.compat.fakes import FakeTensor, is_symbolic
from rewrite.compat.graphs import code_of
from rewrite.compat.operators import OpOverload
from rewrite.compat.tracers import aot, dynamo
from rewrite.compat.tracers.dynamo import value_of
from rewrite.compiler.ruleset import RuleSet
from rewrite.engine.gate import Gate
from rewrite.engine.report import Place, Report
from rewrite.files import source_hash
from rewrite.frontends import decompositions, origins
from rewrite.frontends.check import compare
from rewrite.frontends.check.first_use import Candidate
from rewrite.frontends.check.memory import Footprint
from rewrite.frontends.check.reference import Effects, Reference
from rewrite.frontends.compile import partition, subclasses
from rewrite.frontends.compile.partition import Piece
from rewrite.frontends.compile.supervised import supervised
from rewrite.frontends.options import Options
from rewrite.frontends.pipeline import Compiled, compile_graph
from rewrite.gc_pause import gc_paused
from rewrite.ops import effects
from rewrite.ops.shapes import Sizes
from rewrite.runtime import lower
from rewrite.runtime.executor import Executor
from rewrite.runtime.liveness.hints import with_hints
from rewrite.runtime.program import Program, Slot, Step
from rewrite.values import leaves, tensors_in
from rewrite.weights.sharing import Sharing

MAX_TRIES = 4
"""Compiled pieces that are tried on a layer: the one that it had before, and the latest others."""
MIN_CACHED = 4
"""Calls in a graph. Graph breaks leave many shorter ones, and a file for each is not worth it."""

_CONTIGUOUS = Program(1, [Step(torch.ops.aten.contiguous.default, (Slot(0),), {})], [Slot(1)])


@gc_paused()
def compiled(
    module: GraphModule, inputs: Sequence[Any], options: Options, written: frozenset[int]
) -> Callable[..., Any] | None:
    """The function for one of Dynamo's graphs, or None if it is not that kind.

    A graph that has `written` inputs keeps its writes as they are, so that a cache is not copied.
    """
    graph = module.graph
    if dynamo.shape_env() is None or torch.is_grad_enabled() or aot.is_autocast_on():
        return None
    given = graph.find_nodes(op="placeholder")
    fakes = [t for t in wrappers.unwrapped(map(value_of, given)) if type(t) is FakeTensor]
    # DistributedDataParallel compiles the parts of a graph with fake inputs, and calls them so.
    if not fakes or any(type(t) is FakeTensor for t in inputs) or not partition.is_plain(graph):
        return None
    if written and (
        any(map(wrappers.is_wrapper, inputs)) or any(map(partition.changes_shape, graph.nodes))
    ):
        return None
    # Tracing for fixed sizes is quick enough, and a user's rule may well reach across layers.
    may_cut = options.rules is None and not written and any(map(is_symbolic, map(value_of, given)))
    for pieces in partition.cuts(graph, may_cut):
        assembly = _Assembly(graph, pieces, options, fakes[0].fake_mode, written)
        if assembly.prepare():
            reference = reference_of(module, assembly.effects)
            weights = assembly.weights if options.freeze else ()
            run = supervised(reference, assembly.built, weights, options.check)
            return subclasses.unwrapping(run, inputs)
    return None


def reference_of(module: GraphModule, known: Effects) -> Reference:
    """Dynamo's own graph, so that a check covers the tracing to ATen and the cache too."""
    fakes = [value_of(node) for node in module.graph.find_nodes(op="placeholder")]
    footprint = Footprint(module.graph, wrappers.unwrapped(fakes))
    call = subclasses.rewrapping(code_of(module), fakes)
    return Reference(call, known, compare.tolerance_for(module), footprint)


@dataclass
class _Kind:
    """What the pieces with one text share."""

    graph: Graph
    fakes: Sequence[Any]
    path: str
    traced: GraphModule | None = None
    compiled: list[Compiled] = field(default_factory=list)


class _Part(NamedTuple):
    """A piece in its place. Values are numbered, the graph's unwrapped inputs first."""

    kind: _Kind
    path: str
    inputs: Sequence[int]
    outputs: Sequence[int]


class _Assembly:
    """All that it takes to build the program for some weights. It refers to no real tensor."""

    def __init__(
        self,
        graph: Graph,
        found: Sequence[Piece],
        options: Options,
        mode: Any,
        written: frozenset[int],
    ) -> None:
        self._options, self._mode, self._written = options, mode, written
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
                    self.weights += (at for at in numbers[node] if at not in written)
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
        self._chosen: dict[int, Compiled] = {}
        self._guards: list[Any] = []
        self.effects = Effects(written)
        self._key: str | None = None
        classes = [subclasses.named(value_of(node)) for node in numbers]
        has_key = None not in classes and (options.rules is None or options.rules.key)
        has_key = has_key and not origins.are_kept.get()
        if has_key and sum(len(piece.calls) for piece in found) >= MIN_CACHED:
            wiring = [(p.text, *part[1:]) for p, part in zip(found, self._parts, strict=True)]
            places = [Place.of(node) for piece in found for node in piece.calls]
            about = self.weights, sorted(written), options.freeze, _named(options.rules), classes
            known = aot.settings(), aot.assumptions(mode.shape_env), effects.declared()
            text = repr((source_hash(), wiring, places, self._results, about, known))
            self._key = hashlib.sha256(text.encode()).hexdigest()

    def prepare(self) -> bool:
        """Find the compiled pieces in the cache, or else trace. Either may add guards on sizes."""
        env = self._mode.shape_env
        if self._key and (stored := cache.load(self._key)) and aot.assume(env, stored[0]):
            self._guards, self._chosen, self.effects = stored
            return True
        before = len(aot.guards(env))
        for kind in self._kinds:
            if not (traced := self._trace(kind)):
                return False
            written, draws, obstacle = Effects.of(traced)
            # A norm updates its statistics, and leaves no sign of that in Dynamo's graph.
            if self._written and not {self._parts[0].inputs[at] for at in written} <= self._written:
                return False
            draws, obstacle = draws or self.effects.draws, obstacle or self.effects.obstacle
            self.effects = Effects(self._written, draws, obstacle)
        self._guards = aot.guards(env)[before:]
        return True

    def _trace(self, kind: _Kind) -> GraphModule | None:
        if kind.traced is None:
            options = self._mode, decompositions.DECOMPOSITIONS, self._is_inference_mode
            trace = aot.traced_with_writes if self._written else aot.traced
            traced = trace(kind.graph, kind.fakes, *options)
            wanted = len(wrappers.unwrapped(kind.fakes)), _ends(kind.graph)[1]
            kind.traced = traced if traced and _ends(traced.graph) == wanted else None
        return kind.traced

    @gc_paused()
    def built(self, weights: Mapping[int, Tensor], gate: Gate | None) -> Candidate:
        if gate:  # nothing earlier may serve, and none of this is for the cache
            self._chosen, self._key = {}, None
            for kind in self._kinds:
                kind.compiled = []
        share, before = Sharing(weights.values()), dict(self._chosen)
        held = [self._fitted(number, weights, share, gate) for number in range(len(self._parts))]
        constants = {id(constant): constant for own in held for constant in own}
        slots = {key: Slot(at) for at, key in enumerate(constants, self._inputs)}
        types: list[Any] = [None] * (self._inputs + len(constants))
        values: dict[int, Any] = {at: Slot(at) for at in range(self._inputs)}
        steps, read, report, latest = list[Step](), set[int](), Report(), 0
        for number, (part, own) in enumerate(zip(self._parts, held, strict=True)):
            given = [*map(values.get, part.inputs), *(slots[id(constant)] for constant in own)]
            piece = self._chosen[number].moved(part.kind.path, part.path)
            results = lower.append(steps, types, piece.program, given)
            values.update(zip(part.outputs, results, strict=True))
            for at in self._dense.intersection(part.outputs):
                (values[at],) = lower.append(steps, types, _CONTIGUOUS, [values[at]])
            read.update(part.inputs[at] for at in piece.read)
            done = piece.report
            if len(held) > 1:  # each piece has counted from its own start
                numbers = [rewrite.number for rewrite in done.applied]
                done = done.inside(f"part_{number}", latest + 1 - min(numbers or [1]))
                latest = max([latest, *(rewrite.number for rewrite in done.applied)])
            report += done
        program = with_hints(lower.finished(types, steps, [values[at] for at in self._results]))
        for kind in () if gate else self._kinds:
            kind.traced = None  # it is large, and seldom needed again
        aot.forget_fake_results(self._mode)
        if is_new := any(before.get(at) is not piece for at, piece in self._chosen.items()):
            self._store()
        once = "with repeated layers rewritten once" if len(held) > 1 else ""
        report = report.of(program, once if is_new else "compiled earlier")
        return Candidate(Executor(program, [*constants.values()], self.weights), report, read)

    def _fitted(
        self, number: int, weights: Mapping[int, Tensor], share: Sharing, gate: Gate | None
    ) -> Sequence[Any]:
        """Choose or compile the piece for a part, and give its constants."""
        kind, _, inputs, _ = self._parts[number]
        weights = {at: weights[given] for at, given in enumerate(inputs) if given in weights}
        known = [self._chosen.get(number), *reversed(kind.compiled)]
        for piece in list({id(s): s for s in known if s}.values())[:MAX_TRIES]:
            if (constants := piece.constants_for(weights, share)) is not None:
                break
        else:
            traced = self._trace(kind)
            assert traced, "it was traced with the same settings before"
            given = self._options, share, gate
            piece, constants = compile_graph(traced, weights, *given, not self._written)
        kind.compiled = [*(s for s in kind.compiled if s is not piece), piece][-MAX_TRIES:]
        self._chosen[number] = piece
        return constants

    def _store(self) -> None:
        used = {id(piece): piece for piece in self._chosen.values()}.values()
        programs = [program for s in used for program in (s.program, s.folds) if program]
        called = leaves([step[:3] for program in programs for step in program.steps])
        # Another process may give a user's operator another meaning, or have none of that name.
        if self._key and all(aot.name_of(op) for op in called if isinstance(op, OpOverload)):
            cache.store(self._key, (self._guards, self._chosen, self.effects))


def _is_dense(value: Any, sizes: Sizes) -> bool:
    return isinstance(value, Tensor) and sizes.dense_order(value) == list(range(value.dim()))


def _ends(graph: Graph) -> tuple[int, int]:
    return len(graph.find_nodes(op="placeholder")), len(leaves(graph.output_node().args))


def _named(rules: RuleSet | None) -> Any:
    """The built-in rules are part of the source, and need not be loaded for this."""
    return rules if rules is None else (rules.key, [rule.span.source.text for rule in rules])

"""From an ATen graph of the back end and its weights to a program and its constants."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rewrite.compat.fakes import undisturbed
from rewrite.compat.graphs import copy_graph
from rewrite.engine.driver import rewrite_graph
from rewrite.engine.gate import Gate
from rewrite.engine.graph.facts import Context
from rewrite.engine.graph.fold_log import FoldLog
from rewrite.engine.report import Report
from rewrite.frontends import origins
from rewrite.frontends.flex import inline_flex_attention
from rewrite.frontends.options import Options
from rewrite.patterns.loader import rule_set
from rewrite.runtime import lower
from rewrite.runtime.program import Program, Slot, slots_in
from rewrite.values import Declined
from rewrite.weights.sharing import Sharing

_PACKED = {"linear": ["weight"], "quantized_linear": ["weight", "scales", "zeros"]}
_PACKED["experts"] = [name + part for name in ("up", "down") for part in ("", "_scales", "_zeros")]


@dataclass(frozen=True)
class Compiled:
    """A rewritten graph as data, which serves other layers, other weights and other processes."""

    program: Program
    folds: Program | None
    """Computes the constants. None if it is only for the weights that it was made with."""
    frozen: frozenset[int]
    """The inputs that counted as constants."""
    read: frozenset[int]
    """Those of them whose elements mattered."""
    report: Report

    def constants_for(self, weights: Mapping[int, Tensor], share: Sharing) -> list[Any] | None:
        """None if the rules might decide otherwise for these weights."""
        if self.folds is None or self.frozen != weights.keys():
            return None
        try:
            with undisturbed():
                constants = self.folds(*map(weights.get, range(self.folds.inputs - 1)), share)
        except (Declined, RuntimeError, IndexError):
            return None
        return _light(self.program, constants, share)

    def moved(self, old: str, new: str) -> Compiled:
        """With the module path `new` in the place of `old`."""

        def moved(entry: Any) -> Any:
            module = entry.place.module
            if module.startswith(old):
                module = new + module.removeprefix(old)
            return replace(entry, place=replace(entry.place, module=module))

        applied, declined = self.report.applied, self.report.declined
        report = Report((*map(moved, applied),), (*map(moved, declined),), self.report.folded)
        steps = [s._replace(origin=moved(s.origin)) if s.origin else s for s in self.program.steps]
        return replace(self, program=replace(self.program, steps=steps), report=report)


def compile_graph(
    traced: GraphModule,
    weights: Mapping[int, Tensor],
    options: Options,
    share: Sharing,
    gate: Gate | None,
    is_functional: bool = True,
) -> tuple[Compiled, list[Any]]:
    """For calls that record no gradients. `weights` are the inputs that count as constants."""
    module, rules = copy_graph(traced), rule_set(options.rules)
    inline_flex_attention(module, rules, "guarded")
    inputs = module.graph.find_nodes(op="placeholder")
    frozen = {inputs[at]: weight for at, weight in weights.items()}
    log = FoldLog(weights, len(inputs))
    context = Context(
        options.freeze,
        frozen,
        ranges="guarded",
        is_functional=is_functional,
        share=share,
        log=log,
        no_grad=True,
        gate=gate,
    )
    observer = origins.Origins() if origins.are_kept.get() else None
    report = rewrite_graph(module, rules, context, observer)
    # A tracer makes a `view` of a `reshape`, by strides that it may have guessed wrong.
    for view in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        view.target = torch.ops.aten.reshape.default
    held = {name: operator.attrgetter(name)(module) for name in lower.attributes(module.graph)}
    read = frozenset(at for at in weights if inputs[at] in context.read)
    # A caller's function may answer differently next time, so its decisions are never replayed.
    folds = log.program(held) if options.rules is None or options.rules.key else None
    program = lower.lower(module.graph)
    program = observer.added(program, module.graph, context) if observer else program
    compiled = Compiled(program, folds, frozenset(weights), read, report)
    return compiled, _light(compiled.program, list(held.values()), share)


def _light(program: Program, constants: Sequence[Any], share: Sharing) -> list[Any]:
    """Of the constants, those that only frozen products read need not be kept once packed."""
    packed, read = set[Any](), set(slots_in(program.outputs))
    for step in program.steps:
        record = lower.fused(step.target)
        if record and record.name in _PACKED and (call := record.call(*step.args)).frozen:
            names = _PACKED[record.name]
            packed.update(getattr(call, name) for name in names)
            step = step._replace(args=call._replace(**dict.fromkeys(names)))
        read.update(step.reads())
    slots = map(Slot, range(program.inputs - len(constants), program.inputs))
    pairs = zip(slots, constants, strict=True)
    return [share.only_packed(x) if slot in packed and slot not in read else x for slot, x in pairs]

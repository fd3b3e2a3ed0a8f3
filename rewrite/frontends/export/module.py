"""From a traced model to the module that `optimize` returns."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from rewrite.compat.tracers import export
from rewrite.compiler.terms import Rule
from rewrite.diagnostics import listed
from rewrite.engine.report import Report
from rewrite.frontends.export import checked, pickling
from rewrite.frontends.export.arguments import Arguments
from rewrite.frontends.export.capture import losses, module_guards
from rewrite.frontends.export.capture.tracing import Trace
from rewrite.frontends.export.guard import Guard, warn
from rewrite.frontends.export.modes import Mode
from rewrite.frontends.export.weight_sync import FrozenWeightSync, WeightSync

_BACK_END = 'torch.compile(model, backend="rewrite")'


def rewritten(
    trace: Trace, model: Any, rules: Sequence[Rule], freeze: bool, check: bool
) -> tuple[GraphModule, ExportedProgram, Report]:
    source, modules = trace.program, module_guards.modules_of(model)
    names = {id(vars(m)): (type(m).__name__, m) for m in trace.reads.modules.values()}
    names |= {id(vars(m)): (name, m) for name, m in modules.items()}
    every = dict(names.values())
    state = _state(trace, every)
    lost = [] if freeze or state else losses.of_gradients(source, trace.reads.watcher, every)
    if lost:
        warn(
            f"torch.export drops {' and '.join(lost)}, so a backward pass will raise. To train, "
            f"use {_BACK_END}; for inference, pass freeze=True"
        )
    program, report, read = checked.rewritten(source, rules, freeze, check, has_gradients=not lost)
    casts = program.graph.find_nodes(op="call_function", target=torch.ops.rewrite.autocast.default)
    arguments = Arguments(trace, model, has_casts=bool(casts))
    export.add_guards(program, arguments.as_guards())
    module, roots = pickling.module_of(program), modules | _function_in(model)
    if freeze:
        again = functools.partial(checked.rewritten, rules=rules, freeze=True, check=check)
        sync: WeightSync = FrozenWeightSync(trace, roots, module, read, again)
    else:
        sync = WeightSync(trace, roots, module)
    # With `freeze` a model may be dropped, to free the weights that have been folded.
    original = _original(trace, model, is_weak=freeze and not state and bool(modules))
    mode = Mode.of(model, modules.values(), source)
    guard = Guard(
        arguments, mode, freeze, bool(lost), state, trace.is_state_in_graph, sync, original
    )
    return guard.install(module), program, report


def _state(trace: Trace, modules: Mapping[str, nn.Module]) -> str:
    """Why only the model itself can serve a call, if so. Warns of that, or of hooks."""
    hooked = listed(losses.hooked(modules, backward=False))
    if trace.state or (hooked and trace.fills):
        who = f"the model, with the hooks of {hooked}," if hooked else "the model"
        state = f"{who} keeps state in {trace.state or trace.fills}"
        warn(f"{state}. The rewritten module will run the model itself; use {_BACK_END}")
        return state
    if hooked:
        warn(
            f"the hooks of {hooked} will not be called. They have run on fake tensors, and what "
            f"they did to tensors is in the graph. To have them called, use {_BACK_END}"
        )
    return ""


def _original(trace: Trace, model: Any, is_weak: bool) -> Callable[[], Any]:
    if isinstance(model, ExportedProgram):
        module = functools.cache(lambda: export.module_of(model))
        return module if trace.lengths.always else lambda: None
    if is_weak and _has_weak_references(model):
        return weakref.WeakMethod(model) if inspect.ismethod(model) else weakref.ref(model)
    return lambda: model


def _function_in(model: Any) -> dict[str, Any]:
    """What to watch of a model that is no module: the object of a method, or else the function."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, nn.Module | ExportedProgram):
        return {}
    watched = owner if _has_weak_references(owner) else model
    return {"": watched} if _has_weak_references(watched) else {}


def _has_weak_references(value: Any) -> bool:
    return bool(type(value).__weakrefoffset__)

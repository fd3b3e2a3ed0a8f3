"""`rewrite.accelerate`: send the calls of a module, and of its parts, through the back end."""

from __future__ import annotations

import sys
import threading
import time
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn
from torch.fx import Graph, GraphModule

from rewrite.compat.dispatch import (
    count_dispatch_modes,
    is_in_backward,
    is_transformed,
    saved_tensor_hooks,
)
from rewrite.compat.modules import compiled_call, global_hook_tables, own_call, set_compiled_call
from rewrite.compat.process import exclusively
from rewrite.compat.tracers import breaks, dynamo, frames, guards, loops
from rewrite.compat.tracers.parts import call_part
from rewrite.compiler.ruleset import RuleSet
from rewrite.engine.report import modules_of
from rewrite.frontends.compile import eager, partition, patches
from rewrite.frontends.compile.backend import backend
from rewrite.frontends.compile.recurrence import Recurrences, signature_of
from rewrite.frontends.options import read_options
from rewrite.frontends.subgraphs import all_nodes
from rewrite.gc_pause import gc_paused
from rewrite.strict import InternalError, give_up
from rewrite.values import described, tensors_in

Model = TypeVar("Model", bound=nn.Module)

MAX_GRAPHS = 32
"""For one module. A call that would need another runs as it did before."""
MIN_CALLS = 4
"""A function of one tensor with fewer calls gains less than it costs to enter its graph."""
QUIET_SECONDS = 3.0
"""A call that has waited longer says so on a terminal."""


@dataclass(slots=True)
class _Call:
    """A call of a module, and what came of compiling it."""

    module: nn.Module
    start: float
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    snapshot: guards.Snapshot | None
    recurrences: Recurrences
    signature: tuple[int, int] | None = None
    is_admitted: bool = False
    has_traced: bool = False
    is_useful: bool | None = None
    """Whether the graph of the frame being compiled is worth entering. None if it has none."""
    errors: dict[types.CodeType, BaseException] = field(default_factory=dict)

    def may_trace(self) -> bool:
        """Decided once for all its frames, when the first finds no graph."""
        if self.signature is None:
            self.signature = signature_of(dict(enumerate(self.args), **self.kwargs))
            # A checkpoint's second run must find the graphs that its first did, and no more.
            self.is_admitted = self.recurrences.admits(self.signature, bool(saved_tensor_hooks()))
        return self.is_admitted

    def show_the_wait(self) -> None:
        if (waited := time.monotonic() - self.start) > QUIET_SECONDS and sys.stderr.isatty():
            news = f"preparing {type(self.module).__name__} for new inputs"
            print(f"rewrite: {news} ({waited:.0f} s so far)", file=sys.stderr)


class _Outermost(threading.local):
    call: _Call | None = None


_OUTERMOST = _Outermost()
_GLOBAL_HOOKS = global_hook_tables()


def accelerate(
    model: Model, rules: RuleSet | None = None, freeze: bool = False, check: bool | None = None
) -> Model:
    """Change a module in place so that its calls are rewritten, at any size, and return it.

    That includes the calls which `generate()` or a pipeline makes of it or of its parts. The first
    is traced at once, and another kind when it recurs: see `tracing`. What is not traced runs as
    before. With `freeze`, the weights count as constants in calls that record no gradients.
    `restore` undoes it.

    With `check`, each graph is compared with the traced one on its first input, and goes on
    without what makes it differ. That is the default unless there are rules of your own.

    >>> import rewrite, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).eval()
    >>> with torch.no_grad():
    ...     y = rewrite.accelerate(model, freeze=True)(torch.randn(2, 8))
    >>> rewrite.compile_reports(clear=True)[-1].counts["linear"]
    1
    """
    install(_checked(model, "accelerate"), dict(rules=rules, freeze=freeze, check=check))
    return model


def install(model: nn.Module, options: dict[str, Any], owner: object = None) -> None:
    """A function's graphs are shared among the models that have the same options and `owner`."""
    rules = read_options(options).rules  # now, and not in the middle of a call
    needs_paths = bool(rules and rules.asking("module_path"))
    for path, module in model.named_modules():
        # A single layer has nothing to be fused with.
        is_wanted = module is model or next(module.children(), None) is not None
        if is_wanted and not isinstance(module, torch.jit.ScriptModule):
            _restore(module)
            own = _Backend(options, path * needs_paths, owner)
            set_compiled_call(module, _Accelerated(module, own))


def restore(model: Model) -> Model:
    """Undo `accelerate`, and return the module.

    >>> import rewrite, torch
    >>> model = rewrite.accelerate(torch.nn.Linear(8, 8))
    >>> rewrite.restore(model) is model
    True
    """
    for module in _checked(model, "restore").modules():
        _restore(module)
    return model


def _checked(model: Model, name: str) -> Model:
    if not isinstance(model, nn.Module):
        hint = "of a pipeline, pass the model that it holds"
        raise TypeError(f"`{name}` takes a torch.nn.Module, not {type(model).__name__}; {hint}")
    return model


def _restore(module: nn.Module) -> None:
    if isinstance(call := compiled_call(module), _Accelerated):
        set_compiled_call(module, call.before)
        dynamo.forget(call.entry)


def _enter(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Reports give a module's path from the argument of this name."""
    return call_part(self, *args, **kwargs)


class _Accelerated:
    """Stands in for the call of one module. Only the outermost of nested calls is traced."""

    def __init__(self, module: nn.Module, backend: _Backend) -> None:
        self._module, self._backend, self.before = module, backend, compiled_call(module)
        # Dynamo keeps and counts graphs by code object, so each module gets one of its own.
        self.entry = types.FunctionType(_enter.__code__.replace(), globals())
        self._compiled: Callable[..., Any] | None = None
        self._snapshot: guards.Snapshot | None = None
        self._changes, self._recurrences = 0, Recurrences()
        self._has_failed = self._checkpointed_as_before = False
        # Dynamo would draw a lazy layer's weights, and then put the random state back.
        self._is_lazy = any(map(nn.parameter.is_lazy, module.parameters()))

    def __reduce__(self) -> tuple[Any, ...]:
        """Some modules, such as an LSTM, put this into their copies and pickles."""
        return type(None), ()

    def _runs_as_before(self) -> bool:
        is_plain = bool(_OUTERMOST.call or _is_intercepted() or self._is_lazy)
        self._is_lazy = False
        # A checkpoint's second run must save what its first did, though it is nested in no call.
        if saved_tensor_hooks():
            if is_in_backward():
                return is_plain or self._checkpointed_as_before
            self._checkpointed_as_before = is_plain
        return is_plain

    def _snapshot_now(self) -> guards.Snapshot | None:
        """A model that changes at every call is looked at ever more rarely."""
        if (snapshot := self._snapshot) and snapshot.is_unchanged():
            self._changes = 0
            return snapshot
        self._changes += 1
        is_due = not self._changes & (self._changes - 1)
        self._snapshot = snapshot = guards.Snapshot(self._module) if is_due else None
        return snapshot

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or frames.get_eval_frame_callback() is not None:
            return call_part(self._module, *args, **kwargs)
        if self._runs_as_before():
            return own_call(self._module)(*args, **kwargs)
        if self._compiled is None:
            self._compiled = frames.compiled(self.entry, self._backend, _compile_frame)
        snapshot = self._snapshot_now()
        call = _Call(self._module, time.monotonic(), args, kwargs, snapshot, self._recurrences)
        try:
            _OUTERMOST.call = call
            result = self._compiled(self._module, *args, **kwargs)
        finally:
            _OUTERMOST.call = None
            if call.signature and call.is_admitted:
                self._recurrences.finish(call.signature, call.has_traced, bool(call.errors))
        # Only now, since a call that is itself at fault has raised its own error.
        for code, error in call.errors.items():
            if not self._has_failed:
                what = f"a part of {type(self._module).__name__} does not compile"
                give_up(f"{what}, and runs as before. {described(error)}", error)
            self._has_failed = True
            frames.skip_code(code)
        return result


frames.skip_code(_Accelerated.__call__.__code__)


def _compile_frame(frame: Any, compile_: Callable[[], Any]) -> Any:
    call, code = _OUTERMOST.call, frame.f_code
    if not call or code in call.errors:
        return frames.this_once("traced")
    if not call.may_trace():
        return frames.this_once("plain" if code == _enter.__code__ else "known graphs")
    return _compiled_frame(call, frame, compile_)


@exclusively()
def _compiled_frame(call: _Call, frame: Any, compile_: Callable[[], Any]) -> Any:
    code, call.is_useful = frame.f_code, None
    # After a graph break, a float may have come from `item`.
    has_floats = loops.is_resumed(code) or float in map(type, (*call.args, *call.kwargs.values()))
    settings = frames.for_serving(MAX_GRAPHS, has_floats)
    try:
        with gc_paused(), settings, breaks.narrowed(code), eager.with_eager_layers():
            result = compile_()
    except Exception as error:
        if isinstance(cause := frames.cause_of(error), InternalError):
            raise cause from cause.__cause__
        call.errors[code] = cause
        return frames.this_once("traced")
    if not result.guarded_code:
        return result
    is_entry = code == _enter.__code__
    is_idle = not (call.is_useful or is_entry or loops.resumes(result))
    if is_idle and (unguarded := frames.from_now_on(code)):
        return unguarded
    call.has_traced = True
    if call.is_useful is None:  # no back end has completed its guards
        frames.add_guard(result, patches.Unpatched(map(type, call.module.modules())))
    if is_entry:  # a later frame may follow a change that the call itself has made
        guards.shorten(result, lambda: getattr(_OUTERMOST.call, "snapshot", None))
    return result


def _is_slight(graph: Graph) -> bool:
    given = tensors_in([dynamo.value_of(node) for node in graph.find_nodes(op="placeholder")])
    return len(given) < 2 and len(partition.calls_of(graph)) < MIN_CALLS


def _is_intercepted() -> bool:
    """Whether another tool is watching, and must see the model's own modules and calls."""
    is_traced = torch.jit.is_tracing() or count_dispatch_modes() or is_transformed()
    return bool(is_traced or any(_GLOBAL_HOOKS))


@dataclass
class _Backend:
    """Dynamo shares the graphs of a function among back ends that are equal."""

    options: dict[str, Any]
    path: str
    """That of the module in its model, if a rule asks. `generate()` calls an encoder directly."""
    owner: object

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if call := _OUTERMOST.call:
            call.show_the_wait()
        for node in all_nodes(graph) if self.path else ():
            paths = {"": "", **modules_of(node)}.items()
            stack = {key: (f"{self.path}.{path}".rstrip("."), nn.Module) for key, path in paths}
            node.meta["nn_module_stack"] = stack
        is_useful = self.options["rules"] is not None or not _is_slight(graph.graph)
        run = backend(graph, inputs, self.options)
        if call:  # only now, since the back end may have had Dynamo start again
            call.is_useful = is_useful
        return run

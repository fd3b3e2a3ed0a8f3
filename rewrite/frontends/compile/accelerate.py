"""`rewrite.accelerate`: send the calls of a module, and of its parts, through the back end."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.fx import GraphModule

from rewrite.compat import dynamo
from rewrite.compat.dispatch import count_dispatch_modes, is_transformed
from rewrite.compat.modules import compiled_call, own_call, set_compiled_call
from rewrite.compiler.ruleset import RuleSet
from rewrite.frontends.compile.backend import backend
from rewrite.frontends.compile.options import read_options
from rewrite.garbage import collected_afterwards

Model = TypeVar("Model", bound=nn.Module)

MOST_GRAPHS = 32
"""For one module. A call that would need another runs as it did before."""
QUIET_SECONDS = 3.0
"""A call that has waited longer says so on a terminal."""


class _Outermost(threading.local):
    """The class of the module whose call is under way in this thread, and when that began."""

    call: tuple[str, float] | None = None


_OUTERMOST = _Outermost()
_PAUSE = contextlib.ExitStack()  # Dynamo compiles in one thread at a time


def accelerate(
    model: Model, rules: RuleSet | None = None, freeze: bool = False, check: bool | None = None
) -> Model:
    """Change a module in place so that its calls are rewritten, at any size, and return it.

    That includes the calls which `generate()` or a pipeline makes of it or of its parts. Each is
    traced when it is first needed, and what cannot be traced runs as before. With `freeze`, the
    weights count as constants in calls that record no gradients. `restore` undoes it.

    With `check`, each graph is compared with the traced one on its first input, and goes on
    without what makes it differ. That is the default unless there are rules of your own.

    >>> import rewrite, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).eval()
    >>> with torch.no_grad():
    ...     y = rewrite.accelerate(model, freeze=True)(torch.randn(2, 8))
    >>> rewrite.compile_reports(clear=True)[-1].counts["linear"]
    1
    """
    options = dict(rules=rules, freeze=freeze, check=check)
    read_options(options)  # now, and not in the middle of a call
    for module in _checked(model, "accelerate").modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        # A single layer has nothing to be fused with.
        if module is model or next(module.children(), None) is not None:
            _restore(module)
            set_compiled_call(module, _Accelerated(module, options))
    return model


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
    return own_call(self)(*args, **kwargs)


class _Accelerated:
    """Stands in for the call of one module. Only the outermost of nested calls is traced."""

    def __init__(self, module: nn.Module, options: dict[str, Any]) -> None:
        self._module, self._options, self.before = module, options, compiled_call(module)
        # Dynamo keeps and counts graphs by code object, so each module gets one of its own.
        self.entry = types.FunctionType(_enter.__code__.replace(), globals())
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _OUTERMOST.call or _is_traced():
            return own_call(self._module)(*args, **kwargs)
        if self._compiled is None:
            dynamo.around_each_compile(_pause_collector, _resume_collector)
            self._compiled = torch.compile(
                self.entry, backend=_announced, options=self._options, dynamic=True
            )
        _OUTERMOST.call = type(self._module).__name__, time.monotonic()
        undo = dynamo.for_serving(MOST_GRAPHS, float in map(type, (*args, *kwargs.values())))()
        try:
            return self._compiled(self._module, *args, **kwargs)
        finally:
            undo()
            _OUTERMOST.call = None


def _pause_collector(_: Any) -> None:
    if _OUTERMOST.call:
        _PAUSE.enter_context(collected_afterwards())


def _resume_collector(_: Any) -> None:
    _PAUSE.close()


def _is_traced() -> bool:
    """Whether another tool is looking at the call, and must see the model's own operators."""
    return bool(torch.jit.is_tracing() or count_dispatch_modes() or is_transformed())


def _announced(graph: GraphModule, inputs: Sequence[Any], options: Any) -> Callable[..., Any]:
    name, start = _OUTERMOST.call or ("", time.monotonic())
    if (waited := time.monotonic() - start) > QUIET_SECONDS and sys.stderr.isatty():
        print(f"rewrite: preparing {name} for new inputs ({waited:.0f} s so far)", file=sys.stderr)
    return backend(graph, inputs, options)

"""Every call of a rewritten module passes here, and runs the graph only if that is right for it."""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rewrite.compat import modules
from rewrite.compat.fakes import active_fake_mode
from rewrite.diagnostics import listed
from rewrite.frontends.export import direct, pickling
from rewrite.frontends.export.arguments import Arguments
from rewrite.frontends.export.capture.reads import is_model_code
from rewrite.frontends.export.modes import Mode
from rewrite.frontends.export.weight_sync import AGAIN, WeightSync, unshare

# The guards whose models this thread is inside.
_running: ContextVar[tuple[Guard, ...]] = ContextVar("running", default=())


def warn(message: str) -> None:
    """In the name of the nearest caller that is neither PyTorch nor this package."""
    frame, level = inspect.currentframe(), 1
    while frame and not is_model_code(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@dataclass(eq=False)
class Guard:
    arguments: Arguments
    mode: Mode
    is_frozen: bool
    loses_gradients: bool
    state: str
    """Why the graph is wrong for every call, if it is."""
    is_state_in_graph: bool
    sync: WeightSync | None
    original: Callable[[], Callable[..., Any] | None]
    """Gives the model, while there is one."""

    def install(self, module: GraphModule) -> GraphModule:
        """Each GraphModule has a class of its own."""
        kind, recompile, hooks = type(module), type(module).recompile, modules.interceptors(module)

        def recompiled(own: GraphModule) -> Any:
            code = recompile(own)
            self._wrap_forward(kind)
            return code

        def call(own: GraphModule, /, *args: Any, **kwargs: Any) -> Any:
            # A global hook is to see the model's calls, and no other around them.
            is_hooked = not _is_tracing() and any(modules.global_hook_tables())
            if is_hooked and modules.interceptors(own) == hooks and self._doubt(own):
                return own.forward(*args, **kwargs)
            return modules.call_with_hooks(own, *args, **kwargs)

        def copied(own: GraphModule, memo: dict[int, Any]) -> Any:
            self._doubt(own)  # so that it holds the model's present weights
            return self._alone().install(GraphModule.__deepcopy__(own, memo))

        def reduced(own: GraphModule) -> Any:
            if self.sync and not self.state and (doubt := self._doubt(own)):
                raise RuntimeError(f"{doubt}, so this module cannot be pickled. {AGAIN}")
            return self._alone().load, (pickling.saved(own),)

        kind.__deepcopy__, kind.__reduce__ = copied, reduced  # type: ignore[assignment,method-assign]
        kind.recompile = recompiled  # type: ignore[assignment,method-assign]
        modules.replace_call(kind, call)
        modules.before_converting(kind, _refuse_conversion)
        if self.is_frozen:
            modules.before_loading(kind, self._before_loading)
        self.mode.fix(module)
        self._wrap_forward(kind)
        direct.install(module, self._admits)
        return module

    def load(self, data: bytes) -> GraphModule:
        return self.install(pickling.loaded(data))

    def _alone(self) -> Guard:
        """A deep copy or a pickle has weights of its own, and so a guard that follows no model."""
        state = "" if self.is_state_in_graph else self.state
        return replace(self, state=state, sync=None, original=types.NoneType)

    def _doubt(self, module: GraphModule) -> str:
        if self.sync is None:
            return self.state
        graph, doubt = module.graph, self.state or self.sync.update(module)
        if module.graph is not graph:  # it has been frozen again
            direct.install(module, self._admits)
        return doubt

    def _admits(self, module: GraphModule, inputs: list[Any], keywords: Iterable[str]) -> bool:
        if (
            self._doubt(module)
            or self.arguments.doubt(inputs)
            or self.arguments.reordered(keywords)
        ):
            return False
        return not (self._has_idle_mark(module, inputs) or (self.sync and self.sync.has_new_caches))

    def _has_idle_mark(self, module: GraphModule, inputs: Sequence[Any]) -> bool:
        """Whether results would require grad only to refuse a backward pass that none can need."""
        if not (self.loses_gradients and torch.is_grad_enabled()):
            return False
        held = (value for part in module.modules() for value in vars(part).values())
        tensors = (*inputs, *module.parameters(), *module.buffers(), *held)
        return not any(isinstance(x, Tensor) and x.requires_grad for x in tensors)

    def _wrap_forward(self, kind: Any) -> None:
        run = kind.forward
        signature = inspect.signature(run)

        @functools.wraps(run)
        def forward(own: Any, /, *args: Any, **kwargs: Any) -> Any:
            if _is_tracing():
                if self.state:
                    raise RuntimeError(f"{self.state}, so compile the model and not this module")
                return run(own, *args, **kwargs)
            values = signature.bind(own, *args, **kwargs).args[1:]
            if not (doubt := self._doubt(own)):
                doubt = self.arguments.doubt(inputs := self.arguments.leaves(values))
                doubt = doubt or self.arguments.reordered(kwargs, values)
            if not doubt and self.sync and self.sync.has_new_caches:
                doubt = self.sync.try_caches(self.original(), *self.arguments.as_traced(values))
            if doubt:
                return self._run_original(doubt, values, kwargs)
            now = type(own).forward.__wrapped__
            if self._has_idle_mark(own, inputs):
                now = torch.no_grad()(now)
            return now(own, *values)

        kind.forward = forward

    def _run_original(self, doubt: str, values: Sequence[Any], keywords: Iterable[str]) -> Any:
        model = self.original()
        if model is None:
            raise RuntimeError(f"{doubt}, and this module has no model to run instead. {AGAIN}")
        if self in (running := _running.get()):
            raise RuntimeError(f"{doubt}, and the model itself calls this module. {AGAIN}")
        warn(f"{doubt}. The rewritten module runs the model itself. {AGAIN}")
        args, named = self.arguments.as_traced(values)
        kwargs = {name: named[name] for name in keywords if name in named} | named
        token = _running.set((*running, self))
        try:
            return model(*args, **kwargs)
        finally:
            _running.reset(token)

    def _before_loading(self, module: GraphModule, state: Mapping[str, Any], prefix: str) -> None:
        """A frozen module shares some weights with its model, and has folded the others."""
        keys = list(module.state_dict())
        if (missing := [key for key in keys if prefix + key not in state]) == keys:
            return
        if missing:
            raise RuntimeError(
                f"this module is frozen, and the state lacks its {listed(missing)}. "
                "Load the state into the model, which the module follows"
            )
        unshare(module)
        self.sync, self.original = None, types.NoneType


def _is_tracing() -> bool:
    return torch.compiler.is_dynamo_compiling() or active_fake_mode() is not None


def _refuse_conversion(module: GraphModule, change: Callable[[Tensor], Tensor]) -> None:
    """The weights are the model's too, and the graph holds their dtypes and devices."""
    for name, old in (*module.named_parameters(), *module.named_buffers()):
        with torch.no_grad():
            new = change(old)
        fits = (new.dtype, new.device) == (old.dtype, old.device)
        if new is not old and not (fits and torch.equal(new, old)):
            raise RuntimeError(
                f"a rewritten module cannot be converted or moved, as `{name}` would be. "
                "Do that to the model, and then rewrite it"
            )

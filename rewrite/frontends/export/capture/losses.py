"""What `torch.export` leaves out of a graph without saying so."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.export import ExportedProgram
from torch.utils.checkpoint import CheckpointFunction

from rewrite.compat.dispatch import set_grad_enabled
from rewrite.compat.modules import hook_tables
from rewrite.diagnostics import listed
from rewrite.engine.report import frames_of
from rewrite.frontends.subgraphs import all_nodes
from rewrite.values import tensors_in

_INFERENCE = torch.inference_mode.__enter__.__code__, torch.inference_mode.__exit__.__code__


def hooked(modules: Mapping[str, nn.Module], backward: bool) -> list[str]:
    """The modules with hooks. PyTorch's own, such as `weight_norm`'s, only compute."""
    tables = {name or "the model": hook_tables(m, backward) for name, m in modules.items()}
    return [name for name, found in tables.items() if any(map(_has_foreign_hook, found))]


def _has_foreign_hook(table: dict[Any, Any]) -> bool:
    homes = (str(getattr(hook, "__module__", "")) for hook in table.values())
    return not all(home.startswith(("torch.nn.utils.", "torch.export.")) for home in homes)


def of_gradients(
    program: ExportedProgram, seen: Watcher, modules: Mapping[str, nn.Module]
) -> list[str]:
    """What would make the program's gradients differ from the model's."""
    passed = {frame for node in all_nodes(program.graph_module) for frame in frames_of(node)}
    lost = sorted({f.__name__ for f in _custom(Function) if not passed.isdisjoint(_lines(f))})
    dropped = [f"the backward of {', '.join(lost)}"] * bool(lost) + list(seen.lost)
    names = hooked(modules, backward=True)
    return dropped + [f"the hooks of {listed(names)}"] * bool(names)


def _custom(base: type[Function]) -> Iterator[type[Function]]:
    for function in base.__subclasses__():
        # PyTorch's own, and ours, stand for operators that the graph holds.
        if function.__module__.partition(".")[0] not in ("torch", "rewrite"):
            yield function
        yield from _custom(function)


def _lines(function: type[Function]) -> set[tuple[str, int | None]]:
    code = getattr(inspect.unwrap(function.forward), "__code__", None)
    return {(code.co_filename, line) for *_, line in code.co_lines()} if code else set()


class Watcher:
    """Is shown the calls of a trace, and sees what the model asks of autograd without a node."""

    def __init__(self) -> None:
        self.lost: dict[str, None] = {}
        self.cut: set[int] = set()
        """The inputs that are read in a region which the graph lacks."""
        self._had_grad = torch.is_grad_enabled()
        self._regions: dict[int, bool] = {}  # the model's open grad-mode contexts
        self._inference: list[bool] = []
        self._differentiable: dict[int, Tensor] = {}  # what grad mode would have recorded

    def see(self, func: Callable[..., Any], given: Any, result: Any, origins: set[int]) -> None:
        if func is set_grad_enabled:
            self._switch(*given[0])
        elif func is Tensor.register_hook:
            self.lost["a backward hook that the model puts on a tensor"] = None
        elif func not in (Tensor.detach, torch.detach) and (made := tensors_in(result)):
            self._compute(tensors_in(given), [t for t in made if t.is_floating_point()], origins)

    def see_call(self, frame: FrameType) -> None:
        if frame.f_code is _INFERENCE[0]:
            self._inference.append(frame.f_locals["self"].mode)
        elif frame.f_code is _INFERENCE[1] and self._inference:
            self._inference.pop()

    def _compute(self, inputs: list[Tensor], made: list[Tensor], origins: set[int]) -> None:
        region = ""
        if self._inference[-1:] == [True]:
            region = "the model's inference_mode regions"
        elif not self._had_grad and not next(reversed(self._regions.values()), True):
            region = "the model's no_grad regions (it keeps them if grad mode is on)"
        if made and region:
            self.cut |= origins
        if made and any(t.requires_grad or id(t) in self._differentiable for t in inputs):
            if not self._had_grad:
                self._differentiable.update((id(t), t) for t in made)
            if region:
                self.lost[region] = None

    def _switch(self, enabled: bool) -> None:
        stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        frames = list(takewhile(lambda f: f.f_code is not torch.export.export.__code__, stack))
        if any(frame.f_code is CheckpointFunction.forward.__code__ for frame in frames):
            self.lost["the backward of a checkpoint with use_reentrant=True"] = None
            return
        # The outermost of these frames is a method of the context that the model has written.
        own = [f for f in frames if f.f_globals is vars(torch.autograd.grad_mode)]
        if own:
            context = id(own[-1].f_locals.get("self"))
            if own[-1].f_code.co_name == "__exit__":
                self._regions.pop(context, None)
            else:
                self._regions[context] = enabled

"""What `torch.export` leaves out of a graph without saying so."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from rewrite.compat.dispatch import set_grad_enabled
from rewrite.compat.modules import call_with_hooks, global_hook_tables, hook_tables
from rewrite.frontends.export.owners import listed
from rewrite.frontends.subgraphs import all_nodes
from rewrite.values import tensors_in

_FRAME = re.compile(r'File "(.+)", line (\d+), in ')
_BACK_END = 'torch.compile(model, backend="rewrite")'


def of_hooks(modules: Mapping[str, nn.Module], freeze: bool) -> list[str]:
    """A warning about hooks. PyTorch's own, such as `weight_norm`'s, only compute, and are kept."""
    tables = {name or "the model": hook_tables(m, not freeze) for name, m in modules.items()}
    tables["every module"] = global_hook_tables()
    if hooked := [name for name, found in tables.items() if any(map(_has_foreign_hook, found))]:
        return [
            f"the hooks of {listed(hooked)} will not be called. A forward hook has run once, on "
            f"fake tensors, and only what it did to tensors is kept. To keep hooks, use {_BACK_END}"
        ]
    return []


def _has_foreign_hook(table: dict[Any, Any]) -> bool:
    homes = (str(getattr(hook, "__module__", "")) for hook in table.values())
    return not all(home.startswith(("torch.nn.utils.", "torch.export.")) for home in homes)


def of_gradients(program: ExportedProgram, seen: Watcher) -> list[str]:
    """Warnings about what makes the program's gradients differ from the model's."""
    traces = {node.meta.get("stack_trace") or "" for node in all_nodes(program.graph_module)}
    passed = {(file, int(line)) for trace in traces for file, line in _FRAME.findall(trace)}
    lost = sorted({f.__name__ for f in _custom(Function) if not passed.isdisjoint(_lines(f))})
    dropped = [f"the backward of {', '.join(lost)}"] * bool(lost) + list(seen.lost)
    if not dropped:
        return []
    return [
        f"torch.export drops {' and '.join(dropped)}, so gradients may differ. To train, use "
        f"{_BACK_END}; for inference, pass freeze=True"
    ]


def _custom(base: type[Function]) -> Iterator[type[Function]]:
    for function in base.__subclasses__():
        # PyTorch's own, and ours, stand for operators that the graph holds.
        if function.__module__.partition(".")[0] not in ("torch", "rewrite"):
            yield function
        yield from _custom(function)


def _lines(function: type[Function]) -> set[tuple[str, int | None]]:
    code = getattr(inspect.unwrap(function.forward), "__code__", None)
    return {(code.co_filename, line) for *_, line in code.co_lines()} if code else set()


class Watcher(TorchFunctionMode):
    """Active around a trace, it sees what the model asks of autograd that leaves no node."""

    def __init__(self) -> None:
        super().__init__()
        self.lost: dict[str, None] = {}
        self._had_grad = torch.is_grad_enabled()
        self._had_inference = torch.is_inference_mode_enabled()
        self._regions: dict[int, bool] = {}  # the model's open grad-mode contexts
        self._differentiable: dict[int, Tensor] = {}  # what grad mode would have recorded

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_dynamo_compiling():
            self._see(func, (args, kwargs), result)
        return result

    def _see(self, func: Callable[..., Any], given: Any, result: Any) -> None:
        if func is set_grad_enabled:
            self._switch(*given[0])
        elif func is Tensor.register_hook:
            self.lost["a backward hook that the model puts on a tensor"] = None
        elif func not in (Tensor.detach, torch.detach) and (made := tensors_in(result)):
            self._compute(tensors_in(given), [t for t in made if t.is_floating_point()])

    def _compute(self, inputs: list[Tensor], made: list[Tensor]) -> None:
        if not made or not any(t.requires_grad or id(t) in self._differentiable for t in inputs):
            return
        if not self._had_grad:
            self._differentiable.update((id(t), t) for t in made)
        if torch.is_inference_mode_enabled() and not self._had_inference:
            self.lost["the model's inference_mode regions"] = None
        elif not self._had_grad and not next(reversed(self._regions.values()), True):
            self.lost["the model's no_grad regions (it keeps them if grad mode is on)"] = None

    def _switch(self, enabled: bool) -> None:
        frames = list(_frames())
        if any(frame.f_code is CheckpointFunction.forward.__code__ for frame in frames):
            self.lost["the backward of a checkpoint with use_reentrant=True"] = None
            return
        # The outermost of these frames is a method of the context that the model has written.
        own = [f for f in frames if f.f_globals is vars(torch.autograd.grad_mode)]
        if own and any(frame.f_code is call_with_hooks.__code__ for frame in frames):
            context = id(own[-1].f_locals.get("self"))
            if own[-1].f_code.co_name == "__exit__":
                self._regions.pop(context, None)
            else:
                self._regions[context] = enabled


def _frames() -> Iterator[FrameType]:
    """The calls that are under way inside the trace, the innermost first."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not torch.export.export.__code__:
        yield frame
        frame = frame.f_back

"""`torch.export`: tracing beside other threads, and the parts of its programs and modules."""

from __future__ import annotations

import contextlib
import copy
import inspect
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._export.non_strict_utils import _clean_dynamic_markers
from torch.export import ExportedProgram, _unlift
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import _ModuleStackTracer

from rewrite.compat.modules import WEIGHT_TABLES
from rewrite.compat.process import exclusively, replaced

unmark = _clean_dynamic_markers
"""Export marks the dynamic axes of its inputs, and takes that back only if it succeeds."""

# Of a module from `ExportedProgram.module()`.
input_spec, output_spec = operator.attrgetter("_in_spec"), operator.attrgetter("_out_spec")


def argument_specs(spec: Any) -> tuple[list[Any], dict[str, Any]]:
    """The structures of the positional and the named arguments in a program's input spec."""
    positional, named = spec.children()
    return list(positional.children()), dict(zip(named.context, named.children(), strict=True))


def module_of(program: ExportedProgram) -> GraphModule:
    """`program.module()`, which drops its input check if a caller's path has, say, "torchao"."""
    with exclusively(), replaced(_unlift, "_ok_to_generate_guards_fn", lambda: True):
        return program.module()


def input_check(module: GraphModule) -> Callable[..., None] | None:
    """The function with which such a module checks its flattened inputs, if it has one."""
    guards = getattr(module, "_guards_fn", None)
    return None if guards is None else inspect.unwrap(guards.forward)


def flat_inputs(program: ExportedProgram, given: Any) -> tuple[Any, ...]:
    """What a program's graph takes for some args and kwargs: its stored tensors, and then those."""
    return program._graph_module_flat_inputs(*given)


def copy_guards(source: ExportedProgram, target: ExportedProgram) -> None:
    target._guards_code = list(source._guards_code)


def add_guards(program: ExportedProgram, conditions: Iterable[tuple[int, str]]) -> None:
    """Have `program.module()` assert conditions, in each of which `{0}` is one of its inputs."""
    code = (text.format(f"L['flat_args'][{at}]") for at, text in conditions)
    program._guards_code = list(dict.fromkeys([*program._guards_code, *code]))


def holding(program: ExportedProgram, tensor_of: Callable[[str], Any]) -> ExportedProgram:
    """The same program, with another tensor for each name. None may keep a tensor's place."""
    other = copy.copy(program)
    other._state_dict, other._constants = (
        {name: tensor_of(name) if isinstance(x, Tensor | None) else x for name, x in held.items()}
        for held in (program.state_dict, program.constants)
    )
    return other


def stand_in(tensor: Tensor) -> Tensor:
    """Another tensor with the same data, layout and marks of dynamic sizes."""
    twin = tensor.detach().requires_grad_(tensor.requires_grad)
    vars(twin).update({k: v for k, v in vars(tensor).items() if k.startswith("_dynamo_")})
    return twin


Around = Callable[[Any, Callable[..., Any], Any, Any], Any]
"""Is given the tracer, the model's call and its fake arguments, and makes the call."""


@contextlib.contextmanager
def isolated(model: nn.Module, around: Around) -> Iterator[None]:
    """Let other threads run a model, even the same one, while `torch.export` traces it.

    Export puts fake tensors in place of the model's weights, and sends every module's calls, in any
    thread, through its tracer. Here both changes are kept to the thread that traces.
    """
    with exclusively(), _own_tracer(model, around), _own_tables(model):
        yield


def outside_trace(table: Any) -> Any:
    """The dict of weights that `table` stands for during a trace, or else `table` itself."""
    return table.original if isinstance(table, _Table) else table


def _remove_buffer_hook() -> None:
    """Export's turns an assignment to a buffer into a write, and of a new buffer to an input."""
    hooks = nn.modules.module._global_buffer_registration_hooks
    for key, hook in list(hooks.items()):
        if getattr(hook, "__module__", "").startswith("torch._functorch"):
            del hooks[key]


def _is_current(thread: int) -> bool:
    # Dynamo reads this code for a `cond`. It runs only in the thread that holds the lock.
    return torch.compiler.is_dynamo_compiling() or threading.get_ident() == thread


@contextlib.contextmanager
def _own_tracer(model: nn.Module, around: Around) -> Iterator[None]:
    thread, tracer, waiting = threading.get_ident(), _ModuleStackTracer, [around]
    traced_call, traced_read = tracer.call_module, tracer.getattr

    def call(self: Any, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if not _is_current(thread):
            return forward(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and waiting and vars(module) is vars(model):
            _remove_buffer_hook()
            outer = waiting.pop()
            # Export would take a function named `forward` for a place in the model.
            return traced_call(
                self, module, lambda *a, **k: outer(self, forward, a, k), args, kwargs
            )
        return traced_call(self, module, forward, args, kwargs)

    def read(self: Any, name: str, value: Any, cache: Any) -> Any:
        return traced_read(self, name, value, cache) if _is_current(thread) else value

    with replaced(tracer, "call_module", call), replaced(tracer, "getattr", read):
        yield


@contextlib.contextmanager
def _own_tables(model: nn.Module) -> Iterator[None]:
    # A module that stands for another's method shares that one's tables, and must go on doing so.
    owner = getattr(model.forward, "__self__", None)
    modules = [*model.modules(), *([owner] if isinstance(owner, nn.Module) else [])]
    places = [(vars(m), name, vars(m).get(name)) for m in modules for name in WEIGHT_TABLES]
    copies = {id(table): _Table(table) for _, _, table in places if isinstance(table, dict)}
    with contextlib.ExitStack() as stack:
        for attributes, name, table in places:
            if id(table) in copies:
                attributes[name] = copies[id(table)]
                stack.callback(attributes.__setitem__, name, table)
        yield


def _by_thread(name: str) -> Callable[..., Any]:
    def method(self: _Table, *args: Any, **kwargs: Any) -> Any:
        if _is_current(self.thread):
            return getattr(dict, name)(self, *args, **kwargs)
        return getattr(self.original, name)(*args, **kwargs)

    return method


class _Table(dict[str, Any]):
    """A copy of a dict for the thread that makes it. To any other thread it is the dict itself."""

    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__(original)
        self.original, self.thread = original, threading.get_ident()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


for _name in (
    *("__contains__", "__delitem__", "__getitem__", "__iter__", "__len__", "__setitem__"),
    *("clear", "copy", "get", "items", "keys", "pop", "setdefault", "update", "values"),
):
    setattr(_Table, _name, _by_thread(_name))

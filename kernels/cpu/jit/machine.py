"""Compile a built kernel with LLVM, and launch it."""

from __future__ import annotations

import ctypes
import secrets
import struct
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import llvmlite.binding as llvm
from torch import Tensor

from rewrite.kernels.cpu.jit import builder, threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.recording import CURRENT, Entry, any_is_freed

Form = TypeVar("Form", bound=Hashable)
Launch = Callable[..., None]
"""Takes a kernel's tensors in the order in which it declared them, and None for an unused one."""

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
_building = threading.RLock()

keeper: Callable[[str, Callable[[], Any]], Any] = lambda key, build: build()  # noqa: E731
"""Whoever sets this may answer with what a build for the same key and source has given before."""


@dataclass(frozen=True)
class Kernel:
    """Machine code, and the arguments that it takes."""

    entry: Entry
    numbers: tuple[tuple[str, type], ...]
    tensors: int
    share: int

    def bound(self, **given: float) -> Launch:
        """A launch with these numbers, which include `tasks` and `threads`."""
        given["share"] = self.share
        layout = "".join("q" if kind is int else "d" for _, kind in self.numbers)
        numbers = struct.pack(layout, *(given[name] for name, _ in self.numbers))
        pack = struct.Struct(f"{self.tensors + 1}Q").pack
        workspace, size = threads.workspace, self.share * int(given["threads"])

        def launch(*tensors: Tensor | None) -> None:
            space = workspace(size)
            addresses = [space[1] if tensor is None else tensor.data_ptr() for tensor in tensors]
            if any_is_freed(tensors, addresses):
                raise RuntimeError("a tensor has elements but no memory; was its storage freed?")
            self.entry(numbers, pack(space[1], *addresses))
            if listener := CURRENT.listener:
                listener.launched(self.entry, numbers, size, tensors)

        return launch


@cache
def compiled(write: Callable[[Builder, Form], None], target: Target, form: Form) -> Kernel:
    """The kernel that `write` builds for `form`, which holds all that it is specialised on."""
    key = repr((write.__module__, write.__qualname__, target, form))
    with _building:
        code, name, *arguments = keeper(key, lambda: _built(write, target, form))
        return Kernel(_linked(code, name), *arguments)


def _built(write: Callable[[Builder, Form], None], target: Target, form: Form) -> tuple[Any, ...]:
    k, machine, module = _optimized(write, target, form)
    # All kernels are linked by one engine, so each needs a name of its own.
    name = module.get_function(builder.ENTRY).name = f"launch_{secrets.token_hex(12)}"
    return machine.emit_object(module), name, tuple(k.numbers), k.tensors, k.share


@cache
def _linked(code: bytes, name: str) -> Entry:
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return _ENTRY(engine.get_function_address(name))


@cache
def _engine() -> Any:
    """It owns the code of every kernel."""
    _initialize()
    for name, address in zip((builder.PARALLEL, builder.THREAD), threads.runtime(), strict=True):
        llvm.add_symbol(name, address)
    llvm.check_jit_execution()
    machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), machine)


def assembly(write: Callable[[Builder, Form], None], target: Target, form: Form) -> str:
    """The same kernel as text, for any target."""
    _, machine, module = _optimized(write, target, form)
    return str(machine.emit_assembly(module))


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@cache
def _machine(target: Target) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.processor, target.features, opt=3, jit=True
    )


def _optimized(
    write: Callable[[Builder, Form], None], target: Target, form: Form
) -> tuple[Builder, Any, Any]:
    _initialize()
    k = Builder(target, write.__name__)
    write(k, form)
    machine = _machine(target)
    # A context of its own, since other users of llvmlite may be working in the shared one.
    module = llvm.parse_assembly(k.finish(), llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return k, machine, module

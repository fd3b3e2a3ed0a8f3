"""Compile a built kernel with LLVM, and declare its launches."""

from __future__ import annotations

import ctypes
import secrets
import struct
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import torch
from torch import Tensor

from rewrite.cache import load, store
from rewrite.files import source_hash
from rewrite.gc_pause import gc_paused
from rewrite.kernels import launch
from rewrite.kernels.cpu.jit import builder, threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.targets import Target

Write = Callable[..., None]
"""It writes a kernel, from a `Builder` and any options."""
Dtypes = tuple[tuple[str, torch.dtype], ...]
Entry = Callable[[bytes, bytes], None]
"""Machine code. It takes its numbers, and the 64-bit addresses of its workspace and its tensors."""

WORKSPACE, FAULT = -1, -2
"""Bases that every launch has. In a table, a kernel that meets bad data sets the word `FAULT`."""

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
_building = threading.RLock()


class Kernel(NamedTuple):
    """Machine code, the arguments that its `Builder` has listed, and a thread's workspace."""

    entry: Entry
    addresses: Sequence[str]
    names: Sequence[tuple[str, int | None]]
    layout: str
    share: int

    def numbers(self, **given: Any) -> bytes:
        """They include `tasks` and `threads`."""
        given["share"] = self.share
        found = [given[name] if at is None else given[name][at] for name, at in self.names]
        return struct.pack(self.layout, *found)


class Launch(NamedTuple):
    """A kernel with its arguments."""

    entry: Entry
    numbers: bytes
    workspace: int
    """Its size in bytes."""
    places: Sequence[tuple[int, int]]
    """The base and the offset of each address. The workspace comes first."""


class Planner(launch.Planner):
    """For a `target`."""

    def __init__(self, target: Target, operands: Sequence[Tensor | None]) -> None:
        super().__init__(operands)
        self.target = target

    def kernel(self, write: Write, *options: Hashable, **operands: Any) -> Callable[..., None]:
        """Build `write(k, *options)` for the dtypes of those operands that are not None.

        Gives the function that launches it on them. That takes its other arguments by name.
        """
        operands = {name: x for name, x in operands.items() if x is not None}
        dtypes = tuple((name, x.dtype) for name, x in operands.items())
        kernel = compiled(write, self.target, dtypes, *options)

        def launch(**arguments: Any) -> None:
            strides = {f"{name}_strides": x.stride() for name, x in operands.items()}
            numbers, tensors = kernel.numbers(**strides | arguments), operands | arguments
            places = [(WORKSPACE, 0), *(self._address(tensors[name]) for name in kernel.addresses)]
            size = kernel.share * arguments["threads"]
            self.launches.append(Launch(kernel.entry, numbers, size, places))

        return launch

    def _address(self, tensor: Tensor | int) -> tuple[int, int]:
        if isinstance(tensor, int):  # `FAULT`
            return tensor, 0
        base, layout = self.place(tensor)
        return base, layout.offset


@cache
def compiled(write: Write, target: Target, dtypes: Dtypes, *options: Hashable) -> Kernel:
    """The arguments are all that a build is specialised on. No size is among them."""
    versions = source_hash("kernels"), llvmlite.__version__
    key = repr((versions, write.__module__, write.__qualname__, target, dtypes, options))
    with _building:
        if (built := load(key)) is None:
            with gc_paused():
                store(key, built := _built(*_optimized(write, target, dtypes, *options)))
        code, name, *arguments = built
        return Kernel(_linked(code, name), *arguments)


def _built(k: Builder, machine: Any, module: Any) -> tuple[Any, ...]:
    # All kernels are linked by one engine, so each needs a name of its own.
    name = module.get_function(builder.ENTRY).name = f"launch_{secrets.token_hex(12)}"
    names, layout = [number[:2] for number in k.numbers], "".join(code for *_, code in k.numbers)
    return machine.emit_object(module), name, k.addresses, names, layout, k.share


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


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@cache
def _machine(target: Target) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.processor, target.features, opt=3, jit=True
    )


def _optimized(write: Write, target: Target, dtypes: Dtypes, *options: Hashable) -> tuple[Any, ...]:
    _initialize()
    k = Builder(target, write.__name__, dict(dtypes))
    write(k, *options)
    machine = _machine(target)
    # A context of its own, since other users of llvmlite may be working in the shared one.
    module = llvm.parse_assembly(k.finish(), llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return k, machine, module

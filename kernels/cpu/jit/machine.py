"""Compile a built kernel with LLVM, and declare its launches."""

from __future__ import annotations

import ctypes
import secrets
import struct
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import llvmlite
import llvmlite.binding as llvm
from torch import Tensor

from rewrite.cache import load, store
from rewrite.files import source_hash
from rewrite.gc_pause import gc_paused
from rewrite.kernels import launch
from rewrite.kernels.cpu.jit import builder, threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.launch import Place

Specialization = TypeVar("Specialization", bound=Hashable)
Entry = Callable[[bytes, bytes], None]
"""Machine code. It takes its numbers, and the 64-bit addresses of its workspace and its tensors."""

WORKSPACE, FAULT = -1, -2
"""Bases that every launch has. In a table, a kernel that meets bad data sets the word `FAULT`."""

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
_building = threading.RLock()


class Kernel(NamedTuple):
    """Machine code, the names and the `struct` format of its numbers, and a thread's workspace."""

    entry: Entry
    names: tuple[str, ...]
    layout: str
    share: int

    def numbers(self, **given: float) -> bytes:
        """They include `tasks` and `threads`."""
        given["share"] = self.share
        return struct.pack(self.layout, *map(given.__getitem__, self.names))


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

    def launch(
        self,
        write: Callable[[Builder, Specialization], None],
        spec: Specialization,
        *tensors: Any,
        **numbers: Any,
    ) -> None:
        """The tensors come in the order in which `write` declares them; None for an unused one."""
        kernel = compiled(write, self.target, spec)
        places = [self.place(x) if isinstance(x, Tensor) else x for x in (None, *tensors)]
        offsets: Any = [
            (p.base, p.layout.offset) if type(p) is Place else (p or WORKSPACE, 0) for p in places
        ]
        size = kernel.share * numbers["threads"]
        self.launches.append(Launch(kernel.entry, kernel.numbers(**numbers), size, offsets))


@cache
def compiled(
    write: Callable[[Builder, Specialization], None], target: Target, spec: Specialization
) -> Kernel:
    """The kernel that `write` builds for `spec`, which holds all that it is specialised on."""
    versions = source_hash("kernels"), llvmlite.__version__
    key = repr((versions, write.__module__, write.__qualname__, target, spec))
    with _building:
        if (built := load(key)) is None:
            with gc_paused():
                store(key, built := _built(write, target, spec))
        code, name, *arguments = built
        return Kernel(_linked(code, name), *arguments)


def _built(
    write: Callable[[Builder, Specialization], None], target: Target, spec: Specialization
) -> tuple[Any, ...]:
    k, machine, module = _optimized(write, target, spec)
    # All kernels are linked by one engine, so each needs a name of its own.
    name = module.get_function(builder.ENTRY).name = f"launch_{secrets.token_hex(12)}"
    layout = "".join("q" if kind is int else "d" for _, kind in k.numbers)
    return machine.emit_object(module), name, tuple(n for n, _ in k.numbers), layout, k.share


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


def _optimized(
    write: Callable[[Builder, Specialization], None], target: Target, spec: Specialization
) -> tuple[Builder, Any, Any]:
    _initialize()
    k = Builder(target, write.__name__)
    write(k, spec)
    machine = _machine(target)
    # A context of its own, since other users of llvmlite may be working in the shared one.
    module = llvm.parse_assembly(k.finish(), llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return k, machine, module

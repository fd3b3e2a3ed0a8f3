"""Runs Arm's machine code on any processor, in Unicorn.

LLVM links the code as it would on Arm. The emulator sees this process's memory at the same
addresses, so a guard page stops it as it stops a native kernel.
"""

import ctypes
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm
import unicorn
from unicorn import arm64_const as arm

from rewrite.kernels.cpu.jit import builder, machine, targets, threads

LINUX = replace(targets.NEON, name="Arm-Linux")
MAC = replace(LINUX, name="Arm-macOS", triple="arm64-apple-darwin23.0.0", processor="apple-m1")
MAC = replace(MAC, features="+neon,+dotprod")
TARGETS = LINUX, MAC

_FIRST, _END = 1 << 16, 1 << 47
_ARGUMENTS = arm.UC_ARM64_REG_X0, arm.UC_ARM64_REG_X1, arm.UC_ARM64_REG_X2
# All that a kernel may use. A thread on macOS has 512 kB.
_STACK = ctypes.create_string_buffer(1 << 16)
_RETURN = ctypes.addressof(_STACK) + 15 & -16


def _address(name):
    return ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value


def _repeat(to, pattern, size):
    ctypes.memmove(to, ctypes.string_at(pattern, 16) * (size // 16 + 1), size)


# What LLVM calls in the C library, by name: where the emulator stops, and what is done there.
_LIBRARY = {
    "memset": (_address("memset"), lambda to, byte, size: ctypes.memset(to, byte & 0xFF, size)),
    "memcpy": (_address("memcpy"), ctypes.memmove),
    "bzero": (_RETURN + 16, lambda to, size, _: ctypes.memset(to, 0, size)),
    "memset_pattern16": (_RETURN + 32, _repeat),
}


@cache
def _engine(target):
    """One for each format of object file."""
    machine._engine()  # which names OpenMP's entry points
    for name, address in zip((builder.PARALLEL, builder.THREAD), threads.runtime(), strict=True):
        llvm.add_symbol(f"_{name}", address)
    for name, (address, _) in _LIBRARY.items():
        llvm.add_symbol(f"_{name}", address)  # as macOS spells them
    empty = llvm.parse_assembly("", llvm.create_context())
    empty.triple = target.triple
    return llvm.create_mcjit_compiler(empty, machine._machine.__wrapped__(target), use_lmm=True)


@cache
def _processor(target):
    cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
    cpu.ctl_set_cpu_model(arm.UC_CPU_ARM64_MAX if target is MAC else arm.UC_CPU_ARM64_A57)
    cpu.ctl_set_tlb_mode(unicorn.UC_TLB_VIRTUAL)
    cpu.mem_map_ptr(_FIRST, _END - _FIRST, unicorn.UC_PROT_ALL, _FIRST)
    cpu.ctl_exits_enabled(True)
    cpu.ctl_set_exits([_RETURN, *threads.runtime(), *dict(_LIBRARY.values())])
    return cpu


def _call(cpu, address, arguments, stack, thread=0):
    """The threads of a parallel region run one after another, the last first."""
    for register, value in zip(_ARGUMENTS, arguments, strict=False):
        cpu.reg_write(register, value)
    cpu.reg_write(arm.UC_ARM64_REG_SP, stack)
    cpu.reg_write(arm.UC_ARM64_REG_LR, _RETURN)
    parallel, thread_number = threads.runtime()
    while True:
        cpu.emu_start(address, 0)
        stop, address = cpu.reg_read(arm.UC_ARM64_REG_PC), cpu.reg_read(arm.UC_ARM64_REG_LR)
        if stop == parallel:
            worker, data, team = map(cpu.reg_read, _ARGUMENTS)
            caller, top = cpu.context_save(), cpu.reg_read(arm.UC_ARM64_REG_SP)
            for number in reversed(range(team & 0xFFFFFFFF)):
                _call(cpu, worker, [data], top, number)
            cpu.context_restore(caller)
        elif stop == thread_number:
            cpu.reg_write(arm.UC_ARM64_REG_X0, thread)
        elif stop == _RETURN:
            return
        else:
            dict(_LIBRARY.values())[stop](*map(cpu.reg_read, _ARGUMENTS))


def linked(target, code, name):
    """Takes the place of `machine._linked`."""
    engine = _engine(target)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(name)

    def entry(*arrays):
        pointers = [ctypes.cast(array, ctypes.c_void_p).value for array in arrays]
        _call(_processor(target), address, pointers, _RETURN + len(_STACK) - 16)
        assert not any(_STACK[:4096]), "the kernel has outgrown its stack"

    return entry

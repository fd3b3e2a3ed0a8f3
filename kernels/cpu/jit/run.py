"""The native loop over a table of launches. It runs without the interpreter's lock.

A table has two parts. Its *rows* hold for any sizes: each is the number of a record, and then the
numbers of the bases that the launch reads and writes. A *record* holds what depends on sizes: the
kernel, an offset for each base, and the kernel's numbers. Many rows may share one record.
"""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from llvmlite import ir

from rewrite.kernels.cpu.jit import machine
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Launch
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.jit.values import I64, POINTER, VOID

_MAX_BASES = 16
_KERNEL = ir.FunctionType(VOID, [POINTER, POINTER])


def record(launch: Launch, offsets: list[int]) -> bytes:
    """`offsets` has the workspace's, and then one for each tensor."""
    entry = ctypes.c_void_p.from_buffer(launch.entry).value  # type: ignore[arg-type]
    return struct.pack(f"{len(offsets) + 2}Q", entry, len(offsets), *offsets) + launch.numbers


def write(k: Builder) -> None:
    """Its own numbers give the length of the table, and its addresses are the table's parts."""
    code, (length,), parts = k.code, k.integers("length"), ("rows", "records", "bases", "fault")
    rows, records, bases, fault = (k.tensor(name, dtype=torch.int64) for name in parts)
    with code.goto_entry_block():
        addresses = replace(bases, pointer=code.alloca(I64, _MAX_BASES))
    done = k.cell(k.integer(0))
    with k.until(done.get, length) as at:
        own = replace(records, pointer=code.inttoptr(records.integer(rows.integer(at)).ir, POINTER))
        count = own.integer(1)
        with k.loop(0, count) as i:
            addresses.set_integer(i, bases.integer(rows.integer(at + i + 1)) + own.integer(i + 2))
        kernel = code.inttoptr(own.integer(0).ir, _KERNEL.as_pointer())
        code.call(kernel, [own.at(count + 2).pointer, addresses.pointer])
        done.set(fault.integer(0).equals(0).choose(at + count + 1, length))


def loop(target: Target, words: Sequence[int]) -> Callable[[int, Any, list[int]], bool]:
    """For these rows, a function of the workspace, an array of pointers to the records, and the
    addresses of all bases but the last, which is `FAULT`. It stops at a fault, and gives False."""
    kernel, rows = machine.compiled(write, target, ()), array("q", words)
    numbers, pack = kernel.numbers(threads=1, tasks=1, length=len(rows)), struct.Struct("5Q").pack

    def run(workspace: int, records: Any, addresses: list[int]) -> bool:
        bases = array("Q", [*addresses, 0, 0])
        start, count = bases.buffer_info()
        fault = bases[-2] = start + 8 * (count - 1)
        parts = rows.buffer_info()[0], ctypes.addressof(records), start, fault
        kernel.entry(numbers, pack(workspace, *parts))
        return not bases[-1]

    return run

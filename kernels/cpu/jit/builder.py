"""Builds one kernel: its arguments, scratch space, loops and parallel tasks.

def double(k):
    x, out, (size,) = k.tensor("x", rank=2), k.tensor("out"), k.integers("size")
    with k.tasks() as row:
        for i, n in k.along(size):
            out.store(row * size + i, x.row(row).vector(i, n) * 2, n)

launch = planner.kernel(double, x=source, out=result)
launch(size=64, tasks=rows, threads=2)
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Generic

import torch
from llvmlite import ir

from rewrite.kernels.cpu.jit import values
from rewrite.kernels.cpu.jit.memory import LINE, Memory
from rewrite.kernels.cpu.jit.targets import Target
from rewrite.kernels.cpu.jit.values import F32, I8, I32, I64, POINTER, VOID, Int, Real, Test, V

PARALLEL, THREAD = "rewrite_parallel", "rewrite_thread"
"""The names under which a kernel calls `GOMP_parallel` and `omp_get_thread_num`."""
ENTRY = "launch"


class Cell(Generic[V]):
    """A variable. LLVM keeps it in a register."""

    def __init__(self, k: Builder, first: V) -> None:
        self._first = first
        with k.code.goto_entry_block():
            self._slot = k.code.alloca(first.ir.type)
        self.set(first)

    def get(self) -> V:
        return type(self._first)(self._first.code, self._first.code.load(self._slot))

    def set(self, value: V) -> None:
        self._first.code.store(self._first.like(value).ir, self._slot)


class Builder:
    """The body that each thread runs.

    Its arguments are two arrays of 64-bit words: the numbers, which are fixed for a plan, and the
    addresses of a call. The first address is the workspace, where each thread has a share: a
    cache line with its count of tasks, and then its scratch space.
    """

    def __init__(self, target: Target, name: str, dtypes: Mapping[str, torch.dtype]) -> None:
        self.target, self.lanes, self.width = target, target.lanes, target.width
        self.module, self._dtypes = ir.Module(name), dtypes
        self.numbers: list[tuple[str, int | None, str]] = []
        """The name of each, its place if it is one of a sequence, and its `struct` format."""
        self.addresses: list[str] = []
        """The name of each after the first."""
        self.share = LINE
        """Bytes of workspace for each thread."""
        self._body = self._function("body", POINTER)
        entry, start = self._body.append_basic_block(), self._body.append_basic_block()
        self.code = ir.IRBuilder(entry)
        self.code.branch(start)
        self.code.position_at_end(start)
        self._arrays = [self._word(self._body.args[0], at, POINTER) for at in range(2)]
        self._threads, self._tasks, self._share = self.integers("threads tasks share")
        # Alone, it may be running on a thread of some other team.
        number = Int(self.code, self.code.zext(values.call(self.code, THREAD, I32), I64))
        self._thread = (self._threads > 1).choose(number, 0)
        self._workspace = self._word(self._arrays[1], 0, POINTER)

    def integers(self, names: str, at: int | None = None) -> list[Int]:
        """With `at`, a launch gives a sequence for each name, and these are from that place."""
        return [Int(self.code, self._number(name, at, I64)) for name in names.split()]

    def array(self, name: str, length: int) -> list[Int]:
        return [self.integers(name, at)[0] for at in range(length)]

    def reals(self, names: str) -> list[Real]:
        wide = (self._number(name, None, ir.DoubleType()) for name in names.split())
        return [Real(self.code, self.code.fptrunc(number, F32)) for number in wide]

    def tests(self, names: str) -> list[Test]:
        return [number > 0 for number in self.integers(names)]

    def tensor(
        self, name: str, rank: int = 0, dense: bool = True, dtype: torch.dtype | None = None
    ) -> Memory:
        """An operand, or with `dtype` a tensor that each launch gives. With `rank`, it has strides.

        A name that ends in "?" is optional, and its `Memory` is false if the operand is None.
        """
        if name.endswith("?") and (name := name[:-1]) not in self._dtypes:
            nowhere = [self.integer(0)] * rank
            return Memory(self.code, POINTER(None), torch.float32, self.lanes, nowhere)
        self.addresses.append(name)
        pointer = self._word(self._arrays[1], len(self.addresses), POINTER)
        strides, dtype = self.array(f"{name}_strides", rank), dtype or self._dtypes[name]
        step = None if dense else strides[-1]
        return Memory(self.code, pointer, dtype, self.lanes, strides, step)

    def tensors(self, names: str, rank: int = 0, dense: bool = True) -> list[Memory]:
        return [self.tensor(name, rank, dense) for name in names.split()]

    def scratch(self, floats: int) -> Memory:
        """Space of this thread's own, which starts on a cache line."""
        pointer = self._in_share(self._thread, self.share)
        self.share += -(-4 * floats // LINE) * LINE
        return Memory(self.code, pointer, torch.float32, self.lanes)

    def integer(self, number: Int | int) -> Int:
        return number if isinstance(number, Int) else Int(self.code, I64(number))

    def test(self, truth: bool) -> Test:
        return Test(self.code, values.I1(truth))

    def vector(self, number: Real | float) -> Real:
        return Real(self.code, ir.VectorType(F32, self.lanes)(None)).like(number)

    def cell(self, first: V) -> Cell[V]:
        return Cell(self, first)

    def free_registers(self) -> None:
        """No vector stays in a register here. LLVM would keep constants, and spill the sums."""
        is_x86 = self.target.triple.startswith("x86")
        name, count = ("xmm", 32 if self.target.has("avx512f") else 16) if is_x86 else ("v", 32)
        lost = ",".join(f"~{{{name}{number}}}" for number in range(count))
        self.code.asm(ir.FunctionType(VOID, []), "", lost, [], side_effect=True)

    def when(self, test: Test) -> AbstractContextManager[object]:
        return self.code.if_then(test.ir)

    @contextmanager
    def loop(self, start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
        counter = self.cell(self.integer(start))
        with self.until(counter.get, stop) as index:
            yield index
            counter.set(index + step)

    @contextmanager
    def until(self, advance: Callable[[], Int], stop: Int | int) -> Iterator[Int]:
        """Repeat for as long as `advance()` gives less than `stop`."""
        code = self.code
        head, body, done = (code.append_basic_block() for _ in range(3))
        code.branch(head)
        code.position_at_end(head)
        index = advance()
        code.cbranch((index < stop).ir, body, done)
        code.position_at_end(body)
        yield index
        code.branch(head)
        code.position_at_end(done)

    def along(self, size: Int | int, per_lane: int = 1) -> Iterator[tuple[Int, Int | None]]:
        """A loop over the vectors of a row, which gives the column and the count of each.

        Its body is written twice: for whole vectors, whose count is None, and then for the rest.
        """
        size, step = self.integer(size), self.lanes * per_lane
        rest = size % step
        with self.loop(0, size - rest, step) as column:
            yield column, None
        with self.when(rest > 0):
            yield size - rest, rest

    @contextmanager
    def tasks(self, count: Int | None = None) -> Iterator[Int]:
        """The parallel loop. A thread takes its own run of tasks in order, and then helps others.

        So neighbouring tasks mostly share a cache, and a thread that starts late delays nobody.
        `count` is for a kernel that has found its own number of tasks.
        """
        total = self._tasks if count is None else count
        with self.loop(0, self._threads) as turn:
            owner = (self._thread + turn) % self._threads
            first, stop = (total * at // self._threads for at in (owner, owner + 1))
            taken = self._in_share(owner, 0)

            def take() -> Int:
                done = self.code.atomic_rmw("add", taken, I64(1), "monotonic")
                return first + Int(self.code, done)

            with self.until(take, stop) as task:
                yield task

    def finish(self) -> str:
        """The module, as text."""
        self.code.ret_void()
        self._body.linkage = "internal"
        self._body.attributes.add("noinline")
        self._build_entry()
        return str(self.module)

    def _build_entry(self) -> None:
        entry = self._function(ENTRY, POINTER, POINTER)
        code = self.code = ir.IRBuilder(entry.append_basic_block())
        pair = code.alloca(POINTER, 2)
        for at, array in enumerate(entry.args):
            code.store(array, code.gep(pair, [I64(at)], source_etype=I64))
        threads, _, self._share = (Int(code, self._word(entry.args[0], at, I64)) for at in range(3))
        self._workspace = self._word(entry.args[1], 0, POINTER)
        with self.loop(0, threads) as thread:
            code.store(I64(0), self._in_share(thread, 0))
        with code.if_else(threads.equals(1).ir) as (alone, together):
            with alone:
                code.call(self._body, [pair])
            with together:
                team = code.trunc(threads.ir, I32)
                values.call(code, PARALLEL, VOID, self._body, pair, team, I32(0))
        code.ret_void()

    def _function(self, name: str, *parameters: ir.Type) -> ir.Function:
        return ir.Function(self.module, ir.FunctionType(VOID, parameters), name)

    def _word(self, array: ir.Value, index: int, kind: ir.Type) -> ir.Value:
        return self.code.load(self.code.gep(array, [I64(index)], source_etype=I64), typ=kind)

    def _number(self, name: str, at: int | None, kind: ir.Type) -> ir.Value:
        self.numbers.append((name, at, "q" if kind == I64 else "d"))
        return self._word(self._arrays[0], len(self.numbers) - 1, kind)

    def _in_share(self, thread: Int, offset: int) -> ir.Value:
        return self.code.gep(self._workspace, [(thread * self._share + offset).ir], source_etype=I8)

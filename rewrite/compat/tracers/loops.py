"""Trace the code before and after a loop that breaks the graph.

Dynamo cannot resume inside a loop or a `try`. It leaves the whole function to Python, or all that
follows. Here Python runs only that statement, and the rest of the function is a frame of its own.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._dynamo import bytecode_analysis as analysis
from torch._dynamo import bytecode_transformation as bytecode
from torch._dynamo.bytecode_transformation import Instruction, create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX as RESUMED
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Tracer
from torch._dynamo.symbolic_convert import SpeculationEntry, tls
from torch.utils.weak import WeakIdKeyDictionary

from rewrite.compat.process import replaced
from rewrite.compat.tracers.frames import wrapped

_flows = WeakIdKeyDictionary()


class _Flow:
    """The control flow of a function. An instruction is known by its position."""

    def __init__(self, steps: list[Instruction]) -> None:
        at = {step: number for number, step in enumerate(steps)}
        self._next: dict[int, list[int]] = {}
        depths, todo = {0: 0}, [0]
        while todo:
            step, edges = steps[here := todo.pop()], {}
            arg = (step.arg or 0) if step.opcode >= dis.HAVE_ARGUMENT else None
            effect = functools.partial(dis.stack_effect, step.opcode, arg)
            if step.opcode not in analysis.TERMINAL_OPCODES and here + 1 < len(steps):
                edges[here + 1] = depths[here] + effect(jump=False)
            if step.target:
                edges[at[step.target]] = depths[here] + effect(jump=True)
            if handler := step.exn_tab_entry:
                edges[at[handler.target]] = handler.depth + handler.lasti + 1
            self._next[here] = list(edges)
            todo += edges.keys() - depths.keys()
            depths |= edges
        heads = {to for here, edges in self._next.items() for to in edges if to <= here}
        after = functools.cache(self._after)
        self.in_loops = {here for head in heads for here in after(head) if head in after(here)}
        self._calls = {here for here in depths if steps[here].opname.startswith("CALL")}
        between = (at for at, depth in depths.items() if not (depth or steps[at].exn_tab_entry))
        self._between = frozenset(between) - self.in_loops
        # What runs after a break is given only the variables that it names.
        names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        self.may_resume = names.isdisjoint(("locals", "eval", "exec"))
        self.rests: dict[tuple[int, tuple[str, ...]], CodeType] = {}

    def _after(self, start: int, stops: frozenset[int] = frozenset()) -> set[int]:
        found, todo = set[int](), [start]
        while todo:
            new = set(self._next[todo.pop()]) - found
            found |= new
            todo += new - stops
        return found

    def exits(self, start: int) -> list[int]:
        """Where the next statements outside any block begin, if there is more to trace."""
        first = self._after(start, self._between) & self._between
        return sorted(at for at in first if self._after(at) & self._calls)


def _flow_of(tracer: Any) -> _Flow:
    if tracer.f_code not in _flows:
        _flows[tracer.f_code] = _Flow(tracer.instructions)
    return _flows[tracer.f_code]


def is_in_a_loop(tracer: Any) -> bool:
    """Of the function that it is tracing, or of one that has called that."""
    is_here = (tracer.instruction_pointer or 0) - 1 in _flow_of(tracer).in_loops
    return is_here or bool(tracer.parent and is_in_a_loop(tracer.parent))


def is_resumed(code: CodeType) -> bool:
    """Whether it is the rest of a function, after a graph break."""
    return code.co_name.startswith(RESUMED)


def resumes(result: Any) -> bool:
    """Whether the code that Dynamo has made of a frame goes on in another."""
    code = result.guarded_code.code
    return any(name.startswith("__resume_at") for name in code.co_names) or any(
        isinstance(constant, FunctionType) for constant in code.co_consts
    )


@contextlib.contextmanager
def resuming(at_a_break_in_a_loop: Callable[[], None]) -> Iterator[None]:
    """Dynamo ends its graph at the last checkpoint before a break that it cannot resume from."""
    broken_at = 0

    def may_resume_here(may_resume: Any, tracer: Any) -> bool:
        return may_resume(tracer) and _flow_of(tracer).may_resume and not is_in_a_loop(tracer)

    def note_the_break(fail: Any, checkpoint: Any, *args: Any) -> None:
        nonlocal broken_at
        if is_in_a_loop(tracer := tls.current_tx):
            at_a_break_in_a_loop()
        broken_at = tracer.indexof[tracer.current_instruction]
        fail(checkpoint, *args)

    def leave_one_statement(leave: Any, tracer: Any, first: Instruction) -> None:
        exits = _flow_of(tracer).exits(broken_at)
        calls = [_call_of_the_rest(tracer, at) for at in exits]
        leave(tracer, first)
        for at, call in zip(exits, calls, strict=True):
            jump = bytecode.create_jump_absolute(call[0])
            for field in ("opcode", "opname", "arg", "argval", "target"):
                setattr(tracer.instructions[at], field, getattr(jump, field))
            tracer.output.add_output_instructions(call)

    with (
        replaced(Tracer, "is_non_empty_graph", lambda _: True),  # or it would make no checkpoint
        wrapped(Tracer, "should_compile_partial_graph", may_resume_here),
        wrapped(SpeculationEntry, "fail_and_restart_analysis", note_the_break),
        wrapped(Tracer, "step_graph_break", leave_one_statement),
    ):
        yield


def _call_of_the_rest(tracer: Any, at: int) -> list[Instruction]:
    """Instructions that return what the function would, from this position on."""
    code, rests = tracer.f_code.replace(), _flow_of(tracer).rests  # a copy keeps no cache alive
    cells = tuple(sorted(code.co_cellvars + code.co_freevars))
    live = analysis.livevars_analysis(tracer.instructions, tracer.instructions[at]) - {*cells}

    def rest(*closure: Any) -> Any:
        frame = sys._getframe(1)
        values = frame.f_locals
        names = tuple(sorted(live.intersection(values)))
        if (at, names) not in rests:
            rests[at, names] = _starting_at(code, at, names, cells)
        function = FunctionType(rests[at, names], frame.f_globals, closure=closure)
        return function(*map(values.get, names))

    skip_code(rest.__code__)
    return [
        *bytecode.add_push_null(create_instruction("LOAD_CONST", argval=rest)),
        *map(PyCodegen(tracer).create_load_closure, cells),
        *bytecode.create_call_function(len(cells), False),
        create_instruction("RETURN_VALUE"),
    ]


@torch.compiler.disable
def _starting_at(
    code: CodeType, at: int, names: tuple[str, ...], cells: tuple[str, ...]
) -> CodeType:
    """The code, with these variables as its arguments and all its cells as its closure."""

    def change(steps: list[Instruction], options: dict[str, Any]) -> None:
        start = [create_instruction("COPY_FREE_VARS", arg=len(cells))] if cells else []
        start += [create_instruction("RESUME", arg=0), bytecode.create_jump_absolute(steps[at])]
        steps[:] = analysis.remove_dead_code(start + steps)
        used = {step.argval for step in steps if step.opcode in dis.haslocal} - {*names, *cells}
        options.update(co_name=f"{RESUMED}_{code.co_name}_at_{at}")
        options.update(co_argcount=len(names), co_posonlyargcount=0, co_kwonlyargcount=0)
        options.update(co_varnames=(*names, *sorted(used)), co_cellvars=(), co_freevars=cells)
        options["co_flags"] &= ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)

    return bytecode.transform_code_object(code, change)[0]

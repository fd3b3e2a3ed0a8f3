"""Calls whose errors the model means to catch. A graph runs outside the model's `try` blocks."""

from __future__ import annotations

import dis
import itertools
import re
from collections.abc import Iterable
from types import CodeType

import torch
from torch.fx import GraphModule, Node

from rewrite.compat.operators import OpOverload, OpOverloadPacket, short_name
from rewrite.compat.tracers.dynamo import value_of
from rewrite.engine.report import frames_of
from rewrite.frontends.subgraphs import all_nodes
from rewrite.values import tensors_in

_ERRORS = re.compile("Exception$|(Assertion|Runtime|Index|Lookup|LinAlg)Error$")
_CHECKING = re.compile(
    "linalg|cholesky|inverse|svd|^_?lu|assert|check|entropy|multinomial|normal$|bernoulli|poisson"
)


def may_catch(module: GraphModule, traced: Iterable[CodeType]) -> bool:
    """Whether one of Dynamo's graphs has a call that some values make fail, inside a `try`."""
    tried = {(code.co_filename, line) for code in set(traced) for line in _tried_lines(code)}
    inside = (node for node in all_nodes(module) if not tried.isdisjoint(frames_of(node)))
    return bool(tried) and any(map(_checks_values, inside))


def _checks_values(node: Node) -> bool:
    """Integers may be indices, classes or divisors. A custom operator may check anything."""
    operands = tensors_in([value_of(given) for given in node.all_input_nodes])
    has_integers = any(tensor.dtype in (torch.int64, torch.int32) for tensor in operands)
    is_operator = isinstance(node.target, OpOverload | OpOverloadPacket)
    return has_integers or is_operator or bool(_CHECKING.search(short_name(node.target)))


def _tried_lines(code: CodeType) -> set[int | None]:
    """Those inside any block, if the function has a handler for an operator's errors."""
    if not code.co_exceptiontable:
        return set()
    steps = list(dis.get_instructions(code))
    if "suppress" not in code.co_names and not any(_catches(steps, at) for at in range(len(steps))):
        return set()
    blocks = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    inside = (step for step in steps if any(b.start <= step.offset < b.end for b in blocks))
    return {step.positions and step.positions.lineno for step in inside}


def _catches(steps: list[dis.Instruction], at: int) -> bool:
    if steps[at].opname != "CHECK_EXC_MATCH":
        return steps[at].opname == "PUSH_EXC_INFO" and steps[at + 1].opname == "POP_TOP"  # bare
    named = itertools.takewhile(lambda s: s.opname.startswith(("LOAD", "BUILD")), steps[:at][::-1])
    return any(_ERRORS.search(str(step.argval)) for step in named)

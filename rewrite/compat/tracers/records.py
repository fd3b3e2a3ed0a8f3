"""What Dynamo has traced and where it has broken a graph, from its own records."""

from __future__ import annotations

import collections
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo import convert_frame, utils
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._guards import TracingContext

from rewrite.compat.process import exclusively, replaced
from rewrite.compat.tracers import frames, parts

label = torch._C._profiler._RecordFunctionFast
"""`record_function` with no Python frame, which Dynamo would try to trace."""

_OURS = str(Path(__file__).parents[2] / "frontends"), parts.__file__
_LIBRARIES = (*torch.__path__, *_OURS, "<")
_PLACE = re.compile(r"([^/\\\s]+\.py:\d+) in ")
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(_at_\d+)+$")


class GraphBreak(NamedTuple):
    source: str
    reason: str


class Trace(NamedTuple):
    source: str
    reason: str
    seconds: float


@contextlib.contextmanager
def recording() -> Iterator[tuple[list[GraphBreak], list[Trace]]]:
    """The lists are complete after the block. Dynamo then forgets the code that was new to it."""
    breaks, traces, metrics = list[GraphBreak](), list[Trace](), collections.deque[Any]()
    codes = convert_frame.Tracker()

    def note(log: Any, tracer: Any, options: Any, reason: str, exc: Any) -> None:
        stack = getattr(exc, "real_stack", None) or TracingContext.extract_stack()
        own = [at for at in stack if not at.filename.startswith(_LIBRARIES)] or stack
        source = _source(own[-1].filename, own[-1].lineno) if own else ""
        summary = re.findall(r"^(?:\A|  Explanation: )(.+)", str(exc), re.MULTILINE)[:2]
        if (found := GraphBreak(source, ": ".join(summary))) not in breaks:
            breaks.append(found)
        log(tracer, options, reason, exc)

    def note_skip(skip: Any) -> None:
        code = frames.traced_code()[0]
        reason = (
            f"`{code.co_name}` runs as Python, since a graph would not give eager mode's result"
        )
        if not code.co_filename.startswith(_OURS):  # the model's own function comes next
            breaks.append(GraphBreak(_source(code.co_filename, code.co_firstlineno), reason))
        skip()

    try:
        with (
            frames.wrapped(frames, "skip", note_skip),
            frames.wrapped(InstructionTranslatorBase, "log_graph_break", note),
            replaced(utils, "_compilation_metrics", metrics),
            replaced(convert_frame, "input_codes", codes),
        ):
            yield breaks, traces
    finally:
        with exclusively():
            for code in (reference() for reference in codes.seen):
                if code and code not in convert_frame.input_codes:
                    reset_code(code)
    known = set()
    for made in (made for made in metrics if made.graph_op_count):
        key = made.co_filename, made.co_firstlineno, made.co_name
        is_call = made.co_filename.startswith(_OURS)
        source = "the model" if is_call else _source(*key[:2])
        reason = "the first call" + f" of `{made.co_name}`" * (not is_call)
        if key in known:
            guard, _, comment = str(made.recompile_reason).partition("\n")[0].partition("  #")
            reason = f"a guard failed: {guard.split(': ', 1)[-1].strip()}"
            source = next(iter(_PLACE.findall(comment)), source)
        elif resumed := _RESUMED.match(made.co_name):
            reason = f"`{resumed[1]}` goes on after a break"
        traces.append(Trace(source, reason, (made.duration_us or 0) / 1e6))
        known.add(key)


def _source(file: str, line: int | None) -> str:
    return f"{os.path.basename(file)}:{line}"

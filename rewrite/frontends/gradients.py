"""Export keeps only the `forward` of a custom `autograd.Function`, and does not say so."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Iterator

from torch.autograd import Function
from torch.export import ExportedProgram
from torch.fx import GraphModule

_FRAME = re.compile(r'File "(.+)", line (\d+), in ')


def warn_of_lost_backward(program: ExportedProgram) -> None:
    graphs = (m.graph for m in program.graph_module.modules() if isinstance(m, GraphModule))
    traces = {node.meta.get("stack_trace") or "" for graph in graphs for node in graph.nodes}
    passed = {(file, int(line)) for trace in traces for file, line in _FRAME.findall(trace)}
    if lost := sorted({f.__name__ for f in _custom(Function) if not passed.isdisjoint(_lines(f))}):
        warnings.warn(
            f"torch.export drops the backward of {', '.join(lost)}, so gradients may differ. To "
            'train, use torch.compile(model, backend="rewrite"); for inference, pass freeze=True',
            stacklevel=3,
        )


def _custom(base: type[Function]) -> Iterator[type[Function]]:
    for function in base.__subclasses__():
        # PyTorch's own, and ours, stand for operators that the graph holds.
        if function.__module__.partition(".")[0] not in ("torch", "rewrite"):
            yield function
        yield from _custom(function)


def _lines(function: type[Function]) -> set[tuple[str, int | None]]:
    code = getattr(inspect.unwrap(function.forward), "__code__", None)
    return {(code.co_filename, line) for *_, line in code.co_lines()} if code else set()

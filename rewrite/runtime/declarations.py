"""What one step of a segment does for some layouts. This module imports llvmlite.

A fused operator's plan says that. For a view or a small operator, PyTorch itself is run on blank
tensors, so that each result has exactly the layout that it has in eager mode.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewrite.compat.fakes import storage_of
from rewrite.compat.operators import OpOverload, full_name
from rewrite.kernels.cpu import elementwise
from rewrite.kernels.cpu.conv import pooling
from rewrite.kernels.cpu.jit import targets
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.operands import DTYPES
from rewrite.kernels.launch import Layout, Place, start_of, twins
from rewrite.kernels.unsupported import Unsupported
from rewrite.ops import schemas
from rewrite.replacements.backends.native_plan import NativePlan
from rewrite.replacements.selection import selector
from rewrite.replacements.selection.records import KernelCall
from rewrite.runtime import lower
from rewrite.runtime.program import Step
from rewrite.values import leaves, tensors_in
from rewrite.weights.packing import Packing

_COPIED = (*DTYPES, torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64)
_INDICES = {torch.ops.aten.embedding.default: 1, torch.ops.aten.index_copy_.default: 2}


class Declaration(NamedTuple):
    """The bases of its places and launches are its step's `operands`, and then its buffers."""

    results: Sequence[Any]
    """Each is a `Place`, a number, or a base that is itself the result, as a `BaseIndex`."""
    is_list: bool = False
    buffers: Sequence[Layout] = ()
    launches: Sequence[Any] = ()
    packings: Mapping[int, Packing] = {}
    record: KernelCall | None = None


class BaseIndex(int):
    """The number of a base."""


def operands(step: Step) -> Sequence[Any]:
    record = lower.fused(step.target)
    return record.tensors(step.args) if record else leaves((step.args, step.kwargs))


def native_plan(step: Step) -> tuple[NativePlan, KernelCall]:
    """Of a fused step on blank tensors."""
    chosen = _tried(selector.chosen_for, lower.fused(step.target), step.args)
    if not isinstance(chosen.plan, NativePlan):
        raise Unsupported("the library runs this call")
    return chosen.plan, chosen.record


def _tried(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (RuntimeError, LookupError, ValueError, ArithmeticError) as error:
        raise Unsupported("the real call is to raise this") from error


def declare(step: Step, packed: torch.dtype | None) -> Declaration:
    """For a step on blank tensors. Raises `Unsupported` if it cannot be launched."""
    if lower.fused(step.target):
        plan, record = native_plan(step)
        buffers, launches, results = plan.schedule(packed)
        about = buffers, launches, plan.packings, record
        return Declaration(list(map(BaseIndex, results)), len(results) > 1, *about)
    given: list[Any] = [x if isinstance(x, Tensor) else None for x in operands(step)]
    if tensors_in(given) and not isinstance(step.target, OpOverload):
        raise Unsupported("Python's arithmetic is for sizes")
    if step.target in _INDICES:
        step.args[_INDICES[step.target]].zero_()
    result = _tried(step.target, *step.args, **step.kwargs)
    results, is_list = leaves(result), isinstance(result, list | tuple)
    if not tensors_in(results):
        return Declaration(results, is_list)
    if not all(x.is_cpu and x.layout is torch.strided and x.numel() for x in results):
        raise Unsupported("a result is empty, or is no plain tensor")
    first, writes = given[0], step.target in lower.WRITES
    if first is not None and storage_of(results[0]) == storage_of(first) and not writes:
        if results[0].dtype != first.dtype:
            raise Unsupported("a view has another dtype")
        views = [
            BaseIndex(0) if x is first else Place(0, Layout.of(x, start_of(x))) for x in results
        ]
        return Declaration(views, is_list)
    planner = Planner(targets.host(), meta := twins(given))
    out = meta[0] if writes else planner.buffer(Layout.of(result))
    _launch(planner, step, tensors_in(meta), out)
    buffers, launches, (base,) = planner.finish(out)
    return Declaration([BaseIndex(base)], False, buffers, launches)


def _launch(planner: Planner, step: Step, tensors: Sequence[Tensor], out: Tensor) -> None:
    op: Any = step.target
    name, args = full_name(op), schemas.by_name(op, step.args, step.kwargs)
    x, last = tensors[0], tensors[-1]
    is_alike = all(t.dtype == out.dtype for t in tensors if t.numel())
    if out.dtype not in _COPIED or args.get("pin_memory"):
        raise Unsupported("no kernel writes such a result")
    if name == "aten.cat" and is_alike:
        parts = [part for part in tensors if part.numel()]
        places = out.split([part.shape[args["dim"]] for part in parts], args["dim"])
        for place, part in zip(places, parts, strict=True):
            elementwise.launch(planner, "copy", place, part)
    elif name == "aten.embedding" and out.is_contiguous():
        elementwise.launch(planner, "gather", out.view(-1, x.shape[1]), x, indices=last)
    elif name == "aten.index_copy_" and last.dim() == out.dim() > 0 and last.numel():
        out, last = out.movedim(args["dim"], 0), last.movedim(args["dim"], 0)
        elementwise.launch(planner, "scatter", out, last, indices=tensors[1])
    elif name == "aten.copy_" and is_alike and len(tensors) == 2:
        elementwise.launch(planner, "copy", out, last)
    elif name == "aten.max_pool2d" and all(map(_is_channels_last, (x, out))):
        fields = args["kernel_size"], args["stride"] or args["kernel_size"]
        fields += args["padding"], args["dilation"]  # type: ignore[assignment]
        pooling.launch(planner, x, out, *((leaves(field) * 2)[:2] for field in fields))
    elif name in lower.REARRANGING and (x.dtype == out.dtype or {x.dtype, out.dtype} <= {*DTYPES}):
        out = out if x.shape == out.shape else out.view(x.shape)
        elementwise.launch(planner, "copy" if x.dtype == out.dtype else "cast", out, x)
    elif name in lower.ARITHMETIC and is_alike and _is_plain(name, args, out.dtype):
        number = [args["other"]] if isinstance(args.get("other"), int | float) else []
        elementwise.launch(planner, name.removeprefix("aten."), out, *tensors, *number)
    else:
        raise Unsupported("no kernel has this step")


def _is_channels_last(x: Tensor) -> bool:
    return x.dtype in DTYPES and x.dim() == 4 and x.permute(0, 2, 3, 1).is_contiguous()


def _is_plain(name: str, args: Mapping[str, Any], dtype: torch.dtype) -> bool:
    """Whether PyTorch computes one operation in float32, and rounds it once."""
    if args.get("alpha", 1) != 1 or args.get("rounding_mode") or dtype not in DTYPES:
        return False
    if not isinstance(args["self"], Tensor):
        return False
    other = args.get("other", args["self"])
    is_exact = dtype == torch.float32 or name == "aten.mul"
    return isinstance(other, Tensor) or (isinstance(other, int | float) and is_exact)

"""Eager mode's result, where Dynamo or AOTAutograd would give another."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_or_true

from rewrite.compat.dispatch import version_of
from rewrite.compat.fakes import FakeTensor, active_fake_mode, is_symbolic, storage_of
from rewrite.compat.modules import global_hook_tables
from rewrite.compat.operators import short_name
from rewrite.compat.storage import address_of, storage_address
from rewrite.compat.tracers import aot, breaks, frames
from rewrite.compat.tracers.dynamo import value_of
from rewrite.compat.wrappers import is_wrapper, unwrapped
from rewrite.engine.graph.eager_strides import examples_of
from rewrite.frontends import decompositions, packed_layers
from rewrite.frontends.compile import handlers, patches
from rewrite.frontends.compile.partition import seems_to_write
from rewrite.frontends.subgraphs import all_modules
from rewrite.kernels.strides import extent
from rewrite.values import tensors_in


def with_eager_layers() -> contextlib.AbstractContextManager[Any]:
    return frames.inlining(decompositions.SUBSTITUTES)


def vet(module: GraphModule) -> None:
    """Have Dynamo trace again if it has changed the frame's meaning, and complete its guards."""
    if not frames.is_under_way():
        return
    traced = frames.traced_code()
    if frames.copies_a_generator() or (frames.may_break() and handlers.may_catch(module, traced)):
        frames.skip()
    if breaks.assumes_sizes_from_data(module):
        breaks.retry_without_sizes_from_data()
    if any(map(_differs_from_numpy, module.graph.nodes)):
        frames.trace_again(frames.without_numpy)
    if any(
        old in traced and new.__code__ not in traced
        for old, new in decompositions.SUBSTITUTES.items()
    ):
        frames.trace_again(with_eager_layers)
    frames.until_compiled(frames.every_guard)
    _guard_python_arithmetic(module)
    if packed_layers.forward.__code__ in traced:
        frames.guard_classes(lambda _: packed_layers.refresh)
    frames.guard_classes(functools.partial(patches.Unpatched, traced=traced))


def _guard_python_arithmetic(module: GraphModule) -> None:
    """Python raises for a division by zero, or the root of a negative number. A graph would give
    NaN, or raise outside the model's `try`."""
    for node in module.graph.nodes:
        name, kind = short_name(node.target), type(value_of(node))
        if kind in (torch.SymInt, torch.SymFloat) and node.op == "call_function":
            operands: Any = map_arg(node.args, value_of)
            if name.endswith(("div", "mod")):
                guard_or_true(operands[1] != 0)
            elif name.endswith(("pow", "sqrt", "log2")) and kind is torch.SymFloat:
                # A graph that is traced for 0 must not serve a negative number, nor the reverse.
                guard_or_true(operands[0] > 0)
                guard_or_true(operands[0] >= 0)


def _differs_from_numpy(node: Node) -> bool:
    """The emulation has its own dtypes and random numbers. `x / np.sqrt(width)` may stay."""
    values = tensors_in([value_of(each) for each in (node, *node.all_input_nodes)])
    is_number = all(v.dim() == 0 and v.dtype in (torch.float64, torch.int64) for v in values)
    emulation = frames.emulated_by(node.target)
    if emulation and (not is_number or emulation.__module__.endswith("random")):
        return True
    is_numpys = is_number and (emulation or frames.is_from_numpy(node))
    return bool(is_numpys) and any(_is_widened(user, node) for user in node.users)


def _is_widened(node: Node, number: Node) -> bool:
    """A NumPy number is traced as a tensor, whose dtype may then decide that of a result."""
    others = tensors_in([value_of(given) for given in node.all_input_nodes if given is not number])
    new = {result.dtype for result in tensors_in(value_of(node))} - {t.dtype for t in others}
    return bool(others) and value_of(number).dtype in new


def must_run_as_traced(module: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether only Dynamo's own graph, which makes eager mode's calls, is sure to be right."""
    if patched := patches.patched_operators():
        # Cached graphs and fused operators both rely on what such a name means.
        warnings.warn(f"rewrite: nothing is rewritten while {patched[0]} is patched", stacklevel=1)
        _call_by_identity(module, {name.rpartition(".")[2] for name in patched})
        return True
    # A global hook would take a rewritten graph for one of the model's modules.
    if any(global_hook_tables()):
        return True
    if any(_draws_otherwise(node) or _writes_an_odd_view(node) for node in module.graph.nodes):
        return True
    overlap = _overlap_check(module)
    return writes_a_number(module) or bool(overlap and overlap(inputs))


def writes_a_number(module: GraphModule) -> bool:
    """Dynamo takes an input of rank 0 in float64 for a Python float. If that is then made a
    constant, the writes to it are deleted."""
    written = (value_of(view) for node in module.graph.nodes for view in seems_to_write(node))
    numbers = (t for t in written if type(t) is FakeTensor and t.dtype is torch.float64)
    return any(tensor.dim() == 0 and is_symbolic(tensor.item_memo) for tensor in numbers)


def _call_by_identity(module: GraphModule, names: set[str]) -> None:
    """A graph's code looks a function up by name, and would find the patch that had called it."""
    for part in all_modules(module):
        for node in part.graph.nodes:
            if callable(node.target) and short_name(node.target) in names:
                node.target = functools.partial(node.target)
                node.target.__name__ = "unpatched"
        part.recompile()


def _draws_otherwise(node: Node) -> bool:
    """Without its write, a draw fills a tensor that is not contiguous in another order.

    And in eager mode a dropout of everything draws nothing.
    """
    name, value = short_name(node.target), value_of(node)
    if node.op == "placeholder" or type(value) is not FakeTensor:
        return False
    if "dropout" in name:
        given = _dropout_arguments(node)
        if given["training"] and given["p"] == 1:
            return True
        writes = given.get("inplace") or name.endswith("_") or name == "alpha_dropout"
        draws = writes and given["training"]
    else:
        op = getattr(torch.ops.aten, name, None) if name.endswith("_") and name[0] != "_" else None
        draws = op and any(aot.is_random(getattr(op, overload)) for overload in op.overloads())
    return bool(draws) and not value.is_contiguous()


def _dropout_arguments(node: Node) -> dict[str, Any]:
    given = dict(zip(("input", "p", "training", "inplace"), node.args, strict=False))
    return {"p": 0.5, "training": node.kwargs.get("train", True), **given, **node.kwargs}


def _writes_an_odd_view(node: Node) -> bool:
    """A functional graph adds up what is written to repeated elements, and loses what is written
    to a part from `unsafe_split`."""
    for view in seems_to_write(node):
        storage = storage_of(value_of(view))
        while storage in map(storage_of, tensors_in(value_of(view))):
            is_split = short_name(view.target).startswith(("unsafe_split", "unsafe_chunk"))
            if is_split or any(map(_repeats_elements, tensors_in(value_of(view)))):
                return True
            if not view.all_input_nodes:
                break
            view = view.all_input_nodes[0]
    return False


def _repeats_elements(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    with contextlib.suppress(LookupError):  # a size depends on data
        end = 1
        for step, size in sorted(
            zip(*map(examples_of, (tensor.stride(), tensor.shape)), strict=True)
        ):
            if size > 1 and step < end:
                return bool(math.prod(examples_of(tensor.shape)))
            end += (size - 1) * step
    return False


def uncopy_dropouts(module: GraphModule) -> None:
    """An idle dropout gives back its argument. It is traced as a copy, which a write or the caller
    could tell apart."""
    output = module.graph.output_node()
    returned = set(map(storage_of, tensors_in([value_of(n) for n in output.all_input_nodes])))
    for node in list(module.graph.nodes):
        if node.target not in (F.dropout, torch.dropout):
            continue
        given = _dropout_arguments(node)
        source, is_idle = given["input"], given["training"] is False or given["p"] == 0
        tensors = tensors_in([value_of(node), value_of(source)])
        if is_idle and any(version_of(t) or storage_of(t) in returned for t in tensors):
            if version_of(value_of(node)):
                torch.autograd.graph.increment_version(value_of(source))  # for `_overlap_check`
            node.replace_all_uses_with(source)
            module.graph.erase_node(node)
            module.recompile()


def unless_overlapping(compiled: Callable[..., Any], module: GraphModule) -> Callable[..., Any]:
    """A rewrite may take a written input to be apart from the others, so check each call."""
    overlap, as_traced = _overlap_check(module), module.forward
    return (
        (lambda *args: (as_traced if overlap(args) else compiled)(*args)) if overlap else compiled
    )


def written_inputs(module: GraphModule) -> frozenset[int]:
    """The positions of those that one of Dynamo's graphs writes, with wrappers taken apart."""
    given = unwrapped(map(value_of, module.graph.find_nodes(op="placeholder")))
    every = tensors_in([value_of(node) for node in module.graph.nodes])
    changed = set(map(storage_of, tensors_in(unwrapped(filter(version_of, every))))) - {None}
    return frozenset(at for at, x in enumerate(given) if tensors_in(x) and storage_of(x) in changed)


def _overlap_check(module: GraphModule) -> Callable[[Sequence[Any]], bool] | None:
    """If the graph writes to inputs, a test of whether one may share memory with another."""
    given = list(map(value_of, module.graph.find_nodes(op="placeholder")))
    written = written_inputs(module)
    is_dense = [isinstance(v, Tensor) and v.layout is torch.strided for v in unwrapped(given)]
    is_written = [at in written for at in itertools.compress(itertools.count(), is_dense)]
    has_wrappers = any(map(is_wrapper, given))

    def overlap(args: Sequence[Any]) -> bool:
        if active_fake_mode():  # DistributedDataParallel asks for the shapes of the results
            return False
        tensors = list(itertools.compress(unwrapped(args) if has_wrappers else args, is_dense))
        sizes = map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
        if not _meet(map(storage_address, tensors), sizes, is_written):
            return False
        spans = (extent(tensor) * tensor.itemsize for tensor in tensors)
        return _meet(map(address_of, tensors), spans, is_written)

    return overlap if written else None


def _meet(starts: Iterable[int], sizes: Iterable[int], chosen: Sequence[bool]) -> bool:
    """Whether one of the chosen ranges meets another range."""
    starts = list(starts)
    ends = list(map(operator.add, starts, sizes))
    own = list(itertools.compress(zip(starts, ends, strict=True), chosen))
    starts, ends = sorted(starts), sorted(ends)
    return any(bisect_left(starts, end) - bisect_right(ends, start) > 1 for start, end in own)

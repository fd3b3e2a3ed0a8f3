"""From what a caller names as a model and its example inputs, to an exported program."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram, ShapesCollection

from rewrite.compat.fakes import is_symbolic, storage_of
from rewrite.compat.graphs import pytree
from rewrite.compat.modules import STATE
from rewrite.compat.process import without_warnings
from rewrite.compat.tracers.export import Around, isolated, outside_trace, stand_in, unmark
from rewrite.diagnostics import listed
from rewrite.frontends import decompositions, packed_layers
from rewrite.frontends.export.capture import layouts, lengths
from rewrite.frontends.export.capture.numbering import Numbering
from rewrite.frontends.export.capture.reads import Reads, StateError
from rewrite.frontends.export.capture.state import (
    MISSING,
    Caches,
    Snapshot,
    Table,
    caches_in,
    contents,
)
from rewrite.frontends.export.programs import ExportError, user_inputs
from rewrite.values import first_line

_MAX_ITEMS = 3


@dataclass
class Trace:
    """A program, and what its graph does not say about the model."""

    program: ExportedProgram
    lengths: lengths.Lengths
    reads: Reads = field(default_factory=lambda: Reads([], Snapshot({})))
    caches: Caches = field(default_factory=dict)
    fills: str = ""
    """The places in Python that a call writes, caches included."""
    state: str = ""
    """What each call changes in Python, if anything. Only the model itself can do that."""
    is_state_in_graph: bool = False
    """Whether that is only to assign buffers, which the graph overwrites instead."""

    @staticmethod
    def of(program: ExportedProgram, squeezed: Sequence[Any] = ()) -> Trace:
        return Trace(program, lengths.Lengths(program, user_inputs(program), squeezed))


def is_model(value: Any) -> bool:
    """A module or a function. A class is callable too, but calling it only makes a model."""
    return callable(value) and not isinstance(value, type)


class _Stop(BaseException):
    """Ends an export that is not needed for its program."""


@dataclass
class _Call:
    """One traced call of the model."""

    reads: Reads
    conditions: list[lengths.Condition]
    written: list[str]
    """The places in Python that the trace has changed so far."""
    kept: list[str]
    """Those among them that are in an argument, or hold something that comes from one."""
    caches: Caches
    computed: Any = None
    state: Any = None
    """The numbers of its results and effects, and of what it leaves in those places."""
    assigns_buffers: bool = False
    is_sized: bool = False
    """Whether it leaves a dynamic size in Python, or a tensor that has one."""


class Tracer:
    """Exports a model, and leaves it and the example inputs as they were."""

    def __init__(
        self, model: Callable[..., Any], args: Any, kwargs: dict[str, Any] | None, dynamic: Any
    ) -> None:
        module = model if isinstance(model, nn.Module) else _module_of(model)
        args = () if args is None else tuple(args) if isinstance(args, list | tuple) else (args,)
        # Export takes one tensor in two places for one value, and would ignore an input for good.
        if _has_repeats(module, (args, kwargs)):
            if isinstance(dynamic, ShapesCollection):  # it knows tensors by their identity
                dynamic = dynamic.dynamic_shapes(module, args, kwargs)
            args, kwargs = pytree.tree_map_only(Tensor, stand_in, (args, kwargs))
        self._model, self._module = getattr(model, "__self__", model), module
        self._examples, self._dynamic = (args, kwargs), dynamic
        self._numbers: dict[Hashable, int] = {}
        self._calls: list[_Call] = []

    def program(self) -> ExportedProgram:
        try:
            program = self._export(self._once)
        except StateError as error:
            raise self._error(str(error)) from None
        except Exception as error:
            raise self._error(f"does not export. PyTorch says: {_reason(error)}") from error
        for call in self._calls:
            call.reads.follow_dtypes(program.graph_module)
        layouts.prune(program.graph_module)
        return program

    def trace(self) -> Trace:
        """Raises `ExportError` also if the graph would be wrong from the second call on."""
        program = self.program()
        if not self._calls:  # export interprets a GraphModule, and runs no Python of it
            return Trace.of(program)
        (call,) = self._calls
        found = Trace.of(program, call.reads.squeezed)
        found.reads, found.caches = call.reads, call.caches
        found.lengths.explore(call.conditions, functools.partial(self._at_size_one, call))
        if call.written:
            found.fills, found.is_state_in_graph = listed(call.written), call.assigns_buffers
            found.state = listed(call.written if call.assigns_buffers else self._state(call))
        return found

    def _error(self, what: str) -> ExportError:
        return ExportError(
            f"{type(self._module).__name__} {what}.\n"
            'If the model runs on these inputs, use torch.compile(model, backend="rewrite"), '
            "which leaves what it cannot trace to Python."
        )

    def _export(self, around: Around) -> ExportedProgram:
        # Export itself puts copies in place of the model's lists and dicts.
        before, self._calls = Snapshot({"": self._model, "args": self._examples}), []
        try:
            with (
                packed_layers.exported(self._module),
                isolated(self._module, around),
                decompositions.exported_as_in_eager(),
            ):
                return torch.export.export(
                    self._module, *self._examples, dynamic_shapes=self._dynamic
                )
        finally:
            before.close()
            pytree.tree_map_only(Tensor, unmark, pytree.tree_leaves(self._examples))

    def _again(self, count: int, ones: Sequence[Any] = ()) -> list[_Call]:
        """Trace `count` calls in a row. Those that fail are left out."""

        def around(tracer: Any, forward: Any, args: Any, kwargs: Any) -> None:
            with contextlib.closing(Snapshot({"": self._model})) as snapshot:
                for _ in range(count):
                    given = args, kwargs
                    if count > 1:
                        given = pytree.tree_map_only(Tensor, Tensor.clone, given)
                    self._call(tracer, forward, *given, snapshot, ones, is_first=False)
            raise _Stop

        with contextlib.suppress(_Stop, Exception), without_warnings():
            self._export(around)
        return self._calls

    def _once(self, tracer: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        with contextlib.closing(Snapshot({"": self._model})) as snapshot:
            return self._call(tracer, forward, args, kwargs, snapshot, (), is_first=True)

    def _call(
        self,
        tracer: Any,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
        snapshot: Snapshot,
        ones: Sequence[Any],
        is_first: bool,
    ) -> Any:
        inputs, start = pytree.tree_leaves((args, kwargs)), len(tracer.graph.nodes)
        given = Snapshot({f"args[{at}]": arg for at, arg in enumerate(args)} | kwargs)
        reads = Reads(inputs, snapshot)
        with lengths.comparisons(inputs, ones) as conditions, reads.following():
            result = forward(*args, **kwargs)
        tables, outputs = snapshot.written(), pytree.tree_leaves(result)
        places = {t.label(key): (t, key, new) for t in tables for key, new in t.changes().items()}
        held = {name: [key, *contents(new)] for name, (_, key, new) in places.items()}
        arguments = [f"`{table.path}`" for table in given.written(shared=False)]
        kept = arguments + [name for name in held if reads.origins(held[name])]
        call = _Call(reads, conditions, [*arguments, *places], kept, caches_in(tables))
        call.is_sized = any(is_symbolic(x) for values in held.values() for x in values)
        if conditions or not is_first:
            numbers = Numbering(tracer, inputs, start, self._numbers)
            call.computed = list(map(numbers.of, outputs)), numbers.effects
            entries = (map(list, table.changes().items()) for table in tables)
            call.state = [[list(map(numbers.of, contents(x))) for x in new] for new in entries]
        if is_first and not arguments:
            call.assigns_buffers = _assign_buffers(list(places.values()), outputs)
        self._calls.append(call)
        return result

    def _at_size_one(self, usual: _Call, ones: list[Any]) -> tuple[bool, list[lengths.Condition]]:
        for call in self._again(1, ones):
            return call.computed == usual.computed, call.conditions
        return False, []

    def _state(self, call: _Call) -> list[str]:
        """The places that are no cache: one that is filled once, and changes no result."""
        calls = self._again(2)
        if len(calls) < 2 or calls[0].computed != calls[1].computed:
            raise self._error(
                f"keeps state in {listed(call.written)}, so that its second call differs "
                "from its first. Call the model once beforehand if that only sets it up, or keep "
                "the state in a buffer that `forward` writes in place"
            )
        # What is made from a dynamic size is a cache only if the next call asks whether it fits.
        is_moving = calls[0].state != calls[1].state or (call.is_sized and not calls[1].conditions)
        return call.kept or (calls[1].written if is_moving or None in call.caches else [])


def _assign_buffers(places: Sequence[tuple[Table, Any, Any]], outputs: Sequence[Any]) -> bool:
    """If all that a call did in Python was to assign buffers, write those in the graph."""
    pairs = [(table.saved.get(key, MISSING), new) for table, key, new in places]
    if any(outside_trace(table.holder) is table.holder for table, _, _ in places):
        return False
    if not all(isinstance(x, Tensor) and not isinstance(x, nn.Parameter) for p in pairs for x in p):
        return False
    live = {storage_of(x) for x in (*outputs, *(new for _, new in pairs)) if isinstance(x, Tensor)}
    if any(storage_of(old) in live or _form(old) != _form(new) for old, new in pairs):
        return False
    for old, new in pairs:
        old.copy_(new)
    return True


def _form(tensor: Tensor) -> str:
    return f"{tensor.shape} {tensor.dtype}"  # comparing sizes would add a guard


def _reason(error: Exception) -> str:
    """The first line, and the list that it introduces, such as of violated constraints."""
    rest = str(error).strip().splitlines()[1:]
    items = itertools.takewhile(lambda line: line.lstrip().startswith("- "), rest)
    return "\n".join([first_line(error), *itertools.islice(items, _MAX_ITEMS)]).rstrip(".:")


def _module_of(function: Callable[..., Any]) -> nn.Module:
    name = getattr(function, "__name__", "Function")
    module = type(name, (nn.Module,), {"forward": staticmethod(function)})().eval()
    # Export finds weights in these tables, and would detach those that a method reads elsewhere.
    if isinstance(owner := getattr(function, "__self__", None), nn.Module):
        for table in STATE:
            vars(module)[table] = vars(owner)[table]
    return module


def _has_repeats(module: nn.Module, inputs: Any) -> bool:
    given = [id(leaf) for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor)]
    attributes = (value for part in module.modules() for value in vars(part).values())
    held = itertools.chain(module.parameters(), module.buffers(), attributes)
    return len(set(given).difference(map(id, held))) < len(given)

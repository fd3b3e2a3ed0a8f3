"""The modules that a traced model is made of, and whether they still are as they were traced."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import gc
import inspect
import itertools
import numbers
import operator
import types
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rewrite.compat.modules import HOOKS, TABLES, layers_of, weight_tables
from rewrite.compat.storage import address_of
from rewrite.compat.tracers.guards import dict_version
from rewrite.frontends.export.capture import state
from rewrite.frontends.export.capture.state import ANY_NAME, MISSING, Table
from rewrite.frontends.export.capture.tracing import Trace
from rewrite.frontends.export.programs import stored_tensors

MAX_ITEMS = 64
"""A longer container is watched only if the model's code names it."""

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl"}
_PLAIN = (numbers.Number, np.generic, str, bytes, type(None), enum.Enum, range, slice)
_PLAIN += (frozenset, torch.dtype, torch.device)  # type: ignore[assignment]
_CONTAINERS = (list, tuple, set, dict, collections.OrderedDict)
_CONTENTS, _CODE = operator.attrgetter("cell_contents"), operator.attrgetter("__code__")
_LAYERS = "<layers>"


def modules_of(model: Any) -> dict[str, nn.Module]:
    """A module's parts, or those of the modules that a method or a function refers to, by name."""
    owner = getattr(model, "__self__", model)
    roots = {"": owner} if isinstance(owner, nn.Module) else _captured(model)
    return {
        name: module
        for prefix, root in roots.items()
        for name, module in root.named_modules(prefix=prefix, remove_duplicate=False)
    }


def _captured(function: Any) -> dict[str, nn.Module]:
    named: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        named = {f"args[{at}]": arg for at, arg in enumerate(function.args)} | function.keywords
        named["func"] = getattr(function.func, "__self__", function.func)
    elif inspect.isfunction(function):
        try:
            found = inspect.getclosurevars(inspect.unwrap(function))
        except ValueError:  # a variable that is not assigned yet
            return {}
        named = {**found.globals, **found.nonlocals}
    return {name: value for name, value in named.items() if isinstance(value, nn.Module)}


class _Seen:
    """The last look, laid out so that the next takes no Python loop until a dict is written."""

    def __init__(self, roots: Iterable[weakref.ref[Any]]) -> None:
        self._roots = list(roots)
        self._kinds = [type(root()) for root in self._roots]
        self._empty: list[Any] = []
        self._dicts: list[Any] = []
        self._versions: list[int | None] = []
        self._entries: list[tuple[list[Any], dict[Any, Any]]] = []  # all keys, the watched values
        self._sequences: list[Any] = []
        self._lengths: list[int] = []
        self._items: list[Any] = []
        self._cells: list[Any] = []
        self._held: list[Any] = []
        self._functions: list[Any] = []
        self._codes: list[Any] = []
        self._others: list[Table] = []

    def add(self, table: Table, keys: Iterable[Any]) -> None:
        holder, saved = table.holder, table.saved
        if isinstance(holder, type):  # its `vars` are only a proxy, which refers to the dict
            (holder,) = gc.get_referents(vars(holder))
        if type(holder) in _CONTAINERS and not holder:
            self._empty.append(holder)
        elif isinstance(holder, dict):
            self._dicts.append(holder)
            self._versions.append(None)
            watched = {key: saved[key] for key in keys}
            self._entries.append((list(saved), watched))
            functions = [x for x in watched.values() if type(x) is types.FunctionType]
            self._functions += functions
            self._codes += map(_CODE, functions)
            if isinstance(holder, collections.OrderedDict):  # a move leaves its version alone
                self._add_sequence(holder, saved)
        elif isinstance(holder, list):
            self._add_sequence(holder, saved.values())
        elif type(holder) is types.CellType and saved:
            self._cells.append(holder)
            self._held += saved.values()
        elif not isinstance(holder, tuple):
            self._others.append(table)

    def _add_sequence(self, holder: Any, items: Collection[Any]) -> None:
        self._sequences.append(holder)
        self._lengths.append(len(items))
        self._items += items

    def is_unchanged(self) -> bool:
        if any(self._empty) or list(map(type, map(operator.call, self._roots))) != self._kinds:
            return False
        if (versions := list(map(dict_version, self._dicts))) != self._versions:
            are_written = map(operator.ne, versions, self._versions)
            dicts = zip(self._dicts, self._entries, strict=True)
            for now, (keys, watched) in itertools.compress(dicts, are_written):
                if list(now) != keys or not _are(map(now.get, watched), watched.values()):
                    return False
            self._versions[:] = versions
        try:
            return (
                list(map(len, self._sequences)) == self._lengths
                and _are(itertools.chain.from_iterable(self._sequences), self._items)
                and _are(map(_CODE, self._functions), self._codes)
                and _are(map(_CONTENTS, self._cells), self._held)
                and not any(map(Table.changes, self._others))
            )
        except ValueError:  # a cell has been emptied
            return False


def _are(these: Iterable[Any], those: Iterable[Any]) -> bool:
    return all(map(operator.is_, these, those))


class ModuleGuards:
    """Watches all that a model's code can read from its modules, and keeps none of them alive."""

    def __init__(
        self, trace: Trace, roots: Mapping[str, Any], module: nn.Module, backward: bool
    ) -> None:
        """`module` is the rewritten one, which a user may put in the place of a method."""
        program, caches, tensors = trace.program, trace.caches, stored_tensors(trace.program)
        nodes = program.graph.find_nodes(op="placeholder")
        specs = zip(nodes, program.graph_signature.input_specs, strict=True)
        unused = {spec.target for node, spec in specs if not node.users}
        read = {place_of(tensor) for name, tensor in tensors.items() if name not in unused}
        self._names, self._module = frozenset(trace.reads.names), weakref.ref(module)
        self._hooks = [name for name in HOOKS if backward or "forward" in name]
        self._seen: _Seen | None = None
        self._roots: dict[str, weakref.ref[Any]] = {}
        self._traced: dict[str, dict[str, Any]] = {}
        self._weights: dict[str, list[str]] = {}
        self._caches: dict[str, frozenset[Any]] = {}
        names, paths = collections.defaultdict(list), collections.defaultdict(list)
        for name, tensor in tensors.items():
            names[place_of(tensor)].append(name)
        written: dict[int, list[Any]] = {}
        for holder, key in filter(None, caches):
            written.setdefault(holder, []).append(key)
        # Modules that are not registered are named by the way to them, if there is one.
        queue, known = collections.deque(roots.items()), set()
        strays = [
            (f"{type(m).__name__}@{at}", m) for at, m in enumerate(trace.reads.modules.values())
        ]
        while queue or strays:
            prefix, root = queue.popleft() if queue else strays.pop(0)
            if (identity := id(vars(root) if isinstance(root, nn.Module) else root)) in known:
                continue
            known.add(identity)
            prefix += "'" * (prefix in self._roots)
            self._roots[prefix] = weakref.ref(root, functools.partial(_forget, weakref.ref(self)))
            traced = self._traced[prefix] = {}
            for table, entries in self._walk(prefix, root, set(), classes=queue):
                for _, path, value in entries:
                    traced[path] = _form(value)
                    if isinstance(value, nn.Module):
                        queue.append((path, value))
                    elif id(value) in trace.reads.valued:  # the graph holds its values
                        traced[path] = Tensor, weakref.ref(value)
                    elif isinstance(value, Tensor):
                        paths[place_of(value)].append(path)
                for key in written.get(id(table.holder), ()):
                    held = (value for own, _, value in entries if key in (own, None))
                    if read.isdisjoint(map(place_of, held)):
                        path = table.path if key is None else table.path_of(key)
                        self._caches[path] = caches[id(table.holder), key]
        constants = set(program.graph_signature.lifted_tensor_constants)
        for place, own in names.items():
            # The graph reads a registered weight under its name, and a constant by any way to it.
            registered = [
                path for path in paths[place] if path in own and constants.isdisjoint(own)
            ]
            self._follow(own, registered or paths[place])

    def _follow(self, names: list[str], paths: list[str]) -> None:
        """Note where the model has a tensor, which the program has under these `names`.

        Export makes up some names, and those follow the first path. Any other is a tied weight.
        """
        self._weights.update((path, [path]) for path in paths)
        if paths and (rest := [name for name in names if name not in paths[1:]]):
            self._weights[paths[0]] = rest

    def are_as_seen(self) -> bool:
        seen = self._seen
        return seen is not None and seen.is_unchanged()

    def look(self) -> tuple[dict[str, Any], dict[int, Tensor], list[str]]:
        """What is in the places of the program's tensors and in caches, and what has changed."""
        seen, watched, changed = _Seen(self._roots.values()), set(), []
        weights: dict[str, Any] = {}
        cached: dict[int, Tensor] = {}
        alive = {prefix: root for prefix, ref in self._roots.items() if (root := ref()) is not None}
        for prefix, root in alive.items():
            now, excused, traced = dict[str, Any](), set[str](), self._traced[prefix]
            for table, entries in self._walk(prefix, root, excused, traced):
                now.update((path, value) for _, path, value in entries)
                if id(table.holder) not in watched:
                    watched.add(id(table.holder))
                    seen.add(table, [key for key, _, _ in entries if key is not MISSING])
            inside = tuple(f"{path}{mark}" for path in excused for mark in ".[")
            for path in traced | now:
                value = now.get(path, MISSING)
                if path in excused or path.startswith(inside):
                    cached.update((id(x), x) for x in state.contents(value) if _is_dense(x))
                elif self._is_own(value):
                    continue
                elif path in self._weights:
                    weights.update(dict.fromkeys(self._weights[path], value))
                elif not _same(traced.get(path, _form(MISSING)), value):
                    changed.append(path)
        self._seen = seen
        marked = tuple(path + mark for path in changed[:64] for mark in ("[", ".__code__"))
        outermost = (path for path in changed if not path.startswith(marked))
        return weights, cached, list(dict.fromkeys(map(_label, outermost)))

    def _walk(
        self,
        prefix: str,
        root: Any,
        excused: set[str],
        traced: Collection[str] | None = None,
        classes: Any = None,
    ) -> Iterator[tuple[Table, list[tuple[Any, str, Any]]]]:
        """The tables of one module or class, each with the keys, paths and values to watch."""
        own = vars(root) if isinstance(root, nn.Module) else None
        always = [layers_of(root), weight_tables(root)[0]] if own else []
        entries: list[tuple[Any, str, Any]] = [(MISSING, f"{prefix}.__class__", type(root))]

        def follows(table: Table, key: Any) -> bool:
            if table.holder is own and key in _BOOKKEEPING:
                return key in TABLES or key in self._hooks
            value, path = table.saved[key], table.path_of(key)
            is_read = not table.is_named or self._may_be_read(str(key))
            if not is_read and not any(table.holder is holder for holder in always):
                hides = table.holder is own and key[0] != "_" and hasattr(type(root), key)
                is_new = traced is not None and path not in traced
                if isinstance(table.holder, type) or (is_new and not hides):
                    return False
            if isinstance(value, nn.Module) and type(table.holder) is types.CellType and not own:
                return False  # a variable that may well come to hold the rewritten module
            entries.append((key, path, value))
            if type(value) is types.FunctionType:  # a reloader gives it new code
                entries.append((MISSING, f"{path}.__code__", value.__code__))
            if path in self._caches and state.fits(value, self._caches[path]):
                excused.add(path)
                return not callable(value)
            if isinstance(table.holder, type) and callable(value):
                return False
            return is_read or (isinstance(value, list | tuple | dict) and len(value) <= MAX_ITEMS)

        def stops_at(path: str, value: Any) -> bool:
            if classes is not None and isinstance(value, type):
                classes.append((f"class {id(value)}", value))
            return issubclass(type(value), nn.Module | type) or self._is_own(value)

        for table in state.tables(root, prefix, {}, follows, stops_at):
            if not table.is_named or any(table.holder is holder for holder in always[:1]):
                name = table.path_of(_LAYERS) if table.is_named else f"{table.path}[]"
                entries.append((MISSING, name, _Keys(table.saved)))
            if table.path in self._caches and state.fits(table.holder, self._caches[table.path]):
                excused.add(table.path)
            yield table, entries[:]
            entries.clear()

    def _is_own(self, value: Any) -> bool:
        owner = value.__self__ if inspect.ismethod(value) else value
        return owner is not None and owner is self._module()

    def _may_be_read(self, key: str) -> bool:
        # A name may end in a number that the code computes.
        return not self._names.isdisjoint((key, key.rstrip("0123456789") or key, ANY_NAME))


class _Keys(tuple[Any, ...]):
    """A container's keys, in their order."""


def _forget(owners: weakref.ref[ModuleGuards], _: Any) -> None:
    """The last look holds the attributes of a module that has been freed."""
    if alive := owners():
        vars(alive)["_seen"] = None


def _label(path: str) -> str:
    for name, what in ((_LAYERS, "layers"), *((name, "hooks") for name in HOOKS)):
        owner, found, _ = path.partition(name)
        if found:
            return f"the {what} of " + (f"`{owner[:-1]}`" if owner else "the model")
    return f"`{path.removesuffix('[]').lstrip('.')}`"


def _is_dense(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter)
    return is_plain and value.layout is torch.strided and not value.is_nested


def place_of(tensor: Any) -> Any:
    with contextlib.suppress(RuntimeError):  # one that a trace made from an array has no address
        if _is_dense(tensor) and address_of(tensor):
            return address_of(tensor), tensor.shape, tensor.stride(), tensor.dtype
    return id(tensor)


def _form(value: Any) -> tuple[Any, Any]:
    """What has to stay of a value, apart from the entries that are watched by themselves."""
    if isinstance(value, float):  # -0.0 is not 0.0
        return type(value), value.hex()
    if isinstance(value, (*_PLAIN, _Keys)):
        return type(value), value
    if isinstance(value, Tensor):  # the graph does not read its values
        return Tensor, (None if value.is_nested else value.shape, value.dtype, value.device)
    if isinstance(value, np.ndarray) and state.has_tables(value):
        return np.ndarray, (value.shape, value.dtype)
    if isinstance(value, types.MethodType):
        return types.MethodType, value.__func__
    if not callable(value) and state.has_tables(value):
        return type(value), None
    try:
        return type(value), weakref.ref(value)
    except TypeError:
        return type(value), value


def _same(form: tuple[Any, Any], value: Any) -> bool:
    (kind, traced), (kind_now, now) = form, _form(value)
    if isinstance(traced, weakref.ref):
        return traced is now or (kind is kind_now and traced() is value)
    return kind is kind_now and (traced is now or bool(traced == now))

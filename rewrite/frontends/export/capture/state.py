"""The Python state that a model can reach: attributes, containers, closures, classes and caches."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import numbers
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from rewrite.compat.fakes import SYMBOLIC, FakeTensor, without_modes
from rewrite.compat.modules import TABLES
from rewrite.compat.tracers.export import outside_trace

MAX_DEPTH = 8
"""How many references are followed from a module, an argument or a global."""

_LIBRARIES = {*sys.stdlib_module_names, "torch", "sympy", "mpmath", "numpy", "rewrite"}
# The objects of these libraries hold a user's data.
_HOLDERS = ("types", "argparse", "collections", "weakref", "_thread", "torch.distributions")
_SCALARS = {int, float, bool, str, type(None)}
_LRU_CACHE = type(functools.cache(abs))
_REFERENCES = {
    types.FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    types.MethodType: ("__self__", "__func__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
}
MISSING: Any = object()
ANY_NAME = "<any>"
"""Among the names in a model's code, says that there was code which could not be followed."""

Caches = dict[tuple[int, Any] | None, Any]
"""The outline of what a trace left in each place that it wrote, by its holder and attribute."""


def is_library(module_name: Any) -> bool:
    """Whether code is Python's, PyTorch's or ours, and so no part of a model."""
    return module_name != "__main__" and str(module_name).partition(".")[0] in _LIBRARIES


@dataclass(eq=False)
class Table:
    """Something with entries that can change, and those that it had when it was found."""

    path: str
    holder: Any
    read: Callable[[Any], dict[Any, Any]]
    is_named: bool = False
    """Whether its keys are the names of attributes."""

    def __post_init__(self) -> None:
        self.saved = self.read(self.holder)

    def path_of(self, key: Any) -> str:
        if type(self.holder) is types.CellType:
            return self.path
        return f"{self.path}.{key}".lstrip(".") if self.is_named else f"{self.path}[{key!r}]"

    def label(self, key: Any) -> str:
        return f"`{self.path_of(key) if self.is_named else self.path}`"

    def changes(self) -> dict[Any, Any]:
        """The keys and values that are not those that it had."""
        if self.read is _bytes and _has_bytes(self.holder, *self.saved):
            return {}
        now, saved = self.read(self.holder), self.saved
        if not now and not saved:
            return {}
        keys = (key for key in saved | now if now.get(key, MISSING) is not saved.get(key, MISSING))
        return {key: now.get(key, MISSING) for key in keys}

    def restore(self) -> None:
        holder, saved = self.holder, self.saved
        if isinstance(holder, _LRU_CACHE):
            holder.cache_clear()
        elif self.read is _bytes:
            (contents,) = saved
            holder.flat = np.frombuffer(contents, holder.dtype)
        elif self.read is _random_state:
            state = pickle.loads(*saved)
            if isinstance(holder, np.random.BitGenerator):
                holder.state = state
            else:
                (holder.setstate if isinstance(holder, random.Random) else holder.set_state)(state)
        elif self.read in (_keys, _positions):
            holder.clear()
            (holder.update if self.read is _keys else holder.extend)(self.values())
        else:
            base: Any = type if isinstance(holder, type) else object
            put, delete = base.__setattr__, base.__delattr__
            if self.read is _items:
                put, delete = operator.setitem, operator.delitem
            for key in self.changes():
                if key in saved:
                    put(holder, key, saved[key])
                else:
                    delete(holder, key)

    def values(self) -> Iterable[Any]:
        return self.saved if self.read is _keys else self.saved.values()


def _items(holder: Mapping[Any, Any]) -> dict[Any, Any]:
    return dict(holder.items())


def _positions(holder: Iterable[Any]) -> dict[Any, Any]:
    return dict(enumerate(holder))


def _keys(holder: Iterable[Any]) -> dict[Any, Any]:
    return dict.fromkeys(holder)


def _bytes(array: Any) -> dict[Any, Any]:
    return {array.tobytes(): None}


def _has_bytes(array: Any, contents: bytes) -> bool:
    """A quick test, which neither copies nor hashes. It is False for an array with gaps."""
    is_alike = array.flags.c_contiguous and array.nbytes == len(contents)
    return is_alike and contents.startswith(array)


def _random_state(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, np.random.BitGenerator):
        return {pickle.dumps(holder.state): None}
    state = holder.getstate() if isinstance(holder, random.Random) else holder.get_state()
    return {pickle.dumps(state): None}


def _class(kind: type) -> dict[Any, Any]:
    return dict(vars(kind))


def _slots(holder: Any) -> dict[Any, Any]:
    found = {}
    for name in _slot_names(type(holder)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError, ValueError):  # it is empty
            found[name] = object.__getattribute__(holder, name)
    return found


@functools.lru_cache(256)
def _slot_names(kind: type) -> list[str]:
    if kind is types.CellType:
        return ["cell_contents"]
    own = (vars(base) for base in kind.__mro__ if not is_library(base.__module__))
    return [k for table in own for k, v in table.items() if type(v) is types.MemberDescriptorType]


def _cached_fakes(cache: Any) -> dict[Any, Any]:
    held = [value for value in gc.get_referents(cache) if not callable(value)]
    return dict(enumerate(filter(is_fake, contents(held))))


def _tables_of(value: Any, path: str) -> Iterator[Table]:
    kind = type(value)
    if issubclass(kind, dict):
        yield Table(path, value, _items)
    elif issubclass(kind, list | tuple | collections.deque):
        yield Table(path, value, _positions)
    elif issubclass(kind, set):
        yield Table(path, value, _keys)
    elif kind is np.ndarray and value.flags.writeable and value.dtype.kind in "biufc":
        yield Table(path, value, _bytes)
    elif kind in (random.Random, np.random.RandomState, np.random.Generator):
        yield Table(path, getattr(value, "bit_generator", value), _random_state)
    elif kind is _LRU_CACHE:
        yield Table(path, value, _cached_fakes)
    if issubclass(kind, type):
        if value is not nn.Module and (issubclass(value, nn.Module) or _is_open(value)):
            yield Table(value.__name__, value, _class, True)
    elif _slot_names(kind):  # type: ignore[arg-type]
        yield Table(path, value, _slots, True)
    is_open = issubclass(kind, nn.Module | types.FunctionType) or _is_open(kind, _HOLDERS)
    if is_open and not issubclass(kind, type | Tensor | types.ModuleType):
        with contextlib.suppress(TypeError):
            yield Table(path, vars(value), _items, True)


def _is_open(kind: type, also: tuple[str, ...] = ()) -> bool:
    return not is_library(kind.__module__) or kind.__module__.startswith(also)


def has_tables(value: Any) -> bool:
    return any(_tables_of(value, ""))


def _references(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """What leads on from a value, other than its entries."""
    kind = type(value)
    for name in _REFERENCES.get(kind, ()):
        if name == "__closure__":
            names = (f"{path}.{free}".lstrip(".") for free in value.__code__.co_freevars)
            yield from zip(names, value.__closure__ or (), strict=True)
        else:
            yield f"{path}.{name}".lstrip("."), getattr(value, name)
    if issubclass(kind, nn.Module) or _is_open(kind):
        yield from ((path, base) for base in kind.__mro__)


def tables(
    root: Any,
    path: str,
    seen: dict[int, Any],
    follows: Callable[[Table, Any], bool] = lambda table, key: True,
    stops_at: Callable[[str, Any], bool] = lambda path, value: False,
) -> Iterator[Table]:
    """The tables that can be reached from `root` and are not yet `seen`, the nearest first."""
    queue = collections.deque([(path, root, 0, False)])
    while queue:
        path, value, depth, is_registry = queue.popleft()
        if id(value) in seen or (value is not root and stops_at(path, value)):
            continue
        # Exporting a model puts a copy of plain data in each place that had it.
        if not _is_plain_data(value, 3):
            seen[id(value)] = value
        is_module = issubclass(type(value), nn.Module)
        depth = 0 if is_module else depth
        found = [Table(path, value, _items, True)] if is_registry else _tables_of(value, path)
        for table in found if depth < MAX_DEPTH else ():
            has_entries = table.read not in (_keys, _bytes, _random_state)
            for key, item in table.saved.items() if has_entries else ():
                if follows(table, key) and type(item) not in _SCALARS:
                    # A module's weights and layers pass for its attributes.
                    registers = is_module and key in TABLES
                    place = path if registers else table.path_of(key)
                    queue.append((place, item, depth + 1, registers))
            yield table
        if depth < MAX_DEPTH:
            queue.extend((*entry, depth + 1, False) for entry in _references(value, path))


def _is_plain_data(value: Any, depth: int) -> bool:
    """Whether it is a container of scalars, nested at most so deep. An empty one may be a cache."""
    if not (depth and type(value) in (tuple, list, dict) and value):
        return False
    items = value.values() if type(value) is dict else value
    return all(type(item) in _SCALARS or _is_plain_data(item, depth - 1) for item in items)


def contents(value: Any) -> list[Any]:
    """A value and the data in it, down to any module, class or function."""
    found = [value]
    if not callable(value):
        for table in tables(value, "", {}, stops_at=lambda _, item: callable(item)):
            found += table.values()
    return found


def is_fake(value: Any) -> bool:
    return issubclass(type(value), (FakeTensor, *SYMBOLIC))


def caches_in(written: Iterable[Table]) -> Caches:
    """It has the key None if a layer or a parameter was set: those are never a cache."""
    found: Caches = {}
    for table in written:
        holder = outside_trace(table.holder)
        for key, new in table.changes().items() if table.is_named else [(None, holder)]:
            found[id(holder), key] = _outline(new)
            if isinstance(new, nn.Module | nn.Parameter):
                found[None] = None
    return found


def _outline(value: Any) -> frozenset[Any]:
    """What any eager call would leave where the trace left this."""
    return frozenset(map(_kind, contents(value)))


def _kind(value: Any) -> Any:
    if isinstance(value, (Tensor, *SYMBOLIC)):
        return Tensor if isinstance(value, Tensor) else numbers.Number
    is_plain = isinstance(value, int | float | str)
    return value if is_plain else getattr(value, "__code__", type(value))


def fits(value: Any, outline: frozenset[Any]) -> bool:
    kinds = _outline(value) - outline
    return all(numbers.Number in outline and isinstance(kind, int | float) for kind in kinds)


class Snapshot:
    """State as it was before a trace, to tell what the trace has written and to undo that."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._seen: dict[int, Any] = {}
        self._own: list[Table] = []
        self._shared: list[Table] = []
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        for name, root in roots.items():
            self._own += tables(root, name, self._seen, stops_at=self._add_class)

    def _add_class(self, path: str, value: Any) -> bool:
        if is_class := issubclass(type(value), type):
            self._shared += tables(value, path, self._seen)
        return is_class

    def add_globals(self, scope: dict[str, Any], names: set[str]) -> None:
        """To be called before code with these `names` first runs."""
        if id(scope) not in self._seen:
            self._seen[id(scope)] = scope
            self._shared.append(Table("", scope, _items, True))
        for name in scope.keys() & names:
            value = scope[name]
            if not issubclass(type(value), types.ModuleType):
                self._shared += tables(value, name, self._seen)
            elif not is_library(value.__name__):
                self.add_globals(vars(value), names - {name})
            elif value is random:
                self._shared += tables(random.random.__self__, name, self._seen)  # type: ignore[attr-defined]
            elif value is np.random or (value is np and "random" in names):
                self._shared.append(Table("numpy.random", np.random, _random_state))

    def strings(self) -> set[str]:
        """Those in the model's own state, which it may take for the names of attributes."""
        return {value for table in self._own for value in table.values() if type(value) is str}

    def iterators(self) -> set[str]:
        """The names of the attributes and variables that hold one. It cannot be put back."""
        return {
            table.path_of(key).rpartition(".")[2]
            for table in (*self._own, *self._shared)
            for key, value in table.saved.items()
            if table.is_named and hasattr(type(value), "__next__")
        }

    def add_tensor(self, tensor: Tensor) -> None:
        """To be called before a write to a real tensor, which the tracer may well carry out."""
        if id(tensor) not in self._tensors:
            with without_modes():
                self._tensors[id(tensor)] = tensor, tensor.detach().clone()

    def written(self, shared: bool = True) -> list[Table]:
        own = [table for table in self._own if table.changes()]
        return own + [table for table in self._shared if shared and _matters(table)]

    def close(self) -> None:
        for table in reversed(self.written()):
            table.restore()
        with without_modes():
            for tensor, values in reversed(self._tensors.values()):
                tensor.data.copy_(values)


def _matters(table: Table) -> bool:
    """Libraries fill registries on first use. Those are no state of a model, and have to stay."""
    if not (changes := list(table.changes().values())) or table.read is _keys:
        return False
    if table.read is not _items and table.read is not _class:
        return True
    return any(type(new) in (int, float) or any(map(is_fake, contents(new))) for new in changes)

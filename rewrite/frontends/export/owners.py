"""The modules that a traced model is made of, and whether they still are as they were traced."""

from __future__ import annotations

import enum
import functools
import inspect
import numbers
import operator
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rewrite.compat.modules import TABLES, hook_tables, layers_of

MAX_ITEMS = 64
"""A longer list, set or dict is not compared at each call."""

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_PLAIN = (numbers.Number, np.generic, str, type(None), enum.Enum, torch.dtype, torch.device)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, functools.partial)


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


def listed(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


@dataclass
class _Slot:
    """An entry of one of a module's dicts."""

    label: str
    table: dict[str, Any]
    key: str
    traced: Any
    names: Sequence[str] = ()
    """What the program calls the tensor in it. If there is none, `traced` is to stay there."""


@dataclass
class _Part:
    """What is watched of one module. It does not keep that module alive."""

    owner: weakref.ref[nn.Module]
    slots: list[_Slot]
    keyed: list[tuple[str, dict[Any, Any], list[Any]]]
    """Dicts of hooks or layers, with the keys that they had."""
    attributes: frozenset[str]


@dataclass
class _Seen:
    """The last look, laid out so that the next takes no Python loop."""

    hooks_made: int
    tables: list[dict[str, Any]] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    containers: list[Any] = field(default_factory=list)
    copies: list[Any] = field(default_factory=list)
    growing: list[dict[str, Any]] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)


class Owners:
    """Watches the modules' weights, layers, hooks and plain attributes, their mode among them."""

    def __init__(
        self, modules: Mapping[str, nn.Module], tensors: Mapping[str, Any], backward: bool
    ) -> None:
        myself = weakref.ref(self)

        def forget(name: str, _: Any) -> None:
            if owners := myself():
                owners.forget(name)

        places: dict[Any, list[str]] = {}
        for name, tensor in tensors.items():
            places.setdefault(_place(tensor), []).append(name)
        self._seen: _Seen | None = None
        self._parts = {
            name: _Part(
                weakref.ref(module, functools.partial(forget, name)),
                list(_slots(name, module, tensors, places)),
                [(label, table, list(table)) for label, table in _keyed(name, module, backward)],
                frozenset(vars(module)),
            )
            for name, module in modules.items()
        }

    def forget(self, name: str) -> None:
        """Stop watching a module that has been freed."""
        self._parts.pop(name, None)
        self._seen = None

    def are_as_seen(self) -> bool:
        seen = self._seen
        if seen is None or seen.hooks_made != RemovableHandle.next_id:
            return False
        if list(map(len, seen.growing)) != seen.lengths:
            return False
        if not all(map(operator.is_, map(dict.get, seen.tables, seen.keys), seen.values)):
            return False
        try:
            return seen.containers == seen.copies
        except RuntimeError:  # two tensors were compared
            return False

    def look(self) -> tuple[dict[str, Any], list[str]]:
        """What is now in the place of each of the program's tensors, and what else has changed."""
        seen, changed = _Seen(RemovableHandle.next_id), []
        weights: dict[str, Any] = {}
        named = self._parts.copy()
        parts = list(named.values())
        for prefix, part in named.items():
            if (module := part.owner()) is not None:
                seen.growing += [vars(module), layers_of(module)]
                changed += _overrides(prefix, module, part.attributes)
        seen.lengths = list(map(len, seen.growing))
        for slot in (slot for part in parts for slot in part.slots):
            value = slot.table.get(slot.key)
            seen.tables.append(slot.table)
            seen.keys.append(slot.key)
            seen.values.append(value)
            weights.update(dict.fromkeys(slot.names, value))
            if not slot.names and not _same(value, slot.traced):
                changed.append(slot.label)
            if isinstance(value, list | set | dict):
                seen.containers.append(value)
        for label, table, keys in (entry for part in parts for entry in part.keyed):
            if list(table) != keys:
                changed.append(label)
            if table:  # a first hook shows in `hooks_made`, and a first layer in `lengths`
                seen.containers.append(table)
        seen.copies = [_copied(container) for container in seen.containers]
        self._seen = seen if len(parts) == len(self._parts) else None
        return weights, list(dict.fromkeys(changed))


def _slots(
    prefix: str, module: nn.Module, tensors: Mapping[str, Any], places: Mapping[Any, list[str]]
) -> Iterator[_Slot]:
    own = vars(module)
    for table in (*map(own.__getitem__, TABLES), own):
        for key, value in table.items():
            name = f"{prefix}.{key}".lstrip(".")
            label = f"`{name}`"
            if table is own and key in _BOOKKEEPING:
                continue
            if isinstance(value, Tensor):
                # Export names the tensors of a function's modules itself, and detaches them.
                names = [name] if name in tensors else places.get(_place(value))
                if names:
                    yield _Slot(label, table, key, None, names)
            elif isinstance(value, (nn.Module, types.MethodType, *_FUNCTIONS)):
                yield _Slot(label, table, key, weakref.ref(value))
            elif _is_plain(value, places):
                yield _Slot(label, table, key, _copied(value))


def _keyed(name: str, module: nn.Module, backward: bool) -> Iterable[tuple[str, dict[Any, Any]]]:
    title = f"`{name}`" if name else "the model"
    found = [(f"the hooks of {title}", table) for table in hook_tables(module, backward)]
    return [*found, (f"the layers of {title}", layers_of(module))]


def _overrides(prefix: str, module: nn.Module, before: frozenset[str]) -> list[str]:
    """The new attributes that hide one of the class, such as a default or `forward`."""
    new = (key for key in sorted(vars(module).keys() - before) if not key.startswith("_"))
    return [f"`{f'{prefix}.{key}'.lstrip('.')}`" for key in new if hasattr(type(module), key)]


def _place(tensor: Any) -> Any:
    if type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse and tensor.data_ptr():
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return id(tensor)


def _is_plain(value: Any, places: Mapping[Any, list[str]]) -> bool:
    if type(value) in (list, tuple, set, dict, torch.Size):
        items = value.values() if isinstance(value, dict) else value
        return len(value) <= MAX_ITEMS and all(_is_plain(item, places) for item in items)
    is_weight = isinstance(value, Tensor) and _place(value) in places
    return is_weight or isinstance(value, _PLAIN + _FUNCTIONS)


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple, set) else value


def _same(value: Any, traced: Any) -> bool:
    if isinstance(traced, weakref.ref):
        return value is not None and value is traced()
    if value is traced or type(value) is not type(traced) or isinstance(value, Tensor):
        return value is traced
    if isinstance(value, dict):
        return value.keys() == traced.keys() and all(_same(value[k], traced[k]) for k in value)
    if isinstance(value, list | tuple):
        return len(value) == len(traced) and all(map(_same, value, traced))
    return bool(value == traced)

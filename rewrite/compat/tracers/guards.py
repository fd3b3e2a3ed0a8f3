"""Skip those of Dynamo's guards that cannot fail while a model's modules are as they were.

Nine in ten guards follow dicts from the model to a layer, a weight or a plain attribute. Walking
them takes milliseconds, where the versions of those dicts take a tenth of that.
"""

from __future__ import annotations

import dataclasses
import enum
import operator
import weakref
from collections.abc import Callable, Iterator
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import DictGuardManager, dict_version

from rewrite.compat.dispatch import layout_check
from rewrite.compat.modules import HOOKS, TABLES, WEIGHT_TABLES
from rewrite.compat.wrappers import is_wrapper

__all__ = ["dict_version"]

_TENSORS = Tensor, nn.Parameter
_IMMUTABLE = bool, int, float, str, type(None)
_TABLES = (*TABLES, *HOOKS)
_ON_VALUES = {
    f"{name}_MATCH" for name in ("TYPE", "ID", "EQUALS", "NONE", "TRUE", "FALSE", "TENSOR")
}
_ON_VALUES |= {"DICT_LENGTH", "DICT_CONTAINS", "DICT_VERSION"}


class Snapshot:
    """The classes, attributes, layers, hooks and weights' layouts of a model's modules."""

    def __init__(self, model: nn.Module) -> None:
        modules, myself = list(model.modules()), weakref.ref(self)

        def forget(_: Any) -> None:
            """The tables of a module that is gone must not keep its weights alive."""
            if snapshot := myself():
                vars(snapshot).update(_modules=None, _tables=(), _weights=(), _empty=(), _inner=())

        self._modules: Any = [weakref.ref(module, forget) for module in modules]
        tables = [vars(module).get(name) for module in modules for name in _TABLES]
        self._empty, self._tables = [t for t in tables if not t], [t for t in tables if t]
        self._weights = [t for m in modules for name in WEIGHT_TABLES if (t := vars(m).get(name))]
        held = list(chain.from_iterable(table.values() for table in self._weights))
        outer, self._lists = len(held), list[list[Any]]()
        for wrapper in filter(_is_plain_wrapper, held):  # which grows, so that they may be nested
            held += vars(wrapper).values()
            for part in _mutable_parts(vars(wrapper)):
                (self._tables if isinstance(part, dict) else self._lists).append(part)
        self._items = list(map(list, self._lists))
        last = {
            id(x): at for at, x in enumerate(held) if type(x) in _TENSORS or _is_plain_wrapper(x)
        }
        self.wrappers = {type(x) for x in held if is_wrapper(x)}
        """The classes of which it covers every weight."""
        self.wrappers -= {type(x) for x in held if id(x) not in last}
        self._chosen = [last.get(id(x)) == at for at, x in enumerate(held)]
        tensors = list(compress(held, self._chosen))
        self._inner = tensors[sum(self._chosen[:outer]) :]
        is_dense = all(x.layout is torch.strided and not x.is_nested for x in tensors)
        if is_dense and all(isinstance(table, dict) for table in self._tables):
            self._fits, self._state = layout_check(tensors), self._state_of(modules)
        else:
            forget(None)

    def is_unchanged(self) -> bool:
        if not (references := self._modules) or any(self._empty):
            return False
        modules = list(map(operator.call, references))
        if not self._modules or self._state_of(modules) != self._state:
            return False
        weights = compress(chain.from_iterable(map(dict.values, self._weights)), self._chosen)
        return self._lists == self._items and self._fits(*weights, *self._inner)

    def _state_of(self, modules: list[Any]) -> list[Any]:
        dicts: Any = chain(map(vars, modules), self._tables)
        return [*map(type, modules), *map(dict_version, dicts)]


def _mutable_parts(value: Any) -> Iterator[Any]:
    """The dicts and lists inside a wrapper's attributes. None stands for any other such thing."""
    if isinstance(value, (*_IMMUTABLE, Tensor, enum.Enum, torch.dtype, torch.device)):
        return
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        is_frozen = value.__dataclass_params__.frozen  # type: ignore[union-attr]
        value = tuple(vars(value).values()) if is_frozen else vars(value)
    if not isinstance(value, tuple):
        yield value if type(value) in (dict, list) else None
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _mutable_parts(item)


def _is_plain_wrapper(value: Any) -> bool:
    return is_wrapper(value) and all(part is not None for part in _mutable_parts(vars(value)))


def shorten(result: Any, snapshot: Callable[[], Snapshot | None]) -> None:
    """Change the guards of a frame whose local `self` is a model.

    `snapshot` gives one that holds for it now, if there is any. All the guards run once for each.
    """
    manager = result.guarded_code.guard_manager
    whole, passed = manager.root, weakref.WeakSet[Snapshot]()
    covered: set[Any] = set()
    wrappers = first.wrappers if (first := snapshot()) else set()
    for _, child in _children(whole):
        if child.get_source() == "L['self']":
            _visit(child, "module", covered, wrappers)

    def check_the_rest(frame: Any) -> bool:
        if (now := snapshot()) in passed:
            return True
        if (holds := whole.check(frame)) and now and wrappers <= now.wrappers:
            passed.add(now)
        return bool(holds)

    manager.check_verbose = whole.check_verbose  # so that Dynamo's logs name the guard that failed
    manager.root = whole.clone_manager(lambda node: node not in covered)
    # First, since the trees share those guards that remember the tensors which they have seen.
    manager.root.add_lambda_guard(check_the_rest, ["the model has changed"], None)


def _visit(node: Any, kind: str, covered: set[Any], wrappers: set[type]) -> bool:
    """Whether a snapshot covers all that a guard manager and its children check."""
    held = node.get_type_of_guarded_value()
    if kind == "weight" and held in wrappers:  # all its guards are on what a snapshot holds
        covered.add(node)
        return True
    children = [
        _visit(child, _kind(kind, way, child), covered, wrappers) for way, child in _children(node)
    ]
    is_known = {
        "module": issubclass(held, nn.Module),
        "weight": held in (*_TENSORS, type(None)),
        "attribute": held in _IMMUTABLE,
        "unknown": False,
    }.get(kind, issubclass(held, dict) and not isinstance(node, DictGuardManager))
    if is_covered := is_known and all(children) and all(map(_is_covered, node.get_leaf_guards())):
        covered.add(node)
    return is_covered


def _kind(parent: str, way: str, child: Any) -> str:
    if parent == "module" and way == "GetGenericDictGuardAccessor":
        return "__dict__"
    if way != "DictGetItemGuardAccessor":
        return "unknown"
    if parent == "__dict__":
        # A table of the hooks that take keywords changes only with that of all the hooks.
        name = child.get_source().rpartition(".")[2].removesuffix("_with_kwargs")
        return name if name in _TABLES else "attribute"
    return "module" if parent == "_modules" else "weight" if parent in WEIGHT_TABLES else "unknown"


def _children(node: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, DictGuardManager):
        values = (value for _, value in node.get_key_value_managers().values() if value)
        yield from (("DictGetItemGuardAccessor", value) for value in values)
    ways = (type(accessor).__name__ for accessor in node.get_accessors())
    yield from zip(ways, node.get_child_managers(), strict=True)


def _is_covered(guard: Any) -> bool:
    """A mark of dynamic sizes is a hint for the next trace, and changes no result."""
    parts = guard.verbose_code_parts()
    is_hint = bool(parts) and all(", '_dynamo_" in part for part in parts)
    return is_hint or type(guard).__name__ in _ON_VALUES

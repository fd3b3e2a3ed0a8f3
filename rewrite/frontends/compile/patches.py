"""Changes to code that Dynamo does not guard: patched classes and functions, and global hooks."""

from __future__ import annotations

import gc
import operator
import os
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from rewrite.compat.modules import global_hook_tables
from rewrite.compat.tracers import frames
from rewrite.compat.tracers.guards import dict_version

_IS_HEAP_TYPE = 1 << 9  # in `type.__flags__`; no other class can be patched
_BUILT_IN = types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType
_MODULE_CALLS = "__call__", "_call_impl"
_code_of = operator.attrgetter("__code__")


class Unpatched:
    """A guard. It holds while these classes, PyTorch's functions and its global hooks are as now.

    A call only reads the version of each namespace. Nothing is kept alive, since a class or a hook
    may refer to a model.
    """

    def __init__(self, classes: Iterable[type], traced: Iterable[types.CodeType] = ()) -> None:
        bases = {base for kind in {torch.Tensor, *classes} for base in kind.__mro__}
        self._classes = [weakref.ref(base) for base in bases if base.__flags__ & _IS_HEAP_TYPE]
        self._tables = [vars(torch), vars(F), *global_hook_tables()]
        # A reloader gives a function new code. Dynamo guards that of all but `forward`.
        forwards = (vars(base).get("forward") for base in bases)
        self._forwards = [weakref.ref(f) for f in forwards if type(f) is types.FunctionType]
        self._codes = self._present_codes()
        namespaces = self._namespaces()
        self._functions = list(map(_functions_in, namespaces))
        self._versions = list(map(dict_version, namespaces))
        self._changed: set[int] = set()
        # Dynamo misses an environment variable that was not set.
        readers = (code for code in traced if {"environ", "getenv"}.intersection(code.co_names))
        names = {name for code in readers for name in code.co_consts if isinstance(name, str)}
        self._unset = [name for name in names if name.isidentifier() and name not in os.environ]

    def __call__(self, _frame: Any) -> bool:
        try:
            namespaces, codes = self._namespaces(), self._present_codes()
        except (TypeError, AttributeError):  # a class or a function is gone
            return False
        versions = list(map(dict_version, namespaces))
        # A tracer in another thread patches `nn.Module` for a while, which changes no result.
        if versions != self._versions and not torch.compiler.is_compiling():
            for at, namespace in enumerate(namespaces):
                if versions[at] != self._versions[at]:
                    is_same = _functions_in(namespace) == self._functions[at]
                    (self._changed.discard if is_same else self._changed.add)(at)
            self._versions = versions
        is_set = self._unset and any(name in os.environ for name in self._unset)
        return not (is_set or self._changed) and codes == self._codes

    def _namespaces(self) -> list[dict[Any, Any]]:
        # `vars` of a class is only a proxy, which refers to the dict.
        return self._tables + gc.get_referents(*map(vars, map(operator.call, self._classes)))

    def _present_codes(self) -> list[types.CodeType]:
        return list(map(_code_of, map(operator.call, self._forwards)))


def _functions_in(namespace: Mapping[Any, Any]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for name, value in list(namespace.items()):
        if isinstance(value, property | classmethod | staticmethod):
            value = value.fget if isinstance(value, property) else value.__func__
        if callable(value):
            found[name] = weakref.ref(value) if type(value).__weakrefoffset__ else value
    return found


def patched_operators() -> list[str]:
    """The names of PyTorch's operators that now mean something else. A graph is a module too."""
    return [
        f"{owner.__name__}.{name}"
        for owner in (torch, F, torch.Tensor, torch.nn.Module)
        for name, value in list(vars(owner).items())
        if (name in _MODULE_CALLS if owner is torch.nn.Module else _is_operator(name))
        and callable(value)
        and not _is_original(name, value)
    ]


def _is_operator(name: str) -> bool:
    is_other = hasattr(object, name) or name == "cuda"  # patches of these change no number
    return not is_other and any(hasattr(owner, name) for owner in frames.OPERATOR_NAMESPACES)


def _is_original(name: str, value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        file = value.__code__.co_filename
        is_deprecated = hasattr(value, "__deprecated__")  # the wrapper is another package's
        if not (file.startswith(tuple(torch.__path__)) or is_deprecated):
            return False
    elif not isinstance(value, (*_BUILT_IN, type)):
        return False
    return name[0] == "_" or value.__name__ == name or not _is_operator(value.__name__)

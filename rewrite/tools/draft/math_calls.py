"""Follow sizes and scalars through `math.sqrt`, `math.exp` and `math.log`.

These would give plain numbers. So a copy of the user's code runs, with another `math` as a global.
"""

from __future__ import annotations

import functools
import inspect
import math
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import sympy
import torch
from torch import nn

from rewrite.compat.modules import layers_of, with_layers
from rewrite.tools.draft.scalars import Scalar, computed


def _follower(name: str, *args: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], Scalar):
        return computed(getattr(math, name), *args, symbolic=getattr(sympy, name))
    return torch.sym_sqrt(*args) if name == "sqrt" else getattr(math, name)(*args)


_FOLLOWERS = {name: functools.partial(_follower, name) for name in ("sqrt", "exp", "log")}
_STAND_INS = {id(getattr(math, name)): follower for name, follower in _FOLLOWERS.items()}
_STAND_INS[id(math)] = SimpleNamespace(**vars(math) | _FOLLOWERS)  # type: ignore[assignment]


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        self._real = real

    def __missing__(self, name: str) -> Any:
        return following(self._real[name])


def following(value: Any) -> Any:
    """A function or a module that does the same, and follows. Any other value stays as it is."""
    if isinstance(value, FunctionType) and not str(value.__module__).startswith("torch"):
        scope = _Globals(value.__globals__)
        copy = FunctionType(value.__code__, scope, None, value.__defaults__, value.__closure__)
        copy.__kwdefaults__ = value.__kwdefaults__
        return functools.update_wrapper(copy, value)
    if isinstance(value, MethodType):
        return MethodType(following(value.__func__), following(value.__self__))
    if isinstance(value, functools.partial):
        return functools.partial(following(value.func), *value.args, **value.keywords)
    if isinstance(value, nn.Module):
        module = with_layers(value, {name: following(x) for name, x in layers_of(value).items()})
        for name, method in inspect.getmembers_static(type(value), inspect.isfunction):
            if (copy := following(method)) is not method:
                vars(module).setdefault(name, MethodType(copy, module))
        return module
    return _STAND_INS.get(id(value), value)

"""`auto_functionalized`, in both versions: a call that writes, as one that gives new tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize

from rewrite.compat.operators import OpOverload, schema_of

FIRST, SECOND = auto_functionalize.auto_functionalized, auto_functionalize.auto_functionalized_v2
VERSIONS = (FIRST, SECOND)
_BASES = "_all_bases"


def _written(op: OpOverload) -> list[str]:
    return [a.name for a in schema_of(op).arguments if a.alias_info and a.alias_info.is_write]


def unwrapped(op: OpOverload, kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """The operator's own arguments. None if it writes to a part of a tensor, or to a list."""
    names = {argument.name for argument in schema_of(op).arguments}
    args = {name: value for name, value in kwargs.items() if name in names}
    known = {_BASES, *args}
    for name in _written(op) if _BASES in kwargs else ():
        at = kwargs.get(f"_{name}_base_index")
        args[name] = None if at is None else kwargs[_BASES][at]
        known |= {f"_{name}_base_index", f"_{name}_alias"}
    are_tensors = not any(isinstance(args.get(name), Sequence) for name in _written(op))
    return args if are_tensors and known >= kwargs.keys() else None


def wrapped(version: Any, op: OpOverload, args: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of the call `version(op, ...)`."""
    if version is FIRST:
        return dict(args)
    bases = list(dict.fromkeys(args[name] for name in _written(op) if args[name] is not None))
    places = {
        f"_{name}_base_index": None if args[name] is None else bases.index(args[name])
        for name in _written(op)
    }
    return {n: arg for n, arg in args.items() if n not in _written(op)} | places | {_BASES: bases}


def place_of(op: OpOverload, kwargs: Mapping[str, Any], name: str) -> int | None:
    """Which of the call's results is the new value of an argument."""
    at = kwargs.get(f"_{name}_base_index") if _BASES in kwargs else _written(op).index(name)
    return None if at is None else max(len(schema_of(op).returns), 1) + at


def is_functional(program: torch.export.ExportedProgram) -> bool:
    return bool(program.dialect != "TRAINING")

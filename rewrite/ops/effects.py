"""The one table of what an operator does besides computing its result."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch.fx import GraphModule, Node

from rewrite.compat import functional
from rewrite.compat.graphs import pytree
from rewrite.compat.operators import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    full_name,
    schema_of,
)
from rewrite.ops import traits
from rewrite.ops.schemas import by_name, name_of, parameters


class Effect(enum.Enum):
    PURE = "may be deleted when nothing uses it"
    UNKNOWN = "is never deleted as dead code, but a rule that names it may replace it"
    EFFECT = "is never deleted, moved or replaced"


# Operators that return nothing, write or draw random numbers are found from their schemas.
_DECLARED: dict[str, Effect] = dict.fromkeys(
    (
        "aten._functional_assert_async",
        "aten._functional_assert_scalar",
        "aten._functional_sym_constrain_range",
        "aten._functional_sym_constrain_range_for_size",
        "aten._make_dep_token",
        "prims._make_token",
        "prims.inductor_seed",
        "prims.inductor_seeds",
    ),
    Effect.EFFECT,
)
_COLLECTIVES = {
    *("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"),
    *("_dtensor", "symm_mem", "fsdp"),
}
_SIZE_ARITHMETIC = {
    *(getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "truediv", "mod")),
    *(getattr(operator, name) for name in ("neg", "pow", "eq", "ne", "lt", "le", "gt", "ge")),
    *(operator.and_, operator.or_, operator.getitem, math.floor, math.ceil, math.trunc),
    *(torch.sym_max, torch.sym_min, torch.sym_not, torch.sym_int, torch.sym_float),
    *(torch.sym_ite, torch.sym_sum, torch.sym_sqrt),
}

# Norms update their running statistics when this flag is set; their schemas do not say so.
_UPDATES_STATISTICS = ("training", "use_input_stats")


def declare_effects(op: OpOverload | OpOverloadPacket, has_effects: bool = True) -> None:
    """Say whether an operator does more than compute its result.

    With effects it is never deleted or matched. Without, an unused call is dead code.
    Writes to arguments always come from the operator's schema.

    >>> import rewrite, torch
    >>> @torch.library.custom_op("notes::triple", mutates_args=())
    ... def triple(x: torch.Tensor) -> torch.Tensor:
    ...     return x * 3
    >>> rewrite.declare_effects(torch.ops.notes.triple, False)
    """
    if not isinstance(op, OpOverload | OpOverloadPacket):
        raise TypeError(f"expected an operator such as torch.ops.mylib.my_op, got {op!r}")
    _DECLARED[full_name(op)] = Effect.EFFECT if has_effects else Effect.PURE


def effect_of(node: Any) -> Effect:
    """The effect of a call apart from its writes, for which see `written_by`."""
    op = node.target
    if node.op == "get_attr":
        return Effect.PURE
    if node.op != "call_function":
        return Effect.EFFECT
    if inner := functionalized(node):
        return Effect.EFFECT if _has_effect(inner) or _is_random(inner) else Effect.UNKNOWN
    if not isinstance(op, OpOverload):
        return Effect.PURE if op in _SIZE_ARITHMETIC else Effect.EFFECT
    if declared := _DECLARED.get(name_of(op)):
        return declared
    if _is_random(op):
        return Effect.EFFECT if _draws(op, by_name(op, node.args, node.kwargs)) else Effect.PURE
    if _has_effect(op):
        return Effect.EFFECT
    is_known = op.namespace in traits.DOCUMENTED_NAMESPACES and _gives_results(op)
    return Effect.PURE if is_known else Effect.UNKNOWN


@cache
def _gives_results(op: OpOverload) -> bool:
    return bool(schema_of(op).returns)


def _has_effect(op: OpOverload) -> bool:
    """A call that neither gives nor writes anything must be there for something else."""
    is_idle = not (_gives_results(op) or any(p.written for p in parameters(op)))
    return is_idle or op.namespace in _COLLECTIVES or _DECLARED.get(name_of(op)) is Effect.EFFECT


def waiver_for(node: Any) -> str | None:
    """The waiver under which a rule may replace, or make, a call with this effect."""
    op = functionalized(node) or node.target
    if not isinstance(op, OpOverload) or effect_of(node) is not Effect.EFFECT:
        return None
    if op.namespace in _COLLECTIVES:
        return "collectives"
    if name_of(op) in traits.ASSERTS:
        return "asserts"
    return "random" if _is_random(op) and name_of(op) not in _DECLARED else None


def functionalized(node: Any) -> OpOverload | None:
    """The operator that a node stands for, if it is an `auto_functionalized` call."""
    is_wrapper = node.target is functional.FIRST or node.target is functional.SECOND
    return node.args[0] if is_wrapper and isinstance(node.args[0], OpOverload) else None


@cache
def _is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _draws(op: OpOverload, args: dict[str, Any]) -> bool:
    name = name_of(op)
    return not (traits.is_idle_dropout(name.removesuffix("_"), args) or args.get("dropout_p") == 0)


def declared() -> str:
    """All that `declare_effects` has been told."""
    return repr(sorted(_DECLARED.items()))


def is_size_arithmetic(node: Any) -> bool:
    """Whether a node is Python arithmetic on numbers, as tracing records for symbolic sizes."""
    return node.target in _SIZE_ARITHMETIC and not isinstance(node.meta.get("val"), torch.Tensor)


def is_opaque(node: Any) -> bool:
    """Whether a node runs Python that may touch anything, global modes included."""
    if node.op == "call_function":
        known = isinstance(node.target, OpOverload | HigherOrderOperator)
        return not known and node.target not in _SIZE_ARITHMETIC
    # Export puts its input checks in a submodule of this name.
    return node.op in ("call_method", "call_module") and node.target != "_guards_fn"


def written_by(node: Any) -> list[Node]:
    """The arguments whose storage a node may write."""
    op = node.target
    if isinstance(op, OpOverload):
        if not _may_write(op):
            return []
        args = by_name(op, node.args, node.kwargs)
        if op.namespace == "c10d":  # in-place collectives whose schemas declare no writes
            return node.all_input_nodes
        names = [p.name for p in parameters(op) if p.written]
        if any(args.get(flag) for flag in _UPDATES_STATISTICS):
            names += [name for name in ("running_mean", "running_var") if name in args]
        return [
            arg for arg in pytree.tree_leaves([args[name] for name in names]) if arg is not None
        ]
    if functionalized(node):
        return []
    if isinstance(op, HigherOrderOperator):
        bodies = list(subgraphs(node))
        if bodies and not any(written_by(inner) for body in bodies for inner in body.graph.nodes):
            return []
        return node.all_input_nodes
    return node.all_input_nodes if is_opaque(node) else []


@cache
def _may_write(op: OpOverload) -> bool:
    if op.namespace == "c10d":
        return True
    if name_of(op) == "aten.detach_":  # changes only the tensor's place in autograd
        return False
    return any(p.written or p.name in _UPDATES_STATISTICS for p in parameters(op))


def higher_order_name(node: Node) -> str | None:
    return node.target.name() if isinstance(node.target, HigherOrderOperator) else None


def subgraphs(node: Node) -> Iterator[GraphModule]:
    """The bodies that a call such as `cond` runs."""
    for source in node.all_input_nodes:
        if source.op == "get_attr" and node.graph.owning_module is not None:  # None in a trace
            body = operator.attrgetter(str(source.target))(node.graph.owning_module)
            if isinstance(body, GraphModule):
                yield body

"""Have Dynamo break a graph less often, and lose less where it does."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import types
import weakref
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import nn
from torch._dynamo import config
from torch._dynamo.exc import RestartAnalysis, unimplemented
from torch._dynamo.symbolic_convert import InstructionTranslator, tls
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Tracer
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TorchInGraphFunctionVariable
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import (
    ShapeEnv,
    free_unbacked_symbols,
    has_free_unbacked_symbols,
)
from torch.nn.utils import rnn

from rewrite.compat.dispatch import version_of
from rewrite.compat.fakes import is_symbolic
from rewrite.compat.operators import short_name
from rewrite.compat.process import replaced
from rewrite.compat.tracers import dynamo, frames, loops

_RECURRENT = {kind.forward.__code__ for kind in (nn.RNN, nn.GRU, nn.LSTM)}
_RECURRENT |= {f.__code__ for f in (nn.RNNBase.flatten_parameters, rnn.pad_packed_sequence)}
_COPY_OR_VIEW = "contiguous", "reshape", "flatten", "ravel"

_from_data = types.SimpleNamespace(is_allowed=False, traces=weakref.WeakSet[ShapeEnv]())
"""Whether the frame being compiled may have sizes that depend on data, and the traces that do."""


@contextlib.contextmanager
def narrowed(code: types.CodeType) -> Iterator[None]:
    """For the compile of one frame."""
    with (
        config.patch(allow_rnn=code not in _RECURRENT, nested_graph_breaks=False),
        loops.resuming(retry_without_sizes_from_data),
        frames.wrapped(Tracer, "inline_user_function_return", _unless_recurrent),
        frames.wrapped(TorchInGraphFunctionVariable, "call_function", _with_decided_flags),
        frames.wrapped(InstructionTranslator, "run", _retried_if_it_fails),
        replaced(ShapeEnv, "allow_dynamic_output_shape_ops", property(_allows_sizes_from_data)),
        replaced(_from_data, "is_allowed", True),
    ):
        yield


def _unless_recurrent(inline: Any, tracer: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """By default the graph ends where an LSTM is named. Its trace would be one for each length."""
    if function.get_code() in _RECURRENT:
        why = "An RNN, a GRU or an LSTM runs in PyTorch, between two graphs."
        unimplemented(gb_type="Recurrent layer", context="", explanation=why, hints=[])
    return inline(tracer, function, *args, **kwargs)


def _with_decided_flags(call: Any, function: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    """Operators take no symbolic flag, as in `is_causal=length > 1`. It becomes a guard."""

    def decided(value: Any) -> Any:
        is_flag = type(value) is SymNodeVariable and isinstance(value.sym_num, torch.SymBool)
        return ConstantVariable.create(value.evaluate_expr()) if is_flag else value

    if isinstance(function.value, types.BuiltinFunctionType):
        args, kwargs = list(map(decided, args)), {k: decided(v) for k, v in kwargs.items()}
    return call(function, tracer, args, kwargs)


def _allows_sizes_from_data(env: ShapeEnv) -> bool:
    """Keep `nonzero` and the like in the graph, where a break would cost a whole loop."""
    output = tls.current_tx.output
    if _from_data.is_allowed and env is output.shape_env and loops.is_in_a_loop(output.current_tx):
        env.settings = dataclasses.replace(env.settings, allow_dynamic_output_shape_ops=True)
        _from_data.traces.add(env)
    return env.settings.allow_dynamic_output_shape_ops


def _retried_if_it_fails(trace: Any, tracer: Any) -> None:
    try:
        trace(tracer)
    except Exception as error:
        if not isinstance(error, RestartAnalysis):
            retry_without_sizes_from_data()
        raise


def retry_without_sizes_from_data() -> None:
    """If the trace has taken any in, start it again with a graph break in their place."""
    if dynamo.shape_env() in _from_data.traces:
        _from_data.is_allowed = False
        frames.restart()


def assumes_sizes_from_data(module: GraphModule) -> bool:
    """Dynamo asserts that two such sizes are equal where eager mode would broadcast, and that one
    is not 0 where eager mode would raise its own error. It also takes none to be 1."""
    if (env := dynamo.shape_env()) not in _from_data.traces:
        return False
    for check in itertools.chain(*env.deferred_runtime_asserts.values()):
        if_empty = check.expr.subs(dict.fromkeys(free_unbacked_symbols(check.expr), 0))
        if check.expr.has(sympy.Eq, sympy.Ne) or if_empty is sympy.false:
            return True
    users = filter(_tells_a_size_of_1, module.graph.nodes)
    values = (dynamo.value_of(given) for user in users for given in user.all_input_nodes)
    return any(is_symbolic(value) and has_free_unbacked_symbols(value) for value in values)


def _tells_a_size_of_1(node: Node) -> bool:
    """It decides what a `squeeze` drops, and whether a call gives a view or a copy. That shows if
    one of the two is returned or written."""
    name = short_name(node.target)
    if name.startswith(_COPY_OR_VIEW):
        values = map(dynamo.value_of, (node, *node.all_input_nodes))
        return any(isinstance(value, torch.Tensor) and version_of(value) for value in values)
    return node.op == "output" or name.startswith("squeeze")

"""Have Dynamo break a graph less often, and lose less where it does."""

from __future__ import annotations

import contextlib
import dataclasses
import types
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
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols
from torch.nn.utils import rnn

from rewrite.compat.fakes import is_symbolic
from rewrite.compat.operators import short_name
from rewrite.compat.process import replaced
from rewrite.compat.tracers import frames, loops

_RECURRENT = {kind.forward.__code__ for kind in (nn.RNN, nn.GRU, nn.LSTM)}
_RECURRENT |= {f.__code__ for f in (nn.RNNBase.flatten_parameters, rnn.pad_packed_sequence)}

_from_data = types.SimpleNamespace(state="refused")
"""In the trace under way, sizes that depend on data are "allowed", "taken" or "refused"."""


@contextlib.contextmanager
def narrowed(code: types.CodeType) -> Iterator[None]:
    """For the compile of one frame."""
    settings = config.patch(allow_rnn=code not in _RECURRENT, nested_graph_breaks=False)
    resuming = loops.resuming(retry_without_sizes_from_data)
    with settings, resuming, _at_recurrent_calls(), _deciding_flags(), _sizes_from_data_in_loops():
        yield


def _at_recurrent_calls() -> contextlib.AbstractContextManager[Any]:
    """By default the graph ends where an LSTM is named. Its trace would be one for each length."""
    inline = Tracer.inline_user_function_return

    def unless_recurrent(tracer: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if function.get_code() in _RECURRENT:
            why = "An RNN, a GRU or an LSTM runs in PyTorch, between two graphs."
            unimplemented(gb_type="Recurrent layer", context="", explanation=why, hints=[])
        return inline(tracer, function, *args, **kwargs)

    return replaced(Tracer, "inline_user_function_return", unless_recurrent)


def _deciding_flags() -> contextlib.AbstractContextManager[Any]:
    """Operators take no symbolic flag, as in `is_causal=length > 1`. It becomes a guard."""
    call = TorchInGraphFunctionVariable.call_function

    def decided(value: Any) -> Any:
        is_flag = type(value) is SymNodeVariable and isinstance(value.sym_num, torch.SymBool)
        return ConstantVariable.create(value.evaluate_expr()) if is_flag else value

    def with_flags(function: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(function.value, types.BuiltinFunctionType):
            args, kwargs = list(map(decided, args)), {k: decided(v) for k, v in kwargs.items()}
        return call(function, tracer, args, kwargs)

    return replaced(TorchInGraphFunctionVariable, "call_function", with_flags)


@contextlib.contextmanager
def _sizes_from_data_in_loops() -> Iterator[None]:
    """Keep `nonzero` and the like in the graph, where a break would cost a whole loop."""
    trace = InstructionTranslator.run

    def allows(env: ShapeEnv) -> bool:
        output = tls.current_tx.output
        may_start = env is output.shape_env and _from_data.state == "allowed"
        if may_start and loops.is_in_a_loop(output.current_tx):
            env.settings = dataclasses.replace(env.settings, allow_dynamic_output_shape_ops=True)
            _from_data.state = "taken"
        return env.settings.allow_dynamic_output_shape_ops

    def run(tracer: Any) -> None:
        if _from_data.state == "taken":  # by an earlier attempt
            _from_data.state = "allowed"
        try:
            trace(tracer)
        except Exception as error:
            if not isinstance(error, RestartAnalysis):
                retry_without_sizes_from_data()
            raise

    with (
        replaced(_from_data, "state", "allowed"),
        replaced(ShapeEnv, "allow_dynamic_output_shape_ops", property(allows)),
        replaced(InstructionTranslator, "run", run),
    ):
        yield


def retry_without_sizes_from_data() -> None:
    """If the trace has taken any in, start it again with a graph break in their place."""
    if _from_data.state == "taken":
        _from_data.state = "refused"
        frames.restart()


def assumes_sizes_from_data(module: GraphModule) -> bool:
    """Dynamo asserts that two such sizes are equal where eager mode would broadcast. It takes none
    to be 1, which decides what a `squeeze` drops, and whether a result is a view."""
    if _from_data.state != "taken":
        return False
    asserted = tls.current_tx.output.shape_env.deferred_runtime_asserts.values()
    if any(check.expr.has(sympy.Eq, sympy.Ne) for checks in asserted for check in checks):
        return True
    nodes = module.graph.nodes
    users = (n for n in nodes if n.op == "output" or short_name(n.target).startswith("squeeze"))
    values = (given.meta.get("example_value") for user in users for given in user.all_input_nodes)
    return any(is_symbolic(value) and has_free_unbacked_symbols(value) for value in values)

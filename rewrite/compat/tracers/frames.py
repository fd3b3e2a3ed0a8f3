"""How Dynamo compiles one frame: its settings, its guards, and what it puts in place of code.

Nothing is changed for longer than that compile, during which Dynamo holds its lock.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType
from typing import Any, Literal, NoReturn

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo import config, trace_rules, utils
from torch._dynamo.callback import callback_handler
from torch._dynamo.eval_frame import _debug_get_cache_entry_list, skip_code
from torch._dynamo.exc import BackendCompilerFailed, SkipFrame, TensorifyScalarRestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource, NumpyTensorSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase, tls
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.variables import UserFunctionVariable
from torch._dynamo.variables import torch as torch_calls
from torch._guards import TracingContext
from torch._inductor import config as inductor_config

from rewrite.compat.process import replaced, without_logs
from rewrite.compat.symbols import short_formulas

__all__ = ["get_eval_frame_callback", "skip_code"]

OPERATOR_NAMESPACES = torch._C._VariableFunctions, torch._C.TensorBase, torch._C._nn
_ANSWERS = torch_calls.tracing_state_functions()
_NUMPY = utils.numpy_to_tensor_wrapper, utils.numpy_method_wrapper, utils.numpy_operator_wrapper

Change = Callable[[], contextlib.AbstractContextManager[Any]]
_changes: dict[Change, contextlib.ExitStack] = {}


def wrapped(
    owner: Any, name: str, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[Any]:
    """For a while, send a method's calls to `wrapper`, with the method as the first argument."""
    method = getattr(owner, name)
    return replaced(owner, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))


def compiled(
    function: Callable[..., Any], backend: Any, around: Callable[[Any, Any], Any]
) -> Callable[..., Any]:
    """As `torch.compile`, but each frame is compiled by `around(frame, compile)`.

    That may also return `this_once(...)`.
    """
    context: Any = torch._dynamo.optimize(backend)
    if convert := getattr(context, "callback", None):  # there is none if Dynamo is switched off

        def callback(frame: Any, *args: Any) -> Any:
            # Dynamo only marks its own files as skipped, but for a `forward` that has hooks.
            if frame.f_code.co_name != "forward" and trace_rules.check(frame.f_code):
                return convert(frame, *args)
            return around(frame, functools.partial(convert, frame, *args))

        callback._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
        context.callback = callback
    return context(function)


def this_once(callees: Literal["plain", "known graphs", "traced"]) -> Any:
    """Run a frame as it is, and the functions that it calls in the given way."""
    actions = {"plain": FrameAction.SKIP, "known graphs": FrameAction.RUN_ONLY}
    strategy = FrameExecStrategy(FrameAction.SKIP, actions.get(callees, FrameAction.DEFAULT))
    return ConvertFrameReturn(strategy, apply_to_code=False)


def from_now_on(code: CodeType) -> Any:
    """Run a frame as it is, and its code in all later ones. None if that would hide a graph."""
    return None if _debug_get_cache_entry_list(code) else ConvertFrameReturn()


def cause_of(error: Exception) -> BaseException:
    """The back end's own error, if that is why a compile failed."""
    return error.inner_exception if isinstance(error, BackendCompilerFailed) else error


@contextlib.contextmanager
def for_serving(most_graphs: int, has_floats: bool) -> Iterator[None]:
    """Sizes are dynamic, and a function may have this many graphs.

    Equal sizes stay one symbol: otherwise each tensor of a cache gets its own, which is slow. And
    unless the call `has_floats`, `specialize_settings` need not have it traced twice.
    Inductor's `freezing` would have Dynamo build the weights into its graph.
    """
    serving = config.patch(
        suppress_errors=False,
        record_runtime_overhead=False,
        recompile_limit=most_graphs,
        assume_static_by_default=False,
        automatic_dynamic_shapes=False,
        specialize_float=not has_floats,
    )
    # The call itself raises the error of a bad input, which fake tensors would also log.
    quiet = without_logs(["torch._subclasses.fake_tensor"])
    with inductor_config.patch(freezing=False), serving, every_guard(), short_formulas(), quiet:
        yield


def every_guard() -> contextlib.AbstractContextManager[Any]:
    """By default Dynamo misses a module's first hook, and a weight's new shape or dtype."""
    return config.patch(
        skip_nnmodule_hook_guards=False,
        skip_tensor_guards_with_matching_dict_tags=False,
        use_recursive_dict_tags_for_guards=False,
    )


def without_numpy() -> contextlib.AbstractContextManager[Any]:
    """Leave NumPy's calls to NumPy, with a graph break."""
    return config.patch(trace_numpy=False)


@contextlib.contextmanager
def inlining(substitutes: Mapping[CodeType, Any]) -> Iterator[None]:
    """Trace other functions in place of some code. Each may call the code that it stands for.

    `nn.MultiheadAttention` is not told that it is being traced, and so takes eager mode's path.
    """

    def substitute(inline: Any, tracer: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        other = substitutes.get(function.get_code())
        if other and tracer.f_code is not other.__code__:
            function = UserFunctionVariable(other)
        return inline(tracer, function, *args, **kwargs)

    answers = {torch.nn.modules.activation._is_make_fx_tracing: False}
    with (
        wrapped(InstructionTranslatorBase, "inline_user_function_return", substitute),
        replaced(torch_calls, "tracing_state_functions", (_ANSWERS | answers).copy),
    ):
        yield


def is_under_way() -> bool:
    """Whether this thread's caller is Dynamo. Compiled autograd, for one, calls back ends too."""
    return bool(getattr(tls, "current_tx", None) and TracingContext.try_get())


def until_compiled(change: Change) -> bool:
    """From a back end, make a change for the rest of the compile. False if it has been made."""
    if change in _changes:
        return False
    if _undo not in callback_handler.end_callbacks:
        callback_handler.register_end_callback(_undo)
    _changes.setdefault(change, contextlib.ExitStack()).enter_context(change())
    return True


def _undo(_: Any) -> None:
    while _changes:
        _changes.popitem()[1].close()


def trace_again(change: Change) -> NoReturn:
    """Start the frame again with a change. If that has not helped, leave it to Python."""
    if not until_compiled(change):
        skip()
    restart()


def restart() -> NoReturn:
    tls.current_tx.speculation_log.clear()  # the graph may now break elsewhere
    raise TensorifyScalarRestartAnalysis  # the only restart that a back end may ask for


def skip() -> NoReturn:
    """Leave the frame to Python. The functions that it calls are still compiled."""
    raise SkipFrame("its graph would not give eager mode's result")


def may_break() -> bool:
    """False with `fullgraph=True`."""
    return not tls.current_tx.one_graph


def traced_code() -> list[CodeType]:
    """The frame's own code, and then all that was inlined."""
    return TracingContext.get().traced_code


def copies_a_generator() -> bool:
    """Dynamo builds the present state of a `random.Random` into its code."""
    return any(
        call.__name__ == "call_random_meth" for call, *_ in tls.current_tx.output.random_calls
    )


def emulated_by(target: Any) -> Any:
    """If a node stands for a call of NumPy, what computes it."""
    return getattr(target, "f", target) if isinstance(target, _NUMPY) else None


def is_from_numpy(node: Any) -> bool:
    """Whether a node is an input that the frame has as a NumPy value."""
    return isinstance(getattr(node.meta.get("grapharg"), "source", None), NumpyTensorSource)


def guard_classes(check_for: Callable[[Iterable[type]], Callable[[Any], bool]]) -> None:
    """Add a guard that is made from the classes of all the objects that the frame has read."""
    guards = TracingContext.get().guards_context.dynamo_guards
    kinds = GuardBuilder.TYPE_MATCH, GuardBuilder.CLASS_MATCH
    read = [guard.originating_source for guard in guards if guard.create_fn in kinds]

    def add(builder: Any, _guard: Any) -> None:
        classes = (v if isinstance(v, type) else type(v) for v in map(builder.get, read))
        _add(builder.guard_manager, check_for(classes))

    install_guard(GlobalStateSource().make_guard(add))


def add_guard(result: Any, check: Callable[[Any], bool]) -> None:
    """To the result of compiling a frame."""
    _add(result.guarded_code.guard_manager, check)


def _add(manager: Any, check: Callable[[Any], bool]) -> None:
    manager.root.add_lambda_guard(check, ["a class, a function or a global hook changed"], None)

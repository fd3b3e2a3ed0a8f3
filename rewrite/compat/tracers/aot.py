"""Trace a part of Dynamo's graph to ATen by itself, and name all that such a trace depends on."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import GlobalStateGuard
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext, tracing
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from rewrite.compat import process
from rewrite.compat.fakes import FakeTensor, enable_python_dispatcher, laid_out, undisturbed
from rewrite.compat.operators import OWN_NAMESPACES, OpOverload, OpOverloadPacket, full_name
from rewrite.compat.symbols import example_sizes
from rewrite.compat.tracers.dynamo import aot_metadata, written_positions
from rewrite.compat.tracers.frames import wrapped

is_autocast_on = torch._C._is_any_autocast_enabled
LOGS_USE = torch._C._log_api_usage_once
"""Dynamo leaves calls of this in its graphs."""
OPENS_AUTOCAST = torch.amp.autocast_mode._enter_autocast
CLOSES_AUTOCAST = torch.amp.autocast_mode._exit_autocast
outside_compile = functools.partial(tracing, None)

_OWN_MODULES = (
    *("torch", "torch.functional", "torch.nn.functional", "_operator", "math"),
    *(f"torch._C.{name}" for name in ("_nn", "_linalg", "_fft", "_special")),
)


def name_of(function: Any) -> str | None:
    """If the version of PyTorch or of this package settles what a function does, its name."""
    if isinstance(function, OpOverload | OpOverloadPacket):
        is_own = full_name(function).partition(".")[0] in OWN_NAMESPACES
        return f"ops.{function}" if is_own else None
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    if function in (getattr, OPENS_AUTOCAST, CLOSES_AUTOCAST):
        return name
    # Some of these, such as `max_pool2d`, go by another name than their own.
    is_own = module in _OWN_MODULES and any(
        function is known for known in vars(sys.modules[module]).values()
    )
    return f"{module}.{name}" if is_own else None


def is_static(node: Node) -> bool:
    """Whether an input of Dynamo's graph is one of a module's tensors."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def settings() -> str:
    """The switches that may change what a call turns into."""
    attention = ("flash", "mem_efficient", "math", "cudnn")
    switches = [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in attention]
    switches += [torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled]
    switches += [
        torch.is_inference_mode_enabled(),
        torch._C._get_math_sdp_allow_fp16_bf16_reduction(),
    ]
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    chips = [torch.cuda.get_device_name(gpu) for gpu in gpus]
    versions = torch.__version__, torch.version.git_version, sys.version
    return repr((versions, switches, chips, GlobalStateGuard().__getstate__()))


def assumptions(env: Any) -> str:
    """All that is known of the symbolic sizes."""
    asserted = [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
    tables = (sorted(map(str, table.items())) for table in (env.var_to_range, env.replacements))
    return repr((sorted({str(fact) for fact in (*guards(env), *asserted)}), *tables))


def guards(env: Any) -> list[Any]:
    return [guard.expr for guard in env.guards]


def assume(env: Any, conditions: Sequence[Any]) -> bool:
    """Guard the graph on these, if all hold for the sizes that it is being compiled for."""
    sizes = example_sizes(env)
    if any(condition.xreplace(sizes) != True for condition in conditions):  # noqa: E712
        return False
    return all(map(env.evaluate_expr, conditions))


def unshared(value: Any, mode: Any) -> Any:
    """A fake tensor of the same layout that is a leaf, and no view. Any other value as it is."""
    if type(value) is not FakeTensor:
        return value
    with undisturbed(), mode.shape_env.suppress_guards():
        tensor = laid_out(mode, (value.shape, value.stride(), value.dtype, value.device))
        if type(offset := value.storage_offset()) is not int or offset:
            with mode:
                tensor = value.detach()
    return tensor


def forget_fake_results(mode: Any) -> None:
    mode.shape_env.fake_tensor_cache.clear()


def is_random(op: Any) -> bool:
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


def keeping_draws() -> contextlib.AbstractContextManager[Any]:
    """AOTAutograd deletes a draw whose result is unused, which changes all later ones."""

    def is_kept(is_impure: Any, node: Node, *args: Any, **kwargs: Any) -> bool:
        return is_random(node.target) or is_impure(node, *args, **kwargs)

    return wrapped(Node, "is_impure", is_kept)


def traced(
    graph: Graph,
    fakes: Sequence[Any],
    mode: Any,
    decompositions: Mapping[Any, Callable[..., Any]],
    is_inference_mode: bool,
) -> GraphModule | None:
    """The functional ATen graph; None if it needs AOTAutograd's wrappers around it to run."""
    module = GraphModule(torch.nn.Module(), copy.deepcopy(graph))
    found: list[GraphModule] = []

    def keep(graph: GraphModule, _inputs: Any) -> Any:
        if not (written_positions() or aot_metadata().tokens):
            found.append(graph)
        raise _Traced

    with (
        process.tracing(),
        undisturbed(),
        torch.inference_mode(is_inference_mode),
        torch.no_grad(),
        tracing(TracingContext(mode)),
        keeping_draws(),
        contextlib.suppress(_Traced),
    ):
        aot_autograd(fw_compiler=keep, decompositions=decompositions)(module, list(fakes))
    return found[0] if found else None


def traced_above_autograd(graph: Graph, values: Sequence[Any], mode: Any) -> GraphModule:
    """The calls as ATen's operators, as export gives them: whole, and with their writes."""
    return _made(graph, values, mode, pre_dispatch=True)


def traced_with_writes(
    graph: Graph, fakes: Sequence[Any], mode: Any, decompositions: Any, is_inference_mode: bool
) -> GraphModule:
    """As `traced`, but not functional."""
    with undisturbed(), torch.inference_mode(is_inference_mode), torch.no_grad(), outside_compile():
        return _made(graph, fakes, mode, decomposition_table=decompositions)


def _made(graph: Graph, values: Sequence[Any], mode: Any, **options: Any) -> GraphModule:
    def run(*args: Any) -> Any:
        with preserve_node_meta():
            return Interpreter(torch.nn.Module(), graph=graph).run(*args)

    fakes = [unshared(value, mode) for value in values]
    with process.tracing(), mode, enable_python_dispatcher():
        return make_fx(run, **options)(*fakes)


class _Traced(BaseException):
    """Ends AOTAutograd's work early. It counts and logs any ordinary exception as a failure."""

"""What a model's Python asks during a trace. The answers are fixed in the graph, with no guard."""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode

from rewrite.compat.dispatch import AUTOCAST_KEYS, TorchDispatchMode
from rewrite.compat.fakes import storage_of, undisturbed
from rewrite.compat.modules import call_with_hooks
from rewrite.compat.operators import HigherOrderOperator
from rewrite.compat.process import watching
from rewrite.compat.tracers.tracing import READS_A_NUMBER, node_of
from rewrite.engine.graph.autocast import Autocast
from rewrite.engine.graph.fakes import Fakes
from rewrite.frontends import decompositions
from rewrite.frontends.export.capture import layouts
from rewrite.frontends.export.capture.losses import Watcher
from rewrite.frontends.export.capture.state import ANY_NAME, Snapshot, is_fake, is_library
from rewrite.frontends.subgraphs import all_nodes
from rewrite.values import mapped, tensors_in

_ANY: Any = Tensor
_QUESTIONS = {
    **dict.fromkeys([Tensor.is_contiguous, Tensor.stride, Tensor.storage_offset], "layout"),
    **dict.fromkeys([Tensor.dim, Tensor.size, Tensor.__len__, Tensor.__iter__], "shape"),
    **dict.fromkeys([_ANY.shape.__get__, _ANY.ndim.__get__], "shape"),
    **dict.fromkeys([_ANY.requires_grad.__get__, _ANY.grad_fn.__get__], "gradient"),
    **dict.fromkeys([_ANY.dtype.__get__, Tensor.element_size], "dtype"),
}
_SETTINGS = {
    "grad mode": ("is_grad_enabled", "is_inference_mode_enabled"),
    "autocast": ("is_autocast_enabled", "is_autocast_cpu_enabled", "get_autocast_dtype"),
}
_SQUEEZES = (Tensor.squeeze, Tensor.squeeze_, torch.squeeze)
_NOT_IN_PLACE = ("__index__", "__int__", "__invert__", "__iter__")
_COMPILERS = ("torch._higher_order_ops.", "torch._dynamo.convert_frame", "torch.nn.attention.flex")
_DTYPE_READ = "dtype_read"
_GETATTR = nn.Module.__getattr__.__code__


class StateError(Exception):
    """The model is about to change something that no graph holds, or that cannot be put back."""


def is_model_code(frame: FrameType) -> bool:
    return not is_library(frame.f_globals.get("__name__", "__main__"))


class _Numbers(TorchDispatchMode):
    """Sees whether a call takes a tensor for a plain number, as `if x` and `y[:x]` do."""

    is_seen = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.is_seen |= op in READS_A_NUMBER and not is_fake(result)
        return result


class Reads(TorchFunctionMode):
    """Follows one call of a model. Inputs are known by their positions among the leaves."""

    def __init__(self, inputs: Sequence[Any], snapshot: Snapshot) -> None:
        super().__init__()
        self.names = snapshot.strings()
        """Every name and string in the code that ran, and so the attributes that it may read."""
        self.modules: dict[int, nn.Module] = {}
        self.settings: set[str] = set()
        self.asked: dict[str, set[int]] = defaultdict(set)
        """For each question about a tensor, the inputs that the answer comes from."""
        self.compared: set[tuple[int, int]] = set()
        """The inputs that were tested with `is`."""
        self.squeezed: list[Any] = []
        """The dynamic sizes on which a rank that was read depends."""
        self.captured: dict[int, Tensor] = {}
        """The real tensors that were read. Export stores them detached."""
        self.valued: dict[int, Tensor] = {}
        """Those of them whose values went into Python."""
        self.asks_for_gradients = False
        """Whether it asks of any tensor if it has one. That may depend on a weight's flag."""
        self.watcher = Watcher()
        # The tensors whose values the tracer knows, and the real ones that each is computed from.
        self._known: dict[int, tuple[Tensor, list[Tensor]]] = {}
        self._snapshot, self._typed = snapshot, set[Node]()
        self._inputs = {id(x): at for at, x in enumerate(inputs) if isinstance(x, Tensor)}
        self._origins = {id(inputs[at]): (inputs[at], {at}) for at in self._inputs.values()}
        self._sizes: list[Any] = []  # as origins, they have the numbers below zero
        self._skipped: FrameType | None = None
        self._tests: dict[CodeType, list[tuple[str, str]]] = {}

    def origins(self, tensors: Sequence[Any]) -> set[int]:
        known = (self._origins.get(id(tensor)) for tensor in tensors)
        return set().union(*(entry[1] for entry in known if entry))

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with self, watching(self._profile):
            yield

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if func == _ANY.data.__set__ and storage_of(args[0]) != storage_of(args[1]):
            raise StateError("assigns a tensor's `.data`, which a graph cannot do; use `copy_`")
        sys.setprofile(None)  # nearly all of a trace's time is spent in this call
        try:
            for tensor in map(torch.func.debug_unwrap, _written(func, args, kwargs or {})):
                if type(tensor) in (Tensor, nn.Parameter):
                    self._snapshot.add_tensor(tensor)
            result = self._call(func, args, kwargs or {})
            self._see(func, args, kwargs, result)
            return result
        finally:
            sys.setprofile(self._profile)

    def _call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a call, and note the real tensors whose values it puts into the trace."""
        operands = tensors_in(mapped((args, kwargs), _bounds))
        known = [x for x in operands if id(x) in self._known or not is_fake(x)]
        sources = [source for x in known for source in self._known.get(id(x), (x, [x]))[1]]
        self.captured.update((id(x), x) for x in sources)
        may_read = any(x.numel() == 1 for x in known) and not isinstance(func, HigherOrderOperator)
        numbers = _Numbers()
        with numbers if may_read else contextlib.nullcontext():
            result = layouts.call(func, args, kwargs)
        if numbers.is_seen or func is Tensor.tolist:
            self.valued.update((id(x), x) for x in sources)
        for tensor in tensors_in(result) if known else ():
            if not is_fake(tensor) or getattr(tensor, "constant", None) is not None:
                self._known[id(tensor)] = tensor, sources
        return result

    def _see(self, func: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        given = tensors_in((args, kwargs))
        origins = self.origins(given)
        if question := _QUESTIONS.get(func):
            if _is_asked_by_model():
                self._note(question, given[0], origins)
            return
        self.watcher.see(func, (args, kwargs), result, origins)
        if func in _SQUEEZES:
            for size in layouts.squeezed_sizes(*args, **(kwargs or {})):
                self._sizes.append(size)
                origins.add(-len(self._sizes))
        for tensor in given[:1] if func is Tensor.__setitem__ else tensors_in(result):
            self._origins[id(tensor)] = tensor, origins

    def _note(self, question: str, tensor: Tensor, origins: set[int]) -> None:
        if question == "shape":
            self.squeezed += [self._sizes[~at] for at in origins if at < 0]
        elif question != "dtype" or tensor.is_floating_point():
            self.asked[question] |= {at for at in origins if at >= 0}
            self.asks_for_gradients |= question == "gradient"
            if question == "gradient" and id(tensor) in self._origins:
                self.settings.add("grad mode")
            elif question == "dtype" and (node := node_of(tensor)) and node.op == "call_function":
                node.meta[_DTYPE_READ] = True
                self._typed.add(node)

    def follow_dtypes(self, module: GraphModule) -> None:
        """Note whether autocast would change a dtype that was read. `module` is the trace's."""
        found = [node for node in all_nodes(module) if node.meta.pop(_DTYPE_READ, False)]
        outermost = [node for node in found if node.graph is module.graph]
        if len(found) != len(outermost) or len(found) < len(self._typed):
            self.settings.add("autocast")
        elif found:
            with undisturbed():
                autocast = Autocast(module.graph, Fakes(module), (), is_on=True)
                autocast.remember()
            is_lowered = any(map(torch.is_autocast_enabled, AUTOCAST_KEYS))
            if is_lowered or any(map(autocast.may_change, found)):
                self.settings.add("autocast")

    def _profile(self, frame: FrameType, event: str, called: Any) -> None:
        code = frame.f_code
        if self._skipped is not None:  # Dynamo reads the bodies of a `cond`, and does not run them
            if frame is self._skipped and event == "return":
                self._skipped = None
            return
        if event == "call" and str(frame.f_globals.get("__name__")).startswith(_COMPILERS):
            self._skipped = frame
            self.names.add(ANY_NAME)
        elif event == "call" and any(code is getattr(f, "__code__", None) for f in gc.callbacks):
            self._skipped = frame  # the collector has called it, and not the model
        elif event == "c_call" and getattr(called, "__name__", "").startswith(("is", "get")):
            # The decompositions ask for the model.
            if is_model_code(frame) or frame.f_globals is vars(decompositions):
                name = called.__name__
                self.settings.update(key for key, names in _SETTINGS.items() if name in names)
        elif called is next and event == "c_call" and is_model_code(frame):
            for name in self._snapshot.iterators() & {*code.co_names, *code.co_freevars}:
                raise StateError(f"keeps state in the iterator `{name}`")
        elif event == "c_call" and type(getattr(called, "__self__", None)) is torch.Generator:
            if called.__name__ in ("seed", "manual_seed", "set_state"):
                raise StateError("sets the random state, which a graph cannot do")
        elif event == "call":
            if code not in self._tests:
                self._meet(frame)
            if code is _GETATTR:
                self.names.add(frame.f_locals["name"])
            elif code is call_with_hooks.__code__:
                self.modules[id(vars(frame.f_locals["self"]))] = frame.f_locals["self"]
            self.watcher.see_call(frame)
        for pair in self._tests.get(code, ()):
            first, second = (self._inputs.get(id(frame.f_locals.get(name))) for name in pair)
            if first is not None and second is not None and first != second:
                self.compared.add((first, second))

    def _meet(self, frame: FrameType) -> None:
        code, is_own = frame.f_code, is_model_code(frame)
        self._tests[code] = _identity_tests(code) if is_own else []
        if is_own or str(frame.f_globals.get("__name__")).startswith("torch.nn.modules."):
            self.names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
            self.names.add(code.co_name)
        if is_own:
            self._snapshot.add_globals(frame.f_globals, {*code.co_names, code.co_name})


def _bounds(value: Any) -> Any:
    return (value.start, value.stop, value.step) if type(value) is slice else value


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    name = getattr(func, "__name__", "").partition(".")[0]
    is_assignment = name.startswith(("__i", "__setitem__")) and name not in _NOT_IN_PLACE
    is_in_place = is_assignment or name.rstrip("_") == name[:-1]
    return tensors_in([args[:1] if is_in_place else (), kwargs.get("out")])


def _is_asked_by_model() -> bool:
    frame = sys._getframe(3)
    while frame.f_back and frame.f_globals.get("__name__") in ("torch.overrides", "torch._tensor"):
        frame = frame.f_back
    return is_model_code(frame)


@functools.lru_cache(4096)
def _identity_tests(code: CodeType) -> list[tuple[str, str]]:
    """The pairs of local variables in `a is b`, which no tensor can intercept."""
    steps: list[Any] = []
    for step in dis.get_instructions(code):
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            steps += step.argval if isinstance(step.argval, tuple) else [step.argval]
        elif step.opname not in ("SWAP", "COPY"):  # as in `q is k is v`
            steps.append(step.opname == "IS_OP")
    names = [
        {name for name in steps[max(at - 2, 0) : at] if isinstance(name, str)}
        for at, step in enumerate(steps)
        if step is True and isinstance(steps[at - 1], str)
    ]
    return list(itertools.combinations(sorted(set().union(*names)), 2))

"""Run a random program before and after rewriting, and compare all that can be seen of it."""

import copy
import functools
import os
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import rewrite
from rewrite.engine.driver import rewrite_graph
from rewrite.engine.graph.facts import Context
from rewrite.strict import InternalError
from tests.acceptance.check import sharing
from tests.engine.opinfo import leaves
from tests.engine.programs import USER_RULES, WRITES


class Invalid(Exception):
    """The program fails in eager mode, or PyTorch cannot trace it."""


class Unstable(Invalid):
    """The results differ, but by no more than other rounding moves the original's."""


class PyTorchFails(Invalid):
    """It fails or is wrong under `aot_eager` too, and `accelerate` has rightly fallen back."""


@functools.cache
def rules():
    return rewrite.parse(USER_RULES) + rewrite.builtin()


def check(program):
    """Returns the reports, one for each graph."""
    return (check_accelerated if program.tracer == "accelerate" else check_traced)(program)


def observe(module, calls, weights=()):
    """After all the calls, by name: their inputs and outputs, the random state, and `weights`."""
    seen = dict(weights)
    torch.default_generator.manual_seed(5)
    for number, inputs in enumerate(calls):
        outputs = leaves(module(*inputs))
        for kind, values in (("input", inputs), ("output", outputs)):
            seen |= {f"{kind} {at} of call {number}": value for at, value in enumerate(values)}
        seen[f"random state after call {number}"] = torch.get_rng_state()
    return seen


def check_accelerated(program):
    """The peer is eager mode."""

    def run(prepare=lambda module: module, dtype=None):
        module = program.module(dtype)
        later = program.later if program.dynamic else program.batch
        first = program.inputs(program.batch, dtype, traced=True)
        calls = [first, program.inputs(later, dtype, grown=grown)][:count]
        for at, x in (pair for inputs in calls for pair in enumerate(inputs)):
            if torch.is_tensor(x):
                axes = program.axes if program.dynamic or at >= 4 else 0
                torch._dynamo.mark_static(x, list(range(axes, x.dim())))
        weights = module.state_dict(keep_vars=True)
        return observe(prepare(module), calls, weights)

    def accelerated(module):
        return rewrite.accelerate(module, rules() if program.user_rules else None, program.freeze)

    def by_pytorch(module):
        torch.compiler.reset()
        return torch.compile(module, backend="aot_eager", dynamic=True)

    with torch.no_grad(), rewrite.tracing("all"):
        # Not every operator takes other sizes.
        for count, grown in ((2, program.grown), (2, False), (1, False)):  # noqa: B007
            if want := _unless_it_fails(run):
                break
        else:
            raise Invalid
        peer = functools.cache(lambda: _unless_it_fails(run, by_pytorch))
        rewrite.compile_reports(clear=True)
        try:
            got, fell_back = run(accelerated), None
        except InternalError as error:
            if peer() and _unless_it_fails(lambda: compare(peer(), want, run, peer) or True):
                raise
            with mock.patch.dict(os.environ, REWRITE_STRICT=""):
                got, fell_back = run(accelerated), str(error)
        finally:
            reports = rewrite.compile_reports(clear=True)
            torch.compiler.reset()
        compare(got, want, run, peer)  # PyTorch's decompositions have strides of their own
    if fell_back:
        raise PyTorchFails(fell_back)
    return reports


def _unless_it_fails(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception:
        return None


def trace(program):
    """The traced program, and a copy with weights of its own."""
    example = program.inputs(program.batch, traced=True)
    if program.tracer in ("aten", "pre_dispatch"):
        options = dict(tracing_mode="fake", _allow_non_fake_inputs=True)
        early = program.tracer == "pre_dispatch"
        traced = make_fx(program.module(), pre_dispatch=early, **options)(*example)
        return traced, copy.deepcopy(traced)
    shapes = [{0: torch.export.Dim("batch", min=1)}] * 4 + [None] * len(example[4:])
    traced = torch.export.export(
        program.module(), example, dynamic_shapes=shapes if program.dynamic else None
    )
    traced = traced.run_decompositions() if program.tracer == "core" else traced
    return traced, copy.deepcopy(traced.module())


def check_traced(program):
    """The peer is the traced program, as tracing has quirks of its own."""
    batches = [program.batch, 1, 5] if program.dynamic else [program.batch]

    def seen(module, dtype=None):
        return observe(module, [program.inputs(batch, dtype) for batch in batches])

    def eager(prepare=lambda module: module, dtype=None):
        return seen(prepare(program.module(dtype)), dtype)

    with torch.no_grad():
        try:
            traced, original = trace(program)
            want = seen(original)
        except Exception as error:
            raise Invalid from error
        if isinstance(traced, torch.fx.GraphModule):
            module = traced
            report = rewrite_graph(module, list(rules()), Context(freeze=program.freeze))
        else:
            result = rewrite.optimize(traced, rules=rules(), freeze=program.freeze)
            module, report = result.module, result.report
        module.graph.lint()
        got, state = seen(module), module.state_dict()
        compare(got, want, eager)
        kept = {name: weight for name, weight in original.state_dict().items() if name in state}
        compare({name: state[name] for name in kept}, kept, lambda *_, **__: kept)
    if program.dtype == torch.float64 and not (program.freeze or WRITES.search(program.text)):
        assert_same_gradients(module, original, program)
    return [report]


def compare(got, want, eager, other_strides=lambda: None):
    """`eager(prepare, dtype)` runs the original again, as `prepare` returns it, in that dtype."""
    assert got.keys() == want.keys(), "the number of outputs"
    exact = functools.cache(lambda: _unless_it_fails(eager, dtype=torch.float64) or want)
    noisy = functools.cache(lambda: [_with_noise(eager, seed) for seed in range(8)])
    is_unstable = False
    for name, wanted in want.items():
        if not torch.is_tensor(wanted):
            assert type(got[name]) is type(wanted), f"type of {name}"
        if _is_same(got[name], wanted):
            continue
        try:
            assert_alike(got[name], wanted, exact().get(name, wanted), name)
        except AssertionError:
            if not _is_within(got[name], wanted, [run.get(name) for run in noisy()]):
                raise
            is_unstable = True
    if is_unstable:
        raise Unstable
    names = [name for name, x in want.items() if torch.is_tensor(x) and x.layout is torch.strided]
    ours, theirs = (sharing([seen[name] for name in names]) for seen in (got, want))
    for name, a, b in zip(names, ours, theirs, strict=True):
        assert a == b, f"{name} has the storage of {names[a]}, not of {names[b]}"
        if _strides(got[name]) != _strides(want[name]):
            other = (other_strides() or want)[name]
            assert _strides(got[name]) == _strides(other), (
                f"{name} has strides {got[name].stride()}"
            )


def _strides(x):
    return [
        stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 <= x.numel()
    ]


def _kind(x):
    return (x.shape, x.dtype, x.layout) if torch.is_tensor(x) else type(x)


def _is_same(got, want):
    if not torch.is_tensor(want):
        return repr(got) == repr(want)
    return _kind(got) == _kind(want) and torch.equal(_numbers(got), _numbers(want))


def _numbers(x):
    x = x.detach().to_dense() if torch.is_tensor(x) else torch.tensor(x, dtype=torch.float64)
    if x.is_complex():
        return torch.view_as_real(x.to(torch.complex128).resolve_conj())
    return x.double() if x.is_floating_point() else x.long()


def assert_alike(got, want, truth, label):
    assert _kind(got) == _kind(want), f"{label} is {_kind(got)}, not {_kind(want)}"
    dtype = want.dtype if torch.is_tensor(want) else torch.float64 if type(want) is float else None
    assert dtype and (dtype.is_floating_point or dtype.is_complex), f"values of {label}"
    eps = torch.finfo(dtype).eps
    got, want, truth = map(_numbers, (got, want, truth))
    truth = truth if truth.shape == want.shape else want
    finite = want.isfinite()
    assert got.isfinite()[finite].all(), f"{label} is no longer finite"
    # A fused kernel may avoid an overflow, which the run in float64 avoids too.
    lost = ~finite & ~truth.isfinite()
    assert torch.equal(got.isnan()[lost], want.isnan()[lost]), f"NaNs of {label}"
    if finite.any():
        own_error = (want - truth)[finite].nan_to_num(0, 0, 0).abs().max()
        scale = want[finite].abs().max().clamp(min=1)
        units = 8 if eps > 1e-4 else 1e3 if eps > 1e-10 else 1e6
        error = (got - want)[finite].abs().max()
        assert error <= 4 * own_error + units * eps * scale, f"{label} is off by {error:.3g}"


class _Noise(TorchDispatchMode):
    """Rounds each computed float another way, so that one sees what a program makes of that."""

    def __init__(self, seed):
        super().__init__()
        self.draw = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = [x for x in leaves([args, kwargs]) if torch.is_tensor(x) and x.is_floating_point()]
        is_exact = not given or op.is_view or op._opname in _EXACT
        for x in () if is_exact else filter(torch.is_tensor, leaves(result)):
            if x.is_floating_point() and x.layout is torch.strided and 0 not in x.stride():
                steps = torch.randint(-1, 2, x.shape, generator=self.draw, dtype=x.dtype)
                x.mul_(1 + steps * torch.finfo(x.dtype).eps)
        return result


_EXACT = {"clone", "copy_", "cat", "stack", "repeat", "_unsafe_view", "fill_", "set_"}
_EXACT |= {"ones_like", "full_like", "new_ones", "new_full"}


def _with_noise(eager, seed):
    def call(module, *inputs):
        with _Noise(seed):
            return module(*inputs)

    return _unless_it_fails(eager, lambda module: functools.partial(call, module)) or {}


def _is_within(got, want, others):
    """Whether `got` is about as near as `others`: a jump, a tie or a singular matrix moves them."""
    others = [other for other in others if other is not None]
    if any(_kind(other) != _kind(want) for other in others):
        return True
    if _kind(got) != _kind(want):
        return False
    return _distance(got, want) <= 4 * max((_distance(x, want) for x in others), default=0)


def _distance(a, b):
    a, b = _numbers(a).double(), _numbers(b).double()
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0).max()


def assert_same_gradients(module, original, program):
    def gradients(version):
        inputs = program.inputs(program.batch)
        sources = [x.requires_grad_() for x in inputs[:3]]
        seen = observe(version, [inputs])
        outputs = [
            y for name, y in seen.items() if name.startswith("output") and torch.is_tensor(y)
        ]
        outputs = [y for y in outputs if y.requires_grad]
        if not outputs or not all(y.isfinite().all() for y in outputs):
            return ()
        loss = sum(y.sin().sum() for y in outputs)
        return torch.autograd.grad(loss, sources, materialize_grads=True)

    # Not every operator has a gradient.
    if wanted := _unless_it_fails(gradients, original):
        for want, got in zip(wanted, gradients(module), strict=True):
            if want.isfinite().all():
                torch.testing.assert_close(got, want, rtol=1e-7, atol=1e-7)

"""Run a random program before and after rewriting, and compare all that can be seen of it."""

import copy
import functools

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import rewrite
from rewrite.engine.driver import rewrite_graph
from rewrite.engine.graph.facts import Context
from tests.acceptance.check import sharing
from tests.engine.programs import USER_RULES, WRITES


class Invalid(Exception):
    """The program fails in eager mode, or PyTorch cannot trace it."""


@functools.cache
def rules():
    return rewrite.parse(USER_RULES) + rewrite.builtin()


def trace(program):
    """The traced program, twice, each with weights of its own."""
    example = program.inputs(program.batch, traced=True)
    if program.tracer in ("aten", "pre_dispatch"):
        options = dict(tracing_mode="fake", _allow_non_fake_inputs=True)
        early = program.tracer == "pre_dispatch"
        traced = make_fx(program.module(), pre_dispatch=early, **options)(*example)
        return traced, copy.deepcopy(traced)
    shapes = [{0: torch.export.Dim("batch", min=1)}] * 4 if program.dynamic else None
    traced = torch.export.export(program.module(), example, dynamic_shapes=shapes)
    traced = traced.run_decompositions() if program.tracer == "core" else traced
    return traced, copy.deepcopy(traced.module())


def observe(module, inputs):
    torch.manual_seed(5)
    outputs = list(module(*inputs))
    return [*inputs, *outputs]


def check(program):
    """Returns the report. The peer is the traced program, as tracing has quirks of its own."""
    batches = [program.batch, 1, 5] if program.dynamic else [program.batch]
    with torch.no_grad():
        try:
            exact = program.module(torch.float64)
            truths = [observe(exact, program.inputs(b, torch.float64)) for b in batches]
            traced, original = trace(program)
            wanted = [observe(original, program.inputs(batch)) for batch in batches]
        except Exception as error:
            raise Invalid from error
        if isinstance(traced, torch.fx.GraphModule):
            module = traced
            report = rewrite_graph(module, list(rules()), Context(freeze=program.freeze))
        else:
            result = rewrite.optimize(traced, rules=rules(), freeze=program.freeze)
            module, report = result.module, result.report
        module.graph.lint()
        for batch, want, truth in zip(batches, wanted, truths, strict=True):
            got = observe(module, program.inputs(batch))
            assert sharing(got) == sharing(want), "aliasing"
            for at, values in enumerate(zip(got, want, truth, strict=True)):
                assert_alike(*values, f"value {at} at batch {batch}")
        state = module.state_dict()
        for name, want in original.state_dict().items():
            assert name not in state or torch.equal(state[name], want), name
    if program.dtype == torch.float64 and not (program.freeze or WRITES.search(program.text)):
        assert_same_gradients(module, original, program)
    return report


def assert_alike(got, want, truth, label):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), label
    if not got.numel():
        return
    strides = zip(want.shape, got.stride(), want.stride(), strict=True)
    assert all(size == 1 or a == b for size, a, b in strides), f"strides of {label}"
    if not got.is_floating_point():
        assert torch.equal(got, want), label
        return
    eps = torch.finfo(got.dtype).eps
    got, want, truth = got.double(), want.double(), truth.double()
    finite = want.isfinite()
    assert got.isfinite()[finite].all(), f"{label} is no longer finite"
    # A fused kernel may avoid an overflow, which the run in float64 avoids too.
    lost = ~finite & ~truth.isfinite()
    assert torch.equal(got.isnan()[lost], want.isnan()[lost]), f"NaNs of {label}"
    if finite.any():
        own_error = (want - truth)[finite].nan_to_num(0, 0, 0).abs().max()
        scale = want[finite].abs().max().clamp(min=1)
        units = 8 if eps > 1e-4 else 1e3 if eps > 1e-10 else 1e6
        assert (got - want)[finite].abs().max() <= 4 * own_error + units * eps * scale, label


def assert_same_gradients(module, original, program):
    found = []
    for version in (original, module):
        inputs = program.inputs(program.batch)
        leaves = [x.requires_grad_() for x in inputs[:3]]
        outputs = [y for y in observe(version, inputs)[4:] if y.requires_grad]
        if not outputs or not all(y.isfinite().all() for y in outputs):
            return
        loss = sum(y.sin().sum() for y in outputs)
        found.append(torch.autograd.grad(loss, leaves, materialize_grads=True))
    for want, got in zip(*found, strict=True):
        if want.isfinite().all():
            torch.testing.assert_close(got, want, rtol=1e-7, atol=1e-7)

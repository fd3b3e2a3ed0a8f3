"""A call in a pattern matches the operator's decomposition, in every form of graph."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.testing import assert_close

import rewrite

IMAGE, ROWS = randn(2, 4, 6, 6), randn(2, 3, 8)
LABELS = torch.tensor([1, 0, 3, 3, 7])
# Each pattern is also the replacement, doubled, so the values of its variables are put to the test.
CALLS = {
    "linear(x, w, b)": (F.linear, ROWS, randn(5, 8), randn(5)),
    "linear(x, w)": (F.linear, ROWS, randn(8, 8)),
    "conv2d(x, w, b, p, q, r, n)": (
        lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), 1, 2),
        *(IMAGE, randn(6, 2, 3, 3), randn(6)),
    ),
    "conv_transpose2d(x, w, None, p)": (
        lambda x, w: F.conv_transpose2d(x, w, None, 2),
        IMAGE,
        randn(4, 2, 2, 2),
    ),
    "rms_norm(x, p, w, s)": (lambda x, w: F.rms_norm(x, [8], w, 1e-3), ROWS, randn(8)),
    "layer_norm(x, p, w, b, s, _)": (
        lambda x, w, b: F.layer_norm(x, [3, 8], w, b, 0.25),
        ROWS,
        randn(3, 8),
        randn(3, 8),
    ),
    "group_norm(x, n, w, b, s, _)": (
        lambda x, w, b: F.group_norm(x, 2, w, b),
        IMAGE,
        randn(4),
        randn(4),
    ),
    "cross_entropy_loss(x, w, None, n, m)": (
        lambda x, t: F.cross_entropy(x, t, reduction="sum", ignore_index=3),
        *(randn(5, 8), LABELS),
    ),
    "pad(x, p)": (lambda x: F.pad(x, [1, 2]), ROWS),
    'pad(x, [1, 2], "reflect")': (lambda x: F.pad(x, [1, 2], "reflect"), ROWS),
    "softplus(x, s)": (lambda x: F.softplus(x, 2.0), ROWS),
    "hardswish(x)": (F.hardswish, ROWS),
    "log_softmax(x, n)": (lambda x: x.log_softmax(1), ROWS),
    "chunk(x, n, m)[1]": (lambda x: x.chunk(2, -1)[1], ROWS),
    "stack([x, w], n)": (lambda x, w: torch.stack([x, w], 1), ROWS, ROWS + 1),
    "transpose(x, 0, 1)": (lambda x: x.transpose(0, 1), ROWS),
    "max_pool2d(x, p, q)": (lambda x: F.max_pool2d(x, 3, 2), IMAGE),
    "mse_loss(x, w, n)": (F.mse_loss, ROWS, ROWS.flip(0)),
}


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args).sin()


def doubling(call, numerics="exact"):
    return rewrite.parse(f"""
@numerics({numerics})
rule doubled(x: Tensor, w: Tensor = None, b: Tensor = None):
    given p: Ints = None, q: Ints = None, r: Ints = None, n: Int = None, m: Int = None
    given s: Scalar = None
    match: return sin({call})
    replace: return cos({call.replace(", _", ", False")} * 2)
""")


def core(model, args, rules):
    program = torch.export.export(model, args).run_decompositions()
    return rewrite.optimize(program, rules=rules).module(*args)


def backend(model, args, rules, **options):
    torch.compiler.reset()
    return torch.compile(model, backend="rewrite", options={"rules": rules}, **options)(*args)


def before_inductor(model, args, rules):
    """Inductor's graph, without the minutes that its code generator takes."""
    from torch._dynamo.backends.common import aot_autograd

    from rewrite.compat.tracers.inductor import select_decomp_table

    def compiler(graph, _):
        rewrite.apply(graph, rules)
        return graph

    torch.compiler.reset()
    lowering = aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table())
    return torch.compile(model, backend=lowering)(*args)


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize("form", [core, backend, before_inductor])
@pytest.mark.parametrize("call", CALLS)
@torch.no_grad()
def test_a_call_matches_its_decomposition(call, form):
    function, *args = CALLS[call]
    got = form(Program(function), tuple(args), doubling(call))
    assert_close(got, (function(*args) * 2).cos(), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_sizes_may_be_dynamic_and_autocast_may_be_on():
    function, *args = CALLS["linear(x, w, b)"]
    rules = doubling("linear(x, w, b)", "rounding")
    got = backend(Program(function), args, rules, dynamic=True)
    assert_close(got, (function(*args) * 2).cos())
    with torch.autocast("cpu"):
        assert_close(backend(Program(function), args, rules), (function(*args) * 2).cos())


@pytest.mark.parametrize(
    ("call", "function"),
    [
        ("pad(x, p)", lambda x: F.pad(x, [1, 2], value=1.0)),
        ("rms_norm(x, [8], None, 0.5)", lambda x: F.rms_norm(x, [8], None, 0.25)),
        ("rms_norm(x, [8], None, s)", lambda x: F.rms_norm(x, [3, 8], None, 0.25)),
    ],
)
@torch.no_grad()
def test_other_arguments_do_not_match(call, function):
    assert_close(backend(Program(function), (ROWS,), doubling(call)), function(ROWS).sin())


@torch.no_grad()
def test_where_a_node_says_it_comes_from_is_not_trusted():
    program = torch.export.export(Program(F.hardswish), (ROWS,)).run_decompositions()
    (division,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.div.Tensor)
    division.update_arg(1, 5)
    assert not rewrite.optimize(program, rules=doubling("hardswish(x)")).report.counts


@torch.no_grad()
def test_several_results_may_each_be_decomposed():
    rules = rewrite.parse("""
rule both(x: T[*B, K], v: T[N, K], w: T[N, K]):
    match: return linear(x, v), linear(x, w)
    replace:
        a, b = chunk(x @ cat([v, w]).mT, 2, -1)
        return a, b
""")
    model = Program(lambda x, v, w: F.linear(x, v) / F.linear(x, w).exp())
    args = ROWS, randn(5, 8) / 4, randn(5, 8) / 4
    assert_close(backend(model, args, rules), model(*args), atol=1e-4, rtol=1e-4)
    assert rewrite.compile_reports()[-1].counts == {"both": 1}

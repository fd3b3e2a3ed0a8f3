import copy

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import rewrite
from tests.acceptance.cases import Plain
from tests.acceptance.check import compare


def rule(match, replace, params="x: T[...]", more="", name="mine", numerics="rounding"):
    return rewrite.parse(
        f"@numerics({numerics})\nrule {name}({params}):\n    match: return {match}\n"
        f"    {more}\n    replace: return {replace}"
    )


def optimized(model, *inputs, tolerance=1e-4, **options):
    """Rewrite a function or a module, and hold it to the original on the same inputs."""
    model = model if isinstance(model, torch.nn.Module) else Plain(model)
    original = copy.deepcopy(model)
    result = rewrite.optimize(model, copy.deepcopy(inputs), **options)
    with torch.no_grad():
        assert compare(original, result.module, inputs, tolerance) == []
    return result


def traced(function, *inputs):
    return make_fx(function, tracing_mode="fake")(*inputs)


def calls(module):
    return [node.target._opname for node in module.graph.nodes if hasattr(node.target, "_opname")]


def refusals(report):
    return {refusal.check for refusal in report.declined}


def attention(q, k, v):
    return (q @ k.mT / 2).softmax(-1) @ v

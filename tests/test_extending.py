"""An operator takes two new files, and a function, a lint check or an equivalence one."""

import shutil
from pathlib import Path

import pytest

import rewrite
from tests.kernels.processes import python

RECORD = """
from typing import NamedTuple
from torch import Tensor
from rewrite.replacements.operators.record import Operator

class Softsign(NamedTuple):
    x: Tensor

OPERATOR = Operator(
    name="softsign",
    call=Softsign,
    reference=lambda call: (call.x / (1 + call.x.abs())).contiguous(),
    shape=lambda call: call.x.shape,
    sample=lambda t, b, n: Softsign(t(b, n)),
)
"""
LIBRARY_PATH = """
import torch.nn.functional as F

def prepare(call):
    return lambda x: F.softsign(x).contiguous()
"""
USE_OPERATOR = """
import rewrite, torch

def softsign(x):
    return x / (x.abs() + 1)

rules = rewrite.parse(
    "rule softsign(x: Float[...]):\\n"
    "    match: return x / (abs(x) + 1)\\n"
    "    replace: return fused.softsign(x)"
)
x = torch.randn(3, 4)
result = rewrite.optimize(softsign, (x,), rules=rules)
assert result.report.counts == {"softsign": 1}
with rewrite.record_kernels() as calls:
    torch.testing.assert_close(result.module(x), softsign(x))
    torch.testing.assert_close(torch.ops.rewrite.softsign(x), softsign(x))
assert [(call.operator, call.backend) for call in calls] == [("softsign", "library")] * 2
assert torch.autograd.gradcheck(torch.ops.rewrite.softsign, x.double().requires_grad_())
"""
FUNCTION = """
from rewrite.compiler.builtins.record import define
from rewrite.compiler.terms import Kind

@define("tiles", (Kind.NUMBER,), Kind.NUMBER)
def tiles(size: int) -> int:
    return (size + 15) // 16

define("four", (), Kind.NUMBER)(lambda: 4)
"""
USE_FUNCTION = """
import rewrite, torch

rules = rewrite.parse(
    "rule mine(x: T[N]):\\n"
    "    match: return -(-x)\\n"
    "    require tiles(N) == four()\\n"
    "    replace: return x * 1"
)
for size, fires in (5, 0), (50, 1):
    result = rewrite.optimize(lambda x: torch.neg(-x), (torch.randn(size),), rules=rules)
    assert len(result.report.applied) == fires
"""
CHECK = """
from rewrite.compiler.terms import Rule
from rewrite.diagnostics import Diagnostic
from rewrite.tools.lint.codes import check

@check(Rule, "upper-case")
def upper_case(rule):
    if not rule.name.islower():
        yield Diagnostic("upper-case", "name a rule in lower case", rule.span, severity="warning")
"""
USE_CHECK = """
from typer.testing import CliRunner
from rewrite.cli import app

for name, is_found in ("Mine", True), ("mine", False):
    path = f"{sys.argv[1]}/a.rules"
    with open(path, "w") as file:
        file.write(f"rule {name}(x):\\n    match: return abs(abs(x))\\n    replace: return abs(x)")
    assert ("[upper-case]" in CliRunner().invoke(app, ["lint", path]).output) == is_found
"""
EQUIVALENCE = """
import torch
from rewrite.engine.match.equivalents.provider import Equivalent, Provider

aten = torch.ops.aten

class Logarithms(Provider):
    def state(self, value, call):
        if call and call.op is aten.log1p.default:
            return self.automaton.of_operators((aten.log.default,))

    def of(self, value, request):
        call = self.facts.calls.of(value)
        if call and call.op is aten.log1p.default:
            more = self.virtual.call(aten.add.Tensor, call.args["self"], 1)
            yield Equivalent(self.virtual.call(aten.log.default, more), [value])
"""
USE_EQUIVALENCE = """
import rewrite, torch

rules = rewrite.parse(
    "@numerics(rounding)\\n"
    "rule mine(x: T[N], y: T[N]):\\n"
    "    match: return y * log(x + 1)\\n"
    "    replace: return special_xlog1py(y, x)"
)
x, y = torch.rand(2, 5) + 1
result = rewrite.optimize(lambda x, y: y * x.log1p(), (x, y), rules=rules)
assert result.report.counts == {"mine": 1}
torch.testing.assert_close(result.module(x, y), y * x.log1p())
"""
ADDITIONS = {
    "equivalence": (USE_EQUIVALENCE, {"engine/match/equivalents": EQUIVALENCE}),
    "operator": (
        USE_OPERATOR,
        {"replacements/operators": RECORD, "replacements/backends/aten": LIBRARY_PATH},
    ),
    "function": (USE_FUNCTION, {"compiler/builtins": FUNCTION}),
    "check": (USE_CHECK, {"tools/lint/checks": CHECK}),
}


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("addition", ADDITIONS)
def test_new_files_are_all_that_it_takes(addition, tmp_path):
    use, files = ADDITIONS[addition]
    package = shutil.copytree(Path(rewrite.__file__).parent, tmp_path / "rewrite")
    for folder, text in files.items():
        (package / folder / "softsign.py").write_text(text)
    python("-c", f"import sys; sys.path.insert(0, sys.argv[1])\n{use}", tmp_path)

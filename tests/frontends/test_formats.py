"""Files that an earlier release wrote. They are never written again: a release adds its own.

`write_fixtures.py` saves the programs.
"""

import json
import re
import zipfile
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F
from torch.testing import assert_close

import rewrite
from rewrite.compiler import terms
from rewrite.compiler.builtins.record import BUILTINS, function_names
from rewrite.compiler.builtins.types import DTYPE_FAMILIES, VALUE_TYPES
from rewrite.diagnostics import Source
from rewrite.dsl import parser
from tests.patterns import test_storages

FIXTURES = Path(__file__).parent / "fixtures"
PROGRAMS = sorted(FIXTURES.glob("*.pt2"))


@cache
def loaded(path):
    extra = {"eager": ""}
    return torch.export.load(path, extra_files=extra), torch.tensor(json.loads(extra["eager"]))


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.name)
def test_a_program_saved_by_an_earlier_release_gives_its_outputs(path):
    program, expected = loaded(path)
    assert_close(program.module()(*program.example_inputs[0]), expected, atol=1e-4, rtol=1e-4)
    with zipfile.ZipFile(path) as archive:
        assert not [
            name for name in archive.namelist() if re.search(rb"\.py\b", archive.read(name))
        ]


def test_the_programs_pass_every_argument_of_every_operator():
    passed = {
        (node.target.name(), argument.name)
        for path in PROGRAMS
        for part in loaded(path)[0].graph_module.modules()
        for node in part.graph.nodes
        if getattr(node.target, "namespace", None) == "rewrite"
        for at, argument in enumerate(node.target._schema.arguments)
        if at < len(node.args) or argument.name in node.kwargs
    }
    assert passed >= {
        (schema.name, argument.name)
        for schema in torch._C._jit_get_all_schemas()
        if re.match("rewrite::[a-z]", schema.name)
        for argument in schema.arguments
    }


class Layer(nn.Linear):
    def forward(self, a, b):
        return (F.linear((a * a + b**2).sqrt(), self.weight) / 4 + self.bias).relu()


def test_a_rule_file_of_an_earlier_release_still_fires():
    model, inputs = Layer(3, 5), tuple(torch.randn(2, 4, 3))
    rules = rewrite.load(FIXTURES / "0.1.rules")
    result = rewrite.optimize(model, inputs, rules=rules, freeze=True)
    assert result.report.counts == {"length": 1, "scaled_layer": 1}
    assert_close(result.module(*inputs), model(*inputs))


class EveryRule(Layer):
    def forward(self, a, b, c, u, v, n, keep):
        total, negated = u.exp(), -n
        total.add_(v * 3)
        return (
            super().forward(a, b),
            (a**2 + b * b).sqrt(),
            (a + 1 + 2).softmax(-1),
            *(a.amin(1), a.amax(1)),
            torch.cat([a.floor(), b.floor()]),
            *(a @ b.mT, a @ c.mT),
            u.repeat(2).sin().cos(),
            (u.cumsum(0) * v - v).flip(0).tanh().flip(0),
            total,
            *(negated, negated.abs()),
            torch.rand_like(a) < 0,
            torch.where(keep, a, 0.0)[:, :2][..., 0][None].exp(),
            torch.einsum("ik,kj->ij", c, self.weight.mT).double(),
            (b.reshape(3, 2) * 0.017453293).sin(),
        )


@torch.no_grad()
def test_each_construct_of_release_0_2_keeps_its_meaning():
    model, rules = EveryRule(3, 5), rewrite.load(FIXTURES / "0.2.rules", params={"widest": 8})
    inputs = *(randn(2, 3) for _ in range(3)), randn(4), randn(4), torch.arange(3), randn(2, 3) > 0
    result = rewrite.optimize(model, inputs, rules=rules, freeze=True)
    # `length` fires as its variant, and a collective would take several ranks.
    fired = {*rules.names} - {"length", "one_all_reduce"}
    assert result.report.counts == dict.fromkeys(fired, 1) | {"length_of_powers": 2}
    assert_close(result.module(*inputs), model(*inputs), atol=1e-5, rtol=1e-5)


def test_each_construct_of_release_0_3_keeps_its_meaning():
    model, x = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(2))), randn(2, 3)
    functions = {"allowed": lambda *given: given == (3, torch.float32)}
    rules = rewrite.load(FIXTURES / "0.3.rules", functions=functions)
    result = rewrite.optimize(model, (x,), rules=rules)
    assert [done.place.module for done in result.report.applied] == ["0"]
    assert_close(result.module(x), model(x))

    def best(table, row):
        torch._assert_async(row.isfinite().all(), "not finite")
        table[1] = row
        return table.argmax(1)

    result = rewrite.optimize(best, (x.clone(), row := randn(3)), rules=rules)
    assert result.report.counts == {"drop_assert": 1, "narrow": 1}
    assert_close(result.module(x.clone(), row), best(x.clone(), row).int())


def test_the_functions_on_rows_of_release_0_3_keep_their_meaning():
    def model(x, y):
        return torch.maximum(x, y)[:2] * 2

    inputs, rules = (randn(6, 3), randn(3)), rewrite.load(FIXTURES / "0.3-rows.rules")
    result = rewrite.optimize(model, inputs, rules=rules)
    assert result.report.counts == {"slice_first": 1}
    assert_close(result.module(*inputs), model(*inputs))


@torch.no_grad()
def test_the_function_on_codes_of_release_0_3_keeps_its_meaning():
    model, x = test_storages.Layer("Q4_0"), randn(2, test_storages.K)
    result = rewrite.optimize(
        model, (x,), rules=rewrite.load(FIXTURES / "0.3-codes.rules"), freeze=True
    )
    assert result.report.counts == {"on_codes": 1}
    assert_close(result.module(x), model(x), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_the_functions_for_experts_of_release_0_3_keep_their_meaning():
    class Pair(nn.ModuleList):
        def forward(self, x):
            return torch.cat([torch.einsum("ab, b -> a", layer.weight, x) for layer in self])

    model, x = Pair(nn.Linear(3, 5) for _ in range(2)), randn(3)
    rules = rewrite.load(FIXTURES / "0.3-experts.rules")
    result = rewrite.optimize(model, (x,), rules=rules, freeze=True)
    assert result.report.counts == {"side_by_side": 1}
    assert_close(result.module(x), model(x))


def test_the_rule_files_use_the_whole_language():
    sources = [Source(path.name, path.read_text()) for path in FIXTURES.rglob("*.rules")]
    trees = [parser.parse_lines(source, range(len(source.lines))).tree for source in sources]
    tokens = [token for source in sources for token in parser.tokens(source)]
    grammar = parser._lark()
    named = {rule.alias or rule.origin.name for rule in grammar.rules if not rule.options.expand1}
    named |= {rule.alias for rule in grammar.rules if rule.alias}
    used = {part.data for tree in trees for part in tree.iter_subtrees()}
    assert {name for name in named if name[0] != "_"} <= used
    assert {t.name for t in grammar.terminals} - {*grammar.ignore_tokens} <= {
        t.type for t in tokens
    }
    words = {
        *set(function_names()) - {"is_inference"},  # which is newer than the last release
        *(name[1:] for name in BUILTINS if name[0] == "."),
        *(*VALUE_TYPES.keys() - {"Scalars"}, *DTYPE_FAMILIES),  # which is spelt `[Scalar]`
        *("numerics", "stage", "waive", "assume", "variant"),
        *(*terms.NUMERICS, *terms.WAIVERS, *terms.ASSUMPTIONS),
    }
    assert words <= set(map(str, tokens))

"""Along an axis that a map calls independent, a part of the operands gives that of the result."""

import pytest
import torch
from torch import Tensor, randn

import rewrite  # noqa: F401
from rewrite.ops import axes, schemas
from rewrite.replacements.operators import OPERATORS

aten = torch.ops.aten
X = randn(2, 3, 4, 6)
CALLS = [
    (aten.add.Tensor, X, randn(4, 1)),
    (aten.softmax.int, X, 1),
    (aten.sum.dim_IntList, X, [1, -1]),
    (aten.amax.default, X, [2], True),
    (aten.matmul.default, X, randn(3, 6, 5)),
    (aten.einsum.default, "bhld,bhsd->lbhs", [X, randn(2, 3, 5, 6)]),
    (aten.linear.default, X, randn(5, 6), randn(5)),
    (aten.layer_norm.default, X, [4, 6], randn(4, 6), None),
    (aten.batch_norm.default, X, *torch.rand(4, 3), False, 0.1, 1e-5, False),
    (aten.conv2d.default, X, randn(5, 3, 2, 2), randn(5)),
    (aten.conv2d.default, X, randn(6, 1, 2, 2), None, [1, 1], [0, 0], [1, 1], 3),
    (aten.scaled_dot_product_attention.default, X, X + 1, X * 2, randn(4, 4)),
    (aten.scaled_dot_product_attention.default, X, X + 1, X * 2, None, 0.0, True),
    *(
        (getattr(torch.ops.rewrite, name).default, *record.sample(randn, 2, 6))
        for name, record in OPERATORS.items()
        if name in ("linear", "conv", "attention", "rotary", "rms_norm", "add_layer_norm")
    ),
]


def first(result):
    return result if isinstance(result, Tensor) else result[0]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: str(call[0]))
def test_the_last_item_along_an_independent_axis_needs_only_the_same_of_each_operand(call):
    op, *given = call
    args = schemas.by_name(op, given, {})
    found, whole = axes.map_of(op, args), first(op(*given))
    assert len(found.result) == whole.dim()
    free = [(axis, label) for axis, label in enumerate(found.result) if not label.isupper()]
    assert free
    for axis, label in free:
        terms = iter(found.operands)

        def part(x, terms=terms, label=label):
            if isinstance(x, list):
                return list(map(part, x))
            if not isinstance(x, Tensor):
                return x
            own = next(terms)
            return x.narrow(own.index(label), -1, 1) if label in own else x

        got = first(op(*map(part, given)))
        torch.testing.assert_close(got, whole.narrow(axis, -1, 1), rtol=1e-4, atol=1e-4)

"""The tables of operators are lists of names, in which a typo would otherwise go unseen."""

import pytest
import torch

from rewrite.ops import effects, schemas, traits, views


def names_in(module):
    tables = (value for value in vars(module).values() if isinstance(value, frozenset | set | dict))
    names = (name for table in tables for name in table if isinstance(name, str))
    return {name for name in names if name.startswith(("aten.", "prims."))}


NAMES = sorted(set().union(*map(names_in, (effects, schemas, traits, views))))


def test_the_tables_are_found():
    assert len(NAMES) > 100


@pytest.mark.parametrize("namespace", ["aten", "prims"])
def test_every_name_is_an_operator(namespace):
    names = [name.partition(".")[2] for name in NAMES if name.startswith(namespace)]
    assert [name for name in names if not hasattr(getattr(torch.ops, namespace), name)] == []


def test_only_an_overload_that_gives_one_tensor_is_elementwise():
    assert traits.is_elementwise(torch.ops.aten.where.self)
    assert not traits.is_elementwise(torch.ops.aten.where.default)
    assert not traits.is_elementwise(torch.ops.aten.equal.default)

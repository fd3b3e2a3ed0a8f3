"""No rewrite may add a guard, and that rests on a private hook of PyTorch's."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from rewrite.compat.symbols import NeedsGuard, refusing_guards


def test_a_guard_is_refused_inside_the_block_and_only_there():
    env = ShapeEnv()
    size = FakeTensorMode(shape_env=env).from_tensor(torch.zeros(7)).shape[0]
    with refusing_guards(env), pytest.raises(NeedsGuard):
        bool(size > 5)
    assert not env.guards
    assert size > 4 and env.guards


def test_a_pytorch_without_the_hook_is_refused():
    with pytest.raises(RuntimeError, match="this version of PyTorch"), refusing_guards(object()):
        pass

"""A model and its rewritten twin, through random sequences of what users do.

After each step they agree. The module from `optimize` also warns when it has to run the model
itself. REWRITE_TEST_SEQUENCES sets how many sequences each of the four ways gets in the long run.
"""

import copy
import os
import warnings

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import rewrite

SEQUENCES = int(os.environ.get("REWRITE_TEST_SEQUENCES", "8"))
WIDTH = 16


class Model(nn.Module):
    """Weights that are folded, merged, packed and left alone, and layers that know their mode."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(3, WIDTH, 1), nn.BatchNorm1d(WIDTH)
        self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.drop, self.scale = nn.Dropout(0.25), 0.25
        self.register_buffer("shift", torch.randn(WIDTH))
        self.norm.running_mean.normal_()
        self.eval()

    def forward(self, x):
        x = self.norm(self.conv(x)).relu().mT
        y = (x @ self.k(x).mT * self.scale).softmax(-1) @ self.v(x)
        return self.drop(self.out(y) + x) + self.shift


def negated(module, args, output):
    return -output


def replace(module, key, tensor):
    is_parameter = isinstance(tensor, nn.Parameter)
    setattr(module, key, nn.Parameter(tensor * 0.5) if is_parameter else tensor * 0.5)


def offload(module, key, tensor):
    saved, dtype = tensor.tolist(), tensor.dtype
    tensor.data = torch.empty(0)
    tensor.data = torch.tensor(saved, dtype=dtype).mul_(0.75)


WRITES = {
    "one element": lambda module, key, tensor: tensor[(-1,) * tensor.dim()].add_(0.5),
    "through .data": lambda module, key, tensor: tensor.data.mul_(0.75),
    "through NumPy": lambda module, key, tensor: tensor.detach().numpy().__imul__(0.75),
    "new data": lambda module, key, tensor: setattr(tensor, "data", tensor.data * 1.25),
    "new tensor": replace,
    "offload": offload,
}
NAMES = [name for name, tensor in Model().state_dict().items() if tensor.is_floating_point()]


class Twins(RuleBasedStateMachine):
    """Tracing is slow, so each sequence starts from the first one's pair, put back as it was."""

    is_compiled = freeze = False
    first = None

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.hook = Model(), None
        self.size, self.dtype = (2, 5), torch.float32
        self.autocast, self.grad_mode = False, torch.no_grad
        if self.first is None or self.is_compiled:  # Dynamo keeps its traces for a new model
            self.make_twin()
            type(self).first = self.model, self.twin, self.traced
        else:
            fresh, (self.model, self.twin, self.traced) = self.model, self.first
            self.model.eval().float().load_state_dict(fresh.state_dict())
            self.model.scale = fresh.scale

    def teardown(self):
        if self.hook:
            self.hook.remove()

    def state(self):
        """All that a graph depends on, besides the weights' values."""
        return self.model.training, self.model.scale, self.hook, self.dtype

    def input(self):
        return torch.randn(self.size[0], 3, self.size[1], dtype=self.dtype)

    def make_twin(self):
        self.traced = self.state()
        if self.is_compiled:
            options = {"freeze": self.freeze}
            self.twin = torch.compile(self.model, backend="rewrite", options=options, dynamic=True)
        else:
            shapes = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}]
            options = {"dynamic_shapes": shapes, "freeze": self.freeze}
            self.twin = rewrite.optimize(self.model, (self.input(),), **options).module

    @rule(assign=st.booleans())
    def load(self, assign):
        self.model.load_state_dict(Model().to(self.dtype).state_dict(), assign=assign)

    @rule(name=st.sampled_from(NAMES), how=st.sampled_from(sorted(WRITES)))
    def write(self, name, how):
        owner, _, key = name.rpartition(".")
        module = self.model.get_submodule(owner)
        with torch.no_grad():
            WRITES[how](module, key, getattr(module, key))

    @rule(through=st.sampled_from([torch.bfloat16, torch.float64]))
    def convert_and_back(self, through):
        self.model.to(through).to(self.dtype)

    @rule()
    def convert(self):
        self.dtype = torch.float64 if self.dtype == torch.float32 else torch.float32
        self.model.to(self.dtype)

    @rule()
    def copy_the_twin(self):
        x = self.input()
        self.run(self.twin, x)
        if self.is_current():
            self.assert_agree(self.run(copy.deepcopy(self.twin), x), self.run(self.model, x))

    @precondition(lambda self: self.hook is None)
    @rule()
    def copy_the_model(self):
        self.model = copy.deepcopy(self.model)
        self.make_twin()

    @precondition(lambda self: not self.is_current())
    @rule()
    def rewrite_again(self):
        self.make_twin()

    @rule()
    def switch_mode(self):
        training = not self.model.training
        self.model.train(training)
        if self.is_compiled or training == self.traced[0]:
            assert self.twin.train(training).training == training
        else:
            with pytest.raises(RuntimeError, match="was traced in"):
                self.twin.train(training)

    @rule()
    def switch_autocast(self):
        self.autocast = not self.autocast

    @rule(mode=st.sampled_from([torch.no_grad, torch.enable_grad, torch.inference_mode]))
    def switch_grad_mode(self, mode):
        self.grad_mode = mode

    @rule()
    def switch_hook(self):
        self.hook = self.hook.remove() if self.hook else self.model.v.register_forward_hook(negated)

    @rule()
    def change_a_setting(self):
        self.model.scale = 0.75 - self.model.scale

    @rule(batch=st.sampled_from([2, 4]), length=st.sampled_from([5, 7, 19]))
    def change_sizes(self, batch, length):
        self.size = batch, length

    @rule(fused=st.booleans())
    def step_an_optimizer(self, fused):
        x, weights = self.input(), list(self.model.parameters())
        modules = [self.model]
        if self.is_compiled or (self.is_current() and not self.freeze):
            modules.append(self.twin)
        found = []
        for module in modules:
            with torch.random.fork_rng():
                found.append(torch.autograd.grad(module(x).sin().mean(), weights))
        assert_close(found[-1], found[0], atol=1e-4, rtol=1e-3)
        for weight, gradient in zip(weights, found[-1], strict=True):
            weight.grad = gradient.clone(memory_format=torch.contiguous_format)
        torch.optim.AdamW(weights, lr=0.02, fused=fused).step()

    def is_current(self):
        return self.is_compiled or self.state() == self.traced

    def run(self, module, x):
        autocast = torch.autocast("cpu", enabled=self.autocast)
        with torch.random.fork_rng(), self.grad_mode(), autocast:
            return module(x)

    def assert_agree(self, got, want):
        share = 0.1 if self.autocast and self.dtype == torch.float32 else 1e-4
        assert_close(got, want, rtol=0, atol=share * want.abs().max().item())

    @invariant()
    def they_agree(self):
        x = self.input()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            got = self.run(self.twin, x)
        has_warned = any("the model has changed" in str(warning.message) for warning in caught)
        assert has_warned != self.is_current()
        self.assert_agree(got, self.run(self.model, x))


@pytest.mark.sampled(one_in=3)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("way", ["optimize", "compile"])
@pytest.mark.parametrize("count", [2, pytest.param(SEQUENCES, marks=pytest.mark.long)])
def test_sequences(way, freeze, count):
    machine = type("Twins", (Twins,), {"is_compiled": way == "compile", "freeze": freeze})
    # Past its limit Dynamo would run the model itself, which agrees with itself.
    limits = dict.fromkeys(["recompile_limit", "accumulated_recompile_limit"], 10_000)
    with torch._dynamo.config.patch(**limits, fail_on_recompile_limit_hit=True):
        # Shrinking would trace for minutes, and a sequence is short as it is.
        chosen = settings(max_examples=count, stateful_step_count=8, phases=[Phase.generate])
        run_state_machine_as_test(machine, settings=chosen)
    assert way == "optimize" or sum(rewrite.compile_reports(), rewrite.Report()).counts["attention"]

"""`torch.compile(model, backend="rewrite")`."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rewrite
from rewrite.frontends.compile.refreeze import MAX_CHANGES, MAX_SINGLE_USES, MAX_STATES
from tests.frontends.io.test_saved import Counting
from tests.frontends.support import (
    RELU_TO_TANH,
    Block,
    ConvNet,
    attend,
    gradients,
    python,
    tokens,
    total,
)


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="rewrite", dynamic=dynamic, options=options)


def image():
    return torch.randn(2, 3, 6, 6)


NO_IMPORT = """
import sys, torch
assert "rewrite" not in sys.modules
torch.compile(lambda q: (q @ q.mT).softmax(-1) @ q, backend="rewrite")(torch.ones(2, 3, 4))
print(sys.modules["rewrite"].compile_reports()[0].counts)
"""


def test_the_back_end_is_found_without_an_import(tmp_path):
    assert python("-c", NO_IMPORT, cwd=tmp_path).strip() == "{'attention': 1}"


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode, freeze):
    model, x = Block(), tokens()
    with mode():
        assert_close(compiled(model, freeze=freeze)(x), model(x))
    report = total()
    assert (report.counts["attention"], report.counts["merge_qkv"]) == (1, freeze)


@torch.no_grad()
def test_each_graph_around_a_break_is_rewritten_and_reported():
    first, second, x = Block(), Block(), tokens()

    def model(x):
        x = first(x)
        torch._dynamo.graph_break()
        return second(x)

    assert_close(compiled(model)(x), model(x))
    assert [report.counts["attention"] for report in rewrite.compile_reports()] == [1, 1]


@pytest.mark.parametrize(("dynamic", "graphs"), [(None, 2), (True, 1)])
@torch.no_grad()
def test_other_shapes_need_no_more_graphs_than_without_rules(dynamic, graphs):
    model = Block()
    fast = compiled(model, dynamic, freeze=True)
    for x in (tokens(2, 5), tokens(3, 7), tokens(6, 11)):
        assert_close(fast(x), model(x))
    counts = [report.counts for report in rewrite.compile_reports()]
    assert [(count["attention"], count["rms_norm"]) for count in counts] == [(1, 1)] * graphs


@torch.no_grad()
def test_a_stored_scale_is_guarded_and_a_passed_one_is_an_input():
    class Scaled(nn.Module):
        scale = 0.5

        def forward(self, q, factor):
            return attend(q, q, q, self.scale) * factor

    model, q = Scaled(), tokens()
    fast = compiled(model, dynamic=True)
    for model.scale, factor in ((0.3, 2.0), (0.3, 3.0), (0.7, 3.0)):
        assert_close(fast(q, factor), model(q, factor))
    assert total().counts["attention"] == 2


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_autocast(freeze):
    model, x = Block(), tokens()
    fast = compiled(model, freeze=freeze)
    with torch.autocast("cpu"):
        assert_close(fast(x), model(x), atol=3e-2, rtol=3e-2)
    assert total().counts["attention"] == 1
    assert_close(fast(x), model(x))


def test_training_fuses_and_follows_eager_through_steps():
    model, x = Block(), tokens()
    twin = copy.deepcopy(model)
    for module, call in ((model, compiled(model)), (twin, twin)):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            call(x).square().mean().backward()
            optimizer.step()
    assert_close(model.state_dict(), twin.state_dict())
    counts = total().counts
    assert (counts["attention"], counts["rms_norm"]) == (1, 1)


def test_training_does_not_keep_the_attention_weights():
    model, kept = Block(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        compiled(model)(tokens(2, 7))
    assert kept and not any(shape[-2:] == (7, 7) for shape in kept)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Awkward(nn.Module):
    """A custom gradient, a checkpoint, a region without gradients, statistics and dropout."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = Block(), Block(), nn.BatchNorm1d(5)

    def forward(self, x):
        x = Reversed.apply(self.norm(self.first(x)))
        with torch.no_grad():
            fixed = attend(x, x, x, 0.1)
        return nn.functional.dropout(checkpoint(self.second, x, use_reentrant=False) + fixed)


def test_training_keeps_custom_gradients_statistics_and_draws():
    model, x = Awkward(), tokens()
    twin, found = copy.deepcopy(model), []
    for module, call in ((model, compiled(model)), (twin, twin)):
        torch.manual_seed(1)
        found.append(gradients(call, module, x))
    assert_close(*found, atol=1e-4, rtol=1e-4)
    assert_close(model.state_dict(), twin.state_dict())
    assert total().counts["attention"] == 3


@pytest.mark.parametrize("read", [lambda b: b, lambda b: b.t(), lambda b: b.chunk(5)[1] * 2])
def test_training_does_not_recompute_from_a_buffer_that_has_since_been_written(read):
    class Drifting(nn.Linear):
        def __init__(self):
            super().__init__(16, 16)
            self.register_buffer("offset", torch.randn(5, 5))

        def forward(self, x):
            q = super().forward(attend(x, x, x, 0.2))
            y = (q @ q.mT * 0.1 + read(self.offset)).softmax(-1) @ q
            self.offset.mul_(-2)
            return y

    model, x = Drifting(), tokens()
    twin = copy.deepcopy(model)
    assert_close(gradients(compiled(model), model, x), gradients(twin, twin, x))
    assert_close(model.offset, twin.offset)
    assert total().counts["attention"]


def test_training_under_autocast():
    model, x = Block(), tokens()
    with torch.autocast("cpu"):
        outputs = compiled(model)(x), model(x)
    found = [torch.autograd.grad(y.mean(), list(model.parameters())) for y in outputs]
    assert_close(*found, atol=3e-3, rtol=3e-2)
    assert total().counts["attention"] == 1


@torch.no_grad()
def test_the_rules_option_chooses_the_rules_for_each_compile():
    model, x = nn.Sequential(nn.ReLU()), tokens()
    for name in ("tanh", "sigmoid"):
        rules = rewrite.parse(RELU_TO_TANH.replace("tanh", name))
        assert_close(compiled(model, rules=rules)(x), getattr(x, name)())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"options": {"freze": True}}, "did you mean `freeze`"),
        ({"options": {"freeze": "no"}}, "must be True or False"),
        ({"options": {"rules": "mine.rules"}}, "must be a RuleSet"),
        ({"mode": "max-autotune"}, "install_inductor_pass"),
    ],
)
def test_bad_options_are_errors(arguments, words):
    with pytest.raises(RuntimeError, match=words):
        torch.compile(lambda x: x + 1, backend="rewrite", **arguments)(tokens())


@torch.no_grad()
def test_instances_that_share_a_graph_keep_their_own_frozen_weights():
    models, x = [ConvNet() for _ in range(3)], image()
    fast = compiled(lambda model, x: model(x), freeze=True)
    fast(models[0], x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for model in models * 2:
            assert_close(fast(model, x), model(x))
    assert total().counts["conv_bn"] == 3


def swap_data_twice(model):
    for _ in range(2):
        model[0].weight.data = model[0].weight.data * 2


def step_a_fused_optimizer(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def update_only_the_statistics(model):
    model.train()(image() * 3)
    model.eval()


CHANGES = {
    "fused optimizer": step_a_fused_optimizer,
    "statistics": update_only_the_statistics,
    "in place": lambda model: model[1].running_mean.add_(1),
    "state dict": lambda model: model.load_state_dict(ConvNet().state_dict()),
    "new tensors": lambda model: model.load_state_dict(ConvNet().state_dict(), assign=True),
    "new data": swap_data_twice,
    "through .data": lambda model: model[0].weight.data.mul_(2),
    "through NumPy": lambda model: model[1].bias.detach().numpy().fill(3),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_changed_weights_are_frozen_again(change):
    model, x = ConvNet(), image()
    fast = compiled(model, freeze=True)
    before = fast(x)
    CHANGES[change](model)
    assert not torch.allclose(model(x), before)
    assert_close(fast(x), model(x))
    assert total().counts["conv_bn"] == 2


@torch.no_grad()
def test_a_fused_optimizer_step_reaches_packed_weights():
    model, x = nn.Sequential(nn.Linear(256, 256), nn.ReLU()), torch.randn(64, 256)
    fast = compiled(model, freeze=True)
    for _ in range(2):
        for _ in range(3):
            assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
        step_a_fused_optimizer(model)
    assert total().counts["linear"] == 1  # nothing was folded, so the graph stays
    assert not _global_optimizer_post_hooks


@pytest.mark.parametrize("change", [lambda m: m.v.weight.mul_(2), step_a_fused_optimizer])
@torch.no_grad()
def test_changed_dtensor_weights_are_frozen_again(change, one_rank):
    from torch.distributed.tensor import distribute_module, distribute_tensor

    model = distribute_module(Block(), one_rank)
    fast, x = compiled(model, freeze=True), distribute_tensor(tokens(), one_rank)
    for _ in range(2):
        for _ in range(2):
            assert_close(fast(x).to_local(), model(x).to_local(), atol=1e-4, rtol=1e-4)
        change(model)
    assert total().counts["merge_qkv"] == 2


@pytest.fixture
def one_rank():
    if not torch.distributed.is_available():
        pytest.skip("this PyTorch has no torch.distributed")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


@torch.no_grad()
def test_statistics_that_stay_the_same_are_frozen_once():
    model, x = ConvNet(), image()
    model[1].running_mean[0] = torch.nan
    fast = compiled(model, freeze=True)
    for _ in range(3):
        assert_close(fast(x), model(x), equal_nan=True)
    assert len(rewrite.compile_reports()) == 1


@torch.no_grad()
def test_a_tensor_that_keeps_changing_stops_being_frozen():
    model, x = ConvNet(), image()
    fast = compiled(model, freeze=True)
    with pytest.warns(UserWarning, match="no longer frozen"):
        for _ in range(3 * MAX_CHANGES):
            model[1].running_mean.add_(0.1)
            assert_close(fast(x), model(x))
    assert len(rewrite.compile_reports()) == MAX_CHANGES + 1


@torch.no_grad()
def test_a_tensor_that_keeps_being_replaced_stops_being_frozen():
    model, x = ConvNet(), image()
    fast = compiled(model, freeze=True)
    with pytest.warns(UserWarning, match="1 of the model's tensors changed"):
        for _ in range(3 * MAX_CHANGES):
            model[1].running_mean = torch.randn(4)
            assert_close(fast(x), model(x))
    assert len(rewrite.compile_reports()) == MAX_CHANGES + 1


@pytest.mark.filterwarnings("error:.*no longer frozen")
@torch.no_grad()
def test_models_that_come_and_go_do_not_count_against_each_other():
    fast, x = compiled(lambda model, x: model(x), freeze=True), image()
    for _ in range(MAX_CHANGES + 2):
        model = ConvNet()
        for _ in range(2):
            assert_close(fast(model, x), model(x))
            model.load_state_dict(ConvNet().state_dict())
    assert total().counts["conv_bn"] == 2 * (MAX_CHANGES + 2)


@torch.no_grad()
def test_weights_that_are_all_new_at_each_call_stop_being_frozen():
    fast, x = compiled(lambda model, x: model(x), freeze=True), torch.randn(2, 4)
    with pytest.warns(UserWarning, match="dropped after one call"):
        for _ in range(MAX_SINGLE_USES + 5):
            model = nn.Sequential(nn.Linear(4, 4))
            assert_close(fast(model, x), model(x))
    assert len(rewrite.compile_reports()) == MAX_SINGLE_USES + 1


@torch.no_grad()
def test_a_table_that_is_new_at_each_call_stops_being_frozen_sooner():
    model, x = nn.Module(), torch.randn(2, 4)
    fast = compiled(lambda model, x: x * model.table.exp(), freeze=True)
    with pytest.warns(UserWarning, match="dropped after one call"):
        for _ in range(3 * MAX_STATES):
            model.register_buffer("table", torch.randn(4))
            assert_close(fast(model, x), x * model.table.exp())
    assert len(rewrite.compile_reports()) == MAX_STATES + 1


@torch.no_grad()
def test_a_hook_that_is_added_after_the_first_call_runs():
    model, x = Block(), tokens()
    fast = compiled(model)
    before = fast(x)
    with model.up.register_forward_hook(lambda module, args, y: -y):
        assert_close(fast(x), model(x))
        assert not torch.allclose(fast(x), before)
    assert_close(fast(x), before)


@torch.no_grad()
def test_a_buffer_that_the_graph_writes_is_not_frozen():
    model, x = Counting(), tokens()
    twin, fast = copy.deepcopy(model), compiled(model, freeze=True)
    for _ in range(3):
        assert_close(fast(x), twin(x))
    assert total().counts["linear"] == 1


@torch.inference_mode()
def test_weights_whose_changes_cannot_be_seen_are_not_frozen():
    model, x = ConvNet(), image()
    fast = compiled(model, freeze=True)
    with pytest.warns(UserWarning, match="inference mode"):
        fast(x)
    model[0].weight.mul_(2)
    assert_close(fast(x), model(x))


def test_freeze_never_drops_gradients():
    model, x = ConvNet(), image()
    fast = compiled(model, freeze=True)
    with torch.no_grad():
        fast(x)
    with pytest.warns(UserWarning, match="records gradients"):
        assert_close(gradients(fast, model, x), gradients(model, model, x))


@torch.no_grad()
def test_frozen_weights_go_with_their_model():
    fast = compiled(lambda model, x: model(x), freeze=True)
    first, second = Block(), Block()
    fast(first, tokens())
    fast(second, tokens())
    storage = weakref.ref(second.q.weight.untyped_storage())
    del second
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_norm_in_training_mode_updates_its_statistics_once_for_each_call(freeze):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)), torch.randn(4, 8)
    twin, fast = copy.deepcopy(model), compiled(model, freeze=freeze)
    for _ in range(2):
        assert_close(fast(x), twin(x))
        assert_close(model.state_dict(), twin.state_dict())

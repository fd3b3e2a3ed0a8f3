"""Programs that the random test once found to go wrong."""

import pytest
import torch

from rewrite.strict import FallbackWarning
from tests.engine.differential import PyTorchFails, check
from tests.engine.programs import Program

FOUND = {
    "a_frozen_result_that_is_an_updated_input_stays_that_input": Program(
        "out.append(into(bend, x2, into(double, x2 * 2, x2)))", tracer="core", freeze=True
    ),
    "two_rewrites_to_an_input_keep_one_copy": Program("out.append(x1 * 1 * 1)", tracer="aten"),
    "two_double_negations_keep_one_copy": Program(
        "out.append(-(-(-x1).neg_()))", tracer="pre_dispatch"
    ),
    "a_transposed_layout_of_dynamic_size_is_restored": Program(
        "out.append((x0 * 1).add_(x0).bmm(x1))", batch=3, transposed=True, dynamic=True
    ),
    "a_view_of_a_projection_is_not_another_projection": Program(
        "a = F.linear(x1, m.w, m.b)\nb = a.mT\nc = F.linear(x1, m.w2)\n"
        "torch.neg(a * 2, out=a)\nout.append(b * c)",
        n=1,
        tracer="aten",
        freeze=True,
    ),
    "a_repeated_call_is_another_value_once_its_input_is_written": Program(
        "mean = x1.mean(-1, keepdim=True)\nspread = (x1 - mean).pow(2).mean(-1, keepdim=True)\n"
        "x2.mul_(-2)\nout.append((x1 - mean) * (spread + 0.1).rsqrt() * m.g)\nout.append(x0 * 1)",
        aliased=True,
        tracer="aten",
    ),
    "a_repeated_view_of_dynamic_size_needs_no_guard": Program(
        "a = x1 * x2 + torch.cat([-x1[..., n // 2 :], x1[..., : n // 2]], -1) * x1\n"
        "s = (((x0 * 0.5) @ a).reshape(a.shape).mul_(0.7) + m.causal).add_(x1)\n"
        "s.double().softmax(-1).to(x0.dtype).bmm(x0)\nout.append(x2[..., :1] @ x1[:, :1])",
        batch=3,
        transposed=True,
        freeze=True,
        dynamic=True,
    ),
}


def accelerated(text, **options):
    return Program(text, tracer="accelerate", user_rules=False, **options)


FUSED = "out.append(F.linear(x1, m.w, m.b).relu())\n"
UNPOOLED = (  # the fake `z` has other strides than the real one
    "x0.add_(1)\nx = m.kernel[None].contiguous(memory_format=torch.channels_last)\n"
    "y, at = F.max_pool2d(x, 2, return_indices=True)\n"
    "z = F.max_unpool2d(y, at, 2, output_size=x.shape)\n"
)
FOUND |= {
    "a_reshape_that_is_traced_as_a_view_may_copy": accelerated(
        FUSED + UNPOOLED + "out.append(z.flatten() * 2)"
    ),
    "an_idle_dropout_gives_back_its_argument": accelerated(
        FUSED + "F.dropout(x0, 0.5, False).add_(1)\nh = x2.cos()\nF.dropout(h, 0.0).mul_(2)\n"
        "out += [h, F.dropout(m.g, training=False)]"
    ),
    "a_cropped_transposed_convolution_of_one_channel_has_no_gaps": accelerated(
        "out.append(F.conv_transpose1d(x2, m.kernel, padding=1).relu())",
        n=1,
        dtype=torch.float32,
        freeze=True,
    ),
    "a_returned_idle_dropout_is_its_argument": accelerated(
        FUSED + "out.append(torch.dropout(x0, 0.5, False))", freeze=True
    ),
}

# AOTAutograd traces these wrongly.
LEFT_AS_TRACED = {
    "a_part_of_an_unsafe_split_is_written": "m.w.unsafe_split(2)[1].add_(1)",
    "a_part_of_an_unsafe_chunk_is_written": "h = x0 * 2\nh.unsafe_chunk(2)[0].zero_()\nout += [h]",
    "an_expanded_tensor_is_written": "x0.expand(3, -1, -1, -1).fill_(2)",
    "a_row_of_an_expanded_tensor_is_written": "h = m.g * 2\nh.expand(3, n)[0] += 1\nout += [h]",
    "overlapping_windows_are_written": "x0.unfold(-1, 2, 1)[..., 1, :].mul_(2)",
    "a_dropout_of_everything_draws_nothing": "out.append(F.dropout(x0, 1.0))",
}


@pytest.mark.parametrize("name", LEFT_AS_TRACED)
def test_found_program_that_is_not_rewritten(name):
    assert not check(accelerated(FUSED + LEFT_AS_TRACED[name]))


def test_a_graph_that_writes_an_input_falls_back_if_its_trace_is_wrong():
    """The trace has no `contiguous`, without which the bits cannot be viewed."""
    text = UNPOOLED + "out.append(z.contiguous().view(torch.int16) * 2)"
    with pytest.warns(FallbackWarning), pytest.raises(PyTorchFails):
        check(accelerated(text))


@pytest.mark.parametrize("name", FOUND)
def test_found_program(name):
    assert any(report.applied for report in check(FOUND[name]))

"""Attention calls on which a fused kernel easily parts from the chain that it replaces.

The interpreter runs them in CI, and a GPU runs the same ones.
"""

from dataclasses import dataclass, field
from math import inf, nan

import torch

PLAIN = dict(fill=-inf, scale=0.25, causal=False, causal_bias=0.0, safe=False) | dict(
    cap=None, low=None, high=None, floor=None
)
LOWEST = torch.finfo(torch.float32).min

# More keys than any tile holds, so that causal calls have whole tiles above the diagonal.
QUERIES, KEYS = 70, 300


@dataclass
class Call:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    bias: torch.Tensor | None = None
    keep: torch.Tensor | None = None
    options: dict = field(default_factory=lambda: dict(PLAIN))

    def args(self, device="cpu"):
        tensors = (self.q, self.k, self.v, self.bias, self.keep)
        return tuple(None if tensor is None else tensor.to(device) for tensor in tensors)


CASES = {}


def case(dtype=torch.float32, **options):
    def register(edit):
        def build(queries=QUERIES):
            q, k, v = (torch.randn(1, 1, n, 16).to(dtype) for n in (queries, KEYS, KEYS))
            call = Call(q, k, v, options=PLAIN | options)
            edit(call)
            return call

        CASES[edit.__name__] = build

    return register


def left_padding(dtype, value):
    return torch.zeros(1, 1, 1, KEYS, dtype=dtype).index_fill(3, torch.arange(3), value)


@case(causal=True)
def rows_of_minus_infinity_give_nan(call):
    call.bias = left_padding(torch.float32, -inf)


@case(causal=True, safe=True)
def rows_of_minus_infinity_give_zeros_when_safe(call):
    call.bias = left_padding(torch.float32, -inf)


@case(causal=True, fill=LOWEST)
def a_row_hidden_by_a_finite_fill_averages_the_future_too(call):
    call.keep = left_padding(torch.float32, 1) == 0


@case(causal_bias=LOWEST)
def left_padding_under_an_added_causal_mask(call):
    call.bias = left_padding(torch.float32, LOWEST)


@case(torch.float16, causal_bias=torch.finfo(torch.float16).min)
def a_half_precision_mask_swallows_the_scores(call):
    call.bias = left_padding(torch.float16, torch.finfo(torch.float16).min)


@case(causal=True, floor=LOWEST)
def a_floor_revives_a_hidden_row(call):
    call.bias = left_padding(torch.float32, -inf)


@case(causal=True, fill=-1e4)
def a_bias_lifts_a_future_key_above_the_fill(call):
    call.bias = torch.zeros(1, 1, 1, KEYS)
    call.bias[..., -1] = 1e4


@case(causal=True)
def a_nan_bias_in_the_future_spreads(call):
    call.bias = torch.zeros(1, 1, call.q.shape[2], KEYS)
    call.bias[..., 1, -1] = nan


@case(causal=True, fill=-2.0)
def a_mild_fill_leaves_weight_in_the_future(call):
    pass


@case(causal_bias=-1e4)
def a_huge_future_key_outweighs_an_added_mask(call):
    call.k[..., -1, :] = 1e7 * call.q[..., 0, :]


@case(causal=True)
def a_nan_key_behind_a_fill_is_harmless(call):
    call.k[..., -1, 0] = call.k[..., QUERIES, 0] = nan


@case(causal_bias=-inf)
def a_nan_key_behind_an_added_mask_spreads(call):
    call.k[..., -1, 0] = nan


@case(causal=True)
def a_nan_value_under_a_zero_weight_spreads(call):
    call.v[..., -1, 3] = nan


@case(causal=True)
def an_infinite_value_under_a_zero_weight_gives_nan(call):
    call.v[..., -1, 3] = -inf


@case(safe=True)
def a_nan_query_gives_nan_even_when_safe(call):
    call.q[..., 1, 0] = nan


@case(low=-1.0, high=1.0, floor=-0.5, cap=5.0)
def clamps_keep_nan(call):
    call.q[..., 1, 0] = nan


@case(causal=True, scale=0.0)
def a_scale_of_zero(call):
    pass


@case(scale=-0.25)
def a_negative_scale(call):
    call.k[..., 0, :] = 100 * call.q[..., 0, :].sign()


@case(cap=1e6)
def a_huge_cap_changes_nothing(call):
    pass


@case()
def huge_scores_stay_finite(call):
    call.q *= 1e12


@case()
def hugely_negative_scores_stay_finite(call):
    call.q, call.k = call.q.abs() * 1e12, -call.k.abs()


@case()
def products_may_overflow_where_scores_do_not(call):
    call.q, call.k = call.q.sign() * 5e18, call.k * 1e17
    call.k[..., 7, :] = 6e18
    call.q[..., 0, :] = 5e18


def window(dtype, value):
    """Whole tiles of any size are hidden on both sides of it."""
    return torch.full((1, 1, 1, KEYS), value, dtype=dtype).index_fill(3, torch.arange(128, 250), 0)


@case()
def a_nan_key_outside_an_added_window_spreads(call):
    call.bias = window(torch.float32, -inf)
    call.k[..., 0, 0] = nan


@case()
def a_nan_key_outside_a_kept_window_is_harmless(call):
    call.keep = window(torch.float32, 1) == 0
    call.k[..., 0, 0] = call.k[..., -1, 0] = nan


@case()
def a_nan_value_before_a_window_spreads(call):
    call.keep = window(torch.float32, 1) == 0
    call.v[..., 0, 3] = nan


@case()
def a_huge_key_outweighs_the_window(call):
    call.bias = window(torch.float32, -1e4)
    call.k[..., 0, :] = 1e7 * call.q[..., 0, :]


@case(torch.float16)
def one_row_hidden_throughout_sees_every_key(call):
    lowest = torch.finfo(torch.float16).min
    call.bias = window(torch.float16, lowest).repeat(1, 1, call.q.shape[2], 1)
    call.bias[..., 1, :] = lowest


@case(fill=LOWEST)
def a_sequence_of_padding_alone_averages_the_values(call):
    call.keep = torch.zeros(1, 1, 1, KEYS, dtype=torch.bool)


@case()
def a_sequence_of_padding_alone_gives_nan(call):
    call.keep = torch.zeros(1, 1, 1, KEYS, dtype=torch.bool)


@case()
def keys_that_are_all_infinite_give_nan(call):
    call.k[..., 0] = inf


@case()
def one_infinite_key_is_harmless_to_the_rows_that_it_repels(call):
    call.k[..., 0, 0] = inf


@case()
def an_infinite_query_gives_nan(call):
    call.k[..., 0] = call.k[..., 0].abs()
    call.q[..., 1, 0] = -inf

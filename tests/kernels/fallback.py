"""Attention's library path for accelerators, on the hard cases. A GPU and the stub share this."""

import torch

from rewrite.replacements.backends.aten import standard
from tests.kernels import hard_cases, oracle

CASES = hard_cases.CASES


def check(monkeypatch, name, dtype, device):
    """With as many queries as keys and with grouped heads, and fused wherever that is allowed."""
    monkeypatch.setenv("REWRITE_KERNELS", "library")
    monkeypatch.setattr(standard, "_MIN_SCORES", 0)
    call = CASES[name](hard_cases.KEYS)
    q, k, v, bias, keep = call.args(device)
    is_moderate = all(x.nan_to_num(0, 0, 0).abs().max() < 1e3 for x in (q, k, v))
    if dtype == torch.float16 and is_moderate:
        q, k, v = (x.half() for x in (q, k, v))
    q = torch.cat([q, -q], 1)

    got = torch.ops.rewrite.attention(q, k, v, bias, keep, **call.options)
    oracle.assert_matches(got, oracle.attention(q, k, v, bias, keep, **call.options), q.dtype)
    if q.dtype == torch.float16:  # rounding the scores moves a weight by some of their last places
        got = torch.ops.rewrite.attention(q, k, v, bias, keep, **call.options, half_scores=True)
        want = oracle.attention(q, k, v, bias, keep, **call.options)
        oracle.assert_matches(got, want, q.dtype, tolerance=1e-2)

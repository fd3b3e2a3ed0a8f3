"""Fuse every spelling of RMSNorm, and then lower it to the one spelling that a target knows.

In one phase, the two rules would undo each other for ever.
"""

import torch

import rewrite

LOWER = """
rule plain_rms_norm(x: float32[*B, D], w: float32[D], eps: Scalar):
    match: return fused.rms_norm(x, w, eps)
    replace: return x * rsqrt(mean(x * x, [-1], keepdim=True) + eps) * w
"""


def rules():
    return rewrite.builtin().only("rms_norm").then(rewrite.parse(LOWER))


def norms(x, w):
    x = w * (x / (x.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt())
    return torch.nn.functional.rms_norm(x, w.shape, w, 1e-5)


def build():
    return norms, (torch.randn(4, 8), torch.randn(8))


if __name__ == "__main__":
    print(rewrite.optimize(*build(), rules=rules()).report)

"""Run linear layers in bfloat16, except in the modules that the caller names."""

from collections import OrderedDict

import torch
from torch import nn

import rewrite

RULES = """
param keep: Str = "head"

rule low_precision(x: float32[*B, K], w: float32[N, K], b: float32[N]):
    match:
        y = linear(x, w, b)
        return y
    require keep not in module_path(y) else "this layer stays in float32"
    replace: return linear(x.to(bfloat16), w.to(bfloat16), b.to(bfloat16)).to(float32)
"""


def rules(keep="head"):
    return rewrite.parse(RULES, params={"keep": keep})


def build():
    body = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh())
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(16, 4))), (torch.randn(2, 16),)


if __name__ == "__main__":
    print(rewrite.optimize(*build(), rules=rules(), freeze=True).report)

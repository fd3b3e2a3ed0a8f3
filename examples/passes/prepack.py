"""Pack each frozen weight once, with a custom operator, for a kernel that reads it in panels."""

import torch
from torch import Tensor, nn

import rewrite

RULES = """
rule prepack(x: T[M, K], w: frozen T[N, K]):
    match: return linear(x, w)
    require N % 4 == 0
    replace: return panels.linear(x, fold(panels.pack(w)))
"""


@torch.library.custom_op("panels::pack", mutates_args=())
def pack(w: Tensor) -> Tensor:
    """[N, K] as [N / 4, K, 4]."""
    return w.unflatten(0, (len(w) // 4, 4)).mT.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("panels::linear", mutates_args=())
def linear(x: Tensor, panels: Tensor) -> Tensor:
    return torch.einsum("mk,pkn->mpn", x, panels).flatten(1).contiguous()


pack.register_fake(lambda w: w.new_empty(w.shape[0] // 4, w.shape[1], 4))
linear.register_fake(lambda x, panels: x.new_empty(x.shape[0], panels.shape[0] * 4))
rewrite.declare_effects(torch.ops.panels.pack, False)  # `fold` runs only pure operators


def rules():
    return rewrite.parse(RULES)


def build():
    layers = nn.Linear(8, 16, bias=False), nn.Tanh(), nn.Linear(16, 4, bias=False)
    return nn.Sequential(*layers), (torch.randn(3, 8),)


if __name__ == "__main__":
    print(rewrite.optimize(*build(), rules=rules(), freeze=True).report)

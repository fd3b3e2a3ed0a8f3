"""Choose the order of two products by timing both, once for each set of sizes."""

import functools
import timeit

import torch

import rewrite

RULES = """
param seconds: Function

rule faster_order(a: T[M, K] on cpu, b: T[K, N], c: T[N, P]):
    match: return a @ b @ c
    require K > 0 and N > 0
    require (
        seconds(K, N, P, T) + seconds(M, K, P, T) < seconds(M, K, N, T) + seconds(M, N, P, T)
    ) else "the written order is faster"
    replace: return a @ (b @ c)
"""


@functools.cache
def seconds(rows, inner, columns, dtype):
    a, b = torch.ones(rows, inner, dtype=dtype), torch.ones(inner, columns, dtype=dtype)
    return min(timeit.repeat(lambda: a @ b, number=1, repeat=5))


def rules(clock=seconds):
    return rewrite.parse(RULES, functions={"seconds": clock})


def build():
    inputs = torch.randn(256, 8), torch.randn(8, 256), torch.randn(256, 8)
    return lambda a, b, c: a @ b @ c, inputs


if __name__ == "__main__":
    print(rewrite.optimize(*build(), rules=rules()).report)

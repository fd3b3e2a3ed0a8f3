"""One of two ranks: `python -m tests.frontends.ranks RANK FOLDER`. It saves what it finds."""

import copy
import datetime
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rewrite
from rewrite.frontends import pipeline
from tests.frontends.support import WIDTH, Block, attend, tokens

WORLD = 2
collectives = torch.ops._c10d_functional
COLUMNS, ROWS = ("q", "k", "v", "up"), ("out", "down")


def problem():
    torch.manual_seed(0)
    return Block(), tokens()


def all_reduce(x):
    return collectives.all_reduce(x, "sum", dist.group.WORLD.group_name)


class ByHand(nn.Module):
    """A block on a share of the heads and of the hidden units, with functional collectives."""

    def __init__(self, block, start, stop):
        super().__init__()
        self.block = copy.deepcopy(block)
        for name in (*COLUMNS, *ROWS):
            layer, times = getattr(self.block, name), 2 if name in ("up", "down") else 1
            part = slice(start * times, stop * times)
            weight = layer.weight[part] if name in COLUMNS else layer.weight[:, part]
            layer.weight = nn.Parameter(weight.clone())
            if layer.bias is not None:
                layer.bias = nn.Parameter(layer.bias[part].clone())

    def forward(self, x):
        pending = all_reduce(self.block.attention(x))
        collectives.wait_tensor(all_reduce(x.sum(0)))  # nothing uses this
        x = x + collectives.wait_tensor(pending)
        total = all_reduce(self.block.mlp(x))
        collectives.wait_tensor(total)  # nor this, but the next line needs it to have happened
        return x + total


def calls(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


def exported(module, x, freeze):
    program = torch.export.export(module, (x,))
    result = rewrite.optimize(program, freeze=freeze)
    return {
        "output": result.module(x),
        "before": calls(program.graph),
        "after": calls(result.program.graph),
        "code": result.program.graph_module.code,
        "counts": dict(result.report.counts),
    }


def compiled(module, *inputs):
    """Watch the graph on its way through the back end."""
    found, rewrite_graph = {}, pipeline.rewrite_graph

    def watched(graph, rules, *rest):
        found["before"] = calls(graph.graph)
        report = rewrite_graph(graph, rules, *rest)
        found.update(after=calls(graph.graph), code=graph.code, counts=dict(report.counts))
        return report

    torch.compiler.reset()
    pipeline.rewrite_graph = watched
    try:
        found["output"] = torch.compile(module, backend="rewrite", fullgraph=True)(*inputs)
    finally:
        pipeline.rewrite_graph = rewrite_graph
    return found


def parallel(block, mesh):
    plan = {name: ColwiseParallel() for name in COLUMNS} | {n: RowwiseParallel() for n in ROWS}
    return parallelize_module(copy.deepcopy(block), mesh, plan)


def run(rank):
    block, x = problem()
    mesh = init_device_mesh("cpu", (WORLD,))
    even = ByHand(block, rank * WIDTH // 2, (rank + 1) * WIDTH // 2)
    uneven = ByHand(block, rank * WIDTH, WIDTH)
    with torch.no_grad():
        found = {
            "export": exported(even, x, freeze=False),
            "export, frozen": exported(even, x, freeze=True),
            "compile": compiled(even, x),
            "dtensor": compiled(parallel(block, mesh), x),
            "empty shard": exported(uneven, x, freeze=False),
            "empty shard, frozen": exported(uneven, x, freeze=True),
        }
        one = distribute_tensor(x[:1], mesh, [Shard(0)])
        found["empty dtensor"] = compiled(lambda q: attend(*[q.to_local()] * 3, 0.5), one)
        torch.compiler.reset()
        rewrite.compile_reports(clear=True)
        frozen = torch.compile(parallel(block, mesh), backend="rewrite", options={"freeze": True})
        output = frozen(x)
        (report,) = rewrite.compile_reports()
        found["dtensor, frozen"] = {"output": output, "counts": dict(report.counts)}
    model = parallel(block, mesh)
    rewrite.compile_reports(clear=True)
    output = torch.compile(model, backend="rewrite", fullgraph=True)(x)
    (report,) = rewrite.compile_reports()
    trained = found["dtensor, training"] = {"output": output, "counts": dict(report.counts)}
    trained["output"].sum().backward()
    trained["gradient"] = model.v.weight.grad.full_tensor()
    for result in found.values():
        result["output"] = result["output"].detach().clone()
    return found


def main(rank, folder):
    store = dist.FileStore(str(folder / "store"), WORLD)
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD, timeout=timeout)
    torch.save(run(rank), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))

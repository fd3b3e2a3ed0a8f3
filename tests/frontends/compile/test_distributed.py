"""A tensor-parallel block on two gloo ranks, which `ranks.py` runs."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from tests.frontends.support import attend, python

if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
    pytest.skip("this PyTorch has no gloo", allow_module_level=True)

from tests.frontends.compile.ranks import WORLD, problem

EVEN = ["export", "export, frozen", "compile", "dtensor"]
EMPTY = ["empty shard", "empty shard, frozen"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"

    def run(rank):
        # Another hash seed for each, as on a cluster: no set's order may shape the graph.
        env = {"GLOO_SOCKET_IFNAME": loopback, "PYTHONHASHSEED": str(rank), "OMP_NUM_THREADS": "1"}
        python("-m", "tests.frontends.compile.ranks", rank, folder, **env)
        return torch.load(folder / f"{rank}.pt")

    with ThreadPoolExecutor(WORLD) as pool:
        return list(pool.map(run, range(WORLD)))


def communication(calls):
    return [call for call in calls if "c10d" in call]


@pytest.mark.parametrize("way", [*EVEN, *EMPTY, "dtensor, frozen", "dtensor, training"])
def test_each_rank_gets_the_single_process_result(ranks, way):
    block, x = problem()
    for rank in ranks:
        assert_close(rank[way]["output"], block(x))
    assert ranks[0][way]["counts"]["attention"] == 1
    assert ("merge_qkv" in ranks[0][way]["counts"]) == ("frozen" in way)


@pytest.mark.parametrize("way", [*EVEN, *EMPTY])
def test_collectives_and_waits_keep_their_order(ranks, way):
    before = communication(ranks[0][way]["before"])
    assert len(before) == (4 if "dtensor" in way else 6)
    for rank in ranks:
        assert communication(rank[way]["after"]) == before


@pytest.mark.parametrize("way", EVEN)
def test_all_ranks_get_the_same_graph(ranks, way):
    assert "rewrite.attention" in ranks[0][way]["code"]
    assert ranks[0][way]["code"] == ranks[1][way]["code"]


def test_a_dtensor_with_an_empty_shard(ranks):
    q = problem()[1][:1]
    first, second = (rank["empty dtensor"] for rank in ranks)
    assert_close(first["output"], attend(q, q, q, 0.5))
    assert first["counts"] == {"attention": 1}
    assert second["output"].shape == (0, *q.shape[1:])


def test_gradients_are_those_of_a_single_process(ranks):
    block, x = problem()
    block(x).sum().backward()
    for rank in ranks:
        assert_close(rank["dtensor, training"]["gradient"], block.v.weight.grad)

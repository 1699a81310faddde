import collections
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vla_rl import InputError
from vla_rl.config.recipe import load_config
from vla_rl.machine.hardware import Hardware
from vla_rl.machine.placement import Node, place

CLUSTER = [
    Node("a", "a", 64, 4, True),
    Node("b", "b", 64, 8, True),
    Node("c", "c", 96, 0, False),
    Node("d", "d", 32, 0, False),
]


def settings(*values):
    return load_config("libero_10", ["device=cuda", *values])


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 8)), min_size=1, max_size=5), st.integers(1, 20))
def test_ranks_fit_their_nodes_and_are_numbered_by_node(free, ranks):
    nodes = [Node(str(i), f"node{i}", cores, gpus, True) for i, (cores, gpus) in enumerate(free)]
    room = sum(map(min, free))
    if ranks > room:
        with pytest.raises(InputError, match=f"ranks={ranks} needs .* has room for {room}:"):
            place(nodes, settings(f"ranks={ranks}"))
        return
    placed = place(nodes, settings(f"ranks={ranks}")).ranks
    assert len(placed) == ranks and len(list(itertools.groupby(placed))) == len(set(placed))
    assert all(placed.count(node.id) <= min(node.cores, node.gpus) for node in nodes)


def test_ranks_take_few_nodes_unless_they_are_spread():
    assert place(CLUSTER, settings("ranks=8")) == (["b"] * 8, [])
    assert place(CLUSTER, settings("ranks=8", "ray.ranks_per_node=4")).ranks == ["a"] * 4 + ["b"] * 4


def test_envs_load_the_cpu_nodes_in_proportion():
    config = settings("ranks=8", "ray.env_nodes=cpu")
    placement, envs = place(CLUSTER, config), Hardware.of_cluster(CLUSTER).plan(config, 1)["rollout.envs_per_rank"]
    for each in (2, envs):
        load = collections.Counter(node for rank in range(8) for node in placement.envs_of(rank)[:each])
        assert load == {"c": 6 * each, "d": 2 * each}
    assert envs == 16
    with pytest.raises(InputError, match="neither a GPU nor a rank, and there are 0"):
        place(CLUSTER[:2], config)

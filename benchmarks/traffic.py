"""Bytes that a rank sends in one optimiser step, with few and with many micro-batches. It receives as many.

The 7B recipes run on fake tensors and a fake process group, on one node and on two. Two real CPU ranks train the
tabletop policy at default settings. Collectives count as ring algorithms do. Fails if the traffic between nodes, that
of `8x80gb` or that of the real ranks grows with the number of micro-batches.
"""

import argparse
import functools
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from shaped import SHIPPED, on_ranks, open_job, roll_out, write_checkpoint
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from trace_7b import CPU, RECIPES, fake_rank, open_recipe

from vla_rl.config.recipe import changed
from vla_rl.episode import Chunk, Trajectory
from vla_rl.jobs import TRAIN
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.learner.training_rank import agree_on_sharding, free_memory
from vla_rl.learner.update import Update
from vla_rl.preflight.fitting import with_changes

SPLITS = (1, 4)  # micro-batches of one chunk, for the fake ranks


class Traffic(TorchDispatchMode):
    def __init__(self, ranks_per_node: int) -> None:
        super().__init__()
        self._ranks_per_node, self.sent = ranks_per_node, Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        assert "c10d_functional" not in func.namespace, f"{func} is not counted"
        if func.namespace == "c10d":
            self._count(func.__name__, args)
        return func(*args, **(kwargs or {}))

    def _count(self, name: str, args) -> None:
        group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
        ranks = dist.get_process_group_ranks(group)
        whole = max(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
        share = 1 if "alltoall" in name else (1 + ("allreduce" in name)) * (len(ranks) - 1) / len(ranks)
        crosses = len({rank // self._ranks_per_node for rank in ranks}) > 1
        self.sent["between" if crosses else "within"] += round(share * whole)


def of_a_step(traffic: Traffic, sharded, update, episodes) -> Counter:
    """From sharded weights to sharded weights, as in every optimiser step but the first after a rollout."""
    sharded.reshard()
    traffic.sent.clear()
    update([episodes])
    return traffic.sent.copy()


def on_fake_ranks(folder: Path, recipe: str, nodes: int, settings: list[str]) -> tuple[int, list[Counter]]:
    config, checkpoint = open_recipe(folder, recipe, nodes, settings)
    config, traffic = with_changes(config, {"train.micro_batch_chunks": 1}), Traffic(RECIPES[recipe][0])
    with fake_rank(config, checkpoint, traffic) as (sharded, update):
        sharded.gather()
        episodes = roll_out(sharded.policy, 1, 1)
        return sharded.zero_stage, [of_a_step(traffic, sharded, update, episodes * count) for count in SPLITS]


def on_a_real_rank(config, checkpoint, rank: int) -> list[int]:
    """With 12 chunks on one rank and 20 on the other, in one micro-batch and in 16."""
    config = with_changes(config, agree_on_sharding(config, TRAIN, checkpoint, CPU, free_memory(CPU, False), 2))
    sharded = ShardedPolicy(checkpoint.load(), CPU, config.precision, config.memory)
    sharded.gather()
    rng, blank = np.random.default_rng(rank), sharded.policy.blank_observation("pick up the red block")
    seen = [blank._replace(images=rng.integers(256, size=blank.images.shape, dtype=np.uint8)) for _ in range(20)]
    chunks = [Chunk(d.record, d.logprobs, 0.0, 4) for d in sharded.policy.decide(seen[: 12 + 8 * rank])]
    updates = [Update(sharded, with_changes(config, {"train.micro_batch_chunks": n}), checkpoint) for n in (16, 1)]
    with Traffic(2) as traffic:
        return [of_a_step(traffic, sharded, update, [(Trajectory(None, chunks), 1.0)]).total() for update in updates]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", metavar="key=value", nargs="*", default=[], help="for the fake ranks")
    parser.add_argument("--recipes", nargs="*", default=list(RECIPES))
    parser.add_argument("--nodes", nargs="*", type=int, default=[1, 2])
    parser.add_argument("--shape", default="7b")
    arguments, grows = parser.parse_args(), []
    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    with tempfile.TemporaryDirectory() as name:
        config, checkpoint = open_job(SHIPPED, "tabletop", ["ranks=2", "precision=float32", "env.max_steps=80"])
        config = changed(config, {"rollout.envs_per_actor": 64})
        large, small = on_ranks(functools.partial(on_a_real_rank, config, checkpoint), 2, Path(name))[0]
        print(f"Two CPU ranks: {large:,} bytes with one micro-batch, {small:,} with 16: {small / large:.2f} times")
        grows += ["the CPU ranks"] * (small > 1.5 * large)
        write_checkpoint(Path(name), arguments.shape, sparse=True)
        for recipe in arguments.recipes:
            for nodes in [nodes for nodes in arguments.nodes if nodes * RECIPES[recipe][0] > 1]:
                stage, (few, many) = on_fake_ranks(Path(name), recipe, nodes, arguments.settings)
                links = [f"{link} nodes {few[link] / 1e9:.4g} and {many[link] / 1e9:.4g} GB" for link in few]
                print(f"{recipe} on {nodes} nodes, ZeRO stage {stage}, {SPLITS} micro-batches: {'; '.join(links)}")
                must_stay = ["between"] + ["within"] * (recipe == "8x80gb")
                grows += [f"{recipe} {link} nodes" for link in must_stay if many[link] > few[link]]
    if grows:
        sys.exit(f"Traffic grows with the micro-batches: {', '.join(grows)}")


if __name__ == "__main__":
    main()

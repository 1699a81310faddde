"""Which node of a joined cluster gets which worker. Ray would wait for ever on a request that cannot be met."""

from collections.abc import Sequence
from typing import NamedTuple

from vla_rl.config.schema import ResolvedConfig
from vla_rl.errors import MachineError


class Node(NamedTuple):
    id: str
    name: str
    cores: int  # free, like the GPUs
    gpus: int
    has_gpus: bool


class Placement(NamedTuple):
    ranks: list[str]  # each rank's node
    envs: list[str]  # the env actors' nodes, round-robin; none if they run beside their ranks

    def envs_of(self, rank: int) -> list[str]:
        """This rank's share of them, assigned round-robin."""
        turns = -(-len(self.envs) // len(self.ranks))
        return [self.envs[(rank + turn * len(self.ranks)) % len(self.envs)] for turn in range(turns)]


def place(nodes: Sequence[Node], config: ResolvedConfig) -> Placement:
    """On as few nodes as possible. A node's ranks have consecutive numbers, so that shard groups stay within it."""
    on_gpus, most = config.device == "cuda", config.ray.ranks_per_node or config.ranks

    def capacity(node: Node) -> int:
        return min(node.cores, node.gpus if on_gpus else node.cores, most)

    ordered = sorted(nodes, key=lambda node: (-capacity(node), node.name, node.id))
    ranks = [node.id for node in ordered for _ in range(capacity(node))][: config.ranks]
    free = "; ".join(f"{node.name} has {node.cores} cores and {node.gpus} GPUs free" for node in ordered[:8])
    if len(ranks) < config.ranks:
        each = "a GPU and a core" if on_gpus else "a core"
        spread = f", at ray.ranks_per_node={most}" if config.ray.ranks_per_node else ""
        raise MachineError(
            f"ranks={config.ranks} needs {each} for each rank, and the cluster has room for {len(ranks)}{spread}: "
            f"{free}. Lower ranks, or add nodes."
        )
    if config.ray.env_nodes == "rank":
        return Placement(ranks, [])
    spare = [node for node in ordered if not node.has_gpus and node.cores and node.id not in ranks]
    if not spare:
        raise MachineError(
            f"ray.env_nodes=cpu needs 1 node with free cores and neither a GPU nor a rank, and there are 0: {free}. "
            "Add one, or set ray.env_nodes=rank."
        )
    # A core at a time, so that any number of actors loads the nodes in proportion.
    cores = sorted(((core + 0.5) / node.cores, node.id) for node in spare for core in range(node.cores))
    return Placement(ranks, [node for _, node in cores])

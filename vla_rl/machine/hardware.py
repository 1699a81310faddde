"""What there is to run on, and the settings that follow from it. Nothing here calls CUDA."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vla_rl.config.schema import Config
from vla_rl.errors import MachineError
from vla_rl.machine.gpus import count_gpus
from vla_rl.machine.host import Machine
from vla_rl.machine.placement import Node

_MAX_ACTORS = 32  # per rank, by default
ENOUGH_ACTORS = 8  # further actors gain less, so a rank gets them only if its memory is known to suffice
_CPU_RANKS_ALWAYS_ALLOWED = 4  # so that a laptop can try sharding


@dataclass(frozen=True)
class Hardware:
    cores: int
    gpus: int
    is_cluster: bool = False
    machine: Machine | None = None  # its limits, if it is this machine
    cpu_node_cores: int = 0  # on a GPU cluster's nodes that have no GPU

    @classmethod
    def of_cluster(cls, nodes: Sequence[Node]) -> "Hardware":
        cores, gpus = sum(node.cores for node in nodes), sum(node.gpus for node in nodes)
        return cls(cores, gpus, True, cpu_node_cores=sum(node.cores for node in nodes if gpus and not node.has_gpus))

    @classmethod
    def of_this_machine(cls) -> "Hardware":
        machine = Machine.read()
        return cls(machine.cores.amount, count_gpus(), machine=machine)

    def device(self, config: Config) -> str:
        return config.device if config.device != "auto" else "cuda" if self.gpus else "cpu"

    def cores_per_rank(self, ranks: int) -> int:
        most = ENOUGH_ACTORS if self.is_cluster else _MAX_ACTORS
        return min(max((self.cores - self.cpu_node_cores) // ranks, 1), most)

    def plan(self, config: Config, envs_per_actor: int) -> dict[str, Any]:
        """The settings that depend on the hardware. Ray would wait for ever on a request that cannot be met."""
        device = self.device(config)
        ranks = config.ranks or (max(self.gpus, 1) if device == "cuda" and not config.in_process else 1)
        where = "free on the Ray cluster" if self.is_cluster else "on this machine"
        if device == "cuda" and ranks > self.gpus:
            fix = f"Set ranks={self.gpus}" if self.gpus else "Check nvidia-smi and CUDA_VISIBLE_DEVICES"
            raise MachineError(
                f"ranks={ranks} needs {ranks} GPUs, and there are {self.gpus} {where}. {fix}, or device=cpu."
            )
        if ranks > (self.cores if self.is_cluster else max(self.cores, _CPU_RANKS_ALWAYS_ALLOWED)):
            raise MachineError(
                f"ranks={ranks} needs {ranks} cores, and there are {self.cores} cores and {self.gpus} GPUs {where}. "
                "Lower ranks."
            )
        per_actor = config.rollout.envs_per_actor or envs_per_actor
        if config.ray.env_nodes == "cpu" and self.cpu_node_cores:
            actors = max(self.cpu_node_cores // ranks, 1)
        else:
            actors = self.cores_per_rank(ranks)
        return {
            "device": device,
            "ranks": ranks,
            "precision": config.precision or ("bf16" if device == "cuda" else "float32"),
            "rollout.envs_per_actor": per_actor,
            "rollout.envs_per_rank": config.rollout.envs_per_rank or per_actor * actors,
        }

"""The bytes of tensors that one rank holds in each phase of a job. It mirrors learner/sharding.py, without torch."""

from vla_rl.config.schema import ResolvedConfig
from vla_rl.jobs import JobKind
from vla_rl.runs.retention import CheckpointBytes
from vla_rl.sizes import FILE_BYTES, Block, Sizes

Parts = dict[str, float]


def total(parts: Parts) -> int:
    return int(sum(parts.values()))


def peak(phases: dict[str, Parts]) -> int:
    return max(map(total, phases.values()), default=0)


class Tensors:
    def __init__(self, config: ResolvedConfig, kind: JobKind, sizes: Sizes) -> None:
        self._config, self._kind, self._sizes = config, kind, sizes
        self._ranks, self._envs = config.ranks, config.rollout.envs_per_rank
        self._group = config.memory.shard_group or config.ranks
        self._itemsize = 2 if config.precision == "bf16" else 4
        self._lora = config.model.lora_rank or 0
        self._stage = config.memory.zero_stage or (1 if self._lora else 3)  # by default, the least memory
        self._blocks = [*sizes.units, *sizes.rest]
        self.parameters = sum(block.count * block.parameters for block in self._blocks)
        self.trained = sum(block.count * self._trained(block) for block in self._blocks)
        frozen = sum(block.count * block.parameters for block in self._blocks if block.is_frozen)
        self.sharded = self.trained if self._lora else self.parameters - frozen
        self._unsharded = self.parameters if self._lora else frozen
        weights = 4 * self.sharded + (0 if self._lora else self._itemsize * frozen)
        self.checkpoint = CheckpointBytes(weights, optimizer=8 * self.trained)

    def on_device(self) -> dict[str, Parts]:
        """By phase. On the CPU the device is the host, and offloading moves nothing."""
        acting = self._envs * (max(block.working for block in self._blocks) + self._sizes.cache)
        if not self._kind.learns:
            return {"rollout": {"weights": self._itemsize * self.parameters, "activations": acting}}
        offloaded = self._offloaded()
        state: Parts = {name: 0 if name in offloaded else size for name, size in self._state().items()}
        without_gradients = state | {"gradients": 0}
        gathered = self._itemsize * self.sharded
        # The root is gathered last, through a buffer of its own size.
        gathering = self._itemsize * self._root()[0] * (self._group > 1)
        return {
            "rollout": without_gradients | {"gathered weights": gathered, "activations": max(acting, gathering)},
            "update": state | self._update(),
        }

    def on_host(self) -> dict[str, Parts]:
        on_cpu = self._config.device == "cpu"
        loading: dict[str, Parts] = {"loading": {"head checkpoints": self._sizes.unmapped}}
        if not self._kind.learns:
            return self.on_device() if on_cpu else loading
        offloaded = {name: size for name, size in self._state().items() if on_cpu or name in self._offloaded()}
        phases = self.on_device() if on_cpu else loading | {"update": offloaded}
        # A rank writes whole files: of weights, and then its share of Adam's moments.
        writing = min(max(self.checkpoint) / self._ranks, FILE_BYTES)
        return {**phases, "saving": offloaded | {"gradients": 0, "file being written": writing}}

    def _state(self) -> Parts:
        has_reference = self._kind.uses_reference(self._config) and not self._lora
        return {
            "frozen base": self._itemsize * self._unsharded,
            "weights": 4 * self.sharded / self._group,
            "gradients": 4 * self.trained / self._group,
            "Adam": 8 * self.trained / self._group,
            "reference": self._itemsize * self.sharded / self._group if has_reference else 0,
        }

    def _offloaded(self) -> tuple[str, ...]:
        parts = {"none": (), "optimizer": ("Adam",), "all": ("weights", "gradients", "Adam")}
        return parts[self._config.memory.offload] if self._config.device == "cuda" else ()

    def _update(self) -> Parts:
        begins, ends = self._backward_begins(), self._backward_ends()
        if self._stage == 3:
            return max(begins, ends, key=total)
        gathered: Parts = {"gathered weights": self._itemsize * self.sharded}
        if self._stage == 2:
            return max(begins | gathered, ends | gathered, key=total)
        # Each gradient is accumulated as soon as it is computed, so only the largest one counts.
        largest = max(self._trained(block) for block in self._sizes.rest or self._blocks)
        return begins | gathered | {"gradients": 4 * self.trained, "gradients in flight": self._itemsize * largest}

    def _backward_begins(self) -> Parts:
        """In memory: all activations, the weights of the root and of two FSDP units, and one unit's gradients."""
        recomputed = self._config.memory.activation_checkpointing
        units = [block for block in self._sizes.units if self._is_run(block)]
        kept = sum(block.count * (block.input if recomputed else self._kept(block)) for block in units)
        kept += sum(block.count * self._kept(block) for block in self._sizes.rest if self._is_run(block))
        kept += max((block.working + recomputed * self._kept(block) for block in units), default=0)
        unit = max((self._trained(block) if self._lora else block.parameters for block in units), default=0)
        chunks = self._config.train.micro_batch_chunks or 1  # `auto` takes whatever memory is left
        return {
            "gathered weights": self._itemsize * (self._root()[0] + unit * (1 + (self._group > 1))),
            "gradients in flight": (self._itemsize + 4) * unit,
            "activations": chunks * kept,
        }

    def _backward_ends(self) -> Parts:
        """The root's gradients are complete, are copied to float32, and are reduced."""
        _, trained = self._root()
        return {"gradients in flight": trained * (4 + max(self._itemsize, 4 / self._group))}

    def _root(self) -> tuple[int, int]:
        """Of the parameters outside the FSDP units: the number that is sharded, and the number that is trained."""
        trained = sum(block.count * self._trained(block) for block in self._sizes.rest)
        sharded = sum(block.count * block.parameters for block in self._sizes.rest if not block.is_frozen)
        return trained if self._lora else sharded, trained

    def _trained(self, block: Block) -> int:
        if not block.is_trained or not self._is_run(block):
            return 0
        return self._lora * block.adapted_widths if self._lora and not block.is_new else block.parameters

    def _is_run(self, block: Block) -> bool:
        """Whether the update runs it with gradients."""
        return not (block.is_vision and self._config.memory.freeze_vision)

    def _kept(self, block: Block) -> int:
        return block.kept_under_lora if self._lora else block.kept

"""What the core asks of a model. It knows nothing of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.checkpoint import Checkpoint
from vla_rl.checkpoints.merged_lora import read_updates, split_off
from vla_rl.errors import InputError, unknown
from vla_rl.platforms import Observation

if TYPE_CHECKING:
    from vla_rl.checkpoints.lora import Adapter

DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}


class Decision(NamedTuple):
    """A policy's answer to one observation."""

    actions: np.ndarray  # [chunk_length, action_size], unnormalised
    record: Any  # what `evaluate` needs; only the policy understands it
    logprobs: np.ndarray  # [chunk_length, ...]


class Policy(ABC):
    """Users call `predict` and `to_env`. The rest is for the trainer."""

    new_modules: Sequence[str] = ()  # names of those that the checkpoint lacked. Under LoRA they train whole
    has_train_mode: ClassVar[bool] = True  # `sft` learns with the module in train mode, for dropout and batch norm
    adapter: "Adapter | None" = None
    compute_device: torch.device | None = None  # set by the trainer, whose weights may wait elsewhere

    def __init__(self, module: nn.Module, checkpoint: Checkpoint) -> None:
        self.module = module.eval()  # with dropout or batch norm, an action's probability would not be repeatable
        self.checkpoint = checkpoint
        self.platform = checkpoint.platform
        self.cameras = self.platform.cameras[: checkpoint.settings.num_images]
        self.merged_updates = read_updates(checkpoint.folder, module)  # of the LoRA runs that it is the export of

    @abstractmethod
    def act(
        self,
        observations: Sequence[Observation],
        rngs: Sequence[np.random.Generator] | None = None,
        temperature: float = 1.0,
    ) -> Sequence[Decision]:
        """Samples each chunk with its own generator, or is greedy if there are none.

        A `vla_rl.utils.copies.Deferred` result lets the rollout start the next batch while the GPU computes this one.
        """

    def explore(
        self,
        observations: Sequence[Observation],
        rngs: Sequence[np.random.Generator],
        temperature: float,
        correlation: float,
    ) -> Sequence[Decision]:
        """Samples as `act` does, with correlated noise along a chunk where its checkpoint `correlates_noise`."""
        return self.act(observations, rngs, temperature)

    @abstractmethod
    def evaluate(self, records: Sequence[Any], temperature: float) -> tuple[Tensor, Tensor]:
        """Log-probabilities of recorded decisions, with gradients, and entropies: both [batch, chunk_length, ...]."""

    @abstractmethod
    def imitation_loss(self, observations: Sequence[Observation], actions: np.ndarray, smoothing: float) -> Tensor:
        """The loss of each observation, [batch], for unnormalised target chunks."""

    @abstractmethod
    def fsdp_units(self) -> list[nn.Module]:
        """The modules to shard one by one. Every pass must call each of them."""

    @abstractmethod
    def save_small_files(self, folder: Path) -> None:
        """All that a checkpoint needs beside `module.state_dict()`, which the core writes as Hugging Face shards."""

    def blank_observation(self, instruction: str = "") -> Observation:
        size = self.platform.image_size
        images = np.zeros((len(self.cameras), size, size, 3), np.uint8)
        return Observation(images, np.zeros(self.platform.proprio_size), instruction)

    def lora_layers(self) -> list[str]:
        """Names of the layers that LoRA adapts. A pass must call them, and not merely read their weights."""
        modules = self.module.named_modules()
        return [name for name, module in modules if type(module) is nn.Linear and module.weight.requires_grad]

    def compiled_blocks(self) -> list[nn.Module]:
        """The modules to compile one by one. A call must leave its arguments as they are."""
        return self.fsdp_units()

    def freeze_vision(self) -> None:
        """For `memory.freeze_vision`. From then on, records may hold features that `evaluate` need not compute."""
        raise InputError(
            f"Models of kind {self.checkpoint.settings.kind!r} cannot freeze their vision backbone. "
            "Set memory.freeze_vision=false."
        )

    @property
    def device(self) -> torch.device:
        return self.compute_device or next(self.module.parameters()).device

    def place(self, device: str | torch.device, precision: str) -> None:
        if precision not in DTYPES:
            raise unknown("precision", precision, DTYPES)
        self.split_merged_updates(precision)
        cast(self.module.modules(), torch.device(device), DTYPES[precision])

    def split_merged_updates(self, precision: str) -> None:
        """Call it before weights that will not train are cast."""
        self.merged_updates = split_off(self.module, self.merged_updates, DTYPES[precision])

    def predict(
        self,
        images: Any,
        instruction: str,
        proprio: Sequence[float] | np.ndarray | None = None,
        preprocess: bool = True,
    ) -> np.ndarray:
        """The greedy, unnormalised chunk: [chunk_length, action_size].

        `images` is one upright uint8 RGB frame, a list of them with the main camera first, or an env's
        `observation["images"]`. `preprocess=False` skips the platform's JPEG, Lanczos and crop steps.
        """
        frames, state = self.checked_inputs(images, proprio)
        preprocessor = self.checkpoint.preprocessor
        prepared = np.stack(list(map(preprocessor if preprocess else preprocessor.resize, frames)))
        return self.predict_batch([Observation(prepared, state, instruction)])[0]

    def predict_batch(self, observations: Sequence[Observation]) -> list[np.ndarray]:
        """As `predict`, for observations that are already preprocessed."""
        return [decision.actions for decision in self.act(observations)]

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """Turns what `predict` returns into the simulator's actions. On LIBERO that flips the gripper."""
        return self.platform.to_env(actions)

    def checked_inputs(self, images: Any, proprio: Any) -> tuple[list[np.ndarray], np.ndarray | None]:
        """The frames and the state that the model reads, of those that `predict` or the server was given."""
        return self._frames(images), self._checked_proprio(proprio) if self.checkpoint.settings.use_proprio else None

    def _frames(self, images: Any) -> list[np.ndarray]:
        if isinstance(images, Mapping):
            if missing := [camera for camera in self.cameras if camera not in images]:
                raise InputError(f"The policy reads the cameras {missing}, but images has only {list(images)}.")
            images = [images[camera] for camera in self.cameras]
        elif not isinstance(images, list | tuple) and np.ndim(images) != 4:
            images = [images]
        frames = [np.ascontiguousarray(image) for image in images]
        if len(frames) != len(self.cameras):
            raise InputError(f"Got {len(frames)} images, but the policy has num_images={len(self.cameras)}.")
        for frame in frames:
            if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
                raise InputError(f"An image must be uint8 RGB, [height, width, 3]. Got {frame.dtype} {frame.shape}.")
        return frames

    def _checked_proprio(self, proprio: Any) -> np.ndarray:
        state = np.asarray(proprio, dtype=np.float64)
        if state.shape != (self.platform.proprio_size,) or not np.isfinite(state).all():
            raise InputError(f"This checkpoint needs proprio, as {self.platform.proprio_size} finite numbers.")
        return state


def cast(modules: Iterable[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
    """Copies these modules' own parameters off their file. Buffers keep their type: RoPE needs float32."""
    for module in modules:
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.to(device, dtype, copy=True)
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))

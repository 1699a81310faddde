"""OpenVLA-OFT as the core sees it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from vla_rl.errors import RunError
from vla_rl.platforms import Observation
from vla_rl.policy import Decision, Policy

from .checkpoint import OFTCheckpoint
from .modeling import GeneratedChunk, OpenVLAOFT
from .processing import ActionTokens, Processor
from .weights import load_model


class Record(NamedTuple):
    observation: Observation
    tokens: np.ndarray  # [chunk_length, action_size] token ids


class OFTPolicy(Policy):
    module: OpenVLAOFT

    def __init__(self, checkpoint: OFTCheckpoint, random_weights: bool = False) -> None:
        super().__init__(load_model(checkpoint, random_weights), checkpoint)
        self.processor = Processor(checkpoint)
        self._ids = self.module.config.action_token_ids
        self.tokens = ActionTokens(self._ids)
        self._bounds = checkpoint.action_bounds
        self._chunk_shape = (self.platform.chunk_length, self.platform.action_size)
        self._small_files = checkpoint.small_files()  # read now: the folder may be gone by the time we save

    def act(
        self,
        observations: Sequence[Observation],
        rngs: Sequence[np.random.Generator] | None = None,
        temperature: float = 1.0,
    ) -> list[Decision]:
        sampling = {} if rngs is None else {"do_sample": True, "temperature": float(temperature)}
        config = GenerationConfig(return_dict_in_generate=True, **sampling)
        inputs = self.processor(observations, self.device)
        output = self.module.generate(**inputs, generation_config=config, rngs=rngs)  # type: ignore[arg-type]
        assert isinstance(output, GeneratedChunk) and output.scores is not None
        chosen = output.sequences[:, inputs["input_ids"].shape[1] :].unflatten(1, self._chunk_shape)
        logprobs = self._pick(output.scores.unflatten(1, self._chunk_shape).log_softmax(-1), chosen).cpu().numpy()
        if not np.isfinite(logprobs).all():
            raise RunError("The policy's logits are NaN or infinite. Check its weights, or lower the learning rate.")
        tokens = chosen.cpu().numpy()
        actions = self._bounds.unnormalize(self.tokens.decode(tokens))
        return [Decision(actions[i], Record(seen, tokens[i]), logprobs[i]) for i, seen in enumerate(observations)]

    def evaluate(self, records: Sequence[Record], temperature: float) -> tuple[Tensor, Tensor]:
        logprobs = self._logprobs([record.observation for record in records], temperature)
        chosen = torch.from_numpy(np.stack([record.tokens for record in records])).to(logprobs.device)
        return self._pick(logprobs, chosen), -(logprobs.exp() * logprobs).sum(-1)

    def imitation_loss(self, observations: Sequence[Observation], actions: np.ndarray, smoothing: float) -> Tensor:
        logprobs = self._logprobs(observations, 1.0)
        targets = self._bounds.normalize(actions)
        if not smoothing:
            return -self._pick(logprobs, torch.from_numpy(self.tokens.encode(targets)).to(self.device)).mean((1, 2))
        values = logprobs.new_tensor(self.tokens.decode(np.arange(self._ids.start, self._ids.stop)))
        labels = (-0.5 * ((logprobs.new_tensor(targets)[..., None] - values) / smoothing) ** 2).softmax(-1)
        return -(labels * logprobs).sum(-1).mean((1, 2))

    def fsdp_units(self) -> list[nn.Module]:
        # The head stays with the root: it is sliced and never called, so a unit of its own would not gather.
        return [*self.module.vision_backbone.used_blocks(), *self.module.language_model.model.layers]

    def save_small_files(self, folder: Path) -> None:
        for name, content in self._small_files.items():
            (folder / name).write_bytes(content)
        self.checkpoint.write_record(folder)

    def _logprobs(self, observations: Sequence[Observation], temperature: float) -> Tensor:
        """[batch, chunk_length, action_size, bins]."""
        logits = self.module(**self.processor(observations, self.device)).logits
        return (logits / temperature).log_softmax(-1).unflatten(1, self._chunk_shape)

    def _pick(self, logprobs: Tensor, tokens: Tensor) -> Tensor:
        return logprobs.gather(-1, tokens[..., None] - self._ids.start).squeeze(-1)

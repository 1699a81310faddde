"""OpenVLA-OFT: a whole chunk of action tokens from one pass through a Llama."""

import copy
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LlamaForCausalLM, LogitsProcessorList, PreTrainedModel
from transformers import TemperatureLogitsWarper as Temperature
from transformers import TopKLogitsWarper as TopK
from transformers import TopPLogitsWarper as TopP
from transformers.utils import ModelOutput

from .configuration import OpenVLAOFTConfig
from .vision import VisionBackbone

STOP_TOKEN_ID = 2


@dataclass
class ChunkOutput(ModelOutput):
    logits: Tensor  # float32 [batch, chunk tokens, bins]: the action rows of the head alone
    hidden_states: Tensor | None = None  # what the head read


@dataclass
class GeneratedChunk(ModelOutput):
    sequences: Tensor  # the prompt, then the chunk's token ids
    scores: Tensor | None = None  # the logits after the processors


class Projector(nn.ModuleDict):
    """Linear layers `fc1`, `fc2`, ... with GELU between them."""

    def __init__(self, *widths: int) -> None:
        super().__init__({f"fc{i}": nn.Linear(*pair) for i, pair in enumerate(itertools.pairwise(widths), 1)})

    def forward(self, x: Tensor) -> Tensor:
        first, *others = self.values()
        x = first(x)
        for layer in others:
            x = layer(nn.functional.gelu(x))
        return x


class OpenVLAOFT(PreTrainedModel):
    config: OpenVLAOFTConfig
    config_class = OpenVLAOFTConfig
    _supports_sdpa = True

    def __init__(self, config: OpenVLAOFTConfig) -> None:
        super().__init__(config)
        llama = config.llama_config()
        hidden = llama.hidden_size
        self.vision_backbone = VisionBackbone(config, film_size=hidden if config.use_film else 0)
        width = self.vision_backbone.width
        self.projector = Projector(width, 4 * width, hidden, hidden)
        self.proprio_projector = Projector(config.proprio_size, hidden, hidden) if config.proprio_size else None
        self.language_model = LlamaForCausalLM(llama)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Each part has initialised itself."""

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str], **settings: Any) -> "OpenVLAOFT":  # type: ignore[override]
        """Takes the arguments of `vla_rl.load_policy`. Transformers' own loader would miss the side files."""
        from vla_rl import load_policy

        model = load_policy(path, **settings).module
        assert isinstance(model, cls)
        return model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, pixel_values: Tensor, proprio: Tensor | None = None
    ) -> ChunkOutput:
        """`input_ids` are the prompts, from BOS to the closing space, padded on the left.

        The sequence is: BOS, patches, proprio, padding, the rest of the prompt, zeroed action slots, STOP.
        """
        embed = self.language_model.model.embed_tokens
        real = attention_mask.bool()
        prompt = embed(input_ids)
        batch, _, hidden = prompt.shape
        bos = embed(input_ids.gather(1, (~real).sum(1, keepdim=True)))
        stop = embed(input_ids.new_full((batch, 1), STOP_TOKEN_ID))

        language = None
        if self.config.use_film:
            language = ((prompt * real[..., None]).sum(1) + stop[:, 0]) / (real.sum(1, keepdim=True) + 1)
        before = [bos, self.projector(self.vision_backbone(pixel_values.to(prompt.dtype), language))]
        if self.proprio_projector is not None:
            assert proprio is not None
            before.append(self.proprio_projector(proprio.to(prompt.dtype))[:, None])
        slots = self.config.chunk_tokens
        sequence = torch.cat([*before, prompt[:, 1:], prompt.new_zeros(batch, slots, hidden), stop], dim=1)

        # A prompt token counts if the one before it is real, which also leaves out BOS in its old place.
        visible = nn.functional.pad(real[:, :-1], (sum(part.shape[1] for part in before), slots + 1), value=True)
        mask = visible[:, None, None, :].expand(-1, 1, visible.shape[1], -1)
        states = self.language_model.model(
            inputs_embeds=sequence,
            attention_mask=mask.tril() if self.config.attention == "causal" else mask,
            position_ids=visible.cumsum(1) - 1,
            use_cache=False,
        ).last_hidden_state
        # As in next-token prediction, each action token is read one position before its slot.
        states = states[:, -slots - 2 : -2].clone()  # FSDP warns of outputs that are views
        logits = nn.functional.linear(states, self.language_model.lm_head.weight[self.config.action_token_ids])
        return ChunkOutput(logits=logits.to(torch.float32, copy=True), hidden_states=states)

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        pixel_values: Tensor,
        proprio: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: LogitsProcessorList | None = None,
        rngs: Sequence[np.random.Generator] | None = None,
        **options: Any,
    ) -> Tensor | GeneratedChunk:
        """Decodes a chunk in one pass, so ranks need not keep in step. Processors see only the action bins.

        Row i draws its noise from `rngs[i]`, which makes a sample independent of its batch.
        """
        config = generation_config or GenerationConfig()
        if options:
            config = copy.deepcopy(config)
            if unused := config.update(**options):
                raise TypeError(f"generate() got unknown arguments: {', '.join(unused)}")
        if not attention_mask[:, -1].all():
            raise ValueError("Pad the prompts on the left.")
        logits = self(input_ids, attention_mask, pixel_values, proprio).logits

        scores = logits.flatten(0, 1)
        prompts = input_ids.repeat_interleave(logits.shape[1], dim=0)
        for processor in [*(logits_processor or ()), *_warpers(config)]:
            scores = processor(prompts, scores)
        scores = scores.view_as(logits)
        ranking = scores + _gumbel_noise(scores, rngs) if config.do_sample else scores
        sequences = torch.cat([input_ids, ranking.argmax(-1) + self.config.action_token_ids.start], dim=1)
        return GeneratedChunk(sequences=sequences, scores=scores) if config.return_dict_in_generate else sequences


def _warpers(config: GenerationConfig) -> list[Any]:
    """Only those asked for: Hugging Face's default of the top 50 would bias the samples."""
    if not config.do_sample:
        return []
    wanted = ((Temperature, config.temperature), (TopK, config.top_k), (TopP, config.top_p))
    return [warper(value) for warper, value in wanted if value]


def _gumbel_noise(scores: Tensor, rngs: Sequence[np.random.Generator] | None) -> Tensor:
    """Rounding in the logits flips far fewer Gumbel-max samples than inverse-CDF ones."""
    if rngs is None:
        uniform = torch.rand_like(scores)
    else:
        rows = [rng.random(tuple(scores.shape[1:]), dtype=np.float32) for rng in rngs]
        uniform = torch.from_numpy(np.stack(rows)).to(scores.device)
    return -torch.log(-torch.log(uniform.clamp_min(1e-20)))

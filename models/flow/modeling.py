"""The networks. A VLM reads the observation once, and an action expert reads its keys and values at every time."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.siglip.configuration_siglip import SiglipVisionConfig
from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer

from .architecture import Architecture
from .layers import DecoderLayer, Norm, rotation

T = TypeVar("T")
MIN_PERIOD, MAX_PERIOD = 0.004, 4.0  # of the time embedding


class Prefix(NamedTuple):
    """What the expert reads of a batch of observations. In each row, the real tokens come before any padding."""

    layers: list[tuple[Tensor, Tensor]]  # rotated keys, and values: [batch, kv_heads, tokens, head_size]
    lengths: Tensor  # [batch]


class VisionTower(nn.Module):
    """SigLIP without its pooling head. At a fixed image size, SmolVLM's tower is the same network."""

    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        config = SiglipVisionConfig(
            hidden_size=sizes.vision_width,
            intermediate_size=sizes.vision_mlp,
            num_attention_heads=sizes.vision_heads,
            attn_implementation="sdpa",
        )
        self.patch_embedding = nn.Conv2d(3, sizes.vision_width, sizes.patch_size, sizes.patch_size)
        self.position_embedding = _embedding(sizes.patches, sizes.vision_width)
        self.layers = nn.ModuleList(SiglipEncoderLayer(config) for _ in range(sizes.vision_depth))
        self.post_layernorm = nn.LayerNorm(sizes.vision_width, config.layer_norm_eps)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patch_embedding(pixels.to(self.patch_embedding.weight.dtype)).flatten(2).transpose(1, 2)
        hidden = patches.contiguous() + self.position_embedding.weight
        for layer in self.layers:
            hidden = layer(hidden, None)
        return self.post_layernorm(hidden)


class VLM(nn.Module):
    """All that the prefix depends on."""

    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.sizes = sizes
        self.vision = VisionTower(sizes)
        self.projector = nn.Linear(sizes.vision_width * sizes.pixel_shuffle**2, sizes.width, bias=not sizes.is_smolvla)
        self.embed_tokens = _embedding(sizes.vocabulary, sizes.width)
        if sizes.is_smolvla:
            self.state_proj = nn.Linear(sizes.padded_size, sizes.width)
        self.layers = nn.ModuleList(
            DecoderLayer(sizes, is_expert=False, only_keys=index == sizes.depth - 1) for index in range(sizes.depth)
        )

    def image_tokens(self, pixels: Tensor) -> Tensor:
        """From [batch, cameras, 3, size, size] to [batch, cameras, tokens, width]."""
        features, square = self.vision(pixels.flatten(0, 1)), self.sizes.pixel_shuffle
        side = math.isqrt(self.sizes.image_tokens)
        squares = features.unflatten(1, (side, square, side, square)).transpose(2, 3)
        return self.projector(squares.reshape(*pixels.shape[:2], side * side, -1))

    def forward(self, pixels: Tensor, tokens: Tensor, token_counts: Tensor, state: Tensor) -> Prefix:
        """`tokens` are padded on the right, to the longest prompt of the batch."""
        sizes, scale = self.sizes, math.sqrt(self.sizes.width)
        images = self.image_tokens(pixels).flatten(1, 2)
        hidden = torch.cat([images * scale if sizes.is_smolvla else images, self.embed_tokens(tokens) * scale], 1)
        lengths = images.shape[1] + token_counts
        positions = torch.arange(hidden.shape[1], device=hidden.device).expand(len(hidden), -1)
        mask = (positions < lengths[:, None])[:, None]
        if sizes.is_smolvla:
            # The state has the position after the text. It is stored first, so that the padding stays at the end.
            hidden = torch.cat([self.state_proj(state.to(hidden.dtype))[:, None], hidden], 1)
            positions = torch.cat([lengths[:, None], positions], 1)
            mask = functional.pad(mask.expand(-1, hidden.shape[1], -1), (1, 0))
            mask[:, 0, 0] = True  # of the prefix, only the state sees the state
            lengths = lengths + 1
        rope, layers = rotation(positions, sizes.head_size), []
        for layer in self.layers:
            keys, values, *output = layer(hidden, rope, mask)
            layers.append((keys, values))
            hidden = output[0] if output else hidden
        return Prefix(layers, lengths)


class Expert(nn.Module):
    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.sizes, width = sizes, sizes.expert_width
        self.action_in_proj = nn.Linear(sizes.padded_size, width)
        if sizes.family == "pi0":
            self.state_proj = nn.Linear(sizes.padded_size, width)
        self.time_mlp_in = nn.Linear(width if sizes.family == "pi05" else 2 * width, width)
        self.time_mlp_out = nn.Linear(width, width)
        self.layers = nn.ModuleList(
            DecoderLayer(sizes, is_expert=True, is_cross_attention=index % sizes.self_attention_every > 0)
            for index in range(sizes.depth)
        )
        self.norm = Norm(sizes, width, is_adaptive=sizes.family == "pi05")
        self.action_out_proj = nn.Linear(width, sizes.padded_size)

    def forward(self, prefix: Prefix, state: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """The float32 velocity of the noisy actions `x`, [batch, actions, padded_size], at the times `t`, [batch]."""
        hidden, time = self._embed(state, x, t)
        own = torch.arange(hidden.shape[1], device=x.device)
        sees_prefix = (torch.arange(prefix.layers[0][0].shape[2], device=x.device) < prefix.lengths[:, None])[:, None]
        sees_own = self._own_mask(own).expand(len(x), -1, -1)
        mask = torch.cat([sees_prefix.expand(-1, sees_own.shape[1], -1), sees_own], 2)
        after_prefix = rotation(prefix.lengths[:, None] + own, self.sizes.head_size), mask
        from_zero = rotation(own[None], self.sizes.head_size), sees_prefix
        for layer, keys_and_values in zip(self.layers, prefix.layers, strict=True):
            [hidden] = layer(hidden, *(from_zero if layer.is_cross_attention else after_prefix), keys_and_values, time)
        return self.action_out_proj(self.norm(hidden[:, -x.shape[1] :], time)[0]).to(torch.float32, copy=True)

    def _embed(self, state: Tensor, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tokens and, for pi0.5, the time that its norms read."""
        dtype = self.action_in_proj.weight.dtype
        tokens, time = self.action_in_proj(x.to(dtype)), _time_embedding(t, self.sizes.expert_width).to(dtype)
        if self.sizes.family == "pi05":
            return tokens, functional.silu(self._time_mlp(time))
        tokens = self._time_mlp(torch.cat([tokens, time[:, None].expand_as(tokens)], -1))
        if self.sizes.family == "pi0":
            tokens = torch.cat([self.state_proj(state.to(dtype))[:, None], tokens], 1)
        return tokens, None

    def _time_mlp(self, inputs: Tensor) -> Tensor:
        return self.time_mlp_out(functional.silu(self.time_mlp_in(inputs)))

    def _own_mask(self, index: Tensor) -> Tensor:
        """Which of the expert's own tokens each of them sees: [tokens or 1, tokens]."""
        if self.sizes.is_smolvla:
            return index[:, None] >= index
        if self.sizes.family == "pi0":  # its first token is the state, which sees no action
            return (index[:, None] > 0) | (index == 0)
        return torch.ones_like(index, dtype=torch.bool)[None]


class FlowModel(nn.Module):
    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.vlm, self.expert = VLM(sizes), Expert(sizes)
        # No action depends on these. They are kept because the original code does not load an export without them.
        head = nn.Linear(sizes.width if sizes.is_smolvla else sizes.expert_width, sizes.vocabulary, bias=False)
        self.unused = nn.ModuleDict({"norm": Norm(sizes, sizes.width), "lm_head": head}).requires_grad_(False)

    def forward(self, compute: Callable[[], T]) -> T:
        """Runs `compute`, which calls `vlm` and `expert` as often as it needs. To FSDP, that is a single pass."""
        return compute()


def _embedding(count: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.randn(count, width) / math.sqrt(width), freeze=False)


def _time_embedding(t: Tensor, width: int) -> Tensor:
    fractions = torch.linspace(0, 1, width // 2, dtype=torch.float64, device=t.device)
    angles = 2 * math.pi * t[:, None].double() / (MIN_PERIOD * (MAX_PERIOD / MIN_PERIOD) ** fractions)
    return torch.cat([angles.sin(), angles.cos()], -1)

"""One decoder layer for Gemma and Llama, whose keys and values go in and out as plain tensors.

transformers' layers write into a cache object, which activation checkpointing and FSDP cannot follow.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .architecture import Architecture

_ROPE_BASE = 10_000  # also in SmolVLA, whose backbone's config says 100,000


def rotation(positions: Tensor, head_size: int) -> Tensor:
    """RoPE's cosines and sines for positions [batch, tokens], as float32 [2, batch, 1, tokens, head_size / 2]."""
    exponents = torch.arange(0, head_size, 2, device=positions.device, dtype=torch.float32) / head_size
    angles = positions[:, None, :, None] / _ROPE_BASE**exponents
    return torch.stack([angles.cos(), angles.sin()])


def _rotate(heads: Tensor, rope: Tensor) -> Tensor:
    (first, second), (cos, sin) = heads.float().chunk(2, -1), rope
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)


class Norm(nn.Module):
    """RMSNorm. It returns the normalised input and, if it is adaptive, the gate of the branch that follows."""

    def __init__(self, sizes: Architecture, width: int, is_adaptive: bool = False) -> None:
        super().__init__()
        self.eps, self.offset = (1e-5, 0.0) if sizes.is_smolvla else (1e-6, 1.0)  # Gemma stores its scale minus 1
        if is_adaptive:
            self.dense = nn.Linear(width, 3 * width)
        else:
            self.weight = nn.Parameter(torch.full((width,), 1 - self.offset))

    def forward(self, hidden: Tensor, time: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        normalized = functional.rms_norm(hidden.float(), hidden.shape[-1:], eps=self.eps)
        if time is None:
            return (normalized * (self.offset + self.weight.float())).to(hidden.dtype), None
        scale, shift, gate = self.dense(time)[:, None].chunk(3, -1)
        return (normalized * (1 + scale.float()) + shift.float()).to(hidden.dtype), gate


class GatedMLP(nn.Module):
    def __init__(self, sizes: Architecture, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)
        self.activation = nn.SiLU() if sizes.is_smolvla else nn.GELU("tanh")

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(hidden)) * self.up_proj(hidden))


class Attention(nn.Module):
    def __init__(self, sizes: Architecture, width: int, source_width: int) -> None:
        super().__init__()
        self.head_size = sizes.head_size
        self.q_proj = nn.Linear(width, sizes.heads * sizes.head_size, bias=False)
        self.k_proj = nn.Linear(source_width, sizes.kv_heads * sizes.head_size, bias=False)
        self.v_proj = nn.Linear(source_width, sizes.kv_heads * sizes.head_size, bias=False)
        self.o_proj = nn.Linear(sizes.heads * sizes.head_size, width, bias=False)

    def split(self, projected: Tensor) -> Tensor:
        """To [batch, heads, tokens, head_size]."""
        return projected.unflatten(-1, (-1, self.head_size)).transpose(1, 2)

    def forward(self, hidden: Tensor, rope: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """`mask` is [batch, queries or 1, keys], and true where a query sees a key."""
        queries = _rotate(self.split(self.q_proj(hidden)), rope)
        # The heads that share a key become more queries of one head, so that keys and values are never repeated.
        grouped = queries.reshape(len(queries), keys.shape[1], -1, self.head_size)
        if mask.shape[1] > 1:
            mask = mask.repeat(1, queries.shape[1] // keys.shape[1], 1)
        attended = functional.scaled_dot_product_attention(grouped, keys, values, mask[:, None])
        return self.o_proj(_join(attended.reshape(queries.shape)))


def _join(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


class DecoderLayer(nn.Module):
    def __init__(
        self, sizes: Architecture, is_expert: bool, is_cross_attention: bool = False, only_keys: bool = False
    ) -> None:
        """With `only_keys` it stops at its keys and values, since nothing reads the output of the VLM's last layer."""
        super().__init__()
        width, inner = (sizes.expert_width, sizes.expert_mlp) if is_expert else (sizes.width, sizes.mlp)
        is_adaptive = is_expert and sizes.family == "pi05"
        self.is_cross_attention, self.only_keys = is_cross_attention, only_keys
        self.input_layernorm = Norm(sizes, width, is_adaptive)
        self.self_attn = Attention(sizes, width, sizes.kv_heads * sizes.head_size if is_cross_attention else width)
        self.post_attention_layernorm = Norm(sizes, width, is_adaptive)
        self.mlp = GatedMLP(sizes, width, inner)
        if only_keys:
            for unused in (self.self_attn.q_proj, self.self_attn.o_proj, self.post_attention_layernorm, self.mlp):
                unused.requires_grad_(False)

    def forward(
        self,
        hidden: Tensor,
        rope: Tensor,
        mask: Tensor,
        prefix: tuple[Tensor, Tensor] | None = None,
        time: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """A VLM layer returns its keys and values, and then its output. An expert layer returns only its output."""
        attention = self.self_attn
        normalized, gate = self.input_layernorm(hidden, time)
        if prefix is not None and self.is_cross_attention:
            keys = attention.split(attention.k_proj(_join(prefix[0])))
            values = attention.split(attention.v_proj(_join(prefix[1])))
        else:
            keys = _rotate(attention.split(attention.k_proj(normalized)), rope)
            values = attention.split(attention.v_proj(normalized))
            if prefix is not None:
                keys, values = torch.cat([prefix[0], keys], 2), torch.cat([prefix[1], values], 2)
        own = (keys, values.clone()) if prefix is None else ()  # FSDP warns of an output that is a view
        if self.only_keys:
            return own
        hidden = _add(hidden, attention(normalized, rope, keys, values, mask), gate)
        normalized, gate = self.post_attention_layernorm(hidden, time)
        return *own, _add(hidden, self.mlp(normalized), gate)


def _add(hidden: Tensor, branch: Tensor, gate: Tensor | None) -> Tensor:
    return hidden + (branch if gate is None else branch * gate)

"""Llama's pass for a whole chunk at once. It leaves out what the action head never reads."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaModel


class Rows(NamedTuple):
    """What every layer needs to know of the positions."""

    mask: Tensor  # [batch, 1, 1 or length, length]
    cos: Tensor  # [batch, length, 1, head size]
    sin: Tensor  # likewise, with the first half negated
    wanted: slice | None = None  # the positions to compute; the others give only keys and values


class ChunkLayer(LlamaDecoderLayer):
    """Without `rows` it is Hugging Face's own layer, so `language_model` still works as any Llama."""

    def forward(self, hidden_states: Tensor, *args: Any, rows: Rows | None = None, **kwargs: Any) -> Tensor:
        if rows is None:
            return super().forward(hidden_states, *args, **kwargs)
        attention, (mask, cos, sin, wanted) = self.self_attn, rows
        x, normed, heads = hidden_states, self.input_layernorm(hidden_states), (-1, attention.head_dim)
        keys = _rotated(attention.k_proj(normed).unflatten(2, heads), cos, sin)
        values = attention.v_proj(normed).unflatten(2, heads).transpose(1, 2)
        if (sharing := attention.num_key_value_groups) > 1:
            keys, values = keys.repeat_interleave(sharing, 1), values.repeat_interleave(sharing, 1)
        if wanted is not None:
            x, normed, cos, sin = x[:, wanted], normed[:, wanted].contiguous(), cos[:, wanted], sin[:, wanted]
            mask = mask if mask.shape[2] == 1 else mask[:, :, wanted]
        queries = _rotated(attention.q_proj(normed).unflatten(2, heads), cos, sin)
        mixed = nn.functional.scaled_dot_product_attention(queries, keys, values, mask)
        x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.post_attention_layernorm(x))


def read_states(llama: LlamaModel, sequence: Tensor, visible: Tensor, causal: bool, wanted: slice) -> Tensor:
    """`llama(...).last_hidden_state[:, wanted]`, where `visible` says which positions are not padding."""
    mask = visible[:, None, None, :]
    if causal:
        mask = mask.expand(-1, 1, visible.shape[1], -1).tril()
    cos, sin = (part[:, :, None] for part in llama.rotary_emb(sequence, visible.cumsum(1) - 1))
    first, second = sin.chunk(2, dim=-1)
    rows = Rows(mask, cos, torch.cat([-first, second], dim=-1))
    *layers, last = llama.layers
    for layer in layers:
        sequence = layer(sequence, rows=rows)
    return llama.norm(last(sequence, rows=rows._replace(wanted=wanted)))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE, from [batch, length, heads, head size] to [batch, heads, length, head size]."""
    return (x * cos + x.roll(x.shape[-1] // 2, dims=-1) * sin).transpose(1, 2)

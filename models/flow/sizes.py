"""Parameters, activations and FLOPs for `vla-rl plan`, from the architecture alone. It imports no torch."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from vla_rl.sizes import Block, Sizes, linear_layers

from .architecture import Architecture

if TYPE_CHECKING:
    from .checkpoint import FlowCheckpoint

_INSTRUCTION_TOKENS = 24  # of a typical instruction
_TOKENS_PER_STATE_NUMBER = 4  # in pi0.5's prompt: a space and up to three digits


def estimate_sizes(checkpoint: FlowCheckpoint, itemsize: int) -> Sizes:
    sizes, settings, cameras = checkpoint.architecture, checkpoint.settings, checkpoint.settings.num_images or 1
    in_prompt = {"task_state": checkpoint.platform.proprio_size, "task_padded_state": sizes.padded_size}
    text = _INSTRUCTION_TOKENS + _TOKENS_PER_STATE_NUMBER * in_prompt.get(str(settings.prompt), 0)
    prefix = cameras * sizes.image_tokens + min(text, sizes.max_tokens) + sizes.is_smolvla
    actions = checkpoint.platform.chunk_length + (sizes.family == "pi0")
    key_width, queries = sizes.kv_heads * sizes.head_size, sizes.heads * sizes.head_size
    cache = 2 * sizes.depth * prefix * key_width * itemsize

    vision = _vision_layers(sizes, cameras * sizes.patches * itemsize)
    vlm = _decoder_layers(sizes, sizes.depth, False, sizes.width, prefix, prefix, itemsize)
    self_attending = -(-sizes.depth // sizes.self_attention_every)
    expert = [
        _decoder_layers(sizes, count, True, source, actions, prefix + actions, itemsize)
        for count, source in ((self_attending, sizes.expert_width), (sizes.depth - self_attending, key_width))
        if count
    ]
    vision_flops = cameras * _flops(vision, sizes.patches, sizes.patches * sizes.vision_width)
    expert_flops = sum(_flops(block, actions, (prefix + actions) * queries) for block in expert)
    vlm_flops = _flops(replace(vlm, count=vlm.count - 1), prefix, prefix * queries)

    vlm_layers, (vlm_rest, expert_rest) = [vision, vlm], _outside_layers(sizes)
    prefix_flops = vision_flops + vlm_flops
    acting_flops = prefix_flops + checkpoint.denoising_steps * expert_flops
    if not settings.freeze_vlm:
        return Sizes(
            units=vlm_layers + expert,
            rest=vlm_rest + expert_rest,
            cache=cache,
            flops=acting_flops,
            vision_flops=vision_flops,
            update_flops=prefix_flops + expert_flops,
        )
    # In the update, any chunk may have to run the VLM. Then its prefix is copied into the micro-batch's.
    recomputing = max(block.working for block in vlm_layers) + 2 * cache
    return Sizes(
        units=expert,
        rest=[
            *_frozen(vlm_layers + vlm_rest),
            *expert_rest,
            Block(1, 0, kept=recomputing, kept_under_lora=recomputing),
        ],
        cache=cache * (3 if checkpoint.caches_prefix else 1),  # packing it for the records takes two copies
        flops=acting_flops,
        update_flops=expert_flops,
        frozen_flops=prefix_flops,
        record_cache=cache * checkpoint.caches_prefix,
    )


def _frozen(blocks: list[Block]) -> list[Block]:
    return [replace(block, is_trained=False, is_frozen=True, kept=0, kept_under_lora=0, input=0) for block in blocks]


def _flops(block: Block, tokens: int, attended: int) -> int:
    """`attended` is the number of keys times the width of the queries."""
    return block.count * tokens * (2 * block.parameters + 4 * attended)


def _expert_norm(sizes: Architecture) -> Block:
    width = sizes.expert_width
    return linear_layers((width, 3 * width)) if sizes.family == "pi05" else Block(1, width)


def _vision_layers(sizes: Architecture, row: int) -> Block:
    """`row` is the bytes of one number for each patch of an observation."""
    width, inner = sizes.vision_width, sizes.vision_mlp
    linears, kept = linear_layers(*[(width, width)] * 4, (width, inner), (inner, width)), row * (8 * width + 2 * inner)
    return replace(
        linears,
        count=sizes.vision_depth,
        parameters=linears.parameters + 4 * width,
        kept=kept,
        kept_under_lora=kept,
        input=row * width,
        working=row * (4 * width + 2 * inner),
        is_vision=True,
    )


def _decoder_layers(
    sizes: Architecture, count: int, is_expert: bool, source: int, tokens: int, keys: int, itemsize: int
) -> Block:
    """`source` is the width of what the keys and values are projected from."""
    width, inner = (sizes.expert_width, sizes.expert_mlp) if is_expert else (sizes.width, sizes.mlp)
    queries, key_width = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
    linears = linear_layers(*[(width, queries), (source, key_width)] * 2, *[(width, inner)] * 3, bias=False)
    norm = _expert_norm(sizes) if is_expert else Block(1, width)
    # Each norm's input and result in float32, and its output; queries and their result; the MLP's four; keys, values.
    kept = tokens * (16 * width + itemsize * (2 * width + 3 * queries + 4 * inner)) + 2 * itemsize * keys * key_width
    return Block(
        count,
        linears.parameters + 2 * norm.parameters,
        linears.adapted_widths + 2 * norm.adapted_widths,
        kept=kept,
        kept_under_lora=kept,
        input=itemsize * (tokens * width + 2 * keys * key_width),
        working=tokens * itemsize * (5 * width + 3 * inner),
    )


def _outside_layers(sizes: Architecture) -> tuple[list[Block], list[Block]]:
    """The weights outside the transformer layers: the VLM's, with the unused head, and the expert's."""
    width, padded = sizes.expert_width, sizes.padded_size
    vlm = [
        Block(1, (3 * sizes.patch_size**2 + 3 + sizes.patches) * sizes.vision_width, is_vision=True),
        linear_layers((sizes.vision_width * sizes.pixel_shuffle**2, sizes.width), bias=not sizes.is_smolvla),
        Block(1, sizes.vocabulary * sizes.width),
        linear_layers(*[(padded, sizes.width)] * sizes.is_smolvla),
        Block(1, sizes.width + sizes.vocabulary * (sizes.width if sizes.is_smolvla else width), is_trained=False),
    ]
    time = (width if sizes.family == "pi05" else 2 * width, width)
    inputs = [(padded, width)] * (2 if sizes.family == "pi0" else 1)
    return vlm, [linear_layers(*inputs, time, (width, width), (width, padded)), _expert_norm(sizes)]

"""The model's sizes from config.json alone. Activations follow what autograd keeps of modeling.py's forward pass."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from vla_rl.sizes import Block, Sizes, linear_layers

from .schemas import Llama

if TYPE_CHECKING:
    from .checkpoint import OFTCheckpoint

_PROMPT_TOKENS = 32  # LIBERO's longest prompts have about as many
_TOWERS: dict[str, dict[str, Any]] = {  # timm's own arguments, since the driver does not import timm
    "vit_large_patch14_reg4_dinov2": {"depth": 24, "embed_dim": 1024, "mlp_ratio": 4, "init_values": 1e-5, "prefix": 5},
    "vit_so400m_patch14_siglip_224": {"depth": 27, "embed_dim": 1152, "mlp_ratio": 3.7362, "pooled": True},
}


def sizes_of(checkpoint: OFTCheckpoint, itemsize: int) -> Sizes | None:
    """`itemsize` is that of the compute dtype, in bytes. None for vision towers other than OpenVLA's."""
    config, settings, platform = checkpoint.config, checkpoint.settings, checkpoint.platform
    names = [name.partition(".")[0] for name in config["timm_model_ids"]]
    if not set(names) <= set(_TOWERS):
        return None
    towers = [_TOWERS[name] | own for name, own in zip(names, config.get("timm_model_kwargs", [{}, {}]), strict=True)]
    llama, images = Llama(**config.get("text_config") or {}), settings.num_images or 1
    hidden, width = llama.hidden_size, sum(tower["embed_dim"] for tower in towers)
    film = hidden if checkpoint.files.has_film() else 0
    per_image = (platform.image_size // towers[0].get("patch_size", 14)) ** 2
    patches, slots = images * per_image, platform.chunk_length * platform.action_size
    tokens = patches + _PROMPT_TOKENS + slots
    blocks, around_blocks = zip(*(_tower(tower, per_image, images, film, itemsize) for tower in towers), strict=True)

    vision_projector = linear_layers(*pairwise([width, 4 * width, hidden, hidden]))
    projecting = itemsize * patches * (9 * width + 2 * hidden)
    choices = llama.vocab_size if checkpoint.autoregressive else config.get("n_action_bins", 256)
    reading = tokens * hidden * (4 + 3 * itemsize) + 4 * 4 * slots * choices
    pixels = (4 + itemsize) * images * 6 * platform.image_size**2
    rest = [
        *(block for pair in around_blocks for block in pair),
        Block(1, 0, kept=pixels, kept_under_lora=pixels, is_vision=True),
        replace(vision_projector, kept=projecting, kept_under_lora=projecting),
        Block(1, llama.vocab_size * hidden, is_vision=bool(film)),  # FiLM's input, and frozen with it
        Block(1, hidden, kept=reading, kept_under_lora=reading),
        Block(1, llama.vocab_size * hidden, is_trained=settings.head != "l1"),
    ]
    if settings.use_proprio:
        projector = linear_layers((platform.proprio_size, hidden), (hidden, hidden))
        rest.append(replace(projector, is_new=settings.adapt))
    if settings.head == "l1":
        inputs = platform.action_size * hidden
        head = linear_layers((inputs, hidden), (hidden, hidden), (hidden, hidden), (hidden, platform.action_size))
        rest.append(replace(head, parameters=head.parameters + 2 * inputs + 6 * hidden, is_new=settings.adapt))

    head_size = llama.head_dim or hidden // llama.num_attention_heads
    queries = head_size * llama.num_attention_heads
    keys = head_size * (llama.num_key_value_heads or llama.num_attention_heads)
    pt_files = [checkpoint.folder / name for name in set(checkpoint.weight_files()) - set(checkpoint.files.shards())]
    layers = _llama_layer(llama, queries, keys, tokens, itemsize)
    vision = sum(
        images * _flops(block, per_image + tower.get("prefix", 0), tower["embed_dim"])
        for block, tower in zip(blocks, towers, strict=True)
    )
    return Sizes(
        units=[*blocks, layers],
        rest=rest,
        features=itemsize * patches * width,
        cache=2 * llama.num_hidden_layers * tokens * keys * itemsize if checkpoint.autoregressive else 0,
        # FiLM's layers are merged in float32, beside what was read.
        unmapped=sum(file.stat().st_size for file in pt_files if file.is_file()) * (3 if film else 1),
        flops=vision + 2 * patches * vision_projector.parameters + _flops(layers, tokens, queries),
        vision_flops=vision,
    )


def _flops(block: Block, tokens: int, attention_width: int) -> int:
    return block.count * tokens * (2 * block.parameters + 4 * tokens * attention_width)


def _llama_layer(llama: Llama, queries: int, keys: int, tokens: int, itemsize: int) -> Block:
    hidden, inner = llama.hidden_size, llama.intermediate_size
    attention = [(hidden, queries), (hidden, keys), (hidden, keys), (queries, hidden)]
    linears = linear_layers(*attention, *[(hidden, inner)] * 3, bias=False)
    # Each norm's input in float32 and its output; queries, keys, values and result; the mask; the MLP's four.
    frozen = tokens * (2 * 4 * hidden + itemsize * (2 * hidden + 4 * queries + tokens + 4 * inner))
    return Block(
        llama.num_hidden_layers,
        linears.parameters + 2 * hidden,
        linears.adapted_widths,
        kept=frozen + tokens * itemsize * 2 * hidden,
        kept_under_lora=frozen,
        input=tokens * itemsize * hidden,
        working=tokens * itemsize * (5 * hidden + 3 * inner),
    )


def _tower(
    tower: dict[str, Any], patches: int, images: int, film: int, itemsize: int
) -> tuple[Block, tuple[Block, Block]]:
    """The blocks in use, then the embeddings and the unused layers after the one that gives the features."""
    width, prefix = tower["embed_dim"], tower.get("prefix", 0)
    inner, scales = int(width * tower["mlp_ratio"]), 2 * bool(tower.get("init_values"))
    mlp = [(width, inner), (inner, width)]
    linears = linear_layers((width, 3 * width), (width, width), *mlp, *[(film, width)] * (2 if film else 0))
    row = itemsize * images * (patches + prefix)
    frozen = row * ((9 if film else 8) * width + 2 * inner)
    block = Block(
        tower["depth"] - 1,
        linears.parameters + (4 + scales) * width,
        linears.adapted_widths,
        kept=frozen + row * scales * width,
        kept_under_lora=frozen,
        input=row * width,
        working=row * (4 * width + 2 * inner),
        is_vision=True,
    )
    embeddings = (3 * tower.get("patch_size", 14) ** 2 + 1 + patches + prefix) * width
    pool = linear_layers((width, width), (width, 2 * width), (width, width), *mlp).parameters + 3 * width
    unused = block.parameters + 2 * width + (pool if tower.get("pooled") else 0)
    return block, (Block(1, embeddings, is_vision=True), Block(1, unused, is_vision=True, is_trained=False))

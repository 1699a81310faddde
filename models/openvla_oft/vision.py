"""The two ViTs, DINOv2 and SigLIP, under their published parameter names."""

from typing import Any

import timm
import torch
from torch import Tensor, nn

from vla_rl.errors import InputError

from .configuration import OpenVLAOFTConfig


class LayerScale(nn.Module):
    """timm's, except for the name of its parameter."""

    def __init__(self, gamma: nn.Parameter) -> None:
        super().__init__()
        self.scale_factor = gamma

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale_factor


class Block(nn.Module):
    """A timm block, with FiLM between its two halves if `film_size` is not 0."""

    def __init__(self, block: Any, width: int, film_size: int) -> None:
        super().__init__()
        self.norm1, self.attn, self.norm2, self.mlp = block.norm1, block.attn, block.norm2, block.mlp
        self.ls1, self.ls2 = (LayerScale(ls.gamma) if hasattr(ls, "gamma") else ls for ls in (block.ls1, block.ls2))
        if film_size:
            self.scale, self.shift = nn.Linear(film_size, width), nn.Linear(film_size, width)

    def forward(self, x: Tensor, language: Tensor | None) -> Tensor:
        x = x + self.ls1(self.attn(self.norm1(x)))
        if language is not None:
            x = x * (1 + self.scale(language)[:, None]) + self.shift(language)[:, None]
        return x + self.ls2(self.mlp(self.norm2(x)))


def _tower(name: str, sizes: dict[str, Any], image_size: int, film_size: int) -> Any:
    if not timm.is_model(name):
        raise InputError(f"config.json asks for the vision tower {name!r}. It must be one of timm's own ViTs.")
    tower: Any = timm.create_model(name, pretrained=False, num_classes=0, img_size=image_size, **sizes)
    tower.blocks = nn.ModuleList(Block(block, tower.embed_dim, film_size) for block in tower.blocks)
    # Checkpoints hold these, but the features are read before them.
    for unused in (tower.blocks[-1], tower.norm, tower.attn_pool):
        if unused is not None:
            unused.requires_grad_(False)
    return tower


class VisionBackbone(nn.Module):
    def __init__(self, config: OpenVLAOFTConfig, film_size: int) -> None:
        super().__init__()
        towers = zip(config.timm_model_ids, config.timm_model_kwargs, config.image_sizes, strict=True)
        self.featurizer, self.fused_featurizer = (_tower(*tower, film_size) for tower in towers)
        self.width: int = self.featurizer.embed_dim + self.fused_featurizer.embed_dim

    def used_blocks(self) -> list[nn.Module]:
        return [*self.featurizer.blocks[:-1], *self.fused_featurizer.blocks[:-1]]

    def forward(self, pixel_values: Tensor, language: Tensor | None = None) -> Tensor:
        """[batch, 6 * images, size, size] to [batch, images * patches, width]."""
        batch = len(pixel_values)
        images = pixel_values.unflatten(1, (-1, 6)).flatten(0, 1)
        if language is not None:
            language = language.repeat_interleave(len(images) // batch, dim=0)
        features = []
        for tower, pixels in zip((self.featurizer, self.fused_featurizer), images.split(3, dim=1), strict=True):
            x = tower._pos_embed(tower.patch_embed(pixels)).contiguous()  # or each block would inherit its strides
            for block in list(tower.blocks)[:-1]:
                x = block(x, language)
            features.append(x[:, tower.num_prefix_tokens :])
        return torch.cat(features, dim=-1).reshape(batch, -1, self.width)

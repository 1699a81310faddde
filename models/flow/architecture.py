"""The sizes that a network is built from. It imports no torch."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from vla_rl.config.validation import Settings

Family = Literal["pi0", "pi05", "smolvla"]
Size = Annotated[int, Field(ge=1, le=1 << 20)]
Depth = Annotated[int, Field(ge=1, le=256)]


class Architecture(Settings):
    family: Family
    image_size: Annotated[int, Field(ge=2, le=4096)]
    patch_size: Size
    pixel_shuffle: Size = 1  # a square of this many patches per side becomes one token
    vision_width: Size
    vision_mlp: Size
    vision_depth: Depth
    vision_heads: Size
    vocabulary: Size
    width: Size  # of the VLM's language model
    mlp: Size
    expert_width: Size
    expert_mlp: Size
    # The language model and the action expert share these.
    depth: Depth
    heads: Size
    kv_heads: Size
    head_size: Size
    self_attention_every: Depth = 1  # the expert's other layers attend only to the prefix
    padded_size: Size = 32  # states and actions are padded with zeros to this many numbers
    max_tokens: Size  # of the prompt

    @model_validator(mode="after")
    def _sizes_divide(self) -> Self:
        multiples = {
            "image_size": self.patch_size * self.pixel_shuffle,
            "vision_width": self.vision_heads,
            "heads": self.kv_heads,
            "head_size": 2,
            "expert_width": 2,
        }
        for name, factor in multiples.items():
            if getattr(self, name) % factor:
                raise ValueError(f"{name}={getattr(self, name)} must be a multiple of {factor}.")
        return self

    @property
    def is_smolvla(self) -> bool:
        return self.family == "smolvla"

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def image_tokens(self) -> int:
        return self.patches // self.pixel_shuffle**2


_PI0 = Architecture(
    family="pi0",
    image_size=224,
    patch_size=14,
    vision_width=1152,
    vision_mlp=4304,
    vision_depth=27,
    vision_heads=16,
    vocabulary=257_152,
    width=2048,
    mlp=16_384,
    expert_width=1024,
    expert_mlp=4096,
    depth=18,
    heads=8,
    kv_heads=1,
    head_size=256,
    max_tokens=48,
)
FULL_SIZE: dict[str, Architecture] = {
    "pi0": _PI0,
    "pi05": _PI0.model_copy(update={"family": "pi05", "max_tokens": 200}),
    "smolvla": Architecture(  # lerobot/smolvla_base
        family="smolvla",
        image_size=512,
        patch_size=16,
        pixel_shuffle=4,
        vision_width=768,
        vision_mlp=3072,
        vision_depth=12,
        vision_heads=12,
        vocabulary=49_280,
        width=960,
        mlp=2560,
        expert_width=720,
        expert_mlp=2048,
        depth=16,
        heads=15,
        kv_heads=5,
        head_size=64,
        self_attention_every=2,
        max_tokens=48,
    ),
}

"""What a checkpoint's JSON files may hold. The limits allow any real model, and keep a bad file from causing a hang."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from vla_rl.errors import InputError

Depth = Annotated[int, Field(ge=1, le=256)]
Heads = Annotated[int, Field(ge=1, le=1024)]
Width = Annotated[int, Field(ge=1, le=1 << 17)]
Tokens = Annotated[int, Field(ge=0, le=1 << 20)]
Pixels = Annotated[int, Field(ge=2, le=2048)]
Positive = Annotated[float, Field(gt=0)]
_PAIR, _RGB = Field(min_length=2, max_length=2), Field(min_length=3, max_length=3)
_MAX_PATCHES_PER_SIDE = 128


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @classmethod
    def check(cls, content: dict[str, Any], file: Path) -> None:
        try:
            cls.model_validate(content)
        except ValidationError as error:
            problem = error.errors()[0]
            place = f"{'.'.join(map(str, problem['loc']))}={problem['input']!r:.60}: " if problem["loc"] else ""
            raise InputError(
                f"In {file}: {place}{problem['msg'].removeprefix('Value error, ')}. Fix it, or download it again."
            ) from None


class Rope(Schema):
    rope_theta: Positive = 10000.0


class Llama(Schema):
    """A checkpoint picks these sizes and nothing else: other keys can make transformers fetch and run code."""

    vocab_size: Tokens = 32064
    hidden_size: Width = 4096
    intermediate_size: Width = 11008
    num_hidden_layers: Depth = 32
    num_attention_heads: Heads = 32
    num_key_value_heads: Heads | None = None
    head_dim: Annotated[int, Field(ge=2, le=1024)] | None = None
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    rope_parameters: Rope | None = None
    pad_token_id: Tokens | None = 32000
    initializer_range: Annotated[float, Field(ge=0, le=1)] = 0.02

    @model_validator(mode="after")
    def _sizes_agree(self) -> "Llama":
        heads = self.num_attention_heads
        if self.hidden_size % heads or heads % (self.num_key_value_heads or heads):
            raise ValueError("num_attention_heads must divide hidden_size, and be a multiple of num_key_value_heads")
        if (self.pad_token_id or 0) >= self.vocab_size:
            raise ValueError("pad_token_id must be below vocab_size")
        return self


class Tower(Schema):
    """timm's other arguments can load files."""

    model_config = ConfigDict(extra="allow")  # so as to name them

    depth: Depth = 24
    embed_dim: Width = 1024
    num_heads: Heads = 16
    patch_size: Pixels = 14
    mlp_ratio: Annotated[float, Field(gt=0, le=64)] = 4.0
    init_values: float | None = None


class Architecture(Schema):
    """config.json."""

    text_config: Llama | None = None
    timm_model_ids: Annotated[list[str], _PAIR]
    timm_model_kwargs: Annotated[list[Tower], _PAIR] = [Tower(), Tower()]
    image_sizes: Annotated[list[Pixels], _PAIR] = [224, 224]
    n_action_bins: Annotated[int, Field(ge=2)] = 256
    pad_to_multiple_of: Tokens = 64
    norm_stats: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _towers_load_no_files(self) -> "Architecture":
        for name, tower in zip(self.timm_model_ids, self.timm_model_kwargs, strict=True):
            if not name.startswith("vit_") or ":" in name or tower.model_extra:
                raise ValueError(
                    f"the vision tower {name!r:.80} must be one of timm's own ViTs, with at most these arguments: "
                    f"{', '.join(Tower.model_fields)}"
                )
        return self

    @model_validator(mode="after")
    def _sizes_agree(self) -> "Architecture":
        if self.n_action_bins + self.pad_to_multiple_of > (self.text_config or Llama()).vocab_size:
            raise ValueError("n_action_bins and pad_to_multiple_of do not fit in vocab_size")
        if self.image_sizes[0] != self.image_sizes[1]:
            raise ValueError("the two image_sizes must be equal")
        if not all(1 <= self.image_sizes[0] // t.patch_size <= _MAX_PATCHES_PER_SIDE for t in self.timm_model_kwargs):
            raise ValueError(f"an image must be from 1 to {_MAX_PATCHES_PER_SIDE} times patch_size wide")
        return self


class PeftConfig(Schema):
    """adapter_config.json, of an adapter that other code trained."""

    peft_type: Literal["LORA"]
    base_model_name_or_path: Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=4000)] | None = None
    lora_alpha: Positive
    use_rslora: bool | None = None
    use_dora: bool | None = None
    fan_in_fan_out: bool | None = None
    alpha_pattern: dict[str, Any] | None = None
    init_lora_weights: bool | str | None = None

    @model_validator(mode="after")
    def _is_plain_lora(self) -> "PeftConfig":
        unusual = [key for key in ("use_dora", "fan_in_fan_out", "alpha_pattern") if getattr(self, key)]
        # PiSSA and its like also change the base's weights.
        unusual += ["init_lora_weights"] * (self.init_lora_weights not in (None, True, False, "gaussian"))
        if unusual:
            raise ValueError(f"this adapter uses {unusual[0]}, so only peft's merge_and_unload() can merge it")
        return self

    def scale(self, rank: int) -> float:
        return self.lora_alpha / (rank**0.5 if self.use_rslora else rank)


class PixelConstants(Schema):
    mean: Annotated[list[float], _RGB]
    std: Annotated[list[Positive], _RGB]


class Preprocessor(Schema):
    """preprocessor_config.json."""

    tvf_normalize_params: Annotated[list[PixelConstants], _PAIR]

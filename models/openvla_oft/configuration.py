"""The model's Hugging Face config: OpenVLA's published keys, and the settings that they omit."""

from collections.abc import Sequence
from typing import Any

from transformers import LlamaConfig, PreTrainedConfig

from .schemas import Llama

PUBLISHED_KEYS = (
    "text_config",
    "timm_model_ids",
    "timm_model_kwargs",
    "image_sizes",
    "n_action_bins",
    "pad_to_multiple_of",
)


class OpenVLAOFTConfig(PreTrainedConfig):
    model_type = "openvla"

    def __init__(
        self,
        text_config: dict[str, Any] | None = None,
        timm_model_ids: Sequence[str] = ("vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"),
        timm_model_kwargs: Sequence[dict[str, Any]] = ({}, {}),
        image_sizes: Sequence[int] = (224, 224),
        n_action_bins: int = 256,
        pad_to_multiple_of: int = 64,
        chunk_tokens: int = 56,
        proprio_size: int = 0,
        use_film: bool = False,
        attention: str = "bidirectional",
        stop_token: bool = True,
        l1_action_size: int = 0,  # 0 for the token head
        **kwargs: Any,
    ) -> None:
        given: dict[str, Any] = {"vocab_size": 32064, "pad_token_id": 32000} | (text_config or {})
        self.llama = {key: given[key] for key in Llama.model_fields if key in given}
        self.timm_model_ids = list(timm_model_ids)
        self.timm_model_kwargs = list(timm_model_kwargs)
        self.image_sizes = list(image_sizes)
        self.n_action_bins = n_action_bins
        self.pad_to_multiple_of = pad_to_multiple_of
        self.chunk_tokens = chunk_tokens
        self.proprio_size = proprio_size
        self.use_film = use_film
        self.attention = attention
        self.stop_token = stop_token
        self.l1_action_size = l1_action_size
        super().__init__(**kwargs)

    def llama_config(self) -> LlamaConfig:
        # Flash attention takes no mask of ours, and is always causal.
        settings: dict[str, Any] = self.llama | {"attn_implementation": "sdpa"}
        return LlamaConfig(**settings)

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> PreTrainedConfig:
        """The decoding loop sizes its cache by this."""
        return self.llama_config() if decoder else self

    @property
    def action_token_ids(self) -> slice:
        """The last ids of the real vocabulary. Padding rows follow them."""
        end = self.llama["vocab_size"] - self.pad_to_multiple_of
        return slice(end - self.n_action_bins, end)

"""Tensor names: those of `FlowModel`, and those that LeRobot and openpi save. It imports no torch."""

from collections.abc import Collection, Mapping
from typing import Any, Self, TypeVar

from vla_rl.config.validation import Settings
from vla_rl.errors import InputError

from .architecture import Family

T = TypeVar("T")
Shapes = dict[str, list[int]]
EMBEDDING = "vlm.embed_tokens.weight"
_PALIGEMMA, _GEMMA_EXPERT = "paligemma_with_expert.paligemma.", "paligemma_with_expert.gemma_expert."
_TIED_HEAD, _STORED_EMBEDDING = f"{_PALIGEMMA}lm_head.weight", f"{_PALIGEMMA}model.language_model.embed_tokens.weight"
_SMOLVLM = "vlm_with_expert.vlm."


class Naming(Settings):
    """How the names differ between releases of the original code. The defaults are openpi's."""

    has_model_prefix: bool = False
    has_vision_model: bool = True  # in the names of a pi model's vision tower
    has_embedding: bool = False  # otherwise PaliGemma's embedding is stored only as the head that it is tied to

    @classmethod
    def of(cls, names: Collection[str]) -> Self:
        return cls(
            has_model_prefix=any(name.startswith("model.") for name in names),
            has_vision_model=any(".vision_model." in name for name in names),
            has_embedding=any(name.endswith(_STORED_EMBEDDING) for name in names),
        )

    def to_published(self, tensors: Mapping[str, T], family: Family) -> dict[str, T]:
        """If PaliGemma's embedding is stored under two names, both get the same object."""
        renamed = _rename(tensors, self._prefixes(family))
        if family != "smolvla":
            renamed[_TIED_HEAD] = renamed[_STORED_EMBEDDING] if self.has_embedding else renamed.pop(_STORED_EMBEDDING)
        return {"model." * self.has_model_prefix + name: tensor for name, tensor in renamed.items()}

    def from_published(self, tensors: Mapping[str, T], family: Family) -> dict[str, T]:
        """Names that are already those of `FlowModel` stay as they are."""
        bare = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
        if _TIED_HEAD in bare:  # newer LeRobot stores both, and never trains the head
            bare.setdefault(_STORED_EMBEDDING, bare.pop(_TIED_HEAD))
        return _rename(bare, {theirs: ours for ours, theirs in self._prefixes(family).items()})

    def _prefixes(self, family: Family) -> dict[str, str]:
        if family == "smolvla":
            tower, text = f"{_SMOLVLM}model.vision_model.", f"{_SMOLVLM}model.text_model."
            projector, expert = f"{_SMOLVLM}model.connector.modality_projection.proj.", "vlm_with_expert.lm_expert."
            head, state = f"{_SMOLVLM}lm_head.", "vlm.state_proj."
        else:
            tower = f"{_PALIGEMMA}model.vision_tower.{'vision_model.' * self.has_vision_model}"
            text, projector = f"{_PALIGEMMA}model.language_model.", f"{_PALIGEMMA}model.multi_modal_projector.linear."
            expert, head, state = f"{_GEMMA_EXPERT}model.", f"{_GEMMA_EXPERT}lm_head.", "expert.state_proj."
        return {
            "vlm.vision.patch_embedding.": f"{tower}embeddings.patch_embedding.",
            "vlm.vision.position_embedding.": f"{tower}embeddings.position_embedding.",
            "vlm.vision.layers.": f"{tower}encoder.layers.",
            "vlm.vision.post_layernorm.": f"{tower}post_layernorm.",
            "vlm.projector.": projector,
            "vlm.embed_tokens.": f"{text}embed_tokens.",
            "vlm.layers.": f"{text}layers.",
            "expert.layers.": f"{expert}layers.",
            "expert.norm.": f"{expert}norm.",
            "expert.action_in_proj.": "action_in_proj.",
            "expert.action_out_proj.": "action_out_proj.",
            "expert.time_mlp_": "time_mlp_" if family == "pi05" else "action_time_mlp_",
            state: "state_proj.",
            "unused.norm.": f"{text}norm.",
            "unused.lm_head.": head,
        }


def _rename(tensors: Mapping[str, T], prefixes: dict[str, str]) -> dict[str, T]:
    def renamed(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)

    return {renamed(name): tensor for name, tensor in tensors.items()}


def family_of(names: Collection[str]) -> Family | None:
    """Of published tensors."""
    if any(_SMOLVLM in name for name in names):
        return "smolvla"
    if not any(_PALIGEMMA in name for name in names):
        return None
    return "pi05" if any(name.removeprefix("model.") == "time_mlp_in.weight" for name in names) else "pi0"


def measure(shapes: Shapes) -> dict[str, Any]:
    """The fields of `Architecture` that tensors show. The names are those of `FlowModel`."""

    def depth(stack: str) -> int:
        return len({name.removeprefix(stack).partition(".")[0] for name in shapes if name.startswith(stack)})

    def rows(name: str) -> int:
        if not shapes.get(name):
            raise InputError(f"The checkpoint's weights lack the tensor for {name}. Download or copy them again.")
        return shapes[name][0]

    return {
        "vision_width": rows("vlm.vision.patch_embedding.weight"),
        "vision_mlp": rows("vlm.vision.layers.0.mlp.fc1.weight"),
        "vision_depth": depth("vlm.vision.layers."),
        "vocabulary": rows(EMBEDDING),
        "width": rows("vlm.layers.0.self_attn.o_proj.weight"),
        "mlp": rows("vlm.layers.0.mlp.up_proj.weight"),
        "expert_width": rows("expert.action_in_proj.weight"),
        "expert_mlp": rows("expert.layers.0.mlp.up_proj.weight"),
        "depth": depth("vlm.layers."),
        "head_size": rows("vlm.layers.0.self_attn.k_proj.weight"),  # of a pi model, which has one KV head
        "padded_size": rows("expert.action_out_proj.weight"),
    }

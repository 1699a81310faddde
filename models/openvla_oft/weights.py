"""Builds the model from a checkpoint's files, without changing them or running any code that they contain."""

import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from vla_rl.errors import InputError

from .autoregressive import OpenVLA
from .checkpoint import OFTCheckpoint
from .configuration import PUBLISHED_KEYS, OpenVLAOFTConfig
from .heads import L1Head
from .modeling import OpenVLAOFT, Projector, VisionLanguageModel
from .pt_files import read_state_dict
from .schemas import PeftConfig
from .shards import map_shard

Weights = dict[str, Tensor]
# PPO's critic, as RLinf, verl and TRL name it. It has no part in choosing actions.
_CRITIC = re.compile(r"(module\.|language_model\.)?([vq]_head|value_?(head|net|model)\w*|critic\w*|score)\.", re.I)
_LORA_DOWN = re.compile(r"^(.+)\.lora_(embedding_)?A(\.weight)?$")


def load_model(checkpoint: OFTCheckpoint, random_weights: bool = False) -> VisionLanguageModel:
    weights = _read_weights(checkpoint)
    platform, settings = checkpoint.platform, checkpoint.settings
    config = OpenVLAOFTConfig(
        **{key: checkpoint.config[key] for key in PUBLISHED_KEYS if key in checkpoint.config},
        chunk_tokens=platform.chunk_length * platform.action_size,
        proprio_size=platform.proprio_size if settings.use_proprio else 0,
        use_film="vision_backbone.featurizer.blocks.0.scale.weight" in weights,
        attention=str(settings.attention),
        stop_token=bool(settings.stop_token),
        l1_action_size=platform.action_size if settings.head == "l1" else 0,
    )
    model = _empty_model(OpenVLA if checkpoint.autoregressive else OpenVLAOFT, config, checkpoint.folder)
    if random_weights:
        return _random_model(type(model), config).eval()
    # No other weight depends on the robot's sizes, and none on the chunk length.
    hidden, expected = model.language_model.config.hidden_size, model.state_dict()
    if settings.adapt and config.proprio_size:
        model.new_parts += _reinitialize(
            weights, expected, "proprio_projector", lambda: Projector(config.proprio_size, hidden, hidden)
        )
    if settings.adapt and config.l1_action_size:
        model.new_parts += _reinitialize(
            weights, expected, "action_head", lambda: L1Head(config.l1_action_size, hidden)
        )
    _check_fit(expected, weights, checkpoint.folder)
    model.load_state_dict(weights, assign=True)
    llama = model.language_model.model
    llama.rotary_emb = type(llama.rotary_emb)(llama.config)  # its frequencies are not saved with the weights
    return model.eval()


def _empty_model(kind: type[VisionLanguageModel], config: OpenVLAOFTConfig, folder: Path) -> VisionLanguageModel:
    try:
        with torch.device("meta"):
            return kind(config)
    except InputError:
        raise
    except Exception as error:  # timm and transformers refuse sizes with assertions and errors of their own
        raise InputError(f"No model can be built from {folder / 'config.json'} ({error!r}). Fix that file.") from None


def _random_model(kind: type[VisionLanguageModel], config: OpenVLAOFTConfig) -> VisionLanguageModel:
    model = kind(config)
    # With the default standard deviation of 0.02, a small model is very slow to tell patches or words apart.
    nn.init.normal_(model.language_model.model.embed_tokens.weight, std=1.0)
    for tower in (model.vision_backbone.featurizer, model.vision_backbone.fused_featurizer):
        nn.init.normal_(tower.pos_embed, std=0.3)
    return model


def _reinitialize(weights: Weights, expected: Weights, part: str, build: Callable[[], nn.Module]) -> list[str]:
    """Gives a module new weights if the saved ones are missing or have other shapes. Returns its name if it did."""
    prefix = f"{part}."
    if all(key in weights and weights[key].shape == expected[key].shape for key in expected if key.startswith(prefix)):
        return []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # the same on every rank, and in every run
        weights |= build().state_dict(prefix=prefix)
    return [part]


def _read_weights(checkpoint: OFTCheckpoint) -> Weights:
    files = checkpoint.files
    weights: Weights = {}
    for shard in files.shards():
        weights |= map_shard(checkpoint.folder / shard)
    replaced = tuple(f"{part}." for part in checkpoint.optional_parts() if files.was_trained_with_adapter(part))
    weights = _without(weights, replaced)
    if name := files.pt_file("vision_backbone"):
        weights = _without(weights, "vision_backbone.") | _merge_film_towers(_read_module(checkpoint.folder / name))
        replaced += ("vision_backbone.",) * files.was_trained_with_adapter("vision_backbone")
    unused = tuple(f"{part}." for part, used in checkpoint.optional_parts().items() if not used)
    for part, used in checkpoint.optional_parts().items():
        # A part in the shards was trained further by RL; a .pt file beside it is older.
        if used and not any(key.startswith(f"{part}.") for key in weights) and (name := files.pt_file(part)):
            weights |= {f"{part}.{key}": w for key, w in _read_module(checkpoint.folder / name).items()}
    if files.adapter:
        file = checkpoint.folder / str(files.adapter_file())
        _merge_adapter(weights, _without(_read_adapter(file), replaced + unused), files.adapter, file)
    return _without_critic(_without(weights, unused))


def _read_adapter(file: Path) -> Weights:
    saved = map_shard(file) if file.suffix == ".safetensors" else read_state_dict(file)
    wrappers = r"^base_model\.model\.|\.(default|base_layer|modules_to_save)(?=\.|$)"
    return _without_critic({re.sub(wrappers, "", key): weight for key, weight in saved.items()})


def _merge_adapter(weights: Weights, saved: Weights, config: PeftConfig, file: Path) -> None:
    """In float32, since bf16 would round much of the update away. Modules that PEFT saved whole replace the base's."""
    if not saved:
        raise InputError(f"The LoRA adapter {file} holds no weights for this model. Save or copy it again.")
    weights |= {key: weight for key, weight in saved.items() if ".lora_" not in key}
    factors = {key: weight for key, weight in saved.items() if ".lora_" in key}
    while factors:
        key = min(factors)  # a layer's A comes before its B
        try:
            layer, embedding, suffix = _LORA_DOWN.findall(key)[0]
            down, up = factors.pop(key), factors.pop(f"{layer}.lora_{embedding}B{suffix}")
            update, weight = up.float().flatten(1) @ down.float().flatten(1), weights[f"{layer}.weight"]
            update = update.T if embedding else update
            if update.shape != weight.flatten(1).shape:
                raise ValueError
            weights[f"{layer}.weight"] = weight.float() + config.scale(len(down)) * update.reshape(weight.shape)
        except (LookupError, RuntimeError, ValueError, ZeroDivisionError):
            raise InputError(
                f"The LoRA adapter {file} does not fit its base at {key[:200]}. Name the checkpoint that it was "
                "trained on as model.base_path, or merge it with the code that trained it."
            ) from None


def _without_critic(weights: Weights) -> Weights:
    return {key: weight for key, weight in weights.items() if not _CRITIC.match(key)}


def _without(weights: Weights, prefix: str | tuple[str, ...]) -> Weights:
    return {key: weight for key, weight in weights.items() if not key.startswith(prefix)}


def _read_module(file: Path) -> Weights:
    return {key.removeprefix("module."): weight for key, weight in read_state_dict(file).items()}


def _merge_film_towers(saved: Weights) -> Weights:
    """The vision backbone's .pt file wraps each block, and keeps every layer as a base with an unmerged LoRA."""
    merged = {}
    for key, weight in saved.items():
        if ".lora_" in key:
            continue
        if key.endswith(".base_layer.weight"):
            layer = key.removesuffix("base_layer.weight")
            try:
                down, up = (saved[f"{layer}lora_{half}.default.weight"].float().flatten(1) for half in "AB")
                weight = weight.float() + min(len(down), 16) / len(down) * (up @ down).view_as(weight)
            except (LookupError, RuntimeError, ZeroDivisionError):
                raise InputError(f"The vision_backbone file has no LoRA that fits {key}. Download it again.") from None
        merged[re.sub(r"\.(block|base_layer)(?=\.)", "", key)] = weight
    return merged


def _check_fit(expected: Weights, found: Weights, folder: Path) -> None:
    problems = [f"{key} is missing" for key in expected if key not in found]
    problems += [f"{key} has no place in the model" for key in found if key not in expected]
    problems += [
        f"{key} is {tuple(found[key].shape)} where {tuple(weight.shape)} is needed"
        for key, weight in expected.items()
        if key in found and found[key].shape != weight.shape
    ]
    if problems:
        raise InputError(
            f"The weights in {folder} do not fit its config.json and this robot, in {len(problems)} places: "
            f"{'; '.join(problems[:3])}. Check that all its files come from one checkpoint."
        )

"""From a checkpoint's files to a model, without writing to them or running anything that they bring."""

import re
from pathlib import Path

import torch
from torch import Tensor, nn

from vla_rl.errors import InputError

from .checkpoint import OFTCheckpoint
from .configuration import PUBLISHED_KEYS, OpenVLAOFTConfig
from .modeling import OpenVLAOFT, Projector
from .shards import map_shard
from .side_files import read_side_file

Weights = dict[str, Tensor]


def load_model(checkpoint: OFTCheckpoint, random_weights: bool = False) -> OpenVLAOFT:
    weights = _read_weights(checkpoint)
    platform, settings = checkpoint.platform, checkpoint.settings
    config = OpenVLAOFTConfig(
        **{key: checkpoint.config[key] for key in PUBLISHED_KEYS if key in checkpoint.config},
        chunk_tokens=platform.chunk_length * platform.action_size,
        proprio_size=platform.proprio_size if settings.use_proprio else 0,
        use_film="vision_backbone.featurizer.blocks.0.scale.weight" in weights,
        attention=str(settings.attention),
    )
    model = _empty_model(config, checkpoint.folder)
    if random_weights:
        return _random_model(config).eval()
    if settings.adapt and config.proprio_size:
        weights |= _projector_if_needed(weights, config.proprio_size, model.language_model.config.hidden_size)
    _check_fit(model.state_dict(), weights, checkpoint.folder)
    model.load_state_dict(weights, assign=True)
    llama = model.language_model.model
    llama.rotary_emb = type(llama.rotary_emb)(llama.config)  # its frequencies are in no file
    return model.eval()


def _empty_model(config: OpenVLAOFTConfig, folder: Path) -> OpenVLAOFT:
    try:
        with torch.device("meta"):
            return OpenVLAOFT(config)
    except InputError:
        raise
    except Exception as error:  # timm and transformers refuse sizes with assertions and errors of their own
        raise InputError(f"No model can be built from {folder / 'config.json'} ({error!r}). Mend it.") from None


def _random_model(config: OpenVLAOFTConfig) -> OpenVLAOFT:
    model = OpenVLAOFT(config)
    # At the libraries' 0.02, a small model takes very long to tell one patch or word from another.
    nn.init.normal_(model.language_model.model.embed_tokens.weight, std=1.0)
    for tower in (model.vision_backbone.featurizer, model.vision_backbone.fused_featurizer):
        nn.init.normal_(tower.pos_embed, std=0.3)
    return model


def _projector_if_needed(weights: Weights, proprio_size: int, hidden: int) -> Weights:
    """No weight depends on the action size or the chunk length, so only the proprio projector can misfit."""
    first = weights.get("proprio_projector.fc1.weight")
    if first is not None and first.shape[1] == proprio_size:
        return {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # the same on every rank, and in every run
        return Projector(proprio_size, hidden, hidden).state_dict(prefix="proprio_projector.")


def _read_weights(checkpoint: OFTCheckpoint) -> Weights:
    weights: Weights = {}
    for shard in checkpoint.shards():
        weights |= map_shard(checkpoint.folder / shard)
    if name := checkpoint.side_file("vision_backbone"):
        weights = _without(weights, "vision_backbone.") | _merge_film_towers(_read_side_file(checkpoint.folder / name))
    if not checkpoint.settings.use_proprio:
        return _without(weights, "proprio_projector.")
    # A projector in the shards was trained further by RL; a side file beside it is the older one.
    if "proprio_projector.fc1.weight" not in weights and (name := checkpoint.side_file("proprio_projector")):
        weights |= {f"proprio_projector.{key}": w for key, w in _read_side_file(checkpoint.folder / name).items()}
    return weights


def _without(weights: Weights, prefix: str) -> Weights:
    return {key: weight for key, weight in weights.items() if not key.startswith(prefix)}


def _read_side_file(file: Path) -> Weights:
    return {key.removeprefix("module."): weight for key, weight in read_side_file(file).items()}


def _merge_film_towers(saved: Weights) -> Weights:
    """The FiLM side file wraps each block, and keeps every layer as a base with an unmerged LoRA."""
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

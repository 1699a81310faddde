"""Writes a checkpoint in the layout that the original OpenVLA-OFT code loads."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch

from vla_rl.checkpoints.merged_lora import Updates, export_updates, read_updates
from vla_rl.checkpoints.shards import contiguous_copy, size_of, write_weights
from vla_rl.config.files import read_json
from vla_rl.errors import MachineError
from vla_rl.policy import DTYPES

from .checkpoint import OFTCheckpoint
from .weights import Weights

_LORA_RANK = 32  # the original loader's default
_FILM = re.compile(r"\.blocks\.\d+\.(scale|shift)\.")
_PROCESSOR = {"processor_class": "PrismaticProcessor"}


def write_published(checkpoint: OFTCheckpoint, folder: Path, precision: str | None) -> None:
    weights, updates = _load(checkpoint)
    dtype = DTYPES[precision] if precision else None
    needed, free = sum(size_of(weight, dtype) for weight in weights.values()), shutil.disk_usage(folder).free
    if needed > free:
        raise MachineError(f"The export needs {needed / 1e9:.1f} GB, and {folder.parent} has {free / 1e9:.1f} GB free.")

    export_updates(updates, weights, folder, dtype)
    _write_config_files(checkpoint, folder, dtype or weights["language_model.lm_head.weight"].dtype)
    for part in checkpoint.optional_parts():
        names = [name for name in weights if name.startswith(f"{part}.")]
        _write_module({name.removeprefix(f"{part}."): weights.pop(name) for name in names}, folder, part, dtype)
    if film := [name for name in weights if _FILM.search(name)]:
        _write_module(_wrap_film_towers(weights), folder, "vision_backbone", dtype)
        for name in film:
            del weights[name]
    write_weights(weights, folder, dtype)


def _load(checkpoint: OFTCheckpoint) -> tuple[Weights, Updates]:
    """The weights are checked against the config, and are still only memory-mapped."""
    policy = checkpoint.load()
    return dict(policy.module.state_dict()), read_updates(policy)


def _write_module(weights: Weights, folder: Path, part: str, dtype: torch.dtype | None) -> None:
    if weights:
        copies = {name: contiguous_copy(weight, dtype) for name, weight in weights.items()}
        torch.save(copies, folder / f"{part}--0_checkpoint.pt")


def _wrap_film_towers(weights: Weights) -> Weights:
    """The original loader expects each block in a wrapper, and a LoRA on every layer. We write LoRAs of zeros."""
    towers = {name: weight for name, weight in weights.items() if name.startswith("vision_backbone.")}
    wrapped = {}
    for name, weight in towers.items():
        if _FILM.search(name):
            wrapped[name] = weight
            continue
        layer, _, leaf = name.rpartition(".")
        is_linear = towers.get(f"{layer}.weight", torch.empty(0)).ndim > 1  # or the patch convolution
        layer = re.sub(r"(\.blocks\.\d+)", r"\1.block", layer)
        wrapped[f"{layer}.base_layer.{leaf}" if is_linear else f"{layer}.{leaf}"] = weight
        if is_linear and leaf == "weight":
            outputs, inputs, *kernel = weight.shape
            wrapped[f"{layer}.lora_A.default.weight"] = weight.new_zeros(_LORA_RANK, inputs, *kernel)
            wrapped[f"{layer}.lora_B.default.weight"] = weight.new_zeros(outputs, _LORA_RANK, *[1] * len(kernel))
    return wrapped


def _write_config_files(checkpoint: OFTCheckpoint, folder: Path, dtype: torch.dtype) -> None:
    for name, content in checkpoint.config_files().items():
        (folder / name).write_bytes(content)
    size, pixels = checkpoint.platform.image_size, checkpoint.image_config["tvf_normalize_params"]
    # Keys that the original code needs, and that some checkpoints, such as SimpleVLA-RL's, lack.
    defaults: dict[str, dict[str, Any]] = {
        "processor_config.json": _PROCESSOR,
        "tokenizer_config.json": _PROCESSOR | {"tokenizer_class": "LlamaTokenizer", "legacy": False},
        "preprocessor_config.json": {
            **_PROCESSOR,
            "image_processor_type": "PrismaticImageProcessor",
            "use_fused_vision_backbone": True,
            "image_resize_strategy": "resize-naive",
            "input_sizes": [[3, size, size]] * 2,
            "interpolations": ["bicubic"] * 2,
            "means": [tower["mean"] for tower in pixels],
            "stds": [tower["std"] for tower in pixels],
        },
    }
    for name, default in defaults.items():
        _write_json(folder / name, default | (read_json(folder / name) if (folder / name).exists() else {}))
    stored = {"norm_stats": checkpoint.statistics, "torch_dtype": str(dtype).removeprefix("torch.")}
    _write_json(folder / "config.json", checkpoint.config | stored)


def _write_json(file: Path, content: dict[str, Any]) -> None:
    """Without `auto_map`, which points to code that is not exported. The original loader brings its own."""
    file.write_text(json.dumps({key: value for key, value in content.items() if key != "auto_map"}, indent=2) + "\n")

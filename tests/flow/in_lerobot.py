"""Predicts with the real lerobot, in its environment from tests/writers.sh: in_lerobot.py FOLDER INPUTS OUTPUT."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies import get_policy_class, make_pre_post_processors
from safetensors.torch import load_model


def shrink(module, sizes):
    """LeRobot's code has the full sizes of the pi models as constants. Only those are replaced."""
    vlm_type, expert_type = module.PaliGemmaForConditionalGenerationWithPiGemma, module.PiGemmaForCausalLM

    def gemma(variant):
        part = "expert_" * (variant == "gemma_300m")
        return module.GemmaConfig(sizes[f"{part}width"], sizes["depth"], sizes[f"{part}mlp"], 8, 1, sizes["head_size"])

    def vlm(config):
        vision, config.text_config.vocab_size = config.vision_config, sizes["vocabulary"]
        vision.hidden_size, vision.intermediate_size = sizes["vision_width"], sizes["vision_mlp"]
        vision.num_hidden_layers, vision.projection_dim = sizes["vision_depth"], sizes["width"]
        return vlm_type(config=config)

    def expert(config):
        config.vocab_size = sizes["vocabulary"]
        return expert_type(config=config)

    module.get_gemma_config = gemma
    module.PaliGemmaForConditionalGenerationWithPiGemma, module.PiGemmaForCausalLM = vlm, expert


folder, inputs = sys.argv[1], np.load(sys.argv[2])
config = PreTrainedConfig.from_pretrained(folder)
if config.type == "smolvla":
    config.load_vlm_weights = False  # the tiny backbone has none, and the checkpoint's replace them anyway
else:
    modeling = importlib.import_module(f"lerobot.policies.{config.type}.modeling_{config.type}")
    shrink(modeling, json.loads(Path(folder, "flow.json").read_text())["architecture"])
config.dtype = torch.float32
policy = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True).eval()
if config.type == "smolvla":  # LeRobot builds a part of it in bf16 whatever the config says, which rounded the weights
    load_model(policy.float(), Path(folder, "model.safetensors"))
before, after = make_pre_post_processors(config, pretrained_path=folder)
frames = torch.tensor(inputs["frames"]).permute(0, 3, 1, 2) / 255
batch = dict(zip(config.image_features, frames, strict=False))  # the rest are empty cameras
batch |= {"observation.state": torch.tensor(inputs["state"]).float(), "task": str(inputs["instruction"])}
chunk = policy.predict_action_chunk(before(batch), noise=torch.tensor(inputs["noise"])[None])
np.save(sys.argv[3], after(chunk)[0].numpy())

"""The tiny flow checkpoints in ../shared, and new ones that need no reference data."""

import json
import shutil

import numpy as np
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from helpers import SHARED, need
from vla_rl import Observation, load_policy
from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.config.model import read_model_settings

FLOW = SHARED / "flow"
_OPENPI = {"tokenizer_path": str(FLOW / "checkpoints" / "paligemma_tokenizer"), "denoising_steps": 10}
# By golden: what a user would add to the checkpoint's path.
CASES = {
    "lerobot_pi05_libero": {"platform": "libero", "prompt": "task_state"},
    "lerobot_pi05_libero_v044": {"preset": "lerobot_pi05_libero"},
    "lerobot_pi05_aloha": {"platform": "aloha", "prompt": "task_state"},
    "lerobot_pi0_libero": {"platform": "libero"},
    "lerobot_smolvla_libero": {"platform": "libero"},
    "openpi_pi05_libero": _OPENPI | {"preset": "rlinf_pi05_libero"},
    "openpi_pi05_aloha": _OPENPI | {"preset": "rlinf_pi05_robotwin"},
    "openpi_pi0_libero": _OPENPI | {"preset": "rlinf_pi0_libero"},
}
TINY = {"image_size": 32, "patch_size": 8, "vision_width": 16, "vision_mlp": 24, "vision_depth": 1, "vision_heads": 2}
TINY |= {"vocabulary": 8, "width": 24, "mlp": 32, "expert_width": 16, "expert_mlp": 24, "depth": 2, "head_size": 8}
TINY |= {"heads": 4, "kv_heads": 2}


def shared(*parts):
    need(FLOW.is_dir(), "the reference data in ../shared/flow is absent")
    return FLOW.joinpath(*parts)


def folder_of(case):
    return shared("checkpoints", case.removesuffix("_v044"))


def load(case, path=None, **changes):
    return load_policy(path or folder_of(case), **CASES[case] | changes)


def open_with(path, **settings):
    values = {f"model.{key}": value for key, value in (settings | {"path": str(path)}).items()}
    return open_checkpoint(read_model_settings(values))


def copy_of(case, folder):
    """A checkpoint to damage, beside the folders that it names."""
    for name in ("paligemma_tokenizer", "smolvlm_backbone"):
        (folder / name).symlink_to(shared("checkpoints", name))
    copy = shutil.copytree(folder_of(case), folder / "copy", copy_function=shutil.copyfile)
    for inner in (copy, *copy.rglob("*/")):
        inner.chmod(0o755)
    return copy


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def golden(case):
    """The arrays, and each observation's arguments of `predict`."""
    arrays = np.load(shared("goldens", f"{case}.npz"))
    frames = np.load(shared("goldens", "images.npz"))[str(arrays["images_key"])]
    return arrays, list(zip(frames, map(str, arrays["instructions"]), arrays["state"], strict=True))


def observe(policy, inputs):
    return [Observation(policy.checkpoint.preprocessor.stack(frames), state, text) for frames, text, state in inputs]


def new_model(folder, architecture):
    """The model.* keys of a tiny model with random weights."""
    words = ["<unk>", "<bos>", "pick", "up", "the", "red", "green", "blue"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "sizes.yaml").write_text(yaml.safe_dump(TINY | {"pixel_shuffle": 2 if architecture == "smolvla" else 1}))
    keys = {"kind": "flow", "architecture": architecture, "sizes_file": folder / "sizes.yaml", "tokenizer_path": folder}
    return {f"model.{key}": str(value) for key, value in keys.items()} | {"model.denoising_steps": 3}

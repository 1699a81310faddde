"""LeRobot's layout: config.json, model.safetensors, and two lists of processor steps. It imports no torch."""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from vla_rl.config.files import read_json
from vla_rl.demonstrations.cameras import match_cameras
from vla_rl.errors import InputError
from vla_rl.platforms import RobotPlatform

from .architecture import FULL_SIZE
from .settings import FlowSettings
from .text import TOKENIZER

CONFIG, PREPROCESSOR, POSTPROCESSOR = "config.json", "policy_preprocessor.json", "policy_postprocessor.json"
STATE_FILES = "policy_*processor*.safetensors"
_STATE = "observation.state"
_FEATURES = {"action": "action", "proprio": _STATE}  # by our name
_BOUNDS = {"MEAN_STD": "mean_std", "QUANTILES": "quantiles", "MIN_MAX": "min_max"}
_STATISTICS = ("mean", "std", "min", "max", "q01", "q99")
_NORMALIZERS = {PREPROCESSOR: "normalizer_processor", POSTPROCESSOR: "unnormalizer_processor"}
_PROMPT_STEPS = {
    "pi0": "pi0_new_line_processor",
    "pi05": "pi05_prepare_state_tokenizer_processor_step",
    "smolvla": "smolvla_new_line_processor",
}
_OPTIONAL_STEPS = (
    "rename_observations_processor",
    "to_batch_processor",
    "device_processor",
    "relative_actions_processor",
    "absolute_actions_processor",
)
# Other values change the network or its inputs in ways that have not been checked against LeRobot.
_SUPPORTED = {
    "use_visual_memory": False,
    "use_proprioceptive_memory": False,
    "adapt_to_pi_aloha": False,
    "use_delta_joint_actions_aloha": False,
    "add_image_special_tokens": False,
    "use_peft": False,
    "attention_mode": "cross_attn",
    "n_obs_steps": 1,
    "min_period": 0.004,
    "max_period": 4.0,
}


def recognizes(folder: Path) -> bool:
    return (folder / CONFIG).exists() and str(read_json(folder / CONFIG).get("type")) in FULL_SIZE


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Turns a missing key or a value of the wrong type into an error for the user."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"The JSON files of {folder} are not as their original code writes them ({type(error).__name__}: "
            f"{error!s:.300}). Download or copy them again."
        ) from None


class LeRobotFiles:
    def __init__(self, files: dict[str, Any]) -> None:
        """`files` is the content of the JSON files, by name."""
        self.files, self.config = files, files[CONFIG]
        self.family = self.config["type"]

    @classmethod
    def read(cls, folder: Path) -> "LeRobotFiles":
        if not (folder / PREPROCESSOR).exists():
            raise InputError(
                f"{folder} has no {PREPROCESSOR}, so it is incomplete or from before LeRobot 0.4. Convert it with "
                "LeRobot's lerobot.processor.migrate_policy_normalization."
            )
        self = cls({name: read_json(folder / name) for name in (CONFIG, PREPROCESSOR, POSTPROCESSOR)})
        self._refuse_unsupported(folder)
        if (name := self._own_tokenizer()) and (file := folder / name / "tokenizer_config.json").exists():
            self.files[f"{name}/{file.name}"] = read_json(file)
        return self

    def step(self, name: str, file: str = PREPROCESSOR) -> dict[str, Any]:
        """Empty if it is not listed."""
        return next((step for step in self.files[file]["steps"] if step.get("registry_name") == name), {})

    @property
    def tokenizer_name(self) -> str:
        return str(self.step("tokenizer_processor")["config"]["tokenizer_name"])

    @property
    def bounds(self) -> str:
        maps = [self.step(name, file)["config"]["norm_map"] for file, name in _NORMALIZERS.items()]
        modes = {maps[0].get("STATE"), maps[0].get("ACTION"), maps[1].get("ACTION")}
        if len(modes) > 1 or not modes <= _BOUNDS.keys() or maps[0].get("VISUAL", "IDENTITY") != "IDENTITY":
            raise InputError(
                f"The checkpoint's norm_map is {maps[0]!s:.200}, which is not supported. VISUAL must be IDENTITY, and "
                f"STATE and ACTION must be the same one of {', '.join(_BOUNDS)} in both processors."
            )
        return _BOUNDS[modes.pop()]

    def settings(self) -> dict[str, Any]:
        """The model.* keys that these files record."""
        config, cameras = self.config, self._cameras()
        values = {
            "architecture": self.family,
            "predicted_actions": config["chunk_size"],
            "executed_actions": config["n_action_steps"],
            "denoising_steps": config[self._steps_key],
            "delta_dims": self._delta_dims(),
            "aloha_units": False,
        }
        # A base model keeps its own list of cameras. If only some of them were renamed, the rest may be unused.
        renamed = set(self._data_names())
        is_unclear = renamed & set(cameras) and not renamed >= set(cameras)
        return values if is_unclear else values | {"num_images": len(cameras)}

    def camera_order(self, cameras: Sequence[str]) -> list[int]:
        """For each of the model's images, its index in `cameras`. Known names are matched, and the rest go in order."""
        data_names = self._data_names()
        names = [data_names.get(name, name) for name in self._cameras()[: len(cameras)]]
        found = {names.index(name): i for i, camera in enumerate(cameras) for name in match_cameras([camera], names)}
        rest = (index for index in range(len(cameras)) if index not in found.values())
        return [found[image] if image in found else next(rest) for image in range(len(cameras))]

    def sizes(self, backbone: dict[str, Any]) -> dict[str, Any]:
        """The fields of `Architecture` that these files and SmolVLA's `backbone` config record."""
        config, tokenizer = self.config, self.step("tokenizer_processor")["config"]
        height, width = config["resize_imgs_with_padding" if self.family == "smolvla" else "image_resolution"]
        if height != width or config["max_state_dim"] != config["max_action_dim"]:
            raise InputError("Only square images, and a max_state_dim that equals max_action_dim, are supported.")
        sizes = {"image_size": height, "max_tokens": tokenizer["max_length"], "padded_size": config["max_action_dim"]}
        if self.family != "smolvla":
            return sizes
        text, vision = backbone["text_config"], backbone["vision_config"]
        depth = config["num_vlm_layers"] if config["num_vlm_layers"] > 0 else text["num_hidden_layers"]
        if 0 < config["num_expert_layers"] != depth:
            raise InputError(
                f"The checkpoint has num_expert_layers={config['num_expert_layers']} and a VLM of {depth} layers. "
                "Only an expert as deep as its VLM is supported."
            )
        expert_width = int(text["hidden_size"] * config["expert_width_multiplier"])
        return sizes | {
            "patch_size": vision["patch_size"],
            "pixel_shuffle": backbone["scale_factor"],
            "vision_heads": vision["num_attention_heads"],
            "depth": depth,
            "heads": text["num_attention_heads"],
            "kv_heads": text["num_key_value_heads"],
            "head_size": text["head_dim"],
            "self_attention_every": config["self_attn_every_n_layers"],
            "expert_width": expert_width,
            "expert_mlp": -(-int(8 * expert_width / 3) // 256) * 256,
        }

    def statistics(self, folder: Path) -> dict[str, Any]:
        """In the layout of our own statistics. A part that the files lack is left out."""
        inputs, outputs = (_read_statistics(folder, self.step(name, file)) for file, name in _NORMALIZERS.items())
        if inputs.get("action") != outputs.get("action"):
            raise InputError(f"The two processors of {folder} have different action statistics. Copy both again.")
        return inputs

    def export(
        self, settings: FlowSettings, platform: RobotPlatform, statistics: dict[str, Any], tokenizer: bytes
    ) -> dict[str, bytes]:
        """The files, by name, changed to the robot, the settings and the statistics that the policy now has."""
        new = LeRobotFiles(copy.deepcopy(self.files))
        inputs, outputs = self._features(settings, platform)
        new.config |= {
            "input_features": inputs,
            "output_features": outputs,
            "chunk_size": settings.predicted_actions,
            "n_action_steps": settings.executed_actions,
            self._steps_key: settings.denoising_steps,
        }
        arrays = {
            f"{feature}.{name}": np.array(values, np.float32)
            for part, feature in _FEATURES.items()
            for name, values in statistics.get(part, {}).items()
            if name in _STATISTICS
        }
        written = {f"{name}/{TOKENIZER}": tokenizer} if (name := self._own_tokenizer()) else {}
        for file, name in _NORMALIZERS.items():
            step = new.step(name, file)
            step["config"]["features"] = inputs | outputs if file == PREPROCESSOR else outputs
            step["state_file"] = f"{Path(file).stem}_step_{new.files[file]['steps'].index(step)}_{name}.safetensors"
            written[step["state_file"]] = save(arrays)
        return written | {name: json.dumps(content, indent=2).encode() for name, content in new.files.items()}

    @property
    def _steps_key(self) -> str:
        return "num_steps" if self.family == "smolvla" else "num_inference_steps"

    def _own_tokenizer(self) -> str | None:
        """The folder in which newer LeRobot saves a copy."""
        return self.step("tokenizer_processor").get("artifacts", {}).get("tokenizer_name")

    def _data_names(self) -> dict[str, str]:
        """For each input that was renamed, its name in the training data."""
        renamed = self.step("rename_observations_processor").get("config", {}).get("rename_map", {})
        return {new: old for old, new in renamed.items()}

    def _cameras(self) -> list[str]:
        features = self.config["input_features"].items()
        return [name for name, feature in features if feature["type"] == "VISUAL" and ".empty_camera_" not in name]

    def _features(self, settings: FlowSettings, platform: RobotPlatform) -> tuple[dict[str, Any], dict[str, Any]]:
        """The inputs and the outputs. Cameras keep their names, and any further ones get the platform's."""
        cameras, inputs = self._cameras(), dict(self.config["input_features"])
        for unused in cameras[settings.num_images :]:
            del inputs[unused]
        for added in platform.cameras[len(cameras) : settings.num_images]:
            inputs[f"observation.images.{added}"] = {"type": "VISUAL", "shape": [3, *[platform.image_size] * 2]}
        inputs[_STATE] = {"type": "STATE", "shape": [platform.proprio_size]}
        return inputs, {"action": {"type": "ACTION", "shape": [platform.action_size]}}

    def _delta_dims(self) -> list[int]:
        relative = self.step("relative_actions_processor").get("config", {})
        if not relative.get("enabled"):
            return []
        [size] = self.config["output_features"]["action"]["shape"]
        names, spared = relative.get("action_names") or [], list(filter(None, relative.get("exclude_joints") or []))
        absolute = [dim for dim, name in enumerate(names) if any(part.lower() in name.lower() for part in spared)]
        return [dim for dim in range(min(size, self.config["max_action_dim"], 1024)) if dim not in absolute]

    def _refuse_unsupported(self, folder: Path) -> None:
        for key, value in _SUPPORTED.items():
            if self.config.get(key, value) != value:
                raise InputError(
                    f"{folder / CONFIG} has {key}={self.config[key]!r:.80}, and only {value!r} is supported. "
                    "Choose another model.path."
                )
        needed = {
            PREPROCESSOR: [_NORMALIZERS[PREPROCESSOR], _PROMPT_STEPS[self.family], "tokenizer_processor"],
            POSTPROCESSOR: [_NORMALIZERS[POSTPROCESSOR]],
        }
        for file, names in needed.items():
            listed = [step.get("registry_name") or step.get("class") for step in self.files[file]["steps"]]
            if unknown := [name for name in listed if name not in (*names, *_OPTIONAL_STEPS)]:
                raise InputError(
                    f"{folder / file} has the step {unknown[0]!r:.100}, which is not supported. Without it the policy "
                    "would act differently, so choose another model.path."
                )
            if missing := [name for name in names if name not in listed]:
                raise InputError(f"{folder / file} lacks the step {missing[0]!r}. Download or copy it again.")
        normalizer, steps = self.step(_NORMALIZERS[PREPROCESSOR]), self.files[PREPROCESSOR]["steps"]
        if (keys := normalizer["config"].get("normalize_observation_keys")) is not None and _STATE not in keys:
            raise InputError(
                f"{folder / PREPROCESSOR} leaves the state out of normalize_observation_keys, which is not supported. "
                "Choose another model.path."
            )
        if self._delta_dims() and steps.index(self.step("relative_actions_processor")) > steps.index(normalizer):
            raise InputError(
                f"{folder / PREPROCESSOR} subtracts the state after normalising, which is not supported. "
                "Choose another model.path."
            )


def _read_statistics(folder: Path, step: dict[str, Any]) -> dict[str, Any]:
    if not step.get("state_file"):
        return {}
    file = folder / Path(step["state_file"]).name
    try:
        arrays = load_file(file)
    except (SafetensorError, OSError) as error:
        raise InputError(f"Cannot read the statistics in {file}: {error}. Download or copy it again.") from None
    parts = {
        part: {name: arrays[key].tolist() for name in _STATISTICS if (key := f"{feature}.{name}") in arrays}
        for part, feature in _FEATURES.items()
    }
    return {part: found for part, found in parts.items() if found}

"""The settings and the platform of a flow checkpoint: the user's keys, its record, a preset, and then its files."""

from pathlib import Path
from typing import Any

from vla_rl.checkpoint import Inferred, Known
from vla_rl.config.files import read_json
from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError, MachineError, MissingSettings
from vla_rl.platforms import RobotPlatform, find_platform
from vla_rl.storage.headers import read_header
from vla_rl.storage.location import INDEX, NO_FOLDER, ONLY_SHARD, Location
from vla_rl.utils.network import from_hub

from . import lerobot, openpi
from .description import DESCRIPTION
from .names import Shapes, family_of
from .presets import PRESETS, preset_of_path
from .settings import FlowSettings
from .text import PALIGEMMA, SMOLVLM, TOKENIZER
from .units import ALOHA_SIZE

# What has to be known, with an example for the message that asks for it.
_NEEDED = {
    "architecture": "pi05",
    "prompt": "task_state",
    "predicted_actions": "50",
    "executed_actions": "10",
    "denoising_steps": "10",
    "num_images": "2",
    "delta_dims": "[]",
    "aloha_units": "false",
}
_NEW = {"prompt": "task_state", "denoising_steps": 10, "num_images": 1, "delta_dims": [], "aloha_units": False}
_GATED = " It is gated: accept its licence on huggingface.co, and run `hf auth login`."


def choose_preset(settings: FlowSettings, recorded: str | None) -> str | None:
    name = getattr(settings, "preset", None) or recorded or preset_of_path(settings.path)
    return name if name in PRESETS else None


def weight_files(location: Location) -> list[str]:
    """RLinf loads all the safetensors files of a folder, whatever their names."""
    folder = location.folder
    if (folder / INDEX).exists() or (folder / ONLY_SHARD).exists() or lerobot.recognizes(folder):
        return location.shards()
    return sorted(file.name for file in folder.glob("*.safetensors")) or [ONLY_SHARD]


def stored_shapes(location: Location) -> Shapes:
    """Empty until the weights have been downloaded."""
    files = [location.folder / name for name in weight_files(location)]
    if not all(file.exists() for file in files):
        return {}
    return {name: tensor.shape for file in files for name, tensor in read_header(file).items()}


def infer(known: Known) -> Inferred:
    folder, name = known.location.folder, choose_preset(known.given, known.record.preset)
    preset = PRESETS[name] if name else None
    robot = known.platform or known.suite_platform or known.saved_platform
    if not (robot := robot or (find_platform(preset.robot) if preset and preset.robot else None)):
        raise MissingSettings(f"{known.location.path} does not record its robot. Name it, as in model.platform=libero")
    with lerobot.reading(folder):
        shown, bounds, named = _read(known, robot)
    values = shown | (preset.settings if preset else {}) | known.values
    if shown.get("architecture", values.get("architecture")) != values.get("architecture"):
        raise InputError(
            f"{known.location.path} is a {shown['architecture']} model, and not {values['architecture']}. "
            "Leave model.architecture out, and check model.preset."
        )
    values = _complete(values, robot, known)
    for key, (source, file) in named.items():
        default = source or (SMOLVLM if values["architecture"] == "smolvla" else PALIGEMMA)
        values[key] = str(_find(key, values.get(key), default, file, known))
    # The original code has no image transforms, and never converts the gripper's action.
    own = {"chunk_length": values["predicted_actions"], "bounds": bounds or openpi.bounds(values["architecture"])}
    own |= {"image_steps": [], "gripper_raw": bool(robot.gripper_dims)}
    return Inferred(values, robot.model_copy(update=own), name)


def _read(known: Known, robot: RobotPlatform) -> tuple[dict[str, Any], str | None, dict[str, tuple[str | None, str]]]:
    """The settings that the files show, the normalisation, and by key each file that has to be found elsewhere."""
    folder = known.location.folder
    if known.given.sizes_file and folder != NO_FOLDER and not (folder / DESCRIPTION).exists():
        raise InputError(f"model.sizes_file is for a new model, and {known.location.path} has its own sizes.")
    if (folder / DESCRIPTION).exists():
        return (
            {"architecture": read_json(folder / DESCRIPTION)["architecture"]["family"]},
            (known.saved_platform or robot).bounds,
            {},
        )
    if folder == NO_FOLDER:
        chunk = known.values.get("predicted_actions", robot.chunk_length)
        defaults = _NEW | {"predicted_actions": chunk, "executed_actions": chunk}
        defaults |= {} if known.values.get("architecture") == "pi05" else {"prompt": "task"}
        return defaults, robot.bounds, {"tokenizer_path": (None, TOKENIZER)}
    if lerobot.recognizes(folder):
        files = lerobot.LeRobotFiles.read(folder)
        named: dict[str, tuple[str | None, str]] = {"tokenizer_path": (files.tokenizer_name, TOKENIZER)}
        if files.family == "smolvla":
            named["backbone_path"] = (files.config["vlm_model_name"], lerobot.CONFIG)
        return files.settings(), files.bounds, named
    shown = openpi.settings(openpi.read_files(folder))
    if shapes := stored_shapes(known.location):
        if (family := family_of(shapes)) not in ("pi0", "pi05"):
            raise InputError(f"{folder} has neither LeRobot's config.json nor openpi's tensors. Check model.path.")
        shown["architecture"] = family
    return shown, None, {"tokenizer_path": (None, TOKENIZER)}


def _complete(values: dict[str, Any], robot: RobotPlatform, known: Known) -> dict[str, Any]:
    """Adds the values that have no alternative, and asks for those that are still missing."""
    certain: dict[str, Any] = {"prompt": "task"} if values.get("architecture") in ("pi0", "smolvla") else {}
    certain |= {} if robot.action_size == robot.proprio_size == ALOHA_SIZE else {"aloha_units": False}
    if conflict := next((key for key in certain if values.get(key, certain[key]) != certain[key]), None):
        needs = "a pi05 model" if conflict == "prompt" else "a robot with ALOHA's 14 joints"
        raise InputError(f"model.{conflict}={values[conflict]} needs {needs}. Leave it out, and check model.preset.")
    values = certain | values
    if missing := [key for key in _NEEDED if key not in values]:
        family = values.get("architecture")
        presets = [name for name, preset in PRESETS.items() if family in (None, preset.settings["architecture"])]
        raise MissingSettings(
            f"No file of {known.given.path or 'a new model'} records {', '.join(missing)}, and a guess would change "
            f"its actions. If it is a published checkpoint, set model.preset to one of: {', '.join(presets)}. "
            f"Or give the values that it was trained with, as in {' '.join(f'model.{k}={_NEEDED[k]}' for k in missing)}"
        )
    return values


def _find(key: str, given: str | None, named: str, file: str, known: Known) -> Path:
    """The folder that holds `file`. `named` is what the checkpoint says: a folder relative to it, or a Hub id."""
    source = given or named
    folder = expand_home(given) if given else known.location.folder / named
    if not folder.is_dir():
        try:
            folder = from_hub(source, [file], download=known.download)
        except ConnectionError as error:
            gated = _GATED if source == PALIGEMMA else ""
            raise MachineError(
                f"The model needs {file} from {source}, which is no folder here, and which the Hugging Face Hub did "
                f"not give: {error}.{gated} Or set model.{key} to a folder or a Hub id that has this file."
            ) from None
    if not (folder / file).is_file():
        raise InputError(f"{folder} has no {file}. Set model.{key} to a folder or a Hub id that has it.")
    return folder.resolve()

"""Presets: how each published checkpoint was trained and scored, where its files do not say."""

import re
from typing import Any, NamedTuple

from vla_rl.storage.location import hub_id_of


class Preset(NamedTuple):
    hub_ids: str | None  # a regular expression
    robot: str | None  # a built-in platform
    protocol: str | None  # of its published scores
    settings: dict[str, Any]


def _openpi(architecture: str, predicted: int, executed: int, steps: int | None, **others: Any) -> dict[str, Any]:
    chunks = {"predicted_actions": predicted, "executed_actions": executed, "denoising_steps": steps}
    usual = {"architecture": architecture, "prompt": "task", "num_images": 2, "delta_dims": [], "aloha_units": False}
    return {key: value for key, value in (usual | chunks | others).items() if value is not None}


_LIBERO_DELTAS = [0, 1, 2, 3, 4, 5]  # openpi's pi0 subtracts the state, although these actions are deltas already
_ROBOTWIN: dict[str, Any] = {"num_images": 3, "delta_dims": [dim for dim in range(14) if dim not in (6, 13)]}
PRESETS = {
    # Its config.json says to execute 50 actions, but its scores were measured with 10.
    "lerobot_pi05_libero": Preset(
        r"lerobot/pi05_libero_finetuned(_v044)?",
        "libero",
        "lerobot",
        {"architecture": "pi05", "prompt": "task_padded_state", "executed_actions": 10},
    ),
    "lerobot_smolvla_libero": Preset(
        r"HuggingFaceVLA/smolvla_libero", "libero", "lerobot", {"architecture": "smolvla"}
    ),
    # Converted from openpi's JAX weights.
    "openpi_pi05_libero": Preset(None, "libero", "openpi", _openpi("pi05", 10, 5, 10)),
    # RLinf denoises in 3 to 5 steps, depending on the suite, and executes 10 actions on Long. The recipes set both.
    "rlinf_pi05_libero": Preset(r"RLinf/RLinf-Pi05-LIBERO-SFT", "libero", "rlinf_pi", _openpi("pi05", 10, 5, None)),
    "rlinf_pi0_libero": Preset(
        r"RLinf/RLinf-Pi0-LIBERO-Spatial-Object-Goal-SFT",
        "libero",
        "rlinf_pi",
        _openpi("pi0", 50, 5, 4, delta_dims=_LIBERO_DELTAS),
    ),
    "rlinf_pi0_libero_long": Preset(
        r"RLinf/RLinf-Pi0-LIBERO-Long-SFT", "libero", "rlinf_pi", _openpi("pi0", 50, 10, 4, delta_dims=_LIBERO_DELTAS)
    ),
    "rlinf_pi05_robotwin": Preset(
        r"RLinf/RLinf-Pi05-RoboTwin-SFT-adjust_bottle",
        "aloha",
        "rlinf_pi",
        _openpi("pi05", 50, 50, 5, prompt="task_state", aloha_units=True, **_ROBOTWIN),
    ),
    "rlinf_pi0_robotwin": Preset(
        r"RLinf/RLinf-Pi0-RoboTwin-SFT-adjust_bottle", "aloha", "rlinf_pi", _openpi("pi0", 50, 50, 4, **_ROBOTWIN)
    ),
    "rlinf_pi05_maniskill": Preset(
        r"RLinf/RLinf-Pi05-ManiSkill-25Main-SFT", None, None, _openpi("pi05", 8, 5, 4, num_images=1)
    ),
    "rlinf_pi0_maniskill": Preset(
        r"RLinf/RLinf-Pi0-ManiSkill-25Main-SFT", None, None, _openpi("pi0", 8, 5, 4, num_images=1)
    ),
}


def preset_of_path(path: str | None) -> str | None:
    """For a known Hub id, or its folder in the Hub's cache. The name of any other folder proves nothing."""
    hub_id = hub_id_of(path)
    return next((name for name, (ids, *_) in PRESETS.items() if ids and re.fullmatch(ids, hub_id, re.I)), None)

"""Runs that an earlier release began. They continue with the settings that they began with."""

from typing import Any

# For a key that an earlier release lacked: the value that gives its behaviour, if that is not the default.
FORMERLY: dict[str, Any] = {
    "algorithm.old_logprobs": "recompute",
    "demos.keep_unlabelled": True,
    "demos.name_is_instruction": True,
    "env.bddl_instructions": "language",
    "env.fidelity": "exact",
    "env.frame_size": 256,
    "env.screen_seeds": False,
    "env.settle_gripper": "open",
    "env.train_textures": "unseen",
    "eval.held_out": False,
    "model.head": "tokens",
    "model.preset": "none",
    "model.stop_token": True,
    "sft.cycle_beta1": True,
    "sft.held_out": 0.0,
}
# The earlier defaults of keys that now have another default, or none.
_DEFAULTS: dict[str, list[Any]] = {
    "env.chunk_mode": ["per_action"],
    "env.embodiment": [["aloha-agilex"]],
    "env.horizons": ["robotwin"],
    "env.instruction_type": ["unseen"],
    "env.settle_steps": [10],
    "env.shader": ["rt", "default"],
    "env.task_config": ["demo_clean"],
    "eval.trials": [50, 100],
    "model.attention": ["bidirectional", "causal"],
    "model.kind": ["openvla_oft"],
    "model.num_images": [1],
    "model.stop_token": [True],
    "sft.from_scratch": [True],
    "sft.statistics": ["demos"],
}
_DEFAULTS_WITH_LORA: dict[str, list[Any]] = {
    "sft.batch_chunks": [64],
    "sft.lr": [5e-5],
    "train.groups": [64],
    "train.lr": [5e-6, 5e-5],
}


def is_of_earlier_release(recorded: dict[str, Any]) -> bool:
    """Whether one wrote these settings of a run.json."""
    return "eval.protocol" not in recorded


def former_defaults(recorded: dict[str, Any], horizon: int) -> dict[str, Any]:
    """What such a run keeps unless its user sets it, given the settings in its run.json and its suite's own horizon.

    Any other value was the user's choice, and they have to give it again.
    """
    with_lora = _DEFAULTS_WITH_LORA if recorded.get("model.lora_rank") else {}
    defaults = _DEFAULTS | {"env.max_steps": [horizon]} | with_lora
    lacking = {key: value for key, value in FORMERLY.items() if key not in recorded}
    return lacking | {key: recorded[key] for key, values in defaults.items() if recorded.get(key) in values}

"""Runs that an earlier release began. They continue with the settings that they began with."""

from typing import Any

# How a release behaved that lacked a key, where that is not the key's default.
FORMERLY: dict[str, Any] = {
    "algorithm.old_logprobs": "recompute",
    "demos.keep_unlabelled": True,
    "demos.name_is_instruction": True,
    "env.bddl_instructions": "language",
    "env.fidelity": "exact",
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
# Keys whose default, or whose value in a built-in recipe, was once another.
_CHANGED = (
    *("model.kind", "model.attention", "model.stop_token", "model.num_images", "model.unnorm_key"),
    *("env.max_steps", "env.embodiment", "env.chunk_mode", "env.horizons", "env.shader", "env.instruction_type"),
    *("env.task_config", "env.settle_steps", "eval.trials"),
    *("train.groups", "train.lr", "sft.lr", "sft.batch_chunks", "sft.from_scratch", "sft.statistics"),
)


def former_defaults(recorded: dict[str, Any]) -> dict[str, Any]:
    """The values that such a run keeps unless its user sets them, given the settings in its run.json."""
    lacking = {key: value for key, value in FORMERLY.items() if key not in recorded}
    return lacking | {key: recorded[key] for key in _CHANGED if recorded.get(key) is not None}

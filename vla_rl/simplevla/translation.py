"""From SimpleVLA-RL's keys to ours, with its units and its protocol. docs/simplevla.md is the user's side of this."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from vla_rl.errors import InputError
from vla_rl.platforms import ALOHA, ALOHA_6, ALOHA_8, ALOHA_12, LIBERO, default_platform
from vla_rl.published import SIMPLEVLA_HORIZON
from vla_rl.simplevla import keys

_LIBERO_TASKS = {"libero_spatial": 10, "libero_object": 10, "libero_goal": 10, "libero_10": 10, "libero_90": 90}
_ROBOTWIN = "robotwin2_"
_ROBOTWIN_TRIALS = 128  # in each of its two validation sets
_SEED_LISTS = Path("verl/utils/envs/robotwin2/seeds")  # within its checkout, from which its scripts are run
_ADVANTAGES = {"grpo": "grpo", "rloo": "rloo"}
_KL_ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_AVERAGES = {"seq-mean-token-mean": "episode", "token-mean": "token", "seq-mean-token-sum-norm": "constant"}
_AS_OURS = {"~actor.entropy_coeff": "algorithm.entropy_coef", "~actor.ppo_epochs": "algorithm.passes"}


@dataclass
class Translation:
    values: dict[str, Any] = field(default_factory=dict)  # our dotted keys
    notes: list[str] = field(default_factory=list)
    val_only: bool = False


def translate(overrides: Mapping[str, str | None], training: bool) -> Translation:
    """Our own keys may stand among theirs, and win."""
    given = {keys.short(key): (text or "").strip("'\"") for key, text in overrides.items() if keys.is_theirs(key)}
    native = {key: text for key, text in overrides.items() if not keys.is_theirs(key)}
    for key in given:
        if key not in keys.ALL:
            nearest = difflib.get_close_matches(key, keys.ALL, n=1)
            hint = f" Did you mean {keys.long(nearest[0])!r}?" if nearest else ""
            raise InputError(f"{keys.long(key)!r} is not a key that a SimpleVLA-RL run uses.{hint}")
    from_verl = _is_verls(overrides, given)
    dead = keys.DEAD | set(() if from_verl else keys.VERL)
    if from_verl:  # there it is the weight of use_kl_in_reward's penalty, which is refused by itself
        dead.add("algorithm.kl_ctrl.kl_coef")
    live = {key: text for key, text in given.items() if text and key not in dead}
    theirs = {
        key: _typed(key, live[key], default) if key in live else default
        for key, default in (keys.LIVE | keys.VERL).items()
    }

    result = Translation(val_only=training and theirs["trainer.val_only"] and theirs["trainer.val_before_train"])
    if result.val_only:
        result.notes.append("trainer.val_only=True: validating, and not training.")
    training = training and not result.val_only
    _refuse_what_is_not_built(live, training)
    suite = _agreed(theirs, "data.task_suite_name", "~rollout.task_suite_name") or "libero_10"
    if suite in _LIBERO_TASKS:
        result.values = _libero(theirs, suite)
    elif suite.startswith(_ROBOTWIN):
        result.values = _robotwin(theirs, suite, training, native, result.notes)
    else:
        raise InputError(
            f"data.task_suite_name={suite} should be robotwin2_TASK or one of: {', '.join(_LIBERO_TASKS)}."
        )
    prompts = _LIBERO_TASKS.get(suite, 1) * theirs["data.num_trials_per_task"]
    result.values |= _model(theirs, suite) | _run(theirs, training) | _training(theirs, prompts)
    if training:
        result.values |= _algorithm(theirs) | {"train.warmup_steps": _warmup_steps(theirs, given, prompts)}
        result.values |= _memory(theirs)
        result.notes += _notes_on_verls_keys(given, from_verl)
    result.values |= native

    unused = ["~rollout.num_steps_wait"] if suite.startswith(_ROBOTWIN) else [k for k in given if ".twin2_" in k]
    if ignored := [key for key in given if key in dead or key in unused]:
        result.notes.append(f"Ignored, having no effect here: {', '.join(map(keys.long, ignored))}")
    if training and (wanted := [key for key in keys.MEMORY if given.get(key) and _typed(key, given[key], False)]):
        result.notes.append(f"Not built, so this run needs more GPU memory: {', '.join(map(keys.long, wanted))}")
    return result


def _is_verls(overrides: Mapping[str, str | None], given: Mapping[str, str]) -> bool:
    """After a `+`, SimpleVLA-RL takes any key and ignores it. One that only switches a thing off tells us nothing."""
    off = {"~actor.use_kl_loss": False, "~actor.optim.lr_warmup_steps": 0}
    plain = {keys.short(key) for key in overrides if not key.startswith("+")}
    return any(
        key not in off or _typed(key, given[key], off[key]) != off[key]
        for key in keys.VERL_ONLY
        if key in plain and given[key]
    )


def _notes_on_verls_keys(given: Mapping[str, str], from_verl: bool) -> list[str]:
    return [
        f"{keys.long(key)}={given[key]} counts as in verl, since this line has keys that only verl has."
        if from_verl
        else f"SimpleVLA-RL does nothing with {keys.long(key)}. For verl's meaning, add {ours}={given[key]}."
        for key, ours in _AS_OURS.items()
        if given.get(key) and _typed(key, given[key], 0.0) != keys.VERL[key]
    ]


def _libero(theirs: dict[str, Any], suite: str) -> dict[str, Any]:
    return {
        "env.suite": suite,
        "env.max_steps": SIMPLEVLA_HORIZON,
        "env.settle_steps": theirs["~rollout.num_steps_wait"],
        "env.train_starts": "benchmark",
        "env.train_scenes": theirs["data.num_trials_per_task"],
        "eval.trials": theirs["data.num_trials_per_task"],
    }


def _robotwin(
    theirs: dict[str, Any], suite: str, training: bool, native: Mapping[str, Any], notes: list[str]
) -> dict[str, Any]:
    values = {
        "env.suite": "robotwin2",
        "env.task": suite.removeprefix(_ROBOTWIN),
        "env.task_config": theirs["~rollout.twin2_task_config"],
        "env.instruction_type": theirs["~rollout.twin2_instruction_type"],
        "env.train_instruction_type": theirs["~rollout.twin2_instruction_type"],
        "env.embodiment": "piper",
        "env.chunk_mode": "spline",
        "env.horizons": "simplevla",
        "env.train_scenes": theirs["data.num_trials_per_task"] if training else _ROBOTWIN_TRIALS,
        "eval.trials": _ROBOTWIN_TRIALS,
        "eval.training_scenes": True,
    }
    for split in ("train", "eval"):
        key, file = f"env.{split}_seeds", _SEED_LISTS / f"robotwin2_{split}_seeds.json"
        if file.is_file():
            values[key] = file
        elif key not in native:
            notes.append(
                f"There is no {file} here, so the seeds are unscreened. Add {key}=FILE for SimpleVLA-RL's own."
            )
    return values


def _model(theirs: dict[str, Any], suite: str) -> dict[str, Any]:
    on_robotwin = suite.startswith(_ROBOTWIN)
    images = _agreed(theirs, "~actor.num_images_in_input", "~rollout.num_images_in_input") or 1
    if on_robotwin and images not in (1, 3):
        raise InputError(f"num_images_in_input={images}: on RoboTwin, SimpleVLA-RL gives a policy 1 image or 3.")
    platforms = [ALOHA, ALOHA_12, ALOHA_8, ALOHA_6] if on_robotwin else [LIBERO]
    preferred = default_platform() or platforms[0]
    size = theirs["~model.action_token_len"] or preferred.action_size
    length = theirs["~model.action_chunks_len"] or preferred.chunk_length
    autoregressive = theirs["~model.vla"] == "openvla"
    if autoregressive and length == 1:  # the checkpoint shortens the platform's chunk by itself
        length = preferred.chunk_length
    platform = next((p for p in platforms if (p.action_size, p.chunk_length) == (size, length)), None)
    if platform is None or default_platform() not in (None, platform):
        fitting = ", ".join(f"{p.name.upper()} ({p.action_size} and {p.chunk_length})" for p in platforms)
        raise InputError(
            f"action_token_len={size}, action_chunks_len={length} and ROBOT_PLATFORM, if it is set, must agree on a "
            f"platform of {suite}: {fitting}."
        )
    return {
        "model.path": theirs["~model.path"] or None,
        "model.fallback_path": theirs["~rollout.pretrained_checkpoint"] or None,
        "model.kind": theirs["~model.vla"].replace("-", "_"),
        "model.attention": "causal" if autoregressive else "bidirectional",
        "model.platform": platform.name,
        "model.unnorm_key": theirs["~rollout.unnorm_key"].removeprefix(_ROBOTWIN if on_robotwin else ""),
        "model.num_images": images,
        "model.use_proprio": theirs["~rollout.use_proprio"],
    }


def _run(theirs: dict[str, Any], training: bool) -> dict[str, Any]:
    project, name, mode = (theirs[f"trainer.{key}"] for key in ("project_name", "experiment_name", "wandb_mode"))
    loggers = {word.strip(" '\"") for word in theirs["trainer.logger"].strip("[]").split(",")} - {"console", ""}
    gpus = theirs["trainer.n_gpus_per_node"] * theirs["trainer.nnodes"]
    in_training = theirs["~rollout.micro_batch_size"] * theirs["data.n_samples"]
    return {
        "output_dir": theirs["trainer.default_local_dir"] or Path("checkpoints", project, name),
        "device": {0: "cpu", 1: "auto"}.get(gpus, "cuda"),  # with 1, a line can be tried on a laptop
        "ranks": gpus or None,
        "ray.address": "auto" if theirs["trainer.nnodes"] > 1 else None,
        "rollout.envs_per_rank": in_training if training else theirs["~rollout.val_micro_batch_size"],
        "log.backends": sorted(loggers - ({"wandb"} if mode == "disabled" else set())),
        "log.project": project,
        "log.name": name,
        "log.offline": mode == "offline",
    }


def _training(theirs: dict[str, Any], prompts: int) -> dict[str, Any]:
    groups, epochs, every = (theirs[k] for k in ("data.train_batch_size", "trainer.total_epochs", "trainer.test_freq"))
    rounds = prompts / max(groups, 1)
    return {
        "rollout.temperature": theirs["~rollout.temperature"],
        "algorithm.group_size": theirs["data.n_samples"],
        "algorithm.filter": theirs["data.filter_accuracy"],
        "algorithm.filter_low": theirs["data.accuracy_lower_bound"],
        "algorithm.filter_high": theirs["data.accuracy_upper_bound"],
        "algorithm.clip_low": theirs["~actor.clip_ratio_low"],
        "algorithm.clip_high": theirs["~actor.clip_ratio_high"],
        "train.groups": groups,
        "train.epochs": epochs,
        "train.steps": math.ceil(epochs * rounds),  # reached only if no group is ever dropped
        "train.top_up": max(math.ceil(rounds) - 1, 3),  # theirs goes on for as much as an epoch
        "train.minibatch_episodes": theirs["~actor.ppo_mini_batch_size"],
        "train.micro_batch_chunks": theirs["~actor.traj_mini_batch_size"],
        "train.lr": theirs["~actor.optim.lr"],
        "train.max_grad_norm": theirs["~actor.grad_clip"],
        "train.save_every": max(theirs["trainer.save_freq"], 0),
        "eval.every": abs(every),  # they test for a remainder of 0, so -1 means every step
        "eval.at_start": theirs["trainer.val_before_train"],
    }


def _algorithm(theirs: dict[str, Any]) -> dict[str, Any]:
    advantage = _choice(theirs, "algorithm.adv_estimator", _ADVANTAGES)
    values = {
        "algorithm.advantage": advantage,
        "algorithm.old_logprobs": "recompute",
        "algorithm.loss_average": _choice(theirs, "~actor.loss_agg_mode", _AVERAGES),
        **{ours: theirs[key] for key, ours in _AS_OURS.items()},
    }
    if advantage == "grpo" and not theirs["algorithm.norm_adv_by_std_in_grpo"]:
        values["algorithm.divide_by_deviation"] = False
    if theirs["~actor.use_kl_loss"]:
        values["algorithm.kl_coef"] = theirs["~actor.kl_loss_coef"]
        values["algorithm.kl_estimator"] = _choice(theirs, "~actor.kl_loss_type", _KL_ESTIMATORS)
    return values


def _memory(theirs: dict[str, Any]) -> dict[str, Any]:
    weights, moments, group = (
        theirs[f"~actor.fsdp_config.{key}"] for key in ("param_offload", "optimizer_offload", "fsdp_size")
    )
    values = {
        "memory.freeze_vision": theirs["~actor.freeze_vision_tower"],
        "memory.activation_checkpointing": theirs["~model.enable_gradient_checkpointing"],
        "memory.offload": "all" if weights else "optimizer" if moments else "none",
        # verl takes a group of all the GPUs, or more, for no groups.
        "memory.shard_group": group
        if 0 < group < theirs["trainer.n_gpus_per_node"] * theirs["trainer.nnodes"]
        else None,
    }
    if rank := theirs["~model.lora_rank"]:
        _choice(theirs, "~model.target_modules", {"all-linear": "all-linear"})
        values |= {"model.lora_rank": rank, "model.lora_alpha": theirs["~model.lora_alpha"]}
    return values


def _warmup_steps(theirs: dict[str, Any], given: Mapping[str, str], prompts: int) -> int:
    if (steps := theirs["~actor.optim.lr_warmup_steps"]) > 0:
        return steps
    ratio = theirs["~actor.optim.lr_warmup_steps_ratio"]
    if not 0 <= ratio <= 1:
        raise InputError(f"{keys.long('~actor.optim.lr_warmup_steps_ratio')}={ratio} should be from 0 to 1.")
    # The ratio is of whole sampling rounds, however many of them a step takes.
    factor = _typed("data.oversample_factor", given.get("data.oversample_factor") or "1", 1.0)
    a_round = theirs["data.train_batch_size"] * factor
    rounds = prompts // int(a_round) if 1 <= a_round <= prompts else 0
    return int(ratio * (rounds * theirs["trainer.total_epochs"]))


def _choice(theirs: Mapping[str, Any], key: str, ours: Mapping[str, str]) -> str:
    if theirs[key] not in ours:
        raise InputError(f"{keys.long(key)}={theirs[key]} is not built. Set it to {' or '.join(ours)}.")
    return ours[theirs[key]]


def _refuse_what_is_not_built(given: Mapping[str, str], training: bool) -> None:
    for key, (honoured, need) in (keys.FIXED | (keys.FIXED_IN_TRAINING if training else {})).items():
        if given.get(key) and _typed(key, given[key], honoured) != honoured:
            raise InputError(
                f"{keys.long(key)}={given[key]} would change the results, and cannot be honoured: it needs {need}. "
                f"Set it to {honoured if honoured != '' else 'null'}."
            )


def _agreed(theirs: Mapping[str, Any], first: str, second: str) -> Any:
    """SimpleVLA-RL takes some facts twice, and never compares them."""
    if theirs[first] and theirs[second] and theirs[first] != theirs[second]:
        raise InputError(f"{keys.long(first)}={theirs[first]} and {keys.long(second)}={theirs[second]} must agree.")
    return theirs[first] or theirs[second]


def _typed(key: str, text: str, like: Any) -> Any:
    try:
        return TypeAdapter(type(like)).validate_python(text)
    except ValidationError as error:
        raise InputError(f"{keys.long(key)}={text}: {error.errors()[0]['msg']}.") from None

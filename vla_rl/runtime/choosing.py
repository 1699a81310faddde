"""Which checkpoint, platform and demonstrations a config means."""

from typing import Any

from vla_rl.checkpoint import NO_STATE, Checkpoint, open_checkpoint
from vla_rl.config.model import ModelSettings
from vla_rl.config.schema import Config
from vla_rl.demonstrations.survey import Survey, survey_apart
from vla_rl.errors import InputError, MachineError
from vla_rl.platforms import RobotPlatform, default_platform, find_platform
from vla_rl.suite import Suite
from vla_rl.tracking import console


def choose_platform(config: Config, suite: Suite) -> RobotPlatform:
    """The platform of a checkpoint that saved none."""
    named = config.model.platform
    platform = find_platform(named) if named else default_platform() or suite.platform
    if reason := platform.misfit(suite.platform):
        source, fix = ("model.platform", "Leave it out") if named else ("ROBOT_PLATFORM", "Unset it")
        raise InputError(
            f"{source} names {platform.name!r}, which does not fit this robot ({config.env.suite}): {reason}. "
            f"{fix}, to use {suite.platform.name!r}."
        )
    return platform


def open_policy_for(config: Config, suite: Suite, download: bool = True) -> Checkpoint:
    return open_checkpoint(_model_for(config, suite), suite.platform, download)


def open_policy_before_sft(config: Config, suite: Suite) -> Checkpoint:
    """For its sizes and files alone: the statistics stand in for those of demonstrations that are not read."""
    if config.demos.path is None or config.sft.statistics != "demos":
        return open_policy_for(config, suite)

    def statistics_for(platform: RobotPlatform) -> tuple[str, dict[str, Any]]:
        sizes = {"action": platform.action_size, "proprio": platform.proprio_size}
        return "demos", {part: dict.fromkeys(("min", "max", "q01", "q99"), [0] * size) for part, size in sizes.items()}

    return open_checkpoint(_model_for(config, suite), suite.platform, statistics_for=statistics_for)


def open_policy_and_demos(config: Config, suite: Suite, download: bool) -> tuple[Checkpoint, Survey]:
    """The checkpoint's platform says how to read the demonstrations, and they give the checkpoint its statistics."""
    surveys: list[Survey] = []

    def statistics_for(platform: RobotPlatform) -> tuple[str, dict[str, Any]]:
        console.say(f"Reading {config.demos.path}")
        surveys.append(survey_apart(config, platform))
        return surveys[0].name, surveys[0].statistics

    if config.sft.statistics == "demos":
        checkpoint = open_checkpoint(_model_for(config, suite), suite.platform, download, statistics_for)
    else:
        checkpoint = open_policy_for(config, suite, download)
        statistics_for(checkpoint.platform)
    [survey] = surveys
    if checkpoint.settings.use_proprio and "proprio" not in survey.statistics:
        raise InputError(NO_STATE)
    if len(survey.cameras) < (checkpoint.settings.num_images or 1):
        raise InputError(
            f"model.num_images={checkpoint.settings.num_images}, and {config.demos.path} gives only "
            f"{', '.join(survey.cameras)}. Name its cameras as demos.cameras, or lower that key.\n{survey.describe()}"
        )
    return checkpoint, survey


def _model_for(config: Config, suite: Suite) -> ModelSettings:
    choose_platform(config, suite)
    path = config.model.path or suite.default_checkpoint
    if path is None:
        raise MachineError(f"{config.env.suite} has no default checkpoint. Set model.path to a folder or a Hub id.")
    return config.model.model_copy(update={"path": str(path)})

"""Which checkpoint, platform and demonstrations a config means."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from vla_rl import real_robot
from vla_rl.checkpoint import Checkpoint
from vla_rl.checkpoints.locating import locate
from vla_rl.checkpoints.opening import StatisticsFor, open_checkpoint, placeholder_statistics
from vla_rl.config.model import ModelSettings, kind_class
from vla_rl.config.plugins import split_names
from vla_rl.config.recipe import changed, given_keys, typed_keys, with_given
from vla_rl.config.schema import Config
from vla_rl.demonstrations.statistics import DatasetStatistics
from vla_rl.errors import InputError, MachineError, UnknownStatistics
from vla_rl.jobs import JobKind
from vla_rl.normalization import split_keys
from vla_rl.platforms import RobotPlatform, default_platform, find_platform, read_platform
from vla_rl.preflight.demos import read_demos
from vla_rl.real_robot import NO_SIMULATOR, RealRobot
from vla_rl.storage.manifest import read_manifest
from vla_rl.storage.record import PLATFORM, Record
from vla_rl.suite import Suite, open_suite, suite_type
from vla_rl.utils import console
from vla_rl.utils.text import counted

_OF_A_SUITE = ("env.", "eval.", "train.tasks", "train.protocol")


def config_for_sft(config: Config) -> Config:
    """If no simulator is started and the robot is not the suite's, the suite and all its settings are dropped."""
    if config.demos.path is None or config.sft.evaluate or config.env.suite == real_robot.NAME:
        return config
    robot, kind = _named_robot(config, saved_too=not config.model.adapt), suite_type(split_names(config.env.suite)[0])
    # The class is asked first, since opening a suite may need its extra.
    if robot is None or not robot.misfit(getattr(kind, "platform", None) or open_suite(config.env).platform):
        return config
    dropped = {key for key in given_keys(config) if key.startswith(_OF_A_SUITE)}
    dropped |= {"model.unnorm_key"} - typed_keys(config)  # a recipe's value names the suite's data set
    values = {"env.suite": real_robot.NAME, "model.path": _path_for(config.model, kind.default_checkpoint)}
    return with_given(config, values, without=dropped)


class Start(NamedTuple):
    """The robot, the model and the data that a job begins with."""

    platform: RobotPlatform
    model: ModelSettings  # with the values that the checkpoint gives
    checkpoint: Checkpoint | None = None  # None if the job has no policy
    dataset: DatasetStatistics | None = None


def open_start(config: Config, kind: JobKind, suite: Suite, download: bool) -> Start:
    if not kind.has_policy(config):
        platform = choose_platform(config, suite)
        # A policy that learns from the recorded episodes may read any camera.
        cameras = len(platform.cameras[: config.model.num_images])
        return Start(platform, ModelSettings(platform=config.model.platform, num_images=cameras))
    if kind.learns_from_demos and config.demos.path:
        checkpoint, dataset = open_policy_and_demos(config, suite, download)
    else:
        checkpoint, dataset = open_policy_for(config, suite, download, kind.from_scratch(config)), None
    if checkpoint.is_new and not kind.learns_from_demos:
        raise InputError(
            f"model.kind={config.model.kind} has no checkpoint yet, and `vla-rl {kind.name}` needs trained weights. "
            "Train them with `vla-rl sft`, and name that run's folder as model.path."
        )
    if kind.learns and checkpoint.settings.lora_rank:
        _check_lora_base(checkpoint, kind.uses_reference(config))
    return Start(checkpoint.platform, checkpoint.settings, checkpoint, dataset)


def _check_lora_base(checkpoint: Checkpoint, uses_reference: bool) -> None:
    export = f"Run `vla-rl export {checkpoint.folder} DEST`, and start from DEST."
    if checkpoint.base is checkpoint:
        if (manifest := read_manifest(checkpoint.folder)) and not manifest.scheduled:
            raise InputError(
                f"{checkpoint.folder} is a temporary checkpoint, and will be deleted when its run continues. "
                f"A LoRA adapter needs a permanent base. {export}"
            )
    elif uses_reference:
        raise InputError(
            "With LoRA, the reference of algorithm.kl_coef is the model without its adapter, which here would be the "
            f"one from before {checkpoint.folder} was trained. {export}"
        )


def choose_platform(config: Config, suite: Suite) -> RobotPlatform:
    """The platform of a checkpoint that saved none."""
    if isinstance(suite, RealRobot):
        raise InputError(NO_SIMULATOR)
    named = config.model.platform
    platform = find_platform(named) if named else default_platform() or suite.platform
    if reason := platform.misfit(suite.platform):
        source, fix = ("model.platform", "Leave it out") if named else ("ROBOT_PLATFORM", "Unset it")
        raise InputError(
            f"{source} names {platform.name!r}, which does not fit this robot ({config.env.suite}): {reason}. "
            f"{fix}, to use {suite.platform.name!r}."
            + " To fine-tune for a robot with no simulator, set sft.evaluate=false."
            * bool(config.demos.path)
        )
    return platform


def platform_for_sft(config: Config, suite: Suite) -> RobotPlatform:
    """The demonstrations' platform, as far as it is known without opening the checkpoint."""
    if not isinstance(suite, RealRobot) or config.sft.evaluate or config.demos.path is None:
        return choose_platform(config, suite)
    if robot := _named_robot(config, saved_too=True):
        return robot
    raise InputError("Name the robot, as in model.platform=arm.yaml. docs/sft.md shows such a file.")


def open_policy_for(config: Config, suite: Suite, download: bool = True, from_scratch: bool = False) -> Checkpoint:
    suite = _as_trained(config, suite, download)
    choose_platform(config, suite)
    return _open(config, suite, suite.platform, download, None, from_scratch)


def open_policy_before_sft(config: Config, suite: Suite, download: bool = True) -> Checkpoint:
    """Only for its sizes and files. The demonstrations are not read, so its statistics are placeholders."""
    if config.demos.path is None:
        return open_policy_for(config, suite, download)
    statistics_for = None if config.sft.statistics == "checkpoint" else placeholder_statistics
    return _open_for_sft(config, suite, download, statistics_for)


def open_policy_and_demos(config: Config, suite: Suite, download: bool) -> tuple[Checkpoint, DatasetStatistics]:
    """The checkpoint's platform says how to read the demonstrations, and they may give it new statistics."""
    start = open_policy_before_sft(config, suite, download)
    dataset, (key, statistics) = read_demos(config, suite, start, quiet=not download)  # a dry run prints only YAML
    for warning in dataset.warnings:
        console.warn(warning)
    if key and len(config.demos.parts()) > 1:
        config = config.model_copy(update={"model": config.model.model_copy(update={"unnorm_key": key})})
    statistics_for = None if statistics is None else lambda _: (key, statistics)
    return _open_for_sft(config, suite, download, statistics_for), dataset


def _open_for_sft(config: Config, suite: Suite, download: bool, statistics_for: StatisticsFor | None) -> Checkpoint:
    suite = _as_trained(config, suite, download)
    platform = platform_for_sft(config, suite)
    robot = platform if isinstance(suite, RealRobot) else suite.platform
    return _open(config, suite, robot, download, statistics_for, config.sft.from_scratch)


def _as_trained(config: Config, suite: Suite, download: bool) -> Suite:
    """A job inherits the settings that a checkpoint saved. Some, such as a control mode, change the platform."""
    unset = {f"env.{key}" for key in suite.saved_keys} - given_keys(config)
    if hasattr(type(suite), "platform") or not (unset and config.model.path):
        return suite
    folder = locate(config.model.path, download).folder
    if not ((folder / PLATFORM).exists() and read_platform(folder / PLATFORM).misfit(suite.platform)):
        return suite
    saved = {key: value for key, value in Record.read(folder).trained_with.items() if key in unset}
    return open_suite(changed(config, saved).env)


def _open(
    config: Config,
    suite: Suite,
    robot: RobotPlatform,
    download: bool,
    statistics_for: StatisticsFor | None,
    from_scratch: bool,
) -> Checkpoint:
    """Without model.unnorm_key, statistics that are named after the suites come first in a mix, and otherwise last."""
    model, count = _model_for(config, suite), len(suite.members)
    if len(keys := split_keys(model.unnorm_key)) > 1 and len(keys) != count:
        raise InputError(
            f"model.unnorm_key has {len(keys)} values for {counted(count, 'suite')}. Give one, or one for each."
        )

    def open_with(key: str | None) -> Checkpoint:
        settings = model.model_copy(update={"unnorm_key": key})
        return open_checkpoint(settings, robot, download, statistics_for, from_scratch)

    if keys or statistics_for or model.path is None:
        return open_with(model.unnorm_key)
    by_name, errors = ",".join(member.dataset_name for member in suite.members), {}
    for key in (by_name, None) if count > 1 else (None, by_name):
        try:
            return open_with(key)
        except UnknownStatistics as error:
            errors[key] = error
    raise UnknownStatistics(f"{errors[None]}{' For one per suite, list them as a,b.' * (count > 1)}")


def _named_robot(config: Config, saved_too: bool) -> RobotPlatform | None:
    """The platform that model.platform, a checkpoint on this machine, or ROBOT_PLATFORM names."""
    if config.model.platform:
        return find_platform(config.model.platform)
    if saved_too and config.model.path:
        with contextlib.suppress(MachineError):  # it is not here, which opening it reports
            if (file := locate(config.model.path, download=False).folder / PLATFORM).exists():
                return read_platform(file)
    return default_platform()


def _model_for(config: Config, suite: Suite) -> ModelSettings:
    path, kind = _path_for(config.model, suite.default_checkpoint), config.model.kind
    if path is None and (kind is None or kind_class(kind).needs_folder):
        raise MachineError(f"{config.env.suite} has no default checkpoint. Set model.path to a folder or a Hub id.")
    return config.model.model_copy(update={"path": path})


def _path_for(model: ModelSettings, default: Path | None) -> str | None:
    """A kind that can start without a folder does not take a suite's default checkpoint of another kind."""
    if model.path or default is None:
        return model.path
    is_other = model.kind and model.kind != Record.read(Path(default)).settings.get("kind")
    return None if is_other and not kind_class(str(model.kind)).needs_folder else str(default)

"""Opens the demonstrations of `vla-rl sft`, and chooses the statistics that normalise them."""

from typing import Any

from vla_rl.checkpoint import NO_STATE, Checkpoint
from vla_rl.config.schema import Config
from vla_rl.demonstrations.joined import join_statistics
from vla_rl.demonstrations.statistics import DatasetStatistics, compute_in_subprocess
from vla_rl.errors import InputError
from vla_rl.normalization import split_keys
from vla_rl.preflight import scale
from vla_rl.real_robot import RealRobot
from vla_rl.suite import Suite
from vla_rl.utils import console

NewStatistics = tuple[str, dict[str, Any] | None]  # model.unnorm_key, and None if the checkpoint has those statistics


def read_demos(config: Config, suite: Suite, start: Checkpoint, quiet: bool) -> tuple[DatasetStatistics, NewStatistics]:
    """`start` gives the platform, which says how to read them."""
    parts = config.demos.parts()
    if len(parts) == 1:
        _check_one_scale(config, suite, start)
        dataset = _read(config, start, quiet)
        choice = scale.choose_scale(start, dataset, config, is_simulated=not isinstance(suite, RealRobot))
        if config.train.weights:
            choice.notes.append("train.weights does not apply to a single data set.")
        return _with_remarks(dataset, choice), (choice.name, choice.statistics)
    if len(parts) != len(suite.members):
        raise InputError(
            f"demos.path={config.demos.path} does not exist. If it is a list, it needs one data set for each suite "
            f"of env.suite={config.env.suite}."
        )
    if config.train.weights and len(config.train.weights) != len(parts):
        raise InputError(f"With demos.path, train.weights needs one number for each of the {len(parts)} data sets.")
    datasets, keys, stored = [], [], start.base.saved_statistics()
    sets: dict[str, dict[str, Any] | None] = {}
    is_listed = len(split_keys(config.model.unnorm_key)) > 1
    for place, (member, part) in enumerate(zip(suite.members, parts, strict=True)):
        model = suite.config_of(member, config).model
        wanted = model.unnorm_key or member.dataset_name
        own = config.model_copy(update={"demos": part, "model": model.model_copy(update={"unnorm_key": wanted})})
        dataset = _read(own, start, quiet)
        if config.sft.statistics == "checkpoint":
            choice = scale.keep_scale(start, dataset, place)
        else:
            choice = scale.choose_scale(start, dataset, own, is_simulated=True)
        datasets.append(_with_remarks(dataset, choice))
        keys.append(choice.name if choice.statistics is None else wanted if is_listed else member.dataset_name)
        if sets.setdefault(keys[-1], choice.statistics) != choice.statistics:
            raise InputError(f"Two data sets would be saved as {keys[-1]!r}. Set model.unnorm_key to a name for each.")
    if len(sets) == 1:
        return join_statistics(datasets), (keys[0], sets[keys[0]])
    new = {key: values or stored[key] for key, values in sets.items()} if any(sets.values()) else None
    return join_statistics(datasets), (",".join(keys), new)


def _check_one_scale(config: Config, suite: Suite, start: Checkpoint) -> None:
    """Nothing tells which suite an episode of a single data set is from."""
    wanted, stored = split_keys(config.model.unnorm_key), {} if start.is_new else start.base.saved_statistics()
    own = {member.dataset_name for member in suite.members} & {key.removesuffix("_no_noops") for key in stored}
    is_replaced = config.sft.statistics == "demos" or (config.sft.from_scratch and config.sft.statistics == "auto")
    if len(set(wanted)) > 1 or (len(own) > 1 and not wanted and not is_replaced):
        raise InputError(
            "The suites have their own statistics, and demos.path is one data set. Give one for each suite, as in "
            "demos.path=a,b. For one scale, name it as model.unnorm_key, or set sft.statistics=demos."
        )


def _read(config: Config, start: Checkpoint, quiet: bool) -> DatasetStatistics:
    if not quiet:
        console.say(f"Reading {config.demos.path}")
    dataset = compute_in_subprocess(config, start.platform)
    if start.settings.use_proprio and "proprio" not in dataset.statistics:
        raise InputError(NO_STATE)
    if len(dataset.cameras) < (start.settings.num_images or 1):
        raise InputError(
            f"model.num_images={start.settings.num_images}, and {config.demos.path} gives only "
            f"{', '.join(dataset.cameras)}. Name its cameras as demos.cameras, or lower that key.\n{dataset.describe()}"
        )
    return dataset


def _with_remarks(dataset: DatasetStatistics, choice: scale.Scale) -> DatasetStatistics:
    return dataset._replace(notes=[*dataset.notes, *choice.notes], warnings=[*dataset.warnings, *choice.warnings])

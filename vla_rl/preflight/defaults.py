"""Values for the keys that the user left unset: from the checkpoint, the protocol and the suite."""

from typing import Any

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.files import read_json
from vla_rl.config.recipe import changed, check_ppo_suits, given_keys, lora_learning_rates
from vla_rl.config.schema import Config
from vla_rl.demonstrations.statistics import DatasetStatistics
from vla_rl.jobs import JobKind
from vla_rl.preflight.choosing import Start
from vla_rl.protocols.naming import choose_protocol, known_robot
from vla_rl.protocols.sample import sampled_tasks
from vla_rl.storage.record import RECORD
from vla_rl.suite import TRAINED_TASKS, Suite, open_suite

_IDLE = "algorithm.subtract_idle_reward"


def with_defaults(given: Config, kind: JobKind, suite: Suite, start: Start | None) -> Config:
    """A dry run may lack `start`."""
    checkpoint, dataset = (start.checkpoint, start.dataset) if start else (None, None)
    if start and not checkpoint:
        given = given.model_copy(update={"model": start.model})  # the recipe's checkpoint is not used
    config = changed(given, {f"model.{key}": value for key, value in start.model}) if start else given
    if checkpoint and kind.learns_from_rollouts:
        check_ppo_suits(given, config.model.kind)
    if checkpoint:
        own = checkpoint.base.defaults
        config = changed(config, {key: own[key] for key in own.keys() - given_keys(given)})
    if checkpoint and checkpoint.is_new:
        config = changed(config, {"sft.from_scratch": True})
    if config.model.lora_rank:  # perhaps only because the checkpoint is an adapter
        config = changed(config, lora_learning_rates(given))
    config = changed(config, _choose_env(given, kind, suite, checkpoint, dataset))
    if config.algorithm.has_critic and _IDLE not in given_keys(given):
        members = open_suite(config.env).members  # the protocol may have set success_at_end
        config = changed(config, {_IDLE: not all(own.rewards_progress or own.success_at_end for own in members)})
    if kind.scores and not kind.learns and checkpoint and config.train.tasks is None:
        config = changed(config, _trained_tasks(checkpoint, suite))
    return changed(config, sampled_tasks(config, suite))


def device_defaults(config: Config, suite: Suite, device: str) -> dict[str, Any]:
    return {f"env.{key}": value for key, value in suite.defaults(device).items() if getattr(config.env, key) is None}


def _trained_tasks(checkpoint: Checkpoint, suite: Suite) -> dict[str, list[str]]:
    """The checkpoint's train.tasks, as far as the suite has them. Either job may join further suites."""
    recorded = checkpoint.trained_with().get(TRAINED_TASKS)
    if not isinstance(recorded, list):
        return {}
    names = set(map(str, recorded))
    trained = [name for task, name in enumerate(suite.tasks) if suite.trained_as(task) & names]
    return {"train.tasks": trained} if trained else {}


def _choose_env(
    config: Config, kind: JobKind, suite: Suite, checkpoint: Checkpoint | None, dataset: DatasetStatistics | None
) -> dict[str, Any]:
    """The protocol's keys. If nothing states the robot, that is an error, unless no simulator is started."""
    demos_robot = dataset.robot if dataset else None
    chosen = choose_protocol(config, suite, checkpoint, demos_robot)
    if checkpoint is None or known_robot(config, suite, checkpoint, demos_robot):
        return chosen
    if not kind.simulates(config):
        return {key: value for key, value in chosen.items() if key not in suite.robot_keys}
    if not config.eval.protocol and _is_foreign(checkpoint, has_demos=dataset is not None):
        for member in suite.members:
            member.check_foreign_policy()
    return chosen


def _is_foreign(checkpoint: Checkpoint, has_demos: bool) -> bool:
    """Whether it may have been trained on a robot that its record omits. The first release had only the default."""
    record = checkpoint.folder / RECORD
    if not record.exists():
        return True
    return has_demos if checkpoint.settings.adapt else "trained_with" in read_json(record)

"""Normalisation statistics for a new model that learns from the suite's scripted expert.

The job records its demonstrations only after the model is built, so a sample of them is rolled out beforehand.
"""

import contextlib
import json
from typing import Any

import numpy as np

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.recipe import config_from, dotted
from vla_rl.config.schema import Config
from vla_rl.demonstrations.statistics import DEADLINE, statistics_of_rows
from vla_rl.errors import InputError, UnplayableScene
from vla_rl.platforms import RobotPlatform
from vla_rl.suite import open_suite
from vla_rl.utils.checks import Check, Finding

_ACTIONS = 2000  # in the sample, shared between the tasks. Each task gives at least one whole episode


def with_expert_statistics(new: Checkpoint, config: Config) -> Checkpoint:
    """The simulator runs in a process of its own, as it does in an env actor."""
    arguments, environment = (dotted(config), new.platform.model_dump()), open_suite(config.env).actor_environment()
    fix = "`vla-rl check` tests the suite and its expert."
    check = Check("expert", f"{__name__}:measure", fix, arguments, environment, DEADLINE, python=config.env.python)
    if (finding := check.run()).status != "ok":
        raise InputError(str(finding))
    return type(new)(new.folder, new.settings, new.platform, json.loads(finding.detail))


def measure(settings: dict[str, Any], robot: dict[str, Any]) -> Finding:
    config, platform = config_from(settings), RobotPlatform(**robot)
    suite, actions, states = open_suite(config.env), [], []
    tasks = suite.select_tasks(config.train.tasks)
    for done, task in enumerate(tasks, 1):
        with suite.make_env(task, platform.cameras[:1]) as env:
            for trial in range(max(config.sft.episodes // len(tasks), 1)):
                with contextlib.suppress(UnplayableScene):
                    observation, _ = suite.demonstration_scene(task, trial).reset(env)
                    expert = suite.expert(env, np.random.default_rng([task, trial]))
                    for _ in range(suite.max_steps):
                        label, action = expert()
                        actions.append(np.array(label))
                        states += [np.array(observation["proprio"])] if platform.proprio_size else []
                        observation, _, terminated, truncated, info = env.step(platform.to_env(action))
                        if suite.ends_episode(terminated, truncated, info):
                            break
                    if len(actions) >= _ACTIONS * done / len(tasks):
                        break
    if not actions:
        raise InputError(f"The expert of {config.env.suite} could not run any of its scenes.")
    return Finding("ok", json.dumps(statistics_of_rows(np.array(actions), np.array(states), platform)))

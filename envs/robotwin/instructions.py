"""An episode's instruction, without the planner that RoboTwin needs for it."""

import contextlib
import random
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vla_rl.errors import InputError

from .upstream import Upstream

# What a task's `play_once` calls to move the robot or to look at the result.
_MOTIONS = ("move", "delay", "place_actor", "check_success")


def find_placeholders(task: Any) -> dict[str, str]:
    """Runs the expert's script without moving, and returns the instruction's placeholders.

    The script chooses arms from the starting poses alone. In three tasks it also sets what `check_success` reads.
    """
    with contextlib.ExitStack() as patches:
        for name in _MOTIONS:
            patches.enter_context(mock.patch.object(task, name, lambda *_, **__: None))
        patches.enter_context(mock.patch.object(task, "grasp_actor", _idle_grasp))
        patches.enter_context(mock.patch.object(task, "plan_success", False))  # the other helpers then plan nothing
        task.play_once()
    return {key: str(value) for key, value in task.info["info"].items()}


def _idle_grasp(*_: Any, **__: Any) -> tuple[None, list[SimpleNamespace]]:
    """One script adjusts the two poses of a grasp before it moves."""
    return None, [SimpleNamespace(target_pose=[0.0] * 7) for _ in range(2)]


def choose_instruction(upstream: Upstream, task: str, placeholders: dict[str, str], pool: str, seed: int) -> str:
    """RoboTwin samples from Python's global generator without seeding it, so a group's instructions would differ."""
    callers = random.getstate()
    random.seed(seed)
    try:
        return upstream.instructions.generate_episode_descriptions(task, [placeholders], 1)[0][pool][0]
    except (IndexError, OSError, SystemExit):
        raise InputError(
            f"{upstream.checkout.code / 'description'} has no {pool} instruction for {task} with {placeholders}. "
            "Check its task_instruction and objects_description folders."
        ) from None
    finally:
        random.setstate(callers)

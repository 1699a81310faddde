"""Skips redundant work in RoboTwin's control loop. Every state and frame stays the same."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def without_repeats(task: Any) -> Iterator[None]:
    """Use it while actions are executed and no frame is rendered."""
    robot, scene = task.robot, task.scene
    compensate, step, compensated = robot._entity_qf, scene.step, set[int]()

    def compensate_once(entity: Any) -> None:
        """RoboTwin computes a robot's gravity compensation up to eight times between two physics steps."""
        if id(entity) not in compensated:
            compensated.add(id(entity))
            compensate(entity)

    def step_and_forget() -> None:
        compensated.clear()
        step()

    # RoboTwin updates the renderer at every physics step. With flickering light, that also samples random colours.
    update_render = task._update_render if task.crazy_random_light else lambda: None
    with (
        mock.patch.object(robot, "_entity_qf", compensate_once),
        mock.patch.object(scene, "step", step_and_forget),
        mock.patch.object(task, "_update_render", update_render),
    ):
        yield

"""Spares RoboTwin's control loop the work that it repeats. Every state and frame stays the same."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def without_repeats(task: Any) -> Iterator[None]:
    """While actions are played, and no frame is drawn."""
    robot, scene = task.robot, task.scene
    compensate, step, compensated = robot._entity_qf, scene.step, set[int]()

    def compensate_once(entity: Any) -> None:
        """RoboTwin works out a robot's gravity up to eight times between two physics steps."""
        if id(entity) not in compensated:
            compensated.add(id(entity))
            compensate(entity)

    def step_and_forget() -> None:
        compensated.clear()
        step()

    # It tells the renderer of every physics step. Under flickering light, that also draws the lights' colours.
    update_render = task._update_render if task.crazy_random_light else lambda: None
    with (
        mock.patch.object(robot, "_entity_qf", compensate_once),
        mock.patch.object(scene, "step", step_and_forget),
        mock.patch.object(task, "_update_render", update_render),
    ):
        yield

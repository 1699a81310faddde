"""A scripted expert for a few of libero_goal's tasks. It reads the simulator's state, and follows waypoints."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from .simulation import Simulation

_GAIN = 20  # of the action, for each metre that is left
_NOISE = 0.15  # on the moves that are executed: shaky demonstrations also show how to recover
_BOWL, _KNOB = "akita_black_bowl_1_main", "flat_stove_1_button"
_RIM = 0.045  # from the bowl's centre


class Waypoint(NamedTuple):
    body: str
    offset: tuple[float, float, float]  # from where that body was as the episode began
    within: float = 0.0  # metres at which it counts as reached
    patience: int = 40  # actions after which it counts as reached anyway
    closed: bool = False
    twist: float = 0.0  # the action about the vertical


def _carry_the_bowl(body: str, x: float, height: float) -> list[Waypoint]:
    return [
        Waypoint(_BOWL, (0, _RIM, 0.11), 0.025),
        Waypoint(_BOWL, (0, _RIM, 0.03), 0.008, 25),
        Waypoint(_BOWL, (0, _RIM, 0.03), patience=7, closed=True),
        Waypoint(_BOWL, (0, _RIM, height + 0.08), 0.03, closed=True),
        Waypoint(body, (x, _RIM, height + 0.07), 0.015, closed=True),
        Waypoint(body, (x, _RIM, height), 0.008, 20, closed=True),
        Waypoint(body, (x, _RIM, height)),
    ]


SCRIPTS = {
    "put the bowl on the plate": _carry_the_bowl("plate_1_main", 0, 0.03),
    "turn on the stove": [
        Waypoint(_KNOB, (0, 0, 0.11), 0.025),
        Waypoint(_KNOB, (0, 0, 0.03), 0.008, 25),
        Waypoint(_KNOB, (0, 0, 0.03), patience=7, closed=True),
        Waypoint(_KNOB, (0, 0, 0.03), closed=True, twist=0.3),
    ],
}


class Expert:
    def __init__(self, simulation: Simulation, instruction: str, rng: np.random.Generator) -> None:
        self._simulation, self._rng, self._spent = simulation, rng, 0
        self._ahead = deque(
            (point, simulation.data.body(point.body).xpos + point.offset) for point in SCRIPTS[instruction]
        )

    def __call__(self) -> tuple[np.ndarray, np.ndarray]:
        """The label and the action, in the policy's convention: a gripper of 1 is open."""
        hand = self._simulation.proprio()[:3]
        point, place = self._ahead[0]
        if len(self._ahead) > 1 and (np.linalg.norm(place - hand) < point.within or self._spent >= point.patience):
            self._ahead.popleft()
            (point, place), self._spent = self._ahead[0], 0
        self._spent += 1
        move = _GAIN * (place - hand)
        label = np.array([*move / max(1, *np.abs(move)), 0, 0, point.twist, not point.closed])
        return label, label + np.pad(self._rng.normal(0, _NOISE, 3), (0, 4))

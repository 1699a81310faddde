"""A scripted expert for a few of libero_goal's tasks. It reads the simulator's state, and follows waypoints."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from .simulation import Simulation

_GAIN = 20  # action per metre of position error
_NOISE = 0.15  # added to the executed moves: noisy demonstrations also show how to recover
_BOWL, _PLATE, _KNOB = "akita_black_bowl_1_main", "plate_1_main", "flat_stove_1_button"
_RIM = 0.04  # from the bowl's centre


class Waypoint(NamedTuple):
    body: str
    offset: tuple[float, float, float]  # from where that body was as the episode began
    within: float = 0.0  # distance in metres at which it counts as reached
    patience: int = 40  # actions after which it counts as reached anyway
    closed: bool = False
    twist: float = 0.0  # the yaw action


SCRIPTS = {
    "put the bowl on the plate": [
        Waypoint(_BOWL, (0, _RIM, 0.09), 0.025),
        Waypoint(_BOWL, (0, _RIM, 0.02), 0.012, 20),
        Waypoint(_BOWL, (0, _RIM, 0.02), patience=9, closed=True),
        Waypoint(_BOWL, (0, _RIM, 0.09), 0.035, closed=True),
        Waypoint(_PLATE, (0, _RIM, 0.08), 0.025, closed=True),
        Waypoint(_PLATE, (0, _RIM, 0.025), 0.012, 15, closed=True),
        Waypoint(_PLATE, (0, _RIM, 0.025)),
    ],
    "turn on the stove": [
        Waypoint(_KNOB, (0, 0, 0.11), 0.012),
        Waypoint(_KNOB, (0, 0, 0.04), 0.012, 15),
        Waypoint(_KNOB, (0, 0, 0.04), patience=7, closed=True),
        Waypoint(_KNOB, (0, 0, 0.04), closed=True, twist=0.6),
    ],
}


class Expert:
    def __init__(self, simulation: Simulation, instruction: str, rng: np.random.Generator) -> None:
        self._simulation, self._rng, self._spent = simulation, rng, 0
        self._ahead = deque(
            (point, simulation.data.body(point.body).xpos + point.offset) for point in SCRIPTS[instruction]
        )

    def __call__(self) -> tuple[np.ndarray, np.ndarray]:
        """The label and the action, in the convention of the LIBERO platform: a gripper of 1 is open."""
        hand = self._simulation.proprio()[:3]
        point, place = self._ahead[0]
        if len(self._ahead) > 1 and (np.linalg.norm(place - hand) < point.within or self._spent >= point.patience):
            self._ahead.popleft()
            (point, place), self._spent = self._ahead[0], 0
        self._spent += 1
        move = _GAIN * (place - hand)
        label = np.array([*move / max(1, *np.abs(move)), 0, 0, point.twist, not point.closed])
        return label, label + np.pad(self._rng.normal(0, _NOISE, 3), (0, 4))

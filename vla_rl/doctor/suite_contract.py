"""`vla-rl check`: tries a suite's envs against what rollouts rely on."""

import copy
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from vla_rl.errors import InputError, UnplayableScene
from vla_rl.platforms import RobotPlatform
from vla_rl.suite import Scene, Suite, instruction_of, plays_chunks, succeeded

_STEPS = 3


class _Breach(Exception):
    """What is wrong, and how to mend it."""


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise _Breach(message)


class TaskCheck:
    """The checks run in order, on one env."""

    def __init__(self, suite: Suite, platform: RobotPlatform, task: int) -> None:
        self._suite, self._platform, self._task = suite, platform, task

    def run(self) -> Iterator[tuple[str, str | None]]:
        """Each check's name, with its problem if it has one."""
        foundations = {"starts": self._starts, "observations": self._observations, "actions": self._actions}
        others = {"success flag": self._success, "seeding": self._seeding, "scenes": self._scenes_differ}
        try:
            for name, check in foundations.items():
                yield name, (problem := _problem_of(check))
                if problem:
                    return
            if plays_chunks(self._env) and not self._suite.chunk_is_one_motion:
                others["step_chunk"] = self._chunks
            if self._task in self._suite.expert_tasks:
                others["expert"] = self._expert
            for name, check in others.items():
                yield name, _problem_of(check)
        finally:
            if hasattr(self, "_env"):
                self._env.close()

    def _starts(self) -> None:
        env = self._suite.make_env(self._task, self._platform.cameras)
        _require(isinstance(env, gymnasium.Env), f"make_env returned {type(env).__name__}, not a gymnasium.Env.")
        self._env: Any = env
        self._scenes: list[Scene] = []
        for trial in range(min(20, self._suite.scene_count("validation") or 20)):
            scene = self._suite.scene("validation", self._task, trial)
            try:
                result = scene.reset(env)
            except UnplayableScene:
                continue
            _require(_is_tuple(result, 2), "reset must return (observation, info), as in Gymnasium.")
            text = instruction_of(self._suite.tasks[self._task], result[1])
            _require(isinstance(text, str) and text, f'info["instruction"] must be text, not {text!r}.')
            self._scenes.append(scene)
            self._first = copy.deepcopy(result[0])
            if len(self._scenes) == 2:
                return
        _require(self._scenes, "None of the first validation scenes can be played.")

    def _observations(self, seen: Any = None) -> None:
        seen, platform = self._first if seen is None else seen, self._platform
        _require(
            isinstance(seen, Mapping) and isinstance(seen.get("images"), Mapping),
            'An observation must be {"images": {camera: frame}, "proprio": ...}. Wrap the env to reshape it.',
        )
        for camera in platform.cameras:
            frame = seen["images"].get(camera)
            _require(frame is not None, f"The platform reads {camera!r}, and the env has {list(seen['images'])}.")
            _require(
                isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.shape[2:] == (3,),
                f"{camera!r} is {np.asarray(frame).dtype} {np.shape(frame)}. It must be uint8 [height, width, 3].",
            )
            _require(np.ptp(frame) > 0, f"{camera!r} is blank. Check the renderer.")
        if platform.proprio_size:
            shape = np.shape(seen.get("proprio"))
            _require(
                shape == (platform.proprio_size,), f"proprio is {shape}, and proprio_size is {platform.proprio_size}."
            )
            _require(np.isfinite(seen["proprio"]).all(), "proprio holds NaN or infinity.")
        _require(seen in self._env.observation_space, "An observation is outside the env's own observation_space.")

    def _actions(self) -> None:
        space, size = self._env.action_space, self._platform.action_size
        _require(
            isinstance(space, gymnasium.spaces.Box) and space.shape == (size,),
            f"action_space is {space}, and the platform needs a Box of action_size={size}.",
        )
        space.seed(0)
        middle = np.mean([space.sample() for _ in range(100)], axis=0)
        self._moves = np.array([middle + 0.1 * (space.sample() - middle) for _ in range(_STEPS)], np.float64)
        self._played = self._play(self._scenes[0])

    def _play(self, scene: Scene) -> list[Any]:
        """The first observation, then each step's result."""
        played = [copy.deepcopy(scene.reset(self._env)[0])]
        for move in self._moves:
            result = self._env.step(move)
            _require(_is_tuple(result, 5), "step must return (observation, reward, terminated, truncated, info).")
            self._observations(result[0])
            _require(
                np.ndim(result[1]) == 0 and np.isfinite(result[1]), f"The reward {result[1]!r} is no finite number."
            )
            played.append(copy.deepcopy(result))
            if self._suite.ends_episode(result[2], result[3], result[4]):
                break
        return played

    def _success(self) -> None:
        for _, _, terminated, _, info in self._played[1:]:
            flag = succeeded(terminated, info)
            _require(isinstance(flag, bool | np.bool_) or flag in (0, 1), f"The success flag is {flag!r}, not a bool.")
            _require(
                not flag,
                f'{_STEPS} random actions count as a success. Set info["success"], or terminated is taken for it.',
            )

    def _seeding(self) -> None:
        self._play(self._scenes[-1])
        again = self._play(self._scenes[0])
        _require(
            _same(again[0], self._played[0]),
            "The same seed gave another start. Draw everything from reset's seed: a group must share its scene.",
        )
        _require(
            _same([step[:4] for step in again[1:]], [step[:4] for step in self._played[1:]]),
            "The same start and actions gave another episode. Some state outlives reset, or step draws unseeded.",
        )

    def _scenes_differ(self) -> None:
        if len(self._scenes) > 1:
            _require(not _same(self._first, self._played[0]), "Two trials start alike. Does reset use its seed?")

    def _chunks(self) -> None:
        self._scenes[0].reset(self._env)
        seen, _, _, _, info = self._env.step_chunk(self._moves)
        _require(
            info.get("steps") == len(self._played) - 1, 'step_chunk must count the actions played in info["steps"].'
        )
        _require(_same(seen, self._played[-1][0]), "step_chunk ends elsewhere than the same actions through step.")

    def _expert(self) -> None:
        for trial in range(5):
            self._suite.demonstration_scene(self._task, trial).reset(self._env)
            expert = self._suite.expert(self._env, np.random.default_rng(trial))
            for _ in range(self._suite.max_steps):
                _, _, terminated, truncated, info = self._env.step(self._platform.to_env(expert()[1]))
                if self._suite.ends_episode(terminated, truncated, info):
                    break
            if succeeded(terminated, info):
                return
        raise _Breach("The expert never succeeded in 5 episodes. Check it, the success flag and the horizon.")


def _problem_of(check: Callable[[], None]) -> str | None:
    try:
        check()
    except (_Breach, InputError) as breach:
        return str(breach)
    except Exception:
        return traceback.format_exc()
    return None


def _is_tuple(result: Any, length: int) -> bool:
    return isinstance(result, Sequence) and len(result) == length and isinstance(result[-1], Mapping)


def _same(first: Any, second: Any) -> bool:
    """Allows for a GPU's renderer, whose pixels vary a little between equal frames."""
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, np.ndarray) and first.dtype == np.uint8 and first.shape == second.shape:
        return bool((np.abs(first.astype(int) - second) > 16).mean() < 1e-4)
    return bool(data_equivalence(first, second))

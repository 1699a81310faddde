"""The env actor: long-lived simulators, and the image preprocessing. It imports no torch."""

import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from vla_rl.config.recipe import config_from
from vla_rl.errors import UnplayableScene
from vla_rl.platforms import Observation, RobotPlatform
from vla_rl.rollout.health import MemoryWatch, check_state
from vla_rl.runtime import activity
from vla_rl.suite import EpisodeSpec, Scene, StepResult, Suite, instruction_of, open_suite, plays_chunks, succeeded
from vla_rl.tracking.run_folder import RunFolder
from vla_rl.tracking.video import write_video

Order = EpisodeSpec | np.ndarray  # start this episode, or play this chunk


class Reply(NamedTuple):
    observation: Observation | None  # None once the episode is over
    reward: float = 0.0
    steps: int = 0
    terminated: bool = False
    success: bool = False
    skipped: str | None = None  # why the scene cannot be played


class EnvHost:
    def __init__(self, settings: dict[str, Any], platform: RobotPlatform) -> None:
        config = config_from(settings)
        if config.eval.videos and config.output_dir:
            RunFolder(config.output_dir).check_shared("An env actor")
        self._suite = open_suite(config.env)
        self._platform = platform
        cameras = platform.cameras[: config.model.num_images]
        self._slots: dict[int, _Slot] = defaultdict(lambda: _Slot(self._suite, platform, cameras))
        self._memory = MemoryWatch(config.faults.env_growth_gib)

    def serve(self, orders: dict[int, Order]) -> tuple[dict[int, Reply], float]:
        """Each slot's reply, and the seconds that they took."""
        began = time.perf_counter()
        self._memory.check()
        replies = {}
        for index, order in orders.items():
            slot = self._slots[index]
            if isinstance(order, EpisodeSpec):
                replies[index] = slot.start(order, self._suite.scene(order.split, order.task, order.trial))
            else:
                replies[index] = slot.play(order)
        if any(reply.observation is None for reply in replies.values()):
            self._memory.episode_ended()
        return replies, time.perf_counter() - began

    def demonstrate(self, specs: Sequence[EpisodeSpec]) -> list[tuple[Observation, np.ndarray]]:
        """From the expert's successful episodes: every observation, with the chunk that follows it."""
        slot, length, examples = self._slots[0], self._platform.chunk_length, []
        for spec in sorted(specs, key=lambda spec: spec.task):
            reply = slot.start(spec, self._suite.demonstration_scene(spec.task, spec.trial))
            expert = self._suite.expert(slot.env, np.random.default_rng(spec.sample_seed))
            seen, labels = [], []
            while reply.observation is not None:
                label, action = expert()
                seen.append(reply.observation)
                labels.append(label)
                reply = slot.play(action[None])
            if reply.success:
                padded = np.array(labels + labels[-1:] * length)
                examples += [(observation, padded[i : i + length]) for i, observation in enumerate(seen)]
        return examples


class _Slot:
    """One simulator, kept for as long as its task stays the same."""

    env: gymnasium.Env
    spec: EpisodeSpec

    def __init__(self, suite: Suite, platform: RobotPlatform, cameras: Sequence[str]) -> None:
        self._suite, self._platform, self._cameras = suite, platform, cameras
        self._task: int | None = None

    def start(self, spec: EpisodeSpec, scene: Scene) -> Reply:
        name = self._suite.tasks[spec.task]
        self._episode = {"id": spec.id, "split": spec.split, "task": spec.task, "name": name, "trial": spec.trial}
        if spec.task != self._task:
            activity.note("loading", self._episode)
            if self._task is not None:
                self.env.close()
                del self.env  # two LIBERO scenes at once would double the actor's memory
            self.env, self._task = self._suite.make_env(spec.task, self._cameras), spec.task
        self.spec, self._steps = spec, 0
        activity.note("resetting", self._episode)
        try:
            seen, info = scene.reset(self.env)
        except UnplayableScene as reason:
            return Reply(None, skipped=str(reason) or "unplayable")
        check_state(self.env, seen)
        self._instruction = instruction_of(name, info)
        self._film: list[Any] = []
        self._shoot(seen)
        return Reply(self._observation(seen))

    def play(self, chunk: np.ndarray) -> Reply:
        activity.note("playing", self._episode)
        actions = self._platform.to_env(chunk)[: self._suite.max_steps - self._steps]
        # A film has a frame for each action, unless splitting the chunk up would change the episode.
        whole = plays_chunks(self.env) and (self.spec.video is None or self._suite.chunk_is_one_motion)
        seen, reward, terminated, truncated, info = (self._step_whole if whole else self._step_each)(actions)
        check_state(self.env, seen, float(reward))
        self._steps += info["steps"]
        if not (terminated or truncated or self._steps >= self._suite.max_steps):
            return Reply(self._observation(seen), float(reward), info["steps"])
        success = bool(succeeded(terminated, info))
        if self.spec.video:
            file = self.spec.video.with_name(f"{self.spec.video.name}_{'success' if success else 'failure'}.mp4")
            try:
                write_video(self._film, file, self.env.metadata.get("render_fps", 20))
            except OSError as error:  # the episode itself is sound
                print(f"Warning: cannot write {file}: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
        return Reply(None, float(reward), info["steps"], bool(terminated), success)

    def _step_whole(self, actions: np.ndarray) -> StepResult:
        result = self.env.step_chunk(actions)  # type: ignore[attr-defined]
        self._shoot(result[0])
        return result

    def _step_each(self, actions: np.ndarray) -> StepResult:
        rewards = []
        for action in actions:
            seen, reward, terminated, truncated, info = self.env.step(action)
            rewards.append(float(reward))
            self._shoot(seen)
            if terminated or truncated:
                break
        return seen, sum(rewards), terminated, truncated, {**info, "steps": len(rewards)}

    def _shoot(self, seen: dict[str, Any]) -> None:
        if self.spec.video:
            self._film.append(self.env.render() if self.env.render_mode else seen["images"][self._cameras[0]].copy())

    def _observation(self, seen: dict[str, Any]) -> Observation:
        images = self._platform.prepare_images([seen["images"][camera] for camera in self._cameras])
        proprio = seen.get("proprio")
        return Observation(images, None if proprio is None else np.array(proprio), self._instruction)

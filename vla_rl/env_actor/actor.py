"""The env actor: long-lived simulators, and the image preprocessing. It imports no torch."""

import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from vla_rl.config.recipe import config_from
from vla_rl.demonstrations.recordings import EpisodeRecorder
from vla_rl.env_actor.health import MemoryWatch, check_state
from vla_rl.episode import EpisodeSpec
from vla_rl.errors import UnplayableScene
from vla_rl.platforms import Observation, RobotPlatform
from vla_rl.preprocessing import Preprocessor
from vla_rl.runs.folder import RunFolder
from vla_rl.suite import StepResult, Suite, instruction_of, open_suite, plays_chunks, succeeded
from vla_rl.utils import activity
from vla_rl.utils.video import write_video

Command = EpisodeSpec | np.ndarray  # start this episode, or play this chunk


class Reply(NamedTuple):
    observation: Observation | None  # the last one of an episode is sent only if the episode is learnt from
    done: bool = False
    reward: float = 0.0
    steps: int = 0
    terminated: bool = False
    success: bool = False
    skipped: str | None = None  # why the scene cannot be played


class EnvActor:
    def __init__(self, settings: dict[str, Any], platform: RobotPlatform, preprocessor: Preprocessor) -> None:
        config = config_from(settings)
        self._folder = config.output_dir and RunFolder(config.output_dir)
        self._suite = open_suite(config.env)
        cameras = platform.cameras[: config.model.num_images]
        self._slots: dict[int, _Slot] = defaultdict(lambda: _Slot(self._suite, platform, preprocessor, cameras))
        self._memory = None if config.in_process else MemoryWatch(config.faults.env_growth_gib)

    def serve(self, commands: dict[int, Command]) -> tuple[dict[int, Reply], float]:
        """Each slot's reply, and the seconds that they took."""
        began = time.perf_counter()
        if self._memory:
            self._memory.check()
        replies = {}
        for index, command in commands.items():
            slot = self._slots[index]
            if isinstance(command, EpisodeSpec):
                if self._folder and (command.video or command.recording):
                    self._folder.check_shared("An env actor")
                replies[index] = slot.start(command)
            else:
                replies[index] = slot.step(command)
        if self._memory and any(reply.done for reply in replies.values()):
            self._memory.episode_ended()
        return replies, time.perf_counter() - began

    def close(self) -> None:
        for slot in self._slots.values():
            slot.close()


class _Slot:
    """One simulator, kept for as long as its task stays the same."""

    env: gymnasium.Env
    spec: EpisodeSpec

    def __init__(
        self, suite: Suite, platform: RobotPlatform, preprocessor: Preprocessor, cameras: Sequence[str]
    ) -> None:
        self._suite, self._platform, self._preprocessor, self._cameras = suite, platform, preprocessor, cameras
        self._task: int | None = None
        self._ends_at_success: set[int] = set()  # tasks whose env has been seen to terminate at one

    def start(self, spec: EpisodeSpec) -> Reply:
        name = self._suite.tasks[spec.task]
        self._episode = {"id": spec.id, "split": spec.split, "task": spec.task, "name": name, "trial": spec.trial}
        if spec.task != self._task:
            activity.note("loading", self._episode)
            self.close()
            self.env, self._task = self._suite.make_env(spec.task, self._cameras), spec.task
        self.spec, self._steps = spec, 0
        self._horizon = min(spec.cutoff or self._suite.max_steps, self._suite.max_steps)
        activity.note("resetting", self._episode)
        if spec.by_expert:
            scene = self._suite.demonstration_scene(spec.task, spec.trial)
        elif spec.split == "held_out":
            scene = self._suite.held_out_scene(spec.task, spec.trial)
        else:
            scene = self._suite.scene(spec.split, spec.task, spec.trial)
        try:
            seen, info = scene.reset(self.env)
        except UnplayableScene as reason:
            return Reply(None, done=True, skipped=str(reason) or "unplayable")
        check_state(self.env, seen)
        self._instruction = instruction_of(name, info)
        self._video_frames: list[Any] = []
        self._recorder = spec.recording and EpisodeRecorder(name, self._instruction, self._cameras, self._rate)
        self._see(seen)
        return self._demonstrate() if spec.by_expert else Reply(self._observation())

    def step(self, chunk: np.ndarray) -> Reply:
        reply = self._execute(chunk, chunk)
        return reply if reply.done and not self.spec.is_learnt_from else reply._replace(observation=self._observation())

    def close(self) -> None:
        if self._task is not None:
            self.env.close()
            del self.env  # two LIBERO scenes at once would double the actor's memory
            self._task = None

    @property
    def _chunks_are_safe(self) -> bool:
        """Otherwise `step_chunk` might run past a success that does not last."""
        suite = self._suite
        declared = suite.chunk_stops_at_success or suite.success_at_end or suite.chunk_is_one_motion
        return declared or self.spec.task in self._ends_at_success

    @property
    def _rate(self) -> int:
        return self.env.metadata.get("render_fps", 20)

    def _demonstrate(self) -> Reply:
        expert, reply = self._suite.expert(self.env, np.random.default_rng(self.spec.sample_seed)), Reply(None)
        while not reply.done:
            label, action = expert()
            reply = self._execute(np.asarray(action)[None], np.asarray(label)[None])
        return reply

    def _execute(self, chunk: np.ndarray, labels: np.ndarray) -> Reply:
        """A recording stores `labels` in place of the executed actions. The reply has no observation yet."""
        activity.note("playing", self._episode)
        actions = self._platform.to_env(chunk)[: self._horizon - self._steps]
        # A tape has a frame for each action. So has a film, unless splitting the chunk up would change the episode.
        each = self._recorder or (self.spec.video and not self._suite.chunk_is_one_motion)
        each = each or not (self._chunks_are_safe and plays_chunks(self.env))
        seen, reward, terminated, truncated, info = self._step_each(actions, labels) if each else self._step(actions)
        check_state(self.env, seen, float(reward))
        self._steps += info["steps"]
        if not (self._suite.ends_episode(terminated, truncated, info) or self._steps >= self._horizon):
            return Reply(None, False, float(reward), info["steps"])
        success = bool(succeeded(terminated, info))
        if success and terminated:
            self._ends_at_success.add(self.spec.task)
        if self._recorder and self.spec.recording:
            self._recorder.save(self.spec.recording, success)
        if self.spec.video:
            file = self.spec.video.with_name(f"{self.spec.video.name}_{'success' if success else 'failure'}.mp4")
            try:
                write_video(self._video_frames, file, self._rate)
            except Exception as error:  # the episode itself is sound
                print(f"Warning: cannot write {file}: {error!r:.500}", file=sys.stderr)
        return Reply(None, True, float(reward), info["steps"], bool(terminated), success)

    def _step(self, actions: np.ndarray) -> StepResult:
        result = self.env.step_chunk(actions)  # type: ignore[attr-defined]
        self._see(result[0])
        return result

    def _step_each(self, actions: np.ndarray, labels: np.ndarray) -> StepResult:
        rewards = []
        for action, label in zip(actions, labels, strict=False):
            if self._recorder:
                self._recorder.add(self._seen, label)
            seen, reward, terminated, truncated, info = self.env.step(action)
            rewards.append(float(reward))
            self._see(seen)
            if self._suite.ends_episode(terminated, truncated, info):
                break
        return seen, sum(rewards), terminated, truncated, {**info, "steps": len(rewards)}

    def _see(self, seen: dict[str, Any]) -> None:
        self._seen = seen
        if self.spec.video:
            self._video_frames.append(
                self.env.render() if self.env.render_mode else seen["images"][self._cameras[0]].copy()
            )

    def _observation(self) -> Observation:
        images = np.stack([self._preprocessor(self._seen["images"][camera]) for camera in self._cameras])
        proprio = self._seen.get("proprio")
        return Observation(images, None if proprio is None else np.array(proprio), self._instruction)

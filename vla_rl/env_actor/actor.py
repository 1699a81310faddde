"""The env actor: long-lived simulators, and the image preprocessing. It imports no torch."""

import itertools
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from vla_rl.config.recipe import config_from
from vla_rl.config.schema import Config
from vla_rl.demonstrations.recordings import EpisodeRecorder
from vla_rl.env_actor.footage import VideoRecorder
from vla_rl.env_actor.health import MemoryWatch, check_state
from vla_rl.env_actor.info import plain_values
from vla_rl.env_actor.replay import fast_forward, trace
from vla_rl.episode import Demonstration, EpisodeSpec, Footage
from vla_rl.errors import UnplayableScene
from vla_rl.platforms import Observation, RobotPlatform
from vla_rl.preprocessing import Preprocessor
from vla_rl.runs.folder import RunFolder
from vla_rl.suite import UNLIMITED, Scene, StepResult, Suite, instruction_of, open_suite, plays_chunks, succeeded
from vla_rl.utils import activity

Command = EpisodeSpec | np.ndarray  # start this episode, or execute this chunk


class Reply(NamedTuple):
    observation: Observation | None  # an episode's last observation is sent only if the episode is trained on
    done: bool = False
    reward: float = 0.0
    steps: int = 0
    terminated: bool = False
    success: bool = False
    skipped: str | None = None  # why the scene cannot be used
    info: dict[str, Any] | None = None  # the env's, if a user's function may read it
    demonstration: Demonstration | None = None  # of a traced episode
    footage: Footage | None = None  # at the end of an episode with a timeline


class EnvActor:
    """Takes a batch of commands and returns a batch of replies, both by slot number. A slot runs one episode."""

    def __init__(self, settings: dict[str, Any], platform: RobotPlatform, preprocessor: Preprocessor) -> None:
        config = config_from(settings)
        self._folder = config.output_dir and RunFolder(config.output_dir)
        suite, cameras = open_suite(config.env), platform.cameras[: config.model.num_images]
        self._slots: dict[int, _Slot] = defaultdict(lambda: _Slot(suite, platform, preprocessor, cameras, config))
        self._memory = None if config.in_process else MemoryWatch(config.faults.env_growth_gib)

    def serve(self, commands: dict[int, Command]) -> tuple[dict[int, Reply], float]:
        """The replies, and the seconds that they took."""
        began = time.perf_counter()
        if self._memory:
            self._memory.check()
        if self._folder and any(isinstance(c, EpisodeSpec) and (c.video or c.recording) for c in commands.values()):
            self._folder.check_shared("An env actor")
        replies = {index: self._slots[index].run(command) for index, command in commands.items()}
        if self._memory and any(reply.done for reply in replies.values()):
            self._memory.episode_ended()
        return replies, time.perf_counter() - began

    def close(self) -> None:
        for slot in self._slots.values():
            slot.close()


class _Slot:
    """One env, reused for as long as it can run the next episode's task."""

    env: gymnasium.Env

    def __init__(
        self, suite: Suite, platform: RobotPlatform, preprocessor: Preprocessor, cameras: Sequence[str], config: Config
    ) -> None:
        self._suite, self._platform, self._preprocessor, self._cameras = suite, platform, preprocessor, cameras
        self._sends_info = config.algorithm.reads_details
        self._task: int | None = None
        self._ends_at_success: set[int | None] = set()  # tasks whose env has been seen to terminate on success

    def run(self, command: Command) -> Reply:
        reply = (
            self._reset(command)
            if isinstance(command, EpisodeSpec)
            else self._execute(command, command, self._platform)
        )
        if reply.skipped or self._spec.by_expert or (reply.done and not self._spec.is_learnt_from):
            return reply
        images = self._preprocessor.stack([self._latest["images"][camera] for camera in self._cameras])
        proprio = None if self._latest.get("proprio") is None else np.array(self._latest["proprio"])
        return reply._replace(observation=Observation(images, proprio, self._instruction))

    def close(self) -> None:
        if self._task is not None:
            self.env.close()
            del self.env  # two LIBERO scenes at once would double the actor's memory
            self._task = None

    def _reset(self, spec: EpisodeSpec) -> Reply:
        """Starts an episode. A scripted expert's episode runs to its end here."""
        name = self._suite.tasks[spec.task]
        self._episode = {"id": spec.id, "split": spec.split, "task": spec.task, "name": name, "trial": spec.trial}
        self._member, index = self._suite.locate(spec.task)  # the suites of a mix may end or step in different ways
        if (task := self._suite.env_task(spec.task)) != self._task:
            activity.note("loading", self._episode)
            self.close()
            self.env, self._task = self._suite.make_env(task, self._cameras), task
        self._spec, self._steps, self._fps = spec, spec.replayed, self.env.metadata.get("render_fps", 20)
        self._horizon = min(spec.cutoff or UNLIMITED, self._suite.horizon(spec.task))
        activity.note("resetting", self._episode)
        try:
            observation, info = _scene(self._suite, spec).reset(self.env)
            check_state(self.env, observation)
            if spec.demonstration and spec.replayed:
                as_chunk = self._chunk_is_safe() and not self._member.chunk_is_one_motion  # it was traced step by step
                observation = fast_forward(self.env, self._member, spec.demonstration, spec.replayed, as_chunk)
        except UnplayableScene as reason:
            return Reply(None, done=True, skipped=str(reason) or "unplayable")
        if spec.traced:
            return self._trace(spec)
        self._instruction = instruction_of(self._member.tasks[index], info)
        self._video = VideoRecorder(self.env, self._cameras[0], self._fps) if spec.video or spec.timeline else None
        self._recorder = spec.recording and EpisodeRecorder(name, self._instruction, self._cameras, self._fps)
        self._executed: list[list[float]] = []  # for the recording
        self._observe(observation)
        reply = Reply(None)
        if spec.by_expert:
            expert = self._member.expert(self.env, np.random.default_rng(spec.sample_seed))
            while not reply.done:
                label, action = expert()
                labels = self._platform.convert(np.asarray(label)[None], self._suite.platform)
                reply = self._execute(np.asarray(action)[None], labels, self._suite.platform)
        return reply

    def _trace(self, spec: EpisodeSpec) -> Reply:
        activity.note("running", self._episode)
        if stored := spec.demonstration:
            name, options, actions = stored.name, stored.options, iter(stored.actions)
        else:
            expert = self._member.expert(self.env, np.random.default_rng(spec.sample_seed))
            name, options = "the expert's episode", {}
            actions = (self._suite.platform.to_env(expert()[1]) for _ in itertools.count())
        executed, proprio, success = trace(self.env, self._member, itertools.islice(actions, self._horizon))
        demonstration = Demonstration(name, spec.trial, executed, options, proprio)
        return Reply(None, done=True, success=success, demonstration=demonstration)

    def _execute(self, chunk: np.ndarray, labels: np.ndarray, source: RobotPlatform) -> Reply:
        """`chunk` has the gripper convention of `source`. A recording stores `labels` in its place.

        The reply has no observation yet.
        """
        activity.note("running", self._episode)
        actions = source.to_env(chunk)[: self._horizon - self._steps]
        if self._can_step_chunk():
            result = self.env.step_chunk(actions)  # type: ignore[attr-defined]
            self._observe(result[0])
        else:
            result = self._step_each(actions, labels)
        observation, reward, terminated, truncated, info = result
        check_state(self.env, observation, float(reward))
        self._steps += info["steps"]
        sent = plain_values(info) if self._sends_info and self._spec.is_learnt_from else None
        if not (self._member.ends_episode(terminated, truncated, info) or self._steps >= self._horizon):
            return Reply(None, False, float(reward), info["steps"], info=sent)
        success = bool(succeeded(terminated, info))
        if success and terminated:
            self._ends_at_success.add(self._task)
        if self._recorder and self._spec.recording:
            self._recorder.save(self._spec.recording, success, {"trial": self._spec.trial, "actions": self._executed})
        if self._video and (stem := self._spec.video):
            self._video.save(stem.with_name(f"{stem.name}_{'success' if success else 'failure'}.mp4"))
        footage = self._video.footage() if self._video and self._spec.timeline else None
        is_over = truncated or self._steps >= self._suite.horizon(self._spec.task)  # and not merely cut off
        terminated = bool(terminated or (is_over if self._member.success_at_end else success))
        return Reply(None, True, float(reward), info["steps"], terminated, success, info=sent, footage=footage)

    def _can_step_chunk(self) -> bool:
        # A recording needs a frame per action. So does a video, unless splitting the chunk would change the episode.
        needs_frames = self._recorder or (self._video and not self._member.chunk_is_one_motion)
        return not needs_frames and self._chunk_is_safe()

    def _chunk_is_safe(self) -> bool:
        """Otherwise `step_chunk` is missing, or might run past a success that lasts only a moment."""
        suite = self._member
        is_safe = suite.chunk_stops_at_success or suite.success_at_end or suite.chunk_is_one_motion
        return (is_safe or self._task in self._ends_at_success) and plays_chunks(self.env)

    def _step_each(self, actions: np.ndarray, labels: np.ndarray) -> StepResult:
        rewards = []
        for action, label in zip(actions, labels, strict=False):
            if self._recorder:
                self._recorder.add(self._latest, label)
                self._executed.append(action.tolist())
            observation, reward, terminated, truncated, info = self.env.step(action)
            rewards.append(float(reward))
            self._observe(observation)
            if self._member.ends_episode(terminated, truncated, info):
                break
        return observation, sum(rewards), terminated, truncated, {**info, "steps": len(rewards)}

    def _observe(self, observation: dict[str, Any]) -> None:
        self._latest = observation
        if self._video:
            self._video.add(observation)


def _scene(suite: Suite, spec: EpisodeSpec) -> Scene:
    if spec.by_expert and not spec.traced:
        scene = suite.demonstration_scene(spec.task, spec.trial)
    elif spec.split == "held_out":
        scene = suite.held_out_scene(spec.task, spec.trial)
    else:
        scene = suite.scene(spec.split, spec.task, spec.trial)
    if spec.demonstration:
        scene = Scene(scene.seed, scene.options | spec.demonstration.options)
    return suite.shifted(scene, spec.task, spec.shift) if spec.shift else scene

"""A suite of the recorded LIBERO episodes, and a policy that runs a real model and then answers with their actions."""

import functools
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from benchmarks.speed.reference_data import shared
from vla_rl.envs.libero import benchmark
from vla_rl.envs.libero.suite import LiberoSettings, LiberoSuite
from vla_rl.models.openvla_oft.checkpoint import OFTCheckpoint
from vla_rl.platforms import LIBERO, Observation
from vla_rl.suite import Scene

CHUNK = 8
RENDERED, UNRENDERED = 0, 1  # an episode's trial
STILL = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)  # in place of an unrendered frame


@functools.cache
def goldens() -> list[dict[str, Any]]:
    """The shortest first."""
    episodes = [json.loads(file.read_text()) for file in sorted(shared("libero", "golden").glob("*.json"))]
    return sorted(episodes, key=lambda episode: len(episode["actions"]))


def checksummed(checksum_file: Path, task: int, steps: int, qpos: np.ndarray, frame: np.ndarray) -> dict[str, Any]:
    """Writes checksums of the state and the frame. The proprio tells the policy where in which episode it is."""
    with checksum_file.open("a") as file:
        print(task, steps, zlib.crc32(qpos.tobytes()), zlib.crc32(frame.tobytes()), file=file)
    return {"images": {"agentview": frame}, "proprio": np.array([task, steps, 0, 0, 0, 0, 0, 0], np.float64)}


def observation(seen: dict[str, Any]) -> Observation:
    """As an env actor makes it."""
    instruction = goldens()[int(seen["proprio"][0])]["task_name"].replace("_", " ")
    return Observation(LIBERO.preprocessor(seen["images"]["agentview"])[None], seen["proprio"], instruction)


class GoldenEnv(gymnasium.Env):
    """The product's env. It ends with the recording."""

    def __init__(self, task: int, checksum_file: Path) -> None:
        self._task, self._golden, self._checksum_file, self._envs = task, goldens()[task], checksum_file, {}

    def reset(self, *, seed=None, options=None):
        from vla_rl.envs.libero.env import LiberoEnv

        golden, self._rendered, self._steps = self._golden, options["rendered"], 0
        if self._rendered not in self._envs:
            settings = {"cameras": ["agentview"] * self._rendered, "max_steps": len(golden["actions"])}
            self._envs[self._rendered] = LiberoEnv(golden["suite"], golden["task_id"], **settings)
        self._env = self._envs[self._rendered]
        self.data = self._env.data
        seen, _ = self._env.reset(seed=golden["env_seed"], options={"trial": golden["init_state_index"]})
        return self._checksummed(seen), {}

    def step_chunk(self, actions):
        seen, *rest = self._env.step_chunk(actions)
        self._steps += rest[-1]["steps"]
        return self._checksummed(seen), *rest

    def close(self) -> None:
        for env in self._envs.values():
            env.close()

    def _checksummed(self, seen: dict[str, Any]) -> dict[str, Any]:
        frame = seen["images"]["agentview"] if self._rendered else STILL
        return checksummed(self._checksum_file, self._task, self._steps, self.data.qpos, frame)


class GoldenSettings(LiberoSettings):
    checksum_file: str = ""
    """The file of checksums."""


class GoldenSuite(LiberoSuite):
    settings_type = GoldenSettings
    name = "libero_10"  # has the longest horizon

    def __init__(self, settings: GoldenSettings) -> None:
        super().__init__(settings)
        self.tasks = [golden["task_name"] for golden in goldens()]
        self.default_max_steps = benchmark.HORIZONS[self.name]

    def make_env(self, task: int, cameras: Sequence[str]) -> gymnasium.Env:
        return GoldenEnv(task, Path(self.settings.checksum_file))

    def scene(self, split, task: int, trial: int) -> Scene:
        return Scene(0, {"rendered": trial == RENDERED})


class GoldenCheckpoint(OFTCheckpoint):
    def load(self, random_weights: bool = False):
        policy = super().load(random_weights)
        act = policy.act

        def answer(observations, *arguments):
            pairs = zip(act(observations, *arguments), observations, strict=True)
            return [decision._replace(actions=_recorded(*map(int, seen.proprio[:2]))) for decision, seen in pairs]

        policy.act = answer
        return policy


def _recorded(task: int, steps: int) -> np.ndarray:
    """The chunk that `to_env` turns into the recorded actions."""
    actions = np.array(goldens()[task]["actions"])
    chunk = actions.take(range(steps, steps + CHUNK), axis=0, mode="clip")
    chunk[:, -1] = (1 - chunk[:, -1]) / 2
    return chunk

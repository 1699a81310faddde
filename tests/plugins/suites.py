"""Suites for the tests, loaded as `suites.py:Name`. Each wraps a real simulator."""

import ctypes
import os
import random
import signal
import sys
import time
from pathlib import Path

import gymnasium

from vla_rl import Scene, UnplayableScene
from vla_rl.envs.libero.suite import LiberoSuite
from vla_rl.envs.robotwin.suite import RoboTwinSuite
from vla_rl.envs.tabletop.suite import TabletopSettings, TabletopSuite


class Rewrite(gymnasium.Wrapper):
    """A plain Gymnasium env: it offers no `step_chunk`."""

    def __init__(self, env, rewrite):
        super().__init__(env)
        self.rewrite = rewrite

    def step(self, action):
        return self.rewrite(*self.env.step(action))


class LiberoHandHeight(LiberoSuite):
    """A reward that varies, even for a policy that never succeeds."""

    name = "libero_spatial"

    def make_env(self, task, cameras):
        assert "torch" not in sys.modules
        return Rewrite(super().make_env(task, cameras), lambda seen, _, *rest: (seen, seen["proprio"][2], *rest))


class QuirkSettings(TabletopSettings):
    quirk: str = "none"


class Quirky(TabletopSuite):
    settings_type = QuirkSettings

    def make_env(self, task, cameras):
        quirk = self.settings.quirk

        def rewrite(seen, *rest):
            if quirk == "old_gym":
                return seen, rest[0], rest[1], rest[3]
            if quirk == "float_images":
                seen["images"]["wrist"] = seen["images"]["wrist"] / 255
            if quirk == "noisy":
                seen["proprio"] += random.random() / 100
            if quirk == "dense_reward":
                return seen, seen["proprio"][2], *rest[1:]
            if quirk == "always_succeeds":
                return seen, 1.0, True, False, {}
            if quirk == "raises" and task == 2:
                raise ZeroDivisionError("a bug in the simulator")
            if quirk == "dies" and task == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return seen, *rest

        class Resets(Rewrite):
            def reset(self, *, seed, options):
                if quirk == "unplayable" and seed // 8 % 3 == 1:  # every third trial
                    raise UnplayableScene("the blocks fell over")
                seed = {"unseeded": random.randrange(10**9), "one_scene": 0}.get(quirk, seed)
                return super().reset(seed=seed, options=options)

        return Resets(super().make_env(task, cameras), rewrite)


class Elsewhere(Quirky):
    """Its simulator is installed in env.python alone."""

    packages = ("mujoco", "only_there")

    def make_env(self, task, cameras):
        import only_there  # noqa: F401

        return super().make_env(task, cameras)


class Faulty(TabletopSuite):
    """A file `<split>-<task>-<trial>` in the folder $FAULTS names the fault of that scene. `always ...` ones stay."""

    def scene(self, split, task, trial):
        scene = super().scene(split, task, trial)
        return Scene(scene.seed, scene.options | {"name": f"{split}-{task}-{trial}"})

    def make_env(self, task, cameras):
        class Faults(gymnasium.Wrapper):
            def reset(self, *, seed, options):
                self.file, self.chunks = Path(os.environ["FAULTS"], options["name"]), 0
                return super().reset(seed=seed, options=options)

            def step_chunk(self, actions):
                self.chunks += 1
                if self.chunks == 2 and self.file.exists():
                    self.strike(self.file.read_text())
                return self.env.step_chunk(actions)

            def strike(self, fault):
                if not fault.startswith("always"):
                    self.file.unlink()
                if fault.endswith("raises"):
                    raise ZeroDivisionError("a bug in the simulator")
                if fault == "crashes":
                    ctypes.string_at(0)
                if fault == "hangs":
                    time.sleep(3600)
                if fault == "diverges":
                    mujoco = sys.modules["mujoco"]
                    mujoco.set_mju_user_warning(print)  # or it writes a log into the working folder
                    self.unwrapped.data.qvel[:] = float("nan")
                if fault == "leaks":
                    self.leaked = b"x" * (200 << 20)

        return Faults(super().make_env(task, cameras))


class Watched(TabletopSuite):
    """Adds the seed of each reset to the file $SEEDS."""

    def make_env(self, task, cameras):
        class Watch(gymnasium.Wrapper):
            def reset(self, *, seed, options):
                with Path(os.environ["SEEDS"]).open("a") as file:
                    print(seed, file=file)
                return super().reset(seed=seed, options=options)

            def step_chunk(self, actions):
                return self.env.step_chunk(actions)

        return Watch(super().make_env(task, cameras))


class RoboTwinElbow(RoboTwinSuite):
    """A reward that varies, even for a policy that never succeeds."""

    def make_env(self, task, cameras):
        class Rewarded(gymnasium.Wrapper):
            def step_chunk(self, actions):
                seen, _, *rest = self.env.step_chunk(actions)
                return seen, seen["proprio"][2], *rest

        return Rewarded(super().make_env(task, cameras))

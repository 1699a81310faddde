"""Suites for the tests, loaded as `suites.py:Name`. Each wraps a real simulator."""

import os
import signal
import sys

import gymnasium

from vla_rl.envs.libero.suite import LiberoSuite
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
        def rewrite(seen, *rest):
            if self.settings.quirk == "always_succeeds":
                return seen, 1.0, True, False, {}
            if self.settings.quirk == "raises" and task == 2:
                raise ZeroDivisionError("a bug in the simulator")
            if self.settings.quirk == "dies" and task == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return seen, *rest

        return Rewrite(super().make_env(task, cameras), rewrite)

"""Meta-World as a new user would add it: its success flag and its dense reward are passed on as they are."""

import gymnasium
import numpy as np

from vla_rl import RobotPlatform, Suite

SIDE = 32


class Frames(gymnasium.Wrapper):
    def __init__(self, env, task):
        super().__init__(env)
        self.task = task
        frames = gymnasium.spaces.Dict(corner=gymnasium.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8))
        self.observation_space = gymnasium.spaces.Dict(images=frames, proprio=gymnasium.spaces.Box(-2, 2, (4,), float))

    def reset(self, *, seed=None, options=None):
        self.env.seed(seed)  # its reset ignores the seed
        state, info = self.env.reset()
        return self.observe(state), info

    def step(self, action):
        state, *rest = self.env.step(np.clip(action, -1, 1))
        return self.observe(state), *rest

    def observe(self, state):
        self.state = state
        return {"images": {"corner": self.env.render()[::-1].copy()}, "proprio": state[:4]}


class MetaWorld(Suite):
    platform = RobotPlatform(
        name="sawyer",
        action_size=4,
        chunk_length=4,
        proprio_size=4,
        cameras=["corner"],
        image_size=SIDE,
        action_low=[-1] * 4,
        action_high=[1] * 4,
        proprio_low=[-1] * 4,
        proprio_high=[1] * 4,
    )
    tasks = ("reach-v3", "button-press-topdown-v3")
    default_max_steps = 80

    def make_env(self, task, cameras):
        import metaworld
        from gymnasium.envs.mujoco import MujocoRenderer

        env = metaworld.ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{self.tasks[task]}-goal-observable"](seed=0)
        env.render_mode, env._freeze_rand_vec, env.seeded_rand_vec = "rgb_array", False, True
        env.mujoco_renderer = MujocoRenderer(env.model, env.data, width=SIDE, height=SIDE, camera_name="corner2")
        env.model.vis.quality.shadowsize = env.model.vis.quality.offsamples = 0
        return Frames(env, self.tasks[task])

    def expert(self, env, rng):
        from metaworld.policies import ENV_POLICY_MAP

        policy = ENV_POLICY_MAP[env.task]()
        return lambda: (action := policy.get_action(env.state.copy()).clip(-1, 1), action)

    def actor_environment(self):
        return {"MUJOCO_GL": "egl"}

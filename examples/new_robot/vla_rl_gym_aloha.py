"""gym-aloha's two ViperX arms as a vla-rl suite. docs/new-robot.md walks through it."""

import gymnasium
import numpy as np

from vla_rl import RobotPlatform, Suite

LOW = [-0.5, -1.2, 0.2, -0.5, -0.6, -0.5, 0] * 2  # six joints in radians and a gripper, for each arm
HIGH = [0.5, 0.4, 1.3, 0.5, 1.0, 0.5, 1] * 2
RANGES = {"action_low": LOW, "action_high": HIGH, "proprio_low": LOW, "proprio_high": HIGH}


class Aloha(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        spaces = env.observation_space
        self.observation_space = gymnasium.spaces.Dict(images=spaces["pixels"], proprio=spaces["agent_pos"])
        self.physics, task = env.unwrapped._env.physics, env.unwrapped._env.task
        # gym-aloha renders three large images per step. One small image is enough.
        task.get_observation = lambda p: {"qpos": task.get_qpos(p), "images": {"top": p.render(96, 128, "top")}}

    def reset(self, **arguments):
        obs, _ = self.env.reset(**arguments)
        return {"images": obs["pixels"], "proprio": obs["agent_pos"]}, {"instruction": "pick up the red block"}

    def step(self, action):
        obs, stage, *rest = self.env.step(action)  # its info has is_success
        positions = self.physics.named.data.xpos
        reward = stage - np.linalg.norm(positions["vx300s_right/gripper_link"] - positions["box"])  # nearer is better
        return {"images": obs["pixels"], "proprio": obs["agent_pos"]}, reward, *rest


class GymAlohaSuite(Suite):
    platform = RobotPlatform(
        name="viperx", action_size=14, chunk_length=10, proprio_size=14, cameras=["top"], image_size=32, **RANGES
    )
    tasks = ("transfer_cube",)
    default_max_steps = 300

    def make_env(self, task, cameras):
        from gym_aloha.env import AlohaEnv

        return Aloha(AlohaEnv(self.tasks[task], "pixels_agent_pos", observation_height=96, observation_width=128))

    def actor_environment(self):
        return {"MUJOCO_GL": "egl"}

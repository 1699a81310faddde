"""`vla_rl/RoboTwin-v0`."""

import contextlib
import gc
import os
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, get_args

import gymnasium
import numpy as np
from gymnasium import spaces

from vla_rl.errors import UnplayableScene, unknown
from vla_rl.machine.hardware import Hardware
from vla_rl.platforms import ALOHA
from vla_rl.suite import StepResult, checked_actions

from ..graphics import import_triton_first, in_env_actor
from ..vulkan import check_vulkan
from . import upstream
from .checkout import Checkout, arm_joints
from .embodiment import parse_embodiment
from .instructions import choose_instruction, find_placeholders
from .probes import require_sapien
from .settings import ChunkMode, InstructionType, Shader, Textures
from .shortcuts import without_repeats
from .spline import execute_spline
from .tasks import Horizons, horizon


class RoboTwinEnv(gymnasium.Env):
    """Actions and proprio are the left arm's joint targets in radians, its gripper (1 is open), then the right's."""

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 10}  # type: ignore[misc]

    def __init__(
        self,
        task: str,
        task_config: str = "demo_clean",
        embodiment: str | Sequence[Any] | None = None,
        shader: Shader | None = None,
        chunk_mode: ChunkMode = "per_action",
        *,
        instruction_type: InstructionType | None = None,
        horizons: Horizons = "robotwin",
        max_steps: int | None = None,
        cameras: Sequence[str] = ALOHA.cameras,
        root: str | os.PathLike[str] | None = None,
        render_mode: str | None = None,
    ) -> None:
        """The robot, the instructions and the horizon default to what the task config and the checkout state."""
        checkout = Checkout.find(root)
        config = checkout.task_config(task_config)
        self.instruction_type = instruction_type or config.instruction_type or "unseen"
        self.shader = shader or ("rt" if Hardware.of_this_machine().gpus else "default")
        self.cameras = (cameras,) if isinstance(cameras, str) else tuple(cameras)
        for what, value, choices in (
            ("shader", self.shader, get_args(Shader)),
            ("chunk_mode", chunk_mode, get_args(ChunkMode)),
            ("instruction_type", self.instruction_type, get_args(InstructionType)),
            ("horizons", horizons, get_args(Horizons)),
            *(("RoboTwin camera", camera, ALOHA.cameras) for camera in self.cameras),
        ):
            if value not in choices:
                raise unknown(what, value, choices)
        self.chunk_mode, self.render_mode = chunk_mode, render_mode
        stated = (config.max_steps or checkout.step_limit(task)) if horizons == "robotwin" else None
        self.max_steps = max_steps or stated or horizon(task, horizons)

        robot = parse_embodiment(embodiment) if embodiment else config.required_embodiment()
        self._arguments = checkout.setup_arguments(task, config, robot)
        # Unused static cameras stay: each consumes random numbers, so dropping one would move the objects.
        wrists = bool(set(self.cameras) - {"head_camera"})
        self._arguments["camera"] |= {"collect_head_camera": True, "collect_wrist_camera": wrists}
        self._action_size = sum(arm_joints(self._arguments)) + 2
        self.action_space = spaces.Box(-2 * np.pi, 2 * np.pi, (self._action_size,), np.float64)
        frames = {c: spaces.Box(0, 255, config.frame_shape(c), np.uint8) for c in self.cameras}
        self.observation_space = spaces.Dict(
            images=spaces.Dict(dict(frames)), proprio=spaces.Box(-np.inf, np.inf, (self._action_size,), np.float64)
        )
        if not in_env_actor():  # a job's driver has checked
            require_sapien()
            check_vulkan()
        import_triton_first()
        self._upstream = upstream.load(checkout)
        self.task: Any = None  # RoboTwin's own object
        self._random_state = np.random.RandomState(0).get_state()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """`seed` is RoboTwin's scene seed. Raises `UnplayableScene` if its objects do not come to rest.

        `options={"instruction_type": ...}` picks the pool for this episode. `options={"textures": "seen"}` gives a
        randomised scene the training backgrounds in place of the unseen ones, and changes nothing else in it.
        """
        super().reset(seed=seed)
        if (pool := (options or {}).get("instruction_type", self.instruction_type)) not in get_args(InstructionType):
            raise unknown("instruction_type", pool, get_args(InstructionType))
        if (textures := (options or {}).get("textures", "unseen")) not in get_args(Textures):
            raise unknown("textures", textures, get_args(Textures))
        seed = int(self.np_random.integers(2**32)) if seed is None else seed % 2**32
        with self._running():
            with self._upstream.seen_textures(seed) if textures == "seen" else contextlib.nullcontext():
                self._set_up(seed, with_planner=False)
            placeholders = find_placeholders(self.task)
            name = self._arguments["task_name"]
            self._instruction = choose_instruction(self._upstream, name, placeholders, pool, seed)
            # We count actions, and render only the cameras that are read.
            self.task.step_lim, self.task.get_obs = None, lambda: None
            self._steps = 0
            return self._observe(), {"instruction": self._instruction, "placeholders": placeholders}

    def step(self, action: np.ndarray) -> StepResult:
        return self.step_chunk([action])

    def step_chunk(self, actions: Any) -> StepResult:
        """Executes the actions until the episode ends, and renders once. A spline counts all of its actions."""
        chunk = checked_actions(actions, self._action_size)[: max(self.max_steps - self._steps, 1)]
        with self._running():
            with without_repeats(self.task):
                executed = self._execute(chunk)
            observation = self._observe()
        self._steps += executed
        success = bool(self.task.eval_success)
        truncated = not success and self._steps >= self.max_steps
        info = {"instruction": self._instruction, "success": success, "steps": executed}
        return observation, float(success), success, truncated, info

    def expert_succeeds(self, seed: int) -> bool:
        """Runs RoboTwin's own expert, which needs cuRobo. Reset before stepping again."""
        with self._running():
            self._set_up(seed, with_planner=True)
            try:
                self.task.play_once()
            except (TypeError, ValueError, IndexError, AssertionError):  # how its scripts end when no grasp is in reach
                return False
            return bool(self.task.plan_success and self.task.check_success())

    def render(self) -> Any:
        return None if self.render_mode is None else self._frame("head_camera")

    def close(self) -> None:
        if self.task is not None:
            import sapien

            robot = getattr(self.task, "robot", None)
            for planner in (getattr(robot, name, None) for name in ("left_proc", "right_proc")):
                if planner is not None:
                    planner.terminate()
            self.task = robot = None
            gc.collect()  # a scene is full of cycles, and its memory is SAPIEN's, which the collector cannot see
            sapien.render.clear_cache()

    def _set_up(self, seed: int, with_planner: bool) -> None:
        import torch

        self.close()
        try:
            with torch.random.fork_rng(devices=[]):
                self.task = self._upstream.new_task(self._arguments, seed, self.shader, with_planner)
        except self._upstream.unstable_error as error:
            raise UnplayableScene(str(error)) from None

    def _execute(self, chunk: np.ndarray) -> int:
        if self.chunk_mode == "spline":
            self.task.eval_success = self.task.eval_success or execute_spline(self.task, chunk)
            return len(chunk)
        for executed, action in enumerate(chunk, 1):
            self.task.take_action(action)
            if self.task.eval_success:
                return executed
        return len(chunk)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """RoboTwin seeds and samples from numpy's global generator, so each env swaps its own state in."""
        callers = np.random.get_state()
        np.random.set_state(self._random_state)
        try:
            with self._upstream.inside():
                yield
        finally:
            self._random_state = np.random.get_state()
            np.random.set_state(callers)

    def _observe(self) -> dict[str, Any]:
        self.task._update_render()
        self._frames: dict[str, np.ndarray] = {}
        robot = self.task.robot
        return {
            "images": {camera: self._frame(camera) for camera in self.cameras},
            "proprio": np.array(robot.get_left_arm_jointState() + robot.get_right_arm_jointState(), np.float64),
        }

    def _frame(self, name: str) -> np.ndarray:
        if name not in self._frames:
            cameras = self.task.cameras
            static = dict(zip(cameras.static_camera_name, cameras.static_camera_list, strict=True))
            camera = static[name] if name in static else getattr(cameras, name)
            camera.take_picture()
            self._frames[name] = (camera.get_picture("Color")[..., :3] * 255).clip(0, 255).astype(np.uint8)
        return self._frames[name].copy()

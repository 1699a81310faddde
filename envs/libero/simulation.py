"""One LIBERO task's physics, built once and reused.

Every episode equals, bit for bit, that of a new stock env after `seed`, `reset` and `set_init_state`. The
comments say which of the stock env's accidents each line reproduces.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from vla_rl.errors import InputError, RunError
from vla_rl.limits import refuse_lfs_pointer

from .tasks import Task
from .upstream import import_libero, without_eval

_SUBSTEPS = 25
_SENSED_SUBSTEP = 24  # the stock sensors' clock runs one substep ahead after `set_init_state`
_JOINT_NOISE = 0.02  # radians; the deviation of the arm's joints in the benchmark's own starts
_PLACEMENT_TRIES = 100
_RESET_FIELDS = ("body_pos", "body_quat", "site_rgba")  # episodes write to the model too


class Simulation:
    def __init__(self, task: Task, assets: Path) -> None:
        upstream = import_libero(assets)
        self._placement_error = upstream.RandomizationError
        # A copy, because LIBERO's parser fails on a byte order mark.
        with _numpy_seeded(0), tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".bddl") as file:
            file.write(task.bddl)
            file.flush()
            try:
                with without_eval(f"{task.name}.bddl"):
                    self._stock = upstream.ControlEnv(
                        file.name, use_camera_obs=False, has_offscreen_renderer=False, hard_reset=False
                    )
            except InputError:
                raise
            except Exception as error:
                for asset in filter(Path.is_file, assets.rglob("*")):  # MuJoCo would blame the file's format
                    refuse_lfs_pointer(asset)
                if task.suite:
                    raise
                raise InputError(
                    f"LIBERO cannot build {task.name}.bddl: {error!r}. Check its problem name, objects and regions."
                ) from error
        self.task = self._stock.env
        self.model: mujoco.MjModel = self.task.sim.model._model
        self.data: mujoco.MjData = self.task.sim.data._data
        self._robot = self.task.robots[0]
        self._as_built = {name: getattr(self.model, name).copy() for name in _RESET_FIELDS}
        # The stock env builds its model twice. Each build adds these samplers, which shifts the fixtures' draws.
        self.task.object_property_initializers *= 2
        self.task.sim.reset = self._clear_data
        for observable in self.task._observables.values():
            observable.set_enabled(False)

        self._hand = self.model.body(self._robot.robot_model.eef_name).id
        self._arm_actuators = np.array(self._robot._ref_joint_actuator_indexes)
        self._torque_limits = self._robot.torque_limits
        self._finger_actuators = np.array([self.model.actuator(name).id for name in self._robot.gripper.actuators])
        low, high = self.model.actuator_ctrlrange[self._finger_actuators].T
        self._finger_middle, self._finger_travel = 0.5 * (high + low), 0.5 * (high - low)
        self._jacobian = np.empty((6, self.model.nv))
        self._inertia = np.empty((self.model.nv, self.model.nv))

    def reset(self, seed: int, state: np.ndarray | None) -> None:
        """`seed` places the fixtures, which a stored state leaves out. Without a state it places everything."""
        with _numpy_seeded(seed):
            for _ in range(_PLACEMENT_TRIES):
                with contextlib.suppress(self._placement_error):
                    self._draw_scene()
                    self._stock.set_init_state(self._fresh_state() if state is None else state)
                    if state is not None or not self.succeeded():
                        return
        raise RunError(f"LIBERO found no valid, unsolved placement in {_PLACEMENT_TRIES} tries. Check the BDDL file.")

    def step(self, action: np.ndarray, sense: Callable[[], None]) -> None:
        """Plays one action, and calls `sense` at the moment when the stock env reads its sensors."""
        model, data, controller = self.model, self.data, self._robot.controller
        for substep in range(1, _SUBSTEPS + 1):
            # The stock env runs the whole forward pass three times a substep. Only the solver's part leaves a
            # trace, in its warm start, so only that is repeated. After a reset the controller skips its own pass.
            mujoco.mj_step1(model, data)
            for _ in range(2 if controller.new_update else 1):
                mujoco.mj_forwardSkip(model, data, mujoco.mjtStage.mjSTAGE_VEL, 1)
            if controller.new_update:
                self._inform(controller)
            if substep == 1:
                controller.set_goal(action[:6])
            data.ctrl[self._arm_actuators] = controller.run_controller().clip(*self._torque_limits)
            opening = self._robot.gripper.format_action(action[6:])
            data.ctrl[self._finger_actuators] = self._finger_middle + self._finger_travel * opening
            mujoco.mj_step2(model, data)
            if substep == _SENSED_SUBSTEP:
                sense()
        self.task._post_process()

    def succeeded(self) -> bool:
        return bool(self.task._check_success())

    def proprio(self) -> np.ndarray:
        """Hand position, rotation vector and two finger joints."""
        w, *axis = self.data.xquat[self._hand]
        w = np.clip(w, -1, 1)
        sine = np.sqrt(1 - w * w)
        # The hand starts near pi, where a routine that wraps the angle would flip the sign.
        rotation = np.array(axis) * 2 * np.arccos(w) / sine if sine else np.zeros(3)
        fingers = self.data.qpos[self._robot._ref_gripper_joint_pos_indexes]
        return np.concatenate([self.data.site_xpos[self._robot.eef_site_id], rotation, fingers])

    def close(self) -> None:
        self._stock.close()

    def _draw_scene(self) -> None:
        for name, values in self._as_built.items():
            getattr(self.model, name)[:] = values
        self._robot.gripper.current_action = np.zeros(1)
        self.task.reset()  # the wrapper's own reset swallows every exception, for ever

    def _clear_data(self) -> None:
        """The stock env runs one pass after compiling the model, and one when it makes its renderer."""
        mujoco.mj_resetData(self.model, self.data)
        mujoco.mj_forward(self.model, self.data)
        mujoco.mj_forward(self.model, self.data)

    def _fresh_state(self) -> np.ndarray:
        joints = self._robot._ref_joint_pos_indexes
        self.data.qpos[joints] += np.random.normal(0, _JOINT_NOISE, len(joints))
        return self._stock.get_sim_state()

    def _inform(self, controller: Any) -> None:
        """What `controller.update` reads, without its forward pass."""
        model, data, site = self.model, self.data, self._robot.eef_site_id
        arm = slice(len(controller.qvel_index))  # the arm's joints come first
        linear, angular = self._jacobian[:3], self._jacobian[3:]
        mujoco.mj_jacSite(model, data, linear, angular, site)
        mujoco.mj_fullM(model, self._inertia, data.qM)
        controller.ee_pos = data.site_xpos[site].copy()
        controller.ee_ori_mat = data.site_xmat[site].reshape(3, 3).copy()
        controller.ee_pos_vel = np.dot(linear, data.qvel)
        controller.ee_ori_vel = np.dot(angular, data.qvel)
        controller.joint_pos = data.qpos[arm].copy()
        controller.joint_vel = data.qvel[arm].copy()
        # Column-major like the stock arrays: BLAS rounds differently otherwise.
        controller.J_pos = linear[:, arm].copy("F")
        controller.J_ori = angular[:, arm].copy("F")
        controller.J_full = self._jacobian[:, arm].copy("F")
        controller.mass_matrix = self._inertia[arm, arm].copy("F")
        controller.new_update = False


@contextlib.contextmanager
def _numpy_seeded(seed: int) -> Iterator[None]:
    """LIBERO draws from numpy's global generator, which is the caller's too."""
    callers = np.random.get_state()
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        np.random.set_state(callers)

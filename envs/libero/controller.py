"""robosuite's operational-space controller for the arm, without its overhead."""

import functools
import importlib
from typing import Any

import mujoco
import numpy as np

from .blas import numpys_gemv

_JOINTS = 7  # they come first in the model


class ArmController:
    """robosuite creates a new controller at each reset. That one still holds the gains and sets the goal."""

    def __init__(self, robot: Any, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        from robosuite.utils import control_utils

        self._robot, self._model, self._data, self._stock_maths = robot, model, data, control_utils
        self._site = robot.eef_site_id
        # Views, which cost more to make than to read.
        self._position, self._orientation = data.site_xpos[self._site], data.site_xmat[self._site].reshape(3, 3)
        self._angles, self._speeds, self._bias = (values[:_JOINTS] for values in (data.qpos, data.qvel, data.qfrc_bias))
        self._all_speeds, self._packed_inertia = data.qvel, data.qM
        self._jacobian, self._inertia = np.empty((6, model.nv)), np.empty((model.nv, model.nv))
        self._linear, self._angular = self._jacobian[:3], self._jacobian[3:]
        self._limits = np.array(robot.torque_limits)
        # A user's macros can turn robosuite's numba off.
        self.can_compile_exactly = numpys_gemv() is not None and hasattr(control_utils.opspace_matrices, "py_func")

    @property
    def is_fresh(self) -> bool:
        """For one substep after a reset, the stock controller uses the state from when it was created."""
        return not self._robot.controller.new_update

    def set_goal(self, action: np.ndarray) -> None:
        stock = self._robot.controller
        if stock.new_update:
            stock.ee_pos, stock.ee_ori_mat = self._position.copy(), self._orientation.copy()
        with_own_pass, stock.new_update = stock.new_update, False
        stock.set_goal(action)
        stock.new_update = with_own_pass

    def write_torques(self, control: np.ndarray) -> None:
        """Puts this substep's torques at the start of `control`."""
        np.minimum(np.maximum(self.torques(), self._limits[0]), self._limits[1], out=control[:_JOINTS])

    def run_substeps(self, controls: np.ndarray, exact: bool) -> None:
        """Runs one physics substep per row of `controls`, in compiled code."""
        arrays = self._packed_inertia, self._data.ctrl, self._limits, controls
        arguments = self._model._address, self._data._address, self._site, *arrays, *self._inputs()
        if exact:
            _compiled("exact_substeps").run(*arguments, self._all_speeds)
        else:
            _compiled("fast_substeps").run(*arguments)

    def torques(self) -> np.ndarray:
        """Each product goes to the same BLAS as in robosuite, in the same layout. It rounds differently otherwise."""
        stock, maths = self._robot.controller, self._stock_maths
        if not stock.new_update:
            return stock.run_controller()
        mujoco.mj_jacSite(self._model, self._data, self._linear, self._angular, self._site)
        mujoco.mj_fullM(self._model, self._inertia, self._packed_inertia)
        full, inertia = self._jacobian[:, :_JOINTS].copy("F"), self._inertia[:_JOINTS, :_JOINTS].copy("F")
        turn = maths.orientation_error(stock.goal_ori, self._orientation)
        velocity = np.concatenate([self._linear.dot(self._all_speeds), self._angular.dot(self._all_speeds)])
        wanted = np.concatenate([stock.goal_pos - self._position, turn]) * stock.kp - velocity * stock.kd
        _, linear_mass, angular_mass, nullspace = maths.opspace_matrices(
            inertia, full, full[:3].copy("F"), full[3:].copy("F")
        )
        wrench = np.concatenate([linear_mass.dot(wanted[:3]), angular_mass.dot(wanted[3:])])
        # The gain is given because numba is slow to find a function that is called without its defaults.
        posture = maths.nullspace_torques(inertia, nullspace, stock.initial_joint, self._angles, self._speeds, 10)
        return full.T.dot(wrench) + self._bias + posture

    def _inputs(self) -> tuple[tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
        stock = self._robot.controller
        return (
            (self._jacobian, self._inertia, self._bias, self._angles, self._speeds, self._position, self._orientation),
            (stock.goal_pos, stock.goal_ori, stock.initial_joint, stock.kp, stock.kd),
        )


@functools.cache
def _compiled(name: str) -> Any:
    """On first use, so that nobody waits for the compiler to build the other fidelity."""
    return importlib.import_module(f"{__package__}.{name}")

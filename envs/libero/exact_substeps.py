"""The exact fidelity's substeps, compiled: `Simulation._step_in_python` and `ArmController.torques`, bit for bit.

Import it after robosuite, and only if `blas.numpys_gemv` has found the function.
"""

import llvmlite.binding
import mujoco
import numba
import numpy as np
from numba.types import ExternalFunction, float64, int32, int64, uintp, void
from robosuite.utils.control_utils import nullspace_torques, opspace_matrices, orientation_error

from .benchmark import mujoco_library
from .blas import numpys_gemv

# Linked by name, because numba cannot cache code that holds addresses.
llvmlite.binding.load_library_permanently(mujoco_library())
llvmlite.binding.add_symbol("numpys_gemv", numpys_gemv())
_step1, _step2, _solve_constraints = (
    ExternalFunction(name, void(uintp, uintp)) for name in ("mj_step1", "mj_step2", "mj_fwdConstraint")
)
_forward_skip = ExternalFunction("mj_forwardSkip", void(uintp, uintp, int32, int32))
_jac_site = ExternalFunction("mj_jacSite", void(uintp, uintp, uintp, uintp, int32))
_full_inertia = ExternalFunction("mj_fullM", void(uintp, uintp, uintp))
_gemv = ExternalFunction(
    "numpys_gemv", void(int32, int32, int64, int64, float64, uintp, int64, uintp, int64, float64, uintp, int64)
)

_JOINTS = 7
_AFTER_VELOCITIES = int(mujoco.mjtStage.mjSTAGE_VEL)
_ROW_MAJOR, _COLUMN_MAJOR, _NOT_TRANSPOSED = 101, 102, 111  # CBLAS's codes


@numba.njit(cache=True)
def run(model, data, site, packed_inertia, ctrl, limits, controls, state, goal, all_speeds):  # type: ignore[no-untyped-def]
    """Runs one substep per row of `controls`. A row holds the finger controls, and receives the arm torques."""
    jacobian, inertia, bias, angles, speeds, position, orientation = state
    goal_position, goal_orientation, rest, kp, kd = goal
    # In column-major order, as robosuite's are. BLAS rounds differently for the other order.
    full, linear, angular = np.empty((_JOINTS, 6)).T, np.empty((_JOINTS, 3)).T, np.empty((_JOINTS, 3)).T
    arm_inertia = np.empty((_JOINTS, _JOINTS)).T
    velocity, wanted, wrench, torques = np.zeros(6), np.zeros(6), np.zeros(6), np.zeros(_JOINTS)
    for control in controls:
        _step1(model, data)
        _forward_skip(model, data, _AFTER_VELOCITIES, 1)
        _solve_constraints(model, data)

        _jac_site(model, data, jacobian.ctypes.data, jacobian[3].ctypes.data, site)
        _full_inertia(model, inertia.ctypes.data, packed_inertia.ctypes.data)
        for j in range(_JOINTS):
            for i in range(3):
                full[i, j] = linear[i, j] = jacobian[i, j]
                full[3 + i, j] = angular[i, j] = jacobian[3 + i, j]
            for i in range(_JOINTS):
                arm_inertia[i, j] = inertia[i, j]
        _multiply(jacobian[:3], all_speeds, velocity[:3])
        _multiply(jacobian[3:], all_speeds, velocity[3:])
        turn = orientation_error(goal_orientation, orientation)
        for i in range(6):
            error = goal_position[i] - position[i] if i < 3 else turn[i - 3]
            wanted[i] = error * kp[i] - velocity[i] * kd[i]
        _, linear_mass, angular_mass, nullspace = opspace_matrices(arm_inertia, full, linear, angular)
        _multiply(linear_mass, wanted[:3], wrench[:3])
        _multiply(angular_mass, wanted[3:], wrench[3:])
        _multiply(full.T, wrench, torques)
        posture = nullspace_torques(arm_inertia, nullspace, rest, angles, speeds, 10)

        for j in range(_JOINTS):
            control[j] = min(max(torques[j] + bias[j] + posture[j], limits[0, j]), limits[1, j])
        for j in range(len(ctrl)):
            ctrl[j] = control[j]
        _step2(model, data)


@numba.njit(cache=True)
def _multiply(matrix, vector, out):  # type: ignore[no-untyped-def]
    """The call that `matrix.dot(vector)` makes in numpy, for a contiguous matrix."""
    rows, columns = matrix.shape
    order, stride = (_ROW_MAJOR, columns) if matrix.flags.c_contiguous else (_COLUMN_MAJOR, rows)
    source, target = vector.ctypes.data, out.ctypes.data
    _gemv(order, _NOT_TRANSPOSED, rows, columns, 1.0, matrix.ctypes.data, stride, source, 1, 0.0, target, 1)

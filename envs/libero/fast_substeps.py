"""The fast fidelity's substeps, compiled. numba compiles plain loops many times faster than numpy's functions."""

import llvmlite.binding
import numba
import numpy as np
from numba.types import ExternalFunction, int32, uintp, void

from .benchmark import mujoco_library

# Linked by name, because numba cannot cache code that holds addresses.
llvmlite.binding.load_library_permanently(mujoco_library())
_step1, _step2 = (ExternalFunction(name, void(uintp, uintp)) for name in ("mj_step1", "mj_step2"))
_jac_site = ExternalFunction("mj_jacSite", void(uintp, uintp, uintp, uintp, int32))
_full_inertia = ExternalFunction("mj_fullM", void(uintp, uintp, uintp))

_JOINTS = 7
_POSTURE_GAIN = 10.0


@numba.njit(cache=True)
def run(model, data, site, packed_inertia, ctrl, limits, controls, state, goal):  # type: ignore[no-untyped-def]
    """Runs one substep per row of `controls`. A row holds the finger controls, and receives the arm torques."""
    jacobian, inertia = state[0], state[1]
    for control in controls:
        _step1(model, data)
        _jac_site(model, data, jacobian.ctypes.data, jacobian[3].ctypes.data, site)
        _full_inertia(model, inertia.ctypes.data, packed_inertia.ctypes.data)
        for j, torque in enumerate(arm_torques(state, goal)):
            control[j] = min(max(torque, limits[0, j]), limits[1, j])
        for j in range(len(ctrl)):
            ctrl[j] = control[j]
        _step2(model, data)


@numba.njit(cache=True, error_model="numpy")
def arm_torques(state, goal):  # type: ignore[no-untyped-def]
    """robosuite's control law, up to rounding errors."""
    jacobian, inertia, bias, angles, speeds, position, orientation = state
    goal_place, goal_turn, rest, kp, kd = goal
    wanted, posture, drift = np.empty(6), np.empty(_JOINTS), np.empty(6)
    for i in range(3):
        j, k, turn = (i + 1) % 3, (i + 2) % 3, 0.0
        for axis in range(3):
            turn += orientation[j, axis] * goal_turn[k, axis] - orientation[k, axis] * goal_turn[j, axis]
        wanted[i], wanted[3 + i] = kp[i] * (goal_place[i] - position[i]), kp[3 + i] * turn / 2
    for j in range(_JOINTS):
        posture[j] = _POSTURE_GAIN * (rest[j] - angles[j]) - 2 * _POSTURE_GAIN**0.5 * speeds[j]
    response, mobility = np.empty(_JOINTS), np.empty((6, 6))  # J M^-1 J^T, the inverse of the hand's inertia
    joint_factors = _factorise(inertia, 0, _JOINTS)
    for i in range(6):
        wanted[i] -= kd[i] * _dot(jacobian[i], speeds, _JOINTS)
        drift[i] = _dot(jacobian[i], posture, _JOINTS)
        for j in range(_JOINTS):
            response[j] = jacobian[i, j]
        _solve(joint_factors, response, 0)
        for k in range(6):
            mobility[i, k] = _dot(jacobian[k], response, _JOINTS)
    for start in (0, 3):  # force and torque are solved separately
        _solve(_factorise(mobility, start, 3), wanted, start)
    _solve(_factorise(mobility, 0, 6), drift, 0)  # the part of the posture torque that would move the hand
    torques = np.empty(_JOINTS)
    for j in range(_JOINTS):
        torques[j] = bias[j] + _dot(inertia[j], posture, _JOINTS)
        for i in range(6):
            torques[j] += jacobian[i, j] * (wanted[i] - drift[i])
    return torques


@numba.njit("f8(f8[::1], f8[::1], i8)", cache=True)
def _dot(first, second, length):  # type: ignore[no-untyped-def]
    total = 0.0
    for i in range(length):
        total += first[i] * second[i]
    return total


@numba.njit("f8[:, ::1](f8[:, ::1], i8, i8)", cache=True, error_model="numpy")
def _factorise(matrix, start, size):  # type: ignore[no-untyped-def]
    """The Cholesky factor of a diagonal block. Like a pseudo-inverse, it drops a singular direction."""
    lower = np.empty((size, size))
    for i in range(size):
        for j in range(i + 1):
            rest = matrix[start + i, start + j] - _dot(lower[i], lower[j], j)
            if j < i:
                lower[i, j] = rest / lower[j, j]
            else:
                lower[i, i] = np.sqrt(rest) if rest > 1e-15 * matrix[start + i, start + i] else np.inf
    return lower


@numba.njit("void(f8[:, ::1], f8[::1], i8)", cache=True, error_model="numpy")
def _solve(lower, vector, start):  # type: ignore[no-untyped-def]
    """In place, from `start` on."""
    for i in range(len(lower)):
        for j in range(i):
            vector[start + i] -= lower[i, j] * vector[start + j]
        vector[start + i] /= lower[i, i]
    for i in range(len(lower) - 1, -1, -1):
        for j in range(i + 1, len(lower)):
            vector[start + i] -= lower[j, i] * vector[start + j]
        vector[start + i] /= lower[i, i]

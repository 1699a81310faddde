"""One LIBERO task's physics, built once and reused.

Every episode equals, bit for bit, that of a new stock env after `seed`, `reset` and `set_init_state`. The
comments say which quirk of the stock env each line reproduces.
"""

import contextlib
import hashlib
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from vla_rl.errors import InputError, RunError
from vla_rl.utils.limits import refuse_lfs_pointer

from .additions import known_to_libero
from .cache import Arrays, cached
from .controller import ArmController
from .models import load_model, to_binary
from .names import check_names
from .tasks import Task
from .upstream import compiling_with, import_libero, without_eval

_SUBSTEPS = 25
_SENSED_SUBSTEP = 24  # the stock sensors' clock runs one substep ahead after `set_init_state`
_JOINT_NOISE = 0.02  # radians; the standard deviation of the arm's joints in the benchmark's initial states
_PLACEMENT_TRIES = 100
_UNPLACED_PASSES = 4  # forward passes that begin every reset: two on new data, and two of the new controller
_PASSES_WITHOUT_ARM = 2  # the first of those, before the arm takes its pose
_RESET_FIELDS = ("body_pos", "body_quat", "site_rgba")  # episodes write to the model too
_NO_CONSTRAINTS = int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT)
_AFTER_VELOCITIES = int(mujoco.mjtStage.mjSTAGE_VEL)


class Simulation:
    def __init__(self, task: Task, assets: Path) -> None:
        upstream = import_libero(assets)
        if task.suite is None:
            check_names(task, assets)
        self._placement_error = upstream.RandomizationError
        # A copy, because LIBERO's parser fails on a byte order mark.
        with _numpy_seeded(0), tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".bddl") as file:
            file.write(task.bddl)
            file.flush()
            try:
                with (
                    without_eval(f"{task.name}.bddl"),
                    compiling_with(self._load),
                    known_to_libero(task.room, task.objects) as room,
                ):
                    self._stock = upstream.ControlEnv(
                        file.name, use_camera_obs=False, has_offscreen_renderer=False, hard_reset=False, **room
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
        self.model.opt.disableflags ^= _NO_CONSTRAINTS
        self._robot = self.task.robots[0]
        self._home = self._robot.init_qpos
        self._as_built = {name: getattr(self.model, name).copy() for name in _RESET_FIELDS}
        # The stock env is built twice. Each build adds these samplers, which changes the fixtures' sampled positions.
        self.task.object_property_initializers *= 2
        self.task.sim.reset, self.task.sim.forward = self._clear_data, self._forward
        self._identity, self._passes = hashlib.sha256(to_binary(self.model).data).hexdigest(), 0
        self.task.check_contact = self._in_contact
        self._geom_masks: dict[Any, np.ndarray] = {}
        for observable in self.task._observables.values():
            observable.set_enabled(False)

        self._hand = self.model.body(self._robot.robot_model.eef_name).id
        self._arm = ArmController(self._robot, self.model, self.data)
        self.controls = np.zeros((_SUBSTEPS, self.model.nu))  # of the last action
        self._finger_controls = self.controls[:, -len(self._robot.gripper.actuators) :]
        low, high = self.model.actuator_ctrlrange[-len(self._robot.gripper.actuators) :].T
        self._finger_middle, self._finger_travel = 0.5 * (high + low), 0.5 * (high - low) * [-1, 1]
        self._grip = 0.0  # from -1, open, to 1

    def reset(
        self,
        seed: int,
        state: np.ndarray | None,
        arm: Sequence[float] | None = None,
        rest_pose: Sequence[float] | None = None,
        fixtures: Mapping[str, Sequence[float]] | None = None,  # a position and a quaternion, by body
    ) -> None:
        """`seed` places the fixtures, which a stored state leaves out. Without a state it places everything."""
        self._robot.init_qpos = np.add(rest_pose or self._home, arm or 0)
        with _numpy_seeded(seed):
            for _ in range(_PLACEMENT_TRIES):
                with contextlib.suppress(self._placement_error):
                    self._sample_scene()
                    self._place_fixtures(fixtures or {})
                    start = self._fresh_state() if state is None else state.copy()
                    if arm:
                        start[1 : 1 + len(arm)] += arm  # after the time
                    self._stock.set_init_state(start)
                    if state is not None or not self.succeeded():
                        return
        raise RunError(f"LIBERO found no valid, unsolved placement in {_PLACEMENT_TRIES} tries. Check the BDDL file.")

    def step(self, action: np.ndarray, sense: Callable[[], None], exact: bool = True) -> None:
        """Executes one action, and calls `sense` at the moment when the stock env reads its sensors."""
        self._move_fingers(action[6])
        if self._arm.is_fresh or (exact and not self._arm.can_compile_exactly):
            self._step_in_python(action[:6], sense)
        else:
            mujoco.mj_kinematics(self.model, self.data)
            self._arm.set_goal(action[:6])
            self._arm.run_substeps(self.controls[:_SENSED_SUBSTEP], exact)
            sense()
            self._arm.run_substeps(self.controls[_SENSED_SUBSTEP:], exact)
        self.task._post_process()

    def succeeded(self) -> bool:
        return bool(self.task._check_success())

    def proprio(self) -> np.ndarray:
        """Hand position, rotation vector and two finger joints."""
        w, *axis = self.data.xquat[self._hand]
        w = np.clip(w, -1, 1)
        sine = np.sqrt(1 - w * w)
        half_angle = math.acos(w)  # as in robosuite: np.arccos rounds differently with AVX-512
        # The hand starts near pi, where a routine that wraps the angle would flip the sign.
        rotation = np.array(axis) * 2 * half_angle / sine if sine else np.zeros(3)
        fingers = self.data.qpos[self._robot._ref_gripper_joint_pos_indexes]
        return np.concatenate([self.data.site_xpos[self._robot.eef_site_id], rotation, fingers])

    def close(self) -> None:
        """The stock env's `close` would spend 0.1 s on garbage collection."""
        for holder in (self.task.sim, self):
            vars(holder).clear()

    def _load(self, xml: str) -> mujoco.MjModel:
        model, self.visuals = load_model(xml)
        model.opt.disableflags ^= _NO_CONSTRAINTS  # while the stock env is built, since a reset wipes what they did
        return model

    def _step_in_python(self, move: np.ndarray, sense: Callable[[], None]) -> None:
        model, data, arm, ctrl = self.model, self.data, self._arm, self.data.ctrl
        for substep, control in enumerate(self.controls, 1):
            # The stock env runs the whole forward pass three times per substep. Only the solver has a lasting
            # effect, on its warm start, so only that is repeated. After a reset the controller skips its own pass.
            mujoco.mj_step1(model, data)
            mujoco.mj_forwardSkip(model, data, _AFTER_VELOCITIES, 1)
            if not arm.is_fresh:
                mujoco.mj_fwdConstraint(model, data)
            if substep == 1:
                arm.set_goal(move)
            arm.write_torques(control)
            ctrl[:] = control
            mujoco.mj_step2(model, data)
            if substep == _SENSED_SUBSTEP:
                sense()

    def _in_contact(self, first: Any, second: Any) -> bool:
        """Whether two objects touch. The stock env looks up two names for each of a hundred contacts."""
        ends = self.data.contact.geom
        of_first, of_second = self._geoms_of(first)[ends], self._geoms_of(second)[ends]
        return bool((of_first & of_second[:, ::-1]).any())

    def _geoms_of(self, thing: Any) -> np.ndarray:
        if thing not in self._geom_masks:
            self._geom_masks[thing] = np.isin(
                [self.model.geom(i).name for i in range(self.model.ngeom)], thing.contact_geoms
            )
        return self._geom_masks[thing]

    def _move_fingers(self, command: float) -> None:
        grips, change = [], self._robot.gripper.speed * float(np.sign(command))
        for _ in range(_SUBSTEPS):
            self._grip = min(max(self._grip + change, -1.0), 1.0)
            grips.append([self._grip])
        self._finger_controls[:] = self._finger_middle + self._finger_travel * grips

    def _sample_scene(self) -> None:
        for name, values in self._as_built.items():
            getattr(self.model, name)[:] = values
        self._grip = 0.0
        self.task.reset()  # the wrapper's own reset swallows every exception, for ever

    def _place_fixtures(self, poses: Mapping[str, Sequence[float]]) -> None:
        for name in poses.keys() & {fixture.root_body for fixture in self.task.fixtures_dict.values()}:
            self.model.body(name).pos, self.model.body(name).quat = poses[name][:3], poses[name][3:]

    def _clear_data(self) -> None:
        """The stock env runs one pass after compiling the model, and one when it makes its renderer."""
        mujoco.mj_resetData(self.model, self.data)
        self._passes = 0
        self._forward()
        self._forward()

    def _forward(self) -> None:
        """Until they are placed, all objects overlap. That is slow to solve and the same at every reset."""
        model, data = self.model, self.data

        def solve() -> Arrays:
            mujoco.mj_forward(model, data)
            return {"warm_start": data.qacc_warmstart.copy()}

        self._passes += 1
        is_home = np.array_equal(self._robot.init_qpos, self._home)  # other poses rarely repeat
        if self._passes > (_UNPLACED_PASSES if is_home else _PASSES_WITHOUT_ARM):
            solve()
            return
        state = np.concatenate([data.qpos, data.qvel, data.qacc_warmstart])
        trace = cached([mujoco.__version__, self._identity, state.tolist()], solve)
        model.opt.disableflags ^= _NO_CONSTRAINTS
        mujoco.mj_forward(model, data)
        model.opt.disableflags ^= _NO_CONSTRAINTS
        data.qacc_warmstart[:] = trace["warm_start"]

    def _fresh_state(self) -> np.ndarray:
        joints = self._robot._ref_joint_pos_indexes
        self.data.qpos[joints] = self._home + np.random.normal(0, _JOINT_NOISE, len(joints))
        return self._stock.get_sim_state()


@contextlib.contextmanager
def _numpy_seeded(seed: int) -> Iterator[None]:
    """LIBERO samples from numpy's global generator, which the caller may use too."""
    callers = np.random.get_state()
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        np.random.set_state(callers)

"""Runs a checkout's code from outside: no file is edited or added, and the caller's process is left as it was."""

import contextlib
import copy
import functools
import importlib
import io
import os
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import yaml

from vla_rl.errors import InputError
from vla_rl.utils.importing import import_file

from ..vulkan import keep_renderer_alive
from .checkout import Checkout
from .timing import Timing

# RoboTwin imports these, only for planning and point clouds. mplib 0.2.1 even crashes under numpy 2.
_UNUSED = ("open3d", "mplib", "mplib.planner", "mplib.sapien_utils")


class Upstream:
    """Get one from `load`."""

    def __init__(self, checkout: Checkout) -> None:
        import sapien

        self.checkout = checkout
        self._import_errors = io.StringIO()  # it prints a traceback if cuRobo is absent
        with self.inside(), contextlib.redirect_stderr(self._import_errors), _own_data_package(checkout.code):
            self._robots = self._import_robots()
            self._base = self._import("_base_task").Base_Task
            self.unstable_error: type[Exception] = self._import("utils.create_actor").UnStableError
            self.instructions = self._import_instructions()
        self._clutter_defaults = copy.deepcopy(self._base.get_cluttered_table.__defaults__)
        # RoboTwin asks for these limits too, but they count only before the first render object is made.
        sapien.render.set_global_config(max_num_materials=50000, max_num_textures=50000)
        keep_renderer_alive()

    def new_task(self, arguments: dict[str, Any], seed: int, shader: str, with_planner: bool = False) -> Any:
        """A task whose scene is set up. Call it within `inside()`."""
        import sapien

        if with_planner and self._robots.CuroboPlanner is None:
            raise InputError(
                f"RoboTwin's expert needs cuRobo, which does not import:\n{self._import_errors.getvalue()}"
            )
        name, set_shader = arguments["task_name"], sapien.render.set_camera_shader_dir
        task = getattr(self._import(name), name)()
        # Two tasks shift these mutable defaults, and with them every later scene's clutter.
        self._base.get_cluttered_table.__defaults__ = copy.deepcopy(self._clutter_defaults)
        with contextlib.ExitStack() as patches:
            patches.enter_context(
                mock.patch.object(sapien.render, "set_camera_shader_dir", lambda _: set_shader(shader))
            )
            if not with_planner:
                patches.enter_context(mock.patch.object(self._robots.Robot, "set_planner", _set_no_planner))
            task.setup_demo(now_ep_num=0, seed=seed, is_test=True, **copy.deepcopy(arguments))
        return task

    @contextlib.contextmanager
    def seen_textures(self, seed: int) -> Iterator[None]:
        """Swaps each unseen texture for a seen one as it is loaded.

        RoboTwin's own switch also shifts its random numbers, and then a screened seed would be another scene.
        """
        module, rng = self._import("_base_task"), random.Random(seed)

        def swapping(create: Callable[..., Any]) -> Callable[..., Any]:
            def create_with_seen(*arguments: Any, **named: Any) -> Any:
                if named.get("texture_id") is not None:
                    named["texture_id"] = rng.choice(self._seen_textures)
                return create(*arguments, **named)

            return create_with_seen

        with mock.patch.multiple(
            module, create_box=swapping(module.create_box), create_table=swapping(module.create_table)
        ):
            yield

    @functools.cached_property
    def _seen_textures(self) -> list[str]:
        return self.checkout.seen_textures()

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        """RoboTwin reads ./assets and prints at every action, and Python would leave caches among its files."""
        previous = Path.cwd()
        os.chdir(self.checkout.root)
        try:
            with (
                contextlib.redirect_stdout(io.StringIO()),
                mock.patch.object(sys, "dont_write_bytecode", True),
                _without_python_tags(),
            ):
                yield
        finally:
            os.chdir(previous)

    def _import(self, name: str) -> Any:
        return importlib.import_module(f"{self.checkout.package}.{name}")

    def _import_robots(self) -> Any:
        added = [name for name in _UNUSED if name not in sys.modules]
        sys.modules.update({name: _placeholder(name) for name in added})
        try:
            for name, value in self.checkout.environment().items():
                if os.environ.get(name) != value:
                    os.environ[name] = value
            if self.checkout.package == "envs":  # not through sys.path, where `envs` could be anyone's
                import_file("envs", self.checkout.code / "envs" / "__init__.py")
            try:
                self._import("robot")
            except ImportError as error:
                if "CuroboPlanner" not in str(error):
                    raise
                # Without cuRobo the planner module, which stays loaded, lacks a name that the robot module imports.
                vars(self._import("robot.planner"))["CuroboPlanner"] = None
            self._import("_base_task")
        finally:
            for name in added:
                del sys.modules[name]
        robots = self._import("robot.robot")
        robots.MplibPlanner = Timing
        return robots

    def _import_instructions(self) -> ModuleType:
        description = self.checkout.code / "description"
        name = "utils/generate_episode_instructions.py" if self.checkout.package == "envs" else "instructions.py"
        return import_file("_robotwin_instructions", description / name)


@functools.cache
def load(checkout: Checkout) -> Upstream:
    if checkout.package in sys.modules:
        raise InputError(
            f"This process has already imported a package called {checkout.package!r}, the name that RoboTwin needs. "
            "Use one checkout per process, and rename any package of your own by that name."
        )
    return Upstream(checkout)


@contextlib.contextmanager
def _without_python_tags() -> Iterator[None]:
    """Some versions of cuRobo read a robot's YAML files, and those that they name, with a loader that calls Python."""
    with (
        mock.patch.dict(yaml.UnsafeLoader.yaml_multi_constructors, clear=True),  # shared with Loader and CLoader
        mock.patch.dict(yaml.FullLoader.yaml_multi_constructors, clear=True),
    ):
        yield


@contextlib.contextmanager
def _own_data_package(code: Path) -> Iterator[None]:
    """Newer checkouts put their root on sys.path and import from its `data` folder. The user may have a `data` too."""

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "data"}

    path, callers = list(sys.path), take_out()
    sys.modules["data"] = ModuleType("data")
    sys.modules["data"].__path__ = [str(code / "data")]
    try:
        yield
    finally:
        take_out()
        sys.modules.update(callers)
        if str(code) in sys.path and str(code) not in path:
            sys.path.remove(str(code))


def _set_no_planner(robot: Any, scene: Any = None) -> None:
    robot.communication_flag = False  # or two single arms would start two cuRobo processes
    robot.left_planner = robot.right_planner = robot.left_mplib_planner = robot.right_mplib_planner = Timing()


def _placeholder(name: str) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(SapienPlanner=None, SapienPlanningWorld=None)
    return module

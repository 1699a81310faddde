"""Our changes to how Ray starts a node and its driver. `mock.patch` raises if a later Ray renames what is changed."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from vla_rl.runtime.daemons import Daemons
from vla_rl.utils import console
from vla_rl.utils.failures import ProcessFailed
from vla_rl.utils.lifetime import stop_signals_blocked

AGENT_SECONDS = 300
_NOTICE_SECONDS = 15
_UNUSED_PORT = -1
_RAYLET_PID = "RAY_RAYLET_PID"
# Each agent writes a file of this name, followed by the node's id, once it is up.
_PORT_FILES = {"dashboard_agent": "metrics_export_port", "runtime_env_agent": "runtime_env_agent_port"}


@contextlib.contextmanager
def starting_node(
    daemons: Daemons, after_raylet: Callable[[], object] = lambda: None, check_stop: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """A node that is started in here contacts nothing, and waits for slow agents. `check_stop` may raise to stop."""
    from ray._private import node, services, utils
    from ray._raylet import persist_port  # type: ignore[attr-defined]

    start_raylet, start_process = node.Node.start_raylet, services.start_ray_process

    def start_with_log(command: list[str], name: str, **options: Any) -> Any:
        """Ray discards what a process prints before it has opened its own log, such as a missing library."""
        if options.get("stderr_file") != subprocess.DEVNULL:
            return start_process(command, name, **options)
        with daemons.early_log(name).open("ab") as log:
            options["stderr_file"] = log
            return start_process(command, name, **options)

    def start_and_wait(self: Any, *arguments: Any, **options: Any) -> None:
        # A raylet that has to learn its agents' ports aborts after a fixed 15 s. One that is given them does not wait.
        with _reserved_port(self.node_ip_address) as port:
            self._ray_params.update(
                runtime_env_agent_port=port,
                metrics_agent_port=_UNUSED_PORT,
                metrics_export_port=_UNUSED_PORT,
            )
            # The raylet has no option for this one, so we write the file that the agent would.
            persist_port(self.get_session_dir_path(), self.node_id, "dashboard_agent_listen_port", _UNUSED_PORT)
            start_raylet(self, *arguments, **options)
            _wait_for_agents(daemons, Path(self.get_session_dir_path()), self.node_id, check_stop)
        after_raylet()

    with (
        # It asks cloud metadata addresses who we are, even with the dashboard and statistics off.
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.object(node.Node, "start_monitor"),  # the autoscaler
        mock.patch.object(node.Node, "start_raylet", start_and_wait),
        mock.patch.object(services, "start_ray_process", start_with_log),
        # Where ray[default] is installed, the dashboard's agent would open servers and poll the GPUs.
        mock.patch.object(utils, "get_dashboard_dependency_error", return_value=ImportError()),
        without_rays_signal_handlers(),
    ):
        yield


@contextlib.contextmanager
def without_rays_signal_handlers() -> Iterator[None]:
    """For the driver alone. Its workers keep the native one, which logs their crashes."""
    from ray._private import ray_constants, utils

    with (
        mock.patch.object(utils, "set_sigterm_handler"),  # it answers with a bare sys.exit(15)
        # The native one takes SIGTERM for a crash, and leaves it without any handler when Ray shuts down.
        mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        stop_signals_blocked(),
    ):
        yield


@contextlib.contextmanager
def outliving_the_raylet() -> Iterator[None]:
    """A driver that connects in here survives its raylet. No process of Ray's may be started in here.

    When a message to the raylet fails, as at every shutdown, Ray silently kills the process if the process named by
    this variable is dead. Without the variable it does so if the parent is process 1, as under nohup or in a container.
    """
    os.environ[_RAYLET_PID] = str(os.getpid())
    try:
        yield
    finally:
        del os.environ[_RAYLET_PID]


@contextlib.contextmanager
def _reserved_port(host: str) -> Iterator[int]:
    """No other program is given it, and the agent can bind it, since it sets SO_REUSEADDR too."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        reserved.bind((host, 0))
        yield reserved.getsockname()[1]


def _wait_for_agents(daemons: Daemons, session: Path, node_id: str, check_stop: Callable[[], None]) -> None:
    began, noticed = time.monotonic(), False
    while late := [name for name, file in _PORT_FILES.items() if not (session / f"{file}_{node_id}").exists()]:
        check_stop()
        daemons.check("starting")
        if (waited := time.monotonic() - began) > AGENT_SECONDS:
            raise ProcessFailed(daemons.too_slow(late[0], AGENT_SECONDS))
        if waited > _NOTICE_SECONDS and not noticed:
            noticed = True
            console.warn(f"Ray's {late[0]} is slow to start. Waiting for up to {AGENT_SECONDS} s.")
        time.sleep(0.05)

"""Starting or joining Ray. Ray reads some settings on import, so it is imported only in here, and late."""

import _thread
import contextlib
import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

from vla_rl.errors import InputError, MachineError
from vla_rl.machine.hardware import Hardware
from vla_rl.machine.host import object_store_bytes
from vla_rl.machine.placement import Node
from vla_rl.runtime.daemons import Daemons
from vla_rl.runtime.startup import outliving_the_raylet, starting_node, without_rays_signal_handlers
from vla_rl.runtime.stopping import signals_held
from vla_rl.storage.location import looks_like_checkpoint
from vla_rl.utils.failures import Failure, ProcessFailed
from vla_rl.utils.lifetime import after_this_process
from vla_rl.utils.logs import NOISE

# We call and patch private parts of Ray, which any release may change. pyproject.toml has the same range.
RAY_RELEASES = ("2.61",)
_REPEATED_FAILURES = (
    "A worker died or was killed|has been marked dead|Raylet is terminated|raylet exited immediately"
    "|raylet fate shares|^- The (agent|version of `grpcio`)"
)
COMMON_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Workers' prints reach the terminal, but not Ray's messages about a failure that we report ourselves.
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
    "RAY_DEDUP_LOGS_SKIP_REGEX": f"{_REPEATED_FAILURES}|{NOISE}",
}
PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what makes Ray listen on loopback
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_AUTH_MODE": "token",
    "SPT_NOENV": "1",  # or a process that sets its title wipes the environment by which `_CLEAN_UP` finds it
    # Our workers have an environment of their own, so they cannot use those that Ray starts in advance, one per core.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # These pools grow with the host's cores, in every process.
    "RAY_num_server_call_thread": "1",
    "RAY_worker_num_grpc_internal_threads": "1",
    # The monitor measures the whole node, and would kill our workers for a neighbour's memory.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, any busy neighbour takes 97% of a core that it shares with them
    "RAY_enable_metrics_collection": "0",  # its threads read the environment, and nothing here reads its figures
    "RAY_task_events_report_interval_ms": "0",  # a record of every call, for a dashboard that we do not start
    "RAY_raylet_start_wait_time_s": "1",  # a wait that cannot be interrupted, inside a loop that can
}
_SHORT_PATH = 20  # Ray's sockets lie under its folder, and their paths are limited to 107 bytes
_MARK = "VLA_RL_CLUSTER"
# For a driver that is killed. Processes that are still starting have not yet arranged to die with their parent.
_CLEAN_UP = f"""
for file in $(grep -lszFx "{_MARK}=$1" /proc/[0-9]*/environ); do pid=${{file#/proc/}}; kill -s KILL "${{pid%/*}}"; done
sleep 1; rm -rf "$1"
"""
_HEAD_SECONDS = 30  # without an answer; after 60, Ray silently kills the driver


@dataclass(frozen=True)
class Cluster:
    check: Callable[[], None]  # raises if Ray itself has died
    scratch: Path | None = None  # a private cluster's folder

    def nodes(self) -> list[Node]:
        import ray
        from ray._private.state import available_resources_per_node

        found, available = [], available_resources_per_node()
        for node in ray.nodes():
            if node["Alive"]:
                cores, gpus = (int(available.get(node["NodeID"], {}).get(name, 0)) for name in ("CPU", "GPU"))
                found.append(Node(node["NodeID"], node["NodeName"], cores, gpus, "GPU" in node["Resources"]))
        return found


NO_CLUSTER = Cluster(lambda: None)  # of a job that runs wholly in the driver's process


@contextlib.contextmanager
def private_ray(cpus: int, gpus: int) -> Iterator[Cluster]:
    """A cluster of this machine alone, which listens on loopback and contacts nothing."""
    # Our own token keeps other users of the machine out, and stops Ray from writing one to the home folder.
    os.environ.update(COMMON_ENVIRONMENT | PRIVATE_ENVIRONMENT)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    check_ray_version()
    import ray

    with scratch_folder() as folder:
        daemons = Daemons(folder)
        try:
            _start(daemons, folder, cpus, gpus)
            yield Cluster(daemons.check, folder)
        finally:
            with signals_held():
                daemons.end_all()  # first, so that a process that hangs cannot block the shutdown
                ray.shutdown()


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[tuple[Cluster, Hardware]]:
    """The user's own cluster, and what is free on it."""
    os.environ.update(COMMON_ENVIRONMENT)
    if address != "auto" and (obstacle := connection_error(address)):
        raise InputError(
            f"Nothing answers at ray.address={address} ({obstacle}). Start the cluster, or leave the key out."
        )
    check_ray_version()
    import ray

    try:
        with outliving_the_raylet(), without_rays_signal_handlers(), _outside_any_checkpoint():
            ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:
        raise InputError(f"Cannot join the Ray cluster at ray.address={address}: {error}") from None
    try:
        cluster = Cluster(_head_check(ray.get_runtime_context().gcs_address))
        yield cluster, Hardware.of_cluster(cluster.nodes())
    finally:
        with signals_held():
            ray.shutdown()


def check_ray_version() -> None:
    """In another release a patch could still apply and have no effect, and Ray would query cloud metadata."""
    import ray

    if ".".join(ray.__version__.split(".")[:2]) not in RAY_RELEASES:
        raise MachineError(
            f"Ray {ray.__version__} is installed, but vla-rl works only with Ray {' or '.join(RAY_RELEASES)}. "
            f"Run: pip install 'ray=={RAY_RELEASES[-1]}.*'"
        )


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    parent = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="vla-rl", dir=parent if len(os.fsencode(parent)) <= _SHORT_PATH else "/tmp")
    cleaner = after_this_process(_CLEAN_UP, folder)
    os.environ[_MARK] = folder
    keep = False
    try:
        yield Path(folder)
    except ProcessFailed as error:
        if keep := error.failure.kind != "exception":
            advice = f"{error.failure.advice} Ray's logs are in {folder}.".lstrip()
            raise type(error)(replace(error.failure, advice=advice)) from None
        raise
    finally:
        with signals_held():
            del os.environ[_MARK]
            cleaner.kill()
            cleaner.communicate()
            if not keep:
                shutil.rmtree(folder, ignore_errors=True)


def _start(daemons: Daemons, folder: Path, cpus: int, gpus: int) -> None:
    import ray
    from ray._private import ray_constants

    with (
        signals_held() as check_stop,
        contextlib.ExitStack() as stack,
        explaining_failure(daemons),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # in case Ray was imported before
        _interrupted_by_a_death(daemons),
        starting_node(daemons, lambda: stack.enter_context(outliving_the_raylet()), check_stop),
        _outside_any_checkpoint(),
    ):
        ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=gpus,
            include_dashboard=False,
            object_store_memory=object_store_bytes(),
            logging_level=logging.ERROR,
            _temp_dir=str(folder),
        )


@contextlib.contextmanager
def explaining_failure(daemons: Daemons) -> Iterator[None]:
    """Whatever Ray raises while it starts, the cause is the first of its processes that died, if one has."""
    try:
        yield
    except ProcessFailed:
        raise
    except BaseException as error:
        failure = daemons.first_death("starting")
        if failure is None and not isinstance(error, Exception):
            raise
        failure = failure or Failure("Ray", "death", f"raised {error!r}", "starting", socket.gethostname())
        raise ProcessFailed(failure) from None


@contextlib.contextmanager
def _interrupted_by_a_death(daemons: Daemons) -> Iterator[None]:
    """Ray would wait half a minute for a dead node, and then say that it timed out."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            if daemons.first_death("starting"):
                return _thread.interrupt_main(signal.SIGRTMIN)

    def interrupt(*_: object) -> None:
        if not done.is_set():
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGRTMIN, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        signal.signal(signal.SIGRTMIN, before)


def _outside_any_checkpoint() -> contextlib.AbstractContextManager[None]:
    """Ray has its workers import from the working folder first, and a checkpoint's files must never run."""
    here = Path.cwd()
    # Both must hold, since a project may keep a config.json or some weights beside the modules that its plugins import.
    return contextlib.chdir("/" if looks_like_checkpoint(here) and any(here.glob("*.safetensors")) else here)


def _head_check(address: str) -> Callable[[], None]:
    answered = time.monotonic()

    def check() -> None:
        nonlocal answered
        if time.monotonic() - answered < 2:
            return
        if not (obstacle := connection_error(address)):
            answered = time.monotonic()
        elif isinstance(obstacle, ConnectionRefusedError) or time.monotonic() - answered > _HEAD_SECONDS:
            advice = "Look at gcs_server.out among Ray's logs on that node, and start the cluster again."
            cause = f"stopped answering ({obstacle})"
            raise ProcessFailed(Failure("Ray's head", "death", cause, "serving the job", address, advice=advice))

    return check


def connection_error(address: str) -> Exception | None:
    """Why the address cannot be reached. Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal():
        raise InputError(f"ray.address={address} should be HOST:PORT, as `ray start --head` prints it, or auto.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, OverflowError) as error:
        return error
    return None

"""Starting or joining Ray. Ray reads some settings on import, so it is imported only in here, and late."""

import contextlib
import logging
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from vla_rl.errors import InputError, RunError, WorkerDied
from vla_rl.runtime.hardware import Hardware

_ALWAYS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what makes Ray listen on loopback
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_AUTH_MODE": "token",
}
_OBJECT_STORE_BYTES = 512 << 20  # it holds only the observations in flight
_SHORT_PATH = 20  # Ray's sockets lie under its folder, and their paths are limited to 107 bytes


@contextlib.contextmanager
def private_ray(cpus: int, gpus: int) -> Iterator[Path]:
    """A cluster of this machine alone, which listens on loopback and contacts nothing. Yields its temp folder."""
    # Our own token keeps other users of the machine out, and Ray from writing one to the home folder.
    os.environ.update(_ALWAYS | _PRIVATE)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray
    from ray._private import node, ray_constants

    parent = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="vla-rl", dir=parent if len(parent) <= _SHORT_PATH else "/tmp")
    try:
        # The API server asks cloud metadata addresses who we are, even with the dashboard and statistics off,
        # and no setting stops it. `patch` raises if a later Ray renames either of these.
        with (
            mock.patch.object(node.Node, "start_api_server"),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # in case Ray was imported before
        ):
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                _temp_dir=folder,
            )
    except Exception as error:
        raise RunError(f"Ray did not start: {error}\nIts logs are in {folder}.") from error
    keep_logs = False
    try:
        yield Path(folder)
    except WorkerDied as error:
        keep_logs = True
        raise WorkerDied(f"{error}\nRay's logs are in {folder}.") from None
    finally:
        ray.shutdown()
        if not keep_logs:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[Hardware]:
    """The user's own cluster, and what is free on it."""
    os.environ.update(_ALWAYS)
    if address != "auto":
        _check_reachable(address)
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:
        raise InputError(f"Cannot join the Ray cluster at ray.address={address}: {error}") from None
    try:
        free = ray.available_resources()
        yield Hardware(int(free.get("CPU", 0)), int(free.get("GPU", 0)), is_cluster=True)
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal():
        raise InputError(f"ray.address={address} should be HOST:PORT, as `ray start --head` prints it, or auto.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Nothing answers at ray.address={address} ({error}). Start the cluster, or leave the key out."
        ) from None

"""Runs one node of a Ray cluster, with a token, no usage statistics and no query of cloud metadata.

Once the node is up, it prints the cluster's address. It stops when its standard input closes, or at Ctrl-C. It ignores
the signals that ask a job to save, since the ranks need the node until they have saved.
"""

import argparse
import logging
import os
import select
import signal
import socket
import sys
from pathlib import Path

from vla_rl.errors import InputError, RunError
from vla_rl.machine.cuda_check import require_cuda
from vla_rl.machine.gpus import count_gpus
from vla_rl.machine.host import Machine, object_store_bytes
from vla_rl.runtime.cluster import (
    COMMON_ENVIRONMENT,
    PRIVATE_ENVIRONMENT,
    check_ray_version,
    connection_error,
    explaining_failure,
    scratch_folder,
)
from vla_rl.runtime.daemons import Daemons
from vla_rl.runtime.startup import starting_node
from vla_rl.utils import streams
from vla_rl.utils.lifetime import STOP_SIGNALS

_LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def run_node(head: str | None, host: str | None) -> None:
    """Joins the cluster at `head`, or is the head of a new one."""
    if not os.environ.get("RAY_AUTH_TOKEN"):
        raise InputError(
            "Set RAY_AUTH_TOKEN to the same secret on every node and for the job. "
            "To make one: python -c 'import secrets; print(secrets.token_hex(32))'"
        )
    if head and (obstacle := connection_error(head)):
        raise InputError(f"Nothing answers at {head} ({obstacle}). Start the head first, or give it another --host.")
    try:
        host = host and socket.gethostbyname(host)
    except OSError as error:
        raise InputError(f"--host={host} has no address ({error}). Name this machine, or leave it out.") from None
    require_cuda()
    os.environ.update(
        COMMON_ENVIRONMENT | {name: value for name, value in PRIVATE_ENVIRONMENT.items() if name != _LOOPBACK_ONLY}
    )
    check_ray_version()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    with scratch_folder() as folder:
        daemons = Daemons(folder)
        try:
            print(_start(daemons, folder, head, host), flush=True)
            while not _input_has_closed():
                daemons.check()
        finally:
            daemons.end_all()


def _start(daemons: Daemons, folder: Path, head: str | None, host: str | None) -> str:
    from ray._private import node, parameter, services

    logging.getLogger("ray").setLevel(logging.ERROR)
    host = host or services.get_node_ip_address(head)
    settings = parameter.RayParams(
        gcs_address=head,
        node_ip_address=host,
        node_name=host,
        num_cpus=Machine.read().cores.amount,
        num_gpus=count_gpus(),
        object_store_memory=object_store_bytes(),
        temp_dir=str(folder),
        include_dashboard=False,
    )
    with explaining_failure(daemons), starting_node(daemons):
        return node.Node(settings, head=head is None, shutdown_at_exit=False).address


def _input_has_closed() -> bool:
    """Waits for up to a second."""
    return bool(select.select([sys.stdin], [], [], 1)[0]) and not os.read(sys.stdin.fileno(), 4096)


def main() -> int:
    streams.protect()
    parser = argparse.ArgumentParser(prog="python -m vla_rl.runtime.node", description=__doc__)
    parser.add_argument(
        "--join", metavar="HOST:PORT", help="the address that the head printed; without it, this is the head"
    )
    parser.add_argument("--host", help="the name or address at which the other nodes reach this one")
    arguments = parser.parse_args()
    try:
        run_node(arguments.join, arguments.host)
    except (InputError, RunError) as error:
        print(f"vla-rl: error on {socket.gethostname()}: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())

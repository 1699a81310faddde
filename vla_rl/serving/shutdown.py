"""Runs a server until SIGINT or SIGTERM, and ends the process soon after even if the model hangs."""

import asyncio
import os
import signal
import socket
import threading

from vla_rl.serving import access
from vla_rl.serving.server import Server
from vla_rl.utils import console

_STOP_SECONDS = 9.5


def serve_until_signal(server: Server, reserved: socket.socket) -> None:
    deadline = threading.Timer(_STOP_SECONDS, _exit_now, ["Stopped while the model was still in a pass.", 0])
    try:
        asyncio.run(_serve(server, reserved, deadline))
    finally:
        deadline.cancel()


async def _serve(server: Server, reserved: socket.socket, deadline: threading.Timer) -> None:
    stop = asyncio.Event()

    def on_signal(number: signal.Signals) -> None:
        if stop.is_set():
            _exit_now(f"Stopped at once by a second signal, {number.name}.", 128 + number)
        deadline.start()
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    async with server.serving(reserved):
        address = access.address_of(reserved)
        console.say(f"Serving ws://{address} (openpi) and http://{address}/act (OpenVLA)")
        await stop.wait()


def _exit_now(message: str, code: int) -> None:
    """A thread that is in the model cannot be interrupted, and Python would wait for it."""
    console.warn(message)
    os._exit(code)

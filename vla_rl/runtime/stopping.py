"""A signal ends a command with a message, and asks the driver of a job to save first."""

import contextlib
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from vla_rl.errors import Stopped
from vla_rl.utils import console
from vla_rl.utils.lifetime import STOP_SIGNALS


class StopRequest:
    """A signal raises KeyboardInterrupt, the one exception that Ray's waits pass on: at once, or else in `check`."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deferring = False
        self._announced = False
        self.signal: signal.Signals | None = None
        self.forced = False  # the deadline has passed, or the user pressed Ctrl-C again

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        before = signal.signal(signal.SIGALRM, self._force)
        try:
            with _handled_by(self._receive):
                yield
        except KeyboardInterrupt:
            if self.signal is None:
                raise
            raise Stopped(f"Stopped by {self.signal.name}.", self.signal) from None
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """In here a signal only sets a flag, since there may be something to save."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    def check(self) -> None:
        if self.signal:
            raise KeyboardInterrupt

    def announce(self) -> None:
        """Not done in the handler, which may have interrupted a print."""
        if self.signal and not self._announced:
            self._announced = True
            console.warn(f"{self.signal.name}: saving and stopping, within {self._timeout:g} s. Ctrl-C stops at once.")

    def _receive(self, number: int, _: Any) -> None:
        if self.signal is None:
            self.signal = signal.Signals(number)
            signal.setitimer(signal.ITIMER_REAL, self._timeout)
            if not self._deferring:
                raise KeyboardInterrupt
        elif number == signal.SIGINT:  # but SLURM's SIGTERM, after its warning, must not cut the save short
            self._force()

    def _force(self, *_: Any) -> None:
        self.forced = True
        raise KeyboardInterrupt


class _Interrupt(KeyboardInterrupt):
    """Unlike its base, it can have a weak reference."""


class _Interrupter:
    """Raises KeyboardInterrupt at a signal. Imports and destructors can swallow that, and then it is raised again."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._raised: weakref.ref[_Interrupt] | None = None
        self._done = threading.Event()
        self._repeater = threading.Thread(target=self._repeat, daemon=True)

    def receive(self, number: int, _: Any) -> None:
        if self.signal is None:
            self.signal = signal.Signals(number)
        if not self._done.is_set() and (number == signal.SIGINT or not self._is_under_way()):
            raise self._new_interrupt()  # only Ctrl-C may cut the clean-up short

    def close(self) -> None:
        self._done.set()
        if self._repeater.is_alive():
            self._repeater.join()

    def _new_interrupt(self) -> _Interrupt:
        first, interrupt = self._raised is None, _Interrupt()
        self._raised = weakref.ref(interrupt)
        if first:
            self._repeater.start()
        return interrupt

    def _is_under_way(self) -> bool:
        return self._raised is not None and self._raised() is not None

    def _repeat(self) -> None:
        sent = None
        while not self._done.wait(0.2):
            # Once per swallowed interrupt: to a job that now handles the signals, a second Ctrl-C means "stop now".
            if self.signal and self._raised is not sent and not self._is_under_way():
                sent = self._raised
                os.kill(os.getpid(), self.signal)


@contextlib.contextmanager
def stopped_by_signals() -> Iterator[None]:
    """A signal raises KeyboardInterrupt in here, so that `finally` blocks run. It leaves as `Stopped`."""
    interrupter = _Interrupter()
    try:
        with _handled_by(interrupter.receive), contextlib.closing(interrupter):
            yield
    except Stopped:  # a job's, which says what it has kept
        raise
    except (KeyboardInterrupt, Exception):  # an import that is interrupted, for one, fails with another error
        if interrupter.signal is None:
            raise
    if interrupter.signal:
        raise Stopped(f"Stopped by {interrupter.signal.name}.", interrupter.signal)


@contextlib.contextmanager
def signals_held() -> Iterator[Callable[[], None]]:
    """For code that must not be interrupted. Signals take effect at its end.

    A long wait in it calls the function that this yields, which raises KeyboardInterrupt once a signal has come.
    """
    held: list[int] = []

    def check() -> None:
        if held:
            raise KeyboardInterrupt

    try:
        with _handled_by(lambda number, _: held.append(number)):
            yield check
    finally:
        for number in held:
            signal.raise_signal(number)


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so."""
    owner = os.getpid()

    def receive(number: int, frame: Any) -> None:
        if os.getpid() == owner:
            return handler(number, frame)
        signal.signal(number, signal.SIG_DFL)  # a forked child, which its pool has to be able to end
        signal.raise_signal(number)

    numbers = (signal.SIGINT, *STOP_SIGNALS) if threading.current_thread() is threading.main_thread() else ()
    before = {number: old for number in numbers if (old := signal.getsignal(number)) != signal.SIG_IGN}
    try:
        for number in before:
            signal.signal(number, receive)
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)

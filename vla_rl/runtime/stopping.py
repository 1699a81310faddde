"""A signal asks the driver to save and stop."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

from vla_rl.runtime.lifetime import STOP_SIGNALS
from vla_rl.tracking import console


class StopRequest:
    """A signal raises KeyboardInterrupt, the one exception that Ray's waits pass on: at once, or else in `check`."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deferring = False
        self._announced = False
        self.signal: signal.Signals | None = None
        self.forced = False  # the deadline has passed, or the user insists

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        # One that is ignored, as under nohup, stays so.
        wanted = [number for number in (signal.SIGINT, *STOP_SIGNALS) if signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, self._receive) for number in wanted}
        before[signal.SIGALRM] = signal.signal(signal.SIGALRM, self._force)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """For as long as there may be something to save."""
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

"""An object that runs in a Ray actor or in this process, and is called through its own typed methods."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self
from unittest import mock

from vla_rl.utils.failures import Failure, ProcessFailed

P = ParamSpec("P")


class Launch(NamedTuple):
    """How a worker's process is started."""

    timeout: float  # seconds without progress, after which it counts as hung
    variables: Mapping[str, str] = {}  # added to its environment
    python: str | None = None  # default: this interpreter
    node: str | None = None  # default: its owner's
    may_move: bool = False  # to another node, if that one is lost
    cpus: int = 0
    gpus: int = 0


class Worker(ABC):
    """It has one call at a time: `send`, wait with `ready`, then `take`."""

    pending: Any = None  # the call under way

    def __init__(self, name: str, make: Callable[[], object], launch: Launch) -> None:
        self.name = name

    @abstractmethod
    def send(self, method: Callable[Concatenate[Any, P], object], *arguments: P.args, **keywords: P.kwargs) -> None:
        """Only the method's name is sent, so it may be that of an interface which the object implements."""

    @abstractmethod
    def take(self) -> Any: ...

    @abstractmethod
    def stop(self) -> None: ...

    @classmethod
    @abstractmethod
    def ready(cls, workers: Sequence[Self], timeout: float) -> list[Self]:
        """Waits for the first answer, and returns every worker that has one by then."""

    def check_alive(self) -> None:
        """Raises if it has died without a call, or before it could start. It never waits."""
        return None

    def hang(self) -> Callable[[], Failure] | None:
        """If its call has shown no progress for the whole timeout, a function that explains why. Poll it."""
        return None

    def check_progress(self) -> None:
        """Raises if it has died or hangs."""
        self.check_alive()
        if explain := self.hang():
            raise ProcessFailed(explain())


class LocalWorker(Worker):
    """For `in_process=true`. `send` does the work, so breakpoints work and an exception keeps its traceback."""

    def __init__(self, name: str, make: Callable[[], object], launch: Launch) -> None:
        super().__init__(name, make, launch)
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ, launch.variables))
            self._inner: object = make()
            stack.callback(getattr(self._inner, "close", lambda: None))
            self._cleanup = stack.pop_all()

    def send(self, method: Callable[Concatenate[Any, P], object], *arguments: P.args, **keywords: P.kwargs) -> None:
        self.pending = [getattr(self._inner, method.__name__)(*arguments, **keywords)]

    def take(self) -> Any:
        [result], self.pending = self.pending, None
        return result

    def stop(self) -> None:
        self._cleanup.close()
        self._inner = None

    @classmethod
    def ready(cls, workers: Sequence[Self], timeout: float) -> list[Self]:
        return [worker for worker in workers if worker.pending]


def worker_type(in_process: bool) -> type[Worker]:
    if in_process:
        return LocalWorker
    from vla_rl.runtime.ray_worker import RayWorker  # imports Ray, which has to be set up first

    return RayWorker

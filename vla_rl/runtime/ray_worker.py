"""A worker in a Ray actor of its own. However it fails, its owner gets a `Failure` that says why."""

import contextlib
import faulthandler
import functools
import os
import re
import shlex
import socket
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Concatenate, Self

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vla_rl.errors import InputError, RunError
from vla_rl.runtime import postmortem
from vla_rl.runtime.postmortem import Condition, Identity
from vla_rl.runtime.worker import Launch, P, Worker
from vla_rl.utils import activity
from vla_rl.utils.failures import Failure, Kind, ProcessFailed, SimulatorFault
from vla_rl.utils.lifetime import bind_to_job
from vla_rl.utils.logs import NOISE, excerpt, read_end

_NODE_SECONDS = 10  # for another node to answer
_START_SECONDS = 60  # that Ray gets to start a worker, however short its timeout
_LONGEST_TICK = 5  # a longer gap between two checks means that the owner itself was busy or suspended
# Given at launch: Ray's threads read the environment, so writing to it later can crash a worker.
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "RAY_USE_UVLOOP": "0",  # under uvloop, `asyncio.get_event_loop` raises in libraries that expect a loop
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # an empty CUDA_VISIBLE_DEVICES makes some drivers abort
}


class _Shell:
    def __init__(self, name: str, make: Callable[[], object]) -> None:
        self._name, self._make = name, make
        self._inner: object = None

    def __repr__(self) -> str:
        """Ray puts it before each line that the worker prints."""
        return self._name

    def identify(self) -> Identity:
        """The first call. It comes before any heavy import, so that a crash in one can be traced."""
        bind_to_job()
        faulthandler.register(postmortem.DUMP_STACK)
        born, stderr = psutil.Process().create_time(), Path("/proc/self/fd/2").resolve()
        identity = Identity(_own_node(), socket.gethostname(), os.getpid(), born, stderr, postmortem.oom_kills())
        activity.keep_in(identity.activity_file)
        return identity

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        activity.beat()
        if self._inner is None:
            self._inner = self._make()
        return getattr(self._inner, method)(*arguments, **keywords)


class RayWorker(Worker):
    def __init__(self, name: str, make: Callable[[], object], launch: Launch) -> None:
        super().__init__(name, make, launch)
        self._timeout = launch.timeout
        self._dead_before = postmortem.workers_dead_at_start(_own_logs())
        runtime_env: dict[str, Any] = {"env_vars": WORKER_ENVIRONMENT | dict(launch.variables)}
        # Ray puts the interpreter's path into a shell command unquoted, so with a space in it no worker would start.
        if (python := shlex.quote(launch.python or sys.executable)) != sys.executable:
            runtime_env["py_executable"] = python
        actor = _actor_class(name.split()[0].title()).options(
            num_cpus=launch.cpus,
            num_gpus=launch.gpus,
            runtime_env=runtime_env,
            scheduling_strategy=NodeAffinitySchedulingStrategy(launch.node or _own_node(), soft=launch.may_move),
        )
        self._actor: Any = actor.remote(name, make)
        self._identify_call = self._ping = self._actor.identify.remote()
        self._identity: Identity | None = None
        self._waited, self._checked = 0.0, time.monotonic()

    def send(self, method: Callable[Concatenate[Any, P], object], *arguments: P.args, **keywords: P.kwargs) -> None:
        self.pending = self._actor.call.remote(method.__name__, *arguments, **keywords)
        self._waited, self._checked = 0.0, time.monotonic()

    @classmethod
    def ready(cls, workers: Sequence[Self], timeout: float) -> list[Self]:
        by_call = {worker.pending: worker for worker in workers if worker.pending is not None}
        done, others = ray.wait(list(by_call), timeout=timeout)
        if done and others:
            done += ray.wait(others, num_returns=len(others), timeout=0)[0]
        return [by_call[call] for call in done]

    def take(self) -> Any:
        call, self.pending = self.pending, None
        return self._result(call)

    def check_alive(self) -> None:
        if self.pending is None and _is_ready(self._ping):
            self._result(self._ping)
            self._ping = self._actor.__ray_ready__.remote()
        elif (
            self._waited > _LONGEST_TICK  # by now, those that started beside it have usually answered
            and not self.identity
            and postmortem.workers_dead_at_start(_own_logs()) - self._dead_before
        ):
            log = excerpt(read_end(_own_logs() / "raylet.err"))
            raise ProcessFailed(self._failure("death", "ended before Ray heard from it", Condition(log=log)))

    def hang(self) -> Callable[[], Failure] | None:
        now = time.monotonic()
        self._waited, self._checked = self._waited + min(now - self._checked, _LONGEST_TICK), now
        if self._waited <= self._timeout or (not self.identity and self._waited <= _START_SECONDS):
            return None
        self._waited = min(self._waited, (self._examine() or Condition()).activity.age)
        return self._explain_hang if self._waited > self._timeout else None

    def _explain_hang(self) -> Failure:
        condition = self._examine(dump_stack=True)
        if self.identity is None:
            cause = "was not started by Ray"
        elif condition is None:
            cause = "and its node gave no answer"
        else:
            cause = "was held by SIGSTOP or a debugger" if condition.stopped else "made no progress"
        return self._failure("hang", f"{cause} for {self._waited:.0f} s", condition or Condition())

    def stop(self) -> None:
        self._on_its_node(postmortem.end, wait=False)
        ray.kill(self._actor)
        self.pending = None

    @property
    def identity(self) -> Identity | None:
        if self._identity is None and _is_ready(self._identify_call):
            with contextlib.suppress(ray.exceptions.RayError):
                self._identity = ray.get(self._identify_call)
        return self._identity

    def _result(self, call: Any) -> Any:
        try:
            return ray.get(call)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError | ProcessFailed):
                raise error.cause from None
            raise ProcessFailed(self._explain_exception(error.cause, str(error))) from None
        except ray.exceptions.RayError as error:
            raise ProcessFailed(self._explain_death(error)) from None

    def _explain_exception(self, error: BaseException, traceback: str) -> Failure:
        condition = self._examine() or Condition()
        if isinstance(error, SimulatorFault):
            return self._failure(error.kind, error.cause, condition)
        if isinstance(error, RunError):
            return self._failure("exception", f"gave up: {error}", condition._replace(log=""))
        # Ray's first line names its own wrapper, and a frame that is noise is dropped with its source line.
        frames = re.split(r'\n(?=  File ")', traceback)[1:]
        log = "\n".join(frame for frame in frames if frame is frames[-1] or not re.search(NOISE, frame))
        message = str(error).strip().partition("\n")[0][:300]
        cause = f"raised {type(error).__name__}" + (f": {message}" if message else "")
        return self._failure("exception", cause, condition._replace(log=excerpt(log)))

    def _explain_death(self, error: ray.exceptions.RayError) -> Failure:
        condition, said = self._examine(), excerpt(str(error))
        if self.identity is None:
            return self._failure("death", "could not be started", Condition(log=said))
        if condition is None:
            return self._failure("death", "was lost with its node", Condition(activity.Activity("working"), said))
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            return self._failure(
                "death", "was killed by Ray, as its node is out of memory", condition._replace(log=said)
            )
        if exited := re.search(r"exits with an exit code (\w+)", said):
            return self._failure("death", f"called sys.exit({exited[1]})", condition)
        return self._failure("death", postmortem.cause_of_death(condition), condition)

    def _failure(self, kind: Kind, cause: str, condition: Condition) -> Failure:
        node, pid = (self.identity.host, self.identity.pid) if self.identity else ("", None)
        phase, episode, _ = condition.activity
        return Failure(self.name, kind, cause, phase, node, pid, episode, condition.log)

    def _examine(self, dump_stack: bool = False) -> Condition | None:
        return self._on_its_node(postmortem.examine, dump_stack)

    def _on_its_node(self, function: Callable[..., Any], *arguments: Any, wait: bool = True) -> Any:
        """None if the node is not known, or does not answer."""
        if (identity := self.identity) is None:
            return None
        if identity.node_id == _own_node():
            return function(identity, *arguments)
        on_node = NodeAffinitySchedulingStrategy(identity.node_id, soft=False)
        task = ray.remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=on_node)
        try:
            call = task.remote(identity, *arguments)
            return ray.get(call, timeout=_NODE_SECONDS) if wait else None
        except ray.exceptions.RayError:
            return None


@functools.cache
def _actor_class(title: str) -> Any:
    """`ps` shows it as ray::Rank or ray::Env."""
    return ray.remote(type(title, (_Shell,), {}))


def _is_ready(call: ray.ObjectRef) -> bool:
    return bool(ray.wait([call], timeout=0)[0])


def _own_node() -> str:
    return ray.get_runtime_context().get_node_id()


def _own_logs() -> Path:
    node: Any = ray._private.worker._global_node
    return Path(node.get_logs_dir_path())

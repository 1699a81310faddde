"""With this folder on PYTHONPATH, every Python process of a job gets the faults that INJECT names."""

import importlib.util
import os
import re
import signal
import sys
import time
from pathlib import Path

FAULTS = os.environ.get("INJECT", "").split(",")
NOTES = Path(os.environ.get("INJECT_NOTES", "/nonexistent"))
COMMAND = " ".join(sys.orig_argv)
IN_WORKER = "default_worker.py" in COMMAND and "setup_worker.py" not in COMMAND


def note(name, text):
    with (NOTES / name).open("a") as file:
        print(text, file=file)


class AfterImport:
    def __init__(self, module, act):
        self.module, self.act = module, act
        sys.meta_path.insert(0, self)

    def find_spec(self, name, *_):
        if name != self.module:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), self.act(module))
        return spec


def abort_in_one_process(_):
    try:
        with (NOTES / "aborted").open("x") as file:
            print(os.getpid(), time.time(), file=file)
    except FileExistsError:
        return
    print("cannot log in with", os.environ["MY_API_KEY"], file=sys.stderr, flush=True)
    os.abort()


def break_cuda(cuda):
    note("cuda_broken", os.getpid())
    cuda.is_available = cuda.device_count = os.abort


def remove_event_loop(asyncio):
    """As under uvloop 0.22. Ray may set a policy later, so that is undone too."""

    class NoLoop(asyncio.DefaultEventLoopPolicy):
        def get_event_loop(self):
            raise RuntimeError("There is no current event loop in thread 'MainThread'.")

    asyncio.set_event_loop_policy(NoLoop())
    asyncio.set_event_loop_policy = lambda policy: None
    note("loop_removed", os.getpid())


def note_writes_to_the_environment(event, arguments):
    if event in ("os.putenv", "os.unsetenv"):
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals["__name__"] in ("os", "collections.abc"):
            frame = frame.f_back
        note("environment_writers", frame.f_globals["__name__"])


if "cuda_aborts" in FAULTS:
    AfterImport("torch.cuda", break_cuda)
if "import_aborts" in FAULTS:
    AfterImport("torch.version", abort_in_one_process)
if "agent_dies" in FAULTS and "dashboard/agent.py" in COMMAND:
    note("aborted", f"{os.getpid()} {time.time()}")
    print("libbar.so.2: cannot open shared object file", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
if "agent_is_slow" in FAULTS and re.search(r"(dashboard/agent|agent/main)\.py", COMMAND):
    note("slow", os.getpid())
    time.sleep(float(os.environ["DELAY"]))
if IN_WORKER and "no_event_loop" in FAULTS:
    import asyncio

    remove_event_loop(asyncio)
if IN_WORKER and "worker_cannot_start" in FAULTS:
    print("libfoo.so.1: cannot open shared object file", file=sys.stderr, flush=True)
    os._exit(127)
if IN_WORKER and "watch_environment" in FAULTS:
    sys.addaudithook(note_writes_to_the_environment)

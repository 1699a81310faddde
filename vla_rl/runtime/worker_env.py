"""The environment that every worker is launched with."""

import shlex
import sys
from typing import Any

# Given at launch: Ray's threads read the environment, so writing to it later can crash a worker.
_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GOMP_SPINCOUNT": "10000",  # by default torch's threads spin for milliseconds, which on a busy host starves them
    "TOKENIZERS_PARALLELISM": "false",
    "RAY_USE_UVLOOP": "0",  # under uvloop, `asyncio.get_event_loop` raises in libraries that expect a loop
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # an empty CUDA_VISIBLE_DEVICES makes some drivers abort
}


def runtime_env(variables: dict[str, str], interpreter: str | None = None) -> dict[str, Any]:
    # Ray puts the interpreter's path into a shell command unquoted, so with a space in it no worker would start.
    python = shlex.quote(interpreter or sys.executable)
    return {"env_vars": _WORKER_ENVIRONMENT | variables} | (
        {} if python == sys.executable else {"py_executable": python}
    )

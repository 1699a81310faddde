"""What every call to a worker shares."""

import shlex
import sys
from typing import Any

import ray

from vla_rl.errors import InputError, RunError, WorkerDied

# Given at launch: Ray's threads read the environment, so writing to it later can crash a worker.
_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "RAY_USE_UVLOOP": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # an empty CUDA_VISIBLE_DEVICES makes some drivers abort
}


def runtime_env(variables: dict[str, str]) -> dict[str, Any]:
    # Ray puts the interpreter's path into a shell command unquoted, so with a space in it no worker would start.
    python = shlex.quote(sys.executable)
    return {"env_vars": _WORKER_ENVIRONMENT | variables} | (
        {} if python == sys.executable else {"py_executable": python}
    )


def result_of(call: ray.ObjectRef, who: str) -> Any:
    """The call's result, or an error for the user without Ray's wrapping."""
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | RunError):
            raise error.cause from None
        raise RunError(f"{who} failed:\n{error.traceback_str}") from None
    except ray.exceptions.RayError as error:
        raise WorkerDied(
            f"{who} died. If it left no traceback above, it may have run out of memory: lower rollout.envs_per_rank "
            f"or train.micro_batch_chunks.\n{error}"
        ) from None

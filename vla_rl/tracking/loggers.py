"""Where a step's metrics go."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, Literal

from vla_rl.config.schema import Config, LogSettings
from vla_rl.errors import require_extra
from vla_rl.failures import without_secrets
from vla_rl.network import answers
from vla_rl.tracking import console
from vla_rl.tracking.run_folder import RunFolder

_FINISH_SECONDS = 30  # without a network, wandb would hold back the exit and its report for ever
Logger = Callable[[dict[str, Any]], None]


def check_backends(settings: LogSettings) -> None:
    if "wandb" in settings.backends:
        require_extra("wandb", "wandb")


@contextlib.contextmanager
def open_loggers(config: Config, folder: RunFolder, run_id: str) -> Iterator[Logger]:
    def to_file(metrics: dict[str, Any]) -> None:
        folder.metrics.keep(lambda row: row["step"] < metrics["step"])  # a resumed run may conclude its step anew
        folder.metrics.append(metrics)

    with contextlib.ExitStack() as stack:
        loggers: dict[str, Logger] = {"metrics.jsonl": to_file, "the console": console.log_metrics}
        if "wandb" in config.log.backends:
            with never_fatal("Starting wandb"):
                loggers["wandb"] = stack.enter_context(_wandb(config, folder, run_id))

        def log(metrics: dict[str, Any]) -> None:
            for name, logger in loggers.items():
                with never_fatal(f"Logging step {metrics['step']} to {name}"):
                    logger(metrics)

        yield log


@contextlib.contextmanager
def never_fatal(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever a client raises
        console.warn(without_secrets(f"{doing} failed, which does not stop the run: {error!r}"))


@contextlib.contextmanager
def _wandb(config: Config, folder: RunFolder, run_id: str) -> Iterator[Logger]:
    import wandb

    def start(mode: Literal["offline"] | None) -> Any:
        return wandb.init(
            project=config.log.project,
            name=config.log.name or folder.path.name,
            dir=folder.path,
            config=config.model_dump(mode="json"),
            mode=mode,
            id=run_id,
            resume=None if mode else "allow",
            # Capturing the console would hide the terminal from the progress bars.
            settings=wandb.Settings(console="off", finish_timeout=_FINISH_SECONDS),
        )

    def start_offline(reason: object) -> Any:
        console.warn(f"wandb is offline ({reason}). Upload later with: wandb sync {folder.path}/wandb/offline-run-*")
        return start("offline")

    server = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
    if config.log.offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled"):
        run = start("offline" if config.log.offline else None)
    elif not answers(server):
        run = start_offline(f"{server} does not answer")
    else:
        try:
            run = start(None)
        except wandb.Error as error:
            run = start_offline(error)
    exit_code = 1
    try:
        yield lambda metrics: run.log(metrics, step=metrics["step"], commit=True)
        exit_code = 0
    finally:
        with never_fatal("Closing wandb"):
            run.finish(exit_code)

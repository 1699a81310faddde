"""Where a step's metrics go."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from vla_rl.config.schema import Config, LogSettings
from vla_rl.errors import InputError, require_extra
from vla_rl.tracking import console
from vla_rl.tracking.run_folder import RunFolder

Logger = Callable[[dict[str, Any]], None]


def check_backends(settings: LogSettings) -> None:
    if "wandb" in settings.backends:
        require_extra("wandb", "wandb")


@contextlib.contextmanager
def open_loggers(config: Config, folder: RunFolder) -> Iterator[Logger]:
    with contextlib.ExitStack() as stack:
        loggers: list[Logger] = [folder.append_metrics, console.log_metrics]
        if "wandb" in config.log.backends:
            loggers.append(stack.enter_context(_wandb(config, folder)))

        def log(metrics: dict[str, Any]) -> None:
            for logger in loggers:
                logger(metrics)

        yield log


@contextlib.contextmanager
def _wandb(config: Config, folder: RunFolder) -> Iterator[Logger]:
    import wandb

    try:
        run = wandb.init(
            project=config.log.project,
            name=config.log.name or folder.path.name,
            dir=folder.path,
            config=config.model_dump(mode="json"),
            settings=wandb.Settings(console="off"),  # capturing it would hide the terminal from the progress bars
        )
    except wandb.Error as error:
        raise InputError(f"wandb did not start: {error}\nRun `wandb login`, or set WANDB_MODE=offline.") from None
    try:
        yield lambda metrics: run.log(metrics, step=metrics["step"], commit=True)
    except BaseException:
        run.finish(exit_code=1)
        raise
    run.finish()

"""Where a step's metrics and videos go."""

import contextlib
import os
import re
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from vla_rl.config.schema import Config, LogSettings
from vla_rl.errors import require_extra
from vla_rl.runs.folder import RunFolder
from vla_rl.runs.videos import VideoFile, videos_to_log
from vla_rl.utils import console
from vla_rl.utils.failures import without_secrets
from vla_rl.utils.importing import hidden
from vla_rl.utils.network import answers
from vla_rl.utils.video import as_gif

_FINISH_SECONDS = 30  # without a network, a client would delay the exit and its report for ever
Logger = Callable[[dict[str, Any]], None]
_Backend = Callable[[dict[str, Any], dict[str, list[VideoFile]]], None]  # it takes the step's videos too, by key


def check_backends(settings: LogSettings) -> None:
    for backend in settings.backends:
        require_extra("tensorboardX" if backend == "tensorboard" else backend, backend)


@contextlib.contextmanager
def open_loggers(config: Config, folder: RunFolder, run_id: str) -> Iterator[Logger]:
    def to_file(metrics: dict[str, Any]) -> None:
        folder.metrics.keep(lambda row: row["step"] < metrics["step"])  # a resumed run may log its step again
        folder.metrics.append(metrics)

    with contextlib.ExitStack() as stack:
        loggers: dict[str, Logger] = {"metrics.jsonl": to_file, "the console": _to_console}
        backends: dict[str, _Backend] = {}
        for name, start in {"wandb": _wandb, "tensorboard": _tensorboard, "swanlab": _swanlab}.items():
            if name in config.log.backends:
                with never_fatal(f"Starting {name}"):
                    backends[name] = stack.enter_context(start(config, folder, run_id))

        def log(metrics: dict[str, Any]) -> None:
            for name, logger in loggers.items():
                with never_fatal(f"Logging step {metrics['step']} to {name}"):
                    logger(metrics)
            for name, backend in backends.items():
                with never_fatal(f"Logging step {metrics['step']} to {name}"):
                    backend(metrics, videos_to_log(folder.videos(metrics["step"])))

        yield log


def _to_console(metrics: dict[str, Any]) -> None:
    validation = "held-out validation" if metrics.get("eval/held_out") else "validation"
    shifts = dict.fromkeys(key.split("/")[2] for key in metrics if key.startswith("eval/shifted/"))
    parts = [
        ("sft/loss", "loss {sft/loss:.3f}"),
        ("sft/held_out_loss", "held out {sft/held_out_loss:.3f}"),
        ("collect/episodes", "{collect/successes} of {collect/episodes} episodes succeeded"),
        ("rollout/success_rate", "sampled success {rollout/success_rate:6.1%}"),
        ("curriculum/success_rate", "curriculum at {curriculum/position:.2f}: {curriculum/success_rate:6.1%}"),
        ("groups/kept", "groups {groups/kept} kept, {groups/dropped} dropped"),
        ("groups/kept", "simulator {time/simulator:.1f}s, inference {time/inference:.1f}s, update {time/update:.1f}s"),
        ("eval/success_rate", validation + " {eval/success_rate:.1%}"),
        *((f"eval/shifted/{kind}/success_rate", f"{kind} {{eval/shifted/{kind}/success_rate:.1%}}") for kind in shifts),
        ("test/success_rate", "test {test/success_rate:.1%}"),
        ("eval/train_success_rate", "training scenes {eval/train_success_rate:.1%}"),
    ]
    line = [f"step {metrics['step']:>3}", *(text.format_map(metrics) for key, text in parts if key in metrics)]
    console.say(" | ".join(line))


@contextlib.contextmanager
def never_fatal(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever a client raises
        console.warn(without_secrets(f"{doing} failed, which does not stop the run: {error!r}"))


@contextlib.contextmanager
def _wandb(config: Config, folder: RunFolder, run_id: str) -> Iterator[_Backend]:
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

    def log(metrics: dict[str, Any], videos: dict[str, list[VideoFile]]) -> None:
        media = _media(videos, lambda video: wandb.Video(str(video.file), video.caption, format="mp4"))
        run.log(metrics | media, step=max(run.step, metrics["step"]), commit=True)

    server = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
    if config.log.offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled"):
        run = start("offline" if config.log.offline else None)
    else:
        run = _start_online("wandb", start, _unreachable(server), wandb.Error, folder, "offline-run-*")
    exit_code = 1
    try:
        # wandb drops a row whose step is behind its own, as after a resume from an older checkpoint. So its own step
        # only grows, and the charts use ours.
        run.define_metric("*", step_metric="step")
        yield log
        exit_code = 0
    finally:
        with never_fatal("Closing wandb"):
            run.finish(exit_code)


@contextlib.contextmanager
def _tensorboard(config: Config, folder: RunFolder, run_id: str) -> Iterator[_Backend]:
    # SummaryWriter's thread dies on a full disk, and its queue then blocks the run for ever.
    with hidden("torch"):  # tensorboardX would import it, and the driver must not
        from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary

    place = folder.path.absolute() / "tensorboard"
    place.mkdir(exist_ok=True)
    writer = EventsWriter(str(place / "events"), f".{time.time_ns()}")  # its own name repeats within a second
    last_step = None

    def animation(video: VideoFile) -> Any:
        """TensorBoard plays no video, but it shows a GIF among its images."""
        gif, width, height = as_gif(video.file)
        return Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=gif)

    def log(metrics: dict[str, Any], videos: dict[str, list[VideoFile]]) -> None:
        nonlocal last_step
        when = {"step": metrics["step"], "wall_time": time.time()}
        if last_step is None or metrics["step"] <= last_step:  # TensorBoard then drops the steps that were lost
            writer.write_event(Event(**when, session_log=SessionLog(status=SessionLog.START)))
        last_step = metrics["step"]
        values = [Summary.Value(tag=key, simple_value=value) for key, value in _scalars(metrics).items()]
        for key, images in _media(videos, lambda video: (video.caption, animation(video))).items():
            values += [Summary.Value(tag=f"{key}/{caption}", image=image) for caption, image in images]
        writer.write_event(Event(**when, summary=Summary(value=values)))
        writer.flush()

    try:
        yield log
    finally:
        with never_fatal("Closing tensorboard"):
            writer.close()


@contextlib.contextmanager
def _swanlab(config: Config, folder: RunFolder, run_id: str) -> Iterator[_Backend]:
    import swanlab

    def start(mode: Literal["offline"] | None) -> Any:
        # Capturing the console would hide the terminal from the progress bars, and listing packages runs pip.
        options: dict[str, Any] = {"terminal": {"proxy_type": "none"}, "probe": {"requirements": False}}
        if config.log.offline:
            options["integration"] = {"webhook": {"url": ""}}
        # On the main thread it would take over SIGINT, and close its run while ours is still saving.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(
                swanlab.init,
                project=re.sub(r"[^\w+.-]", "-", config.log.project, flags=re.ASCII)[:100],  # all that it accepts
                name=config.log.name or folder.path.name,
                log_dir=str(folder.path / "swanlab"),
                config=config.model_dump(mode="json"),
                mode=mode,
                id=run_id,
                resume="allow",
                settings=swanlab.Settings(interactive=False, **options),
            ).result()

    def log(metrics: dict[str, Any], videos: dict[str, list[VideoFile]]) -> None:
        media = _media(videos, lambda video: swanlab.Video(str(video.file), video.caption))
        run.log(_scalars(metrics) | media, step=metrics["step"])

    def finish() -> None:
        with never_fatal("Closing swanlab"):
            run.finish(state, None if state == "success" else "The job did not finish.")

    found = swanlab.Settings()  # from its own variables and files
    if config.log.offline or found.mode != "online":
        run = start("offline" if config.log.offline else None)
    else:
        obstacle = _unreachable(found.api_host) if found.api_key else "it has no key: run `swanlab login`"
        run = _start_online("SwanLab", start, obstacle, Exception, folder, "run-*")  # its errors have no common base
    state = "crashed"
    try:
        yield log
        state = "success"
    finally:
        closing = threading.Thread(target=finish, daemon=True)  # it has no time limit of its own
        closing.start()
        closing.join(_FINISH_SECONDS)
        if closing.is_alive():
            upload = f"swanlab sync {shlex.quote(str(run.dir))}"
            console.warn(f"SwanLab has not sent everything. Upload the rest with: {upload}")


def _start_online(
    name: str, start: Callable[..., Any], obstacle: str | None, errors: type[Exception], folder: RunFolder, pattern: str
) -> Any:
    """Falls back to an offline run, and says how to upload it later."""
    if obstacle is None:
        try:
            return start(None)
        except errors as error:
            obstacle = str(error)
    upload = f"{name.lower()} sync {shlex.quote(str(folder.path / name.lower()))}/{pattern}"
    console.warn(without_secrets(f"{name} is offline ({obstacle}). Upload later with: {upload}"))
    return start("offline")


def _unreachable(server: str) -> str | None:
    return None if answers(server) else f"{server} does not answer"


def _media(videos: dict[str, list[VideoFile]], convert: Callable[[VideoFile], Any]) -> dict[str, Any]:
    """A video that cannot be read must not cost the step its metrics."""
    with never_fatal("Preparing the videos"):
        return {key: list(map(convert, chosen)) for key, chosen in videos.items()}
    return {}


def _scalars(metrics: dict[str, Any]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if key != "step" and isinstance(value, int | float)}

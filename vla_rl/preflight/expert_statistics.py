"""Normalisation statistics for a new model that learns from the suite's scripted expert.

The job records its demonstrations only after the model is built, so a sample of them is recorded beforehand.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.recipe import config_from, dotted
from vla_rl.config.schema import Config, SftSettings
from vla_rl.demonstrations.recordings import RecordedEpisodes, read_recording
from vla_rl.demonstrations.statistics import DEADLINE, compute_statistics
from vla_rl.env_actor.actor import EnvActor
from vla_rl.episode import EpisodeSpec
from vla_rl.errors import InputError
from vla_rl.platforms import RobotPlatform
from vla_rl.suite import open_suite
from vla_rl.utils.checks import Check, Finding
from vla_rl.utils.failures import SimulatorFault

_ACTIONS = 2000  # in the sample, shared between the tasks. Each task gives at least one whole episode


def with_expert_statistics(new: Checkpoint, config: Config) -> Checkpoint:
    """The simulator runs in a process of its own, as it does in the job."""
    settings = dotted(config) | {"output_dir": None}  # the run's folder has not been made yet
    environment, fix = open_suite(config.env).actor_environment(), "`vla-rl check` tests the suite and its expert."
    with tempfile.TemporaryDirectory() as folder:
        arguments = settings, new.platform.model_dump(), folder
        check = Check("expert", f"{__name__}:measure", fix, arguments, environment, DEADLINE, python=config.env.python)
        if (finding := check.run()).status != "ok":
            raise InputError(str(finding))
    return type(new)(new.folder, new.settings, new.platform, json.loads(finding.detail))


def measure(settings: dict[str, Any], robot: dict[str, Any], folder: str) -> Finding:
    config, platform = config_from(settings), RobotPlatform(**robot)
    one_camera = platform.model_copy(update={"cameras": platform.cameras[:1]})  # the frames are not used
    with contextlib.closing(EnvActor(settings, one_camera, platform.preprocessor)) as actor:
        files = list(_record_sample(actor, config, Path(folder)))
    if not files:
        raise InputError(f"The expert of {config.env.suite} could not run any of its scenes.")
    whole = SftSettings(held_out=0, pad_chunks=True)
    return Finding("ok", json.dumps(compute_statistics(RecordedEpisodes("", [], files), whole, platform).statistics))


def _record_sample(actor: EnvActor, config: Config, folder: Path) -> Iterator[Path]:
    """Scenes that cannot be run, and episodes with a simulator fault, are left out."""
    tasks, actions = open_suite(config.env).select_tasks(config.train.tasks), 0
    for number, task in enumerate(tasks, 1):
        for trial in range(max(config.sft.episodes // len(tasks), 1)):
            file = folder / f"{task}_{trial}"
            try:
                actor.serve({0: EpisodeSpec(0, "train", task, trial, (task, trial), recording=file, by_expert=True)})
            except SimulatorFault:
                actor.close()  # the next episode gets a new env
            if file.exists():
                yield file
                actions += len(read_recording(file).actions)
                if actions >= _ACTIONS * number / len(tasks):
                    break

"""What the commands that take a recipe share."""

from argparse import ArgumentParser, Namespace

from vla_rl import simplevla
from vla_rl.config.recipe import checked_config, load_config, parse_overrides, to_yaml
from vla_rl.config.schema import Config
from vla_rl.jobs import JobKind
from vla_rl.machine.hardware import Hardware
from vla_rl.preflight import plan
from vla_rl.preflight.continuing import as_continued
from vla_rl.utils import console


def add_dry_run(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print the config, check it, and start nothing")


def read_config(arguments: Namespace) -> Config:
    """SimpleVLA-RL's overrides can replace the recipe, and may turn `train` into `eval --val-only`."""
    words = [arguments.recipe, *arguments.overrides]
    if "=" not in arguments.recipe or not any(map(simplevla.is_theirs, words)):
        return load_config(arguments.recipe, arguments.overrides)
    job = arguments.job if arguments.command == "plan" else arguments.command
    translation = simplevla.translate(_parse_line(words), training=job in ("train", "doctor"))
    for note in translation.notes:
        console.warn(note)
    if translation.val_only:
        arguments.command, arguments.job, arguments.val_only = "eval", "eval", True
    return checked_config(translation.values)


def _parse_line(words: list[str]) -> dict[str, str | None]:
    """An empty value of SimpleVLA-RL's is kept, since it is an error only if its key has an effect."""
    values: dict[str, str | None] = {}
    for word in words:
        key, equals, text = word.partition("=")
        values |= {key: ""} if equals and not text and simplevla.is_theirs(key) else parse_overrides([word])
    return values


def dry_run(config: Config, kind: JobKind) -> None:
    if config.ray.address:
        console.warn(f"The cluster at ray.address={config.ray.address} was not asked; this machine stands in for it.")
    print(to_yaml(plan.dry_run(as_continued(config, kind), kind, Hardware.of_this_machine(), console.warn)), end="")

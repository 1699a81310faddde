"""What the commands that take a recipe share."""

from argparse import Namespace

from vla_rl import simplevla
from vla_rl.config.recipe import checked_config, load_config, parse_overrides
from vla_rl.config.schema import Config
from vla_rl.utils import console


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

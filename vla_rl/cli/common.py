"""What the commands that take a recipe share."""

from argparse import ArgumentParser, Namespace

from vla_rl import simplevla
from vla_rl.config.recipe import config_from, load_config, parse_overrides, to_yaml
from vla_rl.config.schema import Config
from vla_rl.runtime.hardware import Hardware
from vla_rl.runtime.memory import Purpose
from vla_rl.runtime.preflight import plan_job
from vla_rl.tracking import console


def add_dry_run(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print the config, check it, and start nothing")


def read_config(arguments: Namespace) -> Config:
    """SimpleVLA-RL's overrides stand in place of a recipe, and may turn `train` into `eval --val-only`."""
    words = [arguments.recipe, *arguments.overrides]
    if "=" not in arguments.recipe or not any(map(simplevla.is_theirs, words)):
        return load_config(arguments.recipe, arguments.overrides)
    translation = simplevla.translate(parse_overrides(words), training=arguments.command in ("train", "doctor", "plan"))
    for note in translation.notes:
        console.warn(note)
    if translation.val_only:
        arguments.command, arguments.val_only = "eval", True
    return config_from(translation.values)


def dry_run(config: Config, purpose: Purpose) -> None:
    if config.ray.address:
        console.warn(f"The cluster at ray.address={config.ray.address} was not asked; this machine stands in for it.")
    plan = plan_job(config, purpose, Hardware.of_this_machine(), warn=console.warn)
    for notice in plan.notices:
        console.warn(notice)
    print(to_yaml(plan.config), end="")

"""Summarise demonstrations as `vla-rl sft` would read them, and save a contact sheet of sample frames."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vla_rl.config.demos import DemoSettings
from vla_rl.config.recipe import parse_overrides
from vla_rl.config.validation import Settings, expand_home, keys, validate
from vla_rl.demonstrations.conventions import Converted
from vla_rl.demonstrations.formats import open_source
from vla_rl.demonstrations.summary import Summary
from vla_rl.errors import InputError
from vla_rl.platforms import default_platform, find_platform
from vla_rl.utils import console, disk


class _Keys(Settings):
    demos: DemoSettings


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a LeRobot or RLDS folder, or HDF5 of LIBERO, RoboTwin or ALOHA")
    names = ", ".join(key for key, _ in keys(_Keys) if key != "demos.path")
    parser.add_argument("overrides", metavar="demos.key=value", nargs="*", default=[], help=f"as for sft: {names}")
    parser.add_argument(
        "--platform", help="the robot: a name, a YAML file or file.py:name; default: $ROBOT_PLATFORM, or the format's"
    )
    parser.add_argument("--sheet", metavar="FILE", help="the contact sheet's PNG file; default: NAME-sheet.png")


def run(arguments: Namespace) -> None:
    overrides = parse_overrides(arguments.overrides)
    if "demos.path" in overrides:
        raise InputError("PATH replaces demos.path here. Remove the key.")
    settings = validate(_Keys, overrides | {"demos.path": arguments.path}, "docs/sft.md").demos
    platform = find_platform(arguments.platform) if arguments.platform else default_platform()
    source = open_source(settings)
    sheet = _sheet_file(arguments.sheet or f"./{source.name}-sheet.png", settings)
    data = Converted(source, settings, platform and platform.of_data)
    summary = Summary(data)
    console.say("\n".join(summary.lines()))
    image = summary.sheet()
    try:
        sheet.parent.mkdir(parents=True, exist_ok=True)
        image.save(sheet, "PNG", compress_level=1)
    except OSError as error:
        raise InputError(f"Cannot write {sheet}: {disk.reason(error)}. Name another file with --sheet.") from None
    console.say(f"\nContact sheet: {sheet}")
    if data.questions:
        console.say("\nLook at it, and answer these questions before training:")
        console.say("\n".join(f"- {question}" for question in data.questions))


def _sheet_file(name: str, settings: DemoSettings) -> Path:
    file = expand_home(name).resolve()
    if file.suffix.lower() != ".png":
        raise InputError(f"The contact sheet is a PNG file, and {name} does not end in .png. Name one that does.")
    if settings.path in file.parents:
        raise InputError(f"The contact sheet {file} would be inside the data set. Name another file with --sheet.")
    return file

"""The `vla-rl` command. It exits with 2 on bad input, and with 1 when a job fails after it has started."""

import argparse
import io
import sys
from collections.abc import Sequence

from vla_rl import __version__
from vla_rl.cli import check, doctor, download, evaluate, export, listing, plan, seeds, sft, train
from vla_rl.config import reference
from vla_rl.errors import InputError, RunError, Stopped

_COMMANDS = {
    "train": train,
    "eval": evaluate,
    "sft": sft,
    "plan": plan,
    "export": export,
    "list": listing,
    "check": check,
    "doctor": doctor,
    "download": download,
    "seeds": seeds,
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # batch jobs often run in an ASCII locale
    parser = _parser()
    # argparse stops collecting words at the first flag, and leaves the rest over.
    arguments, rest = parser.parse_known_args(argv)
    if flags := [word for word in rest if word.startswith("-")]:
        parser.error(f"unknown option {flags[0]}. Settings are written key=value, without dashes.")
    arguments.overrides = [*arguments.overrides, *rest]
    try:
        _COMMANDS[arguments.command].run(arguments)
    except (InputError, RunError) as error:
        print(f"vla-rl: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except Stopped as stopped:
        print(f"vla-rl: {stopped}", file=sys.stderr)
        return 128 + stopped.signal
    except KeyboardInterrupt:
        print("vla-rl: interrupted", file=sys.stderr)
        return 130
    return 0


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        """The keys are gathered only now, since that imports every installed suite."""
        return f"{super().format_help()}\n{reference.help_text()}\n"


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="vla-rl", description="Reinforcement learning in simulation for VLA policies.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        if hasattr(module, "add_arguments"):  # it takes no recipe
            module.add_arguments(command)
            continue
        command.add_argument(
            "recipe",
            metavar="RECIPE",
            nargs="?" if module in (listing, doctor) else None,
            help="a name such as tabletop or libero_spatial (see `vla-rl list`), a YAML file, or file.py:Suite",
        )
        command.add_argument(
            "overrides", metavar="key=value", nargs="*", default=[], help="replaces the recipe's value"
        )
        if hasattr(module, "add_options"):
            module.add_options(command)
    return parser

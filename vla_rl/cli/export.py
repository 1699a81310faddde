"""Write a checkpoint as a self-contained folder that the model's original code loads."""

from argparse import ArgumentParser, Namespace

from vla_rl.checkpoints.export import check_destination, export
from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.config.model import read_model_settings
from vla_rl.config.recipe import parse_overrides
from vla_rl.config.validation import expand_home
from vla_rl.utils import console


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run folder (its latest checkpoint), a checkpoint or a Hub id")
    parser.add_argument("destination", metavar="DEST", help="a new or empty folder")
    parser.add_argument(
        "overrides",
        metavar="model.key=value",
        nargs="*",
        default=[],
        help="such as model.preset=oft, for a checkpoint that vla-rl did not save",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--precision", choices=["float32", "bf16"], help="type of the weights; default: as stored, float32 after LoRA"
    )
    form.add_argument("--adapter", action="store_true", help="write a LoRA run's adapter alone, and do not merge it")


def run(arguments: Namespace) -> None:
    destination = expand_home(arguments.destination).resolve()
    check_destination(destination)
    settings = read_model_settings(parse_overrides(arguments.overrides) | {"model.path": arguments.source})
    checkpoint = open_checkpoint(settings)
    console.say(checkpoint.describe())
    checkpoint.fetch_weights()
    export(checkpoint, destination, arguments.precision, arguments.adapter)
    console.say(f"Exported {destination}")

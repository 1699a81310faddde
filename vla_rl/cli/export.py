"""Write a checkpoint as a self-contained folder that the model's original code loads, with a model card."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vla_rl.checkpoints.export import check_destination, export
from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.cli.push import add_hub_options
from vla_rl.config.model import read_model_settings
from vla_rl.config.recipe import parse_overrides
from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError
from vla_rl.publishing.card import Card
from vla_rl.publishing.hub import Repository
from vla_rl.publishing.scores import evaluations_of, read_evaluations
from vla_rl.reports.exposure import record_for_export
from vla_rl.utils import console

_NO_SCORE = (
    "The model card has no score, since no evaluation of exactly these weights is known. To add one, evaluate the "
    "export, and export again with --results EVAL."
)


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
    parser.add_argument(
        "--results",
        metavar="EVAL",
        action="append",
        default=[],
        help="an evaluation of these weights for the card, besides the run's own; may be repeated",
    )
    parser.add_argument("--push", metavar="OWNER/NAME", help="then upload it to the Hugging Face Hub")
    add_hub_options(parser)


def run(arguments: Namespace) -> None:
    destination = expand_home(arguments.destination).resolve()
    check_destination(destination)
    repository = Repository(arguments.push, arguments.public, arguments.replace)
    if arguments.push is not None:
        repository.check()
    elif arguments.public or arguments.replace:
        raise InputError("--public and --replace are for a repository on the Hub. Add --push OWNER/NAME.")
    settings = read_model_settings(parse_overrides(arguments.overrides) | {"model.path": arguments.source})
    checkpoint = open_checkpoint(settings)
    console.say(checkpoint.describe())
    named = read_evaluations(list(map(expand_home, arguments.results)), checkpoint)
    checkpoint.fetch_weights()
    is_rounded = arguments.precision == "bf16"

    def card_of(exported: Path) -> str:
        if not (evaluations := evaluations_of(checkpoint, exported, is_rounded, named)):
            console.say(_NO_SCORE)
        return Card(destination.name, checkpoint, evaluations, arguments.adapter, is_rounded).text()

    trained_with = record_for_export(checkpoint.folder, checkpoint.trained_with())
    export(checkpoint, destination, arguments.precision, arguments.adapter, trained_with, card_of)
    console.say(f"Exported {destination}")
    if arguments.push:
        repository.push(destination)

"""Estimate a job's memory, time and disk, and name the settings that make it fit. Loads no weights."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from vla_rl.cli.common import read_config
from vla_rl.errors import InputError
from vla_rl.preflight.estimates import Target, show_estimates


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--gpus", type=int, metavar="N", help="total GPUs, or 0 for the CPU; default: this machine's")
    parser.add_argument("--gpu-memory", type=float, metavar="GB", help="per GPU; default: what is free here")
    parser.add_argument(
        "--gpus-per-host", type=int, metavar="N", default=Target.gpus_per_host, help="default: %(default)s"
    )
    parser.add_argument("--host-memory", type=float, metavar="GB", help="per host; default: it is not checked")
    parser.add_argument("--tflops", type=float, help="sustained per GPU; default: a guess from its memory")
    parser.add_argument("--job", choices=["train", "eval", "sft"], help="default: train, or sft with no simulator")


def run(arguments: Namespace) -> None:
    options = {field.name: getattr(arguments, field.name) for field in fields(Target)}
    for name, value in options.items():
        if value is not None and not 0 < value < 1e6 and (name, value) != ("gpus", 0):
            raise InputError(f"--{name.replace('_', '-')} {value} is out of range. Give a number from 1 to 999999.")
    config = read_config(arguments)  # this may change the job
    show_estimates(config, arguments.job, Target(**options))

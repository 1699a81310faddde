"""Test suites (on eval.tasks, or else the first three tasks of each) or a policy against the contract."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.common import read_config
from vla_rl.doctor.contracts import check_policy, check_suite
from vla_rl.preflight.choosing import config_for_sft


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--policy", action="store_true", help="test the model of model.kind or model.path instead")


def run(arguments: Namespace) -> None:
    check = check_policy if arguments.policy else check_suite
    check(config_for_sft(read_config(arguments)))

"""Fetch a recipe's checkpoint and assets, so that it can run with no network."""

from argparse import Namespace

from vla_rl.cli.common import read_config
from vla_rl.errors import NotDownloaded
from vla_rl.preflight.choosing import config_for_sft, open_policy_before_sft
from vla_rl.suite import open_suite
from vla_rl.utils import console


def run(arguments: Namespace) -> None:
    config = config_for_sft(read_config(arguments))
    try:
        suite = open_suite(config.env)
    except NotDownloaded as absent:
        absent.download()
        suite = open_suite(config.env)
    if assets := suite.download(config):
        console.say(f"Assets: {assets}")
    if assets and not (config.model.path or config.model.kind or suite.default_checkpoint):
        return  # the recipe names no checkpoint
    checkpoint = open_policy_before_sft(config, suite)
    checkpoint.fetch_weights()
    console.say(f"Checkpoint: {checkpoint.folder}")

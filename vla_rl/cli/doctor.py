"""Check this machine, and name the fix for each failure. With RECIPE, check what training it needs."""

import json
from argparse import ArgumentParser, Namespace

from vla_rl.cli.common import read_config
from vla_rl.doctor import report
from vla_rl.doctor.checkup import choose_checks
from vla_rl.errors import RunError
from vla_rl.utils import console


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON, for a bug report")


def run(arguments: Namespace) -> None:
    if arguments.recipe is None and arguments.overrides:  # argparse leaves over the words after a flag
        arguments.recipe, *arguments.overrides = arguments.overrides
    config = read_config(arguments) if arguments.recipe else None
    say = (lambda _: None) if arguments.json else console.say
    say(report.heading())
    findings = {}
    for check in choose_checks(config):
        findings[check.name] = check.run()
        say(report.as_text(check.name, findings[check.name]))
    if arguments.json:
        console.say(json.dumps(report.as_json(findings, config.env.suite if config else None), indent=1))
    if failed := [name for name, finding in findings.items() if finding.status == "failed"]:
        raise RunError(f"{len(failed)} of {len(findings)} checks failed: {', '.join(failed)}.")
    say("\nNo check failed.")

"""Estimate a job's memory on each GPU and host, and name the settings that make it fit. Loads no weights."""

import functools
from argparse import ArgumentParser, Namespace

from vla_rl.cli.common import read_config
from vla_rl.config.recipe import changed
from vla_rl.config.schema import Config
from vla_rl.errors import InputError, RunError
from vla_rl.limits import GIB
from vla_rl.runtime.choosing import open_policy_before_sft, open_policy_for
from vla_rl.runtime.fitting import fit_envs, settings_that_fit, spell
from vla_rl.runtime.gpus import read_cards
from vla_rl.runtime.hardware import Hardware
from vla_rl.runtime.memory import estimate, tensors_of
from vla_rl.runtime.preflight import check_levers, machine_settings
from vla_rl.runtime.tensors import Parts, total
from vla_rl.suite import open_suite
from vla_rl.tracking import console

_GPUS_A_HOST = _CORES_A_GPU = 8


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--gpus", type=int, metavar="N", help="over all hosts, or 0; default: this machine's")
    parser.add_argument("--gpu-memory", type=float, metavar="GB", help="of a card, as it is sold; default: free here")
    parser.add_argument("--gpus-per-host", type=int, metavar="N", default=_GPUS_A_HOST, help="at most; default: 8")
    parser.add_argument("--host-memory", type=float, metavar="GB", help="of a host; default: it is not checked")
    parser.add_argument("--job", choices=["train", "eval", "sft"], default="train", help="default: train")


def run(arguments: Namespace) -> None:
    _check_options(arguments)
    config, purpose, hardware = read_config(arguments), arguments.job, Hardware.of_this_machine()
    if (gpus := arguments.gpus) is not None:
        hardware = Hardware(_CORES_A_GPU * (gpus or config.ranks or 1), gpus)
        config = changed(config, ({"device": "cuda", "ranks": gpus} if gpus else {"device": "cpu"}))
    suite = open_suite(config.env)
    checkpoint = (open_policy_before_sft if purpose == "sft" else open_policy_for)(config, suite)
    model = {f"model.{key}": value for key, value in checkpoint.settings}
    job = changed(config, machine_settings(config, hardware, suite) | model)
    check_levers(job, purpose)
    assert job.ranks
    if job.device == "cpu" and arguments.gpu_memory:
        raise InputError("--gpu-memory is given, but the job would run on the CPU. Add --gpus N.")
    here = min((card.free for card in read_cards(job.ranks)), default=None) if gpus is None else None
    card = arguments.gpu_memory * GIB if arguments.gpu_memory else here
    host = arguments.host_memory and arguments.host_memory * GIB
    ranks_a_host = min(job.ranks, arguments.gpus_per_host)
    estimated = functools.partial(estimate, purpose=purpose, suite=suite, checkpoint=checkpoint, ranks=ranks_a_host)

    def fits(config: Config) -> bool:
        needs = estimated(config)
        return not (card and needs.gpu_peak > card) and not (host and needs.host_peak > host)

    asked = job
    if config.rollout.envs_per_rank is None and fits(fewer := fit_envs(job, fits)):
        job = fewer  # as the job itself would
    needs, tensors = estimated(job), tensors_of(job, purpose, checkpoint)
    console.say(checkpoint.describe())
    trained = "" if purpose == "eval" else f", of which {tensors.trained:,} are trained"
    console.say(
        f"  {tensors.parameters:,} parameters{trained}\nJob: {purpose} ranks={job.ranks} device={job.device} "
        f"precision={job.precision} rollout.envs_per_rank={job.rollout.envs_per_rank} "
        f"train.micro_batch_chunks={job.train.micro_batch_chunks or 'auto (counted as 1)'}"
    )
    if checkpoint.sizes(4) is None:
        console.warn("This model does not give its sizes, so its activations and any adapter are left out.")
    if needs.gpu:
        console.say(_table("GiB on each GPU", needs.gpu))
    console.say(_table(f"GiB on a host with {ranks_a_host} of the ranks", needs.host))
    if needs.spilled:
        console.say(f"Up to {needs.spilled / GIB:.1f} GiB more of episodes go to that host's $TMPDIR.")

    limits = [("each GPU", needs.gpu_peak, card), ("a host", needs.host_peak, host)]
    verdict = ", and ".join(
        f"{need / GIB:.1f} of {has / GIB:.1f} GiB on {at}" for at, need, has in limits if need and has
    )
    if fits(job):
        return console.say(f"\nIt fits: {verdict}." if verdict else "\nGive --gpu-memory or --host-memory to check it.")
    changes = settings_that_fit(asked, purpose, fits)
    cure = f"It fits with: {spell(changes)}" if changes else "No setting makes it fit: it needs more or larger devices."
    raise RunError(f"It does not fit: {verdict}.\n{cure}")


def _check_options(arguments: Namespace) -> None:
    for name in ("gpus", "gpu_memory", "gpus_per_host", "host_memory"):
        value = getattr(arguments, name)
        if value is not None and not 0 < value < 1e6 and (name, value) != ("gpus", 0):
            raise InputError(f"--{name.replace('_', '-')} {value} is out of range. Give a number from 1 to 999999.")


def _table(title: str, phases: dict[str, Parts]) -> str:
    names = dict.fromkeys(name for parts in phases.values() for name, size in parts.items() if size)
    in_order = sorted(names, key=lambda name: -max(parts.get(name, 0) for parts in phases.values()))
    rows = {f"  {name}": [parts.get(name, 0) for parts in phases.values()] for name in in_order}
    rows["  total"] = [total(parts) for parts in phases.values()]
    lines = [f"\n{title:<36}" + "".join(f"{phase:>9}" for phase in phases)]
    for name, sizes in rows.items():
        lines.append(f"{name:<36}" + "".join(f"{size / GIB:9.2f}" if size else f"{'-':>9}" for size in sizes))
    return "\n".join(lines)

"""Which checks the doctor runs."""

import contextlib
from dataclasses import replace

from vla_rl.config import plugins
from vla_rl.config.recipe import dotted
from vla_rl.config.schema import Config
from vla_rl.demonstrations.statistics import DEADLINE
from vla_rl.doctor.recipe import kind_of, plan_here
from vla_rl.errors import InputError
from vla_rl.preflight import resources
from vla_rl.preflight.choosing import config_for_sft
from vla_rl.preflight.memory import actors_per_rank
from vla_rl.suite import open_suite, suite_type
from vla_rl.utils.checks import Check

_RUNTIME, _RECIPE = "vla_rl.doctor.runtime", "vla_rl.doctor.recipe"
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_BUG = "If the cause is unclear, report it with the output of `vla-rl doctor --json`."
_RAY = "Fix any failure above first. If TMPDIR is on a network disk, set TMPDIR=/tmp. Else reinstall: pip install ray."
_GPUS = "To use one, install NVIDIA's driver; in Docker, pass --gpus all; under SLURM, ask for --gpus."
_TORCH = "To install the build of torch for this driver, run `python -m vla_rl.machine.torch_build auto`."
_GLOO = "Check that the loopback interface `lo` is up, and that TMPDIR is on a local disk."
_NCCL = "Enlarge /dev/shm, or try NCCL_P2P_DISABLE=1. NCCL_DEBUG=INFO prints details."


def choose_checks(config: Config | None) -> list[Check]:
    """With a recipe, what it needs. Without one, all that is installed."""
    config = config and config_for_sft(config)
    settings = dotted(config) if config else None
    device = config.device if config else "auto"
    checks = [Check("cores", f"{_RECIPE}:count_cores", _BUG)]
    checks += [Check(name, f"{_RECIPE}:check_resource", _BUG, (name, settings)) for name in resources.CHECKS]
    checks += [
        Check("ray", f"{_RUNTIME}:start_ray", _RAY),
        Check("torch", f"{_RUNTIME}:compute", _TORCH, (device != "cpu",)),
        Check("gloo", f"{_RUNTIME}:reduce_over_ranks", _GLOO, ("gloo",), _LOOPBACK),
    ]
    if device != "cpu":
        checks += [
            Check("gpus", f"{_RUNTIME}:list_gpus", _GPUS, required=device == "cuda"),
            Check("nccl", f"{_RUNTIME}:reduce_over_ranks", _NCCL, ("nccl",), _LOOPBACK, required=False),
        ]
    checks += _of_recipe(config) if config else _of_installed_suites()
    return [_beside_cuda(check) if check.renders and device != "cpu" else check for check in checks]


def _of_recipe(config: Config) -> list[Check]:
    fetch = "`vla-rl download RECIPE` fetches what is on the Hub."

    def check(name: str, fix: str) -> Check:
        return Check(name, f"{_RECIPE}:check_{name}", fix, (dotted(config),), {"HF_HUB_OFFLINE": "1"})

    has_envs = kind_of(config).simulates(config)
    checks = [check("settings", "See docs/settings.md."), *[check("simulator", fetch)] * has_envs]
    checks.append(check("checkpoint", fetch))
    if config.demos.path:
        checks.append(replace(check("demonstrations", "See docs/sft.md."), deadline=DEADLINE))
    if not has_envs:
        return checks
    with contextlib.suppress(InputError):  # the checks above report it
        suite = open_suite(config.env)
        if graphics := suite.graphics_check(config.device, thorough=True):
            checks.append(replace(graphics, python=config.env.python))
            if renderers := suite.renderers_check(config.device, actors_per_rank(plan_here(config)[0]), thorough=True):
                checks.append(replace(renderers, python=config.env.python))
    return checks


def _of_installed_suites() -> list[Check]:
    checks: dict[str, Check] = {}
    for name in plugins.names("suite"):
        try:
            checks |= {check.name: replace(check, required=False) for check in suite_type(name).installation_checks()}
        except Exception:  # a broken plugin; loading it again in a child gives the report
            checks[name] = Check(name, f"{__name__}:load_suite", "Reinstall or remove its package.", (name,))
    return list(checks.values())


def load_suite(name: str) -> None:
    suite_type(name).installation_checks()


def _beside_cuda(check: Check) -> Check:
    return replace(check, function=f"{_RUNTIME}:beside_cuda", arguments=(check.function, *check.arguments))

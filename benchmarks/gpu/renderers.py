"""As many LIBERO renderers at once as a job would start on one GPU. Their frames must be equal."""

from benchmarks.gpu.stage import Context, require
from vla_rl.config.recipe import load_config
from vla_rl.envs.libero.renderers import render_together
from vla_rl.machine.hardware import Hardware
from vla_rl.preflight.memory import actors_per_rank
from vla_rl.preflight.plan import resolve_for
from vla_rl.suite import open_suite
from vla_rl.utils.limits import GIB


def run(context: Context) -> None:
    config = load_config("libero_goal", [f"device={context.options.device}", "ranks=1"])
    suite = open_suite(config.env)
    config = resolve_for(config, Hardware.of_this_machine(), suite, {})
    processes = 2 if context.options.small else max(actors_per_rank(config), 2)
    context.record(processes=processes, planned_gpu_gib_each=suite.actor_gpu_gib)
    finding, renderer, gpu_bytes = render_together(processes, context.options.device)
    context.record(renderer=renderer, gpu_gib_each=gpu_bytes and gpu_bytes / GIB, finding=finding.detail)
    require(finding.status == "ok", str(finding))  # it is only a warning if the CPU renders in the GPU's place

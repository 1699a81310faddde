"""Checks and measures vla-rl on one GPU, in at most 9 minutes. docs/gpu.md describes the stages."""

import argparse
import math
import signal
import sys
from pathlib import Path

from benchmarks.gpu.report import REPORT
from benchmarks.gpu.runner import Stage, run_stages
from benchmarks.gpu.stage import Options
from vla_rl.errors import unknown
from vla_rl.machine.gpus import count_gpus

# The shares are estimates in seconds, which are scaled to the time allowed. The concurrent stages count once.
STAGES = [
    Stage("model-tests", "benchmarks.gpu.model_tests:run", 190, concurrent=True),
    Stage("tabletop", "benchmarks.gpu.tabletop:run", 190, concurrent=True),
    Stage("compile-full", "benchmarks.gpu.speed:compile_full", 190, concurrent=True),
    Stage("compile-lora", "benchmarks.gpu.speed:compile_lora", 190, concurrent=True),
    Stage("renderers", "benchmarks.gpu.renderers:run", 30),
    Stage("speed-full", "benchmarks.gpu.speed:measure_full", 75),
    Stage("speed-lora", "benchmarks.gpu.speed:measure_lora", 95),
    Stage("libero", "benchmarks.gpu.libero:run", 150),
    Stage("speed-flow", "benchmarks.gpu.flow:run", 45),
]
DEFAULT_MINUTES = {"cuda": 9, "cpu": 240}


def main() -> int:
    names = [stage.name for stage in STAGES]
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("stages", metavar="STAGE", nargs="*", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--output", metavar="DIR", type=Path, required=True, help=f"folder for {REPORT} and the logs")
    parser.add_argument("--small", action="store_true", help="use a tiny model, by default on the CPU")
    parser.add_argument("--device", choices=["cuda", "cpu"], help="default: cuda, or cpu with --small")
    parser.add_argument("--no-compile", action="store_true", help="leave out everything that uses torch.compile")
    parser.add_argument("--minutes", type=float, help="for the chosen stages together; default: 9, or 240 on the CPU")
    parser.add_argument("--peak-tflops", type=float, help="of the GPU in dense bf16; default: looked up by its name")
    arguments = parser.parse_intermixed_args()
    device = arguments.device or ("cpu" if arguments.small else "cuda")

    for name in arguments.stages:
        if name not in names:
            parser.error(str(unknown("stage", name, names)))
    for option, value in (("--minutes", arguments.minutes), ("--peak-tflops", arguments.peak_tflops)):
        if value is not None and not 0 < value < math.inf:
            parser.error(f"{option} must be a positive number.")
    if device == "cuda" and not count_gpus():
        parser.error("nvidia-smi shows no GPU. Check CUDA_VISIBLE_DEVICES, or run on the CPU with --small.")
    if (arguments.output / REPORT).exists():
        parser.error(f"{arguments.output} already has a {REPORT}. Choose another --output.")
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"Cannot create {arguments.output}: {error.strerror}.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the temporary checkpoints are deleted
    chosen = [stage for stage in STAGES if stage.name in (arguments.stages or names)]
    options = Options(device, arguments.small, not arguments.no_compile, arguments.peak_tflops)
    seconds = 60 * (arguments.minutes or DEFAULT_MINUTES[device])
    try:
        return 0 if run_stages(chosen, options, arguments.output.resolve(), seconds) else 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())

"""A RoboTwin env actor's memory and time over many randomised episodes, each with one chunk and two frames."""

import argparse
import statistics
import time

import numpy as np
import psutil

from vla_rl.config.recipe import dotted, load_config
from vla_rl.env_actor.actor import EnvActor
from vla_rl.episode import EpisodeSpec
from vla_rl.platforms import ALOHA
from vla_rl.runtime.cluster import private_ray


class MeasuredActor(EnvActor):
    def episode(self, trial: int) -> tuple[float, float]:
        """Seconds, and resident MiB afterwards."""
        began = time.perf_counter()
        [reply] = self.serve({0: EpisodeSpec(trial, "train", 0, trial)})[0].values()
        if not reply.done:
            self.serve({0: reply.observation.proprio + np.linspace(0, 0.1, ALOHA.chunk_length)[:, None]})
        return time.perf_counter() - began, psutil.Process().memory_info().rss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100)
    episodes = parser.parse_args().episodes
    settings = ["env.task_config=demo_randomized", "env.chunk_mode=spline", "env.shader=default", "model.num_images=1"]
    config = load_config("robotwin2_place_container_plate", settings)
    with private_ray(cpus=1, gpus=0):
        import ray

        actor = ray.remote(MeasuredActor).remote(dotted(config), ALOHA, ALOHA.preprocessor)
        seconds, memory = zip(*(ray.get(actor.episode.remote(trial)) for trial in range(episodes)), strict=True)

    first, *later = seconds
    print(f"first episode {first:.1f} s; later ones: median {statistics.median(later):.1f} s, most {max(later):.1f} s")
    fifths = [statistics.median(part) for part in np.array_split(memory[1:], 5)]
    print(f"median MiB in each fifth: {', '.join(f'{m:.0f}' for m in fifths)}; most {max(memory):.0f}")
    if fifths[-1] > 1.1 * max(fifths[:2]):
        raise SystemExit("memory GROWS")
    print("memory is flat")


if __name__ == "__main__":
    main()

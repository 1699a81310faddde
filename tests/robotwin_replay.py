"""Replays golden RoboTwin episodes in a Ray actor, and prints what happened: `python robotwin_replay.py FILE...`."""

import json
import sys
from pathlib import Path

import numpy as np

from vla_rl.runtime.cluster import private_ray

MODES = ("per_action", "spline")


class Replayer:
    def replay(self, golden, mode):
        from vla_rl.envs.robotwin.env import RoboTwinEnv

        with RoboTwinEnv(golden["task"], golden["config"], golden["embodiment"], "default", mode, cameras=()) as env:
            seen, info = env.reset(seed=golden["seed"])
            report = {"placeholders": info["placeholders"], "start": seen["proprio"].tolist(), "steps": 0, "physics": 0}
            step = env.task.scene.step

            def counted():
                report["physics"] += 1
                step()

            env.task.scene.step = counted
            for chunk in np.split(golden["actions"], range(25, len(golden["actions"]), 25)):
                _, _, report["success"], _, info = env.step_chunk(chunk)
                report["steps"] += info["steps"]
                if report["success"]:
                    break
            things = [a for a in env.task.scene.get_all_actors() if a.get_name() not in ("ground", "wall", "table")]
            return report | {"objects": [thing.get_pose().p.tolist() for thing in things]}


if __name__ == "__main__":
    with private_ray(cpus=1, gpus=0):
        import ray

        actor = ray.remote(Replayer).remote()
        goldens = [json.loads(Path(file).read_text()) for file in sys.argv[1:]]
        reports = [ray.get([actor.replay.remote(g, mode) for mode in MODES]) for g in goldens]
    print(json.dumps(reports))

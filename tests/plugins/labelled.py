"""Suites with labels, and shifted copies of tabletop's tasks, as a robustness benchmark has them."""

from vla_rl.envs.tabletop.suite import TabletopSuite


class Copies(TabletopSuite):
    """Three copies of task 0 and one of task 1."""

    tasks = ("near", "far", "dark", "other far")

    def task_labels(self, task):
        return {"shift": "light" if task == 2 else "camera"}

    def original(self, task):
        return "tabletop", task // 3


class Hurried(Copies):
    def horizon(self, task):
        return 9 if task == 3 else self.max_steps


class SameScenes(TabletopSuite):
    def scene(self, split, task, trial):
        return super().scene("validation", task, trial)


class Other(TabletopSuite):
    """Tabletop under another name."""


class Many(TabletopSuite):
    tasks = tuple(f"task number {number}" for number in range(10_030))

    def task_labels(self, task):
        return {"suite": ("Spatial", "Object", "Goal", "Long")[task // 2600], "shift": f"kind {task % 7}"}

"""RoboTwin's published protocols, and how they combine with the files in the user's checkout."""

from typing import Any

from vla_rl.errors import InputError, MachineError

from .checkout import Checkout
from .embodiment import STOCK_ROBOT, TWO_PIPERS, Embodiment, parse_embodiment, spell_embodiment
from .settings import RoboTwinSettings
from .task_config import STOCK_SCENES, TaskConfig
from .tasks import RLINF_TASKS, horizon

# By protocol: the robot that its authors' policies drive, on every task.
ROBOTS_OF_POLICIES = {"simplevla": TWO_PIPERS, "rlinf": TWO_PIPERS, "rlinf_pi": STOCK_ROBOT}
_ROBOTS_OF_DATA = {"aloha_agilex": STOCK_ROBOT, "piper": TWO_PIPERS}


class _FromTaskConfig(list[str]):
    """The robot of RoboTwin's own protocols. It is only a default: a robot in the task config overrides it."""


def published_protocols(task: str) -> dict[str, dict[str, Any]]:
    shared = {"env.shader": "rt", "eval.temperature": None}
    robotwin = shared | {
        "env.task_config": "demo_clean",
        "env.embodiment": _FromTaskConfig(map(str, STOCK_ROBOT)),
        "env.chunk_mode": "per_action",
        "env.instruction_type": "unseen",
        "env.max_steps": horizon(task, "robotwin"),
        "eval.trials": 100,
    }
    peers = shared | {
        "env.task_config": "demo_randomized",
        "env.embodiment": list(map(str, TWO_PIPERS)),
        "env.chunk_mode": "spline",
        "env.instruction_type": "seen",
        "env.max_steps": horizon(task, "simplevla"),
        "eval.trials": 128,
    }
    rlinf_pi = peers | {  # RLinf's pi0 and pi0.5
        "env.task_config": "demo_clean",
        "env.embodiment": list(map(str, STOCK_ROBOT)),
        "env.max_steps": 200,
    }
    return {
        "robotwin": robotwin,
        "robotwin_seen": robotwin | {"env.instruction_type": "seen"},  # as demo_clean states it in newer checkouts
        "robotwin_randomized": robotwin | {"env.task_config": "demo_randomized"},
        "simplevla": peers,
        **({"rlinf": peers} if task in RLINF_TASKS else {}),
        **({"rlinf_pi": rlinf_pi} if task == "adjust_bottle" else {}),
    }


def choose_settings(settings: RoboTwinSettings, suggested: dict[str, Any]) -> dict[str, Any]:
    """`suggested` has the values of the protocol and of the checkpoint's record, for keys that the user left unset."""
    chosen = dict(suggested)
    if chosen.get("env.shader") == "rt":  # the device decides: a ray-traced frame takes 24 s on the CPU
        del chosen["env.shader"]
    if settings.horizons and "env.max_steps" in chosen:
        chosen["env.max_steps"] = horizon(settings.task, settings.horizons)
    name = chosen.get("env.task_config", settings.task_config)
    try:
        checkout = Checkout.find(settings.root)
    except MachineError:  # only a dry run gets further, and its config must leave open what the file may set
        stated = () if name in STOCK_SCENES else ("env.embodiment", "env.instruction_type", "env.max_steps")
        return {key: value for key, value in chosen.items() if key not in stated}

    config = checkout.task_config(name)
    if settings.embodiment is None:
        chosen["env.embodiment"] = _choose_robot(config, chosen.get("env.embodiment"))
    if settings.instruction_type is None and config.instruction_type:
        is_peers_choice = config.is_stock and chosen.get("env.instruction_type") == "seen"
        chosen["env.instruction_type"] = "seen" if is_peers_choice else config.instruction_type
    if chosen.get("env.max_steps") == horizon(settings.task, "robotwin"):
        chosen["env.max_steps"] = checkout.step_limit(settings.task) or chosen["env.max_steps"]
    if "env.max_steps" in chosen and not settings.horizons:
        chosen["env.max_steps"] = config.max_steps or chosen["env.max_steps"]
    return chosen


def robot_of_demonstrations(name: str, given: list[str] | None, of_task_config: Embodiment | None) -> Embodiment:
    """`name` is from their folder, and does not tell the distance between two arms."""
    stated = parse_embodiment(given) if given else of_task_config
    if stated is None and name in _ROBOTS_OF_DATA:
        return _ROBOTS_OF_DATA[name]
    if stated is None:
        raise InputError(
            f"The demonstrations are of the robot {name}, by their folder's name. Give the placement of its arms as "
            "env.embodiment=[left,right,metres], with the names in RoboTwin's _embodiment_config.yml."
        )
    if name not in spell_embodiment(stated).lower().replace("-", "_"):
        source = "env.embodiment" if given else "the task config"
        raise InputError(
            f"The demonstrations are of the robot {name}, by their folder's name, and {source} has "
            f"{spell_embodiment(stated)}. Correct {source}, or rename the folder if its name is wrong."
        )
    return stated


def _choose_robot(config: TaskConfig, suggested: Any) -> list[str]:
    if suggested is None or isinstance(suggested, _FromTaskConfig):
        return list(map(str, config.required_embodiment()))
    of_policy = parse_embodiment(suggested)
    if config.embodiment and config.embodiment != of_policy and not config.is_stock:
        ours, theirs = spell_embodiment(config.embodiment), spell_embodiment(of_policy)
        raise InputError(
            f"{config.file} asks for the robot {ours}, but the checkpoint's record or its protocol (eval.protocol) has "
            f"{theirs}. A policy cannot drive another robot's arms. Correct the file, or choose one with "
            f"env.embodiment={ours} or env.embodiment={theirs}."
        )
    return list(map(str, of_policy))

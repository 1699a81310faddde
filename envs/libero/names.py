"""Checks the names in a user's BDDL file. LIBERO reports an unknown one only in a running env, or not at all."""

import importlib
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from vla_rl.errors import InputError, unknown

from .tasks import Task
from .upstream import import_libero, without_eval

# The fixture that is part of each problem's room, and so is no registered object.
_WORKSPACES = {
    "libero_tabletop_manipulation": "table",
    "libero_kitchen_tabletop_manipulation": "kitchen_table",
    "libero_living_room_tabletop_manipulation": "living_room_table",
    "libero_study_tabletop_manipulation": "study_table",
    "libero_coffee_table_manipulation": "coffee_table",
    "libero_floor_manipulation": "floor",
}
_OPERANDS = {"on": 2, "in": 2, "up": 1, "open": 1, "close": 1, "turnon": 1, "turnoff": 1}


def check_names(task: Task, assets: Path) -> None:
    """Imports LIBERO, but builds no scene and reads no asset."""
    import_libero(assets)
    file = f"{task.name}.bddl"
    problem = _parse(task, file)

    def need(what: str, name: Any, known: Collection[str]) -> None:
        if str(name) not in known:
            raise unknown(f"{what} in {file}:", str(name), sorted(known))

    need("problem", problem["problem_name"], _module("bddl_base_domain").TASK_MAPPING)
    types, workspace = _module("objects").get_object_dict(), _WORKSPACES.get(problem["problem_name"])
    for kind in problem["objects"]:
        need("object type", kind, types)
    for kind in problem["fixtures"] if workspace else ():  # a user's own problem may build any fixture itself
        need("fixture type", kind, [*types, str(workspace)])

    things = [name for section in ("objects", "fixtures") for names in problem[section].values() for name in names]
    regions = problem["regions"]
    for predicate, *operands in (*problem["initial_state"], *problem["goal_state"]):
        need("predicate", predicate, _module("predicates").get_predicate_fn_dict())
        if len(operands) != (wanted := _OPERANDS.get(predicate, len(operands))):
            raise InputError(f"In {file}, the predicate {predicate} has {len(operands)} operands. Give it {wanted}.")
        for operand in operands:
            need("object or region", operand, [*things, *regions])
            if operand in regions:  # stock files have unused regions on objects that they lack
                need("target of a region", regions[operand]["target"], things)


def _parse(task: Task, name: str) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".bddl") as file, without_eval(name):
        file.write(task.bddl)
        file.flush()
        try:
            return _module("bddl_utils").robosuite_parse_problem(file.name)
        except InputError:
            raise
        except Exception as error:  # its parser raises many kinds
            raise InputError(f"LIBERO cannot parse {name}: {error!r}. Compare it with a stock BDDL file.") from None


def _module(name: str) -> Any:
    return importlib.import_module(f"libero.libero.envs.{name}")

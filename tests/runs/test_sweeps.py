import pytest

import vla_rl
from helpers import call_main, fingerprint

SMALL = {"train.groups": 2, "eval.trials": 1, "eval.at_start": False, "eval.videos": 0, "in_process": True}
FRAGILE = """
import os, pathlib

def reward(success, *, fragile):
    here = pathlib.Path(__file__).parent
    if fragile and (here / "broken").exists() and any(here.glob("sweep/*true*")):  # once its job has started
        os._exit(9)
    return float(success)
"""


def test_a_sweep_outlives_a_failed_run_continues_and_never_reuses_other_settings(tmp_path, capsys):
    (tmp_path / "own.py").write_text(FRAGILE)
    folder, grid = tmp_path / "sweep", {"algorithm.params.fragile": [True, False]}
    settings = SMALL | {"algorithm.reward": f"{tmp_path}/own.py:reward", "train.steps": 2, "output_dir": folder}
    (tmp_path / "broken").touch()
    with pytest.raises(vla_rl.RunError, match=r"1 of 2 runs failed.*fragile=true,seed=0"):
        vla_rl.sweep("tabletop", grid, settings)
    [finished] = folder.glob("*false*")
    before = fingerprint(finished)

    (tmp_path / "broken").unlink()
    runs = vla_rl.sweep("tabletop", grid, settings)
    assert [run.settings["algorithm.params.fragile"] for run in runs] == [True, False]
    assert all(run.state == "finished" for run in runs) and fingerprint(finished) == before
    table = (folder / "table.md").read_text()
    assert "fragile=true" in table and "fragile=false" in table and table in capsys.readouterr().out
    assert all(run.path.name in (folder / "report.html").read_text() for run in runs)
    assert "fragile=true" in call_main("table", *folder.glob("*")).stdout

    before = fingerprint(folder)
    for change, cause in ({"train.lr": 1e-5}, "train.lr was 0.0002"), ({"train.steps": 1}, "at least train.steps=2"):
        with pytest.raises(vla_rl.InputError, match=cause):
            vla_rl.sweep("tabletop", grid | {"seed": [1, 0]}, settings | change)
        assert fingerprint(folder) == before

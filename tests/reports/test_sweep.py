import shutil

from helpers import SHIPPED, example, fingerprint


def test_a_sweep_refuses_a_folder_with_the_results_of_other_weights(make_run, tmp_path):
    make_run("sweep/tabletop", "10", command="eval --val-only", start="other weights")
    before = fingerprint(tmp_path / "sweep")
    shutil.copytree(SHIPPED, tmp_path / "new weights")
    sweep = ["sweep.sh", "sweep", "tabletop_stack", "tabletop", "--", "model.path=./new weights"]
    done = example(*sweep, cwd=tmp_path, code=2)
    assert "started from other weights" in done.stderr and "Sweep into a new folder" in done.stderr
    assert "Mean" not in done.stdout and fingerprint(tmp_path / "sweep") == before


def test_two_recipes_of_one_name_are_refused(tmp_path):
    done = example("sweep.sh", "sweep", "a/mine.yaml", "b/mine.yaml", cwd=tmp_path, code=2)
    assert "both write to sweep/mine" in done.stderr

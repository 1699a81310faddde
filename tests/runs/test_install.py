"""The package works outside the checkout. The dependencies are borrowed from this environment, to save the download."""

import shutil
import sys
import sysconfig

import pytest

from helpers import ROOT, need, read_results, run


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_train_runs_once_installed(tmp_path, source):
    need(shutil.which("git") and (ROOT / ".git").exists(), "this is not a git checkout")
    copy, venv = tmp_path / "copy", tmp_path / "my venv"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, copy)  # by way of the sdist
        [requirement] = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
            run("git", *step, cwd=copy)
        requirement = f"git+{copy.as_uri()}"

    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv / "bin" / "python", "install", "--no-deps", requirement)
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(copy)

    run(venv / "bin" / "python", "-c", "import vla_rl.envs.tabletop.suite", cwd=ROOT)  # as Ray's workers would
    if source == "git":  # the same files as the wheel's, so finding the recipe and the checkpoint is enough
        assert str(packages) in run(
            venv / "bin" / "vla-rl", "train", "tabletop", "--dry-run", cwd=tmp_path
        ).stdout.replace("\n   ", "")
        return
    run(venv / "bin" / "vla-rl", "train", "tabletop", "train.steps=1", "train.groups=2", "eval.trials=2", cwd=tmp_path)
    [folder] = tmp_path.glob("runs/tabletop-*")
    assert read_results(folder)["trained_from"]["path"].startswith(str(packages))

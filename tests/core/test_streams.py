"""Every command, with an output that is closed or full, and under a signal. And what a report masks."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

from helpers import run
from vla_rl.cli import listing, main
from vla_rl.utils.failures import without_secrets


def in_shell(line, code):
    """`vla-rl` with buffered output, as users have it."""
    return run("bash", "-c", f"unset PYTHONUNBUFFERED; vla-rl {line}", code=code)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("list >/dev/full", "No space left on device"),
        ("train --dry-run tabletop >/dev/full", "No space left on device"),
        ("table --help >&-", "It is closed"),
    ],
)
def test_a_command_that_only_prints_fails_when_its_output_is_lost(line, cause):
    said = in_shell(line, code=1).stderr
    assert said.endswith(f"error: Cannot write to standard output: {cause}. The output is incomplete.\n")
    assert "Traceback" not in said and "Exception ignored" not in said


def test_a_closed_pipe_ends_it_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    done = subprocess.run([sys.executable, "-m", "vla_rl", "list"], stdout=writer, stderr=subprocess.PIPE, env=env)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("errors", ["2>/dev/full", "2>&-"])
def test_an_error_keeps_its_code_when_it_cannot_be_shown(errors):
    assert in_shell(f"table /no/such/run {errors}", code=2).stdout == ""


def test_a_run_goes_on_without_any_output(tmp_path):
    settings = f"eval.tasks=0 eval.trials=1 rollout.envs_per_rank=1 output_dir={tmp_path}"
    in_shell(f"eval --val-only tabletop {settings} >/dev/full 2>&- <&-", code=0)
    assert (tmp_path / "results.json").exists() and (tmp_path / "report.html").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
def test_a_signal_ends_any_command_with_a_message_after_its_clean_up(number, monkeypatch, capsys):
    cleaned = []

    def work(_):
        try:
            signal.raise_signal(number)
        except KeyboardInterrupt:
            signal.raise_signal(signal.SIGTERM)
            cleaned.append(True)
            raise ImportError("as when a library is being imported") from None

    monkeypatch.setattr(listing, "run", work)
    before = signal.getsignal(number)
    assert main(["list"]) == 128 + number and cleaned
    assert capsys.readouterr().err == f"vla-rl: Stopped by {number.name}.\n"
    assert signal.getsignal(number) == before


def test_a_signal_that_a_library_swallows_still_ends_the_command(monkeypatch):
    def work(_):
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        time.sleep(60)
        pytest.fail("It went on.")

    monkeypatch.setattr(listing, "run", work)
    assert main(["list"]) == 143


SECRETS = (
    *("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN", "PGPASSWORD", "MYSQL_PWD", "SSHPASS"),
    *("GITHUB_PAT", "BASIC_AUTH", "npm_config__authToken", "OPENAI_APIKEY", "API_KEY_2", "SECRET_KEY_BASE"),
)
ORDINARY = (
    *("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "SSH_AUTH_SOCK", "XAUTHORITY", "TOKENIZER_NAME", "HF_TOKEN_PATH", "PWD"),
    *("RAY_AUTH_MODE", "UNNORM_KEY", "MAX_NEW_TOKENS", "KEYBOARD_LAYOUT", "PYTHON_KEYRING_BACKEND", "PROXY_BYPASS"),
)


@pytest.mark.parametrize("name", SECRETS + ORDINARY)
def test_secrets_are_masked_and_ordinary_values_are_not(name, monkeypatch):
    monkeypatch.setenv(name, "margaret")
    assert without_secrets("/home/margaret/run") == ("/home/***/run" if name in SECRETS else "/home/margaret/run")


def test_a_secret_is_known_by_its_form_and_a_file_of_secrets_is_not_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path))
    text = f"{tmp_path}: hf_{'a' * 34}, Bearer {'b' * 20}, https://me:c@host/x?token=d1&page=2"
    assert without_secrets(text) == f"{tmp_path}: ***, Bearer ***, https://***@host/x?token=***&page=2"

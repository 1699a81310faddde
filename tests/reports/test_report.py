import base64
import html
import re

import numpy as np
import pytest
from browser import chromium
from hypothesis import given
from hypothesis import strategies as st

from helpers import fingerprint, python
from vla_rl.reports.pages.charts import Chart, Line, series
from vla_rl.reports.pages.report import write_report
from vla_rl.reports.plots.learning_curve import plot_learning_curve
from vla_rl.runs.folder import RunFolder
from vla_rl.utils.failures import Failure
from vla_rl.utils.statistics import wilson_interval
from vla_rl.utils.video import write_video

MARKUP = "\"><script>document.title='ran'</script><img src=x.png>"


def validation(step, successes, count=4):
    low, high = wilson_interval(successes, count)
    scores = {"eval/success_rate": successes / count, "eval/interval_low": low, "eval/interval_high": high}
    return {"step": step, "time/eval": 10, **scores}


def training(step):
    return {"step": step, "rollout/success_rate": 0.5, "update/entropy": step, "time/rollout": 30, "time/update": 10}


ROWS = [validation(0, 1), training(1), training(2) | validation(2, 3)]


def held_out(step, successes, on_test=None):
    row = validation(step, successes) | {"eval/held_out": 1}
    test = {} if on_test is None else validation(step, on_test)
    return row | {key.replace("eval/", "test/"): value for key, value in test.items()}


HELD_OUT = [held_out(0, 2, on_test=1), training(1) | held_out(1, 4), training(2) | held_out(2, 2, on_test=3)]


def words(run):
    """The text of the run's page."""
    write_report([run], run / "report.html")
    body = (run / "report.html").read_text().partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def test_the_page_has_the_runs_figures(make_run):
    shown = words(make_run("run", "11 10", rows=ROWS))
    assert shown.startswith("run finished vla-rl train on tabletop with GRPO, from start Validation success 75.0% 3 of")
    assert "Since step 0 +50.0 points, from 25.0%" in shown and "1 pick_green 50.0% 1/2" in shown
    assert "rollout 60% · 60 s update 20% · 20 s evaluation 20% · 20 s" in shown
    assert "step 2: 75.0% (30% to 95%)" in shown and "Entropy" in shown and "Warnings" not in shown


def test_the_test_scores_are_apart_from_the_held_out_curve(make_run):
    run = make_run("run", "11 10", "train.tasks=0", rows=HELD_OUT)
    (run / "checkpoints" / "step_000001").mkdir()
    shown = words(run)
    assert "Test success 75.0% 3 of 4" in shown and "Protocol: default" in shown
    assert "Since step 0 +50.0 points, from 25.0%" in shown and "Best checkpoint step 1 100.0% on held-out" in shown
    assert "Trained tasks 100.0%" in shown and "Unseen tasks 50.0%" in shown and "pick_green unseen" in shown
    assert "run, step 2: 50.0%" in shown and "run, test at step 2: 75.0%" in shown and "best at step 1" in shown
    assert "validation on held-out scenes" in shown and "Warnings" not in shown


@pytest.mark.parametrize(("rows", "scenes"), [(ROWS, "scored"), (HELD_OUT, "held-out")])
def test_the_picture_says_which_scenes_each_curve_is_on(tmp_path, rows, scenes):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot_learning_curve(rows, "A title", tmp_path / "curve.svg")
    picture = (tmp_path / "curve.svg").read_text()
    assert f"validation on {scenes} scenes" in picture
    assert ("before and after" in picture) == ("best checkpoint" in picture) == (scenes == "held-out")


def test_failures_by_task_with_their_command_and_pages_and_each_tasks_curve(make_run):
    rates = {0: (0.25, 0.5), 2: (1.0, 0.75)}
    rows = [
        validation(step, 1) | {f"eval/task_success/{task}_x": rate for task, rate in enumerate(own)}
        for step, own in rates.items()
    ]
    run = make_run("my run", "110 100", "env.max_steps=8", rows=rows)
    (run / "groups").mkdir()
    (run / "groups" / "step #1.html").touch()
    shown = words(run)
    assert "3 of 6 episodes failed Task Failed At the horizon Trials 1 pick_green 2 2 1, 2 0 pick_red 1 1 2" in shown
    assert f"vla-rl replay '{run}' --failures" in shown
    assert '<a href="groups/step%20%231.html">step #1</a>' in (run / "report.html").read_text()
    red, green = shown.partition("Learning per task")[2].partition("Failures")[0].split("1 pick_green")
    assert "step 0: 25.0%" in red and "step 2: 100.0%" in red and "step 0: 50.0%" in green and "step 2: 75.0%" in green
    assert "episodes failed" not in words(make_run("solved", "11 11", rows=ROWS))


def test_an_evaluation_and_a_fine_tuning(make_run):
    shown = words(make_run("eval", "11 10", command="eval", rows=[validation(0, 3)]))
    assert "75.0%" in shown and "Learning" not in shown and "Steps" not in shown
    rows = [{"step": 100 * i, "sft/loss": 1 / i, "sft/held_out_loss": 2 / i, "time/loading": 1} for i in (1, 2)]
    shown = words(make_run("sft", "11 10", command="sft", rows=[rows[0], rows[1] | validation(200, 3)]))
    assert "Loss on the demonstrations" in shown and "step 100: 2 " in shown and "loading 17%" in shown
    assert "on tabletop, from random weights" in words(make_run("new", "10", "sft.from_scratch=true", command="sft"))


def test_a_run_that_failed_as_it_wrote(make_run):
    run = make_run("run", "1u 1s", rows=[*ROWS, training(3) | {"update/entropy": float("nan"), "update/skipped": 2}])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rollout/succ')
    (run / "failure.txt").write_text("Rank 0 was killed")
    for step in range(25):
        fault = Failure("env actor 1", "hang", f"hung for {step} s", "running", log="its last line")
        RunFolder(run).faults.append({"step": step, "replaced": "simulator", **fault.as_row()})
    before = fingerprint(run)
    shown = words(run)
    assert shown.startswith("run failed") and "Why the run failed Rank 0 was killed" in shown
    assert "2 of 2, incomplete" in shown and "the scene is unstable" in shown and "not finite: 2." in shown
    assert (
        "25 faults: 25 by hang. The last 20 follow" in shown
        and "hung for 24 s survived" in shown
        and "its last line" in shown
    )
    assert not re.search(r"\bnan\b", (run / "report.html").read_text())
    assert fingerprint(run).items() > before.items()


def test_a_run_that_has_only_begun_one_of_the_first_release_and_a_damaged_one(make_run):
    assert "unfinished" in (shown := words(make_run("begun", ""))) and "not scored" in shown
    (run := make_run("old", "11 10", rows=ROWS)).joinpath("run.json").unlink()
    assert words(run).startswith("old finished vla-rl train on tabletop")
    (run / "results.json").write_text("{")
    assert "Left out of this page: Cannot read" in (shown := words(run)) and "step 2: 75.0%" in shown


def test_videos_keep_to_their_room_and_show_both_outcomes_of_every_task(make_run, command):
    run = make_run("run", "11 10")
    (folder := RunFolder(run).videos(2)).mkdir(parents=True)
    for task, trial in np.ndindex(2, 10):
        outcome = "failure" if trial == 9 else "success"
        content = f"....ftyp{task} {outcome}".encode().ljust(2**18)
        (folder / f"task{task}_x_trial{trial}_{outcome}.mp4").write_bytes(content)
    (folder / "task2_x_trial0_failure.mp4").write_text("no video")
    command("report", run, "--video-mib=1.5")
    page = (run / "report.html").read_text()
    taken = [base64.b64decode(content)[8:].strip() for content in re.findall(r'video/mp4;base64,([^"]*)', page)]
    assert taken == [b"0 success", b"1 success", b"0 failure", b"1 failure"]
    assert "Left out: 17 of 21 videos" in page and len(page) < 1.5 * 2**20
    command("report", run / "results.json", "--video-mib=0", "-o", run)
    assert "Left out: 21 of 21 videos" in (run / "report.html").read_text()


def test_the_command_writes_over_nothing_but_a_report(make_run, command, refusal, tmp_path):
    make_run("x/run", "10")
    make_run("y/run", "10", "env.max_steps=9")
    for _ in range(2):
        command("report", "x/run", "y/run")
    assert "x/run and y/run were scored under different protocols" in (tmp_path / "report.html").read_text()
    assert "is not a vla-rl report" in refusal("report", "x/run", "-o", "x/run/results.json")
    assert "Cannot write" in refusal("report", "x/run", "-o", "report.html/page.html")
    assert "is no run folder" in refusal("report", "x") and "from 0" in refusal("report", "x/run", "--video-mib=nan")


def test_reading_loads_no_heavy_library(make_run):
    run = make_run("run", "11 10", rows=ROWS)
    python(
        "import sys; from vla_rl.cli import main\n"
        f"assert not any(main([name, *[{str(run)!r}] * 2]) for name in ('report', 'compare', 'table'))\n"
        "assert not {'torch', 'ray', 'matplotlib', 'mujoco'} & set(sys.modules)"
    )


@given(st.lists(st.floats() | st.none(), max_size=5), st.sampled_from([1, 300]))
def test_any_values_are_drawn_inside_the_plot(values, repeats):
    points = series([{"step": step, "key": value} for step, value in enumerate(values * repeats)], "key")
    chart = Chart("", [Line(0, "", points)])
    assert len(points) <= 400 and 2 <= len(chart.values) <= 7 and len(set(map(chart.label, chart.values))) > 1
    assert all(0 <= chart.x(point.step) <= 100 and 0 <= chart.y(point.value) <= 100 for point in points)


@pytest.fixture
def browser(tmp_path):
    with chromium(tmp_path) as opened:
        yield opened


def test_in_a_browser_names_stay_text_videos_play_and_nothing_is_fetched(make_run, browser, tmp_path):
    names = ["<script>", "=1+1", MARKUP, "a_long_name_" * 12]
    run = make_run("<b onclick='x'>\"", "11 10 00 01", rows=ROWS, names=names, start=MARKUP)
    other = make_run("other", "11 11 01 01", "train.lr=1", rows=ROWS, names=names)
    (run / "failure.txt").write_text(f"</pre>{MARKUP}")
    fault = Failure(MARKUP, "death", MARKUP, MARKUP, MARKUP, 1, {"name": MARKUP}, MARKUP, MARKUP)
    RunFolder(run).faults.append({"step": 1, "replaced": None, **fault.as_row()})
    write_video([np.zeros((32, 48, 3), np.uint8)] * 4, RunFolder(run).videos(2) / "task2_x_trial0_failure.mp4", 10)

    for runs in ([run], [run, other]):
        write_report(runs, page := tmp_path / f"{len(runs)}.html")
        browser.open(page)
        browser.each("details", "e.open = true")
        assert browser.each(".task span", "e.innerText") == names
        assert browser.each(".failure pre", "e.innerText") == [f"</pre>{MARKUP}"]
        assert browser.each("script, img, [onclick]", "e.outerHTML") == [] and run.name in browser.value(
            "document.body.innerText"
        )
        assert browser.each(".failures video", "(await e.play(), e.videoWidth)") == [48]
        assert browser.each("#learning polygon", "e.getBoundingClientRect().height > 50") == [True] * len(runs)

        brightness = []
        for width, scheme in ((1200, "light"), (360, "dark")):
            browser.call(
                "Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False
            )
            browser.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
            assert browser.value("document.documentElement.scrollWidth") <= width
            last_mark = browser.each("#learning circle", "e.cy.baseVal.value / e.ownerSVGElement.clientHeight")[-1]
            assert last_mark == pytest.approx(1 - 0.75, abs=0.01)
            brightness += browser.each("body", r"+getComputedStyle(e).backgroundColor.match(/\d+/)[0]")
        assert brightness[0] > 200 > 50 > brightness[1]
        requested = {event["request"]["url"] for event in browser.heard("Network.requestWillBeSent")}
        assert {url for url in requested if not url.startswith("data:")} == {page.as_uri()}
        assert browser.heard("Log.entryAdded") == []  # where the page's policy would report what it had blocked

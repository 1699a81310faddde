import json

import pytest

from vla_rl.reports.comparisons.of_methods import compare_methods
from vla_rl.utils.statistics import difference_of_methods


def signs(*successes):
    """Of 20 trials in each task."""
    return " ".join("1" * count + "0" * (20 - count) for count in successes)


@pytest.fixture
def seeds(make_run):
    def make(name, scores, *settings, **options):
        return [make_run(f"{name}{seed}", own, f"seed={seed}", *settings, **options) for seed, own in enumerate(scores)]

    return make


def test_two_methods_are_compared_over_their_seeds(seeds, command):
    low, high = (signs(4, 10), signs(5, 10), signs(6, 10)), (signs(17, 10), signs(18, 10), signs(19, 10))
    grpo, ppo = seeds("grpo", low), seeds("ppo", high, "algorithm.name=ppo")
    found = json.loads(command("compare", *grpo, *ppo, "--json"))
    [suite] = found["suites"]
    assert found["methods"] == {"a": "GRPO", "b": "PPO"} and suite["scenes"] == 40
    assert [run["success_rate"] for run in suite["runs"]["b"]] == [0.675, 0.7, 0.725]
    (_, interval), p = difference_of_methods(
        *([list(map(int, s.replace(" ", ""))) for s in side] for side in (low, high))
    )
    assert (suite["a"], suite["b"], *suite["interval"], suite["p"]) == pytest.approx((0.375, 0.7, *interval, p))
    first, second = suite["tasks"]
    assert (first["difference"], first["p_holm"], second["p"]) == pytest.approx((0.65, 2 * first["p"], 1))
    assert "B is better than A: +32.5 points" in command("compare", *grpo, *ppo)
    shown = command("compare", "--method", "New", *ppo, "--method", "Old", *grpo)
    assert (
        shown.startswith("A: New\nB: Old\n") and "B is worse than A: -32.5" in shown and "3 and 3 runs on 40" in shown
    )


def test_one_lucky_seed_shows_no_difference_between_methods(seeds, command):
    a, b = seeds("a", [signs(8, 8)] * 3), seeds("b", (signs(20, 20), signs(8, 8), signs(7, 8)), "train.lr=1")
    assert "B is better" in command("compare", a[0], b[0])
    assert "No difference is shown: +19.2 points" in command("compare", *a, *b)


def test_the_starting_policy_counts_once(seeds, command):
    runs = seeds("run", (signs(18, 18), signs(19, 18), signs(18, 17)), before=signs(5, 5))
    shown = command("compare", *(run / "results.start.json" for run in runs), *runs)
    assert "+65.0 points" in shown and "over 1 and 3 runs" in shown and "A has one run" in shown


def test_parts_are_tested_on_the_scenes_that_all_runs_scored(seeds):
    shifted = "shifts.eval=camera"
    a = seeds("a", ("s0 11|00 00", "00 11|00 00"), shifted)
    b = seeds("b", ("01 10|11 10", "01 00|11 00"), shifted, "train.tasks=0")
    found = compare_methods([*a, *b])
    [suite] = found["suites"]
    assert (suite["scenes"], suite["a"], suite["b"]) == pytest.approx((3, 2 / 3, 0.5))
    differences = {part["part"]: part["difference"] for part in suite["parts"]}
    assert differences == {"B's trained tasks": 1, "B's unseen tasks": -0.75, "camera shift": 0.625}
    assert "tabletop: left out, as not all runs scored them: 1 scene." in found["warnings"]


def test_a_shift_that_some_runs_lack_is_named(seeds):
    a = seeds("a", ("10|00", "11|10"), "shifts.eval=camera")
    b = seeds("b", ("10|00|11", "00|10|11"), "shifts.eval=camera,lighting", "train.lr=1")
    harder = seeds("c", ("10|00", "11|10"), "shifts.eval=camera", "shifts.eval_severity=1", "train.lr=1")
    for others, tested, left_out in ((b, ["camera shift"], "lighting"), (harder, [], "camera")):
        found = compare_methods([*a, *others])
        assert [part["part"] for part in found["suites"][0]["parts"]] == tested
        assert any(warning.endswith(f"the shifts {left_out}.") for warning in found["warnings"])


def test_each_suite_is_tested_with_a_correction(seeds, command):
    runs = seeds("alone", ["10"], protocol={"suite": "third"})
    for suite, gain in (("goal", 15), ("long", 0)):
        runs += seeds(f"a{suite}", (signs(2), signs(3)), protocol={"suite": suite})
        runs += seeds(f"b{suite}", (signs(2 + gain), signs(3 + gain)), "train.lr=1", protocol={"suite": suite})
    goal, long = compare_methods(runs)["suites"]
    assert (goal["difference"], goal["p_holm"], long["difference"]) == pytest.approx((0.75, 2 * goal["p"], 0))
    shown = command("compare", *runs)
    assert "long: No difference is shown" in shown and "Holm p = " in shown and "only one method has third" in shown


def test_what_is_not_two_finished_methods_under_one_protocol_is_refused(seeds, make_run, refusal):
    a, b = seeds("a", ("10", "11")), seeds("b", ("10", "00"), "train.lr=1")
    assert "These are of 3 methods" in refusal("compare", *a, *b, make_run("c", "10", "train.lr=2"))
    assert "These are of 3 methods" in refusal("compare", "--method", "X", *a, b[0], "--method", "Y", b[1])
    assert "going has not finished" in refusal("compare", *a, *b, make_run("going", "10", "seed=5", finished=False))
    assert "env.max_steps: 32 against 9" in refusal("compare", *a, *seeds("short", ("10", "11"), "env.max_steps=9"))
    elsewhere = seeds("other", ("10", "11"), command="sft", protocol={"suite": "other"})
    assert "on different suites" in refusal("compare", *a, *elsewhere)
    assert "Each method has one run" in refusal("compare", "--method", "X", a[0], "--method", "Y", b[0])
    assert "--shifts takes one run or two" in refusal("compare", *a, *b, "--shifts")

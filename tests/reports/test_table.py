import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vla_rl.errors import InputError
from vla_rl.reports.tables.markup import Table, as_csv, as_latex, as_markdown
from vla_rl.reports.tables.table import make_table
from vla_rl.utils.statistics import SPREADS


def records(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_seeds_are_averaged_and_methods_named_by_the_settings_that_differ(make_run, command):
    runs = []
    for suite, groups in (("libero_goal", 8), ("libero_10", 16)):
        on = {"protocol": {"suite": suite}, "start": f"sft-{suite.replace('_', '-')}"}
        runs.append(make_run(f"{suite}/base", "1000", command="eval", **on))
        for seed, signs in enumerate(("1100", "1110", "1111")):
            settings = (f"seed={seed}", f"train.groups={groups}", f"train.save_every={seed}")
            runs.append(make_run(f"{suite}/grpo{seed}", signs, *settings, **on))
    runs.append(make_run("rloo", "1110", "train.groups=16", "algorithm.advantage=rloo", **on))
    shown = command("table", *runs)
    assert shown.splitlines()[:5] == [
        "| Method | libero_goal | libero_10 | Mean |",
        "|---|---|---|---|",
        "| eval | 25.0 [4.6, 69.9] | 25.0 [4.6, 69.9] | 25.0 |",
        "| train algorithm.advantage=grpo | 75.0 ± 62.1 (n=3) | 75.0 ± 62.1 (n=3) | 75.0 ± 62.1 (n=3) |",
        "| train algorithm.advantage=rloo |  | 75.0 [30.1, 95.4] |  |",
    ]
    assert "the suites' runs differ in train.groups." in shown
    assert "| libero_goal | 25.0 [4.6, 69.9] | 75.0 ± 62.1 (n=3) |  |" in command("table", *runs, "--transpose")
    assert r"eval & 25.0 [4.6, 69.9] & 25.0 [4.6, 69.9] & 25.0 \\" in command("table", *runs, "--format=latex")
    grpo = records(command("table", *runs, "--format=csv"))[2]
    assert (grpo["success_rate"], grpo["interval_over"], grpo["runs"], grpo["episodes"]) == ("0.75", "runs", "3", "12")


def test_the_mean_over_suites_has_a_spread_only_over_matching_seeds_or_policies(make_run, command):
    def mean(*arguments):
        return command("table", "--spread=std", *arguments).splitlines()[2].split(" | ")[-1].removesuffix(" |")

    scores = {("goal", 0): "1000", ("goal", 1): "1110", ("long", 1): "1111", ("long", 0): "0000", ("long", 2): "1100"}
    runs = [make_run(f"{s}{n}", signs, f"seed={n}", protocol={"suite": s}) for (s, n), signs in scores.items()]
    assert mean(*runs[:4]) == "50.0 ± 53.0 (n=2)"  # of 12.5 and 87.5
    assert mean(*runs) == "50.0" and mean(*runs[:3], runs[4]) == "62.5"
    exports = [
        make_run(f"eval-{s}{n}", signs, command="eval", start=f"export{n}", protocol={"suite": s})
        for (s, n), signs in scores.items()
    ]
    assert mean("--method", "Ours", *exports[:4]) == "50.0 ± 53.0 (n=2)"


def test_other_weights_are_another_method_on_every_suite_and_the_same_weights_count_once(make_run, command):
    runs = [
        make_run(
            f"{size}{suite}{seed}", "10", f"seed={seed}", command="eval", start=f"{suite}-{size}", protocol=protocol
        )
        for size, seed in (("small", 0), ("large", 0), ("large", 1))
        for suite in ("goal", "long")
        for protocol in [{"suite": suite}]
    ]
    shown = command("table", *runs, runs[0])
    assert "| eval model.path={}-large | 50.0 [9.5, 90.5] | 50.0 [9.5, 90.5] | 50.0 |" in shown
    assert shown.count("Counted once") == 2 and "n=2" not in shown


def test_a_run_of_the_first_release_joins_its_method(make_run, command):
    old = make_run("old", "10", "model.head=tokens", "model.stop_token=true")
    (old / "run.json").unlink()
    newer_keys = ("  kl_coef:", "  head:", "  stop_token:")
    lines = (old / "config.yaml").read_text().splitlines(keepends=True)
    (old / "config.yaml").write_text("".join(line for line in lines if not line.startswith(newer_keys)))
    make_run("new", "11", "seed=1", "model.head=tokens", "model.stop_token=true")
    assert "| train | 75.0 ± 317.7 (n=2) |" in command("table", "old", "new")


def test_fine_tuning_held_nothing_out_before_that_was_a_setting(make_run, command):
    record = json.loads((file := make_run("old", "10", command="sft") / "run.json").read_text())
    del record["settings"]["sft.held_out"]
    file.write_text(json.dumps(record))
    assert "(n=2)" in command("table", "old", make_run("new", "11", "sft.held_out=0", command="sft"))


def test_the_user_names_methods_and_cannot_mistake_them(make_run, command, refusal):
    make_run("a", "10")
    make_run("b", "11", "seed=1")
    make_run("c", "00", command="eval")
    shown = command("table", "c", "a", "--method", "Ours", "a", "./b")
    assert "| eval | 0.0 [" in shown and "| Ours | 75.0 ±" in shown
    assert "names no runs" in refusal("table", "--method", "Ours")
    assert "is a run, and not a name" in refusal("table", "--method", "./a", "./b")
    assert "under both" in refusal("table", "--method", "X", "a", "--method", "Y", "./a")
    assert "does not exist" in refusal("table", "a", "typo") and "Name some run" in refusal("table")


def test_protocols_never_share_a_column(make_run, command):
    make_run("a", "10")
    make_run("b", "11", "env.max_steps=9")
    shown = command("table", "a", "b")
    assert "| Method | tabletop | tabletop (custom: env.max_steps=9) |\n" in shown and "kept apart" in shown
    make_run("going", "11", "env.max_steps=9", command="sft", finished=False)
    assert "| sft |  | unfinished |" in command("table", "a", "b", "going", code=1)


def test_runs_without_a_final_score_are_named_and_fail_the_command(make_run, command):
    make_run("whole", "10")
    make_run("going", "11", "seed=1", finished=False)
    make_run("holed", "1u", "train.lr=1")
    shown = command("table", "whole", "going", "holed", code=1)
    assert "| 50.0 [9.5, 90.5] |" in shown and "| train train.lr=1.0 | failed |" in shown
    assert "going has not finished" in shown and "holed could not complete 1 validation episode." in shown
    shown = command("table", "whole", "going/results.json")
    assert "(n=2)" in shown and "going/results.json: The run has not finished. These are its results at step 2" in shown


def test_collected_episodes_are_no_failed_method(make_run, command, refusal):
    make_run("demos", "", command="collect")
    make_run("run", "10")
    shown = command("table", "demos", "run")
    assert "failed" not in shown and "Left out: demos holds collected episodes." in shown
    assert "collected episodes" in refusal("table", "demos") and "collected" in refusal("compare", "run", "demos")


def test_demonstrations_count_by_their_content_and_join_across_suites(make_run, command):
    runs = []
    for suite in ("goal", "long"):
        for place, content in (("few", "few"), ("moved", "few"), ("many", "many")):
            runs.append(make_run(suite + place, "10", command="sft", protocol={"suite": suite}))
            record = json.loads((file := runs[-1] / "run.json").read_text())
            record["settings"] |= {"demos.path": f"/{suite}/{place}", "demos.content": suite[0] + content}
            file.write_text(json.dumps(record))
    rows = [(row["method"], row["runs"]) for row in records(command("table", *runs, "--format=csv"))]
    assert rows == [("sft demos.path=/{}/few", "2")] * 2 + [("sft demos.path=/{}/many", "1")] * 2


def test_the_sweeps_table(make_run, command):
    make_run("my | moved", "1110", "env.camera_offset=0.05", command="eval")
    make_run("tabletop", "1000", command="eval")
    shown = command("table", "--each", "my | moved", "tabletop")
    assert r"| my \| moved | 75.0% | 30% to 95% | 4 | start |" in shown and "| Mean | 50.0% |" in shown
    shown = command("table", "--each", "--", "tabletop", "-absent", code=1)
    assert "| tabletop | 25.0% |" in shown and "| -absent | failed |" in shown and "Mean" not in shown


@pytest.mark.parametrize("name", ["=1+1", "<script>"])
def test_a_tasks_name_stays_text(make_run, command, name):
    make_run(name, "10", names=[name], protocol={"suite": name}, start=name, command="eval")
    text = name.replace("=", "'=")
    [row] = records(command("table", "--method", name, name, "--format=csv"))
    assert (row["method"], row["suite"]) == (text, text)
    [row] = records(command("table", "--each", name, "--format=csv"))
    assert (row["run"], row["suite"], row["checkpoint"]) == (text, text, text)
    assert "<script>" not in command("table", name)


@given(st.text(" \t\r\n=+-@\"',;a1", max_size=6))
def test_no_text_becomes_a_formula_or_another_field(text):
    [[field, number]] = csv.reader(io.StringIO(as_csv(Table([], [[text, -0.5]], [], True))))
    assert not field.lstrip().startswith(tuple("=+-@")) and number == "-0.5"
    assert "".join(field.split()) in ("".join(text.split()), "'" + "".join(text.split()))


def test_markdown_and_latex_are_escaped():
    table = Table([["a_b"], ["[x](y) *|* _<i>_ \\ & 5% #1 {$} ~^ --\n`z`"]], [], ["a\nnote"], True)
    assert as_markdown(table).splitlines()[::2] == [
        "| a_b |",
        r"| \[x\](y) \*\|\* \_\<i\>\_ \\ \& 5% #1 {\$} \~^ -- \`z\` |",
        "- a note",
    ]
    assert as_latex(table).splitlines()[1:7] == [
        "% a note",
        r"\begin{tabular}{l}",
        r"\toprule",
        r"a\_b \\",
        r"\midrule",
        r"{}[x](y) *\textbar{}* \_\textless{}i\textgreater{}\_ \textbackslash{} \& 5\% \#1 \{\$\} \textasciitilde{}"
        r"\textasciicircum{} -{}- \textasciigrave{}z\textasciigrave{} \\",
    ]


def test_trained_and_unseen_tasks_have_their_own_columns(make_run, command, table, as_earlier):
    run = make_run("run", "11 10 00", "train.tasks=0,1", rows=[{"step": 2}])
    shown = command("table", run, make_run("base", "10 10 10", command="eval"))
    assert "| tabletop | tabletop, trained tasks | tabletop, unseen tasks |" in shown
    assert "| train | 50.0 [18.8, 81.2] | 75.0 [30.1, 95.4] | 0.0 [0.0, 65.8] |" in shown
    assert "| eval | 50.0 [18.8, 81.2] |  |  |" in shown
    assert "| default | 75.0% | 0.0% |" in command("table", "--each", run)
    scored = make_run("scored", "11 10 00", command="eval", start=run / "checkpoints" / "step_000002")
    for [row] in (table(run), table("--each", run), table(scored), table(as_earlier(run))):
        assert (row["trained_tasks_success_rate"], row["unseen_tasks_success_rate"]) == ("0.75", "0.0")


def test_suites_that_were_scored_with_other_weights_or_settings_get_a_note(make_run, command):
    def scored(suite, start, *settings):
        return make_run(start, "10", *settings, command="eval", start=start, protocol={"suite": suite})

    goal, long = scored("goal", "old-goal"), scored("long", "old-long")
    other = scored("long", "new-long", "eval.temperature=1")
    assert "differ" not in command("table", goal, long) + command("table", "--each", goal, long)
    assert "the suites' runs differ in model.path, eval.temperature." in command("table", goal, other)
    assert "The runs differ in model.path, eval.temperature." in command("table", "--each", goal, other)
    shown = command("table", "--each", goal, scored("goal", "short-goal", "env.max_steps=9"))
    assert "different protocols (env.max_steps: 32 against 9)" in shown and "| mixed protocols |" in shown


@pytest.mark.parametrize(("spread", "margin"), [("ci", "62.1"), ("std", "25.0"), ("sem", "14.4")])
def test_the_spread_over_seeds_holds_in_every_layout(make_run, command, table, spread, margin):
    runs = [
        make_run(f"run{seed}", f"{signs} {signs}", f"seed={seed}", "train.tasks=0", before="0000 0000")
        for seed, signs in enumerate(("1100", "1110", "1111"))
    ]
    for layout in ((), ("--transpose",), ("--tasks",), ("--generalisation",)):
        shown = command("table", *runs, f"--spread={spread}", *layout)
        assert shown.count(f"75.0 ± {margin} (n=3)") == shown.count("(n=3)") >= 3
        assert f"{SPREADS[spread]} over n runs" in shown
    [row] = table(*runs, f"--spread={spread}")
    assert (row["interval_high"], row["standard_deviation"], row["standard_error"]) == ("1.371034", "0.25", "0.144338")


def test_each_task_can_have_a_row(make_run, command, table):
    runs = [make_run("a", "11 00 ss"), make_run("b", "10 00 11", "seed=1"), make_run("going", "", "train.lr=1")]
    runs.append(make_run("base", "10", command="eval", protocol={"suite": "other"}, names=["<lift>"]))
    assert command("table", *runs, "--tasks", "--spread=sem", code=1).splitlines()[2:8] == [
        "| tabletop | pick_red | 75.0 ± 25.0 (n=2) |  |  |",
        "| tabletop | pick_green | 0.0 ± 0.0 (n=2) |  |  |",
        "| tabletop | pick_blue | 100.0 [34.2, 100.0] |  |  |",
        "| tabletop | all | 50.0 ± 0.0 (n=2) | unfinished |  |",
        r"| other | \<lift\> |  |  | 50.0 [9.5, 90.5] |",
        "| other | all |  |  | 50.0 [9.5, 90.5] |",
    ]
    first, *_, last = table("a", "b", "--tasks")
    assert (first["task"], first["name"], first["success_rate"], first["episodes"]) == ("0", "pick_red", "0.75", "4")
    assert (last["task"], last["episodes"]) == ("", "10")


def test_columns_and_rows_come_in_the_order_asked_for(make_run, command, table, refusal):
    runs = [
        make_run(f"{job}{suite}", signs, command=job, protocol={"suite": suite})
        for job in ("train", "sft")
        for suite, signs in (("goal", "00"), ("long", "10"), ("spatial", "11"))
    ]
    order = ("--order", "spatial", "sft", "goal")
    header, _, first, *_ = command("table", *runs, *order).splitlines()
    assert header == "| Method | spatial | goal | long | Mean |" and first.startswith(
        "| sft | 100.0 [34.2, 100.0] | 0.0"
    )
    for layout in ((), ("--tasks",)):
        found = [(row["method"], row["suite"]) for row in table(*runs, *layout, *order)]
        assert [suite for method, suite in dict.fromkeys(found) if method == "sft"] == ["spatial", "goal", "long"]
        assert found[0][0] == "sft"
    assert "| Method | Mean | goal |" in command("table", *runs, "--order", "Mean")
    parts = make_run("parts", "10 00", "train.tasks=0")
    assert "| Method | tabletop, unseen tasks | tabletop |" in command(
        "table", parts, "--order", "tabletop, unseen tasks"
    )
    assert "Did you mean 'spatial'" in refusal("table", *runs, "--order", "spacial")
    assert "takes no --method, --order" in refusal("table", *runs, "--each", *order)


def test_python_gets_the_table_as_text(make_run, command):
    make_run("a", "10")
    make_run("b", "11", "seed=1")
    found = make_table([], {"Ours": ["a", "b"]}, format="latex", spread="std")
    assert found.is_whole and r"Ours & 75.0 $\pm$ 35.4 (n=2)" in found.text
    with pytest.raises(InputError, match="Unknown spread 'sd'"):
        make_table(["a"], spread="sd")
    with pytest.raises(InputError, match="already have the name train"):
        make_table([make_run("other", "10", "train.lr=1")], {"train": ["a"]})

"""No luck, collapse, leak or stale verdict is called a gain."""

import functools
import json
import re
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cgpo_lightning import CGPODataModule, CGPOError, CGPOModule
from cgpo_lightning.cli import main
from cgpo_lightning.evaluation import answering
from cgpo_lightning.evaluation.results import Results
from cgpo_lightning.evaluation.verdict import judge
from cgpo_lightning.grading import Grader
from cgpo_lightning.problems.checker import CheckedRow
from cgpo_lightning.problems.columns import (
    RESPONSE_COLUMNS,
    VERDICT_COLUMNS,
    as_given,
    before_a_response,
    set_aside,
    without_verdict,
)
from cgpo_lightning.problems.held_out import HeldOut, near_twins
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.storage.tables import Row

LABELS = ["red", "green", "blue", "black"]
COLOURS = [{"question": f"Which colour is box {n}?", "answer": LABELS[n % 4], "size": n % 2} for n in range(200)]


def fit(llama, *more, train=COLOURS[:8], validation=COLOURS[100:140]):
    options = [f"--model.policy={llama}", f"--data.problems={tiny.write_jsonl('train.jsonl', train)}"]
    if validation:
        options.append(f"--data.validation_problems={tiny.write_jsonl('validation.jsonl', validation)}")
    main(["fit", *options, "--data.max_new_tokens=4", "--data.rounds=2", "--trainer.precision=32-true", *more])
    run = max(Path("runs").iterdir())
    return run, json.loads((run / "outcome.json").read_text())


def script(monkeypatch, *models):
    """Each measurement gets the responses of the next function of a box's number. The last one stays."""
    answer, queue = answering.Answering.__call__, list(models)
    numbers = {Problem(row["question"]).id: n for n, row in enumerate(COLOURS)}

    def scripted(*arguments):
        model = queue.pop(0) if len(queue) > 1 else queue[0]
        for index, row in answer(*arguments):
            yield index, row | {"response": model(numbers[row["problem_id"]]), "cut_off": False}

    monkeypatch.setattr(answering.Answering, "__call__", scripted)


def rambles(n):
    return f"Let me think about box {n} for a while"


def knows(n):
    return LABELS[n % 4]


def checker(monkeypatch, source):
    Path("mine.py").write_text(source)
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    monkeypatch.setattr(sys, "path_importer_cache", {})
    return "mine.check"


@pytest.mark.parametrize(("problems", "validations"), [(20, 2), (20, 16), (100, 8)])
def test_the_best_of_equal_models_is_rarely_called_better(problems, validations):
    rng, called = np.random.default_rng(0), 0
    for _ in range(200):
        start, *steps = (
            {str(n): [right] for n, right in enumerate(row)} for row in rng.random((validations + 1, problems)) < 0.5
        )
        best = max(steps, key=lambda step: sum(right for [right] in step.values()))
        called += judge(Results(Path(), start), Results(Path(), best), rivals=steps).beats_start
    assert called <= 5


def test_a_lucky_step_is_not_shown_and_every_place_says_the_same(llama, monkeypatch, capsys):
    script(monkeypatch, *(lambda n, up_to=up_to: knows(n) if n < up_to else rambles(n) for up_to in (120, 126, 126)))
    run, outcome = fit(llama)
    assert outcome["difference"]["p_value"] < 0.05 and not outcome["beats_start"]
    assert re.match(r"A gain is not shown: the best of 2 .* About 52 test problems", outcome["verdict"])
    places = capsys.readouterr().out, (run / "report.html").read_text(), (run / "model/README.md").read_text()
    assert all(outcome["verdict"] in text for text in places) and "Model: " not in places[0]


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize(
    ("model", "verdict"),
    [
        (lambda n: "red", "has collapsed: 100%"),
        (lambda n: LABELS[n // 4 % 4], "does not clearly beat a constant answer, at 25.0%"),
        (knows, "Accuracy rose"),
    ],
)
def test_a_model_must_beat_the_best_constant(llama, monkeypatch, checked, model, verdict):
    script(monkeypatch, rambles, model)
    name = checker(monkeypatch, "def check(response, row):\n    return response == row['answer']\n")
    rows = [row | {"solution": row["answer"]} for row in COLOURS[:8]]
    _, outcome = fit(llama, *[f"--data.checker={name}"] * checked, train=rows, validation=COLOURS[100:148])
    assert outcome["difference"]["p_value"] < 0.001 and verdict in outcome["verdict"]
    assert outcome["beats_start"] == (model is knows) and "from 9.0 to 1.0 words" in outcome["text"]


def test_the_bare_command_holds_problems_out_and_test_problems_decide(llama, monkeypatch):
    script(monkeypatch, rambles, knows, knows, knows, knows)
    test = tiny.write_jsonl("test.jsonl", COLOURS[150:])
    run, outcome = fit(llama, f"--data.test_problems={test}", train=COLOURS[:160], validation=None)
    assert (outcome["difference"]["value"], outcome["kind"], outcome["beats_start"]) == (1, "unclear", False)
    assert (outcome["after"]["problems"], outcome["test"]["after"]["problems"]) == (20, 50)
    trained = {text for path in run.glob("pairs*") for text in pq.read_table(path)["question"].to_pylist()}
    measured = {row["question"] for path in run.glob("accuracy/*before.jsonl") for row in tiny.read_jsonl(path)}
    assert (len(trained), len(measured), trained & measured) == (130, 70, set())
    page, card = (run / "report.html").read_text(), (run / "model/README.md").read_text()
    assert "responses to <b>130</b> problems" in page and "Test accuracy before" in page
    assert "Task: 130 problems" in card and "50 test problems" in card and "names none" not in card


def test_a_plain_trainer_refuses_test_problems(llama):
    data = CGPODataModule(llama, problems=COLOURS[:4], test_problems=COLOURS[4:8])
    with pytest.raises(CGPOError, match="test_problems is measured on the export"):
        tiny.make_trainer().fit(CGPOModule(llama), datamodule=data)


def test_leaks_are_dropped_and_near_twins_are_shown(llama, capsys):
    story = "Mia walks {} miles to the old harbour every single morning. How far does she walk there?"
    validation = [*COLOURS[100:104], {"question": story.format(3), "answer": "red"}]
    leaks = [
        COLOURS[100] | {"system": "Be brief."},
        COLOURS[101] | {"question": "which colour is  box 101"},
        COLOURS[102] | {"question": "Question: Which colour is box 102?\nAnswer:"},
        {"question": "Please solve Which colour is box 103?", "answer": "It is dark.\n#### Black"},
    ]
    run, outcome = fit(
        llama, train=[*COLOURS[:4], *leaks, {"question": story.format(8), "answer": "blue"}], validation=validation
    )
    assert "4 held out for validation" in capsys.readouterr().out and "Near-twins: 1 of" in outcome["note"]
    assert f"worded much like: {story.format(8)}" in (run / "report.html").read_text()


def test_what_only_looks_like_a_held_out_problem_is_kept():
    def under(system, question, answer=None):
        return Problem(question, {"answer": answer} if answer else {}, [{"role": "system", "content": system}])

    held = HeldOut([Problem("What is 12 + 7?"), Problem("What is 5!"), under("To French.", "a cat", "un chat")])
    held.test = [under("First text.", "Sum it up."), under("Second text.", "Sum it up.")]
    others = [Problem("What is 12 + 7 + 3?"), Problem("What is 12 + 7.5?"), Problem("What is 5?")]
    others += [under("To German.", "a cat", "eine Katze"), under("Third text.", "Sum it up.")]
    assert not any(problem in held for problem in others) and not near_twins(held.validation, others[2:])
    assert Problem("<|im_start|>user\nWhat is 12 + 7?<|im_end|>") in held and under("first text.", "Sum it up") in held


READS_A_FILE = """
from pathlib import Path

def check(response, row):
    return response == row.get("solution") or Path("lenient.txt").read_text() == "yes"
"""


def test_a_resumed_run_grades_both_sides_by_the_file_as_it_is_now(llama, monkeypatch):
    script(monkeypatch, rambles)
    options = [f"--data.checker={checker(monkeypatch, READS_A_FILE)}", "--data.rounds=1", "--ckpt_path=last"]
    options += ["--model.schedule=constant", "--model.warmup_ratio=0"]
    rows = [row | {"solution": "red"} for row in COLOURS[:4]]
    Path("lenient.txt").write_text("no")
    assert fit(llama, *options, "--trainer.max_epochs=1", train=rows)[1]["after"]["value"] == 0
    Path("lenient.txt").write_text("yes")
    _, outcome = fit(llama, *options, "--trainer.max_epochs=2", train=rows)
    assert (outcome["before"]["value"], outcome["after"]["value"], outcome["beats_start"]) == (1, 1, False)


def test_a_run_goes_on_with_a_mended_checker_but_not_with_another_gold(llama, monkeypatch, capsys):
    options = ["--data.checker=mine.check", "--data.rounds=1", "--ckpt_path=last", "--model.schedule=constant"]
    data = {"train": [COLOURS[0] | {"solution": "red"}], "validation": [COLOURS[1] | {"response": "green"}]}

    def launch(epochs):
        return fit(llama, *options, "--model.warmup_ratio=0", f"--trainer.max_epochs={epochs}", **data)

    checker(monkeypatch, "def check(response, row):\n    return response == 'red'\n")
    run, _ = launch(1)
    checker(monkeypatch, mended := "def check(response, row):\n    return True\n")
    with pytest.raises(SystemExit):
        launch(2)
    [hint] = re.findall(r"@checker_options\(.*?\)", capsys.readouterr().err)
    checker(monkeypatch, f"from cgpo_lightning.grading import checker_options\n{hint}\n{mended}")
    assert launch(2)[0] == run and len(tiny.metric(run, "train/loss")) == 2
    data["validation"][0]["response"] = "blue"
    with pytest.raises(SystemExit):
        launch(3)
    assert "the rows of data.validation_problems changed" in capsys.readouterr().err


def test_cached_verdicts_end_with_an_edit_to_a_file_that_the_checker_reads(monkeypatch, capsys):
    name = checker(monkeypatch, READS_A_FILE)
    tiny.write_jsonl("responses.jsonl", [row | {"response": "pink"} for row in COLOURS[:20]])
    for lenient in ("no", "yes"):
        Path("lenient.txt").write_text(lenient)
        main(["grade", "--responses=responses.jsonl", f"--output={lenient}.jsonl", f"--checker={name}"])
        assert {row["correct"] for row in tiny.read_jsonl(f"{lenient}.jsonl")} == {lenient == "yes"}
    main(["compare", "no.jsonl", "yes.jsonl"])
    printed = capsys.readouterr().out
    assert "different verdicts on the same response, in 20 cases" in printed and "Accuracy rose" not in printed


def test_a_file_that_a_checker_reads_only_once_counts_for_all_its_verdicts():
    table = functools.cache(lambda path: Path(path).read_text())

    def check(response, row):
        return table("table.txt") == "yes"

    def verdict(**options):
        with Grader(**options) as grader:
            return grader.grade(["red"], [CheckedRow(check, COLOURS[0], "")])

    Path("table.txt").write_text("yes")
    assert verdict(cached=False) == verdict() == [True] and list(Path("cache").glob("*/verdicts-*/*"))
    Path("table.txt").write_text("no")
    table.cache_clear()
    assert verdict() == [False]


def test_a_checkers_gold_may_be_named_response_or_be_the_same_in_every_row(monkeypatch, capsys):
    name = checker(monkeypatch, "def check(response, row):\n    return response == row['response']\n")
    Path("config.yaml").write_text("a: !ENV unrelated")
    for side, right in (("base", 4), ("other", 36)):
        rows = [
            {"question": f"q{n}", "answer": "24", "response": str(n % 8), "long": "x" * 70 + str(n % 2)}
            for n in range(40)
        ]
        tiny.write_jsonl(
            "in.jsonl", [row | {"output": row["response"] if n < right else "9"} for n, row in enumerate(rows)]
        )
        main(
            ["grade", "--responses=in.jsonl", f"--output={side}.jsonl", f"--checker={name}", "--response_column=output"]
        )
    main(["compare", "base.jsonl", "other.jsonl", "--by=long"])
    printed = capsys.readouterr().out
    assert "Accuracy rose" in printed and printed.count("(20)") == 4
    ours = {"problem_id": "1", "settings": {}, "response": "A", "input_response": "A"}
    main(["grade", f"--responses={tiny.write_jsonl('in.jsonl', [ours])}", "--output=out.jsonl", f"--checker={name}"])
    assert tiny.read_jsonl("out.jsonl")[0]["correct"]


def test_problems_with_no_verdict_are_no_gain(capsys):
    rows = [row | {"gold_id": "row 1", "correct": True, "score": 1.0} for row in COLOURS[:30]]
    tiny.write_jsonl("base.jsonl", [row | {"correct": False, "score": None} for row in rows[:20]] + rows[20:])
    main(["compare", "base.jsonl", str(tiny.write_jsonl("other.jsonl", rows))])
    assert re.search("not shown.*no verdict on 20 problems, which are left out", capsys.readouterr().out)


def test_a_users_columns_outlive_evaluate_grade_and_samples(llama, monkeypatch):
    own = {"response": "the gold", "model": "T-800", "template": "v2", "correct": "maybe", "input_model": "x"}
    problems = tiny.write_jsonl("problems.jsonl", [row | own for row in COLOURS[:4]])
    source = (
        f"def check(response, row):\n    assert row.items() >= {own}.items()\n    return response == row['response']\n"
    )
    name = checker(monkeypatch, source)
    evaluate = ["evaluate", f"--model={llama}", f"--benchmark={problems}", "--max_new_tokens=4"]
    main([*evaluate, "--output=graded.jsonl", f"--checker={name}"])
    main([*evaluate, "--output=raw.jsonl", "--grade=false"])
    data = [f"--model.policy={llama}", f"--data.problems={problems}", "--data.max_new_tokens=4"]
    main(["build", *data, "--data.reward=LogitsReward", "--output=pairs.jsonl", "--samples_output=samples.jsonl"])
    for path in ("graded.jsonl", "raw.jsonl", "samples.jsonl"):
        main(["grade", f"--responses={path}", "--output=again.jsonl", f"--checker={name}"])
        rows = tiny.read_jsonl("again.jsonl")
        assert [as_given(Row(row, "")).original for row in rows] == tiny.read_jsonl(problems)
        assert not any(row["correct"] for row in rows)


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([*RESPONSE_COLUMNS, *VERDICT_COLUMNS, "mine"]))))
def test_any_columns_come_back_as_they_were(names):
    own = {"input_" * count + name: f"cell {count} {name}" for count, name in names}
    answered = before_a_response(own) | {"problem_id": "1", "response": "", "settings": {}}
    graded = set_aside(without_verdict(answered), VERDICT_COLUMNS) | {"gold_id": "2", "grader": "", "correct": True}
    assert as_given(Row(graded, "")).original == own


def test_evaluate_takes_the_task_of_a_fit_config(llama, monkeypatch):
    data = {"problems": "absent.jsonl", "limit": 1, "test_problems": str(tiny.write_jsonl("test.jsonl", COLOURS[:3]))}
    data |= {"system": "Be brief.", "max_new_tokens": 3, "checker": checker(monkeypatch, "check = lambda *_: True")}
    Path("job.yaml").write_text(yaml.safe_dump({"model": {"policy": str(llama), "beta": 0.3}, "data": data}))
    main(["evaluate", "--config=job.yaml", "--output=results.jsonl"])
    rows = tiny.read_jsonl("results.jsonl")
    assert len(rows) == 3 and rows[0]["grader"].startswith("mine.")
    assert rows[0]["settings"].items() >= {"system": "Be brief.", "max_new_tokens": 3}.items()


def test_compare_labels_runs_pools_seeds_and_groups_by_a_column(capsys):
    def results(path, is_right):
        Path(path).parent.mkdir(exist_ok=True)
        return str(tiny.write_jsonl(path, [row | {"correct": is_right(n)} for n, row in enumerate(COLOURS[:40])]))

    files = [results("start.jsonl", lambda n: False)]
    for name, seed, rate, right in (("a", 1, 0.1, 20), ("b", 2, 0.1, 40), ("c", 1, 0.2, 0)):
        files.append(results(f"{name}/after.jsonl", lambda n, right=right: n < right and n % 2 == 0))
        Path(name, "config.yaml").write_text(
            yaml.safe_dump({"seed_everything": seed, "model": {"learning_rate": rate}})
        )
    main(["compare", *files, "--by=size"])
    printed = capsys.readouterr().out
    table = [re.split(r"\s{2,}", line.strip())[:2] for line in printed.splitlines()[1:16]]
    assert table[3] == ["learning_rate=0.1, seed=1", "25.0"] and "they range from 25.0% to 50.0%" in printed
    assert table[12:] == [
        ["learning_rate=0.1, mean of 2 seeds", "37.5"],
        ["size=0 (20)", "75.0"],
        ["size=1 (20)", "0.0"],
    ]
    with pytest.raises(SystemExit):
        main(["compare", *files, "--by=weight"])
    assert "no such column. It has: question, answer, size" in capsys.readouterr().err

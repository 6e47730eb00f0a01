import json
import subprocess
import sys

import pytest

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.evaluation import grade as verb
from cgpo_lightning.evaluation.grade import grade
from cgpo_lightning.evaluation.results import read_outcomes, summarize
from cgpo_lightning.problems.problem import problem_id
from cgpo_lightning.storage.tables import write_jsonl

GOOD = {"question": "2 + 2?", "answer": "4", "response": "The answer is 4"}


def save(path, rows):
    write_jsonl(path, rows)
    return str(path)


def load(path):
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    assert all(row.pop("grader").startswith("built-in") and row.pop("gold_id") for row in rows if "correct" in row)
    assert all(row.pop("score") == row["correct"] for row in rows if "correct" in row)
    return rows


def test_rows_order_and_column_names_are_kept(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(verb, "BATCH_ROWS", 2)
    rows = [
        {"Question": "一加六?", "Answer": "007", "Response": "#### 7", "extra": [1, {"a": None}]},
        {"Question": "一加六?", "Answer": 7, "Response": "#### 8"},
        {"Question": "Half?", "Answer": "1/2", "Response": r"\boxed{0.5}"},
        {"Question": "Zero?", "Answer": 0, "Response": None},
        {"Question": "Nought?", "Answer": 0, "Response": 0},
    ]
    grade(save(tmp_path / "in.jsonl", rows), str(tmp_path / "out.jsonl"))
    verdicts = [True, False, True, False, True]
    assert load(tmp_path / "out.jsonl") == [{**row, "correct": v} for row, v in zip(rows, verdicts, strict=True)]
    printed = capsys.readouterr().out
    assert "Accuracy 62.5%" in printed
    assert "4 problems, 5 responses" in printed
    assert "counted as wrong: 1 of 5" in printed


def test_spreadsheet_with_named_columns_and_an_old_verdict(tmp_path):
    source = tmp_path / "in.csv"
    source.write_bytes("\ufeffGold;Output;Correct\r\n1,000;The answer is 1000;FALSE\r\n".encode())
    grade(str(source), str(tmp_path / "out.jsonl"), response_column="Output", answer_column="Gold")
    assert load(tmp_path / "out.jsonl") == [
        {
            "Gold": "1,000",
            "Output": "The answer is 1000",
            "input_Correct": "FALSE",
            "correct": True,
            "response_column": "output",
        }
    ]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"answer": "4"}, "no column `response`.*response_column"),
        ({"response": "4", "answer": " "}, "nothing to grade against"),
        ({**GOOD, "response": [["4"]]}, "`response` holds a list"),
        ({**GOOD, "cut_off": "perhaps"}, "`cut_off` is 'perhaps'"),
        ({"response": "x", "prompt": "", "test": "def check(", "entry_point": "f"}, "`test` is not valid Python"),
        ({"response": "x", "prompt": "", "test": "", "entry_point": "f"}, "`test` does not define check"),
        (
            {"response": "x", "public_test_cases": "[]", "private_test_cases": "[]", "metadata": "{}"},
            "The LiveCodeBench tests cannot be read",
        ),
    ],
)
def test_bad_last_row_is_found_before_any_grading(bad, message, tmp_path, monkeypatch):
    monkeypatch.setattr(verb, "Grader", lambda: pytest.fail("grading began"))
    monkeypatch.setattr(verb, "check_gradable", lambda golds: None)
    output = tmp_path / "out.jsonl"
    output.write_text("earlier results")
    with pytest.raises(CGPOError, match=f"in.jsonl, line 3: {message}"):
        grade(save(tmp_path / "in.jsonl", [GOOD, GOOD, bad]), str(output))
    assert output.read_text() == "earlier results"


def test_input_is_never_the_output(tmp_path):
    source = save(tmp_path / "in.jsonl", [GOOD])
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(CGPOError, match="input file itself"):
        grade(source, str(tmp_path / "link" / "in.jsonl"))
    assert load(tmp_path / "in.jsonl") == [GOOD]


def test_empty_file_and_other_output_types_are_refused(tmp_path):
    with pytest.raises(CGPOError, match="has no rows"):
        grade(save(tmp_path / "in.jsonl", []), str(tmp_path / "out.jsonl"))
    with pytest.raises(CGPOError, match=r"ends in \.jsonl"):
        grade(save(tmp_path / "in.jsonl", [GOOD]), str(tmp_path / "out.csv"))


def test_ungraded_output_of_evaluate_is_summarized_then_graded(tmp_path):
    source = save(tmp_path / "in.jsonl", [{**GOOD, "problem_id": "p", "cut_off": flag} for flag in (True, False)])
    assert "2 responses, not graded" in summarize(source)
    grade(source, str(tmp_path / "out.jsonl"))
    assert read_outcomes(tmp_path / "out.jsonl") == {"p": [True, True]}
    for path in (source, tmp_path / "out.jsonl"):
        assert summarize(path).endswith("Cut off by the length limit: 1 of 2.")


def test_problem_ids_come_from_the_question_or_else_the_gold_and_position(tmp_path):
    tests = {"prompt": "import math", "test": "def check(f): pass", "entry_point": "f"}
    rows = [GOOD, {"problem": " 2 + 2? "}, {"answer": "4"}, {"answer": "4"}, tests, tests, {**tests, "query": "Add."}]
    outcomes = read_outcomes(save(tmp_path / "results.jsonl", [{**row, "correct": "TRUE"} for row in rows]))
    assert outcomes.pop(problem_id("2 + 2?")) == [True, True]
    assert outcomes.pop(problem_id("Add.")) == [True]
    assert list(outcomes.values()) == [[True]] * 4


def test_verbs_import_no_model_library():
    code = (
        "import sys, cgpo_lightning.evaluation.grade, cgpo_lightning.evaluation.compare;"
        "print({'torch', 'transformers', 'lightning'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

"""Each layout that people have gives a whole prompt and the right gold."""

import csv
import logging
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

from cgpo_lightning import CGPOError
from cgpo_lightning.cli import main
from cgpo_lightning.grading import Grader, require_gradable
from cgpo_lightning.problems.held_out import HeldOut
from cgpo_lightning.problems.prompter import Prompter
from cgpo_lightning.problems.task import Task

WHEELS = "How many wheels do 5 tricycles have?"
ASKED = f"user: {WHEELS}"
METALS = "user: Which is a metal?\n\nA. neon\nB. zinc\nC. salt"
LAYOUTS = {
    "a body": (
        {"Body": "Tom has 5 tricycles.", "Question": "Wheels?", "Answer": 15.0},
        "user: Tom has 5 tricycles.\n\nWheels?",
        "15",
    ),
    "a passage": (
        {"passage": "Zinc melts at 420.", "question": "When?", "answer": "420"},
        "user: Zinc melts at 420.\n\nWhen?",
        "420",
    ),
    "MMLU": ({"question": "Which is a metal?", "choices": ["neon", "zinc", "salt"], "answer": 1}, METALS, "B"),
    "ARC": (
        {
            "question": "Which is a metal?",
            "choices": {"text": ["neon", "zinc", "salt"], "label": ["1", "2", "3"]},
            "answerKey": "2",
        },
        METALS,
        "B",
    ),
    "options in one text": (
        {"question": "Which is a metal?", "options": "A) neon B) zinc C) salt", "answer": "B"},
        METALS,
        "B",
    ),
    "numbered columns": (
        {"question": "Which is a metal?", "option_1": "neon", "option_2": "zinc", "option_3": "salt", "answer": "2"},
        METALS,
        "B",
    ),
    "lettered columns": (
        {"question": "Which is a metal?", "A": "neon", "B": "zinc", "C": "salt", "answer": "B"},
        METALS,
        "B",
    ),
    "NumPy's text": (
        {"question": "Which is a metal?", "choices": "['neon' 'zinc'\n 'salt']", "answer": "zinc"},
        METALS,
        "B",
    ),
    "a text like a label": (
        {"question": "Which?", "choices": ["E. coli", "A. niger"], "answer": "A. niger"},
        "user: Which?\n\nA. E. coli\nB. A. niger",
        "B",
    ),
    "TriviaQA": ({"question": WHEELS, "answer": {"value": "fifteen", "aliases": ["15"]}}, ASKED, "15"),
    "a system column": (
        {"system": "Be brief.", "question": WHEELS, "answer": 15},
        f"system: Be brief.<|end|>\n{ASKED}",
        "15",
    ),
    "Alpaca": ({"instruction": "Multiply.", "input": "5 and 3", "output": "15"}, "user: Multiply.\n\n5 and 3", "15"),
    "verl": (
        {"prompt": [{"role": "user", "content": WHEELS}], "reward_model": {"ground_truth": "15", "style": "rule"}},
        ASKED,
        "15",
    ),
    "a list of one answer": ({"problem": WHEELS, "answer": ["15"]}, ASKED, "15"),
    "SQuAD": ({"question": WHEELS, "answers": {"text": ["fifteen", "15"]}}, ASKED, "15"),
    "ShareGPT": (
        {"conversations": [{"from": "human", "value": WHEELS}, {"from": "gpt", "value": "15"}], "answer": "15"},
        ASKED,
        "15",
    ),
    "content parts": (
        {"messages": [{"role": "user", "content": [{"type": "text", "text": WHEELS}]}], "answer": "15"},
        ASKED,
        "15",
    ),
    "BIG-Bench": ({"input": WHEELS, "target": "15"}, ASKED, "15"),
    "MGSM": ({"question": WHEELS, "answer": None, "answer_number": 15}, ASKED, "15"),
    "a table": (
        {"question": "Sum?", "table_title": "Pens", "table": "red | 7\nblue | 8", "answer": "15"},
        "user: Pens\n\nred | 7\nblue | 8\n\nSum?",
        "15",
    ),
    "a table's name": ({"question": WHEELS, "table": "toys", "answer": "15"}, ASKED, "15"),
    "the question twice": ({"problem": WHEELS, "question": WHEELS, "answer": "15"}, ASKED, "15"),
}


def read(rows, **options):
    return Task(**options).read_sources(tiny.write_jsonl("problems.jsonl", rows))


def prompt(problem, **options):
    prompter = Prompter(tiny.make_tokenizer(), Task(**options))
    return prompter.tokenizer.decode(prompter.encode([prompter.text(problem)])[0])


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(("row", "shown", "right"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_gives_the_whole_prompt_and_the_gold(row, shown, right, suffix):
    tiny.write_jsonl("p.jsonl", [row])
    pq.write_table(pa.Table.from_pylist([row]), "p.parquet")
    with Path("p.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])  # nested cells become Python's text, as with pandas
    [problem] = Task().read_sources(f"p.{suffix}")
    assert prompt(problem) == f"<s>{shown}<|end|>\nassistant: "
    wrong = "C" if right == "B" else "16"
    with Grader() as grader:
        assert grader.grade([f"The answer is {right}.", f"The answer is {wrong}."], [problem.gold] * 2) == [True, False]


def test_a_right_answer_is_shuffled_among_the_wrong_ones_in_the_same_way_every_time():
    wrong = {f"Incorrect Answer {n}": text for n, text in enumerate("ACD", 1)}  # texts that look like letters
    rows = [{"Question": f"Which is vitamin {n}?", "Correct Answer": "B"} | wrong for n in range(40)]
    problems = read(rows)
    assert all(f"\n{problem.answer}. B" in problem.question for problem in problems)
    assert {problem.answer for problem in problems} == set("ABCD")
    assert [problem.id for problem in read(rows[::-1])] == [problem.id for problem in problems[::-1]]
    assert read(rows, checker=max)[0].question == "Which is vitamin 0?"


@pytest.mark.parametrize("label", ["A C", "CA", "(A), (C)", ["A", "C"], [0, 2]])
def test_several_right_choices_are_all_needed(label):
    [problem] = read([{"question": "Which are odd?", "options": ["one", "two", "five"], "label": label}])
    responses = ["The answer is C and A.", r"\boxed{A}, \boxed{C}", "AC", "A", "A, B, C", "A or C"]
    assert Grader().grade(responses, [problem.gold] * 6) == [True] * 3 + [False] * 3


def test_a_puzzles_target_is_no_answer():
    problems = read([{"prompt": "Make 11 from 2 and 9.", "nums": [2, 9], "target": 11}])
    with pytest.raises(CGPOError, match=r"line 1: its answer is the target of a puzzle.*checker"):
        require_gradable(problems, "grading")


@pytest.mark.parametrize("answer", [{"text": "hi"}, '{"text": "hi"}', "{'text': 'hi'}"])
def test_an_object_is_a_json_gold(answer):
    assert read([{"question": "Say it.", "answer": answer}])[0].gold == {"answer": '{"text": "hi"}'}


def test_mbpp_shows_and_runs_its_asserts():
    row = {"text": "Write half(n).", "code": "def half(n): return n / 2", "test_list": ["assert abs(half(9)) == 4.5"]}
    [problem] = read([row])
    assert "Write half(n)." in problem.question and "assert abs(half(9)) == 4.5" in problem.question
    responses = [f"```python\ndef half(n):\n    return n {sign} 2\n```" for sign in ("/", "//")]
    with Grader() as grader:
        assert grader.grade(responses, [problem.gold] * 2) == [True, False]


def test_grade_takes_a_functions_body_and_a_list_of_responses(capsys):
    code = {
        "prompt": 'def half(n):\n    """Half."""\n',
        "entry_point": "half",
        "test": "def check(f):\n    assert f(8) == 4\n",
    }
    rows = [code | {"response": "    return n / 2\n"}, {"question": WHEELS, "answer": "15", "response": ["15", "12"]}]
    main(["grade", "--responses", tiny.write_jsonl("in.jsonl", rows), "--output=out.jsonl"])
    assert [row["correct"] for row in tiny.read_jsonl("out.jsonl")] == [True, True, False]
    assert "75.0%" in capsys.readouterr().out


@pytest.mark.parametrize(
    "gold",
    [
        "SELECT name FROM users WHERE age > 30",
        "It rained all day long and nobody came, though the hall stood ready with flowers, candles and chairs for 30.",
    ],
)
def test_a_gold_that_cannot_be_judged_is_refused(gold):
    with pytest.raises(CGPOError, match=r"problems.jsonl, .*checker"):
        require_gradable(read([{"question": "Why?", "answer": gold}]), "grading")


def test_a_template_takes_any_column_and_unused_ones_are_named(caplog):
    options = {"template": r"chat:{table.name}: {question} \boxed{answer} {{x}}", "system": "Be brief."}
    with caplog.at_level(logging.INFO, "cgpo_lightning"):
        [problem] = read([{"question": "{n}?", "table": {"name": "t"}, "level": 3, "answer": "1"}], **options)
    assert prompt(problem, **options).endswith(
        "Be brief.<|end|>\nuser: t: {n}? \\boxed{answer} {x}<|end|>\nassistant: "
    )
    assert "are not used: level." in caplog.text


@pytest.mark.parametrize(("name", "message"), [("tabel", "which is no column"), ("answer", "the answer in the prompt")])
def test_a_mistaken_placeholder_is_refused(name, message):
    with pytest.raises(CGPOError, match=message):
        read([{"question": "Why?", "table": "t", "answer": "1"}], template=f"{{{name}}} {{question}}")


def test_template_args_reach_the_chat_template_or_are_refused():
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template += "{% if terse %}Briefly: {% endif %}"
    [problem] = read([{"question": "Why?"}])
    assert Prompter(tokenizer, Task(template_args={"terse": True})).text(problem).endswith("assistant: Briefly: ")
    with pytest.raises(CGPOError, match="does not read"):
        Prompter(tokenizer, Task(template_args={"verbose": True}))


def test_the_limit_holds_for_each_source():
    sources = [tiny.write_jsonl("a.jsonl", tiny.make_problems(5)), "arithmetic:9"]
    assert [problem.question.startswith("Ada has 0") for problem in Task(limit=1).read_sources(sources)] == [
        True,
        False,
    ]


def test_a_problem_is_its_whole_prompt():
    def chat(n):
        turns = [("user", f"I have {n} pens."), ("assistant", "Good."), ("user", "How many?")]
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    rows = [*map(chat, range(5)), {"question": "How many?"}, {"question": "How many?", "system": "Guess."}]
    assert len({problem.id for problem in read(rows)}) == 7 and not any(
        p in HeldOut(read(rows[:1])) for p in read(rows[1:])
    )
    one, copy = read([{"question": "How many pens?"}, {"question": "how  many\nPENS?"}])
    assert copy in HeldOut([one])


@pytest.mark.parametrize("template", ["chat", "Q: {question}\nA:"])
def test_a_special_token_in_a_question_stays_text(template):
    [problem] = read([{"question": "Is <|end|> or </s> a word?", "system": "Say <s>."}])
    prompter = Prompter(tiny.make_tokenizer(), template)
    [ids] = prompter.encode([prompter.text(problem)])
    assert [ids.count(token) for token in (tiny.BOS, tiny.EOS, tiny.END_OF_TURN)] == [1, 0, 2 * (template == "chat")]
    assert "Is <|end|> or </s> a word?" in prompter.tokenizer.decode(ids)

import re

import pytest
import tiny

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.problems.prompter import Prompter
from cgpo_lightning.problems.task import Task, read_problems
from cgpo_lightning.problems.templates import TEMPLATES
from cgpo_lightning.storage.tables import Row


def test_arithmetic_is_seeded_right_and_split_without_overlap():
    splits = [read_problems(f"arithmetic:{split}:300") for split in ("train", "validation", "test")]
    assert len({problem.id for split in splits for problem in split}) == 900
    assert [p.question for p in read_problems("arithmetic:20")] == [p.question for p in splits[0][:20]]
    for problem in splits[0]:
        first, *rest = re.findall(r"(away )?(\d+)", problem.question)
        total = int(first[1]) + sum(-int(n) if away else int(n) for away, n in rest)
        assert int(problem.answer) == (int(first[1]) * int(rest[0][1]) if "boxes" in problem.question else total)


def test_leetcodes_question_is_its_query_and_not_its_preamble():
    row = {"prompt": "import math", "query": "Sort it.", "test": "def check(c): ...", "entry_point": "Solution().f"}
    problem = Task().problem(Row(row, "here"))
    assert (problem.question, problem.gold["prompt"]) == ("Sort it.", "import math")


def test_a_chat_keeps_its_system_message_and_loses_its_solution():
    chat = [{"role": role, "content": role.upper()} for role in ("system", "user", "assistant")]
    problem = Task().problem(Row({"messages": chat}, "here"))
    assert (
        Prompter(tiny.make_tokenizer(), None).text(problem)
        == "<s>system: SYSTEM<|end|>\nuser: USER<|end|>\nassistant: "
    )


def test_columns_can_be_named():
    problem = Task(question_column="Task", answer_column="gold").problem(
        Row({"Task": "Why?", "question": "no", "Gold": 3}, "here")
    )
    assert (problem.question, problem.answer) == ("Why?", "3")


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize("template", [*TEMPLATES, "<s>Q: {question}", "chat:Think: {question}"])
def test_a_prompt_has_at_most_one_bos(bos, template):
    # BOS must not appear twice.
    prompter = Prompter(tiny.make_tokenizer(bos), template)
    [ids] = prompter.encode([prompter.text(Problem("What is {x}?"))])
    assert ids.count(tiny.BOS) == (ids[0] == tiny.BOS) == (bos or template.startswith("<s>"))
    assert "What is {x}?" in prompter.tokenizer.decode(ids)


def test_step_dpos_training_prompt_says_step_by_step_once():
    prompter, steps = Prompter(tiny.make_tokenizer(), "alpaca"), "Let's think step by step. \nStep 1:"
    assert prompter.text(Problem("Q"), steps).endswith(f"Q\n\n### Response:\n{steps}")
    assert prompter.text(Problem("Q")).endswith("Q\n\n### Response: Let's think step by step.")


def test_the_chat_templates_closing_token_is_found():
    assert Prompter(tiny.make_tokenizer(), None).end_of_turn_id == tiny.END_OF_TURN


def test_a_model_without_a_chat_template_needs_one_named():
    with pytest.raises(CGPOError, match="Set template to alpaca"):
        Prompter(tiny.make_tokenizer(chat=False), None).text(Problem("Q"))

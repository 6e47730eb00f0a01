import pytest
import tiny

from cgpo_lightning.grading import Grader
from cgpo_lightning.problems.prompter import Prompter

OWN_MARKS = "{% if m.reasoning_content %}<muse>{{ m.reasoning_content }}<done>{% endif %}{{ m.content }}"


def verdicts(responses, opener="", template="chat"):
    tokenizer = tiny.make_tokenizer()
    chat = tiny.CHAT.replace("assistant: {% endif", f"assistant: {opener}{{% endif")
    tokenizer.chat_template = chat.replace("{{ m.content }}", OWN_MARKS)
    texts = list(map(Prompter(tokenizer, template).with_thought_marked, responses))
    return Grader().grade(texts, [{"answer": "31"}] * len(texts))


@pytest.mark.parametrize(
    ("opener", "closer"),
    [("<seed:think>", "</seed:think>"), ("<think>\nOkay, let me think.", "</think>"), ("<muse>\n", "<done>")],
)
def test_a_thought_that_the_prompt_opened_must_be_closed(opener, closer):
    assert verdicts(["It is 31", f"It is 30{closer}It is 31", f"It is 31{closer}"], opener) == [False, True, False]


def test_marks_are_taken_from_the_template():
    assert verdicts(["It is 31", "<muse>It is 31", "<muse>\\boxed{30}<done>31"]) == [True, False, True]


@pytest.mark.parametrize(
    ("opener", "template", "is_open"),
    [
        ("<think>\n\n</think>\n\n", "chat", False),
        ("", "chat:{question} Begin with <think>.", False),
        ("", "{question} Reason in <think> tags.\nA:", False),
        ("", "{question} Reason in <think> </think> tags.\nA: <think>", True),
    ],
)
def test_a_mark_that_is_closed_or_only_named_opens_nothing(opener, template, is_open):
    assert verdicts(["It is 31"], opener, template) == [not is_open]

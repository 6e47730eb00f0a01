"""For each kind of gold, a changed spelling passes and a changed value does not. Numbers are in test_wordings.py."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cgpo_lightning.grading import Grader, solution_of
from cgpo_lightning.grading.kinds import read_gold
from cgpo_lightning.problems.task import Task
from cgpo_lightning.storage.tables import Row

FRAMES = st.sampled_from(["{}", "The answer is {}.", "Let me see.\nAnswer: {}", "<answer>{}</answer>", "\\boxed{{{}}}"])
LABELS = ["valid", "invalid", "clear", "lost card", "card", "New York", "York", "incorrect", "correct"]
VALUES = st.recursive(
    st.booleans() | st.integers(-9, 9) | st.text('ab {}"é', max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=6,
)


def problem(answer, question="What is it?", **columns):
    return Task().problem(Row({"question": question, "answer": answer} | columns, "row 1"))


@pytest.fixture(scope="module")
def check():
    def check(kind, asked, frame, right, wrong):
        assert read_gold(asked.answer, asked.question)[0] == kind
        responses = [frame.format(text) for text in (right, wrong, f"{wrong} or {right}", f"{right} or {wrong}")]
        assert grader.grade(responses, [asked.gold] * 4) == [True, False, False, False], responses

    with Grader() as grader:
        yield check


@given(st.integers(2, 9), st.integers(2, 9), st.sampled_from(["{1} + {0}x^{{{2}}}", "{0}*x**{2}+{1}"]), FRAMES)
def test_an_expression(check, factor, power, form, frame):
    asked = problem(f"{factor}*x**{power} + 1")
    check("expression", asked, frame, form.format(factor, 1, power), form.format(factor, 1, power + 1))


@given(st.permutations(range(4)), st.sampled_from(["{0}", "({0})", "{0}. {1}", "option {0}", "{1}"]), FRAMES)
def test_a_choice(check, order, form, frame):
    texts = ["red fox", "fox", "vitamin A", "an owl"]
    right, wrong = (form.format("ABCD"[n], texts[n]) for n in order[:2])
    check("choice", problem(order[0], choices=texts), frame, right, wrong)


@given(st.sampled_from([("E11.9", "E11.90"), ("v1.10", "v1.1"), ("S72.001A", "S72.1A"), ("AB-012", "AB-12")]), FRAMES)
def test_a_code_is_not_read_as_algebra(check, codes, frame):
    check("text", problem(codes[0]), frame, *codes)


def test_a_name_that_starts_with_a_letter_is_not_that_letter():
    responses = ["C++", "C#", "The grade is C+.", "A+C", "C"]
    assert Grader().grade(responses, [{"answer": "C"}] * 5) == [False, False, False, False, True]


@given(st.permutations(LABELS), st.sampled_from([str.upper, str.title, "**{}**".format, '"{}"'.format]), FRAMES)
def test_a_label(check, labels, spell, frame):
    check("label", problem(labels[0]), frame, spell(labels[0]), spell(labels[1]))


@given(st.booleans(), *[st.sampled_from([("no", "yes"), ("False", "True"), ("NO", "YES")])] * 2, FRAMES)
def test_yes_or_no(check, truth, golds, words, frame):
    check("yes or no", problem(golds[truth]), frame, words[truth], words[not truth])


@given(
    st.lists(st.integers(-99, 99), min_size=3, max_size=6, unique=True),
    *[st.sampled_from([", ", " ", "; ", ","])] * 2,
    st.sampled_from([lambda items: items[::-1], lambda items: items[1:], lambda items: [*items[:-1], 100.5]]),
    FRAMES,
)
def test_a_list(check, items, gold_gap, gap, change, frame):
    asked = problem(gold_gap.join(map(str, items)), "Put them in order.")
    check("list", asked, frame, gap.join(map(str, items)), gap.join(map(str, change(items))))


@given(st.dictionaries(st.sampled_from("abc"), VALUES), VALUES, st.sampled_from("abc"), st.sampled_from([None, 2]))
def test_json(check, gold, value, key, indent):
    changed = gold | {key: [gold.get(key), value]}
    right, wrong = (json.dumps(dict(reversed(d.items())), indent=indent) for d in (gold, changed))
    check("JSON", problem(json.dumps(gold, ensure_ascii=False)), "```json\n{}\n```", right, wrong)


@given(st.integers(-(10**6), 10**6), st.integers(1, 300), st.sampled_from([str.upper, str.lower]), FRAMES)
def test_a_numeral_as_text(check, number, change, spell, frame):
    check("text", problem(hex(number)), frame, spell(hex(number)), spell(hex(number + change)))


@given(st.text(")]>", min_size=1, max_size=6), st.sampled_from(")]>"), st.sampled_from(["", " "]), FRAMES)
def test_symbols_as_text(check, symbols, extra, gap, frame):
    check("text", problem(" ".join(symbols)), frame, gap.join(symbols), gap.join(symbols + extra))


@pytest.mark.parametrize(
    "wrong", ['{"a": true}', '{"a": "1"}', '{"a": 2, "a": 1}', '{"b": {"a": 1}', '{"a": 1, "b": null}']
)
def test_json_that_is_only_close_is_wrong(wrong):
    assert Grader().grade([wrong, '{"a": 1.0}'], [{"answer": '{"a": 1}'}] * 2) == [False, True]


@pytest.mark.parametrize(
    ("asked", "solution"),
    [
        (problem("lost_card"), "lost_card"),
        (problem("No"), "No"),
        (problem("{}"), "{}"),
        (problem("tin", choices=["oak", "tin"]), "B. tin"),
        (problem("A C", choices=["zinc", "oak", "tin"]), "A. zinc\nC. tin"),
        (problem("(B)", "Which?\n(A) oak\n(B) tin"), "B. tin"),
        (problem("12"), None),
        (problem("x + 1"), None),
        (Task(checker=max).problem(Row({"question": "Why?", "answer": "yes"}, "")), None),
    ],
)
def test_a_gold_that_is_a_response_is_its_own_solution(asked, solution):
    assert solution_of(asked) == solution
    assert not solution or Grader().grade([solution], [asked.gold]) == [True]

"""Written sums: which are false, and what the search does about them."""

import re
from fractions import Fraction
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.problems.thoughts import after_thinking
from cgpo_lightning.recipes.best_first import BestFirst
from cgpo_lightning.recipes.exploring import Response
from cgpo_lightning.recipes.sums import written_sums


@pytest.mark.parametrize(
    ("text", "corrections"),
    [
        ("3 + 4 = 8\n8 * 2 = 16.", ["7", None]),
        ("Steps:\n- 3 + 4 = 8 apples", ["7"]),
        ("So, $1,200 - $200 = $900.", ["1000"]),
        ("(2 + 3) * 4 = 21, 2 + 3 x 4 = 14", ["20", None]),
        ("$3 \\times 4 = 13$ and 8 ÷ 5 = 1.", ["12", "1.6"]),
        ("<<3*4=13>>13", ["12"]),
        ("10 / 3 = 3.33, 20 / 3 = 6.67, 20 / 3 = 6.5", [None, None, "6.67"]),
        ("0.1 + 0.2 = 0.3, 3 - 5 = -2, 3 - 5 = 2", [None, None, "-2"]),
        ("0.1 + 0.2 = 0.5, and 1 / 300 = 0.3", ["0.3", "0.0033"]),
        ("1. **3 + 4 = 8**, so x = 8 + 1 = 10 and \\( 2 \\cdot 3 = 5 \\).", ["7", "9", "6"]),
    ],
)
def test_a_false_sum_gets_its_true_result(text, corrections):
    assert [found.correction for found in written_sums(text)] == corrections


@pytest.mark.parametrize(
    "text",
    [
        *("5 apples + 3 + 2 = 10", "x + 3 + 2 = 9", "2 + 3 = 1 + 4", "-3 + 5 = 2", "2^3 + 1 = 9", "3! + 1 + 1 = 8"),
        *("10 / 3 = 3 remainder 1", "10 / 3 = 3 R1", "1/2 = 50%", "1 1/2 + 2 = 3.5", "7 / 2 = 3 1/2", "4 / 8 = 1/2"),
        *("20% of 50 + 10 = 20", "9 + 5 = 2 (mod 12)", "3 + 4 = 2x", "2(3 + 4) = 14", "3 / 0 = 1", "2 + 3) = 10"),
        *(
            "600 + 900 = 1{,}500",
            "600 + 900 = 1,\\!500",
            "600 + 900 = 1\\,500",
            "10/3 = 3.\\overline{3}",
            "3 ÷ 1/4 = 12",
        ),
        *("$17 \\div 5 = 3$ with a remainder of 2", "17 / 5 = 4 buses (rounded up)", "$5 + 4 = 2$ (mod 7)"),
        *("12 + 8 = 2 + x", "100 - 20 = 4 (x + 1)", "10 \u2013 3 + 2 = 9", "x \\pm 2 + 1 = 5", "25 * 8 = $2.00"),
        *("45 + 15 = 1 hour", "9 + 5 = 2 pm", "Days 1-5 = 50 pages", "In base 2, 1 + 1 = 10", "6 / 1/2 = 12"),
        *("4:30 + 1 = 5:30", "500 * 4 = 2 thousand", "\\frac{1}{2} * 4 + 1 = 3", "3 / 6 = \\frac{1}{2}"),
        *("2 * 3 = 6 = 2 + 4 - x", "sqrt(9 + 16) = 5", "√(9 + 16) = 5", "1 000 + 5 = 1 005", "1.000 + 500 = 1.500"),
    ],
)
def test_a_sum_that_can_be_read_in_another_way_is_never_called_false(text):
    assert not any(found.correction for found in written_sums(text))


@given(st.lists(st.tuples(st.sampled_from("+-*/"), st.integers(1, 999)), min_size=1, max_size=4), st.integers(0, 99))
@example([("+", 1), ("/", 125)], 1)
@example([("/", 342), ("/", 506), ("/", 578)], 1)
def test_a_corrected_sum_is_true(steps, first):
    left = f"{first}" + "".join(f" {operator} {number}" for operator, number in steps)
    [found] = written_sums(f"{left} = 99999999999999999")
    value = eval(re.sub(r"\d+", r"Fraction(\g<0>)", left))
    assert abs(Fraction(found.correction) - value) <= Fraction(1, 200)
    again = [one.correction for one in written_sums(f"{left} = {found.correction}.")]
    # Some languages read 1.008 as 1,008, and no number of over nine decimals is read.
    is_passed_over = re.fullmatch(r"-?([1-9]\d{0,2}\.\d{3}|\d+\.\d{10,})", found.correction)
    assert again == ([] if is_passed_over else [None])
    if found.working:
        *earlier, last = re.sub(r"[\d.]+", r"Fraction('\g<0>')", found.working.removeprefix(": ")).split("; ")
        assert len(earlier) == len(steps) - 1 and all(eval(step.replace("=", "==")) for step in earlier)
        assert eval(last) == value


@pytest.mark.parametrize(
    ("text", "corrected"),
    [
        (" So 12 + 7 + 7 = 24.", " So 12 + 7 + 7: 12 + 7 = 19; 19 + 7 = 26."),
        ("<think>Hm.</think> (2+3)*4=9.", "<think>Hm.</think> (2+3)*4: 2 + 3 = 5; 5 * 4=20."),
        ("3 + 4 = 8.", "3 + 4 = 7."),
        ("10 / 3 * 3 = 4.", "10 / 3 * 3 = 10."),
        ("1 - 3 + 9 = 4.", "1 - 3 + 9 = 7."),
    ],
)
def test_a_correction_can_do_a_long_sum_one_operation_at_a_time(text, corrected):
    assert search(adds_working=True).send(response(text)).text == corrected
    assert ";" not in search().send(response(text)).text


def response(text, given=0, score=0):
    """Each character is a token, whose one alternative costs less the later it stands."""
    ids = [*map(ord, text), 0]
    alternatives = [{token: 0, 1: 1 - place / 100} for place, token in enumerate(ids)]
    return Response(ids, given, score, alternatives[given:], [*text, "<end>"], after_thinking(text))


def search(answer="7", checks_sums=True, adds_working=False):
    problem = Problem("How many?", {"answer": answer})
    starts = BestFirst(32, True, checks_sums, {problem.id: 0}, adds_working)(SimpleNamespace(problem=problem))
    next(starts)
    return starts


def test_the_search_corrects_a_false_sum_at_once_and_forks_neither_a_result_nor_what_follows_a_false_one():
    starts = search()
    assert starts.send(first := response("3 * 4 = 7\nSo 7", score=1)).text == "3 * 4 = 12\n" and not first.right
    forks = [starts.send(response("3 * 4 = 12\nSo 12", given=11))]
    while len(forks) < 14:
        forks.append(starts.send(Response([0], 1, 0, [], ["<end>"])))
    assert sorted(len(fork.ids) - 1 for fork in forks) == [*range(8), *range(11, 17)]


def test_a_fork_that_guesses_the_answer_is_not_right():
    starts = search()
    starts.send(response("3 * 4 = 12\nSo 12"))
    starts.send(guess := response("3 * 4 = 12\nSo 7", given=15, score=1))
    starts.send(other_sign := response("3 - 10 = -7\nSo 7", given=3, score=1))
    assert not guess.right and not other_sign.right
    with pytest.raises(StopIteration):
        starts.send(response("3 + 4 = \\boxed{7}, after 2 days", given=3, score=1))


def test_a_thought_may_take_a_false_sum_back():
    assert not search().send(response("<think>3 + 4 = 8, or")).text
    assert search().send(response("<think>Hm.</think> 3 + 4 = 8.")).text == "<think>Hm.</think> 3 + 4 = 7."
    with pytest.raises(StopIteration):
        search().send(response("<think>3 + 4 = 8? No.</think>3 + 4 = 7", score=1))


@pytest.mark.parametrize("options", [{"answer": "even"}, {"checks_sums": False}])
def test_sums_are_checked_only_where_the_answer_is_a_number_and_the_option_is_on(options):
    with pytest.raises(StopIteration):
        search(**options).send(response("3 * 4 = 7", score=1))

"""Answers as people and models really word them. The verdicts here are model-labelled."""

import json
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.grading import Grader, require_judgeable
from cgpo_lightning.problems.task import read_problems

# A response, the gold answers that it matches, and those that it does not.
CASES = [
    (r"<think>maybe 5</think> <answer> 7\sqrt{2} </answer>", [r"\sqrt{98}"], ["5", "7", "2"]),
    ("<answer>-4</answer> I used 3 steps.", ["-4"], ["4", "3"]),
    ("The answer is 41. Note that this answer is smaller than 50.", ["41"], ["50"]),
    ("The answer is 41!\nI hope my answer is clear.", ["41"], []),
    ("Final answer: Oslo\nThis answer is well known.", ["Oslo"], ["known"]),
    ("To see if the answer is right, add 20 and 21, which gives 41.", ["41"], ["20"]),
    ("The answer is not 6. Adding again gives 7", ["7"], ["6"]),
    ("Answer: Over 6 weeks he saves $90 in all.", ["90"], ["6"]),
    ("Answer: He saves 90 dollars in 6 weeks.", ["90"], ["6"]),
    ("**Answer:** The **14** boxes fill 2 vans.", ["14"], ["2"]),
    ("The answer is 12 because 3 times 4 is not 13", ["12"], ["13", "3"]),
    ("The answer is 5 apples or 6 apples.", [], ["5", "6"]),
    ("The answer is:\n\n$$x^2 + 1$$\n\nIt took 3 steps.", ["1 + x^2"], ["3"]),
    (r"$a = \boxed{2}, \; b = \boxed{-7}$", ["2, -7"], ["-7"]),
    (r"\boxed{1} \qquad \text{or} \qquad \boxed{6}", ["1, 6", "$1$;$6$", "$6$ and $1$"], ["6"]),
    (r"\boxed{6}", [], ["$1$;$6$", "$1$, $6$", "1;$6$"]),
    ("The answer is 4.1E-3", ["0.0041", r"4.1 \times 10^{-3}"], ["4.1", "0.0042"]),
    ("So it is 6 × 10⁻⁹ metres.", ["6e-9", "0.000000006"], ["7e-9", "6", "0"]),
    (r"\boxed{\frac{2}{7^{50}}}", [r"2 \cdot 7^{-50}"], [r"\frac{3}{7^{50}}", "0"]),
    ("The answer is 19 (sheep)", ["19", "19 (black sheep)", "19 sheep"], ["91 (sheep)"]),
    (r"\boxed{5 \text{ cm}}", ["5", "5 cm", "5 centimetres"], ["5 m", r"5 \text{ km}"]),
    ("The best choice is (C), not the others.", ["C", r"\text{(C)}"], ["A"]),
    ("**Answer: D. 17**", ["D"], ["B"]),
    (r"\boxed{\text{(E) } 30}", ["E", "30"], ["A"]),
    ("The answer is A or B.", [], ["A", "B"]),
    ("A cat is a mammal, so option C.", ["C"], ["A"]),
    ("A. red\nB. green\nC. blue", [], ["A", "B", "C"]),
    ("The answer is 7.5 percent", ["7.5", r"7.5\%", "0.075"], ["75"]),
    ("The answer is 5√3.", [r"5\sqrt{3}", r"\sqrt{75}"], ["5", "3"]),
    ("So the volume is 36π cm³", [r"36\pi"], ["36", "3"]),
    ("The answer is 64 m².", ["64"], ["2", "4096"]),
    ("It is 72°", ["72", r"72^\circ", "７２"], []),
    ("She needs 4 2/3 cups of flour.", ["14/3", r"4\frac{2}{3}"], ["2/3", "4", "3"]),
    ("The answer is 1¾", ["1.75"], ["13/4"]),
    ("About $1.2 billion was spent.", ["1200000000", "1,200 million"], ["1.2"]),
    ("The answer is 8:20 pm.", [r"8:20 \text{ p.m.}", "20:20", "8:20"], ["8:20 a.m.", "4:10 p.m.", "0.4"]),
    (r"\boxed{2:4:10}", ["1:2:5"], ["1:5:2"]),
    ("The ratio is 2:3", ["2/3", "4:6"], ["3:2"]),
    (r"\boxed{3x+2}", ["2+3x"], ["3x+2m", "3x+2s"]),
    (r"\boxed{1-2i}", [r"1-2\mathrm{i}"], ["-1", "1"]),
    (r"\boxed{2}", [], ["2ab", "2x", r"2\mathrm{e}", r"2\pi"]),
    (r"\boxed{3\sqrt{2} \text{ cm}}", [r"\sqrt{18}"], ["3"]),
    ("[THINK]The answer is 8", [], ["8"]),
    ("<|channel|>analysis<|message|>The answer is 8", [], ["8"]),
    ("<thinking>It is 8.</thinking>It is 9<eos>", ["9"], ["8"]),
    ("The answer is the Apollo 11.", ["Apollo 11"], ["Apollo 13", "Gemini 11"]),
    ("Answer: yes, it does.", ["Yes"], ["no"]),
    ("The answer is Washington, D.C.", ["washington d.c."], []),
    ("The answer is 31, not 29.", ["31"], ["29"]),
    ("The answer is 31 instead of 29.", ["31"], ["29"]),
    ("The answer is less than 31.", [], ["31"]),
    ("The answer is 31 when n = 4.", ["31"], ["4"]),
    ("The answer is 31 cakes with 2 to spare.", ["31"], ["2"]),
    ("Answer: 31\nThe answer is found by adding 2 to 29.", ["31"], ["29"]),
    ("The answer is C.\nWrong answer: D", ["C"], ["D"]),
    ("## Final Answer\nShe saves $31 for the 3 trips.", ["31"], ["3"]),
    ('{"reason": "2 + 29", "answer": "31"}', ["31"], ["29"]),
    ("So the rope is 7 metres long.", ["7", "7 m"], ["7 cm", "7 m^2"]),
    ("The answer is 40 mph.", ["40", "40 miles per hour"], ["40 km/h"]),
    ("The answer is 9°F.", ["9", "9 degrees Fahrenheit"], ["9°C"]),
    ("The answer is 5 cents.", ["5"], ["$5"]),
    ("The answer is $3 Million.", ["3000000", "$3M"], ["3"]),
    ("The answer is negative 6.", ["-6"], ["6"]),
    ("The answer is 6 and a half.", ["6.5"], ["6"]),
    ("The side is sqrt(7).", [r"\sqrt{7}"], ["7"]),
    ("The answer is 1999-04-07.", ["1999-4-07"], ["1999-07-04", "1988"]),
    (r"\boxed{x = 1 \text{ or } x = 4}", [], ["4"]),
    ("The answer is Rome, Milan, or Turin.", [], ["Rome"]),
    ("No.\n\nThe passage says otherwise.", ["False", "no"], ["True", "yes"]),
    ("The answer is St. Petersburg.", ["St. Petersburg"], []),
    ("I would go with D.", ["D"], ["A"]),
    ("The answer is $2k+2$.", ["2+2k"], ["2002"]),
    ("D is incorrect.", [], ["D"]),
]
NOT_READ = [
    "Final answer: fifty",
    "36 is 15% of 240.",
    "The tank holds 24 L of water, which is 3/5 of 40.",
    r"\boxed{\pm 7}",
    "April comes after March.",
]
"""The right responses of wordings.jsonl that count as wrong. No wrong one passes."""


@pytest.fixture(scope="module")
def grader():
    with Grader() as grader:
        yield grader


def test_known_verdicts(grader):
    cases = [(response, gold, gold in right) for response, right, wrong in CASES for gold in (*right, *wrong)]
    verdicts = grader.grade([case[0] for case in cases], [{"answer": case[1]} for case in cases])
    assert [case for case, verdict in zip(cases, verdicts, strict=True) if verdict != case[2]] == []


def test_wordings_with_their_questions(grader):
    problems = read_problems(str(Path(__file__).with_name("wordings.jsonl")))
    verdicts = grader.grade([p.row["response"] for p in problems], [p.gold for p in problems])
    missed = [p.row["response"] for p, verdict in zip(problems, verdicts, strict=True) if verdict != p.row["correct"]]
    assert missed == NOT_READ


@pytest.mark.parametrize(
    ("choices", "right", "wrong"),
    [
        (["6", "8", "9"], ["So she pays $8.", r"\boxed{8.0}"], ["She has 8 - 3 = 5 left.", r"\boxed{8 + 1}"]),
        (["iron", "zinc", "tin"], ["It must be zinc."], ["It is not zinc.", "Zinc is softer, so I choose A."]),
    ],
)
def test_a_choice_can_be_named_by_its_text(grader, choices, right, wrong):
    golds = [{"answer": "B", "choices": json.dumps(choices)}] * len(right + wrong)
    assert grader.grade(right + wrong, golds) == [True] * len(right) + [False] * len(wrong)


def mixed(number, form):
    whole, part = divmod(Fraction(number), 1)
    return form.format(whole, part.numerator, part.denominator) if part and whole > 0 else f"{number:f}"


SPELLINGS = [
    "{:f}".format,
    "{:,f}".format,
    "{:e}".format,
    "{:f} km".format,
    "{:f} (pears)".format,
    "{:f}°".format,
    lambda n: f"{n:f}".translate(str.maketrans("0123456789-", "０１２３４５６７８９−")),
    lambda n: "{} \\times 10^{{{}}}".format(*f"{n:e}".split("e")),
    lambda n: f"{n / 10**6:f} million",
    lambda n: "{}/{}".format(*n.as_integer_ratio()),
    lambda n: mixed(n, "{} {}/{}"),
    lambda n: mixed(n, "{}\\frac{{{}}}{{{}}}"),
    lambda n: f"\\${n:,f}" if n >= 0 else f"-\\${-n:,f}",
]
FRAMES = [
    "{}",
    "The answer is {}.",
    "\\boxed{{{}}}",
    "<answer>{}</answer>",
    "Answer: after 2 days it is {} in all",
    "3 + 4 gives {}",
]


@settings(max_examples=400)
@given(
    st.integers(-(10**6), 10**6),
    st.integers(-4, 4),
    *[st.sampled_from(SPELLINGS)] * 2,
    st.sampled_from(FRAMES),
    st.sampled_from([-1, 1, 10]),
)
def test_a_number_in_any_spelling_passes_and_a_changed_one_fails(
    grader, digits, exponent, spell, spell_gold, frame, change
):
    number, other = (Decimal(n).scaleb(exponent) for n in (digits, digits + change))
    responses = [frame.format(spell(n)) for n in (number, other)]
    assert grader.grade(responses, [{"answer": spell_gold(number)}] * 2) == [True, False], (
        responses,
        spell_gold(number),
    )


@pytest.mark.parametrize(
    "answer",
    [
        "SELECT name FROM users WHERE age > 30",
        "select count(*) from t",
        "def f(x):\n    return 30",
        "The war ended because both sides had run out of money, and their men refused to march for another 30 days.",
    ],
)
def test_what_the_grader_cannot_judge_is_refused(answer):
    with pytest.raises(CGPOError, match=r"row 3: its answer is .*data\.checker"):
        require_judgeable({"answer": answer}, "row 3")


@pytest.mark.parametrize(
    "answer", ["[0, 1]", "{1, 2}", "Select Committee", "Long working.\n" * 20 + "#### 4", r"\text{even}"]
)
def test_maths_and_short_text_are_taken(grader, answer):
    require_judgeable({"answer": answer}, "row 3")
    assert grader.grade([answer], [{"answer": answer}]) == [True]

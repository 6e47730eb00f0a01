import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.grading import Grader, symbolic

ENDLESS = r"\boxed{9^{9^{9^{9}}} + 1}"

RIGHT = [
    ("So 5 + 3 = 8.\nThe answer is: 1,000", "1000"),
    ("The answer is 1000.", "He has 10 * 100 = <<10*100=1000>>1000.\n#### 1,000"),
    ("First 3, then 4.\n#### 18\nQuestion: what is 2 + 2", "18"),
    ("#### Step 1\nShe has 3.\n#### Step 2\nShe ends with 18 eggs.", "18"),
    ("#### 18 eggs", "18"),
    (r"\boxed{5}, no, wait: \boxed{6}. That took 2 tries.", "6"),
    (r"Put it in \boxed{}. The answer is 4", "4"),
    (r"It is $\boxed 4$.", "4"),
    (r"<think>\boxed{3}</think>It is 4.", "4"),
    (r"\boxed{3}</think> The answer is 4", "4"),
    ("The answer is 18 dollars, from 9 eggs.", "18"),
    ("The answer is 18 (9 x 2).", "18"),
    ("The answer is $18 ($20 - $2)", "18"),
    ("The answer is 2 (x + 1)", "2x + 2"),
    ("**Final Answer:** $18.00", "18"),
    ("The final answer is\n$$\n\\frac{3}{4}\n$$", "0.75"),
    ("3 - 10 = -7", "-7"),
    ("The answer is \u22127", "-7"),
    ("The answer is 7", "007"),
    ("The answer is 0.5", "1/2"),
    ("The answer is 1/2", "0.5"),
    ("So we get 1 / 2", "0.5"),
    (r"\boxed{0.3333333}", r"\frac13"),
    (r"The answer is: 2\sqrt{3}", r"\sqrt{12}"),
    (r"\boxed{(3, \pi/2)}", r"So $r = 3$, giving $\boxed{\left( 3, \frac{\pi}{2} \right)}.$"),
    (r"\boxed{1 + x^2 + 2x}", "$(x+1)^2$"),
    (r"$\boxed{2}$ and $\boxed{1}$", "1, 2"),
    ("The answer is 5 or 3", "3 and 5"),
    ("The answer is 1000", "1\u00a0000"),
    ("The answer is -$5.", "-5"),
    ("The answer is 18<|im_end|>", "18"),
    (r"\boxed{10080}", r"10,\!080"),
    (r"\boxed{90}", r"90^\circ"),
    (r"\boxed{18 \text{ eggs}}", "18"),
    (r"\boxed{C}", r"\text{(C)}"),
    ("The answer is paris. It lies on the Seine.", "Paris"),
    (r"\boxed{\text{New York}}", "New York"),
    ("Paris", "Paris"),
    ("先算 3 个，所以答案是 42。", "42"),
    ("答案：北京", "北京"),
]
WRONG = [
    ("", "0"),
    ("I do not know.", "0"),
    ("<think>The answer is 4", "4"),
    ("<think>The answer is 4</think>", "4"),
    ("<think>The answer is 4</think>The answer is 5", "4"),
    ("The answer is 1,000", "1"),
    ("The answer is -4", "4"),
    ("The answer is 3 (1 + 2)", "9"),
    ("The answer is 4.5", "4"),
    ("The answer is 1/2", "2"),
    (r"The answer is 2\sqrt{3}", "2"),
    ("It is 10 - 4", "4"),
    ("It is 10 - 4", "6"),
    ("It is 4, so in all 5", "4"),
    ("The answer is 5", "He has 5, less 1.\n#### 4"),
    (r"\boxed{4} or \boxed{5}", "5"),
    ("The answer is 4 or 5", "4"),
    ("The answer is 5", "3 and 5"),
    (r"\boxed{12", "12"),
    (r"\boxed{0.33}", r"\frac13"),
    (r"\boxed{(2, 1)}", "(1, 2)"),
    ("The answer is 12345678901234567891", "12345678901234567890"),
    (r"\boxed{Pairs}", "Paris"),
    ("\ud800 \x00 $$ \\boxed{{{", "4"),
]


def grade(grader, cases):
    return grader.grade([response for response, _ in cases], [{"answer": answer} for _, answer in cases])


def helpers(parent=None):
    children = psutil.Process(parent).children()
    return [child for child in children if child.status() != "zombie" and "symbolic_worker" in str(child.cmdline())]


def test_known_verdicts_in_silence(capfd):
    cases = RIGHT + WRONG
    with Grader() as grader:
        verdicts = grade(grader, cases)
    assert [case for case, verdict in zip(cases, verdicts, strict=True) if verdict != (case in RIGHT)] == []
    assert capfd.readouterr() == ("", "")


def test_verdicts_on_plain_numbers_equal_math_verifys():
    numbers = ["0", "7", "007", "-7", "7.0", "7.50", "7.5", "7.00002", "1,000", "1000", "1,234,567.5", "-0.25"]
    forms = ["The answer is: {}", "So 2 + 3 = {}", "It costs ${}.", "2 and 3\n#### {}", "A: {}"]
    checker = symbolic.SymbolicChecker()
    verdicts = []
    for gold, number, form in itertools.product(numbers, numbers, forms):
        if "$" in form and number.startswith("-"):
            continue
        verdicts += grade(Grader(), [(form.format(number), gold)])
        assert verdicts[-1] is checker.equal(f"${gold}$", f"${number}$"), (gold, form.format(number))
    checker.close()
    assert set(verdicts) == {True, False}


def test_helpers_start_only_when_needed_are_reused_and_end_with_close():
    before = helpers()
    with Grader() as grader:
        assert grade(grader, [("The answer is 4", "4")]) == [True]
        assert helpers() == before
        assert grade(grader, [("The answer is 2^2", "4")]) == [True]
        started = helpers()
        assert len(started) == len(before) + 1
        assert grade(grader, [("The answer is 3^2", "4")]) == [False]
        assert helpers() == started
    assert helpers() == before


def test_endless_answer_is_wrong_and_grading_goes_on_outside_the_main_thread(monkeypatch):
    monkeypatch.setattr(symbolic, "SECONDS_PER_ANSWER", 1.0)
    with Grader() as grader, ThreadPoolExecutor(1) as thread:
        assert thread.submit(grade, grader, [(ENDLESS, "4")]).result() == [False]
        assert helpers() == []  # the limit ended it
        assert thread.submit(grade, grader, [(r"\boxed{2^2}", "4")]).result() == [True]


def test_helper_killed_from_outside_is_an_error_and_not_a_wrong_answer():
    with Grader() as grader:
        grade(grader, [("2^2", "4")])
        helpers()[0].kill()
        with pytest.raises(CGPOError, match="helper process ended"):
            grade(grader, [("3^2", "4")])


def test_unguarded_script_runs_once_and_leaves_nothing_when_killed(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from cgpo_lightning.grading import Grader\n"
        "grader = Grader()\n"
        "print(grader.grade(['2^2'], [{'answer': '4'}]), flush=True)\n"
        "input()\n"
    )
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"[True]\n"
        (helper,) = helpers(parent.pid)
        parent.kill()
        assert parent.stdout.read() == b""
    psutil.wait_procs([helper], timeout=5)
    assert not helper.is_running() or helper.status() == "zombie"


def test_problem_without_a_gold_is_refused():
    with pytest.raises(CGPOError, match="no `answer`"):
        Grader().grade(["4"], [{}])

"""Tell the two kinds of code problem apart."""

from collections.abc import Mapping

from cgpo_lightning.grading import leetcode, livecodebench


def is_code(gold: Mapping[str, str]) -> bool:
    return "entry_point" in gold or "public_test_cases" in gold


def validate_tests(gold: Mapping[str, str]) -> None:
    """Raise a CGPOError if a code problem's tests cannot be read."""
    if "entry_point" in gold:
        leetcode.validate(gold)
    else:
        livecodebench.read_suite(gold)


def passes_tests(response: str, gold: Mapping[str, str]) -> bool:
    """Raises OutOfTime if the program does."""
    return (leetcode.passes if "entry_point" in gold else livecodebench.passes)(response, gold)

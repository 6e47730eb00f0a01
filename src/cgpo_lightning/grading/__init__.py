"""Is a response right? By its final answer, by running its tests in a sandbox, or by a user's checker."""

from cgpo_lightning.grading.grader import (
    Gold,
    Grader,
    Verdicts,
    can_be_right,
    check_gradable,
    grader_identity,
    grader_name,
    is_judgeable,
    require_gradable,
    require_judgeable,
    solution_of,
)
from cgpo_lightning.problems.checker import checker_options

__all__ = [
    "Gold",
    "Grader",
    "Verdicts",
    "can_be_right",
    "check_gradable",
    "checker_options",
    "grader_identity",
    "grader_name",
    "is_judgeable",
    "require_gradable",
    "require_judgeable",
    "solution_of",
]

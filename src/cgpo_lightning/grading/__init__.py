"""Is a response right? Maths by its final answer, code by running its tests in a sandbox."""

from cgpo_lightning.grading.grader import Gold, Grader, check_gradable

__all__ = ["Gold", "Grader", "check_gradable"]

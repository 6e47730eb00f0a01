"""Is a response right? Maths by its final answer, code by running its tests in a sandbox."""

from cgpo_lightning.grading.grader import Gold, Grader, can_be_right, check_gradable, grader_identity

__all__ = ["Gold", "Grader", "can_be_right", "check_gradable", "grader_identity"]

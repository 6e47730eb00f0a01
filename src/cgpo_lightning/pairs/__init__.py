"""Pair files: their schema, their summary, and reading them for training."""

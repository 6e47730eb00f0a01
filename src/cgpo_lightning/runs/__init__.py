"""A run: its state and rounds, the checks before it, what its checkpoints record, and its accuracy."""

"""The page of a run or a pairs file, and the analyses on it."""

"""SVAMP, split so that the variations of one story stay on one side."""

import json
import random
import re

import numpy as np
from scipy.sparse.csgraph import connected_components

SIMILAR = 0.5
"""Two problems are near-twins if they share this part of their words."""


def write_splits(source, folder):
    """The paths of a training and a test file, of about half of the problems each."""
    rows = json.loads(source.read_text())
    questions = [f"{row['Body'].strip().removesuffix('.')}. {row['Question']}" for row in rows]
    words = [set(re.findall("[a-z]+", question.lower())) for question in questions]
    _, stories = connected_components(np.array([[len(a & b) >= SIMILAR * len(a | b) for b in words] for a in words]))
    order, training = random.Random(0).sample(range(stories.max() + 1), stories.max() + 1), set()
    while np.isin(stories, list(training)).mean() < 0.5:
        training.add(order.pop())
    paths = folder / "svamp-train.jsonl", folder / "svamp-test.jsonl"
    for path, wanted in zip(paths, (True, False), strict=True):
        kept = [n for n, story in enumerate(stories) if (story in training) == wanted]
        path.write_text(
            "".join(json.dumps({"question": questions[n], "answer": rows[n]["Answer"]}) + "\n" for n in kept)
        )
    return paths

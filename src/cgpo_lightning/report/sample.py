"""The pairs that the browser shows: a seeded sample, each as JSON that is safe inside a script element."""

import heapq
import json
from typing import Any

import numpy as np
import pyarrow as pa

SEED = 0
MAX_PAIRS = 1000
MAX_BYTES = 8_000_000
TOKENS_BEFORE_FORK, TOKENS_FROM_FORK = 1500, 500
MAX_CHARACTERS, MAX_BRANCHES, MAX_TRIES = 8000, 12, 32


class Sample:
    """Give each pair a random rank, and keep the first in that order that fit MAX_PAIRS and MAX_BYTES."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(SEED)
        self._kept: list[tuple[float, int, bytes]] = []  # a heap with the last in rank on top
        self._bytes = 0
        self._cutoff = 1.0

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, batch: pa.RecordBatch) -> None:
        ranks = self._random.random(len(batch))
        for index in ranks.argsort():
            if ranks[index] >= self._cutoff:
                break
            (row,) = batch.slice(index, 1).to_pylist()
            # With no `<`, no text can close the script element or open a comment in it.
            card = json.dumps(_card(row), ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c").encode()
            heapq.heappush(self._kept, (-ranks[index], row["pair"], card))
            self._bytes += len(card)
            while len(self._kept) > MAX_PAIRS or self._bytes > MAX_BYTES:
                rank, _, card = heapq.heappop(self._kept)
                self._cutoff, self._bytes = -rank, self._bytes - len(card)

    def json(self) -> str:
        return f"[{b','.join(card for _, _, card in sorted(self._kept, key=lambda kept: kept[1])).decode()}]"


def _card(row: dict[str, Any]) -> dict[str, Any]:
    card = {"pair": row["pair"], "problem": row["problem_id"], "split": row["split"]}
    prompt = _text(row, "prompt", "prefix_ids")
    branches = {side: _text(row, side, f"{side}_ids") for side in ("chosen", "rejected")}
    sizes = {side: row[f"{side}_ids"] and len(row[f"{side}_ids"]) for side in branches}
    if row["built"]:
        card |= _fork(row)
        shared = "".join(row["response_tokens"][: row["fork"]])
        sizes = {side: len(row[f"{side}_confidences"]) for side in branches}
        card["whole"] = bool(shared) and len(row["prefix_ids"] or ()) == row["prompt_length"]
        if card["whole"]:
            branches = {side: text.removeprefix(shared) for side, text in branches.items()}
        prompt = row["question"] or prompt.removesuffix(shared)
    card |= {side: {"text": clip(text), "size": sizes[side]} for side, text in branches.items()}
    if labels := row["branch_labels"]:  # of a file that has no text for them, only the first of each label is known
        first = {
            labels.index(label): card[side]["text"]
            for side, label in (("chosen", True), ("rejected", False))
            if label in labels
        }
        texts = row["branch_texts"] or [first.get(n) for n in range(len(labels))]
        tree = [[label, clip(text)] for label, text in zip(labels, texts, strict=False) if text is not None]
        card |= {"tree": tree[:MAX_BRANCHES], "branches": len(labels)}
        prompt = row["question"] or prompt
    if len(tried := row["tried"] or ()) > 1:
        card["tried"] = [clip(text) for text in tried[:MAX_TRIES]]
    return card | {"question": clip(prompt)}


def _fork(row: dict[str, Any]) -> dict[str, Any]:
    fork, confidences = row["fork"], np.array(row["confidences"], np.float32)
    window = slice(max(0, fork - TOKENS_BEFORE_FORK), fork + TOKENS_FROM_FORK)
    step_starts = np.flatnonzero(confidences[1:] < np.float32(row["threshold"])) + 1
    candidates = zip(row["candidate_tokens"], row["candidate_probabilities"], row["candidate_rewards"], strict=True)
    return {
        "sample": row["sample"],
        "threshold": row["threshold"],
        "size": len(confidences),
        "fork": fork,
        "start": window.start,
        "tokens": row["response_tokens"][window],
        "confidences": [float(f"{confidence:.3g}") for confidence in row["confidences"][window]],
        "steps": len(step_starts) + 1,
        "stepAt": {int(at): step for step, at in enumerate(step_starts, 2) if window.start <= at < window.stop},
        "candidates": [[token, float(f"{chance:.3g}"), float(f"{reward:.7g}")] for token, chance, reward in candidates],
        "best": row["chosen_candidate"],
        "worst": row["rejected_candidate"],
    }


def _text(row: dict[str, Any], name: str, ids: str) -> str:
    return " ".join(map(str, row[ids] or ())) if row[name] is None else row[name]


def clip(text: str, most: int = MAX_CHARACTERS) -> str:
    extra, half = len(text) - most, most // 2
    return f"{text[:half]}\n[… {extra:,} characters not shown …]\n{text[-half:]}" if extra > 0 else text

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

WORDS = [" 12", " and", " Maria", " =", " add", " not", " is", " eggs", "and", ".", "\n", "", " 你好"]


def _pair(seed=0, *, tokens=None, fork=None, threshold=0.1, whole=False, **columns):
    """A built pair. With `whole`, as the DPO baseline stores it."""
    random = np.random.default_rng(seed)
    tokens = tokens or random.choice(WORDS, random.integers(1, 60)).tolist()
    confidences = random.beta(1, 0.4, len(tokens)).astype(np.float32)
    if fork is not None:
        confidences[fork] = 1e-9
    fork = int(confidences.argmin())
    shared, moved = "".join(tokens[:fork]), fork if whole else 0
    rewards = random.random(8)
    pair = {
        "problem_id": f"id{seed}",
        "question": f"Question {seed}?",
        "sample": 0,
        "prompt_length": 3,
        "prefix_ids": [1] * (3 + fork - moved),
        "prompt": f"Question {seed}?" + ("" if whole else shared),
        "response_tokens": tokens,
        "confidences": confidences.tolist(),
        "fork": fork,
        "candidate_tokens": [f" c{index}" for index in range(8)],
        "candidate_probabilities": sorted(random.dirichlet(np.ones(8)).tolist(), reverse=True),
        "candidate_rewards": rewards.tolist(),
        "chosen_candidate": int(rewards.argmax()),
        "rejected_candidate": int(rewards.argmin()),
        "threshold": threshold,
    }
    for side in ("chosen", "rejected"):
        rest = random.beta(1, 0.4, random.integers(0, 30)).astype(np.float32).tolist()
        rest = [confidence for confidence in rest if whole or confidence >= threshold]
        pair[f"{side}_confidences"] = [0.001, *rest]
        pair[f"{side}_ids"] = [2] * (moved + 1 + len(rest))
        pair[side] = (shared if whole else "") + f" c{pair[f'{side}_candidate']}" + " on" * len(rest)
    return pair | columns


@pytest.fixture
def pair():
    return _pair


@pytest.fixture
def save(tmp_path):
    def write(rows, name="pairs.parquet", summary=None, row_group_size=64):
        path = tmp_path / name
        if path.suffix == ".parquet":
            table = pa.Table.from_pylist(rows)
            if summary:
                table = table.replace_schema_metadata({"cgpo": json.dumps({"format_version": 1, "summary": summary})})
            pq.write_table(table, path, row_group_size=row_group_size)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture
def run(tmp_path, pair, save):
    """A finished run of 20 pairs, whose accuracy went from 40% to 47.5%."""
    summary = {"kept": 20, "dropped": {"equal rewards": 5}, "stop_quantile": 0.02, "responses": 25, "cut_off": 3}
    save([pair(seed, split="validation" if seed < 2 else "train") for seed in range(20)], summary=summary)
    (tmp_path / "config.yaml").write_text("model:\n  policy: owner/tiny\n  beta: 0.1\n")
    (tmp_path / "metrics.csv").write_text(
        "step,epoch,train/loss,val/loss,train/grad_norm,val/accuracy\n"
        "0,0,,,,0.4\n1,0,0.693,,nan,\n2,0,nan,,inf,\n3,0,0.61,,nan,\n3,0,,0.65,,0.475\n"
    )
    sizes = {"problems": 100, "responses": 400}
    outcome = {
        "before": {"value": 0.4, "low": 0.35, "high": 0.45, **sizes},
        "after": {"value": 0.475, "low": 0.42, "high": 0.53, **sizes},
        "difference": {"value": 0.075, "low": 0.02, "high": 0.13, "p_value": 0.004},
        "significantly_worse": False,
    }
    (tmp_path / "outcome.json").write_text(json.dumps(outcome))
    return tmp_path

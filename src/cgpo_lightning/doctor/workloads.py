"""Workloads for checks and benchmarks: ragged pairs of random tokens, and random models of real shapes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, MistralConfig, PreTrainedTokenizerFast

TEMPLATE_TOKENS = 24
WORKLOADS = {  # mean tokens in the prompt, in the kept response and in a branch; pairs a prompt
    "maths": (100, 90, 55, 1),
    "code": (600, 100, 50, 4),
    "reasoning": (100, 3000, 50, 1),
}
SHAPES: dict[str, dict[str, Any]] = {
    "7b": {},  # MistralConfig's defaults are Mistral-7B
    "r1-7b": {
        **{"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064},
        **{"num_attention_heads": 28, "num_key_value_heads": 4, "sliding_window": None},
    },
    "1.7b": {  # SmolLM2's
        **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "vocab_size": 49152},
        **{"num_key_value_heads": 32, "sliding_window": None, "tie_word_embeddings": True},
    },
    "small": {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 8},
    "toy": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4},
}


def make_pairs(
    workload: str, count: int, vocabulary: int, grouped: bool = False, seed: int = 0
) -> Iterator[dict[str, Any]]:
    """Yield pairs whose lengths are drawn around the workload's means, with the long tails that real ones have.

    Unless a problem's samples are `grouped`, each pair has its own prompt, as in a step drawn from a large set.
    """
    prompt_mean, kept_mean, branch_mean, samples = WORKLOADS[workload]
    rng, samples = np.random.default_rng(seed), samples if grouped else 1

    def tokens(mean: float, shape: float) -> list[int]:
        return rng.integers(10, vocabulary, max(1, round(rng.gamma(shape, mean / shape)))).tolist()

    template = rng.integers(10, vocabulary, TEMPLATE_TOKENS).tolist()
    for index in range(count):
        if index % samples == 0:
            prompt = template + tokens(prompt_mean - TEMPLATE_TOKENS, 10)
        yield {
            "problem_id": str(index // samples),
            "prompt_length": len(prompt),
            "prefix_ids": prompt + tokens(kept_mean, 2 if kept_mean < 1000 else 16),
            "chosen_ids": [4, *tokens(branch_mean - 1, 1.2)],
            "rejected_ids": [5, *tokens(branch_mean - 1, 1.2)],
        }


def save_random_model(folder: Path | str, shape: str, device: str = "cpu", **overrides: Any) -> str:
    """A Mistral with random bf16 weights, and a tokenizer whose words are w0, w1 and so on. Needs no network."""
    small = {} if shape.endswith("7b") else {"vocab_size": 1000, "num_key_value_heads": 2}
    config = MistralConfig(**SHAPES[shape] | small | overrides)
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w0").save_pretrained(folder)
    return str(folder)

"""The race's TRL sides, written as their users would write them, and the fork rule of its ablation."""

import json
import sys
import zlib
from pathlib import Path

import numpy as np


def random_token(confidences):
    """Seeded by the response, so that the build stays reproducible."""
    return zlib.crc32(np.float32(confidences).tobytes()) % len(confidences)


def set_up(model, problems, seed, root):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

    from cgpo_lightning import tune_process
    from cgpo_lightning.models.source import fastest_dtype
    from cgpo_lightning.problems.task import read_problems

    tune_process()  # the allocator's settings favour no side
    set_seed(seed)
    rows = [{"prompt": [{"role": "user", "content": p.question}], "answer": p.answer} for p in read_problems(problems)]
    config = {"output_dir": root, "use_cpu": True, "bf16": fastest_dtype(torch.device("cpu")) == torch.bfloat16}
    config |= {"gradient_checkpointing": False, "save_strategy": "no", "report_to": "none", "seed": seed}
    return (
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        AutoTokenizer.from_pretrained(model),
        rows,
        config,
    )


def verdicts(tokenizer, completion_ids, answers):
    """By our grader and our rule: a response that was cut off is not right."""
    from cgpo_lightning.grading import Grader

    texts = [tokenizer.decode(ids[:-1]) if ids[-1] == tokenizer.eos_token_id else "" for ids in completion_ids]
    with Grader() as grader:
        return grader.grade(texts, [{"answer": answer} for answer in answers])


def save(network, tokenizer, tokens, root):
    for part in (network, tokenizer):
        part.save_pretrained(Path(root, "run", "model"))
    Path(root, "tokens.json").write_text(json.dumps(tokens))


def sft(model, problems, limit, rate, seed, budget, root, cache):
    """Batched `generate`, then SFTTrainer on the right responses, with our rejection sampling's settings."""
    from datasets import Dataset
    from peers import Generator
    from trl import SFTConfig, SFTTrainer

    network, tokenizer, rows, config = set_up(model, problems, seed, root)
    if not Path(cache).exists():
        prompts = [
            tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in rows
        ]
        sampled = Generator(model, 64, "cpu", [tokenizer.eos_token_id])(prompts, [limit] * len(rows), 0.3)
        Path(cache).parent.mkdir(exist_ok=True)
        Path(cache).write_text(json.dumps([ids for ids, _, _ in sampled]))
    responses = json.loads(Path(cache).read_text())
    examples = [
        {"prompt": row["prompt"], "completion": [{"role": "assistant", "content": tokenizer.decode(ids[:-1])}]}
        for row, ids, right in zip(
            rows, responses, verdicts(tokenizer, responses, [r["answer"] for r in rows]), strict=True
        )
        if right
    ]
    arguments = SFTConfig(learning_rate=rate, num_train_epochs=1, per_device_train_batch_size=8, **config)
    SFTTrainer(network, arguments, train_dataset=Dataset.from_list(examples), processing_class=tokenizer).train()
    save(network, tokenizer, sum(map(len, responses)), root)


def grpo(model, problems, limit, rate, seed, budget, root, cache):
    """Eight problems of four samples in a step, at a constant rate, until the budget of tokens is spent."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    network, tokenizer, rows, config = set_up(model, problems, seed, root)
    lengths = []

    def reward(completion_ids, answer, **_):
        lengths.extend(map(len, completion_ids))
        return list(map(float, verdicts(tokenizer, completion_ids, answer)))

    class Budget(TrainerCallback):
        def on_step_end(self, arguments, state, control, **_):
            control.should_training_stop = sum(lengths) >= budget

    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 4}
    sampling = {"max_completion_length": limit, "temperature": 0.7, "use_vllm": False}
    arguments = GRPOConfig(learning_rate=rate, lr_scheduler_type="constant", **sizes, **sampling, **config)
    data = Dataset.from_list(rows)
    GRPOTrainer(
        network, reward, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[Budget()]
    ).train()
    save(network, tokenizer, sum(lengths), root)


if __name__ == "__main__":
    globals()[sys.argv[1]](*json.loads(sys.argv[2]))

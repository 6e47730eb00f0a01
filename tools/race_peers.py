"""The race's TRL side, as its users would write it: SFTTrainer on the solutions, or else GRPOTrainer."""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from cgpo_lightning import tune_process
from cgpo_lightning.grading import Grader
from cgpo_lightning.models.source import fastest_dtype
from cgpo_lightning.problems.task import read_problems
from cgpo_lightning.recipes.given import GivenSolutions


def turn(role, text):
    return [{"role": role, "content": text}]


def sft(network, tokenizer, problems, options, config):
    """Returns the tokens that it generated, which are none."""
    solutions = zip(problems, map(GivenSolutions(problems).of, problems), strict=True)
    rows = [
        {"prompt": turn("user", p.question), "completion": turn("assistant", text)} for p, text in solutions if text
    ]
    schedule = {"learning_rate": options.rate, "num_train_epochs": options.epochs, "warmup_steps": 4}
    arguments = SFTConfig(per_device_train_batch_size=8, **schedule, **config)
    SFTTrainer(network, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer).train()
    return 0


def grpo(network, tokenizer, problems, options, config):
    """Eight problems of four samples in a step, at a constant rate, until the budget is spent. Returns the tokens."""
    lengths = []

    def reward(completion_ids, index, **_):
        """By our grader and our rule: a response that was cut off is not right."""
        lengths.extend(map(len, completion_ids))
        texts = [tokenizer.decode(ids[:-1]) if ids[-1] == tokenizer.eos_token_id else "" for ids in completion_ids]
        with Grader() as grader:
            return list(map(float, grader.grade(texts, [problems[n].gold for n in index])))

    class Budget(TrainerCallback):
        def on_step_end(self, arguments, state, control, **_):
            control.should_training_stop = sum(lengths) >= options.budget

    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 4}
    sampling = {"max_completion_length": options.max_new_tokens, "temperature": 0.7, "use_vllm": False}
    arguments = GRPOConfig(learning_rate=options.grpo_rate, lr_scheduler_type="constant", **sizes, **sampling, **config)
    data = Dataset.from_list([{"prompt": turn("user", p.question), "index": n} for n, p in enumerate(problems)])
    GRPOTrainer(
        network, reward, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[Budget()]
    ).train()
    return sum(lengths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    kinds = {str: "model problems", int: "max_new_tokens budget seed epochs", float: "rate grpo_rate"}
    for kind, names in kinds.items():
        for name in names.split():
            parser.add_argument(f"--{name}", type=kind)
    options = parser.parse_args()
    tune_process()  # the allocator's settings favour no side
    set_seed(options.seed)
    config = {"output_dir": options.root, "use_cpu": True, "bf16": fastest_dtype(torch.device("cpu")) == torch.bfloat16}
    config |= {"activation_checkpointing": False, "save_strategy": "no", "report_to": "none", "seed": options.seed}
    network = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_kernels=False)
    parts = network, AutoTokenizer.from_pretrained(options.model), read_problems(options.problems), options, config
    tokens = (grpo if options.grpo_rate else sft)(*parts)
    for part in parts[:2]:
        part.save_pretrained(options.root / "run" / "model")
    (options.root / "tokens.json").write_text(json.dumps(tokens))


if __name__ == "__main__":
    main()

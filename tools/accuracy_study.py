"""Does CGPO raise accuracy? A toy study from scratch, through the public interface alone.

A small Llama learns chained arithmetic until about half of its answers are right. Each method then trains it, over
several seeds. Tune with `--split validation`; the test split is for the final table.
"""

import argparse
import contextlib
import json
import random
import time
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from cgpo_lightning.cli import main as cgpo
from cgpo_lightning.evaluation.results import read_outcomes
from cgpo_lightning.evaluation.statistics import accuracy, difference

TEMPLATE, RESPONSE_TOKENS = "{question}\n", 48
SIZES = {"train": 3000, "validation": 1000, "test": 2000}
METHODS = {
    "CGPO, rollouts": ["--data.reward=RolloutReward"],
    "CGPO, logits": ["--data.reward=LogitsReward"],
    "DPO on CGPO data": ["--data.reward=RolloutReward", "--data.branches=full"],
}
SETTINGS = ["--model.beta=3.0", "--model.learning_rate=3e-5", "--trainer.max_epochs=4"]


def draw_problem(rng):
    """Such as 31+14-27+8, worked as 31+14=45, 45-27=18, 18+8=26, #### 26."""
    total = rng.randint(10, 60)
    question, steps = str(total), []
    for _ in range(3):
        change = rng.choice([n for n in range(-39, 40) if n and 0 <= total + n < 100])
        question += f"{change:+}"
        steps.append(f"{total}{change:+}={total + change}\n")
        total += change
    return {"question": question, "answer": str(total), "worked": "".join(steps) + f"#### {total}"}


def make_splits(folder):
    rng, problems = random.Random(0), {}
    while len(problems) < sum(SIZES.values()):
        problem = draw_problem(rng)
        problems[problem["question"]] = problem
    rest, splits = list(problems.values()), {}
    for name, size in SIZES.items():
        splits[name], rest = rest[:size], rest[size:]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(problem) + "\n" for problem in splits[name]))
    return splits


def pretrain(folder, splits):
    """Stops when half of the validation problems are worked exactly. No split's problem is ever drawn."""
    vocabulary = ["<pad>", "<eos>", "#### ", *"0123456789+-=\n"]
    letters = Tokenizer(models.WordLevel({token: i for i, token in enumerate(vocabulary)}, unk_token="<pad>"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.Split(Regex("#### |[\\s\\S]"), "isolated"), decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="<pad>", eos_token="<eos>")
    torch.manual_seed(0)
    shape = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(vocabulary), bos_token_id=None, eos_token_id=1, **shape))

    def encode(problems):
        ids = tokenizer([f"{p['question']}\n{p['worked']}<eos>" for p in problems], padding=True, return_tensors="pt")
        ids, starts = ids["input_ids"], torch.tensor([len(p["question"]) + 1 for p in problems])
        return ids, ids.masked_fill((ids == 0) | (torch.arange(ids.shape[1]) < starts[:, None]), -100)

    rng, taken = random.Random(1), {problem["question"] for split in splits.values() for problem in split}
    optimizer, (held_ids, held_labels) = torch.optim.AdamW(model.parameters(), 1e-3), encode(splits["validation"][:400])
    # A running average has settled, so that a method gains nothing merely by training at a lower rate.
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.97))
    for step in range(1, 20_001):
        ids, labels = encode([p for p in (draw_problem(rng) for _ in range(64)) if p["question"] not in taken])
        model(input_ids=ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(model)
        if step % 5 == 0 and step > 200:
            with torch.no_grad():
                right = (average(held_ids).logits[:, :-1].argmax(-1) == held_labels[:, 1:]) | (held_labels[:, 1:] < 0)
            if right.all(1).float().mean() >= 0.48:
                break
    average.module.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    print(f"Pretrained for {step} steps.", flush=True)


def quietly(folder, *arguments):
    with (folder / "log.txt").open("a") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        cgpo(arguments)


def evaluate(folder, model, split):
    output = model.parent / f"{split}-results.jsonl"
    options = [f"--model={model}", f"--benchmark={folder / split}.jsonl", f"--output={output}", "--precision=fp32"]
    sampling = [
        "--config",
        json.dumps({"template": TEMPLATE}),
        f"--max_new_tokens={RESPONSE_TOKENS}",
        "--decode_slots=1024",
    ]
    quietly(folder, "evaluate", *options, *sampling, f"--cache_dir={folder / 'cache'}")
    return read_outcomes(output)


def train(folder, seed, options):
    data = {"problems": str(folder / "train.jsonl"), "template": TEMPLATE, "max_new_tokens": RESPONSE_TOKENS}
    config = {
        "seed_everything": seed,
        "model": {"policy": str(folder / "base"), "token_budget": 4096},
        "data": data | {"cache_dir": str(folder / "cache"), "decode_slots": 1024},
        "trainer": {"precision": "32-true", "default_root_dir": str(folder / "runs"), "enable_progress_bar": False},
    }
    earlier = set(folder.glob("runs/*/model"))
    quietly(folder, "fit", "--config", json.dumps(config), *options)
    [model] = set(folder.glob("runs/*/model")) - earlier
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `fit`.", allow_abbrev=False)
    parser.add_argument("--folder", type=Path, default=Path("runs/study"))
    parser.add_argument("--split", choices=["validation", "test"], nargs="+", default=["validation", "test"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", choices=METHODS, nargs="+", default=list(METHODS))
    options, overrides = parser.parse_known_args()
    folder, start = options.folder.absolute(), time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)
    splits = make_splits(folder)
    if not (folder / "base").exists():
        pretrain(folder, splits)
    trained = {
        method: [train(folder, seed, [*METHODS[method], *SETTINGS, *overrides]) for seed in range(options.seeds)]
        for method in options.methods
    }
    for split in options.split:
        base = evaluate(folder, folder / "base", split)
        print(f"\n| {split} split | seed | accuracy | against the base |\n|---|---|---|---|")
        print(f"| base | | {accuracy(base)} | |")
        for method, exports in trained.items():
            outcomes = {str(seed): evaluate(folder, model, split) for seed, model in enumerate(exports)}
            if len(outcomes) > 1:
                outcomes["all"] = {key: [v for one in outcomes.values() for v in one[key]] for key in base}
            for seed, one in outcomes.items():
                print(f"| {method} | {seed} | {accuracy(one)} | {difference(base, one)} |", flush=True)
    print(f"\n{(time.monotonic() - start) / 60:.1f} minutes")


if __name__ == "__main__":
    main()

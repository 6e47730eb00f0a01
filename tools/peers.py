"""What a user would otherwise run: a plain DPO loop, TRL, and the method written on `generate`."""

import os
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, GenerationConfig, TrainerCallback

BETA, RATE = 0.1, 5e-7
BF16 = os.environ.get("CGPO_BENCH_PRECISION", "bf16") == "bf16"
"""The precision of training, on every side. `benchmark.py --precision` sets it."""


def now(device):
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def pair_length(pair):
    return len(pair["prefix_ids"]) + max(len(pair["chosen_ids"]), len(pair["rejected_ids"]))


def by_length(items, size, key=len):
    ordered = sorted(items, key=key)
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def trainable(folder, device, small):
    """A model and AdamW. fp32 takes 116 GB at 7B, so with `small` they are as ours on one card: bf16, and 8-bit."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16 if small else torch.float32).to(device)
    if not small:
        return model, torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    from torchao.optim import AdamW8bit

    return model, AdamW8bit(model.parameters(), RATE, weight_decay=0, bf16_stochastic_round=True)


def plain_loop(folder, steps, size, device, small):
    """Eager, autocast, two padded sequences a pair, sorted by length, a cached reference, the head on branches only.

    All steps but the last are a warm-up. Returns its seconds, and those of the reference pass over it.
    """
    model, optimizer = trainable(folder, device, small)

    def margins(batch):
        rows = [(p["prefix_ids"], p[side]) for p in batch for side in ("chosen_ids", "rejected_ids")]
        ids = pad_sequence([torch.tensor(prefix + branch) for prefix, branch in rows], batch_first=True).to(device)
        scored = torch.zeros(len(rows), ids.shape[1] - 1, dtype=torch.bool)
        for row, (prefix, branch) in enumerate(rows):
            scored[row, len(prefix) - 1 :][: len(branch)] = True
        hidden = model.base_model(input_ids=ids[:, :-1], use_cache=False)[0]
        logprobs = -F.cross_entropy(model.lm_head(hidden[scored]).float(), ids[:, 1:][scored], reduction="none")
        sums = torch.stack([part.sum() for part in logprobs.split([len(branch) for _, branch in rows])])
        return sums[::2] - sums[1::2]

    batches, references, marks = [by_length(step, size, pair_length) for step in steps], [], []
    for step in batches:
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, BF16):
            references.append([margins(batch) for batch in step])
        marks.append(now(device))
    reference_seconds, marks = marks[-1] - marks[-2], []
    for pairs, step, scores in zip(steps, batches, references, strict=True):
        for batch, reference in zip(step, scores, strict=True):
            with torch.autocast(device, torch.bfloat16, BF16):
                loss = -F.logsigmoid(BETA * (margins(batch) - reference)).sum() / len(pairs)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        marks.append(now(device))
    return marks[-1] - marks[-2], reference_seconds


def trl_trainer(folder, steps, size, device, scratch, small):
    """TRL's DPOTrainer on token ids. Takes and returns what `plain_loop` does."""
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    marks, reference_seconds = [], []

    class Tokenized(DPOTrainer):
        def _prepare_dataset(self, dataset, *_, **__):
            return dataset

        def _precompute_ref_logps(self, *arguments, **options):
            start = now(device)
            result = super()._precompute_ref_logps(*arguments, **options)
            reference_seconds.append(now(device) - start)
            return result

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            marks.append(now(device))

        on_step_end = on_step_begin

    config = {
        "per_device_train_batch_size": size,
        "max_steps": 1,
        "bf16": BF16,
        "use_cpu": device == "cpu",
        "gradient_checkpointing": False,
        "precompute_ref_log_probs": True,
        "train_sampling_strategy": "group_by_length",
        "remove_unused_columns": False,
        "max_length": None,
        "save_strategy": "no",
        "report_to": "none",
    }
    model, optimizer = trainable(folder, device, small)
    dtypes = set()
    model.lm_head.register_forward_hook(lambda *call: dtypes.add(call[-1].dtype))
    for pairs in steps:  # a trainer for each, since its sampler would mix the steps' pairs
        rows = [{"prompt_ids": p["prefix_ids"], "length": pair_length(p)} | p for p in pairs]
        Tokenized(
            model,
            args=DPOConfig(scratch, beta=BETA, gradient_accumulation_steps=-(-len(pairs) // size), **config),
            optimizers=(optimizer, None),
            train_dataset=Dataset.from_list(rows),
            processing_class=AutoTokenizer.from_pretrained(folder),
            callbacks=[Clock()],
        ).train()
        vars(model).pop("_is_accelerate_prepared", None)  # or the next trainer would leave it without autocast
    assert dtypes <= {torch.bfloat16 if BF16 else torch.float32}, "TRL ran in another precision"
    return marks[-1] - marks[-2], reference_seconds[-1]


class Generator:
    """Batched `generate` in bf16, sorted by length, with confidences taken from each step's logits."""

    def __init__(self, folder, size, device, stop_ids):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
        self.model.generation_config = GenerationConfig(eos_token_id=stop_ids or None, pad_token_id=0)
        self.size, self.device, self.stop_ids = size, device, stop_ids

    @torch.inference_mode()
    def __call__(self, prompts, limits, temperature=0.0, threshold=0.0):
        """Each prompt's new tokens, their confidences, and the eight candidates at each position."""
        results = {}
        for batch in by_length(range(len(prompts)), self.size, lambda i: len(prompts[i])):
            found = self._batch([prompts[i] for i in batch], [limits[i] for i in batch], temperature, threshold)
            results.update(zip(batch, found, strict=True))
        return [results[i] for i in range(len(prompts))]

    def _batch(self, prompts, limits, temperature, threshold):
        rows = [torch.tensor(prompt) for prompt in prompts]
        ids, mask = (pad_sequence(x, True, padding_side="left").to(self.device) for x in (rows, [r >= 0 for r in rows]))
        limit, latest, confidences, candidates = torch.tensor(limits, device=self.device), {}, [], []

        def keep_logits(_, logits):
            latest["logits"] = logits
            return logits

        def stop(tokens, *_, **__):
            if temperature:
                probabilities = (latest["logits"] / temperature).softmax(-1)
                confidences.append(probabilities.gather(1, tokens[:, -1:])[:, 0])
                candidates.append(probabilities.topk(1 if threshold else 8).indices)
            return (tokens.shape[1] - ids.shape[1] >= limit) | (confidences[-1] < threshold if temperature else False)

        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        hooks = {"logits_processor": [keep_logits], "stopping_criteria": [stop]}
        new = self.model.generate(ids, attention_mask=mask.long(), max_new_tokens=max(limits), **sampling, **hooks)
        new = new[:, ids.shape[1] :]
        sure = torch.stack(confidences, 1) if temperature else torch.ones(new.shape)
        best = torch.stack(candidates, 1).cpu() if temperature else new.cpu()
        for row, (tokens, values) in enumerate(zip(new.tolist(), sure.tolist(), strict=True)):
            ends = [
                n + (values[n] >= threshold)
                for n, t in enumerate(tokens)
                if t in self.stop_ids or values[n] < threshold
            ]
            length = min([*ends, limits[row]])
            yield tokens[:length], values[:length], best[row, :length]


def build_with_generate(generator, prompts, max_new_tokens):
    """The method with the logits reward, at its defaults. Returns the pairs."""
    samples = generator(prompts, [max_new_tokens] * len(prompts), 0.7)
    threshold = np.quantile(np.concatenate([confidences for _, confidences, _ in samples]), 0.02)
    starts, limits = [], []
    for prompt, (ids, confidences, candidates) in zip(prompts, samples, strict=True):
        fork = int(np.argmin(confidences))
        starts += [[*prompt, *ids[:fork], token] for token in candidates[fork][[0, -1]].tolist()]
        limits += [max_new_tokens - fork - 1] * 2
    growing = [i for i, start in enumerate(starts) if limits[i] and start[-1] not in generator.stop_ids]
    grown = generator([starts[i] for i in growing], [limits[i] for i in growing], 0.7, threshold)
    rests = {i: ids for i, (ids, _, _) in zip(growing, grown, strict=True)}
    branches = [[start[-1], *rests.get(i, ())] for i, start in enumerate(starts)]
    return [(starts[i][:-1], branches[i], branches[i + 1]) for i in range(0, len(starts), 2)]

"""One side of one benchmark. `benchmark.py` runs each in a process of its own, and reads the JSON that it prints."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import peers
import torch

from cgpo_lightning import tune_process
from cgpo_lightning.doctor.workloads import make_pairs, save_random_model
from cgpo_lightning.models.memory import peak_memory_gib
from cgpo_lightning.models.source import ModelSource, Placement
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.problems.task import read_problems
from cgpo_lightning.sampling.interface import Decoding, Request
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.tables import write_jsonl

FORCED = Decoding(stop_ids=frozenset(), temperature=0.7, top_tokens=32)


def make_responder(model, device):
    return Responder(ModelSource(model), None, Placement(torch.device(device), torch.bfloat16))


def matrix_rate(device, **_):
    """The best rate of a large matrix product, and of reading memory."""
    size = 8192 if device == "cuda" else 2048
    a = torch.randn(size, size, device=device, dtype=torch.bfloat16 if peers.BF16 else torch.float32)
    memory = torch.ones(2**28, device=device)
    marks = [
        [peers.now(device), a @ a is None, peers.now(device), memory.sum() is None, peers.now(device)]
        for _ in range(20)
    ]
    return {"flops": 2 * size**3 / min(m[2] - m[0] for m in marks), "bytes": 2**30 / min(m[4] - m[2] for m in marks)}


def random_model(folder, shape, device, **_):
    return {"folder": save_random_model(folder, shape, device)}


def train(side, model, device, workload, pairs, size, scratch, options, grouped):
    """Seconds of one step over `pairs` pairs, and of the reference pass over them.

    Two short steps come first. One makes the optimizer's state, and the other the activations beside it.
    """
    counts, vocabulary = [max(1, pairs // 8)] * 2 + [pairs], ModelSource(model).vocabulary_size
    steps = [list(make_pairs(workload, count, vocabulary, grouped, seed=2 - i)) for i, count in enumerate(counts)]
    if side == "ours":
        return train_ours(model, device, steps, scratch, options, grouped)
    if side == "plain":
        step, reference = peers.plain_loop(model, steps, size, device, **options)
    else:
        step, reference = peers.trl_trainer(model, steps, size, device, scratch, **options)
    return {"step": step, "reference": reference}


def train_ours(model, device, steps, scratch, options, grouped):
    """Through the Python API. Only the order is set here, so that the timed step has the peers' pairs."""
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import LambdaCallback

    from cgpo_lightning import CGPODataModule, CGPOModule
    from cgpo_lightning.training.scoring import micro_batches

    class Order(list):
        steps_per_epoch = len(steps)

    write_jsonl(path := Path(scratch, "pairs.jsonl"), (pair for step in steps for pair in step))
    marks, module, ends = [], CGPOModule(model, **options), np.cumsum([len(step) for step in steps])
    data = CGPODataModule(model, pairs=str(path), group_by_problem=grouped, cache_dir=scratch)

    def mark(*_):
        marks.append(peers.now(device))

    def start(*_):
        data.state.order = Order(np.split(np.arange(ends[-1]), ends[:-1]))
        mark()

    clock = LambdaCallback(on_fit_start=start, on_train_start=mark, on_train_batch_end=mark)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "default_root_dir": scratch}
    hardware = {"accelerator": device, "devices": 1, "precision": "bf16-mixed" if peers.BF16 else "32-true"}
    Trainer(max_epochs=1, gradient_clip_val=1.0, callbacks=[clock], **hardware, **quiet).fit(module, datamodule=data)
    share, batches = len(steps[-1]) / ends[-1], list(micro_batches(data.train_dataloader().make(-1), module.model))
    result = {"step": marks[-1] - marks[-2], "reference": (marks[1] - marks[0]) * share}
    if module.model.compiled:  # the reference pass and the warm-up held the compilation
        module.model.to(device)
        with torch.no_grad():
            start, _ = peers.now(device), [module.model.branch_logprobs(batch.inputs) for batch in batches]
        result["reference"] = peers.now(device) - start
        result["compile"] = marks[-1] - marks[0] - (result["step"] + result["reference"]) / share
    return result | {"tokens": sum(batch.inputs.packed.input_ids.numel() for batch in batches)}


def load(model, device, pairs, scratch):
    """Seconds from a pairs file to a run's store, and to pack one step of it."""
    from cgpo_lightning import CGPODataModule
    from cgpo_lightning.pairs.store import PairStore
    from cgpo_lightning.training.model import TrainableModel
    from cgpo_lightning.training.options import ModelOptions
    from cgpo_lightning.training.ranks import Ranks
    from cgpo_lightning.training.scoring import micro_batches
    from cgpo_lightning.training.steps import Step, StepOrder

    placement = Placement(torch.device(device), torch.bfloat16)
    network = TrainableModel(ModelSource(model), ModelOptions(), placement, Ranks(placement.device))
    start = time.perf_counter()
    CGPODataModule(model, pairs=pairs).build(path := Path(scratch, "pairs.parquet"))
    store = PairStore(path, 0.0, 0)
    store.save(path)
    order, loaded = StepOrder(store, 128, 0, by_problem=False), time.perf_counter()
    for step in range(50):
        list(micro_batches(Step.of(store, order[step]), network))
    return {"seconds": loaded - start, "step": (time.perf_counter() - loaded) / 50}


def build(model, device, problems, max_new_tokens, size, scratch):
    """The peer's side of `cgpo build`."""
    responder = make_responder(model, device)
    prompts = [ids.tolist() for ids in responder.prompt_ids(read_problems(problems))]
    torch.manual_seed(0)
    generator = peers.Generator(model, size, device, sorted(responder.stop_ids))
    pairs = peers.build_with_generate(generator, prompts, max_new_tokens)
    write_jsonl(
        Path(scratch, "pairs.jsonl"), ({"prefix_ids": p, "chosen_ids": c, "rejected_ids": r} for p, c, r in pairs)
    )
    return {}


def evaluate(model, device, problems, max_new_tokens, size, scratch):
    """The peer's side of `cgpo evaluate`, with the same grader."""
    from cgpo_lightning.grading import Grader

    responder, rows = make_responder(model, device), read_problems(problems)
    generator = peers.Generator(model, size, device, sorted(responder.stop_ids))
    results = generator([ids.tolist() for ids in responder.prompt_ids(rows)], [max_new_tokens] * len(rows))
    texts = [responder.tokenizer.decode(ids, skip_special_tokens=True) for ids, _, _ in results]
    with Grader() as grader:
        return {"correct": sum(grader.grade(texts, [row.gold for row in rows]))}


def decode(side, model, device, count, size, length=None, **_):
    """Responses of this length or else of the maths workload's lengths, forced."""
    source = ModelSource(model)
    pairs = list(make_pairs("maths", count, source.vocabulary_size))
    prompts = [pair["prefix_ids"][: pair["prompt_length"]] for pair in pairs]
    limits = [length or len(pair["prefix_ids"] + pair["chosen_ids"]) - pair["prompt_length"] for pair in pairs]
    if side == "generate":
        generator = peers.Generator(model, size, device, [])
        start = peers.now(device)
        generator(prompts, limits, 0.7)
        return {"seconds": peers.now(device) - start, "tokens": sum(limits)}
    sampler = make_responder(model, device).sampler
    requests = [Request(prompt, limit, seed) for seed, (prompt, limit) in enumerate(zip(prompts, limits, strict=True))]
    start = peers.now(device)
    sampler.sample(requests, FORCED)
    return {"seconds": peers.now(device) - start, "tokens": sum(limits)}


def decode_bandwidth(model, device, rows, **_):
    """Bytes of weights and cache read a second by steady steps of `rows` sequences, few enough for memory to limit."""
    responder, marks, prompt, length = make_responder(model, device), [], 100, 128
    sampler, config = responder.sampler, responder.source.config
    requests = [Request(range(10 + row, 10 + row + prompt), length, row) for row in range(rows)]
    run = sampler.stepper.run
    sampler.stepper.run = lambda *arguments: (run(*arguments), marks.append(peers.now(device)))[0]
    sampler.sample(requests, FORCED)
    cache = rows * (prompt + length / 2) * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    unread = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    read = cache + 2 * (sum(weight.numel() for weight in responder.model.parameters()) - unread)
    return {"bytes": read * sampler.steps_per_check / np.median(np.diff(marks))}


@torch.no_grad()
def reward(side, model, device, count, **_):
    """Seconds to score eight candidates at each of `count` forks, with `model` as a step-tag reward model."""
    from cgpo_lightning.rewards import Fork, StepTagReward

    responder, forks = make_responder(model, device), []
    words = [
        i for token, i in sorted(responder.tokenizer.get_vocab().items()) if token[0] in "Ġw" and token[1:].isalnum()
    ]
    for pair in make_pairs("maths", count + 1, len(words)):
        ids = [words[i] for i in pair["prefix_ids"]]  # whole words, so that their text encodes to as many tokens
        question, response = responder.text(ids[24 : pair["prompt_length"]]), ids[pair["prompt_length"] :]
        unused = {"candidate_probabilities": [], "temperature": 1, "tokens_left": 0, "seed": 0}
        forks.append(
            Fork(
                problem=Problem(question),
                prompt_ids=ids[:1],
                response_ids=response,
                candidate_ids=words[:8],
                responder=responder,
                **unused,
            )
        )
    scorer = StepTagReward(model=model, tag=11, good=12, bad=13)
    if side == "ours":
        score = scorer.score
    else:
        network = ModelSource(model).load(responder.placement)

        def score(forks):
            for rows in map(scorer.encode, forks):
                ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)
                last = network.base_model(ids, use_cache=False)[0][range(8), [len(row) - 1 for row in rows]]
                (last.float() @ network.lm_head.weight[[12, 13]].float().T).tolist()

    score(forks[:1])
    start = peers.now(device)
    score(forks[1:])
    return {"seconds": peers.now(device) - start}


if __name__ == "__main__":
    name, options = sys.argv[1], json.loads(sys.argv[2])
    tune_process()  # for the peers too, so that the allocator's settings favour no side
    found = globals()[name](**options)
    print("\n" + json.dumps(found | {"memory": peak_memory_gib(torch.device(options["device"]))}))

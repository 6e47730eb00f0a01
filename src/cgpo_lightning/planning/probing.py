"""`--probe`: sampling some problems, to measure what a plan would otherwise assume."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from cgpo_lightning import method
from cgpo_lightning.grading import Grader
from cgpo_lightning.models.source import ModelSource, Placement
from cgpo_lightning.pairs.store import Example
from cgpo_lightning.planning.estimates import Speed
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.recipes.work import Lengths
from cgpo_lightning.sampling.interface import Decoding, Request
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.settings import Settings
from cgpo_lightning.training.gradients import as_one_loss
from cgpo_lightning.training.model import TrainableModel
from cgpo_lightning.training.optimizers import make_optimizer
from cgpo_lightning.training.options import ModelOptions
from cgpo_lightning.training.ranks import Ranks
from cgpo_lightning.training.scoring import run_step
from cgpo_lightning.training.steps import Step

Sample = tuple[np.ndarray, list[int]]
"""A prompt and its response."""
_STEPS = 8


def measure_lengths(
    responder: Responder, problems: Sequence[Problem], settings: Settings, assumed: Lengths
) -> tuple[Lengths, list[Sample]]:
    """The solve rate is measured only if the recipe grades."""
    options = settings.data
    asked = [
        (problem, Request(ids, limit, seed))
        for seed, (problem, ids) in enumerate(zip(problems, responder.prompt_ids(problems), strict=True))
        if (limit := responder.response_limit(len(ids), options.max_new_tokens)) > 0
    ]
    decoding = Decoding(stop_ids=responder.stop_ids, temperature=options.temperature)
    completions = responder.sample([request for _, request in asked], decoding)
    samples = [
        (np.asarray(request.prompt_ids), done.ids) for (_, request), done in zip(asked, completions, strict=True)
    ]
    sizes, forks = [len(c.ids) for c in completions], [method.least_confident(c.confidences) for c in completions]
    lengths = replace(
        assumed, response=float(np.mean(sizes)), longest_response=max(sizes), fork=sum(forks) / sum(sizes)
    )
    lengths = replace(lengths, cut_off=float(np.mean([completion.finish == "length" for completion in completions])))
    if settings.recipe.grades(options):
        texts = [
            responder.response_text(*s) * (c.finish != "length") for s, c in zip(samples, completions, strict=True)
        ]
        with Grader(options.cache_dir) as grader:
            lengths = replace(lengths, solved=float(np.mean(grader.grade(texts, [p.gold for p, _ in asked]))))
    return lengths, samples


def measure_decoding(responder: Responder, samples: Sequence[Sample], rows: int, assumed: Speed) -> Speed:
    """Time a forward pass, and steps of one row and of `rows` rows from the middle of these responses."""
    model, device = responder.model, responder.placement.device
    halves = [[*prompt, *response[: len(response) // 2]] for prompt, response in samples]
    batch = model.split([[ids] for ids in halves], model.inference_budget)[0]
    inputs = model.continuations([halves[i][:1] for i in batch], [halves[i][1:] for i in batch])
    with torch.no_grad():
        forward = _seconds(device, lambda: model.states(inputs)) / inputs.packed.input_ids.numel()

    def step(count: int) -> float:
        def decode(steps: int) -> float:
            requests = [Request(halves[n % len(halves)], steps, seed=n) for n in range(count)]
            return _seconds(device, lambda: responder.sample(requests, Decoding(stop_ids=frozenset(), temperature=1)))

        return max(0.0, decode(2 * _STEPS) - decode(_STEPS)) / _STEPS

    one, many = step(1), step(rows + 1)
    return replace(
        assumed, forward=forward, train=3 * forward, decode_step=one, decode_token=max(0.0, many - one) / rows
    )


def measure_training(
    source: ModelSource, options: ModelOptions, placement: Placement, samples: Sequence[Sample], assumed: Speed
) -> Speed:
    """Time the likelihood of some samples, and an optimizer step. The plan adds the cost of LoRA or recomputing."""
    options = replace(options, activation_checkpointing=False)
    model = TrainableModel(source, options, placement, Ranks(placement.device))
    optimizer, tokens = make_optimizer(model.parameters(), options), []
    examples = [Example(prompt, [np.array(ids)], np.array([True]), np.zeros(1, np.float32)) for prompt, ids in samples]
    step = Step(torch.arange(len(examples[:8])), examples[:8])

    def passes() -> torch.Tensor:
        metrics = run_step(step, model, method.likelihood_loss, options.beta)
        tokens.append(metrics["tokens"][0])
        return metrics["loss"][0]

    train = _seconds(placement.device, lambda: as_one_loss(model, passes, every_weight=False).backward()) / float(
        tokens[0]
    )
    if options.lora_rank:
        return replace(assumed, train=1.5 * train)
    return replace(assumed, train=train, update=_seconds(placement.device, optimizer.step))


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    """Of the second call. The first pays for compiling and for fresh memory."""
    for _ in range(2):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return time.perf_counter() - start

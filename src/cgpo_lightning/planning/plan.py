"""Making a plan from a module and a data module, with no weights unless it probes."""

import random
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.grading import require_gradable
from cgpo_lightning.models.devices import default_device
from cgpo_lightning.models.footprint import GIB, MOST_SLOTS, usable
from cgpo_lightning.models.guards import obstacle
from cgpo_lightning.models.source import Placement
from cgpo_lightning.models.tree import Ids, common_length
from cgpo_lightning.pairs.files import Summary, require_pairs
from cgpo_lightning.pairs.schema import labelled_branches
from cgpo_lightning.planning import probing
from cgpo_lightning.planning.cards import Card
from cgpo_lightning.planning.estimates import MATRIX_SHARE, MEMORY_SHARE, Speed
from cgpo_lightning.planning.stages import Job
from cgpo_lightning.recipes.corpus import Corpus
from cgpo_lightning.recipes.prompts import read_prompts
from cgpo_lightning.recipes.ready_made import read_pairs
from cgpo_lightning.recipes.tools import Tools
from cgpo_lightning.recipes.work import Lengths
from cgpo_lightning.runs.fitting import Fit, require_room_to_build
from cgpo_lightning.settings import Settings


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    gpu: str | None = None
    """The card to plan for, such as h100, a100-40, rtx4090 or cpu. By default, what this machine has."""
    gpus: int | None = None
    """How many of them. By default trainer.devices, or else all that are here, or one named card."""
    price: float | None = None
    """The price of one card for an hour. The job's cost is given in the same currency."""
    probe: int = 0
    """Sample this many problems, to measure lengths, the solve rate and this machine's speed. It loads the weights."""

    def __post_init__(self) -> None:
        require(self.gpus is None or self.gpus >= 1, f"--gpus={self.gpus} must be 1 or more.")
        require(self.price is None or self.price >= 0, f"--price={self.price} must be 0 or more.")
        require(self.probe >= 0, f"--probe={self.probe} must be 0 or more.")


def make_plan(
    corpus: Corpus, settings: Settings, epochs_between_validations: int, fit: Fit, card: Card, options: PlanOptions
) -> dict[str, Any]:
    """The plan as plain values."""
    memory, dtype = fit.memory, torch.bfloat16 if fit.memory.itemsize == 2 else torch.float32
    count, lengths, longest = _read(corpus, settings, Placement(torch.device("cpu"), dtype))
    fit = replace(fit, longest=longest or fit.longest)
    notes = {"measured": [f"prompts of {lengths.prompt:,.0f} tokens"], "assumed": []}
    speed = Speed.assumed(card, memory.shape, memory.counts, memory.itemsize, lengths.prompt + lengths.response / 2)
    if options.probe:
        lengths, speed = _probe(corpus, settings, fit, card, options, lengths, dtype)
    _explain(notes, settings, lengths, options)
    job = Job(
        options=settings.data,
        recipe=settings.recipe,
        fit=fit,
        card=card,
        lengths=lengths,
        speed=speed,
        samples=count,
        validation_problems=len(corpus.held_out(settings.data.hold_out).validation),
        test_problems=len(corpus.test_problems),
        epochs=max(
            1, settings.epochs if settings.epochs > 0 else settings.max_steps * settings.data.pairs_per_step / count
        ),
        max_steps=settings.max_steps,
        epochs_between_validations=epochs_between_validations,
    )
    try:
        require_room_to_build(corpus, memory.itemsize, fit.free)
        remedy = None if fit.fits else fit.remedy
    except CGPOError as error:
        remedy = str(error)
    modes = {"as configured": _summary(job, options.price)} | {
        name: _summary(replace(job, fit=mode), options.price) for name, mode in fit.modes() if mode != fit
    }
    fitting = [name for name, mode in modes.items() if mode["fits"]]
    whole = [name for name in fitting if modes[name]["trains"] == "all weights"]
    stages = [asdict(cost) | {"gib": cost.bytes / GIB, "hours": cost.seconds / 3600} for cost in job.costs()]
    return modes["as configured"] | {
        "fits": not remedy,
        "remedy": remedy,
        "probe": _findings(settings, lengths, min(options.probe, len(corpus.problems))) if options.probe else None,
        "cheapest_mode": min(whole or fitting, key=lambda name: round(modes[name]["hours"], 2), default=None),
        "policy": corpus.source.name,
        "plain_path_since": obstacle(corpus.source.skeleton),
        "billion_weights": memory.counts.total / 1e9,
        "device": card.name,
        "devices": memory.ranks,
        "usable_gib": usable(fit.free) / GIB,
        "disk_gib": job.disk() / GIB,
        "stages": [{key: value for key, value in s.items() if key not in ("bytes", "seconds")} for s in stages],
        "modes": modes,
        **notes,
    }


def _summary(job: Job, price: float | None) -> dict[str, Any]:
    costs, memory = job.costs(), job.fit.memory
    hours = sum(cost.seconds for cost in costs) / 3600
    return {
        "fits": job.fit.fits,
        "trains": "adapters" if memory.options.lora_rank else "all weights",
        "strategy": "fsdp" if memory.sharded else "ddp" if memory.ranks > 1 else "one device",
        "static_gib": memory.static / GIB,
        "peak_gib": max(cost.bytes for cost in costs) / GIB,
        "hours": hours,
        "cost": None if price is None else hours * price * memory.ranks,
    }


def _read(corpus: Corpus, settings: Settings, placement: Placement) -> tuple[int, Lengths, int | None]:
    """The number of samples or pairs, what their text says of the lengths, and the longest pair if that is known."""
    options, responder = settings.data, corpus.responder(placement)
    tools = Tools(corpus, options, responder)
    if options.pairs:  # a pair is planned as a prompt, and a response that is forked at its start
        rows = (row for row in read_pairs(tools) if "dropped" not in row)
        sizes = np.array([(len(row["prefix_ids"]), sum(len(ids) for ids, _ in labelled_branches(row))) for row in rows])
        require(len(sizes), f"{options.pairs} has no pair that can be trained on.")
        prefix, branches = sizes.mean(0)
        lengths = Lengths(prompt=prefix, template=0, response=branches / 2, longest_response=sizes[:, 1].max(), fork=0)
        return len(sizes), lengths, int(sizes.sum(1).max())
    prompts = read_prompts(tools, None)
    require_pairs(len(prompts), tools.summary)
    prompt, template = float(np.mean([len(p.ids) for p in prompts])), _template([p.ids for p in prompts[:256]])
    lengths = Lengths.assumed(prompt, template, max(1, responder.response_limit(int(prompt), options.max_new_tokens)))
    share = np.mean([bool(tools.corpus.solutions.of(prompt.problem)) for prompt in prompts])
    lengths = replace(lengths, with_solution=float(share))
    if given := [len(p.response_ids) for p in prompts if p.response_ids is not None]:
        lengths = replace(lengths, response=float(np.mean(given)), longest_response=max(given))
    return len(prompts), lengths, None


def _template(prompts: Sequence[Ids]) -> int:
    shared = reduce(lambda a, b: a[: common_length(a, b)], prompts)
    return len(shared) if len(shared) < max(map(len, prompts)) else 0


def _probe(
    corpus: Corpus, settings: Settings, fit: Fit, card: Card, options: PlanOptions, lengths: Lengths, dtype: torch.dtype
) -> tuple[Lengths, Speed]:
    require(corpus.problems, "--probe samples problems, so it needs data.problems and no data.pairs.")
    problems = random.Random(0).sample(corpus.problems, min(options.probe, len(corpus.problems)))
    if settings.recipe.grades(settings.data):
        require_gradable(problems, "the solve rate")
    memory, placement = fit.memory, Placement(torch.device("cpu") if card.is_cpu else default_device(), dtype)
    responder = corpus.responder(placement)
    responder.quantization = settings.data.quantization
    lengths, samples = probing.measure_lengths(responder, problems, settings, lengths)
    speed = Speed.assumed(card, memory.shape, memory.counts, memory.itemsize, lengths.prompt + lengths.response / 2)
    if _measures_speed(options):
        speed = probing.measure_decoding(responder, samples, MOST_SLOTS[placement.device.type] // 4, speed)
        responder.release()
        if replace(fit, memory=replace(memory, ranks=1, sharded=False)).fits:
            speed = probing.measure_training(corpus.source, settings.model, placement, samples, speed)
    return lengths, speed


def _measures_speed(options: PlanOptions) -> bool:
    """A named card is taken not to be the one at hand."""
    return bool(options.probe) and options.gpu in (None, "cpu")


def _findings(settings: Settings, lengths: Lengths, count: int) -> str:
    """With the advice that the run itself would give."""
    grades = settings.recipe.grades(settings.data)
    right, cut_off = round(lengths.solved * count), round(lengths.cut_off * count)
    solved = {"always": 0, "never": count - right, "sometimes": right} if right < count else {"always": right}
    summary = Summary(kept=sys.maxsize, responses=count, cut_off=cut_off, solved=solved if grades else {})
    graded = f"{right:,} were right and " if grades else ""
    return f"Of {count:,} sampled responses, {graded}{cut_off:,} were cut off. {summary.advice}".strip()


def _explain(notes: dict[str, list[str]], settings: Settings, lengths: Lengths, options: PlanOptions) -> None:
    data = settings.data
    given = data.pairs or data.samples
    found = notes["measured" if options.probe or given else "assumed"]
    found.append(f"{'branches' if data.pairs else 'responses'} of {lengths.response:,.0f} tokens")
    if settings.recipe.grades(data):
        notes["measured" if options.probe else "assumed"].append(f"{lengths.solved:.0%} of samples right")
    if _measures_speed(options):
        notes["measured"].append("the speed of one device")
    else:
        notes["assumed"].append(f"{MATRIX_SHARE:.0%} of the peak matrix rate and {MEMORY_SHARE:.0%} of the bandwidth")
    notes["assumed"].append("an empty cache, and no time for downloads, grading, compiling or traffic between devices")
    if data.server:
        notes["assumed"].append("a server that generates as fast as these devices would")

"""The outcome of a run's export: on the validation problems, and once on the test problems."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from cgpo_lightning.evaluation.verdict import Outcome
from cgpo_lightning.export.weights import rounds_at_random
from cgpo_lightning.log import log
from cgpo_lightning.models.memory import free_memory, release_memory
from cgpo_lightning.models.source import ModelSource, Placement
from cgpo_lightning.problems.held_out import near_twins
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.runs import accuracy
from cgpo_lightning.runs.state import RunState
from cgpo_lightning.storage.atomic import remove
from cgpo_lightning.storage.tables import write_jsonl
from cgpo_lightning.training.ranks import Ranks


def outcome_of_export(state: RunState, *, picked: bool) -> Outcome | None:
    """`picked` says that validation accuracy chose the exported step."""
    run, held_out = state.run, state.held_out
    remove(run.results("near-twins"))
    validation = _with_twins(state, _validated(state, picked), held_out.validation) if held_out.validation else None
    if not held_out.test:
        return validation
    paths = run.results("test-before"), run.results("test-after")
    _measure(state, state.model.source, held_out.test, paths[0], "on the test problems, before training")
    _measure(state, _export(state), held_out.test, paths[1], "on the test problems, of the export")
    test = _with_twins(state, replace(accuracy.compared(*paths, held_out.test), split="test"), held_out.test)
    return replace(validation or test, test=test)


def loads_the_export(state: RunState) -> bool:
    """Whether `outcome_of_export` needs room for a second model."""
    return bool(state.held_out.test or (state.held_out.validation and _export_differs(state)))


def _export_differs(state: RunState) -> bool:
    """A step's accuracy in training is the export's too, unless adapters were merged into it or it was rounded."""
    model = state.model
    rounded = model.placement.dtype == torch.bfloat16 and rounds_at_random(model.record["options"])
    return bool(model.options.lora_rank or rounded)


def _validated(state: RunState, picked: bool) -> Outcome:
    run, model, problems = state.run, state.model, state.held_out.validation
    step = model.record["step"]
    if picked and not accuracy.is_most_accurate(run, step):
        log.info("Step %d was more accurate, but its weights were not kept.", accuracy.most_accurate_step(run))
        picked = False
    final = run.results(f"step-{step}")
    if not final.exists() or (_export_differs(state) and _fits(state)):
        _measure(state, _export(state), problems, final := run.results("after"), "of the export")
    elif _export_differs(state):
        log.info("The export does not fit this device, so the final accuracy is that of the weights in training.")
    return accuracy.conclude(run, problems, final, step, picked=picked)


def _export(state: RunState) -> ModelSource:
    return ModelSource(str(state.run.model), trust_remote_code=state.model.source.trust_remote_code)


def _fits(state: RunState) -> bool:
    release_memory()
    size = sum(file.stat().st_size for file in state.run.model.glob("*.safetensors"))
    return 1.2 * size < free_memory(state.ranks.device)


def _measure(state: RunState, source: ModelSource, problems: Sequence[Problem], output: Path, when: str) -> None:
    """Any model is loaded in the export's precision, so that both sides of a test are measured alike."""
    device = state.ranks.device
    responder = state.corpus.responder(Placement(device, _export(state).config.dtype, not _fits(state)), source)
    accuracy.measure(responder, problems, state.settings.data.max_new_tokens, Ranks(device), output, when)
    responder.release()


def _with_twins(state: RunState, outcome: Outcome, problems: Sequence[Problem]) -> Outcome:
    """The report shows the twins. Those of the test problems take the place of the others."""
    if not (twins := near_twins(problems, state.trained_problems())):
        return outcome
    rows = ({"split": outcome.split, "held_out": held.question, "trained": twin.question} for held, twin in twins)
    write_jsonl(state.run.results("near-twins"), rows)
    note = f"Near-twins: {len(twins):,} of these problems are worded much like one that the model was trained on."
    return replace(outcome, note=f"{outcome.note} {note}".strip())

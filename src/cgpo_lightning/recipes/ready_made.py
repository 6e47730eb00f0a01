"""Pairs that the user brings: token ids, plain text, chat messages, or Step-DPO's columns."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import pyarrow as pa

from cgpo_lightning import method
from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.pairs.files import draft_tables
from cgpo_lightning.pairs.schema import FLOATS, PAIR_SCHEMA, PARTS, SIDES, labelled_branches
from cgpo_lightning.problems.problem import Problem, problem_id
from cgpo_lightning.recipes.branches import pair_text
from cgpo_lightning.recipes.corpus import Corpus
from cgpo_lightning.recipes.forks import fork_positions
from cgpo_lightning.recipes.interface import FORK_OPTIONS, Draft, Recipe
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.recipes.prompts import HELD_OUT, OVER_LONG, read_ids
from cgpo_lightning.recipes.text_pairs import LAYOUTS, STEPS, from_text
from cgpo_lightning.recipes.threshold import stage_threshold
from cgpo_lightning.recipes.tools import Tools
from cgpo_lightning.recipes.work import Lengths, Score, Train, Work
from cgpo_lightning.sampling.forcing import teacher_force
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import digest
from cgpo_lightning.storage.shards import Advance, ids_digest
from cgpo_lightning.storage.tables import Row, read_rows


@dataclass(frozen=True)
class ReadyMade(Recipe):
    """The rows of `data.pairs`. It takes the paper's options too, so that pairs can stand in for a config's data."""

    reads: ClassVar = {*FORK_OPTIONS, "reward", "pairs"}

    def defaults(self, corpus: Corpus, *, lora: bool) -> dict[str, Any]:
        """Rows of whole responses are trained on as the recipes that write them would."""
        options = corpus.options
        require(options.pairs, "The recipe ReadyMade needs data.pairs.")
        require(
            options.branches == "recut" or not options.fork_rule,
            "data.fork_rule has no effect on data.pairs, which are forked already. Unset one of them.",
        )
        with suppress(CGPOError):  # a resumed run needs no such file, and a new one reports the fault when it builds
            if any(row.get("branch_ids") for row in islice(read_rows(options.pairs or ""), 1)):
                return super().defaults(corpus, lora=lora) | {"data.temperature": 0.7}
        return {}

    def describe(self, options: DataOptions) -> str:
        return "on ready-made pairs"

    def stages(self, options: DataOptions) -> list[str]:
        return ["confidences"] if options.branches == "recut" else []

    def grades(self, options: DataOptions) -> bool:
        return False

    def grow(self, tools: Tools) -> Iterator[pa.Table]:
        pairs = read_pairs(tools)
        try:
            yield from draft_tables(_recut(tools, list(pairs)) if tools.options.branches == "recut" else pairs)
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise CGPOError(f"{tools.options.pairs}: a column has the wrong type ({first_line(error)}).") from None

    def work(self, options: DataOptions, lengths: Lengths, count: float) -> Iterator[Work]:
        yield Score("reference", count * (lengths.prompt + 2 * lengths.response))
        yield Train(count, count * (lengths.prompt + 2 * lengths.response))


def read_pairs(tools: Tools) -> Iterator[Draft]:
    options, responder = tools.options, tools.responder
    assert options.pairs
    row = None
    for row in islice(read_rows(options.pairs), options.limit):
        built_whole = options.branches == "full" and len(row.get("prefix_ids") or ()) == row.get("prompt_length")
        require(
            options.branches == "step" or STEPS in row or built_whole,
            f"{row.where}: data.branches={options.branches} needs Step-DPO's columns ({STEPS}), or data.problems.",
        )
        as_ids = any(row.get(f"{part}_ids") is not None for part in (*PARTS, "branch"))
        pair = _from_ids(row, responder) if as_ids else from_text(row, options, responder)
        pair |= {name: _numbers(row, name, pair) for name in ("branch_weights", "branch_scores")}
        held_out = tools.held_out.ids and _is_held_out(pair, tools)
        cause = _fault(pair, responder) or (HELD_OUT if held_out else None)
        yield {"dropped": cause} if cause else pair
    require(row is not None, f"{options.pairs} has no rows. {LAYOUTS}")


def _numbers(row: Row, column: str, pair: Draft) -> list[float] | None:
    if (values := row.structured(column)) in (None, ""):
        return None
    require(
        isinstance(values, list)
        and len(values) == len(labelled_branches(pair))
        and all(isinstance(value, int | float) and math.isfinite(value) for value in values),
        f"{row.where}: `{column}` must list one finite number for each branch. Correct it, or leave it out.",
    )
    return values


def _is_held_out(pair: Draft, tools: Tools) -> bool:
    """A row of ids is known by the text of its prefix."""
    problem = pair.get("problem") or Problem(tools.responder.text(pair["prefix_ids"]))
    return pair["problem_id"] in tools.held_out.ids or problem in tools.held_out


def _fault(pair: Draft, responder: Responder) -> str | None:
    prefix, branches = pair["prefix_ids"], labelled_branches(pair)
    if not (prefix and branches and all(ids for ids, _ in branches)):
        return "with an empty branch" if prefix else "with an empty prefix"
    if any((ids, False) in branches for ids, chosen in branches if chosen):
        return "with identical branches"
    return OVER_LONG if len(prefix) + max(len(ids) for ids, _ in branches) > responder.max_length else None


def _from_ids(row: Row, responder: Responder) -> Draft:
    parts = PARTS if row.get("branch_ids") in (None, "") else PARTS[:1]
    ids = {f"{part}_ids": read_ids(row, row.column([f"{part}_ids"], remedy=LAYOUTS), responder) for part in parts}
    if parts != PARTS:
        ids |= _listed_branches(row, responder)
    if row.get("response_tokens") is not None:  # written by `build`: what the report shows is kept
        return {name: row.get(name) for name in PAIR_SCHEMA.names} | ids
    question = row.text("question")
    key = row.text("problem_id") or (problem_id(question) if question else digest(ids["prefix_ids"])[:16])
    return {"problem_id": key, "question": question} | ids | pair_text(ids, responder)


def _listed_branches(row: Row, responder: Responder) -> Draft:
    """The first chosen and the first rejected branch also fill the pair's columns, which other trainers read."""
    listed, labels = row["branch_ids"], row.get("branch_labels", "")
    require(
        isinstance(listed, list)
        and isinstance(labels, list)
        and len(listed) == len(labels)
        and all(label in (0, 1) for label in labels),
        f"{row.where}: `branch_ids` must be a list of lists of ids, with true or false for each in `branch_labels`.",
    )
    branches = [read_ids(Row({"branch_ids": ids}, row.where), "branch_ids", responder) for ids in listed]
    columns: Draft = {"branch_ids": branches, "branch_labels": list(map(bool, labels))}
    for name, label in (("chosen_ids", True), ("rejected_ids", False)):
        columns[name] = branches[labels.index(label)] if label in labels else None
        require(
            row.get(name) in (None, columns[name]),
            f"{row.where}: `{name}` is not the first such branch in `branch_ids`. Correct it, or leave it out.",
        )
    return columns


def _recut(tools: Tools, pairs: list[Draft]) -> Iterator[Draft]:
    """Step-DPO-Confidence: cut the given steps before their least confident token, and each branch at τ."""
    options, responder = tools.options, tools.responder
    yield from (pair for pair in pairs if "dropped" in pair)
    pairs = [pair for pair in pairs if "dropped" not in pair]
    if not pairs:
        return
    starts = [pair.get("prompt_length") or len(pair["prefix_ids"]) for pair in pairs]

    def measure(span: range, advance: Advance) -> pa.Table:
        prompts = [pairs[i]["prefix_ids"][: starts[i]] for i in span for _ in SIDES]
        rests = [pairs[i]["prefix_ids"][starts[i] :] + pairs[i][f"{side}_ids"] for i in span for side in SIDES]
        found = {
            i: values.tolist() for i, values, _ in teacher_force(responder.model, prompts, rests, options.temperature)
        }
        advance(len(span))
        rows = [found[2 * n] + found[2 * n + 1][-len(pairs[i]["rejected_ids"]) :] for n, i in enumerate(span)]
        return pa.table({"confidences": pa.array(rows, FLOATS)})  # of the steps, the chosen and the rejected branch

    content = ids_digest(pair[f"{part}_ids"] for pair in pairs for part in PARTS)
    key = responder.identity(tools.corpus.cache), content, digest(starts), options.temperature
    stage = tools.run(tools.stage("confidences", key, len(pairs)), measure)
    responder.release()
    threshold = tools.summary.threshold = stage_threshold(stage, options.stop_quantile)
    tools.summary.stop_quantile = options.stop_quantile
    measured = (values for table in stage.tables() for values in table[0].to_pylist())
    for pair, start, values in zip(pairs, starts, measured, strict=True):
        end = len(pair["prefix_ids"]) - start
        positions = fork_positions(options.fork_rule, values[:end], str(options.pairs)) if end else [0]
        tools.summary.drop("with no place to fork", not positions)
        for side in SIDES:
            begin, end = end, end + len(pair[f"{side}_ids"])
            pair[f"{side}_ids"] = pair[f"{side}_ids"][: method.step_length(values[begin:end], threshold)]
        for position in positions:
            cut = pair | {"prefix_ids": pair["prefix_ids"][: start + position], "threshold": threshold}
            yield cut | pair_text(cut, responder) | {"dropped": _fault(cut, responder)}

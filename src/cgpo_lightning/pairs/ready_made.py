"""Pairs that the user brings: token ids, plain text, chat messages, or Step-DPO's columns."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from cgpo_lightning import method
from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.models.tree import common_length
from cgpo_lightning.pairs.branches import pair_text
from cgpo_lightning.pairs.build import Build, ids_digest
from cgpo_lightning.pairs.files import draft_tables
from cgpo_lightning.pairs.forks import fork_positions
from cgpo_lightning.pairs.options import DataOptions
from cgpo_lightning.pairs.prompts import HELD_OUT, OVER_LONG, read_ids
from cgpo_lightning.pairs.samples import teacher_force
from cgpo_lightning.pairs.schema import FLOATS, PAIR_SCHEMA, PARTS, SIDES, labelled_branches
from cgpo_lightning.pairs.threshold import stage_threshold
from cgpo_lightning.problems.problem import Problem, problem_id, read_messages
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import digest
from cgpo_lightning.storage.shards import Advance
from cgpo_lightning.storage.tables import Row, read_rows

Draft = dict[str, Any]
"""A row of DRAFT_SCHEMA."""
_STEPS = "initial_reason_steps"
_LAYOUTS = "A pair needs prefix_ids, chosen_ids and rejected_ids, or prompt, chosen and rejected as text."


def ready_made_drafts(build: Build) -> Iterator[pa.Table]:
    """Cutting again is done before this returns, so that every rank takes part. Reading alone is left to the writer."""
    require(
        build.options.branches == "recut" or not build.options.fork_rule,
        "data.fork_rule has no effect on data.pairs, which are forked already. Unset one of them.",
    )
    pairs = _read(build)
    return _tables(list(_recut(build, list(pairs))) if build.options.branches == "recut" else pairs, build)


def _tables(pairs: Iterable[Draft], build: Build) -> Iterator[pa.Table]:
    try:
        yield from draft_tables(pairs)
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise CGPOError(f"{build.options.pairs}: a column has the wrong type ({first_line(error)}).") from None


def _read(build: Build) -> Iterator[Draft]:
    options, responder, empty = build.options, build.responder, True
    assert options.pairs
    for row in read_rows(options.pairs):
        built_whole = options.branches == "full" and len(row.get("prefix_ids") or ()) == row.get("prompt_length")
        require(
            options.branches == "step" or _STEPS in row or built_whole,
            f"{row.where}: data.branches={options.branches} needs Step-DPO's columns ({_STEPS}), or data.problems.",
        )
        as_ids = any(row.get(f"{part}_ids") is not None for part in (*PARTS, "branch"))
        pair, empty = _from_ids(row, responder) if as_ids else _from_text(row, options, responder), False
        cause = _fault(pair, responder) or (HELD_OUT if pair["problem_id"] in build.held_out else None)
        yield {"dropped": cause} if cause else pair
    require(not empty, f"{options.pairs} has no rows. {_LAYOUTS}")


def _fault(pair: Draft, responder: Responder) -> str | None:
    prefix, branches = pair["prefix_ids"], labelled_branches(pair)
    if not (prefix and branches and all(ids for ids, _ in branches)):
        return "with an empty branch" if prefix else "with an empty prefix"
    if any((ids, False) in branches for ids, chosen in branches if chosen):
        return "with identical branches"
    return OVER_LONG if len(prefix) + max(len(ids) for ids, _ in branches) > responder.max_length else None


def _from_ids(row: Row, responder: Responder) -> Draft:
    parts = PARTS if row.get("branch_ids") in (None, "") else PARTS[:1]
    ids = {f"{part}_ids": read_ids(row, row.column([f"{part}_ids"], remedy=_LAYOUTS), responder) for part in parts}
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


def _from_text(row: Row, options: DataOptions, responder: Responder) -> Draft:
    prompter, templated, ending = responder.prompter, True, []
    names = [row.column([f"full_{side}" if options.branches == "full" else side], remedy=_LAYOUTS) for side in SIDES]
    if isinstance(row[names[0]], list):
        problem, branches = _from_messages(row, names)
        ending = [] if responder.end_id is None else [responder.end_id]  # a message is a finished turn
        prefix = prompter.text(problem)
    else:
        column = (options.question_column or "prompt").lower()
        branches = [value if isinstance(value := row[name], str) else row.text(name) or "" for name in names]
        question = row.text(row.column([column], remedy=_LAYOUTS))
        require(question, f"{row.where}: the prompt (`{column}`) is empty. Fill it in, or delete the row.")
        assert question
        problem, templated = Problem(question, where=row.where), _STEPS in row or bool(options.template)
        prefix = prompter.text(problem, row.text(_STEPS) or "") if templated else question

    # Each side is encoded whole. Where the join merges tokens, the merged token belongs to the branch.
    alone, *joined = prompter.encode([prefix, *(prefix + branch for branch in branches)], templated=templated)
    cut = min(common_length(alone, ids) for ids in joined)
    key = row.text("problem_id") or problem.id
    pair: Draft = {"problem_id": key, "question": problem.question, "prefix_ids": alone[:cut]}
    for side, branch, ids in zip(SIDES, branches, joined, strict=True):
        responder.check_ids(ids, row.where)
        pair[f"{side}_ids"] = ids[cut:] + ending if branch else []
    if steps := row.text(_STEPS):
        [bare] = prompter.encode([prefix.removesuffix(steps)])
        pair["prompt_length"] = min(cut, common_length(bare, alone))
    return pair | {"prompt": prefix} | dict(zip(SIDES, branches, strict=True))


def _from_messages(row: Row, names: list[str]) -> tuple[Problem, list[str]]:
    chosen, rejected = (read_messages(row, name) for name in names)
    history = chosen[:-1] or (
        read_messages(row, "prompt")
        if isinstance(row.get("prompt"), list)
        else [{"role": "user", "content": row.text("prompt") or ""}]
    )
    require(
        chosen[:-1] == rejected[:-1]
        and chosen[-1]["role"] == rejected[-1]["role"] == "assistant"
        and history[-1]["role"] == "user"
        and history[-1]["content"].strip(),
        f"{row.where}: chosen and rejected must differ only in one last assistant message, after a user's question.",
    )
    problem = Problem(history[-1]["content"], earlier_messages=history[:-1], where=row.where)
    return problem, [chosen[-1]["content"], rejected[-1]["content"]]


def _recut(build: Build, pairs: list[Draft]) -> Iterator[Draft]:
    """Step-DPO-Confidence: cut the given steps before their least confident token, and each branch at τ."""
    options, responder = build.options, build.responder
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
    key = responder.identity(build.cache), content, digest(starts), options.temperature
    stage = build.run(build.stage("confidences", key, len(pairs)), measure)
    responder.release()
    threshold = build.summary.threshold = stage_threshold(stage, options.stop_quantile)
    build.summary.stop_quantile = options.stop_quantile
    measured = (values for table in stage.tables() for values in table[0].to_pylist())
    for pair, start, values in zip(pairs, starts, measured, strict=True):
        end = len(pair["prefix_ids"]) - start
        positions = fork_positions(options.fork_rule, values[:end], str(options.pairs)) if end else [0]
        build.summary.drop("with no place to fork", not positions)
        for side in SIDES:
            begin, end = end, end + len(pair[f"{side}_ids"])
            pair[f"{side}_ids"] = pair[f"{side}_ids"][: method.step_length(values[begin:end], threshold)]
        for position in positions:
            cut = pair | {"prefix_ids": pair["prefix_ids"][: start + position], "threshold": threshold}
            yield cut | pair_text(cut, responder) | {"dropped": _fault(cut, responder)}

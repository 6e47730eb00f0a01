"""Ready-made pairs as plain text, as chat messages, or in Step-DPO's columns."""

from typing import Any

from cgpo_lightning.errors import require
from cgpo_lightning.models.tree import common_length
from cgpo_lightning.pairs.schema import SIDES
from cgpo_lightning.problems.layouts import SYSTEM_COLUMNS
from cgpo_lightning.problems.literal import unmarked
from cgpo_lightning.problems.messages import REASONING, holds_messages, read_messages, with_system
from cgpo_lightning.problems.problem import Messages, Problem
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.tables import Row

STEPS = "initial_reason_steps"
LAYOUTS = "A pair needs prefix_ids, chosen_ids and rejected_ids, or prompt, chosen and rejected as text."


def from_text(row: Row, options: DataOptions, responder: Responder) -> dict[str, Any]:
    prompter, prefix_of = responder.prompter, "full_" if options.branches == "full" else ""
    names = [row.column([prefix_of + side], remedy=LAYOUTS) for side in SIDES]
    columns = (
        [options.question_column.lower()]
        if options.question_column
        else ["prompt", "conversations", "messages", "question", "instruction"]
    )
    column = next((name for name in columns if options.question_column or row.get(name) is not None), None)
    systems, ending, templated = [row.text(name) for name in SYSTEM_COLUMNS], list[int](), True
    is_chat = any(holds_messages(row.get(name or "")) for name in (*names, column))
    if is_chat:
        problem, prefix, texts = _from_chat(row, column, names, systems, responder)
        ending = [] if responder.end_id is None else [responder.end_id]  # a message is a finished turn
    else:
        texts = [value if isinstance(value := row[name], str) else row.text(name) or "" for name in names]
        question = row.text(row.column([column], remedy=LAYOUTS)) if column else _common_start(*texts)
        require(question, f"{row.where}: the prompt is empty or missing. Fill it in, or delete the row. {LAYOUTS}")
        assert question
        texts = [text if column else text.removeprefix(question) for text in texts]
        question = "\n\n".join(filter(None, [question, row.text("input") if column == "instruction" else None]))
        problem = Problem(question, earlier_messages=with_system([], systems) or None, where=row.where)
        worded = options.template or options.system or options.template_args or any(systems)
        templated = STEPS in row or bool(worded) or column in ("question", "instruction")
        prefix = prompter.text(problem, row.text(STEPS) or "") if templated else question
        texts = [prefix + text for text in texts]

    # Each side is encoded whole. Where the join merges tokens, the merged token belongs to the branch.
    alone, *joined = prompter.encode([prefix, *texts], templated=templated)
    cut = min(common_length(alone, ids) for ids in joined)
    pair: dict[str, Any] = {"problem_id": row.text("problem_id") or problem.id, "problem": problem}
    pair |= {"question": problem.question, "prefix_ids": alone[:cut]}
    for side, text, ids in zip(SIDES, texts, joined, strict=True):
        responder.check_ids(ids, row.where)
        pair[f"{side}_ids"] = [] if text == prefix else _closed(ids[cut:], ending, responder)
    if steps := row.text(STEPS):
        [bare] = prompter.encode([prefix.removesuffix(steps)])
        pair["prompt_length"] = min(cut, common_length(bare, alone))
    shown = {
        side: responder.continuation_text(alone[:cut], pair[f"{side}_ids"]) if is_chat else text[len(prefix) :]
        for side, text in zip(SIDES, texts, strict=True)
    }
    return pair | {"prompt": responder.text(alone[:cut]) if is_chat else unmarked(prefix)} | shown


def _shared(one: str, other: str) -> str:
    return one[: common_length(list(map(ord, one)), list(map(ord, other)))]


def _common_start(chosen: str, rejected: str) -> str:
    """With no prompt column, the prompt is what the two share: up to the last "Assistant:", or else the last word."""
    common = _shared(chosen, rejected)
    before, label, _ = common.rpartition("\n\nAssistant:")
    return before + label if label else common[: max(0, common.rfind(" "), common.rfind("\n"))]


def _closed(ids: list[int], ending: list[int], responder: Responder) -> list[int]:
    """A finished turn ends with the token that closes it, and not with the line break that a template puts after."""
    last = max((n for n, token in enumerate(ids) if token in responder.stop_ids), default=None)
    return (
        ids[: last + 1] if ending and last is not None and not responder.text(ids[last + 1 :]).strip() else ids + ending
    )


def _from_chat(
    row: Row, column: str | None, names: list[str], systems: list[str | None], responder: Responder
) -> tuple[Problem, str, list[str]]:
    """The problem, its prompt, and the prompt with each reply, all as the model's chat template renders them."""

    def messages(name: str, role: str) -> Messages:
        return (
            read_messages(row, name) if holds_messages(row[name]) else [{"role": role, "content": row.text(name) or ""}]
        )

    chosen, rejected = (messages(name, "assistant") for name in names)
    given, shared = messages(column, "user") if column and row.get(column) else [], chosen[:-1]
    if shared:  # a prompt that the branches repeat adds only its system message, or the turns that they lack
        said = [message["content"].strip() for message in shared]
        given = [m for m in given if m["content"].strip() not in said and m != chosen[-1]]
    history = with_system([*given, *shared], systems)
    last = max((n for n, message in enumerate(history) if message["role"] == "user"), default=None)
    require(
        shared == rejected[:-1]
        and chosen[-1]["role"] == rejected[-1]["role"] == "assistant"
        and last is not None
        and history[last]["content"].strip(),
        f"{row.where}: chosen and rejected must differ only in one last assistant message, after a user's question.",
    )
    assert last is not None
    prompter, replies, tools = responder.prompter, [chosen[-1], rejected[-1]], row.structured("tools") or None
    problem = Problem(history[last]["content"], earlier_messages=history[:last] or None, where=row.where, tools=tools)
    if prompter.template.chat:
        chat = [*prompter.chat(problem), *prompter.protected(history[last + 1 :])]
        prefix = prompter.render(chat, row.where, tools, add_generation_prompt=True)
        texts = [_with_thought(prompter.render([*chat, reply], row.where, tools), prefix, reply) for reply in replies]
    else:
        require(
            len(history) == last + 1, f"{row.where} has turns after its question, which only a chat template can hold."
        )
        prefix = prompter.text(problem)
        texts = [prefix + reply["content"] for reply in replies]
    for reply, text in zip(replies, texts, strict=True):
        _require_rendered(reply, text[len(_shared(prefix, text)) :], row.where)
    return (
        problem,
        prefix,
        [
            text if reply["content"] or reply.get("tool_calls") else prefix
            for reply, text in zip(replies, texts, strict=True)
        ],
    )


def _thought_and_answer(reply: dict[str, Any]) -> tuple[str, str]:
    thought, _, answer = reply["content"].rpartition("</think>")
    return reply.get(REASONING[0], thought.replace("<think>", "")).strip(), answer.strip()


def _with_thought(text: str, prefix: str, reply: dict[str, Any]) -> str:
    """Some templates open a thought in the prompt, and drop it from finished turns. The model was made to close it."""
    if text.startswith(prefix) or not prefix.rstrip().endswith("<think>") or reply.get("tool_calls"):
        return text
    thought, answer = _thought_and_answer(reply)
    return f"{prefix}{thought}\n</think>\n\n{answer}"


def _require_rendered(reply: dict[str, Any], branch: str, where: str) -> None:
    calls = [str(call.get("function", call).get("name")) for call in reply.get("tool_calls", ())]
    thought, answer = _thought_and_answer(reply)
    for what, parts in {"reasoning": [thought], "tool call": calls, "content": [answer]}.items():
        require(
            all(part in branch for part in parts),
            f"{where}: the template leaves out a reply's {what}, so it would not be trained on. Use a model whose chat "
            "template renders it, or write the branches as text.",
        )

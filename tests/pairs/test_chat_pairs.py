"""Ready-made chat pairs are what the model's own template renders."""

import shutil

import pytest
import tiny
import torch

from cgpo_lightning import CGPODataModule, CGPOError

ASKED = [{"role": "user", "content": "Wheels?"}]
TURNS = "{% for m in messages %}{{ m.role }}: BODY<|end|>\n{% endfor %}"
TURNS += "{% if add_generation_prompt %}assistant: START{% endif %}"
THOUGHT = "{% if m.role == 'assistant' and '</think>' not in m.content %}"
THOUGHT += "<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n{% endif %}"
OPENS_A_THOUGHT = TURNS.replace("BODY", THOUGHT + "{{ m.content }}").replace("START", "<think>\n")
DROPS_THOUGHTS = TURNS.replace("BODY", "{{ m.content.split('</think>')[-1] }}").replace("START", "<think>\n")
CHANNELS = TURNS.replace("BODY", "{{ '[final]' * (m.role == 'assistant') }}{{ m.content }}").replace("START", "")
CALLS = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
TOOLS = "{{ (tools or []) | length }} tools. " + TURNS.replace("BODY", "{{ m.content }}" + CALLS).replace("START", "")


def reply(content, **more):
    return [{"role": "assistant", "content": content, **more}]


def rendered(llama, row, template=tiny.CHAT):
    """The text of the prompt with each branch."""
    folder, tokenizer = shutil.copytree(llama, "model", dirs_exist_ok=True), tiny.make_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    CGPODataModule(folder, pairs=tiny.write_jsonl("in.jsonl", [row])).build("out.jsonl", dtype=torch.float32)
    [pair] = tiny.read_jsonl("out.jsonl")
    return [tokenizer.decode(pair["prefix_ids"] + pair[f"{side}_ids"]) for side in ("chosen", "rejected")]


@pytest.mark.parametrize("template", [OPENS_A_THOUGHT, DROPS_THOUGHTS], ids=["keeps thoughts", "drops thoughts"])
@pytest.mark.parametrize(
    ("chosen", "thought"),
    [
        (reply("<think>\n5 x 3\n</think>\n\n15"), "5 x 3"),
        (reply("15", reasoning_content="5 x 3"), "5 x 3"),
        (reply("15"), ""),
    ],
)
def test_each_branch_has_one_closed_thought(llama, template, chosen, thought):
    assert rendered(llama, {"prompt": ASKED, "chosen": chosen, "rejected": reply("12")}, template) == [
        f"user: Wheels?<|end|>\nassistant: <think>\n{thought}\n</think>\n\n15<|end|>",
        "user: Wheels?<|end|>\nassistant: <think>\n\n</think>\n\n12<|end|>",
    ]


def test_a_branch_has_its_channel(llama):
    chosen, _ = rendered(llama, {"prompt": ASKED, "chosen": reply("15"), "rejected": reply("12")}, CHANNELS)
    assert chosen == "user: Wheels?<|end|>\nassistant: [final]15<|end|>"


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be brief.", "prompt": "Wheels?", "chosen": reply("15"), "rejected": reply("12")},
        {
            "prompt": [{"role": "system", "content": "Be brief."}],
            "chosen": ASKED + reply("15"),
            "rejected": ASKED + reply("12"),
        },
        {"system": "Be brief.", "prompt": ASKED, "chosen": "15", "rejected": "12"},
        {
            "conversations": [{"from": "system", "value": "Be brief."}, {"from": "human", "value": "Wheels?"}],
            "chosen": {"from": "gpt", "value": "15"},
            "rejected": {"from": "gpt", "value": "12"},
        },
    ],
    ids=["a system column", "a system prompt", "text after messages", "ShareGPT"],
)
def test_chat_layouts_give_the_same_pair(llama, row):
    start = "<s>system: Be brief.<|end|>\nuser: Wheels?<|end|>\nassistant: "
    assert rendered(llama, row) == [f"{start}15<|end|>", f"{start}12<|end|>"]


def test_two_texts_share_their_prompt(llama):
    row = {"chosen": "Human: Wheels?\n\nAssistant: 15", "rejected": "Human: Wheels?\n\nAssistant: 12"}
    assert rendered(llama, row) == [f"<s>{text}" for text in row.values()]
    assert [tiny.read_jsonl("out.jsonl")[0][side] for side in row] == [" 15", " 12"]


def test_tool_calls_are_trained_on_or_refused(llama):
    def calling(n):
        return reply(
            "I will count.", tool_calls=[{"type": "function", "function": {"name": "times", "arguments": {"n": n}}}]
        )

    row = {"prompt": ASKED, "chosen": calling(15), "rejected": calling(12)}
    chosen, rejected = rendered(llama, row | {"tools": [{"type": "function", "function": {"name": "times"}}]}, TOOLS)
    assert chosen.startswith("1 tools. ") and '"n": 15' in chosen and '"n": 12' in rejected
    with pytest.raises(CGPOError, match="leaves out a reply's tool call"):
        rendered(llama, row)

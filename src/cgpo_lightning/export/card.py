"""What an export says of itself: its model card, and the recipe that this package reads back."""

import re
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.log import counted
from cgpo_lightning.models.source import RECIPE_FILE, ModelSource
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.problems.prompter import Prompter
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.sharing import HIDDEN, shareable
from cgpo_lightning.storage.atomic import write_json, write_text
from cgpo_lightning.training.options import ModelOptions

_NO_RESULT = "These exported weights have not been measured. `cgpo evaluate` and `cgpo compare` show what it gains."
_DEFAULTS = {
    **{f"model.{field.name}": field.default for field in fields(ModelOptions)},
    **{f"data.{field.name}": field.default for field in fields(DataOptions)},
    "data.recipe.forks": True,
    **{"model": "CGPOModule", "seed_everything": 42, "trainer.max_steps": -1, "trainer.callbacks": []},
    **{"trainer.gradient_clip_val": 1.0, "trainer.gradient_clip_algorithm": "norm", "trainer.precision": "bf16-mixed"},
    **{"trainer.check_val_every_n_epoch": 1, "trainer.limit_val_batches": 1.0, "trainer.val_check_interval": "1.0"},
}
_SAID_ELSEWHERE = (
    "problems",
    "pairs",
    "samples",
    "validation_problems",
    "test_problems",
    "template",
    "system",
    "trust_remote_code",
)
_SNIPPET = """from transformers import AutoModelForCausalLM, AutoTokenizer

name = "path/to/this/folder"  # or the model's name on the hub
tokenizer, model = AutoTokenizer.from_pretrained(name{trust}), AutoModelForCausalLM.from_pretrained(name{trust})
chat = [{{"role": "user", "content": "What is 7 plus 5?"}}]  # put a question of your task here
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens={length}, do_sample=False{stops})
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
"""


def write_card(folder: Path, source: ModelSource, prompter: Prompter, record: dict[str, Any]) -> None:
    recipe: dict[str, Any] = vars(prompter.prompting) | {"template": prompter.name, "stop_strings": prompter.stops}
    recipe |= {"policy": HIDDEN if source.local else source.name, "step": record["step"]}
    recipe["recipe"] = shareable(record["options"])
    write_json(folder / RECIPE_FILE, recipe)
    write_text(folder / "README.md", _card(source, prompter, record, recipe["recipe"]))


def add_outcome_to_card(folder: Path, outcome: str) -> None:
    card = (folder / "README.md").read_text(encoding="utf-8")
    result = f"\n## Result\n\n{_literal(outcome)}"
    write_text(folder / "README.md", re.sub(r"(?s)\n## Result\n.*?\n(?=\n## )", lambda _: result, card, count=1))


def _card(source: ModelSource, prompter: Prompter, record: dict[str, Any], options: dict[str, Any]) -> str:
    licence = _licence(source)
    header = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["cgpo"]} | licence
    header |= {} if source.local else {"base_model": source.name}
    name = (
        f"A {type(source.config).__name__.removesuffix('Config')} model" if source.local else source.name.split("/")[-1]
    )
    base = "a local model" if source.local else f"[{source.name}](https://huggingface.co/{source.name})"
    terms = licence.get("license_name") or licence.get("license")
    named = f": `{terms}`" if terms else ". Look it up on the base model's card"
    sections = {
        "Result": f"{_NO_RESULT}\n",
        "Use": _use(source, prompter, options),
        "Data": _data(options, record.get("problems")),
        "Settings": f"These differ from the defaults. `{RECIPE_FILE}` has all.\n\n{_literal(_settings(record))}",
        "Licence": f"The base model's licence applies{named}.\n",
    }
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {name} trained with CGPO\n\n"
        f"This is {base}, trained for {record['step']:,} steps {record['method']}. The tool was cgpo_lightning, "
        "which builds on [CGPO](https://arxiv.org/abs/2510.11104).\n"
    ) + "".join(f"\n## {title}\n\n{text}" for title, text in sections.items())


def _licence(source: ModelSource) -> dict[str, str]:
    """From the base model's own card. An export does not fail for want of that."""
    with suppress(CGPOError, OSError, ValueError, yaml.YAMLError):
        stated = (metadata_load(path) if (path := source.file("README.md")) else None) or {}
        names = ("license", "license_name", "license_link")
        return {name: value for name in names if re.fullmatch(r"[\w.:/+#%-]+", value := str(stated.get(name, "")))}
    return {}


def _use(source: ModelSource, prompter: Prompter, options: dict[str, Any]) -> str:
    try:
        prompt = prompter.text(
            Problem("{question}", fields={name: f"{{{name}}}" for name in prompter.template.columns})
        )
    except CGPOError:  # a model with no chat template, trained on ready-made pairs
        return "It was trained on text as given, with no template. Load it with `AutoModelForCausalLM`.\n"
    [ids] = prompter.encode([prompt])
    snippet = _SNIPPET.format(
        trust=", trust_remote_code=True" * source.trust_remote_code,
        length=min(options.get("data.max_new_tokens", 256), source.context_length // 2),
        stops=f", stop_strings={prompter.stops!r}, tokenizer=tokenizer" * bool(prompter.stops),
    )
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", snippet)), default=0))
    advice = "Fill in the template yourself, and send that." if prompter.template.columns else "Send the bare question."
    return (
        f"The prompt in training was this:\n\n{_literal(prompter.tokenizer.decode(ids))}\n"
        f"The chat template of this model builds it from the user's message. {advice}\n\n"
        f"{fence}python\n{snippet}{fence}\n"
    )


def _data(options: dict[str, Any], problems: int | None) -> str:
    labels = {"problems": "Training problems", "pairs": "Training pairs", "samples": "Sampled responses"}
    labels |= {"validation_problems": "Validation problems", "test_problems": "Test problems"}
    lines = []
    if problems:
        checker, reward = options.get("data.checker"), options.get("data.reward")
        judged = "the problems' answers, tests or solutions" if not checker else f"the checker `{checker}`"
        lines.append(
            f"- Task: {counted(problems, 'problem')}, with responses judged by {f'`{reward}`' if reward else judged}\n"
        )
    for name, label in labels.items():
        if value := options.get(f"data.{name}"):
            lines.append(f"- {label}: {'local data, which is not named here' if value == HIDDEN else f'`{value}`'}\n")
    return "".join(lines)


def _settings(record: dict[str, Any]) -> str:
    given = record["options"]
    defaults = _DEFAULTS | {"data.seed": given.get("seed_everything")}
    defaults |= {name: given.get(name) for name in record["left_to_default"]}
    shown = {
        name: value
        for name, value in shareable(given).items()
        if given.get(name, value) not in (None, defaults.get(name))
        and name.removeprefix("data.") not in _SAID_ELSEWHERE
    }
    return yaml.safe_dump(shown, sort_keys=False, allow_unicode=True) if shown else "none"


def _literal(text: str) -> str:
    """Indented, Markdown shows any text as it is."""
    return "".join(f"    {line}\n" for line in text.splitlines())

"""What an export says of itself: its model card, and the recipe that this package reads back."""

from pathlib import Path
from typing import Any

import yaml

from cgpo_lightning.models.source import RECIPE_FILE, ModelSource
from cgpo_lightning.problems.prompter import Prompter
from cgpo_lightning.sharing import HIDDEN, shareable
from cgpo_lightning.storage.atomic import write_json, write_text


def write_card(folder: Path, source: ModelSource, prompter: Prompter, record: dict[str, Any]) -> None:
    recipe: dict[str, Any] = vars(prompter.prompting) | {"template": prompter.name, "stop_strings": prompter.stops}
    recipe |= {"policy": HIDDEN if source.local else source.name, "step": record["step"]}
    recipe["recipe"] = shareable(record["options"])
    write_json(folder / RECIPE_FILE, recipe)
    write_text(folder / "README.md", _card(recipe, from_hub=not source.local))


def add_outcome_to_card(folder: Path, outcome: str) -> None:
    head, _, rest = (folder / "README.md").read_text(encoding="utf-8").partition("\n## ")
    rest = rest.partition("\n## ")[2] if rest.startswith("Outcome") else rest
    write_text(folder / "README.md", f"{head}\n## Outcome\n\n{_literal(outcome)}\n## {rest}")


def _literal(text: str) -> str:
    """Indented, Markdown shows any text as it is."""
    return "".join(f"    {line}\n" for line in text.splitlines())


def _card(recipe: dict[str, Any], *, from_hub: bool) -> str:
    header = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["cgpo", "dpo"]}
    settings = {name: recipe[name] for name in ("policy", "template", "step")} | recipe["recipe"]
    return (
        f"---\n{yaml.safe_dump(header | ({'base_model': recipe['policy']} if from_hub else {}))}---\n\n"
        "# A model trained with cgpo_lightning\n\n"
        "The method is [CGPO](https://arxiv.org/abs/2510.11104). Load the model with "
        "`AutoModelForCausalLM.from_pretrained`, and prompt it with the template below.\n\n"
        f"## Recipe\n\n{_literal(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))}"
    )
